/* The ud_verbs transport: one datagram queue pair for all peers, under the reliability engine. */
#include "uct/ib/ib.h"

#include "ucs/log.h"
#include "uct/dgram/iface.h"

#include <errno.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

enum {
    QKEY = 0x57454654,
    POLL_BATCH = 32, /* also the receive buffers beyond the depth */
    SEND_SLOTS = 128,
    TRAIN_PACKETS = SEND_SLOTS / 4, /* also the sends for each completion */
    MAX_INLINE = 128,
    MIN_RECEIVES = 32,
    RECEIVE_BYTES = 2 << 20,
    QPN_SIZE = 3,
};

/*
 * The receive queue holds `extra` buffers beyond its depth. A poll refills it before it handles any
 * packet, if `before` are missing or `batch` are free to go back. So the full depth is posted while
 * packets are handled, and the polls that waited for a lone packet have left it no doorbell to
 * ring. docs/datagrams.md measures other choices, which also refill when `after` are missing later.
 */
#ifndef UD_REPOST
#define UD_REPOST POLL_BATCH, POLL_BATCH + 1, 8, UINT32_MAX
#endif
static const struct {
    uint32_t extra, before, batch, after;
} refill = {UD_REPOST};

struct ud_port {
    uint8_t gid[sizeof(union ibv_gid)];
    uint16_t lid;
};

struct ud_path {
    struct ibv_ah *handle; /* NULL until it is needed */
    uint32_t qpn;
    struct ud_port port;
    bool roce;
} __attribute__((may_alias));

_Static_assert(sizeof(struct ud_path) <= sizeof(struct uct_dgram_path), "a path holds one");

/* Shared by all the peers behind one port. */
struct ud_route {
    struct ud_port port;
    struct ibv_ah *handle;
    UT_hash_handle hh;
};

struct ud_iface {
    struct uct_dgram_iface base;
    struct ib_device *device;
    struct ibv_qp *qp;
    struct ibv_cq *send_cq, *receive_cq;
    struct ibv_mr *memory; /* the send slots, then the receive buffers */
    uint32_t mtu, max_inline;
    bool broken; /* the queue pair is in error */
    bool armed;  /* the next receive makes an event */

    uint32_t sent, signalled, completed; /* free-running counts of send slots */
    uint64_t reap_at;
    struct ibv_send_wr last_send;
    struct ibv_sge last_send_part;

    uint32_t depth, posted;
    struct ibv_wc arrivals[POLL_BATCH]; /* taken from the queue, and not yet handled */
    int arrival_count;
    uint32_t *spares, spare_count; /* buffers that neither the device nor the engine has */

    struct ud_route *routes;
    struct ib_events events;
};

static struct ud_iface *ud_of(const struct uct_dgram *engine)
{
    return ucs_container_of(engine, struct ud_iface, base.engine);
}

/* Paths */

static struct ib_address address_of(const struct ud_path *path)
{
    struct ib_address address = {.lid = path->port.lid, .roce = path->roce};

    memcpy(address.gid.raw, path->port.gid, sizeof(address.gid));
    return address;
}

static bool resolve(struct ud_iface *ud, struct ud_path *path)
{
    struct ud_route *route;

    HASH_FIND(hh, ud->routes, &path->port, sizeof(path->port), route);
    if (!route) {
        struct ib_address address = address_of(path);

        address.global = ud->device->address.global;

        struct ibv_ah_attr attributes = ib_path_to(ud->device, &address);

        route = calloc(1, sizeof(*route));
        if (!route)
            return false;
        route->port = path->port;
        route->handle = ibv_create_ah(ud->device->adapter->pd, &attributes);
        if (route->handle)
            HASH_ADD(hh, ud->routes, port, sizeof(route->port), route);
        if (!route->hh.tbl) {
            if (route->handle)
                ibv_destroy_ah(route->handle);
            free(route);
            return false;
        }
    }
    path->handle = route->handle;
    return true;
}

static size_t ud_mtu(struct uct_dgram *engine, struct uct_dgram_path *path)
{
    struct ud_iface *ud = ud_of(engine);

    return resolve(ud, (struct ud_path *)path) ? ud->mtu : 0;
}

