/*
 * dc_mlx5: one target (DCT) receives for all links, and a few initiators (DCIs) send for them. A
 * link keeps a DCI until all its work there is done, which keeps its order, and means that a failed
 * DCI holds the work of one link alone.
 */
#include "uct/ib/mlx5/doorbell.h"

#include <errno.h>
#include <limits.h>

enum {
    DCIS = 8,
    TURN = IB_SIGNAL_INTERVAL /* blocks that a link may post while others wait */
};

struct dci {
    struct ib_mlx5_sq sq;
    uint32_t turn_start;
    bool promised; /* just given to a link that waited, and not yet used */
};

struct dc_iface {
    struct ib_mlx5_iface base;
    struct ibv_qp *target;
    struct ib_qp_record *target_record;
    uint64_t key;
    struct ucs_list waiters;
    struct dci dcis[DCIS];
};

struct dc_link {
    struct ib_link base;
    struct ucs_list waiting;
};

static struct dc_iface *dc_of(struct ib_iface *iface)
{
    return ucs_container_of(iface, struct dc_iface, base.base);
}

static struct dci *dci_of(struct ib_sq *sq)
{
    return ucs_container_of(sq, struct dci, sq.base);
}

static struct ucs_list *waiting_of(struct ib_link *link)
{
    return &ucs_container_of(link, struct dc_link, base)->waiting;
}

static struct ibv_qp_attr dc_attributes(const struct ib_iface *iface)
{
    return (struct ibv_qp_attr){
        .path_mtu = iface->self.port.mtu,
        .qp_access_flags = ib_remote_access(iface),
        .ah_attr = ib_path_to(iface->device, &iface->self.port),
        .max_rd_atomic = (uint8_t)MIN(iface->device->adapter->attr.max_qp_init_rd_atom, 16),
        .min_rnr_timer = IB_RNR_TIMER,
        .port_num = iface->device->port,
        .timeout = ib_ack_timeout(iface, false),
        .retry_cnt = IB_RETRIES,
        .rnr_retry = IB_RNR_FOR_EVER};
}

static bool activate(struct ib_sq *sq)
{
    struct ibv_qp_attr attr = dc_attributes(sq->iface);

    if (!ib_qp_modify(sq->qp, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT) ||
        !ib_qp_modify(sq->qp, &attr, IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV) ||
        !ib_qp_modify(sq->qp, &attr, IBV_QPS_RTS, IB_RTS_MASK))
        return false;
    sq->record->path_mtu = (uint16_t)ib_mtu_bytes(attr.path_mtu);
    ib_qp_set_state(sq->record, "RTS");
    return true;
}

static bool open_dci(struct ib_iface *iface, struct dci *dci)
{
    struct mlx5dv_qp_init_attr extras = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC |
                                                      MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                         .create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
                                         .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};

    if (ib_mlx5_create_qp(iface, &dci->sq, &extras) && ib_sq_init(&dci->sq.base, iface, false) &&
        activate(&dci->sq.base))
        return true;

    const int error = errno;

    ib_sq_cleanup(&dci->sq.base);
    errno = error;
    return false;
}

static void assign(struct ib_sq *sq, struct ib_link *link)
{
    if (sq->link)
        sq->link->sq = &sq->iface->no_queue;
    sq->link = link;
    dci_of(sq)->turn_start = sq->next;
    sq->epoch = sq->iface->epoch - 1;
    if (link) {
        link->sq = sq;
        ucs_list_detach(waiting_of(link));
    }
}

static bool is_free(struct ib_sq *sq)
{
    return sq->qp && !sq->stopped && !dci_of(sq)->promised && ib_sq_is_idle(sq);
}

static void review_soon(struct ib_sq *sq)
{
    ucs_list_enlist(&sq->iface->advanced, &sq->advanced);
    sq->iface->busy = true;
}

/* The host tries its refused work after this poll. If it has none, the next poll moves on. */
static void review(struct ib_sq *sq)
{
    const struct ucs_list *waiters = &dc_of(sq->iface)->waiters;

    dci_of(sq)->promised = false;
    if (ucs_list_empty(waiters) || !is_free(sq))
        return;
    assign(sq, &ucs_container_of(waiters->next, struct dc_link, waiting)->base);
    dci_of(sq)->promised = true;
    review_soon(sq);
}

