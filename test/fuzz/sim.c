/* The software adapter's two parsers: control commands and send WQEs. */
#include "fuzz.h"

#include "sim/sim.h"

enum {
    RING_BLOCKS = 16
};

static void run_command(const uint8_t *data, size_t size)
{
    static const char *const starts[] = {"", "drop rate=", "fail qp=", "delay us=1 ", "count of="};
    char text[2 * WEFT_SIM_TEXT_MAX];

    snprintf(text, sizeof(text), "%s%.*s", starts[size % COUNT_OF(starts)], (int)size, data);
    sim_control(text);
    sim_control("clear");
    control_run_due();
}

/* A QP that is connected to itself, and whose rings lie in this process. */
static void run_wqes(const uint8_t *data, size_t size)
{
    static uint8_t ring[RING_BLOCKS * BLOCK], cqes[RING_BLOCKS * BLOCK];
    struct context context = {.pid = getpid(), .async_pipe = -1};
    struct cq *cq = object_create(&context, OBJECT_CQ, sizeof(*cq));
    struct qp *qp = object_create(&context, OBJECT_QP, sizeof(*qp));

    cq->ring = (uintptr_t)cqes;
    cq->size = RING_BLOCKS;
    cq->cqe_size = BLOCK;
    qp_reset(qp);
    qp->type = size % QP_DCT;
    qp->state = IBV_QPS_RTS;
    qp->attr = (struct ib_uverbs_modify_qp){.dest.dlid = 1,
                                            .dest_qp_num = qp->object.number,
                                            .path_mtu = IBV_MTU_256,
                                            .qp_access_flags = UINT32_MAX};
    qp->mmo = true;
    qp->send_cq = qp->recv_cq = cq;
    qp->sq_ring = (uintptr_t)ring;
    qp->sq_size = RING_BLOCKS;

    /* Any block may start a WQE, so each gets the index and number that are checked first. */
    memset(ring, 0, sizeof(ring));
    memcpy(ring, data, MIN(size, sizeof(ring)));
    for (uint32_t block = 0; block < RING_BLOCKS; block++) {
        uint8_t *at = ring + block * BLOCK;
        __be32 control[] = {htobe32((at[3] == MLX5_OPCODE_MMO) << 24 | block << 8 | (at[3] & 0x3f)),
                            htobe32(qp->object.number << 8 | at[7])};

        memcpy(at, control, sizeof(control));
    }
    wqe_fetch(qp, MIN(howmany(size, BLOCK), RING_BLOCKS));
    requesters_step(4 * RING_BLOCKS);
    object_destroy(&qp->object);
    object_destroy(&cq->object);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    sim_options = (struct sim_options){.adapters = 1, .mtu = {256}};
    fabric.counters[COUNT_VIOLATIONS] = UINT32_MAX; /* too many to print */
    run_wqes(data, size);
    run_command(data, size);
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    static const char *const commands[] = {"lose-acks qp=0x101 psn=7 after=2 count=3 rate=5%",
                                           "kill type=rc every=10", "memlock bytes=8KiB"};
    static const uint8_t opcodes[] = {MLX5_OPCODE_SEND, MLX5_OPCODE_RDMA_WRITE_IMM,
                                      MLX5_OPCODE_RDMA_READ, MLX5_OPCODE_ATOMIC_CS,
                                      MLX5_OPCODE_MMO};

    /* Each seed is padded to a size that selects an RC QP and an empty start. */
    memset(seed, 0, 2 * BLOCK);
    if (index < COUNT_OF(commands)) {
        memcpy(seed, commands[index], strlen(commands[index]) + 1);
    } else if (index - COUNT_OF(commands) < COUNT_OF(opcodes)) {
        seed[3] = opcodes[index - COUNT_OF(commands)];
        seed[7] = 4;
        seed[SEGMENT + 3] = seed[2 * SEGMENT + 3] = seed[3 * SEGMENT + 3] = 8;
    } else {
        return 0;
    }
    return 120;
}