static void ud_name(const struct uct_dgram_path *opaque, char text[UCT_DGRAM_PATH_TEXT])
{
    const struct ud_path *path = (const struct ud_path *)opaque;
    const struct ib_address address = address_of(path);
    char port[2 * UCT_NAME_MAX];

    snprintf(text, UCT_DGRAM_PATH_TEXT, "%.46s QP 0x%x", ib_address_text(&address, port),
             path->qpn);
}

static unsigned ud_unpack(const struct uct_dgram_iface *iface, const uint8_t *packed, size_t length,
                          struct uct_dgram_path paths[UCT_DGRAM_CANDIDATES])
{
    struct ud_path *path = (struct ud_path *)paths;
    struct ib_address address;

    if (length < QPN_SIZE || !ib_address_unpack(&address, packed + QPN_SIZE, length - QPN_SIZE) ||
        !ib_address_reaches(&ud_of(&iface->engine)->device->address, &address))
        return 0;
    *path = (struct ud_path){.port.lid = address.lid, .roce = address.roce};
    memcpy(&path->qpn, packed, QPN_SIZE);
    if (address.global)
        memcpy(path->port.gid, address.gid.raw, sizeof(path->port.gid));
    return 1;
}

static void read_source(const struct ud_iface *ud, const struct ibv_wc *completion,
                        const uint8_t *routing, struct ud_path *path)
{
    /* Over IPv4 the routing header's place holds 20 unused bytes and then the IP header. */
    enum {
        V4_PREFIX = 12,
        V4_SOURCE = 32
    };
    const struct ib_address *ours = &ud->device->address;

    *path = (struct ud_path){.qpn = completion->src_qp,
                             .port.lid = ours->roce ? 0 : completion->slid,
                             .roce = ours->roce};
    if (ours->roce && IN6_IS_ADDR_V4MAPPED(ours->gid.raw)) {
        memcpy(path->port.gid, ours->gid.raw, V4_PREFIX);
        memcpy(path->port.gid + V4_PREFIX, routing + V4_SOURCE, sizeof(path->port.gid) - V4_PREFIX);
    } else if (ours->global) {
        memcpy(path->port.gid, routing + offsetof(struct ibv_grh, sgid), sizeof(path->port.gid));
    }
}

/* Sending. Packets are written to slots, so the engine's memory needs no registration. */

static char *send_slot(const struct ud_iface *ud)
{
    return (char *)ud->memory->addr + (size_t)(ud->sent % SEND_SLOTS) * ud->mtu;
}

static void reap_sends(struct ud_iface *ud)
{
    struct ibv_wc completions[SEND_SLOTS / TRAIN_PACKETS];
    const int count = ibv_poll_cq(ud->send_cq, ucs_count_of(completions), completions);

    for (int i = 0; i < count; i++) {
        ud->completed = (uint32_t)completions[i].wr_id;
        ud->broken |= completions[i].status != IBV_WC_SUCCESS;
    }
}

static void *ud_claim(struct uct_dgram *engine, size_t size, unsigned *count)
{
    struct ud_iface *ud = ud_of(engine);

    (void)size;
    /* A failed send stops the queue, and only its completion says so: a slow sender looks too. */
    if (ud->sent - ud->completed + *count > SEND_SLOTS || engine->now >= ud->reap_at) {
        ud->reap_at = engine->now + UCS_MILLISECOND;
        reap_sends(ud);
    }
    *count = MIN(*count, SEND_SLOTS - MAX(ud->sent - ud->completed, ud->sent % SEND_SLOTS));
    return *count > 0 && !ud->broken ? send_slot(ud) : NULL;
}

