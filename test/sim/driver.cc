#include "driver.h"

#include <poll.h>

std::vector<int> Adapter::events() const
{
    std::vector<int> types;
    pollfd readable = {context->async_fd, POLLIN, 0};

    for (ibv_async_event event; poll(&readable, 1, 0) > 0; ibv_ack_async_event(&event)) {
        require(ibv_get_async_event(context, &event) == 0, "cannot read an event");
        types.push_back(event.event_type);
    }
    return types;
}

Qp::Qp(Adapter &owner, const QpOptions &wanted) : adapter(owner), options(wanted)
{
    ibv_qp_init_attr_ex attr = {};
    mlx5dv_qp_init_attr mlx5 = {};
    mlx5dv_obj layout = {};
    Kind kind = options.kind;

    attr.send_cq = attr.recv_cq = options.cq ? options.cq : adapter.new_cq();
    attr.srq = options.srq;
    attr.qp_type = kind == RC ? IBV_QPT_RC : kind == UD ? IBV_QPT_UD : IBV_QPT_DRIVER;
    attr.comp_mask = IBV_QP_INIT_ATTR_PD;
    attr.pd = options.domain ? options.domain : adapter.domain;
    if (kind != DCT)
        attr.cap = {16, kind == DCI || attr.srq ? 0U : 16U, 4, 1, 128};
    if (kind == DCI || kind == DCT) {
        mlx5.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
        mlx5.dc_init_attr.dc_type = kind == DCI ? MLX5DV_DCTYPE_DCI : MLX5DV_DCTYPE_DCT;
        mlx5.dc_init_attr.dct_access_key = kind == DCT ? DC_KEY : 0;
    }
    if (options.mmo) {
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        mlx5.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
        mlx5.send_ops_flags = MLX5DV_QP_EX_WITH_MEMCPY;
    }
    qp = adapter.own(mlx5dv_create_qp(adapter.context, &attr, &mlx5), ibv_destroy_qp);
    layout.qp = {qp, &dv};
    layout.cq = {attr.send_cq, &cq};
    require(mlx5dv_init_obj(&layout, MLX5DV_OBJ_CQ | (kind == DCT ? 0 : MLX5DV_OBJ_QP)) == 0,
            "no layout");
}

int Qp::modify(ibv_qp_state state, int mask, ibv_qp_attr attr) const
{
    attr.qp_state = state;
    return ibv_modify_qp(qp, &attr, mask | IBV_QP_STATE);
}

void Qp::start(const ibv_ah_attr &path, uint32_t peer)
{
    constexpr int RECEIVER = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    constexpr int SENDER =
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    const int masks[][3] = {{IBV_QP_ACCESS_FLAGS,
                             RECEIVER | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC,
                             SENDER},
                            {IBV_QP_QKEY, 0, 0},
                            {0, IBV_QP_PATH_MTU, SENDER},
                            {IBV_QP_ACCESS_FLAGS, RECEIVER, 0}};
    const int *mask = masks[options.kind];
    ibv_qp_attr attr = {};

    attr.port_num = 1;
    attr.qkey = QKEY;
    attr.qp_access_flags = options.rights;
    attr.ah_attr = path;
    attr.path_mtu = options.mtu;
    attr.dest_qp_num = peer;
    attr.rq_psn = attr.sq_psn = options.psn;
    attr.max_rd_atomic = attr.max_dest_rd_atomic = 4;
    attr.min_rnr_timer = 1;
    attr.timeout = options.timeout;
    attr.retry_cnt = 7;
    attr.rnr_retry = options.rnr_retry;
    produced = 0;
    require(modify(IBV_QPS_INIT, mask[0] | IBV_QP_PORT | IBV_QP_PKEY_INDEX, attr) == 0 &&
                modify(IBV_QPS_RTR, mask[1], attr) == 0 &&
                (options.kind == DCT || modify(IBV_QPS_RTS, mask[2] | IBV_QP_SQ_PSN, attr) == 0),
            "cannot start a QP");
}

