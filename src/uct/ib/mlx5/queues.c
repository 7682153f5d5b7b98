/* Creating the adapter's queues through libmlx5, and finding where they are. */
#include "uct/ib/mlx5/mlx5.h"

#include <errno.h>

enum {
    ARM_REGISTER = 0x20,
    NO_CQE = MLX5_CQE_INVALID << 4 | MLX5_CQE_OWNER_MASK
};

_Static_assert(offsetof(struct ib_mlx5_link, sq) == offsetof(struct ib_rc_link, sq),
               "ib_own_sq serves both");

const char *ib_mlx5_check(struct ib_device *device)
{
    if (!mlx5dv_is_supported(device->adapter->context->device))
        return "the adapter is not an mlx5 one";
    return ib_rc_check(device);
}

static bool open_cq(struct ib_iface *iface, struct ib_mlx5_cq *cq, uint32_t entries)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = entries - 1, .cq_context = cq, .channel = iface->events.channel};
    struct mlx5dv_cq_init_attr extras = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                         .cqe_size = sizeof(struct mlx5_cqe64)};
    struct mlx5dv_cq layout = {0};

    *cq = (struct ib_mlx5_cq){
        .cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(iface->device->adapter->context, &attr, &extras))};
    if (!cq->cq || (errno = mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq->cq, &layout}},
                                            MLX5DV_OBJ_CQ)) != 0)
        return false;
    cq->next = cq->entries = layout.buf;
    cq->expected = MLX5_CQE_RESP_SEND_IMM << 4 | MLX5_INLINE_SCATTER_32;
    cq->size = layout.cqe_cnt;
    cq->record = layout.dbrec;
    cq->arm_register = (uint64_t *)((char *)layout.cq_uar + ARM_REGISTER);
    cq->number = layout.cqn;
    /* libmlx5 tells a fresh entry by its opcode; we look at the owner bit alone. */
    for (uint32_t i = 0; i < cq->size; i++)
        cq->entries[i].op_own = NO_CQE;
    return true;
}

static bool open_srq(struct ib_mlx5_iface *iface)
{
    struct ibv_srq_init_attr attr = {.attr = {iface->base.receive_chunks.most, 1, 0}};
    struct ib_mlx5_srq *srq = &iface->srq;
    struct mlx5dv_srq layout = {0};

    srq->srq = ibv_create_srq(iface->base.device->adapter->pd, &attr);
    if (!srq->srq || (errno = mlx5dv_init_obj(&(struct mlx5dv_obj){.srq = {srq->srq, &layout}},
                                              MLX5DV_OBJ_SRQ)) != 0)
        return false;
    srq->entries = layout.buf;
    srq->record = layout.dbrec;
    errno = EPROTO;
    return layout.stride == sizeof(*srq->entries) && layout.head == 0;
}

/* Without write-combining there are no thread domains, and QPs share the context's registers. */
static bool open_domain(struct ib_mlx5_iface *iface)
{
    const struct ib_adapter *adapter = iface->base.device->adapter;

    iface->thread_domain = ibv_alloc_td(adapter->context, &(struct ibv_td_init_attr){0});

    struct ibv_parent_domain_init_attr attr = {.pd = adapter->pd, .td = iface->thread_domain};

    iface->pd = attr.td ? ibv_alloc_parent_domain(adapter->context, &attr) : adapter->pd;
    return iface->pd != NULL;
}

bool ib_mlx5_start(struct ib_iface *base)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(base);
    const bool receives = base->driver->repost;

    return open_domain(iface) && open_cq(base, &iface->sends, IB_SEND_CQES) &&
           open_cq(base, &iface->receives, receives ? IB_RECEIVE_ENTRIES : 2) &&
           (!receives || open_srq(iface));
}

void ib_mlx5_stop(struct ib_iface *base)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(base);

    if (iface->srq.srq)
        ibv_destroy_srq(iface->srq.srq);
    if (iface->receives.cq)
        ibv_destroy_cq(iface->receives.cq);
    if (iface->sends.cq)
        ibv_destroy_cq(iface->sends.cq);
    if (iface->thread_domain && iface->pd)
        ibv_dealloc_pd(iface->pd);
    if (iface->thread_domain)
        ibv_dealloc_td(iface->thread_domain);
    memset(&iface->receives, 0, sizeof(*iface) - offsetof(struct ib_mlx5_iface, receives));
}

bool ib_mlx5_create_qp(struct ib_iface *base, struct ib_mlx5_sq *sq,
                       struct mlx5dv_qp_init_attr *extras)
{
    struct ib_mlx5_iface *iface = ib_mlx5_of(base);
    const bool dc = extras->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_DC;
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = iface->sends.cq,
        .recv_cq = iface->receives.cq,
        .srq = dc ? NULL : iface->srq.srq,
        .cap = {IB_SQ_BLOCKS / IB_WQE_BLOCKS, 0, IB_WQE_PIECES, 0, IB_INLINE_MAX},
        .qp_type = dc ? IBV_QPT_DRIVER : IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = iface->pd};
    struct mlx5dv_qp layout = {0};

    if (extras->send_ops_flags) {
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
        extras->comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
    }
    sq->base.qp = ib_events_adopt(&base->events,
                                  mlx5dv_create_qp(base->device->adapter->context, &attr, extras));
    if (!sq->base.qp || (errno = mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {sq->base.qp, &layout}},
                                                 MLX5DV_OBJ_QP)) != 0)
        return false;
    sq->base.ring = layout.sq.buf;
    sq->base.byte_mask = layout.sq.wqe_cnt * layout.sq.stride - 1;
    sq->base.doorbell = ib_mlx5_doorbell;
    sq->base.doorbell_record = &layout.dbrec[MLX5_SND_DBR];
    sq->doorbell_register = layout.bf.reg;
    if (iface->thread_domain && !iface->blueflame && layout.bf.size >= IB_BLOCK) {
        iface->blueflame = (uintptr_t)layout.bf.reg;
        iface->half_size = layout.bf.size;
    }
    return true;
}

bool ib_mlx5_create_rc(struct ib_link *link, uint64_t operations)
{
    struct mlx5dv_qp_init_attr extras = {.send_ops_flags = operations};

    return ib_mlx5_create_qp(link->iface, &ucs_container_of(link, struct ib_mlx5_link, base)->sq,
                             &extras) &&
           ib_rc_adopt(link);
}
