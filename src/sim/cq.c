/* Completion queues and their channels. */
#include "sim/sim.h"

#include <poll.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum {
    ARM_RECORD = 4, /* its offset, after the consumer's index */
    LAST_SEQUENCE = 3,
    SOLICITED = 2 /* in op_own */
};

/* A program destroys a channel by closing it. */
static void reap_closed_channels(struct context *context)
{
    for (struct object *object = LIST_FIRST(&context->objects), *next; object; object = next) {
        next = LIST_NEXT(object, of_context);
        if (object->type == OBJECT_CHANNEL &&
            poll(&(struct pollfd){.fd = ((struct channel *)object)->pipe}, 1, 0) > 0)
            object_destroy(object);
    }
}

int cq_create_channel(struct call *call)
{
    reap_closed_channels(call->context);

    struct channel *channel = object_create(call->context, OBJECT_CHANNEL, sizeof(*channel));

    if (!channel)
        return ENOMEM;
    channel->pipe = call_output_pipe(call);
    if (channel->pipe >= 0)
        return 0;
    object_destroy(&channel->object);
    return EMFILE;
}

static struct channel *channel_at(const struct context *context, int fd)
{
    struct stat theirs, ours;
    struct object *object;
    char path[48];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", context->pid, fd);
    if (stat(path, &theirs) != 0)
        return NULL;
    LIST_FOREACH (object, &context->objects, of_context)
        if (object->type == OBJECT_CHANNEL && fstat(((struct channel *)object)->pipe, &ours) == 0 &&
            ours.st_ino == theirs.st_ino)
            return (struct channel *)object;
    return NULL;
}

int cq_create(struct call *call, bool extended)
{
    struct ib_uverbs_ex_create_cq in;
    struct mlx5_ib_create_cq driver;

    call_input_either(call, extended, &in, sizeof(in));
    call_input(call, UVERBS_ATTR_UHW_IN, &driver, sizeof(driver));

    uint32_t size = in.cqe + 1;
    bool has_channel = in.comp_channel >= 0;
    struct channel *channel = has_channel ? channel_at(call->context, in.comp_channel) : NULL;

    if (driver.cqe_comp_en)
        return EOPNOTSUPP;
    if (in.cqe >= MAX_CQE || !powerof2(size) || in.comp_vector != 0 ||
        (driver.cqe_size != 64 && driver.cqe_size != 128) || (has_channel && !channel))
        return EINVAL;

    struct cq *cq = object_create(call->context, OBJECT_CQ, sizeof(*cq));

    if (!cq || object_pin(&cq->object, driver.buf_addr, size * driver.cqe_size) != 0)
        return ENOMEM;
    object_use(&cq->object, channel);
    cq->object.user_handle = in.user_handle;
    cq->channel = channel;
    cq->ring = driver.buf_addr;
    cq->record = driver.db_addr;
    cq->size = size;
    cq->cqe_size = driver.cqe_size;
    cq->ignore_overrun = in.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;

    /* A first arm may write all zeros, so start from a record that no first arm writes. */
    __be32 not_armed = htobe32(LAST_SEQUENCE << 28);
    struct ib_uverbs_ex_create_cq_resp out = {
        .base = {.cq_handle = cq->object.number, .cqe = in.cqe}, .response_length = sizeof(out)};
    struct mlx5_ib_create_cq_resp driver_out = {.cqn = cq->object.number};

    cq->fired_sequence = LAST_SEQUENCE;
    queue_dma(&cq->object, DMA_WRITE, cq->record + ARM_RECORD, &not_armed, sizeof(not_armed));
    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver_out, sizeof(driver_out));
    return 0;
}

static void fire(struct cq *cq)
{
    struct ib_uverbs_comp_event_desc event = {.cq_handle = cq->object.user_handle};

    cq->armed = false;
    cq->fired_sequence = cq->arm_sequence;
    cq->events += write(cq->channel->pipe, &event, sizeof(event)) > 0;
}

/* After a write to the arm register. An arm counts once for each sequence number, and fires at once
 * if it names a consumer index that is behind. */
