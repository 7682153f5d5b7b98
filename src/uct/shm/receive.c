/* Polling the links, reading their messages, and going to sleep. */
#include "uct/shm/shm.h"

enum {
    BURST = 64,      /* messages from one link before the next has its turn */
    MANY_LINKS = 32, /* with more, those that are idle stop being polled */
    POLLS_PER_LOOK = 64,
    SHUTTLE_REST = 32,
};

#define SWEEP_PERIOD (5 * UCS_MILLISECOND)
/* How long the first message on a cold link may wait, which spares the others a system call. */
#define COLD_PERIOD (10 * UCS_MICROSECOND)
/* A writer that is still sending fills its tray well within this. */
#define TRAY_PATIENCE (5 * UCS_MICROSECOND)

void shm_warm(struct shm_link *link)
{
    struct shm_iface *shm = shm_iface_of(link->link.iface);

    link->drowsy = shm->is_calm = false;
    if (!ucs_list_empty(&link->list) || link->failed)
        return;
    ucs_list_append(&shm->hot, &link->list);
    shm->cold_links--;
    shm->armed = true;
}

static UCS_NOINLINE void give_back_room(struct shm_link *link)
{
    link->published = link->head;
    /* Sequentially consistent, like the writer's request and its last look in shm_arm. */
    link->ours->head = link->head;
    if (link->theirs->wants_room)
        shm_ring_socket(link, &link->theirs->wants_room);
}

/* Seldom, since the writer has to fetch the line each time. */
UCS_INLINE void give_back_room_if_due(struct shm_link *link)
{
    if (ucs_unlikely(link->head - link->published > link->mask / 8))
        give_back_room(link);
}

unsigned shm_fail(struct shm_link *link, ucs_status_t status, const char *reason)
{
    struct uct_host *host = link->link.iface->host;

    shm_stop_sending(link);
    ucs_list_detach(&link->list);
    shm_iface_of(link->link.iface)->cold_links++;
    ucs_poller_watch(host->poller, &link->watch, 0);
    host->failed(&link->link, status, reason);
    return 1;
}

/* Acquire: the record behind a header that we see is all there. */
UCS_INLINE uint64_t header_of(const struct shm_record *record)
{
    return atomic_load_explicit(&record->header, memory_order_acquire);
}

UCS_INLINE const struct shm_record *record_at(const struct shm_link *link, uint64_t position)
{
    return (const struct shm_record *)(link->in + (position & link->mask));
}

UCS_INLINE bool is_next(const struct shm_link *link, uint64_t header)
{
    return (uint32_t)header == shm_stamp(link->head);
}

UCS_INLINE bool shuttle_is_next(const struct shm_link *link, uint64_t header)
{
    return (uint32_t)header == shm_stamp(link->head) + link->side && !link->has_shuttle;
}

UCS_INLINE const void *payload_of(const struct shm_link *link, const struct shm_record *record,
                                  size_t length)
{
    return (const char *)record + shm_payload_offset(link->head, length);
}

static bool tray_is_open(const struct shm_link *link)
{
    const uint64_t start = link->their_tray_start;

    return start != UINT64_MAX && header_of(record_at(link, start)) ==
                                      shm_header(shm_stamp(start), SHM_GATHERING, 0, false);
}

static const struct shm_record *record_in_tray(const struct shm_link *link)
{
    return (const struct shm_record *)(link->segment->trays[!link->side] +
                                       (link->head - link->their_tray_start));
}

/* True also for what only receive can judge: a tray, or padding. */
UCS_INLINE bool may_have_message(const struct shm_link *link)
{
    return is_next(link, header_of(record_at(link, link->head))) ||
           shuttle_is_next(link, header_of(&link->segment->shuttle)) ||
           link->their_tray_start != UINT64_MAX;
}

static bool has_message(const struct shm_link *link)
{
    if (shuttle_is_next(link, header_of(&link->segment->shuttle)))
        return true;
    if (tray_is_open(link))
        return is_next(link, header_of(record_in_tray(link))) || !tray_is_open(link);
    return is_next(link, header_of(record_at(link, link->head)));
}

/* Look at the ring first: the shuttle that comes before a record was written before it. */
UCS_INLINE bool receive_shuttle(struct shm_link *link, struct uct_host *host)
{
    struct shm_record *shuttle = &link->segment->shuttle;
    const uint64_t header = header_of(shuttle);
    uint64_t copy[1 + SHM_SHUTTLE_MESSAGE / sizeof(uint64_t)];

    if (ucs_likely(!shuttle_is_next(link, header)))
        return false;
    /* A copy, so that the handler can answer in it. */
    memcpy(copy, &shuttle->word, sizeof(copy));
    link->has_shuttle = true;
    /* When both ends send at once, they only fight over the one line. */
    if ((header & SHM_READ_MARK) != shm_read_mark(link->tail))
        link->shuttle_rest = SHUTTLE_REST;
    else
        host->answer_line = shuttle;
    uct_deliver(host, &link->link, shm_header_type(header), copy[0], copy + 1,
                MIN(shm_header_length(header & ~SHM_READ_MARK), SHM_SHUTTLE_MESSAGE));
    return true;
}

