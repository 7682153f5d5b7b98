#include "verbs.h"
#include "fuzz.h"

#include "uct/ib/link.h"

#include <sys/eventfd.h>
#include <unistd.h>

/* Exactly as large as it was asked to be, so that an overrun shows. */
struct queue {
    unsigned size, first, end;
    struct entry {
        struct ibv_wc wc;
        struct ibv_sge buffer;
        bool signalled;
    } * entries;
};

struct cq {
    struct ibv_cq base;
    struct queue queue;
};

struct srq {
    struct ibv_srq base;
    struct queue queue;
};

struct qp {
    struct ibv_qp base;
    struct queue sends, receives;
    struct ucs_list list;
};

int fake_objects;
static struct ucs_list qps = {&qps, &qps};

static struct queue new_queue(unsigned size)
{
    return (struct queue){.size = size, .entries = reallocarray(NULL, size, sizeof(struct entry))};
}

static void push(struct queue *queue, struct entry entry)
{
    fuzz_check(queue->end - queue->first < queue->size, "no queue to be overrun");
    queue->entries[queue->end++ % queue->size] = entry;
}

static struct entry *pop(struct queue *queue)
{
    return queue->first == queue->end ? NULL : &queue->entries[queue->first++ % queue->size];
}

static void *create(const void *initial, size_t size)
{
    fake_objects++;
    return memcpy(malloc(size), initial, size);
}

#define CREATE(type, ...) create(&(struct type){__VA_ARGS__}, sizeof(struct type))

static int destroy(void *object)
{
    fake_objects--;
    free(object);
    return 0;
}

static void finish(struct ibv_qp *qp, unsigned count, enum ibv_wc_status status)
{
    for (struct entry *send; count-- && (send = pop(&((struct qp *)qp)->sends));) {
        send->wc.status = status;
        if (send->signalled || status != IBV_WC_SUCCESS)
            push(&((struct cq *)qp->send_cq)->queue, *send);
    }
}

void fake_complete(struct ibv_qp *qp, unsigned count, enum ibv_wc_status status)
{
    finish(qp, count, IBV_WC_SUCCESS);
    if (status == IBV_WC_SUCCESS)
        return;
    qp->state = IBV_QPS_ERR;
    finish(qp, 1, status);
    finish(qp, UINT32_MAX, IBV_WC_WR_FLUSH_ERR);
}

void fake_receive(uint32_t qp_num, uint32_t immediate, const void *bytes, size_t length)
{
    ucs_list_for_each (node, &qps) {
        struct qp *qp = ucs_container_of(node, struct qp, list);
        struct srq *srq = (struct srq *)qp->base.srq;
        struct entry *receive = qp->base.qp_num == qp_num && qp->base.state == IBV_QPS_RTS
                                    ? pop(srq ? &srq->queue : &qp->receives)
                                    : NULL;

        if (!receive)
            continue;
        receive->wc = (struct ibv_wc){.wr_id = receive->wc.wr_id,
                                      .opcode = IBV_WC_RECV,
                                      .byte_len = (uint32_t)length,
                                      .imm_data = immediate,
                                      .qp_num = qp_num,
                                      .wc_flags = IBV_WC_WITH_IMM};
        if (length <= receive->buffer.length)
            memcpy((void *)(uintptr_t)receive->buffer.addr, bytes, length);
        else
            receive->wc.status = IBV_WC_LOC_LEN_ERR;
        push(&((struct cq *)qp->base.recv_cq)->queue, *receive);
    }
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found)
{
    int count = 0;

    for (struct entry *entry; count < most && (entry = pop(&((struct cq *)cq)->queue));)
        found[count++] = entry->wc;
    return count;
}

static int notify(struct ibv_cq *cq, int solicited)
{
    (void)cq, (void)solicited;
    return 0;
}

/* Datagrams leave at once. */
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    const bool is_ud = qp->qp_type == IBV_QPT_UD;

    (void)bad;
    fuzz_check(qp->state >= IBV_QPS_RTS, "no work before a QP is connected");
    for (; request; request = request->next)
        push(&((struct qp *)qp)->sends,
             (struct entry){.wc = {.wr_id = request->wr_id, .qp_num = qp->qp_num},
                            .signalled = is_ud || request->send_flags & IBV_SEND_SIGNALED});
    if (is_ud || qp->state == IBV_QPS_ERR)
        finish(qp, UINT32_MAX, is_ud ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR);
    return 0;
}

static int add_buffers(struct queue *queue, const struct ibv_recv_wr *request)
{
    for (; request; request = request->next)
        push(queue, (struct entry){.wc.wr_id = request->wr_id, .buffer = *request->sg_list});
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
    (void)bad;
    return add_buffers(&((struct qp *)qp)->receives, request);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
    (void)bad;
    return add_buffers(&((struct srq *)srq)->queue, request);
}

struct ibv_context fake_context = {.device = &(struct ibv_device){.name = "fuzz"},
                                   .ops = {.poll_cq = poll_cq,
                                           .req_notify_cq = notify,
                                           .post_send = post_send,
                                           .post_recv = post_recv,
                                           .post_srq_recv = post_srq_recv}};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return CREATE(ibv_comp_channel, .context = context, .fd = eventfd(0, 0));
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    return destroy(channel);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    (void)comp_vector;
    return CREATE(cq, {.context = context, .channel = channel, .cq_context = cq_context},
                  new_queue((unsigned)cqe));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    free(((struct cq *)cq)->queue.entries);
    return destroy(cq);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    return CREATE(srq, {.context = &fake_context, .pd = pd}, new_queue(srq_init_attr->attr.max_wr));
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    free(((struct srq *)srq)->queue.entries);
    return destroy(srq);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    static uint32_t number;
    struct qp *qp = CREATE(qp,
                           .base = {.context = &fake_context,
                                    .pd = pd,
                                    .send_cq = qp_init_attr->send_cq,
                                    .recv_cq = qp_init_attr->recv_cq,
                                    .srq = qp_init_attr->srq,
                                    .qp_num = number = ucs_list_empty(&qps) ? 1 : number + 1,
                                    .qp_type = qp_init_attr->qp_type},
                           .sends = new_queue(qp_init_attr->cap.max_send_wr),
                           .receives = new_queue(qp_init_attr->cap.max_recv_wr));

    ucs_list_append(&qps, &qp->list);
    return &qp->base;
}

int ibv_destroy_qp(struct ibv_qp *base)
{
    struct qp *qp = (struct qp *)base;

    ucs_list_remove(&qp->list);
    free(qp->sends.entries);
    free(qp->receives.entries);
    return destroy(qp);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    if (attr->qp_state == IBV_QPS_ERR)
        fake_complete(qp, 0, IBV_WC_WR_FLUSH_ERR);
    else if (qp->state == IBV_QPS_ERR ||
             (attr_mask & IBV_QP_DEST_QPN && attr->dest_qp_num > IB_PSN_MASK))
        return EINVAL;
    qp->state = attr->qp_state;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    (void)attr_mask, (void)init_attr;
    *attr = (struct ibv_qp_attr){.qp_state = qp->state};
    return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    errno = EINVAL;
    return attr->dlid ? CREATE(ibv_ah, .pd = pd) : NULL;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return destroy(ah);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    (void)iova, (void)access;
    return CREATE(ibv_mr, .pd = pd, .addr = addr, .length = length);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    return destroy(mr);
}