void cq_check_arm(struct cq *cq)
{
    uint32_t arm;

    if (!cq->channel || !record_read(&cq->object, cq->record + ARM_RECORD, &arm))
        return;

    uint32_t unseen = (cq->produced - arm) & NUMBER_MASK;

    cq->arm_sequence = arm >> 28 & LAST_SEQUENCE;
    cq->solicited_only = arm & MLX5_CQ_DB_REQ_NOT_SOL;
    cq->armed = cq->arm_sequence != cq->fired_sequence;
    if (cq->armed && unseen > (cq->solicited_only ? cq->produced - cq->solicited : 0))
        fire(cq);
}

static bool is_full(const struct cq *cq)
{
    return ((cq->produced - cq->consumed) & NUMBER_MASK) >= cq->size;
}

static bool has_room(struct cq *cq)
{
    if (cq->ignore_overrun || !is_full(cq))
        return true;
    if (!record_read(&cq->object, cq->record, &cq->consumed))
        return false;
    if (!is_full(cq))
        return true;
    violation(&cq->object, "overrun: its record shows all %u entries unread", cq->size);
    event_raise(&cq->object, IBV_EVENT_CQ_ERR);
    cq->overrun = true;
    return false;
}

/* A payload of up to half the CQE's size is delivered inside it. */
void cq_push(struct cq *cq, struct mlx5_cqe64 *cqe, const void *payload, size_t length)
{
    const struct mlx5_err_cqe *error = (const struct mlx5_err_cqe *)cqe;
    bool failed = cqe->op_own >> 4 >= MLX5_CQE_REQ_ERR;
    uint8_t entry[2 * sizeof(*cqe)] = {0}, *last = entry + cq->cqe_size - sizeof(*cqe);

    if (cq->overrun || cq->object.context->dead || !has_room(cq))
        return;
    trace(&cq->object, "CQE %u: %s QP %#x WQE %u %s %#x", cq->produced,
          cqe->op_own >> 4 == MLX5_CQE_REQ || cqe->op_own >> 4 == MLX5_CQE_REQ_ERR ? "send"
                                                                                   : "receive",
          be32toh(cqe->sop_drop_qpn) & NUMBER_MASK, be16toh(cqe->wqe_counter),
          failed ? "syndrome" : "bytes", failed ? error->syndrome : be32toh(cqe->byte_cnt));
    cqe->op_own |= (cq->produced / cq->size) & MLX5_CQE_OWNER_MASK;
    if (length)
        cqe->op_own |= length <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
    memcpy(last, cqe, sizeof(*cqe));
    if (length)
        memcpy(length <= 32 ? last : entry, payload, length);

    /* The byte with the owner bit goes last, by itself. */
    uint64_t slot = cq->ring + (uint64_t)(cq->produced % cq->size) * cq->cqe_size;
    struct iovec local = {entry, cq->cqe_size};
    struct iovec remote[] = {{(void *)slot, cq->cqe_size - 1},
                             {(void *)(slot + cq->cqe_size - 1), 1}};

    if (process_vm_writev(cq->object.context->pid, &local, 1, remote, 2, 0) != cq->cqe_size &&
        !queue_dma(&cq->object, DMA_WRITE, slot, entry, cq->cqe_size))
        return;
    fabric.counters[COUNT_CQES]++;
    cq->produced++;
    if (failed || (cqe->op_own & SOLICITED))
        cq->solicited = cq->produced;
    if (cq->armed && (!cq->solicited_only || cq->solicited == cq->produced))
        fire(cq);
}

void cq_push_error(struct cq *cq, struct mlx5_cqe64 *cqe, uint8_t syndrome, uint8_t vendor)
{
    uint8_t *bytes = (uint8_t *)cqe;

    bytes[offsetof(struct mlx5_err_cqe, syndrome)] = syndrome;
    bytes[offsetof(struct mlx5_err_cqe, vendor_err_synd)] = vendor;
    cq_push(cq, cqe, NULL, 0);
}