static unsigned reject_record(struct shm_link *link)
{
    return shm_fail(link, UCS_ERR_IO_ERROR, "it wrote a malformed record");
}

/*
 * The writer may have stopped in mid-burst, to compute or for good, so we read its tray in place.
 * It reuses the tray only after closing it, which shows whether a copy of ours is sound.
 */
static UCS_NOINLINE unsigned receive_from_tray(struct shm_link *link, struct uct_host *host)
{
    uint64_t copy[1 + SHM_TRAY_MESSAGE / sizeof(uint64_t)];
    unsigned count = 0;

    if (!link->hung_up && !host->wake_types && ucs_now() < link->their_tray_due)
        return 1;
    for (;; count++) {
        const struct shm_record *record = record_in_tray(link);
        const uint64_t header = header_of(record);
        const size_t length = shm_header_length(header);
        const uint64_t next = shm_record_end(link->head, length, shm_header_packed(header));
        const bool fits = length <= SHM_TRAY_MESSAGE && next - link->their_tray_start <= SHM_TRAY;

        if (receive_shuttle(link, host))
            continue;
        if (!is_next(link, header))
            return count;
        copy[0] = record->word;
        if (fits)
            memcpy(copy + 1, payload_of(link, record, length), length);
        atomic_thread_fence(memory_order_acquire);
        if (!tray_is_open(link))
            return count + 1;
        if (!fits)
            return reject_record(link);
        link->head = next;
        uct_deliver(host, &link->link, shm_header_type(header), copy[0], copy + 1, length);
    }
}

/*
 * The messages that set the rate, in a loop with nothing else in it. They fit half a line, so they
 * cannot pass the end of the ring, and while we hold the shuttle none can come that way.
 */
UCS_INLINE unsigned receive_tiny(struct shm_link *link, struct uct_host *host, unsigned most)
{
    const uint64_t judged = ~shm_header(0, UCT_TYPES - 1, 15, true);
    uint64_t head = link->head;
    unsigned count = 0;

    for (; count < most && link->has_shuttle; count++) {
        const struct shm_record *record = record_at(link, head);
        const uint64_t header = header_of(record);

        if ((header & judged) != shm_stamp(head))
            break;
        __builtin_prefetch((const char *)record + UCS_CACHE_LINE);
        link->head = head =
            (head | (shm_header_packed(header) ? UCS_CACHE_LINE / 2 - 1 : UCS_CACHE_LINE - 1)) + 1;
        uct_deliver(host, &link->link, shm_header_type(header), record->word, record + 1,
                    shm_header_length(header));
    }
    return count;
}

static UCS_NOINLINE unsigned receive(struct shm_link *link, struct uct_host *host)
{
    /* The line after a lone message is a miss, which would only hold up the answer. */
    const unsigned most = link->was_empty ? 1 : BURST;
    unsigned count = 0;

    link->was_empty = false;
    link->has_received = true;
    if (ucs_unlikely(link->their_tray_start != UINT64_MAX)) {
        if (tray_is_open(link))
            return receive_from_tray(link, host);
        link->their_tray_start = UINT64_MAX;
        give_back_room_if_due(link);
    }
    if (most > 1) {
        count = receive_tiny(link, host, most);
        give_back_room_if_due(link);
    }
    for (; count < most; count++) {
        const struct shm_record *record = record_at(link, link->head);
        const uint64_t header = header_of(record);

        if (receive_shuttle(link, host))
            continue;
        if (!is_next(link, header))
            break;

        const size_t length = shm_header_length(header);
        const unsigned type = shm_header_type(header);
        const uint64_t lap_end = (link->head | link->mask) + 1;
        const uint64_t next = shm_record_end(link->head, length, shm_header_packed(header));

        /* One line only: further ahead, we would take lines that the writer is about to fill. */
        __builtin_prefetch((const char *)record + UCS_CACHE_LINE);
        if (ucs_likely(type < UCT_TYPES && length <= link->link.max_message && next <= lap_end)) {
            const void *payload = payload_of(link, record, length);

            link->head = next;
            uct_deliver(host, &link->link, type, record->word, payload, length);
        } else if (type == SHM_PADDING) {
            link->head = lap_end;
        } else if (type == SHM_GATHERING) {
            link->their_tray_start = link->head;
            link->their_tray_due = ucs_now() + TRAY_PATIENCE;
            return count + 1;
        } else {
            return reject_record(link);
        }
        give_back_room_if_due(link);
    }
    return count;
}

static UCS_NOINLINE unsigned report_hang_up(struct shm_link *link)
{
    if (has_message(link))
        return 0;
    if (link->reason != UCS_OK)
        return shm_fail(link, link->reason, "its worker refused the connection");
    return shm_fail(link, UCS_ERR_CONNECTION_RESET,
                    link->theirs->closed ? "it has disconnected" : "its process has ended");
}

