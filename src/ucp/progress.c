/* Polling, and the routing of each message to its handler, now or when its turn comes. */
#include "ucp/core.h"

#include "ucs/idle.h"

#include <stdlib.h>

enum {
    /* Past this, an application that is away makes its senders wait. */
    BACKLOG_MAX = 16 << 20,
    /* How often a worker looks at its descriptors, for new peers and timers. */
    POLLS_PER_LOOK = 1024,
};

struct stored_message {
    struct ucs_list list;
    struct ucp_ep *ep;
    unsigned type;
    uint64_t word;
    size_t length;
    uint64_t payload[];
};

static void on_unknown(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                       size_t length)
{
    (void)word, (void)data, (void)length;
    ucp_ep_reject_message(link->owner, type);
}

uct_handler *const ucp_handlers[UCT_TYPES] = {
    [UCP_MSG_TAG] = ucp_on_tag,
    [UCP_MSG_TAG_OFFER] = ucp_on_tag_offer,
    [UCP_MSG_AM] = ucp_on_am,
    [UCP_MSG_AM_OFFER] = ucp_on_am,
    [UCP_MSG_STREAM] = ucp_on_stream,
    [UCP_MSG_LONG] = ucp_on_long,
    [UCP_MSG_LONG_PART] = ucp_on_long_part,
    [UCP_MSG_BYE] = ucp_on_bye,
    [UCP_MSG_PULL] = ucp_on_pull,
    [UCP_MSG_DATA] = ucp_on_data,
    [UCP_MSG_DONE] = ucp_on_done,
    [UCP_MSG_PUT] = ucp_on_put,
    [UCP_MSG_GET] = ucp_on_get,
    [UCP_MSG_ATOMIC] = ucp_on_atomic,
    [UCP_MSG_FLUSH] = ucp_on_flush,
    [UCP_MSG_INTRO] = ucp_on_intro,
    [UCP_MSG_MOVE] = ucp_on_move,
    [UCP_MSG_RETIRED] = ucp_on_retired,
    [UCP_MSG_MOVED] = ucp_on_moved,
    [UCP_MSG_END] = ucp_on_end,
    [UCP_MSG_HELP] = ucp_on_help,
    [UCP_MSG_RESUME] = ucp_on_resume,
    [UCP_MESSAGES... UCT_TYPES - 1] = on_unknown,
};

static struct stored_message *stored_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct stored_message, list);
}

static void store(struct ucs_list *list, struct ucp_ep *ep, unsigned type, uint64_t word,
                  const void *data, size_t length)
{
    struct stored_message *message = malloc(sizeof(*message) + length);

    if (!message)
        return ucp_ep_out_of_memory(ep);
    *message = (struct stored_message){.ep = ep, .type = type, .word = word, .length = length};
    ucs_copy(message->payload, data, length);
    ucs_list_append(list, &message->list);
    ep->references++;
    ep->worker->backlog_bytes += sizeof(*message) + length;
    ep->worker->has_chores = true;
}

/* Hands a stored message to `handler`, if there is one. Its link may be gone by now. */
static void replay(struct stored_message *message, uct_handler *handler)
{
    struct uct_link link = {.owner = message->ep};

    ucs_list_remove(&message->list);
    message->ep->worker->backlog_bytes -= sizeof(*message) + message->length;
    if (handler)
        handler(&link, message->type, message->word, message->payload, message->length);
    ucp_ep_put(message->ep);
    free(message);
}

static bool needs_application(const struct ucp_ep *ep, unsigned type, uint64_t word)
{
    const struct ucp_request *receiver = type == UCP_MSG_DATA ? ucp_request_find(ep, word) : NULL;

    return type < UCP_MSG_FIRST_URGENT || (receiver && receiver->data.kind == UCP_DATATYPE_GENERIC);
}

static void route(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                  size_t length)
{
    struct ucp_ep *ep = link->owner;
    struct ucp_worker *worker = ep->worker;

    /* The peer moved with no request unfinished, so answers to ours cannot be out of order. */
    if (ep->flags & UCP_EP_HOLDING && link == ep->link && type != UCP_MSG_DATA &&
        type != UCP_MSG_END)
        store(&worker->held, ep, type, word, data, length);
    else if (worker->background && needs_application(ep, type, word))
        store(&worker->backlog, ep, type, word, data, length);
    else
        ucp_handlers[type](link, type, word, data, length);
}

void ucp_worker_route(struct ucp_worker *worker)
{
    static uct_handler *const routed[UCT_TYPES] = {[0 ... UCT_TYPES - 1] = route};

    worker->host.handlers = worker->background || worker->holding ? routed : ucp_handlers;
}

void ucp_worker_set_background(struct ucp_worker *worker, bool background)
{
    worker->background = background;
    worker->host.paused = false;
    ucp_worker_route(worker);
}

void ucp_ep_stop_holding(struct ucp_ep *ep)
{
    struct ucp_worker *worker = ep->worker;

    if (!(ep->flags & UCP_EP_HOLDING))
        return;
    ep->flags &= ~UCP_EP_HOLDING;
    worker->holding--;
    ucp_worker_route(worker);
    ucs_list_for_each (node, &worker->held)
        if (stored_of(node)->ep == ep)
            replay(stored_of(node), ep->flags & UCP_EP_ENDED ? NULL : route);
}

