/* The sending half of a QP: packets, acknowledgements, retries and send completions.
 *
 * A packet reaches its responder, and the answer returns, within one call. So a WQE stays
 * outstanding only after a loss, and the QP then goes back to its oldest unacknowledged packet. */
#include "sim/sim.h"

enum {
    INFINITE_RNR_RETRIES = 7,
    FENCES = 7 << 5,
    QUANTUM = 16 /* turns for one QP before the others, and the doorbells, get theirs */
};

static TAILQ_HEAD(, qp) run_queue = TAILQ_HEAD_INITIALIZER(run_queue);
static _Alignas(4096) uint8_t wire[MAX_BURST];

void requester_schedule(struct qp *qp)
{
    if (!qp->scheduled)
        TAILQ_INSERT_TAIL(&run_queue, qp, run_link);
    qp->scheduled = true;
}

static void unschedule(struct qp *qp)
{
    if (qp->scheduled)
        TAILQ_REMOVE(&run_queue, qp, run_link);
    qp->scheduled = false;
}

void requester_forget(struct qp *qp)
{
    for (struct wqe *wqe = STAILQ_FIRST(&qp->wqes), *next; wqe; wqe = next) {
        next = STAILQ_NEXT(wqe, link);
        free(wqe);
    }
    STAILQ_INIT(&qp->wqes);
    qp->cursor = NULL;
    qp->cursor_packet = qp->retries = qp->rnr_retries = 0;
    qp->hold_until = qp->ack_deadline = 0;
    qp->stalled = qp->delayed = false;
    unschedule(qp);
}

/* That of the next packet to leave. */
uint32_t requester_psn(const struct qp *qp)
{
    return qp->cursor ? (qp->cursor->psn + qp->cursor_packet) & PSN_MASK : qp->next_psn;
}

static void move_cursor(struct qp *qp, struct wqe *wqe, uint32_t packet)
{
    qp->cursor = wqe;
    qp->cursor_packet = packet;
}

static void complete_oldest(struct qp *qp, uint8_t syndrome)
{
    struct wqe *wqe = STAILQ_FIRST(&qp->wqes);
    struct mlx5_cqe64 cqe = {
        .srqn_uidx = htobe32(qp->user_index),
        .byte_cnt = htobe32(wqe->length),
        .sop_drop_qpn = htobe32((uint32_t)wqe->opcode << 24 | qp->object.number),
        .wqe_counter = htobe16(wqe->index),
        .op_own = (syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ) << 4,
    };

    /* Only a CQE tells the driver that it may reuse the blocks. */
    if (syndrome || (wqe->flags & MLX5_WQE_CTRL_CQ_UPDATE)) {
        qp->freed = wqe->index + wqe->blocks;
        cq_push_error(qp->send_cq, &cqe, syndrome, 0);
    }
    if (qp->cursor == wqe)
        move_cursor(qp, STAILQ_NEXT(wqe, link), 0);
    STAILQ_REMOVE_HEAD(&qp->wqes, link);
    free(wqe);
}

static void complete_finished(struct qp *qp)
{
    while (!STAILQ_EMPTY(&qp->wqes) && STAILQ_FIRST(&qp->wqes)->done)
        complete_oldest(qp, 0);
}

/* The oldest WQE gets the syndrome; the others will be flushed. A UD QP goes on receiving. */
void requester_fail(struct qp *qp, uint8_t syndrome)
{
    if (qp->type == QP_UD) {
        qp->next_psn = requester_psn(qp);
        qp->state = IBV_QPS_SQE;
    } else {
        qp_enter_error(qp);
    }
    move_cursor(qp, NULL, 0);
    if (!STAILQ_EMPTY(&qp->wqes))
        complete_oldest(qp, syndrome);
}

/* An error of the WQE at the cursor waits for those before it to complete. */
static void fail_in_order(struct qp *qp, uint8_t syndrome)
{
    qp->cursor->syndrome = syndrome;
    if (qp->cursor == STAILQ_FIRST(&qp->wqes))
        requester_fail(qp, syndrome);
}

