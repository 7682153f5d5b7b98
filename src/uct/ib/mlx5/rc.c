/* rc_mlx5: a QP for each link, with WQEs written and CQEs read directly. */
#include "uct/ib/mlx5/doorbell.h"

static bool send_message(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                         size_t length)
{
    return ib_mlx5_can_send_word(ib_link_of(base), length, false)
               ? ib_mlx5_send_word(ib_link_of(base), type, word, data, false)
               : ib_rc_send(base, type, word, data, length);
}

static bool create(struct ib_link *link)
{
    return ib_mlx5_create_rc(link, 0);
}

static const struct ib_driver driver = {IB_MLX5_DRIVER,
                                        .name = "rc_mlx5",
                                        .iface_size = sizeof(struct ib_mlx5_iface),
                                        .link_size = sizeof(struct ib_mlx5_link),
                                        .start = ib_mlx5_start,
                                        .stop = ib_mlx5_stop,
                                        .create = create,
                                        .connect = ib_rc_connect,
                                        .destroy = ib_rc_destroy,
                                        .post = ib_rc_post,
                                        .repost = ib_mlx5_repost};

static ucs_status_t open_iface(struct uct_device *device, struct uct_host *host,
                               struct uct_iface **iface)
{
    return ib_iface_open(device, host, &driver, 0, iface);
}

static const struct uct_transport transport = {
    IB_LINK_OPERATIONS,   IB_RC_OPERATIONS,   IB_FAILOVER_OPERATIONS, .send = send_message,
    .poll = ib_mlx5_poll, .open = open_iface, .id = UCT_RC_MLX5};

const struct ib_offer ib_rc_mlx5_offer = {&transport, ib_mlx5_check};
