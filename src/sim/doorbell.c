/* Doorbell pages (UARs). They are shared memory, which the engine polls.
 *
 * A write to a register is taken by swapping its first eight bytes with zero. Writes can overwrite
 * each other between polls, so after any write the engine reads the records of all QPs on that
 * page. Each check below must hold however the program's stores interleave with those reads. */
#include "sim/sim.h"

#include <dirent.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <stdatomic.h>
#include <sys/uio.h>
#include <time.h>

enum {
    ARM_REGISTER = 0x20,
    SEND_REGISTERS = 0x800,
    RECORD_BATCH = 64,
    /* Counted in audits, not in time, which also passes while the whole machine stands still. */
    DOORBELL_PATIENCE = 5,
    WORD = sizeof(uint64_t)
};

/* What one poll found in one half of a register. */
struct ring {
    uint64_t head; /* the WQE's first eight bytes, or 0 */
    uint8_t bytes[BF_HALF];
    uint32_t unexplained; /* a bit for each word that has changed and belongs to no WQE */
    uint32_t size;        /* of the WQE that the head names, if this poll fetched it */
    bool is_copy;
};

static bool slot_taken[MAX_UARS];
static uint64_t pass = 1;

int uar_create(struct call *call)
{
    const struct ib_uverbs_attr *type = call_attribute(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE);
    const bool *free_slot = memchr(slot_taken, false, sizeof(slot_taken));

    if (!type || type->data > MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC ||
        (type->data == MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF && sim_options.no_wc))
        return EOPNOTSUPP;

    struct uar *uar = free_slot ? object_create(call->context, OBJECT_UAR, sizeof(*uar)) : NULL;

    if (!uar)
        return ENOMEM;
    uar->slot = free_slot - slot_taken;
    slot_taken[uar->slot] = true;

    uint32_t length = getpagesize();
    uint64_t offset = (uint64_t)uar->slot * length;

    uar->page = memset(fabric.uar_pages + offset, 0, length);
    uar->write_combining = type->data == MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF;
    call_output_handle(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, &uar->object);
    call_output(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset, sizeof(offset));
    call_output(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &length, sizeof(length));
    call_output(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &uar->object.number, sizeof(uint32_t));
    return 0;
}

void uar_release(struct uar *uar)
{
    slot_taken[uar->slot] = false;
}

static _Atomic uint64_t *head_of(const struct uar *uar, unsigned half)
{
    return (_Atomic uint64_t *)(uar->page + SEND_REGISTERS + half * BF_HALF);
}

static uint64_t take(_Atomic uint64_t *word)
{
    return atomic_load(word) ? atomic_exchange(word, 0) : 0;
}

static uint32_t named_qpn(const struct ring *ring)
{
    return be64toh(ring->head) >> 8 & NUMBER_MASK;
}

static uint16_t named_index(const struct ring *ring)
{
    return be64toh(ring->head) >> 40;
}

/* Clears the words that a copy of this WQE accounts for. Its padding may hold anything. */
static void explain(struct ring *ring, const uint8_t *wqe, uint32_t size)
{
    for (uint32_t at = WORD; ring->unexplained && at < MIN(roundup(size, BLOCK), BF_HALF);
         at += WORD)
        if (at >= size || memcmp(ring->bytes + at, wqe + at, WORD) == 0)
            ring->unexplained &= ~(1U << at / WORD);
}

static void match(struct ring *ring, const struct wqe *wqe)
{
    if (memcmp(&ring->head, wqe->raw, WORD) == 0 && wqe->size <= BF_HALF) {
        ring->size = wqe->size;
        ring->is_copy =
            ring->unexplained && memcmp(ring->bytes + WORD, wqe->raw + WORD, wqe->size - WORD) == 0;
    }
}

static bool can_send(const struct qp *qp)
{
    return qp->state >= IBV_QPS_RTS;
}

