#include "uct/ib/greeter.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    QKEY = 0x57656674,
    SENDS = 32,
    RECEIVES = 224,
    QP_NUM_SIZE = 3
};

struct packet {
    uint8_t routing[IB_GRH_SIZE];
    struct ib_greeting greeting;
};

struct ib_greeter {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *packets; /* those to send, then those to receive */
    struct ibv_ah *paths[SENDS];
    unsigned sent, completed;
};

static struct packet *packet_at(const struct ib_greeter *greeter, uint64_t index)
{
    return (struct packet *)greeter->packets->addr + index;
}

static bool post_receive(const struct ib_greeter *greeter, uint64_t index)
{
    struct ibv_sge piece = {(uintptr_t)packet_at(greeter, index), sizeof(struct packet),
                            greeter->packets->lkey};
    struct ibv_recv_wr request = {.wr_id = index, .sg_list = &piece, .num_sge = 1}, *bad;

    return (errno = ibv_post_recv(greeter->qp, &request, &bad)) == 0;
}

static void pack_address(struct ib_iface *iface)
{
    const struct ib_peer *self = &iface->self;
    uint8_t *cursor = iface->base.address + ib_address_pack(&self->port, iface->base.address);

    cursor = mempcpy(cursor, &self->qp_num, QP_NUM_SIZE);
    cursor = mempcpy(cursor, &self->place, UCS_PLACE_SIZE);
    cursor = mempcpy(cursor, &self->kin, self->kin ? sizeof(self->kin) : 0);
    iface->base.address_length = (size_t)(cursor - iface->base.address);
}

bool ib_peer_unpack(struct ib_peer *peer, const uint8_t *address, size_t length)
{
    *peer = (struct ib_peer){0};

    const size_t port = ib_address_unpack(&peer->port, address, length);
    const size_t kin = port + QP_NUM_SIZE + UCS_PLACE_SIZE;

    if (!port || (length != kin && length != kin + sizeof(peer->kin)))
        return false;
    memcpy(&peer->qp_num, address + port, QP_NUM_SIZE);
    memcpy(&peer->place, address + port + QP_NUM_SIZE, UCS_PLACE_SIZE);
    memcpy(&peer->kin, address + kin, length - kin);
    return true;
}

bool ib_peer_is_gone(const struct ib_link *link)
{
    return link->peer.place == link->iface->self.place &&
           ucs_beacon_look(link->iface->base.host->beacon, link->peer_uid) == UCS_LIGHT_OUT;
}

bool ib_peer_is_still(struct ib_link *link)
{
    return link->peer.place == link->iface->self.place &&
           ucs_beacon_is_still(link->iface->base.host->beacon, link->peer_uid, &link->vigil);
}

bool ib_greeter_open(struct ib_iface *iface)
{
    struct ib_adapter *adapter = iface->device->adapter;
    struct ib_greeter *greeter = iface->greeter = calloc(1, sizeof(*greeter));

    if (!greeter)
        return false;
    greeter->packets = ib_buffer_alloc(adapter, (SENDS + RECEIVES) * sizeof(struct packet));
    if (greeter->packets)
        greeter->cq =
            ibv_create_cq(adapter->context, SENDS + RECEIVES, NULL, iface->events.channel, 0);

    struct ibv_qp_init_attr attr = {.send_cq = greeter->cq,
                                    .recv_cq = greeter->cq,
                                    .cap = {SENDS, RECEIVES, 1, 1, 0},
                                    .qp_type = IBV_QPT_UD,
                                    .sq_sig_all = true};

    if (greeter->cq)
        greeter->qp = ibv_create_qp(adapter->pd, &attr);
    if (!greeter->qp || ib_ud_start(iface->device, greeter->qp, QKEY) != 0)
        return false;
    for (unsigned i = 0; i < RECEIVES; i++)
        if (!post_receive(greeter, SENDS + i))
            return false;
    iface->self.port = iface->device->address;
    iface->self.qp_num = greeter->qp->qp_num;
    iface->self.place = iface->base.host->beacon->place;
    pack_address(iface);
    return (errno = ibv_req_notify_cq(greeter->cq, 0)) == 0;
}

void ib_greeter_close(struct ib_iface *iface)
{
    struct ib_greeter *greeter = iface->greeter;
    const uint64_t deadline = ucs_now() + IB_TICK;

    if (!greeter)
        return;
    for (; greeter->completed != greeter->sent && ucs_now() < deadline; sched_yield())
        ib_greeter_poll(iface, NULL);
    if (greeter->qp)
        ibv_destroy_qp(greeter->qp);
    for (; greeter->completed != greeter->sent; greeter->completed++)
        ibv_destroy_ah(greeter->paths[greeter->completed % SENDS]);
    if (greeter->cq)
        ibv_destroy_cq(greeter->cq);
    ib_buffer_free(greeter->packets);
    free(greeter);
}

bool ib_greeter_rearm(const struct ib_iface *iface, struct ibv_cq *cq)
{
    if (cq != iface->greeter->cq)
        return false;
    if ((errno = ibv_req_notify_cq(cq, 0)) != 0)
        ib_device_error(iface->device, "wait for greetings");
    return true;
}

void ib_greeter_poll(struct ib_iface *iface,
                     void (*take)(struct ib_iface *iface, const struct ib_greeting *greeting))
{
    struct ib_greeter *greeter = iface->greeter;
    struct ibv_wc wc;

    while (ibv_poll_cq(greeter->cq, 1, &wc) == 1) {
        if (wc.wr_id < SENDS) {
            ibv_destroy_ah(greeter->paths[greeter->completed++ % SENDS]);
        } else if (wc.status != IBV_WC_WR_FLUSH_ERR) {
            const struct ib_greeting greeting = packet_at(greeter, wc.wr_id)->greeting;

            post_receive(greeter, wc.wr_id);
            if (wc.status != IBV_WC_SUCCESS || wc.byte_len != sizeof(struct packet))
                iface->record->strays++;
            else if (take)
                take(iface, &greeting);
        }
    }
}

bool ib_greeter_has_room(const struct ib_iface *iface)
{
    return iface->greeter->sent - iface->greeter->completed < SENDS;
}

bool ib_greeter_send(struct ib_iface *iface, const struct ib_peer *peer,
                     const struct ib_greeting *greeting)
{
    struct ib_greeter *greeter = iface->greeter;
    const unsigned index = greeter->sent % SENDS;
    struct ibv_ah_attr attr = ib_path_to(iface->device, &peer->port);

    /* A greeting may be lost on the way too. */
    if (!ib_greeter_has_room(iface))
        return true;

    struct ibv_ah *path = ibv_create_ah(iface->device->adapter->pd, &attr);
    struct ibv_sge piece = {(uintptr_t)&packet_at(greeter, index)->greeting, sizeof(*greeting),
                            greeter->packets->lkey};
    struct ibv_send_wr *bad, request = {.wr_id = index,
                                        .sg_list = &piece,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_SEND,
                                        .wr.ud = {path, peer->qp_num, QKEY}};

    if (!path)
        return false;
    packet_at(greeter, index)->greeting = *greeting;

    const int error = ibv_post_send(greeter->qp, &request, &bad);

    if (error)
        ibv_destroy_ah(path);
    else
        greeter->paths[greeter->sent++ % SENDS] = path;
    return (errno = error) == 0;
}