static void copy_by_mmo(struct qp *qp, struct wqe *wqe)
{
    struct data_segment scratch = data_segment_at(wqe->raw + SEGMENT), part = wqe->remote;

    scratch.length = BLOCK;

    bool allowed = key_access(qp, scratch, IBV_ACCESS_LOCAL_WRITE, NULL) &&
                   wqe_copy(qp, wqe, 0, NULL, wqe->length) &&
                   key_access(qp, part, IBV_ACCESS_LOCAL_WRITE, NULL);

    for (uint32_t offset = 0; allowed && offset < wqe->length; offset += MAX_BURST) {
        part.address = wqe->remote.address + offset;
        part.length = MIN(wqe->length - offset, MAX_BURST);
        allowed = wqe_copy(qp, wqe, offset, wire, part.length) &&
                  key_access(qp, part, IBV_ACCESS_LOCAL_WRITE, wire);
    }
    fabric.counters[COUNT_MMOS]++;
    if (!allowed)
        fail_in_order(qp, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
    else
        wqe->done = true;
}

/* The QP that a packet reaches, or NULL if it is lost on the way. */
static struct qp *route(const struct qp *qp, const struct burst *burst)
{
    const struct mlx5_wqe_av *av = burst->wqe->av;
    int adapter = av ? adapter_at(be16toh(av->rlid), av->rgid)
                     : adapter_at(qp->attr.dest.dlid, qp->attr.dest.dgid);
    struct qp *peer =
        object_find(OBJECT_QP, av ? be32toh(av->dqp_dct) & NUMBER_MASK : qp->attr.dest_qp_num);

    if (!peer || (int)peer->object.context->adapter != adapter || peer->object.context->dead ||
        peer->type != (qp->type == QP_DCI ? QP_DCT : qp->type) || peer->state < IBV_QPS_RTR ||
        peer->state == IBV_QPS_ERR || fabric.port_down[adapter] ||
        fabric.port_down[qp->object.context->adapter])
        return NULL;
    return peer;
}

/* An acknowledgement covers all earlier sends and writes, but no response that went missing. */
static void acknowledge(struct qp *qp, const struct burst *burst)
{
    struct wqe *wqe = STAILQ_FIRST(&qp->wqes);
    const struct wqe *oldest = wqe;
    uint32_t acked_before = oldest->acked;

    for (; wqe != burst->wqe; wqe = STAILQ_NEXT(wqe, link)) {
        if (!wqe->done && wqe_has_response(wqe))
            break;
        wqe->acked = wqe->packets;
        wqe->done = true;
    }
    if (wqe == burst->wqe && burst->count &&
        (!wqe_has_response(wqe) || burst->first <= wqe->acked)) {
        wqe->acked = MAX(wqe->acked, burst->first + burst->count);
        wqe->done = wqe->acked == wqe->packets;
    }
    if (oldest->acked != acked_before)
        qp->retries = qp->rnr_retries = qp->ack_deadline = 0;
}

static void go_back(struct qp *qp)
{
    struct wqe *oldest = STAILQ_FIRST(&qp->wqes);

    move_cursor(qp, oldest, oldest->acked);
    qp->ack_deadline = 0;
    qp->stalled = false;
}

static void retry(struct qp *qp)
{
    fabric.counters[COUNT_RETRIES]++;
    if (qp->retries++ == qp->attr.retry_cnt)
        requester_fail(qp, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
    else
        go_back(qp);
}

/* The InfiniBand code: 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on; 0 is the longest. */
static uint64_t rnr_delay(unsigned code)
{
    code = code ?: 32;
    return (code == 1 ? 10 : (code % 2 ? 30 : 20) << (code / 2 - 1)) * MICROSECOND;
}

/* A NAK also acknowledges what came before the packet that it refuses. */
static void handle_nak(struct qp *qp, struct burst *burst, int response, const struct qp *peer)
{
    struct wqe *wqe = burst->wqe;

    burst->count = 0;
    acknowledge(qp, burst);
    complete_finished(qp);
    if (response != RESPONSE_RNR) {
        if (qp->cursor == wqe)
            fail_in_order(qp, response);
        return;
    }
    fabric.counters[COUNT_RNRS]++;
    qp->retries = qp->ack_deadline = 0;
    if (qp->attr.rnr_retry != INFINITE_RNR_RETRIES && qp->rnr_retries++ == qp->attr.rnr_retry)
        fail_in_order(qp, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR);
    else
        qp->hold_until = fabric.now + rnr_delay(peer->attr.min_rnr_timer);
}

static void advance(struct qp *qp, uint32_t packets)
{
    qp->cursor_packet += packets;
    if (qp->cursor_packet >= qp->cursor->packets)
        move_cursor(qp, STAILQ_NEXT(qp->cursor, link), 0);
}

/* After a single loss the next packet draws a NAK. Otherwise only the timer tells. */
static void lose(struct qp *qp, const struct burst *burst, const struct fault *fault)
{
    bool single = fault && (fault->rate < 1 || fault->count == 0);

    advance(qp, burst->count);
    if (single && qp->cursor)
        retry(qp);
    else
        qp->stalled = true;
}

static void deliver(struct qp *qp, struct qp *peer, struct burst *burst)
{
    struct wqe *wqe = burst->wqe;
    uint32_t psn = requester_psn(qp);
    int response =
        responder_receive(peer, qp->type == QP_DCI ? &qp->inbound : &peer->inbound, burst);

    /* Connected to itself, and failed as the responder. */
    if (qp->state != IBV_QPS_RTS) {
        if (response != RESPONSE_NONE)
            requester_fail(qp, response);
        return;
    }

    bool misdirected = qp->type == QP_RC && peer->attr.dest_qp_num != qp->object.number;
    bool answered = response != RESPONSE_NONE && !misdirected && !fault_draw(qp, psn, true);

    if (!answered && response == RESPONSE_ACK) {
        advance(qp, burst->count);
    } else if (!answered) {
        lose(qp, burst, NULL);
    } else if (response != RESPONSE_ACK) {
        handle_nak(qp, burst, response, peer);
    } else if (wqe_has_response(wqe) && !wqe_copy(qp, wqe, burst->offset, wire, burst->length)) {
        fail_in_order(qp, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
    } else {
        acknowledge(qp, burst);
        advance(qp, burst->count);
    }
}

static void transmit(struct qp *qp, struct wqe *wqe)
{
    uint32_t mtu = qp_mtu(qp), first = qp->cursor_packet;
    uint32_t count =
        MIN(wqe->packets - first, fabric.paused || faults_concern(qp) ? 1 : MAX_BURST / mtu);
    struct burst burst = {.sender = qp,
                          .wqe = wqe,
                          .first = first,
                          .count = count,
                          .offset = first * mtu,
                          .length = MIN(wqe->length - first * mtu, count * mtu),
                          .data = wire};

    if (qp->type == QP_UD && wqe->packets > 1) {
        fail_in_order(qp, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);
        return;
    }
    if (!wqe_has_response(wqe) && !wqe_copy(qp, wqe, burst.offset, wire, burst.length)) {
        fail_in_order(qp, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
        return;
    }

    const struct fault *fault = fault_draw(qp, requester_psn(qp), false);
    enum fault_kind kind = fault ? fault->kind : FAULT_NONE;

    qp->delayed = kind == FAULT_DELAY;
    if (kind == FAULT_DELAY) {
        qp->hold_until = fabric.now + fault->delay;
        return;
    }
    if (kind == FAULT_FAIL) {
        requester_fail(qp, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
        return;
    }

    struct qp *peer = kind == FAULT_DROP ? NULL : route(qp, &burst);

    fabric.counters[COUNT_PACKETS] += count;
    if (!peer) {
        fabric.counters[COUNT_DROPS]++;
        trace(&qp->object, "PSN %#x is lost", requester_psn(qp));
    }
    if (qp->type == QP_UD) {
        if (peer)
            responder_receive_datagram(peer, &burst);
        wqe->done = true;
    } else if (peer) {
        deliver(qp, peer, &burst);
    } else {
        lose(qp, &burst, fault);
    }
}

static bool same_target(const struct wqe *one, const struct wqe *other)
{
    return one->av && other->av && one->av->dqp_dct == other->av->dqp_dct;
}

/* Local work, a local error, and a DCI's change of target wait until all before them is done. A
 * fence waits for earlier responses. */
static bool must_wait(const struct qp *qp, const struct wqe *wqe)
{
    const struct wqe *earlier = STAILQ_FIRST(&qp->wqes);

    if (wqe == earlier)
        return false;
    if (wqe->syndrome || wqe->packets == 0 || (qp->type == QP_DCI && !same_target(earlier, wqe)))
        return true;
    for (; (wqe->flags & FENCES) && earlier != wqe; earlier = STAILQ_NEXT(earlier, link))
        if (!earlier->done && wqe_has_response(earlier))
            return true;
    return false;
}

static uint64_t ack_deadline(const struct qp *qp)
{
    if (fabric.ack_timeout)
        return fabric.now + fabric.ack_timeout;
    return qp->attr.timeout ? fabric.now + (UINT64_C(4096) << qp->attr.timeout) : NEVER;
}

/* Takes one turn. Returns 0 if it did something, else when it next can; `now` decides the timers.
 */
static uint64_t take_turn(struct qp *qp, uint64_t now)
{
    struct wqe *wqe = qp->cursor;

    if (qp->object.context->dead)
        return NEVER;
    if (qp->state != IBV_QPS_RTS) {
        bool flushing = !STAILQ_EMPTY(&qp->wqes);

        while (!STAILQ_EMPTY(&qp->wqes))
            complete_oldest(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
        if (qp->state != IBV_QPS_ERR || qp->rq.size == 0)
            return flushing ? 0 : NEVER;
        /* Receives have no doorbell, so look again later. */
        responder_flush(qp);
        return flushing ? 0 : fabric.now + 10 * MILLISECOND;
    }
    if (STAILQ_EMPTY(&qp->wqes))
        return NEVER;
    if (now < qp->hold_until)
        return qp->hold_until;
    qp->hold_until = 0;
    if (!wqe || qp->stalled || must_wait(qp, wqe)) {
        qp->ack_deadline = qp->ack_deadline ?: ack_deadline(qp);
        if (now < qp->ack_deadline)
            return qp->ack_deadline;
        retry(qp);
        return 0;
    }
    if (wqe->syndrome)
        requester_fail(qp, wqe->syndrome);
    else if (wqe->opcode == MLX5_OPCODE_MMO)
        copy_by_mmo(qp, wqe);
    else if (wqe->opcode == MLX5_OPCODE_NOP)
        wqe->done = true;
    else
        transmit(qp, wqe);
    if (qp->state == IBV_QPS_RTS)
        complete_finished(qp);
    return 0;
}

/* Returns whether anything was done, and lowers *deadline to when more can be. */
bool requesters_run(uint64_t *deadline)
{
    bool progress = false;

    for (struct qp *qp = TAILQ_FIRST(&run_queue), *next; qp; qp = next) {
        uint64_t wake = 0;

        for (unsigned turn = 0; turn < QUANTUM && wake == 0; turn++) {
            wake = take_turn(qp, fabric.now);
            progress |= wake == 0;
        }
        next = TAILQ_NEXT(qp, run_link);
        if (wake == NEVER)
            unschedule(qp);
        *deadline = MIN(*deadline, wake);
    }
    return progress;
}

/* Takes single turns, round robin. When no QP can act, time jumps to the next timer. */
uint64_t requesters_step(uint64_t steps)
{
    uint64_t taken = 0, now = 0;

    while (taken < steps) {
        uint64_t earliest = NEVER, wake = NEVER;
        struct qp *qp;

        TAILQ_FOREACH (qp, &run_queue, run_link) {
            wake = take_turn(qp, now);
            if (wake == 0)
                break;
            if (qp->state == IBV_QPS_RTS)
                earliest = MIN(earliest, wake);
        }
        if (qp) {
            unschedule(qp);
            requester_schedule(qp);
            taken++;
            now = 0;
        } else if (earliest == NEVER) {
            break;
        } else {
            now = earliest;
        }
    }
    return taken;
}
