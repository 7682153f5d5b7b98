/*
 * Writing messages. Moving a cache line between cores costs far more than anything else here, so
 * there are three ways: the shuttle for an answer, the ring, and for a long burst a tray, whose
 * lines stay in our cache and go to the ring in one copy.
 */
#include "uct/shm/shm.h"

#include <sys/socket.h>

enum {
    GATHER_FROM = 8 << 10,      /* bytes sent without a poll */
    LINE_UP_FROM = 24 << 10,    /* shorter ones lose more by the extra copy */
    AHEAD = 4 * UCS_CACHE_LINE, /* how far ahead a burst asks for its lines */
};

void shm_ring_socket(struct shm_link *link, _Atomic uint32_t *request)
{
    if (!atomic_exchange(request, 0))
        return;
    link->record->wakeups_sent++;
    send(link->watch.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

UCS_INLINE void wake_reader(struct shm_link *link, unsigned type)
{
    /*
     * Pairs with the fence in shm_arm. It would stall every send until the line is ours, so a
     * reader that only ever sleeps in its background thread looks again a moment later instead.
     */
    if (ucs_unlikely(link->peer_may_sleep))
        atomic_thread_fence(memory_order_seq_cst);
    if (ucs_unlikely(atomic_load_explicit(&link->theirs->wake_types, memory_order_relaxed) >> type &
                     1))
        shm_ring_socket(link, &link->theirs->wake_types);
}

static struct shm_record *in_ring(const struct shm_link *link, uint64_t position)
{
    return (struct shm_record *)(link->out + (position & link->mask));
}

/* In the ring or in the tray. */
static struct shm_record *record_at(const struct shm_link *link, uint64_t position)
{
    return (struct shm_record *)(link->origin + position);
}

static char *next_payload(const struct shm_link *link, size_t length)
{
    return (char *)record_at(link, link->tail) + shm_payload_offset(link->tail, length);
}

/* Release: the reader that sees a header sees all that we wrote before. */
UCS_INLINE void set_header(struct shm_record *record, uint64_t header)
{
    atomic_store_explicit(&record->header, header, memory_order_release);
}

/* The line that the reader polls comes last, and the rest begins at a line. */
UCS_INLINE void copy_long(char *to, const char *from, size_t length)
{
    const size_t lead = MIN(length, -(uintptr_t)to % UCS_CACHE_LINE);

    ucs_copy_over(to + lead, from + lead, length - lead);
    memcpy(to, from, lead);
}

/* The tray */

static void start_gathering(struct shm_link *link)
{
    struct shm_record *tray = (struct shm_record *)link->segment->trays[link->side];

    link->gathering = true;
    link->tray_start = link->tail;
    link->origin = (uintptr_t)tray - link->tail;
    link->clean_from = UINT64_MAX;
    set_header(tray, 0);
    set_header(in_ring(link, link->tail),
               shm_header(shm_stamp(link->tail), SHM_GATHERING, 0, false));
}

void shm_stop_gathering(struct shm_link *link)
{
    const struct shm_record *first = record_at(link, link->tray_start);
    struct shm_record *target = in_ring(link, link->tray_start);

    if (link->tail != link->tray_start) {
        copy_long((char *)&target->word, (const char *)&first->word,
                  link->tail - link->tray_start - sizeof(first->header));
        set_header(in_ring(link, link->tail), 0);
    }
    set_header(target, first->header);
    /* The reader must see that the tray is closed before it can see it reused. */
    atomic_thread_fence(memory_order_release);
    link->gathering = false;
    link->limit = 0;
    link->clean_from = link->tail + link->mask + 1;
}

/* Room */

/* One line stays free, for the header after the last. */
uint64_t shm_end_of_room(const struct shm_link *link)
{
    /* Acquire: the reader has finished with all that lies before its head. */
    const uint64_t head = atomic_load_explicit(&link->theirs->head, memory_order_acquire);

    return MIN(head, link->tail) + link->mask + 1 - UCS_CACHE_LINE;
}

static void pad(struct shm_link *link, uint64_t lap_end)
{
    set_header(in_ring(link, lap_end), 0);
    set_header(in_ring(link, link->tail), shm_header(shm_stamp(link->tail), SHM_PADDING, 0, false));
    if (lap_end - link->tail > UCS_CACHE_LINE)
        link->clean_from = lap_end + link->mask + 1;
    link->tail = lap_end;
    shm_gauge(link);
}

static bool refuse(struct shm_link *link)
{
    link->record->ring_full += !link->refused;
    link->refused = true;
    shm_warm(link);
    if (atomic_load_explicit(&link->theirs->wake_types, memory_order_relaxed))
        shm_ring_socket(link, &link->theirs->wake_types);
    return false;
}

static bool is_in_burst(const struct shm_link *link)
{
    return link->burst_poll == shm_iface_of(link->link.iface)->polls;
}

/* Above this, the copy into the tray costs more than it saves. */
static size_t longest_gathered(const struct shm_link *link)
{
    return SHM_TRAY_MESSAGE >> link->near;
}

/* A lap's last line is never used, so that the header after any record is in the same lap. */
static UCS_NOINLINE bool make_room(struct shm_link *link, size_t length)
{
    const bool was_gathering = link->gathering;
    const bool gathers = length <= longest_gathered(link) && is_in_burst(link) &&
                         (was_gathering || link->tail - link->burst_start >= GATHER_FROM);
    const size_t wanted = gathers ? SHM_TRAY : length + 3 * UCS_CACHE_LINE;
    uint64_t lap_end = (link->tail | link->mask) + 1;

    if (link->failed)
        return false;
    if (was_gathering)
        shm_stop_gathering(link);
    if (link->room_seen < link->tail + 2 * wanted + GATHER_FROM)
        link->room_seen = shm_end_of_room(link);
    if (shm_record_end(link->tail, length, false) >= lap_end && lap_end <= link->room_seen) {
        pad(link, lap_end);
        lap_end += link->mask + 1;
    }
    link->origin = (uintptr_t)in_ring(link, link->tail) - link->tail;
    link->limit = MIN(link->room_seen, lap_end - UCS_CACHE_LINE);
    if (shm_record_end(link->tail, length, false) > link->limit)
        return refuse(link);
    link->refused = false;
    /* Otherwise come back here in a while, to see whether this has become a long burst. */
    link->limit = MIN(link->limit, link->tail + (gathers ? SHM_TRAY : MAX(wanted, GATHER_FROM)));
    if (gathers) {
        start_gathering(link);
        shm_warm(link);
    }
    return true;
}

UCS_INLINE bool has_room(struct shm_link *link, size_t length)
{
    return ucs_likely(shm_record_end(link->tail, length, false) <= link->limit &&
                      (length <= SHM_TRAY_MESSAGE || !link->gathering)) ||
           make_room(link, length);
}

/* Messages */

/* Returns whether another message went since the last poll. */
UCS_INLINE bool join_burst(struct shm_link *link)
{
    if (is_in_burst(link))
        return true;
    link->burst_poll = shm_iface_of(link->link.iface)->polls;
    link->burst_start = link->tail;
    return false;
}

UCS_INLINE void commit(struct shm_link *link, unsigned type, uint64_t word, size_t length)
{
    const bool packed = join_burst(link);
    const uint64_t position = link->tail, next = shm_record_end(position, length, packed);
    struct shm_record *record = record_at(link, position);

    if (packed)
        ucs_prefetch_for_write((char *)record + AHEAD);
    record->word = word;
    /* The reader looks at `next` next, where payload of an earlier lap could pass for a header. */
    if (next < link->clean_from || next % UCS_CACHE_LINE)
        set_header(record_at(link, next), 0);
    if ((position ^ (next - 1)) >= UCS_CACHE_LINE)
        link->clean_from = MAX(link->clean_from, next + link->mask + 1);
    link->tail = next;
    set_header(record, shm_header(shm_stamp(position), type, length, packed));
    wake_reader(link, type);
}

UCS_INLINE void send_in_shuttle(struct shm_link *link, unsigned type, uint64_t word,
                                const void *data, size_t length)
{
    struct shm_record *shuttle = &link->segment->shuttle;

    ucs_copy(shuttle + 1, data, length);
    shuttle->word = word;
    set_header(shuttle, shm_header(shm_stamp(link->tail) + !link->side, type, length, false) |
                            shm_read_mark(link->head));
    link->has_shuttle = false;
    join_burst(link);
    wake_reader(link, type);
}

/* A string copy overwrites lines without fetching them only if its source is aligned too. */
static const void *lined_up(const struct shm_link *link, const void *data, size_t length)
{
    if (link->near || length < LINE_UP_FROM || (uintptr_t)data % UCS_CACHE_LINE == 0)
        return data;
    return memcpy(shm_iface_of(link->link.iface)->bench, data, length);
}

static UCS_NOINLINE bool send_slowly(struct shm_link *link, unsigned type, uint64_t word,
                                     const void *data, size_t length)
{
    if (!has_room(link, length))
        return false;

    char *room = next_payload(link, length);

    if (link->gathering || length < 4 * UCS_CACHE_LINE)
        ucs_copy(room, data, length);
    else
        copy_long(room, lined_up(link, data, length), length);
    commit(link, type, word, length);
    return true;
}

/* Makes no call unless it has to, which keeps its state in registers. */
bool shm_send(struct uct_link *base, unsigned type, uint64_t word, const void *data, size_t length)
{
    struct shm_link *link = shm_link_of(base);

    if (link->has_shuttle && length <= SHM_SHUTTLE_MESSAGE) {
        if (!link->shuttle_rest) {
            send_in_shuttle(link, type, word, data, length);
            return true;
        }
        link->shuttle_rest--;
    }
    if (ucs_unlikely(length > UCS_SHORT_COPY ||
                     shm_record_end(link->tail, length, false) > link->limit))
        return send_slowly(link, type, word, data, length);
    ucs_copy(record_at(link, link->tail) + 1, data, length);
    commit(link, type, word, length);
    return true;
}

/* An answer, or a long message for a far core, is put together in private and then sent. */
void *shm_reserve(struct uct_link *base, size_t length)
{
    struct shm_link *link = shm_link_of(base);

    if (ucs_unlikely(!has_room(link, length)))
        return NULL;

    if (length >= SHM_LONG_MESSAGE ? !link->near
                                   : length <= SHM_SHUTTLE_MESSAGE && link->has_shuttle)
        return link->reserved = shm_iface_of(base->iface)->bench;
    /* What is written there but not committed could pass for a header too. */
    if (length >= SHM_LONG_MESSAGE)
        link->clean_from = MAX(link->clean_from, link->limit + link->mask + 1);
    return link->reserved = next_payload(link, length);
}

/* A long reservation that was not filled may need its payload elsewhere too. */
void shm_commit(struct uct_link *base, unsigned type, uint64_t word, size_t length)
{
    struct shm_link *link = shm_link_of(base);
    void *bench = shm_iface_of(base->iface)->bench;

    if (ucs_likely(link->reserved == next_payload(link, length)))
        commit(link, type, word, length);
    else
        shm_send(base, type, word,
                 link->reserved == bench ? bench : memcpy(bench, link->reserved, length), length);
}