static void fetch(struct qp *qp, uint16_t record, struct ring *rings)
{
    struct wqe *wqe = can_send(qp) && record != qp->fetched ? wqe_fetch(qp, record) : NULL;

    for (unsigned half = 0; half < BF_HALVES; half++) {
        for (const struct wqe *each = wqe; rings[half].head && each; each = STAILQ_NEXT(each, link))
            match(&rings[half], each);
    }
    for (unsigned half = 0; half < BF_HALVES; half++)
        explain(&rings[half], qp->last_wqe, qp->last_wqe_size);
    for (; wqe; wqe = STAILQ_NEXT(wqe, link)) {
        for (unsigned half = 0; half < BF_HALVES; half++)
            explain(&rings[half], wqe->raw, wqe->size);
        qp->last_wqe_size = MIN(wqe->size, BF_HALF);
        memcpy(qp->last_wqe, wqe->raw, qp->last_wqe_size);
    }
}

/* Reads the records of many QPs in each system call. Pairs of words, as in record_read. */
static void fetch_all(struct uar *uar, struct ring *rings)
{
    for (struct qp *next = LIST_FIRST(&uar->qps); next;) {
        struct qp *qps[RECORD_BATCH];
        struct iovec remote[RECORD_BATCH];
        __be32 records[RECORD_BATCH][2];
        size_t count = 0;

        for (; next && count < RECORD_BATCH; next = LIST_NEXT(next, of_uar), count++) {
            qps[count] = next;
            remote[count] = (struct iovec){(void *)(next->record - MLX5_SND_DBR * sizeof(__be32)),
                                           sizeof(records[0])};
        }

        struct iovec local = {records, count * sizeof(records[0])};
        bool complete = process_vm_readv(uar->object.context->pid, &local, 1, remote, count, 0) ==
                        (ssize_t)local.iov_len;

        for (size_t i = 0; i < count; i++) {
            uint32_t record = complete ? be32toh(records[i][MLX5_SND_DBR]) : 0;

            if (complete || record_read(&qps[i]->object, qps[i]->record, &record))
                fetch(qps[i], record, rings);
        }
    }
}

static void check_ring(struct uar *uar, const struct ring *ring)
{
    const struct qp *qp = object_find(OBJECT_QP, named_qpn(ring));
    uint32_t own_words = (uint32_t)((UINT64_C(1) << ring->size / WORD) - 1);

    fabric.counters[COUNT_DOORBELLS]++;
    fabric.counters[COUNT_BLUEFLAMES] += ring->is_copy;
    if (!qp || qp->uar != uar)
        violation(&uar->object, "a doorbell names QP %#x, which is not on this page",
                  named_qpn(ring));
    else if (!can_send(qp))
        violation(&qp->object, "a doorbell was rung before it is ready to send");
    else if ((int16_t)(qp->fetched - named_index(ring) - 1) < 0 && qp->state == IBV_QPS_RTS)
        violation(&qp->object, "a doorbell names WQE %u, but the doorbell record stands at %u",
                  named_index(ring), qp->fetched);
    else if (ring->unexplained & own_words)
        violation(&qp->object, "the BlueFlame copy of WQE %u differs from it at byte %d",
                  named_index(ring), __builtin_ctz(ring->unexplained & own_words) * WORD);
    else if (ring->is_copy && !uar->write_combining)
        violation(&qp->object, "a BlueFlame copy was written to a page without write-combining");
}

/* Writers that share a register safely also share its half selector, so their copies alternate.
 * Two copies in a row to one half are proof of sharing without a common lock. The first must come
 * after a poll that found the register quiet, or a write to the other half might have followed it.
 */
static void check_alternation(struct uar *uar, const struct ring *rings, unsigned index)
{
    const struct ring *pair = &rings[2 * index];
    unsigned half = pair[0].head ? 0 : 1;
    const struct ring *ring = &pair[half];
    bool lone_copy =
        ring->is_copy && !pair[!half].head && !atomic_load(head_of(uar, 2 * index + !half));
    const struct qp *earlier = object_find(OBJECT_QP, uar->last[index].qpn);

    if (!ring->head)
        return;
    if (lone_copy && earlier && uar->last[index].half == half &&
        earlier->object.number != named_qpn(ring))
        violation(&earlier->object,
                  "shares a BlueFlame register with QP %#x, but no lock or half selector: give "
                  "each thread a thread domain",
                  named_qpn(ring));
    uar->last[index].qpn = lone_copy && uar->last[index].pass + 1 < pass ? named_qpn(ring) : 0;
    uar->last[index].half = half;
    uar->last[index].pass = pass;
}