static bool ud_transmit(struct uct_dgram *engine, struct uct_dgram_path *opaque, size_t size,
                        size_t length)
{
    struct ud_iface *ud = ud_of(engine);
    struct ud_path *path = (struct ud_path *)opaque;
    const char *train = send_slot(ud);
    struct ibv_send_wr sends[TRAIN_PACKETS], *bad;
    struct ibv_sge parts[TRAIN_PACKETS];
    unsigned last = 0;

    if (!path->handle && !resolve(ud, path))
        return true;
    for (size_t at = 0;; last++) {
        parts[last] = (struct ibv_sge){(uintptr_t)(train + at), (uint32_t)MIN(size, length - at),
                                       ud->memory->lkey};
        sends[last] = (struct ibv_send_wr){
            .wr_id = ++ud->sent,
            .sg_list = &parts[last],
            .num_sge = 1,
            .opcode = IBV_WR_SEND,
            .send_flags = parts[last].length <= ud->max_inline ? IBV_SEND_INLINE : 0,
            .wr.ud = {path->handle, path->qpn, QKEY}};
        at += size;
        if (at >= length)
            break;
        sends[last].next = &sends[last + 1];
    }
    if (ud->sent - ud->signalled >= TRAIN_PACKETS) {
        sends[last].send_flags |= IBV_SEND_SIGNALED;
        ud->signalled = ud->sent;
    }
    ud->broken |= ibv_post_send(ud->qp, sends, &bad) != 0;
    ud->last_send = sends[last];
    ud->last_send_part = parts[last];
    return true;
}

/* Destroying the queue pair would drop the last farewells. A repeat of one shows when they are out.
 */
static void finish_sends(struct ud_iface *ud)
{
    const uint64_t deadline = ucs_now() + 200 * UCS_MILLISECOND;
    struct ibv_send_wr *bad;

    if (ud->signalled != ud->sent) {
        ud->last_send.wr_id = ++ud->sent;
        ud->last_send.sg_list = &ud->last_send_part;
        ud->last_send.send_flags |= IBV_SEND_SIGNALED;
        ud->broken |= ibv_post_send(ud->qp, &ud->last_send, &bad) != 0;
    }
    while (!ud->broken && ud->completed != ud->sent && ucs_now() < deadline) {
        reap_sends(ud);
        sched_yield();
    }
}

/* Receiving */

/* A packet begins a cache line, and its routing header ends the one before. */
static uint8_t *packet_in(const struct ud_iface *ud, uint64_t buffer)
{
    return (uint8_t *)ud->memory->addr + (size_t)SEND_SLOTS * ud->mtu +
           buffer * (UCS_CACHE_LINE + ud->mtu) + UCS_CACHE_LINE;
}

static uint32_t missing(const struct ud_iface *ud)
{
    return ud->depth + refill.extra - ud->posted;
}

static void repost(struct ud_iface *ud)
{
    struct ibv_recv_wr receives[2 * POLL_BATCH], *bad;
    struct ibv_sge parts[2 * POLL_BATCH];

    while (missing(ud) > 0 && ud->spare_count > 0 && !ud->broken) {
        const uint32_t count = MIN(MIN(missing(ud), ud->spare_count), ucs_count_of(receives));

        for (uint32_t i = 0; i < count; i++) {
            const uint32_t buffer = ud->spares[--ud->spare_count];

            parts[i] = (struct ibv_sge){(uintptr_t)packet_in(ud, buffer) - IB_GRH_SIZE,
                                        IB_GRH_SIZE + ud->mtu, ud->memory->lkey};
            receives[i] =
                (struct ibv_recv_wr){buffer, i + 1 < count ? &receives[i + 1] : NULL, &parts[i], 1};
        }
        ud->broken |= ibv_post_recv(ud->qp, receives, &bad) != 0;
        ud->posted += count;
        ud->base.engine.counters->reposts += count;
        ud->base.engine.counters->repost_batches++;
    }
}

/* Also revives a queue pair in error. It keeps its number, so peers see only some loss. */
static bool start_queues(struct ud_iface *ud)
{
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    struct ibv_wc stale;

    if (ud->broken && (errno = ibv_modify_qp(ud->qp, &reset, IBV_QP_STATE)) != 0)
        return false;
    while (ibv_poll_cq(ud->send_cq, 1, &stale) > 0 || ibv_poll_cq(ud->receive_cq, 1, &stale) > 0)
        continue;
    if (ib_ud_start(ud->device, ud->qp, QKEY) != 0)
        return false;
    ud->broken = false;
    ud->completed = ud->signalled = ud->sent;
    ud->posted = 0;
    ud->arrival_count = 0;
    for (ud->spare_count = 0; ud->spare_count < ud->depth + POLL_BATCH; ud->spare_count++)
        ud->spares[ud->spare_count] = ud->spare_count;
    repost(ud);
    return !ud->broken;
}

