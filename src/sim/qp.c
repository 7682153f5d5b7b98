/* Queue pairs: creation, and the state machine with the kernel's rules for attributes. */
#include "sim/sim.h"

#include <rdma/ib_user_ioctl_cmds.h>

enum {
    PORT = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    ACCESS = IBV_QP_ACCESS_FLAGS,
    SENDER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
    RECEIVER = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER,
    RC_TUNING = IBV_QP_CUR_STATE | ACCESS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE,
    UD_TUNING = IBV_QP_CUR_STATE | IBV_QP_QKEY
};

static const struct transition {
    enum qp_type type;
    enum ibv_qp_state from, to;
    uint32_t required, optional;
} transitions[] = {
    {QP_RC, IBV_QPS_RESET, IBV_QPS_INIT, PORT | ACCESS, 0},
    {QP_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, PORT | ACCESS},
    {QP_RC, IBV_QPS_INIT, IBV_QPS_RTR,
     RECEIVER | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC,
     ACCESS | IBV_QP_PKEY_INDEX},
    {QP_RC, IBV_QPS_RTR, IBV_QPS_RTS, SENDER, RC_TUNING},
    {QP_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, RC_TUNING},
    {QP_UD, IBV_QPS_RESET, IBV_QPS_INIT, PORT | IBV_QP_QKEY, 0},
    {QP_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, PORT | IBV_QP_QKEY},
    {QP_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {QP_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, UD_TUNING},
    {QP_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, UD_TUNING},
    {QP_UD, IBV_QPS_SQE, IBV_QPS_RTS, 0, UD_TUNING},
    {QP_DCI, IBV_QPS_RESET, IBV_QPS_INIT, PORT, 0},
    {QP_DCI, IBV_QPS_INIT, IBV_QPS_INIT, 0, PORT},
    {QP_DCI, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
    {QP_DCI, IBV_QPS_RTR, IBV_QPS_RTS, SENDER, IBV_QP_MIN_RNR_TIMER},
    {QP_DCI, IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_MIN_RNR_TIMER},
    {QP_DCT, IBV_QPS_RESET, IBV_QPS_INIT, PORT | ACCESS, 0},
    {QP_DCT, IBV_QPS_INIT, IBV_QPS_RTR, RECEIVER, 0},
};

/* The attributes that are plain numbers, and the largest value of each. */
#define ATTRIBUTE(bit, field, limit)                                                               \
    {                                                                                              \
        bit, offsetof(struct ib_uverbs_modify_qp, field),                                          \
            sizeof(((struct ib_uverbs_modify_qp *)0)->field), limit                                \
    }

static const struct attribute {
    uint32_t bit, offset, size, limit;
} attributes[] = {
    ATTRIBUTE(IBV_QP_ACCESS_FLAGS, qp_access_flags, UINT32_MAX),
    ATTRIBUTE(IBV_QP_PKEY_INDEX, pkey_index, 0),
    ATTRIBUTE(IBV_QP_PORT, port_num, 1),
    ATTRIBUTE(IBV_QP_QKEY, qkey, UINT32_MAX),
    ATTRIBUTE(IBV_QP_PATH_MTU, path_mtu, IBV_MTU_4096),
    ATTRIBUTE(IBV_QP_TIMEOUT, timeout, 31),
    ATTRIBUTE(IBV_QP_RETRY_CNT, retry_cnt, 7),
    ATTRIBUTE(IBV_QP_RNR_RETRY, rnr_retry, 7),
    ATTRIBUTE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, MAX_RD_ATOMIC),
    ATTRIBUTE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 31),
    ATTRIBUTE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, MAX_RD_ATOMIC),
    ATTRIBUTE(IBV_QP_DEST_QPN, dest_qp_num, NUMBER_MASK),
};

static enum qp_type type_of(uint8_t verbs_type, uint32_t flags)
{
    if (verbs_type == IBV_QPT_RC)
        return QP_RC;
    if (verbs_type == IBV_QPT_UD)
        return QP_UD;
    if (verbs_type != IBV_QPT_DRIVER || sim_options.no_dc)
        return QP_TYPES;
    return flags & MLX5_QP_FLAG_TYPE_DCT ? QP_DCT : QP_DCI;
}

