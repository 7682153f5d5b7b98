/* The adapters: their identities, limits and addresses. Each has one port. */
#include "sim/sim.h"

#include <rdma/ib_user_ioctl_cmds.h>

enum {
    ROCE_GIDS = 4, /* link-local, then IPv4; each as RoCE v1, then v2 */
    PHYSICAL_STATE_DISABLED = 3,
    PHYSICAL_STATE_UP = 5,
    WIDTH_4X = 2,
    SPEED_EDR = 32
};

uint64_t adapter_guid(unsigned adapter)
{
    return UINT64_C(0x0257465400000001) + adapter;
}

uint64_t adapter_image_guid(unsigned adapter)
{
    return adapter_guid(sim_options.one_card ? 0 : adapter);
}

uint16_t adapter_lid(unsigned adapter)
{
    return sim_options.roce ? 0 : adapter + 1;
}

unsigned adapter_gid_count(void)
{
    return sim_options.roce ? ROCE_GIDS : 1;
}

/* The IPv4 addresses belong to the loopback interface, which sysfs names as the port's. */
union ibv_gid adapter_gid(unsigned adapter, unsigned index)
{
    if (index >= 2)
        return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 127, 0, 0, adapter + 1}};
    return (union ibv_gid){.global = {.subnet_prefix = htobe64(UINT64_C(0xfe80) << 48),
                                      .interface_id = htobe64(adapter_guid(adapter))}};
}

/* Routes a packet: by LID on InfiniBand, by GID on RoCE. -1 if no port has the address. */
int adapter_at(uint16_t lid, const uint8_t *gid)
{
    if (!sim_options.roce)
        return lid <= sim_options.adapters ? lid - 1 : -1;
    for (unsigned adapter = 0; adapter < sim_options.adapters; adapter++)
        for (unsigned index = 0; index < ROCE_GIDS; index += 2) {
            union ibv_gid own = adapter_gid(adapter, index);

            if (memcmp(own.raw, gid, sizeof(own)) == 0)
                return (int)adapter;
        }
    return -1;
}

/* gid is NULL for a path that leads nowhere in particular. */
int device_check_path(uint8_t port, bool global, uint8_t gid_index, const uint8_t *gid)
{
    if (port != 1 || (global ? gid_index >= adapter_gid_count() : sim_options.roce))
        return EINVAL;
    if (!sim_options.roce || !gid)
        return 0;
    /* The kernel resolves the peer's MAC address here, within one address family. */
    if (adapter_at(0, gid) < 0)
        return ETIMEDOUT;
    return gid[0] == adapter_gid(0, gid_index).raw[0] ? 0 : EINVAL;
}

int device_get_context(struct call *call)
{
    struct context *context = call->context;
    struct mlx5_ib_alloc_ucontext_req_v2 in;

    call_input(call, UVERBS_ATTR_UHW_IN, &in, sizeof(in));
    context->devx = in.flags & MLX5_IB_ALLOC_UCTX_DEVX;
    if (context->devx && sim_options.no_devx)
        return EOPNOTSUPP;
    if (context->async_pipe >= 0 || !(in.lib_caps & MLX5_LIB_CAP_DYN_UAR))
        return EINVAL;
    context->async_pipe = call_output_pipe(call);
    if (context->async_pipe < 0)
        return EMFILE;

    struct ib_uverbs_get_context_resp out = {.num_comp_vectors = 1};
    struct mlx5_ib_alloc_ucontext_resp driver = {
        .qp_tab_size = 1 << 18,
        .bf_reg_size = sim_options.no_wc ? 0 : 2 * BF_HALF,
        .cache_line_size = 64,
        .max_sq_desc_sz = MAX_WQE_SIZE,
        .max_rq_desc_sz = MAX_WQE_SIZE,
        .max_send_wqebb = MAX_QUEUE,
        .max_recv_wr = MAX_QUEUE,
        .max_srq_recv_wr = MAX_QUEUE,
        .num_ports = 1,
        .response_length = sizeof(driver),
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
    };

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver, sizeof(driver));
    return 0;
}