void ucp_worker_drop_backlog(struct ucp_worker *worker)
{
    ucs_list_for_each (node, &worker->backlog)
        replay(stored_of(node), NULL);
}

static UCS_NOINLINE unsigned replay_backlog(struct ucp_worker *worker)
{
    unsigned count = 0;

    for (; !ucs_list_empty(&worker->backlog); count++) {
        struct stored_message *message = stored_of(worker->backlog.next);
        const bool is_late = message->type == UCP_MSG_DATA && message->ep->status != UCS_OK;

        replay(message, is_late ? NULL : ucp_handlers[message->type]);
    }
    return count;
}

static UCS_NOINLINE unsigned do_chores(struct ucp_worker *worker)
{
    unsigned count = ucp_worker_pump(worker);
    struct ucs_list round;

    ucp_regions_release(worker);
    ucs_list_init(&round);
    ucs_list_splice(&round, &worker->attention);
    while (!ucs_list_empty(&round)) {
        struct ucp_ep *ep = ucs_container_of(round.next, struct ucp_ep, in_attention);

        ucs_list_detach(&ep->in_attention);
        ucp_ep_see_to(ep);
        /* In the background, those that come back are waiting for the application. */
        count += !worker->background || ucs_list_empty(&worker->backlog);
    }
    worker->has_chores = !ucs_list_empty(&worker->blocked) || !ucs_list_empty(&worker->attention) ||
                         !ucs_list_empty(&worker->backlog) || !ucs_list_empty(&worker->failed) ||
                         !ucs_list_empty(&worker->arrivals);
    return count;
}

UCS_INLINE unsigned poll_once(struct ucp_worker *worker, bool descriptors, bool background)
{
    unsigned count = 0;

    worker->polling = true;
    if (ucs_unlikely(worker->has_chores) && !background && !ucs_list_empty(&worker->backlog))
        count += replay_backlog(worker);
    if (ucs_unlikely(descriptors))
        count += ucs_poller_poll(&worker->poller);
    for (unsigned i = 0; i < worker->iface_count; i++) {
        struct uct_iface *iface = worker->ifaces[i];

        if (iface->active)
            count += iface->transport->poll(iface);
    }
    if (ucs_unlikely(worker->has_chores))
        count += do_chores(worker);
    ucp_regions_release(worker);
    worker->polling = false;
    return count;
}

unsigned ucp_worker_poll(struct ucp_worker *worker, bool descriptors)
{
    worker->host.paused = worker->backlog_bytes > BACKLOG_MAX && !worker->holding;
    return poll_once(worker, descriptors, true);
}

unsigned ucp_worker_run_callbacks(struct ucp_worker *worker)
{
    unsigned count = ucp_worker_report_finished(worker);

    for (; ucs_unlikely(worker->has_chores) && !ucs_list_empty(&worker->failed); count++) {
        struct ucp_ep *ep = ucs_container_of(worker->failed.next, struct ucp_ep, in_attention);

        ucs_list_detach(&ep->in_attention);
        if (ep->on_error)
            ep->on_error(ep->user_data, ep, ep->status);
    }
    for (; ucs_unlikely(worker->has_chores) && !ucs_list_empty(&worker->arrivals); count++)
        ucp_listener_announce(worker);
    return count;
}

/* A poll that includes the descriptors. After a wake-up, a message that is there comes first. */
static UCS_NOINLINE unsigned look_round(struct ucp_worker *worker)
{
    const bool was_woken = atomic_load_explicit(&worker->duty.sleeping, memory_order_relaxed);

    ucp_wakeup_note_poll(worker);

    const unsigned count = was_woken ? poll_once(worker, false, false) : 0;

    worker->owes_look = count;
    atomic_store_explicit(&worker->duty.look_round, worker->owes_look, memory_order_relaxed);
    if (count)
        return count;
    ucp_worker_take_stock(worker);
    return poll_once(worker, true, false);
}

UCS_INLINE unsigned progress(struct ucp_worker *worker)
{
    const bool looks = ucs_duty_count_poll(&worker->duty) % POLLS_PER_LOOK == 0 ||
                       atomic_load_explicit(&worker->duty.look_round, memory_order_relaxed);
    const unsigned count =
        ucs_unlikely(looks) ? look_round(worker) : poll_once(worker, false, false);

    if (ucs_unlikely(worker->has_chores))
        return count + ucp_worker_run_callbacks(worker);
    return ucs_list_empty(&worker->finished) ? count : count + ucp_worker_report_finished(worker);
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    ucp_worker_enter(worker);

    const unsigned count = ucs_likely(!worker->polling) ? progress(worker) : 0;

    if (count && worker->host.answer_line) {
        ucs_prefetch_for_write(worker->host.answer_line);
        worker->host.answer_line = NULL;
    }
    ucp_worker_leave(worker);
    ucs_idle_note_poll(count);
    return count;
}