int qp_create(struct call *call, bool extended)
{
    struct context *context = call->context;
    struct ib_uverbs_ex_create_qp in;
    struct mlx5_ib_create_qp driver;

    call_input_either(call, extended, &in, sizeof(in));
    call_input(call, UVERBS_ATTR_UHW_IN, &driver, sizeof(driver));

    enum qp_type type = type_of(in.qp_type, driver.flags);
    struct object *pd = object_of(context, OBJECT_PD, in.pd_handle);
    struct cq *send_cq = object_of(context, OBJECT_CQ, in.send_cq_handle);
    struct cq *recv_cq = object_of(context, OBJECT_CQ, in.recv_cq_handle);
    struct srq *srq = in.is_srq ? object_of(context, OBJECT_SRQ, in.srq_handle) : NULL;
    struct uar *uar = type == QP_DCT ? NULL : object_of(context, OBJECT_UAR, driver.bfreg_index);

    if (type == QP_TYPES || in.create_flags || (driver.flags & MLX5_QP_FLAG_DCI_STREAM))
        return EOPNOTSUPP;
    if (!pd || !send_cq || !recv_cq || (in.is_srq && !srq) || (type == QP_DCT ? !srq : !uar) ||
        driver.sq_wqe_count > MAX_QUEUE || !powerof2(driver.sq_wqe_count) ||
        driver.rq_wqe_count > MAX_QUEUE || !powerof2(driver.rq_wqe_count) ||
        driver.rq_wqe_shift > (unsigned)__builtin_ctz(MAX_WQE_SIZE))
        return EINVAL;

    struct qp *qp = object_create(context, OBJECT_QP, sizeof(*qp));
    uint32_t rq_bytes = driver.rq_wqe_count << driver.rq_wqe_shift;

    if (!qp || object_pin(&qp->object, driver.buf_addr, rq_bytes + driver.sq_wqe_count * BLOCK))
        return ENOMEM;
    object_use(&qp->object, pd);
    object_use(&qp->object, qp->send_cq = send_cq);
    object_use(&qp->object, qp->recv_cq = recv_cq);
    object_use(&qp->object, qp->srq = srq);
    object_use(&qp->object, qp->uar = uar);
    if (uar)
        LIST_INSERT_HEAD(&uar->qps, qp, of_uar);
    qp->object.user_handle = in.user_handle;
    qp->type = type;
    qp->user_index = driver.uidx;
    qp->dc_key = driver.access_key;
    qp->scatter_to_cqe = type != QP_UD && (driver.flags & MLX5_QP_FLAG_SCATTER_CQE);
    qp->signal_all = in.sq_sig_all;
    qp->rq = (struct receive_queue){.ring = driver.buf_addr,
                                    .record = driver.db_addr,
                                    .size = driver.rq_wqe_count,
                                    .stride = 1 << driver.rq_wqe_shift};
    qp->sq_ring = driver.buf_addr + rq_bytes;
    qp->sq_size = driver.sq_wqe_count;
    qp->record = driver.db_addr + MLX5_SND_DBR * sizeof(__be32);
    qp->random = sim_options.seed ^ (uint64_t)qp->object.number << 32;
    qp_reset(qp);

    /* A DCT gets its number on the way to RTR. */
    struct ib_uverbs_ex_create_qp_resp out = {
        .base = {.qp_handle = qp->object.number,
                 .qpn = type == QP_DCT ? 0 : qp->object.number,
                 .max_send_wr = in.max_send_wr,
                 .max_recv_wr = in.max_recv_wr,
                 .max_send_sge = in.max_send_sge,
                 .max_recv_sge = in.max_recv_sge,
                 .max_inline_data = in.max_inline_data},
        .response_length = sizeof(out)};
    struct mlx5_ib_create_qp_resp driver_out = {0};

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver_out, sizeof(driver_out));
    return 0;
}

uint32_t qp_mtu(const struct qp *qp)
{
    return qp->type == QP_UD ? sim_options.mtu[qp->object.context->adapter]
                             : 128U << qp->attr.path_mtu;
}

/* Discards all work, with no completions. */
void qp_reset(struct qp *qp)
{
    struct object *object;

    requester_forget(qp);
    if (qp->type == QP_DCI)
        responder_abort(&qp->inbound);
    if (qp->type == QP_DCT)
        LIST_FOREACH (object, &fabric.objects[OBJECT_QP], of_type)
            if (((struct qp *)object)->inbound.owner == qp)
                ((struct qp *)object)->inbound.owner = NULL;
    qp->state = IBV_QPS_RESET;
    qp->attr = (struct ib_uverbs_modify_qp){0};
    qp->inbound = (struct inbound){0};
    qp->rq.posted = qp->rq.taken = qp->fetched = qp->freed = 0;
    qp->next_psn = 0;
    qp->unrung_audits = 0;
    qp->mmo = qp->mtu_reported = false;
}

/* Stops both PSNs where they are. The queues are flushed when the QP next runs. */
void qp_enter_error(struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    trace(&qp->object, "enters the error state");
    qp->next_psn = requester_psn(qp);
    qp->cursor = NULL;
    qp->state = IBV_QPS_ERR;
    responder_abort(&qp->inbound);
    if (qp->srq && qp->type != QP_DCI)
        event_raise(&qp->object, IBV_EVENT_QP_LAST_WQE_REACHED);
    requester_schedule(qp);
}