int device_query(struct call *call)
{
    unsigned adapter = call->context->adapter;
    uint32_t flags =
        IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN;
    struct ib_uverbs_ex_query_device_resp out = {
        .base = {.fw_ver = UINT64_C(20) << 32 | 36 << 16 | 1010,
                 .node_guid = htobe64(adapter_guid(adapter)),
                 .sys_image_guid = htobe64(adapter_image_guid(adapter)),
                 .max_mr_size = UINT64_MAX,
                 .page_size_cap = ~UINT64_C(0xfff),
                 .vendor_id = 0x2c9,
                 .vendor_part_id = 0x101b,
                 .max_qp = 1 << 18,
                 .max_qp_wr = MAX_QUEUE,
                 .device_cap_flags = flags,
                 .max_sge = MAX_SEGMENTS - 2,
                 .max_sge_rd = MAX_SEGMENTS - 2,
                 .max_cq = 1 << 18,
                 .max_cqe = MAX_CQE - 1,
                 .max_mr = 1 << 18,
                 .max_pd = 1 << 16,
                 .max_qp_rd_atom = MAX_RD_ATOMIC,
                 .max_res_rd_atom = MAX_RD_ATOMIC << 18,
                 .max_qp_init_rd_atom = MAX_RD_ATOMIC,
                 .atomic_cap = IBV_ATOMIC_HCA,
                 .max_ah = 1 << 18,
                 .max_srq = 1 << 16,
                 .max_srq_wr = MAX_QUEUE - 1,
                 .max_srq_sge = MAX_SEGMENTS - 1,
                 .max_pkeys = 1,
                 .local_ca_ack_delay = 16,
                 .phys_port_cnt = 1},
        .response_length = MIN(sizeof(out), call_attribute(call, UVERBS_ATTR_CORE_OUT)->len),
        .device_cap_flags_ex = flags,
    };
    struct mlx5_ib_query_device_resp driver = {.response_length = sizeof(driver),
                                               .flags = MLX5_IB_QUERY_DEV_RESP_FLAGS_SCAT2CQE_DCT};

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver, sizeof(driver));
    return 0;
}

int device_query_port(struct call *call)
{
    unsigned adapter = call->context->adapter;
    bool down = fabric.port_down[adapter], roce = sim_options.roce;
    struct ib_uverbs_query_port in;
    struct ib_uverbs_query_port_resp out = {
        .port_cap_flags = roce ? IBV_PORT_IP_BASED_GIDS : 0,
        .max_msg_sz = MAX_MESSAGE,
        .gid_tbl_len = adapter_gid_count(),
        .pkey_tbl_len = 1,
        .lid = adapter_lid(adapter),
        .sm_lid = adapter_lid(0),
        .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = __builtin_ctz(sim_options.mtu[adapter] / 128),
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .phys_state = down ? PHYSICAL_STATE_DISABLED : PHYSICAL_STATE_UP,
        .link_layer = roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = roce ? IBV_QPF_GRH_REQUIRED : 0,
    };

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));
    if (in.port_num != 1)
        return EINVAL;
    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    return 0;
}

/* libmlx5 asks only on RoCE, for the peer's MAC address. */
int device_create_ah(struct call *call)
{
    struct ib_uverbs_create_ah in;

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));

    struct object *pd = object_of(call->context, OBJECT_PD, in.pd_handle);
    int cause = pd ? device_check_path(in.attr.port_num, in.attr.is_global, in.attr.grh.sgid_index,
                                       in.attr.grh.dgid)
                   : EINVAL;

    if (cause)
        return cause;

    struct object *ah = object_create(call->context, OBJECT_AH, sizeof(*ah));
    struct mlx5_ib_create_ah_resp driver = {
        .response_length = sizeof(driver),
        .dmac = {0x02, 0x57, 0x46, 0, 0, adapter_at(in.attr.dlid, in.attr.grh.dgid) + 1}};

    if (!ah)
        return ENOMEM;
    object_use(ah, pd);
    call_output(call, UVERBS_ATTR_CORE_OUT, &ah->number, sizeof(ah->number));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver, sizeof(driver));
    return 0;
}