static int take_arrivals(struct ud_iface *ud)
{
    if (!ud->arrival_count)
        ud->arrival_count = ibv_poll_cq(ud->receive_cq, POLL_BATCH, ud->arrivals);
    return ud->arrival_count = MAX(ud->arrival_count, 0);
}

static unsigned ud_receive(struct uct_dgram_iface *iface)
{
    struct ud_iface *ud = ud_of(&iface->engine);

    if (ucs_unlikely(ud->broken) && !start_queues(ud))
        return 0;

    const int count = take_arrivals(ud);

    ud->arrival_count = 0;
    ud->posted -= count;
    if (missing(ud) >= refill.before || ud->spare_count >= refill.batch)
        repost(ud);
    if (count == 0)
        return 0;

    const uint64_t now = ucs_now();

    for (const struct ibv_wc *completion = ud->arrivals; completion < ud->arrivals + count;
         completion++) {
        const uint8_t *packet = packet_in(ud, completion->wr_id);
        struct uct_dgram_path source;

        if (ucs_likely(completion->status == IBV_WC_SUCCESS)) {
            read_source(ud, completion, packet - IB_GRH_SIZE, (struct ud_path *)&source);
            uct_dgram_input(&iface->engine, packet,
                            MAX(completion->byte_len, IB_GRH_SIZE) - IB_GRH_SIZE, &source, now);
        } else {
            iface->engine.counters->malformed += completion->status == IBV_WC_LOC_LEN_ERR;
            ud->broken = true;
        }
        ud->spares[ud->spare_count++] = (uint32_t)completion->wr_id;
    }
    if (missing(ud) >= refill.after)
        repost(ud);
    return (unsigned)count;
}

/* Waking */

/* A completion from before a request makes no event, so each request is followed by a look. */
static bool ud_arm(struct uct_dgram_iface *iface)
{
    struct ud_iface *ud = ud_of(&iface->engine);
    const uint32_t completed = ud->completed;

    if (ud->broken)
        return !start_queues(ud);
    if (!ucs_list_empty(&iface->engine.senders)) {
        ibv_req_notify_cq(ud->send_cq, 0);
        reap_sends(ud);
    }
    if (!ud->armed)
        ud->armed = ibv_req_notify_cq(ud->receive_cq, 0) == 0;
    return !take_arrivals(ud) && ud->completed == completed;
}

static void completed(struct ib_events *events, struct ibv_cq *cq)
{
    struct ud_iface *ud = ucs_container_of(events, struct ud_iface, events);

    if (cq == ud->receive_cq)
        ud->armed = false;
    uct_dgram_iface_poll(&ud->base.engine.base);
}

static const struct uct_dgram_device_ops ud_ops = {
    {ud_claim, ud_transmit, ud_mtu, ud_name}, ud_receive, ud_arm, ud_unpack};

/* Opening and closing */

/* Many workers must fit under the limit on locked memory, beside their users' buffers. */
static uint32_t receive_depth(const struct ud_iface *ud)
{
    struct rlimit limit = {0};

    getrlimit(RLIMIT_MEMLOCK, &limit);

    const uint32_t depth = (uint32_t)(MIN(limit.rlim_cur / 16, RECEIVE_BYTES) / ud->mtu);

    return MIN(MAX(depth, MIN_RECEIVES),
               (uint32_t)ud->device->adapter->attr.max_qp_wr - POLL_BATCH);
}