/* An unclaimed DCI, or else a new one, or else an idle one, which its last user must do without. */
static struct ib_sq *find_free(struct dc_iface *iface)
{
    struct ib_sq *idle = NULL;

    for (struct dci *dci = iface->dcis; dci < iface->dcis + DCIS; dci++) {
        struct ib_sq *sq = &dci->sq.base;

        if ((!sq->qp && !open_dci(&iface->base.base, dci)) || !is_free(sq))
            continue;
        if (!sq->link)
            return sq;
        idle = sq;
    }
    return idle;
}

static bool claim(struct ib_link *link)
{
    struct dc_iface *iface = dc_of(link->iface);
    const bool contended = !ucs_list_empty(&iface->waiters);
    struct ib_sq *sq = link->sq;

    if (sq->qp)
        return !contended || sq->next - dci_of(sq)->turn_start + IB_WQE_BLOCKS <= TURN;
    if (!contended && (sq = find_free(iface))) {
        assign(sq, link);
        return true;
    }
    ucs_list_enlist(&iface->waiters, waiting_of(link));
    for (struct dci *dci = iface->dcis; dci < iface->dcis + DCIS; dci++)
        if (dci->sq.base.link && !dci->sq.base.stopped)
            ib_sq_signal(&dci->sq.base);
    return false;
}

/* With more links than DCIs, each is soon wanted by another, so its end must be reported. */
static void set_signalling(struct ib_iface *iface)
{
    iface->signal_below = iface->link_count > DCIS ? INT_MAX : IB_SEND_BUDGET / 2;
}

static bool create(struct ib_link *link)
{
    const struct dc_iface *iface = dc_of(link->iface);

    ucs_list_init(waiting_of(link));
    link->ours.qp_num = iface->target->qp_num;
    link->ours.dc_key = iface->key;
    set_signalling(link->iface);
    return true;
}

static bool connect_link(struct ib_link *link, const struct ib_terms *theirs)
{
    const struct ib_device *device = link->iface->device;
    struct ibv_ah_attr attr = ib_path_to(device, &link->peer.port);
    struct ibv_ah *path = ibv_create_ah(device->adapter->pd, &attr);
    struct mlx5dv_ah layout = {0};

    if (!path)
        return false;
    mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {path, &layout}}, MLX5DV_OBJ_AH);

    struct mlx5_wqe_av vector = *layout.av;
    const bool extended = attr.is_global || vector.dqp_dct & htobe32(MLX5_EXTENDED_UD_AV);

    ibv_destroy_ah(path);
    vector.key.dc_key = htobe64(theirs->dc_key);
    vector.dqp_dct = htobe32((theirs->qp_num & IB_PSN_MASK) | (extended ? MLX5_EXTENDED_UD_AV : 0));
    memcpy(link->vector, &vector, IB_VECTOR_MAX);
    link->vector_size = extended ? IB_VECTOR_MAX : IB_SEGMENT;
    return true;
}

/* A DCI that failed has been drained by now, and goes back into service through a reset. */
static void destroy(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;
    struct ib_sq *sq = link->sq;

    ucs_list_detach(waiting_of(link));
    set_signalling(iface);
    if (!sq->qp)
        return;
    assign(sq, NULL);
    if (sq->stopped) {
        const bool reset =
            sq->drained && ib_qp_modify(sq->qp, &(struct ibv_qp_attr){0}, IBV_QPS_RESET, 0);

        ib_sq_rewind(sq);
        if (!reset || !activate(sq)) {
            ib_sq_cleanup(sq);
            if (iface->closing || !open_dci(iface, dci_of(sq)))
                return;
        }
    }
    review_soon(sq);
}

static struct ibv_qp *create_target(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq,
                                    uint64_t key)
{
    struct ibv_qp_init_attr_ex attr = {.send_cq = cq,
                                       .recv_cq = cq,
                                       .srq = srq,
                                       .qp_type = IBV_QPT_DRIVER,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = pd};
    struct mlx5dv_qp_init_attr extras = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = key}};

    return mlx5dv_create_qp(pd->context, &attr, &extras);
}

