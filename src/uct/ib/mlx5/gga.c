/*
 * gga_mlx5: puts and gets by the adapter's DMA engine, between processes that share the adapter, as
 * a host and its DPU do. Nothing crosses the QP's connection but the probes that watch the peer.
 */
#include "uct/ib/mlx5/keys.h"
#include "uct/ib/post.h"

#include <stdlib.h>

enum {
    COPY_MAX = 2 << 20,
    DMA_MODIFIER = 1 << 24,
    ALIASES = 256
};

struct alias {
    struct ib_exported_key key;
    struct mlx5dv_devx_obj *object;
    uint32_t lkey;
};

struct gga_iface {
    struct ib_mlx5_iface base;
    struct ibv_mr *scratch; /* the engine writes here */
};

struct gga_link {
    struct ib_mlx5_link base;
    struct alias *aliases;
    unsigned alias_count;
};

static struct gga_iface *gga_of(struct ib_iface *iface)
{
    return ucs_container_of(iface, struct gga_iface, base.base);
}

static struct gga_link *gga_link_of(struct ib_link *link)
{
    return ucs_container_of(link, struct gga_link, base.base);
}

static void drop_aliases(struct gga_link *link)
{
    while (link->alias_count)
        mlx5dv_devx_obj_destroy(link->aliases[--link->alias_count].object);
}

/* NULL for "not now". A full table is emptied once no WQE can be using it. */
static const struct alias *alias_for(struct gga_link *link, const uint8_t *key)
{
    struct ib_link *base = &link->base.base;

    for (unsigned i = link->alias_count; i-- > 0;)
        if (memcmp(&link->aliases[i].key, key, UCT_KEY_SIZE) == 0)
            return &link->aliases[i];
    if (link->alias_count == ALIASES) {
        if (base->sq->done != base->sq->next) {
            ib_sq_signal(base->sq);
            return NULL;
        }
        drop_aliases(link);
    }

    struct alias *alias = &link->aliases[link->alias_count];

    memcpy(&alias->key, key, UCT_KEY_SIZE);
    alias->object = ib_key_import(base->iface->device->adapter, &alias->key, &alias->lkey);
    if (!alias->object) {
        ib_link_fail(base, UCS_ERR_INVALID_ADDR, "cannot import the peer's key: %m");
        return NULL;
    }
    link->alias_count++;
    return alias;
}

static bool rma(struct uct_link *base, const struct uct_rma *operation)
{
    struct ib_link *link = ib_link_of(base);
    const struct alias *alias =
        link->phase == IB_OPEN && link->owned ? alias_for(gga_link_of(link), operation->key) : NULL;
    struct ibv_sge local;

    if (!alias || !ib_link_has_room(link) || !ib_stage_rma(link, operation, &local))
        return false;

    const struct ibv_sge remote = {operation->remote_address, local.length, alias->lkey};
    const struct ibv_mr *scratch = gga_of(link->iface)->scratch;
    const bool puts = operation->opcode == UCT_PUT;
    const uint32_t offset = ib_wqe_begin(link, false);
    struct ib_data_segment *segments = ib_sq_at(link->sq, offset);

    segments[0] = ib_data_segment((struct ibv_sge){(uintptr_t)scratch->addr, 0, scratch->lkey});
    segments[1] = ib_data_segment(puts ? local : remote);
    segments[2] = ib_data_segment(puts ? remote : local);
    ib_wqe_end_at(link->sq, offset + 3 * IB_SEGMENT, DMA_MODIFIER | MLX5_OPCODE_MMO, 0, IB_FOR_MMO,
                  local.length, false);
    ib_submit_op(link->sq, operation->length);
    return true;
}

static bool create(struct ib_link *link)
{
    gga_link_of(link)->aliases = reallocarray(NULL, ALIASES, sizeof(struct alias));
    return gga_link_of(link)->aliases && ib_mlx5_create_rc(link, MLX5DV_QP_EX_WITH_MEMCPY);
}

static void destroy(struct ib_link *base)
{
    struct gga_link *link = gga_link_of(base);

    ib_rc_destroy(base);
    drop_aliases(link);
    free(link->aliases);
    link->aliases = NULL;
}

static bool start(struct ib_iface *iface)
{
    gga_of(iface)->scratch = ib_buffer_alloc(iface->device->adapter, UCS_CACHE_LINE);
    return gga_of(iface)->scratch && ib_mlx5_start(iface);
}

static void stop(struct ib_iface *iface)
{
    ib_mlx5_stop(iface);
    ib_buffer_free(gga_of(iface)->scratch);
    gga_of(iface)->scratch = NULL;
}

static const struct ib_driver driver = {IB_MLX5_DRIVER,
                                        .name = "gga_mlx5",
                                        .iface_size = sizeof(struct gga_iface),
                                        .link_size = sizeof(struct gga_link),
                                        .start = start,
                                        .stop = stop,
                                        .create = create,
                                        .connect = ib_rc_connect,
                                        .destroy = destroy,
                                        .post = ib_rc_post};

/* The functions of one adapter have the same system image GUID. */
static ucs_status_t open_iface(struct uct_device *device, struct uct_host *host,
                               struct uct_iface **iface)
{
    const uint64_t guid = ib_device_of(device)->adapter->attr.sys_image_guid;
    const uint32_t kin = (uint32_t)(guid % UINT32_MAX) + 1;
    const ucs_status_t status = ib_iface_open(device, host, &driver, kin, iface);

    if (status == UCS_OK) {
        (*iface)->atomics = false;
        (*iface)->max_rma_copy = 0;
    }
    return status;
}

static const char *check(struct ib_device *device)
{
    struct mlx5dv_context limits = {.comp_mask = MLX5DV_CONTEXT_MASK_WR_MEMCPY_LENGTH};
    const char *reason = ib_mlx5_check(device);

    if (reason)
        return reason;
    if (mlx5dv_query_device(device->adapter->context, &limits) != 0 || !limits.max_wr_memcpy_length)
        return "the adapter has no DMA engine";
    if (!ib_keys_enable(device->adapter))
        return "the adapter cannot share keys between its functions";
    device->base.domain = &device->adapter->exports.base;
    device->max_transfer = MIN(limits.max_wr_memcpy_length, COPY_MAX);
    return NULL;
}

static const struct uct_transport transport = {IB_LINK_OPERATIONS, .rma = rma, .poll = ib_mlx5_poll,
                                               .open = open_iface, .id = UCT_GGA_MLX5};

const struct ib_offer ib_gga_mlx5_offer = {&transport, check};
