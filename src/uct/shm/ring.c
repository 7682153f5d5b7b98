/* Messages through the rings, and waking their readers. */
#include "uct/shm/shm.h"

#include <sys/socket.h>

enum {
    BURST = 64,      /* messages from one link before the next has its turn */
    MANY_LINKS = 32, /* with more, those that are idle stop being polled */
    POLLS_PER_LOOK = 64,
};

#define SWEEP_PERIOD (25 * UCS_MILLISECOND)

static UCS_NOINLINE void ring_socket(struct shm_link *link, _Atomic uint32_t *request)
{
    if (!atomic_exchange(request, 0))
        return;
    link->record->wakeups_sent++;
    send(link->watch.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void shm_warm(struct shm_link *link)
{
    struct shm_iface *shm = shm_iface_of(link->link.iface);

    link->drowsy = false;
    if (!ucs_list_empty(&link->list) || link->failed)
        return;
    ucs_list_append(&shm->hot, &link->list);
    shm->cold_links--;
    shm->armed = true;
}

/* Sending */

static struct shm_record *record_at(const struct shm_link *link, uint64_t position)
{
    return (struct shm_record *)(link->out + (position & link->mask));
}

UCS_INLINE void publish(struct shm_link *link, unsigned type, size_t length, size_t size)
{
    const uint64_t position = link->tail, next = position + size;

    /* The reader looks at `next` next, where payload of the last lap could pass for a header. */
    if (next < link->clean_from)
        atomic_store_explicit(&record_at(link, next)->header, 0, memory_order_relaxed);
    if (size > UCS_CACHE_LINE || type == SHM_PADDING)
        link->clean_from = next + link->mask + 1;
    link->tail = next;
    /* Release: the reader that sees the stamp sees the record. */
    atomic_store_explicit(&record_at(link, position)->header,
                          (uint64_t)length << 40 | (uint64_t)type << 32 | shm_stamp(position),
                          memory_order_release);
}

/* One line stays free, for publish to clear. */
static uint64_t end_of_room(const struct shm_link *link)
{
    /* Acquire: the reader has finished with all that lies before its head. */
    const uint64_t head = atomic_load_explicit(&link->theirs->head, memory_order_acquire);

    return MIN(head, link->tail) + link->mask + 1 - UCS_CACHE_LINE;
}

static UCS_NOINLINE bool make_room(struct shm_link *link, size_t size)
{
    const uint64_t room = end_of_room(link);
    uint64_t lap_end = (link->tail | link->mask) + 1;

    if (link->failed)
        return false;
    if (link->tail + size > lap_end && lap_end <= room) {
        publish(link, SHM_PADDING, 0, lap_end - link->tail);
        lap_end += link->mask + 1;
    }
    link->limit = MIN(room, lap_end);
    if (link->tail + size <= link->limit) {
        link->refused = false;
        return true;
    }
    link->record->ring_full += !link->refused;
    link->refused = true;
    link->room_seen = room;
    shm_warm(link);
    if (atomic_load_explicit(&link->theirs->wake_types, memory_order_relaxed))
        ring_socket(link, &link->theirs->wake_types);
    return false;
}

UCS_INLINE void *reserve(struct shm_link *link, size_t length)
{
    const size_t size = shm_record_size(length);

    if (ucs_unlikely(link->tail + size > link->limit) && !make_room(link, size))
        return NULL;
    return record_at(link, link->tail) + 1;
}

UCS_INLINE void commit(struct shm_link *link, unsigned type, uint64_t word, size_t length)
{
    record_at(link, link->tail)->word = word;
    publish(link, type, length, shm_record_size(length));
    /*
     * Pairs with the fence in shm_arm. It would stall every send until the line is ours, so a
     * reader that only ever sleeps in its background thread looks again a moment later instead.
     */
    if (ucs_unlikely(link->peer_may_sleep))
        atomic_thread_fence(memory_order_seq_cst);
    if (ucs_unlikely(atomic_load_explicit(&link->theirs->wake_types, memory_order_relaxed) >> type &
                     1))
        ring_socket(link, &link->theirs->wake_types);
}

void *shm_reserve(struct uct_link *link, size_t length)
{
    return reserve(shm_link_of(link), length);
}

void shm_commit(struct uct_link *link, unsigned type, uint64_t word, size_t length)
{
    commit(shm_link_of(link), type, word, length);
}

bool shm_send(struct uct_link *link, unsigned type, uint64_t word, const void *data, size_t length)
{
    void *room = reserve(shm_link_of(link), length);

    if (ucs_unlikely(!room))
        return false;
    ucs_copy(room, data, length);
    commit(shm_link_of(link), type, word, length);
    return true;
}

/* Receiving */

UCS_INLINE const struct shm_record *next_record(const struct shm_link *link, uint64_t *header)
{
    const struct shm_record *record =
        (const struct shm_record *)(link->in + (link->head & link->mask));

    *header = atomic_load_explicit(&record->header, memory_order_acquire);
    return (uint32_t)*header == shm_stamp(link->head) ? record : NULL;
}

static bool has_message(const struct shm_link *link)
{
    uint64_t header;

    return next_record(link, &header);
}

static UCS_NOINLINE void give_back_room(struct shm_link *link)
{
    link->published = link->head;
    /* Sequentially consistent, like the writer's request and its last look in shm_arm. */
    link->ours->head = link->head;
    if (link->theirs->wants_room)
        ring_socket(link, &link->theirs->wants_room);
}

unsigned shm_fail(struct shm_link *link, ucs_status_t status, const char *reason)
{
    struct uct_host *host = link->link.iface->host;

    link->failed = true;
    link->limit = 0;
    link->link.rma = false;
    ucs_list_detach(&link->list);
    shm_iface_of(link->link.iface)->cold_links++;
    ucs_poller_watch(host->poller, &link->watch, 0);
    host->failed(&link->link, status, reason);
    return 1;
}

static UCS_NOINLINE unsigned receive(struct shm_link *link, const struct uct_host *host)
{
    const struct shm_record *record;
    unsigned count = 0;
    uint64_t header;

    for (; count < BURST && (record = next_record(link, &header)); count++) {
        const size_t length = header >> 40, left = link->mask + 1 - (link->head & link->mask);
        const unsigned type = (uint8_t)(header >> 32);
        size_t size = shm_record_size(length);

        if (ucs_likely(type < UCT_TYPES && length <= SHM_MAX_MESSAGE && size <= left))
            uct_deliver(host, &link->link, type, record->word, record + 1, length);
        else if (type == SHM_PADDING)
            size = left;
        else
            return shm_fail(link, UCS_ERR_IO_ERROR, "it wrote a malformed record");
        link->head += size;
        /* Seldom, since the writer has to fetch the line each time. */
        if (ucs_unlikely(link->head - link->published > link->mask / 8))
            give_back_room(link);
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
        const bool idle = link->head == link->head_at_sweep && !has_message(link) &&
                          !link->refused && !link->hung_up && link->posted == link->completed;

        if (idle && link->drowsy && link->ours->wake_types == UINT32_MAX) {
            ucs_list_detach(node);
            shm->cold_links++;
        } else if (idle || link->drowsy) {
            link->ours->wake_types = idle ? UINT32_MAX : 0;
        }
        link->drowsy = idle;
        link->head_at_sweep = link->head;
    }
}

static UCS_NOINLINE unsigned look_after_many(struct shm_iface *shm)
{
    const uint64_t now = ucs_now();

    if (now >= shm->next_sweep && !shm->iface.host->wake_types) {
        shm->next_sweep = now + SWEEP_PERIOD;
        sweep(shm);
    }
    return shm->cold_links ? ucs_poller_poll(shm->iface.host->poller) : 0;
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

unsigned shm_poll(struct uct_iface *iface)
{
    struct shm_iface *shm = shm_iface_of(iface);
    const struct uct_host *host = iface->host;
    unsigned count = 0;

    if (ucs_unlikely(shm->armed) && !host->wake_types)
        disarm(shm);
    if (ucs_unlikely(shm->links > MANY_LINKS) && ++shm->polls % POLLS_PER_LOOK == 0)
        count += look_after_many(shm);
    ucs_list_for_each (node, &shm->hot) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);

        if (has_message(link) && !host->paused)
            count += receive(link, host);
        if (ucs_unlikely(link->posted != link->completed || shm_peer_has_jobs(link)) &&
            !link->failed)
            count += shm_copy_progress(link);
        if (ucs_unlikely(link->hung_up) && !link->failed)
            count += report_hang_up(link);
    }
    return count;
}

bool shm_arm(struct uct_iface *iface)
{
    struct shm_iface *shm = shm_iface_of(iface);
    const struct uct_host *host = iface->host;
    const uint32_t types = host->paused ? 0 : host->wake_types ? host->wake_types : UINT32_MAX;
    bool changed = false;

    shm->armed = true;
    ucs_list_for_each (node, &shm->hot) {
        struct shm_link *link = ucs_container_of(node, struct shm_link, list);

        link->drowsy = false;
        changed |= atomic_exchange(&link->ours->wake_types, types) != types;
        if (link->refused)
            link->ours->wants_room = true;
        atomic_thread_fence(memory_order_seq_cst);
        if (link->refused && end_of_room(link) != link->room_seen) {
            link->refused = false;
            return false;
        }
        if (link->posted != link->completed || (has_message(link) ? !host->paused : link->hung_up))
            return false;
    }
    if (changed && !host->may_sleep)
        ucs_timer_start(&shm->timer, ucs_now() + UCS_MILLISECOND);
    return true;
}