static bool is_allowed(const struct qp *qp, enum ibv_qp_state to, uint32_t mask)
{
    mask &= ~IBV_QP_STATE;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        return qp->type != QP_DCT && mask == 0 &&
               (to == IBV_QPS_RESET || qp->state != IBV_QPS_RESET);
    for (const struct transition *t = transitions; t < transitions + COUNT_OF(transitions); t++)
        if (t->type == qp->type && t->from == qp->state && t->to == to)
            return (mask & ~t->optional) == t->required;
    return false;
}

static int merge_attributes(const struct qp *qp, const struct ib_uverbs_modify_qp *in,
                            struct ib_uverbs_modify_qp *merged)
{
    for (const struct attribute *a = attributes; a < attributes + COUNT_OF(attributes); a++) {
        uint32_t value = 0;

        if (!(in->attr_mask & a->bit))
            continue;
        memcpy(&value, (const char *)in + a->offset, a->size);
        memcpy((char *)merged + a->offset, &value, a->size);
        if (value > a->limit || (value == 0 && (a->bit & (IBV_QP_PORT | IBV_QP_PATH_MTU))))
            return EINVAL;
    }
    if (!(in->attr_mask & IBV_QP_AV))
        return 0;
    merged->dest = in->dest;
    return device_check_path(in->dest.port_num, in->dest.is_global, in->dest.sgid_index,
                             qp->type == QP_RC ? in->dest.dgid : NULL);
}

int qp_modify(struct call *call)
{
    struct ib_uverbs_modify_qp in;

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));

    struct qp *qp = object_of(call->context, OBJECT_QP, in.qp_handle);

    if (!qp)
        return EINVAL;

    enum ibv_qp_state to = in.attr_mask & IBV_QP_STATE ? in.qp_state : qp->state;
    struct ib_uverbs_modify_qp merged = qp->attr;
    int cause = is_allowed(qp, to, in.attr_mask) ? merge_attributes(qp, &in, &merged) : EINVAL;
    unsigned port_mtu = sim_options.mtu[call->context->adapter];

    trace(&qp->object, "state %d to %d with attributes %#x: %s", qp->state, to, in.attr_mask,
          strerror(cause));
    if (cause)
        return cause;
    qp->attr = merged;
    if ((in.attr_mask & IBV_QP_PATH_MTU) && qp_mtu(qp) > port_mtu)
        violation(&qp->object, "its path MTU of %u exceeds the port's %u", qp_mtu(qp), port_mtu);
    if (in.attr_mask & IBV_QP_SQ_PSN)
        qp->next_psn = in.sq_psn & PSN_MASK;
    /* A DCI tells its target where it starts. */
    if (in.attr_mask & IBV_QP_SQ_PSN && qp->type == QP_DCI)
        qp->inbound.psn = qp->next_psn;
    if (in.attr_mask & IBV_QP_RQ_PSN)
        qp->inbound.psn = in.rq_psn & PSN_MASK;
    if (to == IBV_QPS_RESET)
        qp_reset(qp);
    else if (to == IBV_QPS_ERR)
        qp_enter_error(qp);
    else
        qp->state = to;

    struct ib_uverbs_ex_modify_qp_resp out = {.response_length = sizeof(out)};
    struct mlx5_ib_modify_qp_resp driver = {.response_length = sizeof(driver),
                                            .dctn = qp->type == QP_DCT ? qp->object.number : 0};

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver, sizeof(driver));
    return 0;
}

int qp_query(struct call *call)
{
    const uint32_t dct_attributes = IBV_QP_STATE | ACCESS | PORT | RECEIVER;
    struct ib_uverbs_query_qp in;

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));

    const struct qp *qp = object_of(call->context, OBJECT_QP, in.qp_handle);

    if (!qp || (qp->type == QP_DCT && (qp->state != IBV_QPS_RTR || in.attr_mask & ~dct_attributes)))
        return EINVAL;

    const struct ib_uverbs_modify_qp *attr = &qp->attr;
    struct ib_uverbs_query_qp_resp out = {
        .dest = attr->dest,
        .max_recv_wr = qp->rq.size,
        .max_recv_sge = qp->rq.size ? qp->rq.stride / SEGMENT : 0,
        .qkey = attr->qkey,
        .rq_psn = qp->type == QP_RC ? qp->inbound.psn : 0,
        .sq_psn = requester_psn(qp),
        .dest_qp_num = attr->dest_qp_num,
        .qp_access_flags = attr->qp_access_flags,
        .qp_state = qp->state,
        .cur_qp_state = qp->state,
        .path_mtu = attr->path_mtu,
        .max_rd_atomic = attr->max_rd_atomic,
        .max_dest_rd_atomic = attr->max_dest_rd_atomic,
        .min_rnr_timer = attr->min_rnr_timer,
        .port_num = attr->port_num,
        .timeout = attr->timeout,
        .retry_cnt = attr->retry_cnt,
        .rnr_retry = attr->rnr_retry,
        .sq_sig_all = qp->signal_all,
    };

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    return 0;
}
