#include "uct/ib/greeter.h"
#include "uct/ib/receive.h"

#include "ucs/log.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define FIELD(member) UCS_FIELD(struct ib_iface_record, member, #member, NUMBER)

static const struct ucs_schema schema = {"rdma", sizeof(struct ib_iface_record),
                                         (const struct ucs_field[]){FIELD(links),
                                                                    FIELD(receive_buffers),
                                                                    FIELD(send_buffers),
                                                                    FIELD(parked),
                                                                    FIELD(strays),
                                                                    FIELD(greetings_repeated),
                                                                    {NULL}}};

/* Buffers leave most of a memlock limit to queues and to the application. */
static unsigned affordable_buffers(unsigned wanted)
{
    struct rlimit limit;

    if (geteuid() == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return wanted;
    return (unsigned)MIN(wanted, MAX(limit.rlim_cur / 8 / IB_BUFFER_SIZE, 2UL * IB_CHUNK_BUFFERS));
}

bool ib_chunks_grow(struct ib_chunks *chunks, struct ib_adapter *adapter)
{
    struct ib_chunk *chunk =
        chunks->count + IB_CHUNK_BUFFERS <= chunks->most ? malloc(sizeof(*chunk)) : NULL;

    if (!chunk)
        return false;
    chunk->mr = ib_buffer_alloc(adapter, IB_CHUNK_BUFFERS * IB_BUFFER_SIZE);
    if (!chunk->mr) {
        /* We make do with what there is, instead of asking the kernel at every send. */
        if (chunks->count > IB_CHUNK_BUFFERS)
            chunks->most = chunks->count;
        free(chunk);
        return false;
    }
    for (unsigned i = 0; i < IB_CHUNK_BUFFERS; i++)
        chunk->buffers[i] = (struct ib_bounce){.data = (char *)chunk->mr->addr + i * IB_BUFFER_SIZE,
                                               .lkey = chunk->mr->lkey};
    chunk->next = chunks->newest;
    chunks->newest = chunk;
    chunks->count += IB_CHUNK_BUFFERS;
    return true;
}

static void free_chunks(struct ib_chunks *chunks)
{
    for (struct ib_chunk *next; chunks->newest; chunks->newest = next) {
        next = chunks->newest->next;
        ib_buffer_free(chunks->newest->mr);
        free(chunks->newest);
    }
    chunks->count = 0;
}

static void stop(struct ib_iface *iface)
{
    iface->driver->stop(iface);
    free_chunks(&iface->send_chunks);
    free_chunks(&iface->receive_chunks);
    free(iface->slots);
    iface->slots = NULL;
    iface->bounces = NULL;
}

static bool start_receiving(struct ib_iface *iface)
{
    iface->slots = calloc(IB_RECEIVE_ENTRIES, sizeof(*iface->slots));
    /* One chunk is spare, for reposting in batches. */
    return iface->slots && ib_receive_grow(iface) && ib_receive_grow(iface);
}

/* It stays active without links: a DCT may yet be sent messages, whose buffers must go back. */
bool ib_iface_start(struct ib_iface *iface)
{
    if (iface->base.active)
        return true;
    iface->base.active = iface->driver->start(iface) && ib_iface_provide(iface, true) &&
                         (!iface->driver->repost || start_receiving(iface));
    if (!iface->base.active) {
        const int error = errno;

        ib_explain_memlock(iface->device->adapter, 0);
        stop(iface);
        errno = error;
    }
    return iface->base.active;
}

/* Takes the nodes one by one, since handling one may remove others. */
static struct ucs_list *take_first(struct ucs_list *list)
{
    struct ucs_list *first = list->next;

    if (first == list)
        return NULL;
    ucs_list_detach(first);
    return first;
}

static void ring_held(struct ib_iface *iface)
{
    for (struct ucs_list *node; (node = take_first(&iface->held));) {
        struct ib_sq *sq = ucs_container_of(node, struct ib_sq, held);

        if (sq->rung != sq->next)
            ib_sq_ring(sq, false);
    }
}

static unsigned retire_advanced(struct ib_iface *iface)
{
    struct ucs_list batch;
    unsigned count = 0;

    ucs_list_init(&batch);
    ucs_list_splice(&batch, &iface->advanced);
    for (struct ucs_list *node; (node = take_first(&batch)); count++) {
        struct ib_sq *sq = ucs_container_of(node, struct ib_sq, advanced);

        ib_sq_retire(sq);
        if (iface->driver->review)
            iface->driver->review(sq);
    }
    return count;
}

static unsigned attend_links(struct ib_iface *iface)
{
    struct ucs_list batch;
    unsigned count = 0;

    ucs_list_init(&batch);
    ucs_list_splice(&batch, &iface->chores);
    for (struct ucs_list *node; (node = take_first(&batch));) {
        ucs_list_append(&iface->chores, node);
        count += ib_link_attend(ucs_container_of(node, struct ib_link, chore));
    }
    return count;
}

unsigned ib_iface_work(struct ib_iface *iface)
{
    unsigned count = iface->parked ? ib_receive_parked(iface) : 0;

    if (!iface->busy && !count)
        return 0;
    iface->busy = false;
    if (!ucs_list_empty(&iface->advanced))
        count += retire_advanced(iface);
    ring_held(iface);
    if (!ucs_list_empty(&iface->chores)) {
        count += attend_links(iface);
        ring_held(iface);
    }
    return count;
}

bool ib_iface_arm(struct uct_iface *base)
{
    struct ib_iface *iface = ib_iface_of(base);

    if (!base->active)
        return true;
    ring_held(iface);
    return !iface->busy && (!iface->parked || base->host->paused) && iface->driver->arm(iface);
}

static void for_each_link(struct ib_iface *iface, void (*visit)(struct ib_link *link))
{
    for (uint32_t i = 0; iface->link_count && i <= iface->link_mask; i++)
        if (iface->links[i])
            visit(iface->links[i]);
}

static void expired(struct ucs_timer *timer)
{
    struct ib_iface *iface = ucs_container_of(timer, struct ib_iface, timer);
    const uint64_t now = ucs_now();

    ib_converse(iface);
    if (now >= iface->next_tick) {
        iface->next_tick = now + IB_TICK;
        for_each_link(iface, ib_link_tick);
        iface->busy |= !ucs_list_empty(&iface->chores);
        ib_memory_collect();
    }
    if (iface->link_count)
        ucs_timer_start(timer, iface->next_tick);
}

static void completed(struct ib_events *events, struct ibv_cq *cq)
{
    struct ib_iface *iface = ucs_container_of(events, struct ib_iface, events);

    if (ib_greeter_rearm(iface, cq))
        ib_converse(iface);
    else
        iface->driver->disarmed(iface, cq);
}

static void lose_port(struct ib_link *link)
{
    ib_link_fail(link, UCS_ERR_ENDPOINT_TIMEOUT, "the port went down");
}

static void noticed(struct ib_events *events, struct ib_notice notice)
{
    struct ib_iface *iface = ucs_container_of(events, struct ib_iface, events);

    if (!notice.qp_num) {
        iface->port_down = notice.type != IBV_EVENT_PORT_ACTIVE;
        /* Links that cannot fail over may yet outlast a short outage by their retries. */
        if (iface->port_down && (iface->base.transport->halt || notice.type != IBV_EVENT_PORT_ERR))
            for_each_link(iface, lose_port);
        return;
    }
    if (iface->driver->shares_queues)
        return;

    struct ib_sq *sq = ib_sq_find(iface, notice.qp_num);
    const bool refusal =
        notice.type == IBV_EVENT_QP_ACCESS_ERR || notice.type == IBV_EVENT_QP_REQ_ERR;

    if (!sq)
        return;
    /* A CQE would say more. After a refusal, it is the peer that has the error to report. */
    iface->driver->reap(iface);
    ib_link_fail(sq->link, refusal ? UCS_ERR_CONNECTION_RESET : UCS_ERR_ENDPOINT_TIMEOUT, "%s",
                 notice.type == IBV_EVENT_QP_LAST_WQE_REACHED ? "the QP is in the error state"
                                                              : ibv_event_type_str(notice.type));
    if (notice.type == IBV_EVENT_QP_LAST_WQE_REACHED) {
        sq->link->awaits_last_wqe = false;
        iface->busy = true;
    }
}

static void init(struct ib_iface *iface, const struct ib_driver *driver, uint32_t kin)
{
    const struct ib_device *device = iface->device;

    iface->driver = driver;
    iface->budget = IB_SEND_BUDGET;
    iface->signal_below = IB_SEND_BUDGET / 2;
    iface->send_chunks.most = affordable_buffers(IB_SEND_BUDGET / 2);
    iface->receive_chunks.most = affordable_buffers(
        (unsigned)MIN(IB_RECEIVE_ENTRIES - IB_CHUNK_BUFFERS, device->adapter->attr.max_srq_wr));
    iface->self.kin = kin;
    iface->host_id = ucs_host_id();
    iface->next_psn = (uint32_t)ucs_random();
    iface->events.completed = completed;
    iface->events.noticed = noticed;
    iface->timer.watch.fd = -1;
    iface->no_queue.iface = iface;
    STAILQ_INIT(&iface->no_queue.ops);
    ucs_list_init(&iface->held);
    ucs_list_init(&iface->advanced);
    ucs_list_init(&iface->chores);
    ucs_list_init(&iface->talking);
    ucs_pool_init(&iface->ops, sizeof(struct ib_op));

    iface->base.max_rma = device->max_transfer;
    iface->base.max_rma_copy = IB_MESSAGE_MAX;
    iface->base.atomics = device->adapter->attr.atomic_cap != IBV_ATOMIC_NONE;
    iface->base.latency = 1e-6;
    iface->base.bandwidth = device->bandwidth;
}

ucs_status_t ib_iface_open(struct uct_device *device, struct uct_host *host,
                           const struct ib_driver *driver, uint32_t kin, struct uct_iface **result)
{
    struct ib_iface *iface = calloc(1, driver->iface_size);

    if (!iface)
        return ib_device_error(ib_device_of(device), "open an interface");
    uct_iface_init(&iface->base, device, host);
    iface->device = ib_device_of(device);
    init(iface, driver, kin);

    ucs_status_t status = ib_events_open(&iface->events, iface->device, host->poller);

    if (status != UCS_OK) {
        free(iface);
        return status;
    }
    iface->record = ucs_publish(&schema, host->record, "%s@%s", driver->name, device->name);
    status = iface->record && ib_greeter_open(iface)
                 ? ucs_timer_open(&iface->timer, host->poller, expired)
                 : ib_device_error(iface->device, "create queues");
    if (status == UCS_OK)
        status = ucs_beacon_start_pulse(host->beacon);
    if (status == UCS_OK)
        *result = &iface->base;
    else
        ib_iface_close(&iface->base);
    return status;
}

static bool is_lingering(const struct ib_iface *iface)
{
    ucs_list_for_each (node, &iface->chores)
        if (ucs_container_of(node, struct ib_link, chore)->phase == IB_OPEN)
            return true;
    return false;
}

static bool has_goodbyes_to_send(const struct ib_iface *iface)
{
    ucs_list_for_each (node, &iface->talking)
        if (!ucs_container_of(node, struct ib_link, talk)->greeting_waited)
            return true;
    return false;
}

static void give_up(struct ib_link *link)
{
    ib_link_fail(link, UCS_ERR_CANCELED, "the worker was destroyed");
}

/* The last messages and goodbyes need only the adapters, so they get a moment to leave. */
static void take_leave(struct ib_iface *iface)
{
    uint64_t deadline = ucs_now() + IB_TICK;

    iface->closing = true;
    for (; is_lingering(iface) && ucs_now() < deadline; sched_yield()) {
        iface->busy = true;
        iface->base.transport->poll(&iface->base);
    }
    for_each_link(iface, give_up);
    for (deadline += IB_TICK; has_goodbyes_to_send(iface) && ucs_now() < deadline; sched_yield())
        ib_converse(iface);
    for_each_link(iface, ib_link_free);
}

void ib_iface_close(struct uct_iface *base)
{
    struct ib_iface *iface = ib_iface_of(base);

    if (base->active) {
        take_leave(iface);
        stop(iface);
    }
    ib_greeter_close(iface);
    ucs_poller_drop(base->host->poller, &iface->timer.watch);
    ib_events_close(&iface->events);
    ucs_pool_cleanup(&iface->ops);
    ucs_unpublish(iface->record);
    free(iface->links);
    free(iface);
}