static bool create_queues(struct ud_iface *ud)
{
    struct ib_adapter *adapter = ud->device->adapter;
    const uint32_t buffers = ud->depth + POLL_BATCH;

    ud->spares = calloc(buffers, sizeof(*ud->spares));
    ud->send_cq = ibv_create_cq(adapter->context, SEND_SLOTS + 1, NULL, ud->events.channel, 0);
    ud->receive_cq = ibv_create_cq(adapter->context, (int)buffers, NULL, ud->events.channel, 0);
    if (!ud->spares || !ud->send_cq || !ud->receive_cq)
        return false;

    struct ibv_qp_init_attr attributes = {.send_cq = ud->send_cq,
                                          .recv_cq = ud->receive_cq,
                                          .cap = {SEND_SLOTS + 1, buffers, 1, 1, MAX_INLINE},
                                          .qp_type = IBV_QPT_UD};

    ud->qp = ibv_create_qp(adapter->pd, &attributes);
    /* Verbs has no query for how much an adapter can inline. */
    if (!ud->qp) {
        attributes.cap.max_inline_data = 0;
        ud->qp = ibv_create_qp(adapter->pd, &attributes);
    }
    ud->max_inline = attributes.cap.max_inline_data;
    if (ud->qp)
        ud->memory = ib_buffer_alloc(adapter, (size_t)SEND_SLOTS * ud->mtu +
                                                  (size_t)buffers * (UCS_CACHE_LINE + ud->mtu));
    return ud->memory && start_queues(ud);
}

static void ud_close(struct uct_iface *iface)
{
    struct ud_iface *ud = ud_of(&uct_dgram_iface_of(iface)->engine);
    struct ud_route *route = ud->routes;

    finish_sends(ud);
    if (ud->qp)
        ibv_destroy_qp(ud->qp);
    if (ud->send_cq)
        ibv_destroy_cq(ud->send_cq);
    if (ud->receive_cq)
        ibv_destroy_cq(ud->receive_cq);
    HASH_CLEAR(hh, ud->routes);
    for (struct ud_route *next; route; route = next) {
        next = route->hh.next;
        ibv_destroy_ah(route->handle);
        free(route);
    }
    ib_buffer_free(ud->memory);
    ib_events_close(&ud->events);
    uct_dgram_iface_close(&ud->base);
    free(ud->spares);
    free(ud);
}

static ucs_status_t ud_open(struct uct_device *device, struct uct_host *host,
                            struct uct_iface **result)
{
    struct ud_iface *ud = calloc(1, sizeof(*ud));

    if (!ud)
        return ib_device_error(ib_device_of(device), "open ud_verbs");

    struct uct_iface *iface = &ud->base.engine.base;

    uct_iface_init(iface, device, host);
    ud->device = ib_device_of(device);
    ud->mtu = ib_mtu_bytes(ud->device->address.mtu);
    ud->depth = receive_depth(ud);
    ud->events.completed = completed;

    const struct uct_dgram_setup setup = {
        .capacity = ud->depth * ud->mtu, .packet_cost = ud->mtu, .train_packets = TRAIN_PACKETS};
    ucs_status_t status = uct_dgram_iface_open(&ud->base, &ud_ops, setup, "ud_verbs");

    if (status == UCS_OK &&
        (status = ib_events_open(&ud->events, ud->device, host->poller)) != UCS_OK)
        uct_dgram_iface_close(&ud->base);
    if (status != UCS_OK) {
        free(ud);
        return status;
    }
    if (!create_queues(ud)) {
        status = ib_device_error(ud->device, "create a datagram queue pair");
        ud_close(iface);
        return status;
    }
    /* An empty queue is cheap to poll, and would otherwise have to be kept armed for diallers. */
    iface->active = true;
    memcpy(iface->address + iface->address_length, &ud->qp->qp_num, QPN_SIZE);
    iface->address_length += QPN_SIZE;
    iface->address_length +=
        ib_address_pack(&ud->device->address, iface->address + iface->address_length);
    iface->latency = 2e-6;
    iface->bandwidth = ud->device->bandwidth;
    *result = iface;
    return UCS_OK;
}

static const char *check_port(struct ib_device *device)
{
    if (device->adapter->attr.max_qp_wr <= SEND_SLOTS)
        return "the adapter's queues are too small";
    return ib_mtu_bytes(device->address.mtu) < UCT_DGRAM_MIN_PACKET ? "its MTU is below 512" : NULL;
}

static const struct uct_transport ud_transport = {UCT_DGRAM_OPERATIONS, .open = ud_open,
                                                  .close = ud_close, .release = ib_device_release,
                                                  .id = UCT_UD_VERBS};

const struct ib_offer ib_ud_verbs_offer = {&ud_transport, check_port};