/* A link that stays idle asks to be woken, and a sweep later, when its peer knows, goes cold. */
static void sweep(struct shm_iface *shm)
{
    ucs_list_for_each (node, &shm->hot) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);
        const bool idle = !link->has_received && !has_message(link) && !link->refused &&
                          !link->gathering && !link->hung_up && link->posted == link->completed;

        if (idle && link->drowsy && link->ours->wake_types == UINT32_MAX) {
            ucs_list_detach(node);
            shm->cold_links++;
        } else if (idle || link->drowsy) {
            link->ours->wake_types = idle ? UINT32_MAX : 0;
        }
        link->drowsy = idle;
        link->has_received = false;
    }
}

static UCS_NOINLINE unsigned look_after_many(struct shm_iface *shm)
{
    const uint64_t now = ucs_now();

    if (now >= shm->next_sweep && !shm->iface.host->wake_types) {
        shm->next_sweep = now + SWEEP_PERIOD;
        sweep(shm);
    }
    if (!shm->cold_links || now < shm->next_look)
        return 0;
    shm->next_look = now + COLD_PERIOD;
    return ucs_poller_poll(shm->iface.host->poller);
}

static UCS_NOINLINE void disarm(struct shm_iface *shm)
{
    shm->armed = false;
    ucs_list_for_each (node, &shm->hot) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);

        if (!link->drowsy && atomic_load_explicit(&link->ours->wake_types, memory_order_relaxed))
            atomic_store_explicit(&link->ours->wake_types, 0, memory_order_relaxed);
    }
}

UCS_INLINE bool is_due_for_a_look(const struct shm_iface *shm)
{
    return ucs_unlikely(shm->links > MANY_LINKS) && shm->polls % POLLS_PER_LOOK == 0;
}

static UCS_NOINLINE unsigned poll_thoroughly(struct shm_iface *shm)
{
    struct uct_host *host = shm->iface.host;
    unsigned count = 0;

    if (ucs_unlikely(shm->armed) && !host->wake_types)
        disarm(shm);
    shm->is_calm = !shm->armed;
    if (is_due_for_a_look(shm))
        count += look_after_many(shm);
    ucs_list_for_each (node, &shm->hot) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);

        if (ucs_unlikely(link->gathering))
            shm_stop_gathering(link);
        if (!may_have_message(link))
            link->was_empty = true;
        else if (!host->paused)
            count += receive(link, host);
        if (ucs_unlikely(link->posted != link->completed || shm_peer_has_jobs(link)) &&
            !link->failed)
            count += shm_copy_progress(link);
        if (ucs_unlikely(link->hung_up) && !link->failed)
            count += report_hang_up(link);
        shm->is_calm &= link->was_empty && link->posted == link->completed && !link->hung_up;
    }
    return count;
}

static UCS_NOINLINE unsigned receive_answer(struct shm_link *link)
{
    link->was_empty = shm_iface_of(link->link.iface)->is_calm = false;
    link->has_received = true;
    return receive_shuttle(link, link->link.iface->host);
}

/* Most polls find nothing, so those make no call and save no register. */
unsigned shm_poll(struct uct_iface *iface)
{
    struct shm_iface *shm = shm_iface_of(iface);

    shm->polls++;
    if (!shm->is_calm || ucs_unlikely(iface->host->paused) || is_due_for_a_look(shm))
        return poll_thoroughly(shm);
    for (struct ucs_list *node = shm->hot.next; node != &shm->hot; node = node->next) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);

        if (shuttle_is_next(link, header_of(&link->segment->shuttle)))
            return receive_answer(link);
        if (is_next(link, header_of(record_at(link, link->head))) || shm_peer_has_jobs(link))
            return poll_thoroughly(shm);
    }
    return 0;
}

bool shm_arm(struct uct_iface *iface)
{
    struct shm_iface *shm = shm_iface_of(iface);
    struct uct_host *host = iface->host;
    const uint32_t types = host->paused ? 0 : host->wake_types ? host->wake_types : UINT32_MAX;
    bool changed = false;

    shm->armed = true;
    shm->is_calm = false;
    ucs_list_for_each (node, &shm->hot) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);

        link->drowsy = false;
        changed |= atomic_exchange(&link->ours->wake_types, types) != types;
        if (link->refused)
            link->ours->wants_room = true;
        atomic_thread_fence(memory_order_seq_cst);
        if (link->refused && shm_end_of_room(link) != link->room_seen) {
            link->refused = false;
            return false;
        }
        if (link->their_tray_start != UINT64_MAX && !tray_is_open(link) && !host->paused)
            return false;
        if (link->posted != link->completed &&
            !(host->may_sleep && types && shm_copy_awaits_peer(link)))
            return false;
        if (has_message(link) ? !host->paused : link->hung_up)
            return false;
    }
    if (changed && !host->may_sleep)
        ucs_timer_start(&shm->timer, ucs_now() + UCS_MILLISECOND);
    return true;
}