/* A DCT has its number only once it is ready to receive. */
static bool start(struct ib_iface *base)
{
    struct dc_iface *iface = dc_of(base);
    struct ibv_qp_attr attr = dc_attributes(base);

    ucs_list_init(&iface->waiters);
    iface->key = ucs_random();
    if (!ib_mlx5_start(base) || !open_dci(base, iface->dcis))
        return false;
    iface->target = create_target(base->device->adapter->pd, iface->base.receives.cq,
                                  iface->base.srq.srq, iface->key);
    if (!iface->target ||
        !ib_qp_modify(iface->target, &attr, IBV_QPS_INIT,
                      IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) ||
        !ib_qp_modify(iface->target, &attr, IBV_QPS_RTR,
                      IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_MIN_RNR_TIMER) ||
        !(iface->target_record = ib_qp_publish(iface->target, base->record, false)))
        return false;
    iface->target_record->path_mtu = (uint16_t)ib_mtu_bytes(attr.path_mtu);
    ib_qp_set_state(iface->target_record, "RTR");
    return true;
}

static void stop(struct ib_iface *base)
{
    struct dc_iface *iface = dc_of(base);

    for (struct dci *dci = iface->dcis; dci < iface->dcis + DCIS; dci++)
        ib_sq_cleanup(&dci->sq.base);
    if (iface->target)
        ibv_destroy_qp(iface->target);
    ucs_unpublish(iface->target_record);
    iface->target = NULL;
    iface->target_record = NULL;
    ib_mlx5_stop(base);
}

static void post(struct ib_link *link, const struct ib_wqe *wqe, enum ib_purpose purpose)
{
    ib_post(link, wqe, purpose, true);
}

static UCS_NOINLINE bool send_any(struct ib_link *link, unsigned type, uint64_t word,
                                  const void *data, size_t length)
{
    return ib_send(link, type, word, data, length, true);
}

static bool send_message(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                         size_t length)
{
    struct ib_link *link = ib_link_of(base);

    return ib_mlx5_can_send_word(link, length, true)
               ? ib_mlx5_send_word(link, type, word, data, true)
               : send_any(link, type, word, data, length);
}

static void commit(struct uct_link *base, unsigned type, uint64_t word, size_t length)
{
    struct ib_link *link = ib_link_of(base);

    ib_commit(link, type, word, link->iface->bounces->data + IB_WORD, length, true);
}

static bool rma(struct uct_link *base, const struct uct_rma *operation)
{
    return ib_rma(ib_link_of(base), operation, true);
}

static const struct ib_driver driver = {IB_MLX5_DRIVER,
                                        .name = "dc_mlx5",
                                        .iface_size = sizeof(struct dc_iface),
                                        .link_size = sizeof(struct dc_link),
                                        .shares_queues = true,
                                        .start = start,
                                        .stop = stop,
                                        .create = create,
                                        .connect = connect_link,
                                        .destroy = destroy,
                                        .post = post,
                                        .repost = ib_mlx5_repost,
                                        .claim = claim,
                                        .review = review};

static ucs_status_t open_iface(struct uct_device *device, struct uct_host *host,
                               struct uct_iface **iface)
{
    return ib_iface_open(device, host, &driver, 0, iface);
}

/* No capability says whether DC works; a virtual function, for one, may lack it. */
static bool has_dc(const struct ib_device *device)
{
    struct ibv_pd *pd = device->adapter->pd;
    struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});
    struct ibv_qp *target = cq && srq ? create_target(pd, cq, srq, 1) : NULL;

    if (target)
        ibv_destroy_qp(target);
    if (srq)
        ibv_destroy_srq(srq);
    if (cq)
        ibv_destroy_cq(cq);
    return target != NULL;
}

static const char *check(struct ib_device *device)
{
    const char *reason = ib_mlx5_check(device);

    return reason || has_dc(device) ? reason : "the adapter cannot create a DC target";
}

static const struct uct_transport transport = {IB_LINK_OPERATIONS,
                                               .send = send_message,
                                               .reserve = ib_reserve,
                                               .commit = commit,
                                               .send_pieces = ib_send_pieces,
                                               .rma = rma,
                                               .poll = ib_mlx5_poll,
                                               .open = open_iface,
                                               .id = UCT_DC_MLX5};

const struct ib_offer ib_dc_mlx5_offer = {&transport, check};