ibv_qp_attr Qp::query() const
{
    ibv_qp_attr attr = {};
    ibv_qp_init_attr initial;

    require(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &initial) == 0,
            "cannot query a QP");
    return attr;
}

Bytes Qp::write(const Wqe &wqe)
{
    mlx5_wqe_ctrl_seg control = {};
    Bytes bytes((sizeof(control) + wqe.body.size() + 63) / 64 * 64);

    mlx5dv_set_ctrl_seg(&control, produced, wqe.opcode, wqe.modifier, qp->qp_num, wqe.flags,
                        1 + wqe.body.size() / 16, 0, wqe.immediate);
    memcpy(bytes.data(), &control, sizeof(control));
    std::copy(wqe.body.begin(), wqe.body.end(), bytes.begin() + sizeof(control));
    for (size_t at = 0; at < bytes.size(); at += 64)
        memcpy((uint8_t *)dv.sq.buf + produced++ % dv.sq.wqe_cnt * 64, &bytes[at], 64);
    return bytes;
}

void Qp::record() const
{
    __atomic_store_n(&dv.dbrec[MLX5_SND_DBR], htobe32(produced), __ATOMIC_SEQ_CST);
}

void Qp::ring(const Bytes &wqe, bool blueflame)
{
    auto *words = (uint64_t *)((uint8_t *)dv.bf.reg + half);

    // Last word first, so that the engine sees the whole copy or nothing.
    for (size_t i = blueflame ? wqe.size() / 8 : 1; i-- > 0;)
        __atomic_store_n(&words[i], ((const uint64_t *)wqe.data())[i], __ATOMIC_SEQ_CST);
    half ^= dv.bf.size;
}

void Qp::post(const Wqe &wqe)
{
    Bytes bytes = write(wqe);

    record();
    ring(bytes);
}

void Qp::receive(void *buffer, uint32_t size, uint32_t key) const
{
    ibv_sge part = {(uintptr_t)buffer, size, key};
    ibv_recv_wr request = {0, nullptr, &part, 1}, *bad;

    require((options.srq ? ibv_post_srq_recv(options.srq, &request, &bad)
                         : ibv_post_recv(qp, &request, &bad)) == 0,
            "cannot post a receive");
}

std::vector<mlx5_cqe64> Qp::cqes()
{
    std::vector<mlx5_cqe64> found;

    weft_sim("sync");
    for (;; consumed++) {
        mlx5_cqe64 *cqe = (mlx5_cqe64 *)cq.buf + consumed % cq.cqe_cnt;
        uint8_t op_own = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE);

        if (op_own >> 4 == MLX5_CQE_INVALID || (op_own & 1) != (consumed / cq.cqe_cnt & 1))
            break;
        found.push_back(*cqe);
    }
    cq.dbrec[0] = htobe32(consumed);
    return found;
}

std::vector<int> Qp::results()
{
    std::vector<int> syndromes;

    for (const mlx5_cqe64 &cqe : cqes())
        syndromes.push_back(cqe.op_own >> 4 >= MLX5_CQE_REQ_ERR
                                ? ((const uint8_t *)&cqe)[offsetof(mlx5_err_cqe, syndrome)]
                                : 0);
    return syndromes;
}

void connect(Qp &one, Qp &other)
{
    one.start(other.adapter.address(), other.qp->qp_num);
    other.start(one.adapter.address(), one.qp->qp_num);
}

mlx5_wqe_av vector_to(Qp &from, const Qp &to)
{
    ibv_ah_attr path = to.adapter.address();
    mlx5dv_ah handle = {};
    mlx5dv_obj layout = {};

    layout.ah = {from.adapter.own(ibv_create_ah(from.adapter.pd, &path), ibv_destroy_ah), &handle};
    require(mlx5dv_init_obj(&layout, MLX5DV_OBJ_AH) == 0, "no address vector");

    mlx5_wqe_av av = *handle.av;

    av.dqp_dct = htobe32(to.qp->qp_num | MLX5_EXTENDED_UD_AV);
    av.key.dc_key = htobe64(to.options.kind == DCT ? DC_KEY : (uint64_t)QKEY << 32);
    return av;
}