static bool poll_send_registers(struct uar *uar)
{
    static struct ring rings[BF_HALVES];
    uint64_t any = 0;

    for (unsigned half = 0; half < BF_HALVES; half++)
        any |= rings[half].head = take(head_of(uar, half));
    if (!any || uar->object.context->dead)
        return false;

    /* Registers first, records second: whatever was copied by now is then among the fetched. */
    for (unsigned half = 0; half < BF_HALVES; half++) {
        struct ring *ring = &rings[half];

        ring->unexplained = ring->size = 0;
        ring->is_copy = false;
        for (unsigned word = 1; word < BF_HALF / WORD; word++) {
            uint64_t value = atomic_load(head_of(uar, half) + word);

            memcpy(ring->bytes + word * WORD, &value, WORD);
            if (ring->head && memcmp(&value, uar->shadow[half] + word * WORD, WORD) != 0)
                ring->unexplained |= 1U << word;
        }
    }
    fetch_all(uar, rings);
    /* Read again: a WQE copied meanwhile may be fetched by now, and unknown to the next poll. */
    for (unsigned half = 0; half < BF_HALVES; half++)
        memcpy(uar->shadow[half], (const void *)head_of(uar, half), BF_HALF);
    if (uar->object.context->dead)
        return false;
    for (unsigned half = 0; half < BF_HALVES; half++)
        if (rings[half].head)
            check_ring(uar, &rings[half]);
    for (unsigned index = 0; index < BF_HALVES / 2; index++)
        check_alternation(uar, rings, index);
    return true;
}

/* All CQs of a context share one register. */
static void poll_arm_register(struct uar *uar)
{
    struct object *object;

    if (take((_Atomic uint64_t *)(uar->page + ARM_REGISTER)))
        LIST_FOREACH (object, &fabric.objects[OBJECT_CQ], of_type)
            if (object->context == uar->object.context)
                cq_check_arm((struct cq *)object);
}

/* Returns whether any send doorbell was rung. */
bool doorbells_poll(void)
{
    struct object *object;
    bool rung = false;

    pass++;
    LIST_FOREACH (object, &fabric.objects[OBJECT_UAR], of_type) {
        poll_arm_register((struct uar *)object);
        rung |= poll_send_registers((struct uar *)object);
    }
    return rung;
}

/* Before a command, which may destroy the QP that explains a register's latest contents. */
void doorbells_settle(const struct context *context)
{
    struct object *object;

    doorbells_poll();
    LIST_FOREACH (object, &fabric.objects[OBJECT_UAR], of_type)
        if (object->context == context) {
            struct uar *uar = (struct uar *)object;

            memcpy(uar->shadow, uar->page + SEND_REGISTERS, sizeof(uar->shadow));
        }
}

/* Whether a thread is stopped or waits in the kernel, or the process has been starved of CPU time
 * since it had used *cpu_time. */
static bool is_held_up(pid_t pid, uint64_t *cpu_time)
{
    const uint64_t earlier = *cpu_time;
    struct timespec used;
    clockid_t clock;
    char path[32], state;
    pid_t parent;
    bool held_up = false;

    if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0)
        return true;
    *cpu_time = used.tv_sec * 1000 * MILLISECOND + used.tv_nsec;
    snprintf(path, sizeof(path), "/proc/%d/task", pid);

    DIR *threads = opendir(path);

    if (!threads)
        return true;
    for (const struct dirent *entry; !held_up && (entry = readdir(threads));)
        held_up = process_status((pid_t)strtol(entry->d_name, NULL, 10), &state, &parent) &&
                  (strchr("TtD", state) || (state == 'R' && *cpu_time == earlier));
    closedir(threads);
    return held_up;
}

/* Finds work that hardware would never start. */
void doorbells_audit(void)
{
    struct object *object;

    LIST_FOREACH (object, &fabric.objects[OBJECT_QP], of_type) {
        struct qp *qp = (struct qp *)object;
        uint32_t record;

        if (qp->state != IBV_QPS_RTS || qp->unrung_audits == DOORBELL_PATIENCE ||
            !record_read(object, qp->record, &record))
            continue;
        if ((uint16_t)record == qp->fetched || is_held_up(object->context->pid, &qp->cpu_time))
            qp->unrung_audits = 0;
        else if (++qp->unrung_audits == DOORBELL_PATIENCE)
            violation(object, "its doorbell record went from %u to %u with no register write",
                      qp->fetched, record);
    }
}
