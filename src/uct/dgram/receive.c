/*
 * The incoming stream. Data that comes in order is handled where the driver received it. The rest
 * waits in blocks from a pool that all links share.
 */
#include "uct/dgram/internal.h"

enum {
    RECORD = sizeof(struct uct_dgram_record),
    BLOCK = 8 << 10,
    BLOCKS = UCT_DGRAM_SPAN / BLOCK + 1,
    STORE_LIMIT = 64 << 20, /* for all links; data that can be delivered needs none of it */
    /* In this many packets the stream moves too little for a 32-bit offset to be misread. */
    HISTORY = 1 << 14,
    SHUFFLE_MEMORY = 1 << 12, /* packets for which one overtaking is remembered */
};

struct span {
    uint64_t start, end;
};

struct uct_dgram_store {
    struct span spans[UCT_DGRAM_MAX_RANGES]; /* one beyond each gap, in order and apart */
    uint64_t first_block;                    /* none before this is held */
    char *blocks[BLOCKS];
};

_Static_assert(sizeof(struct uct_dgram_store) <= BLOCK, "it is kept in a block");

/* Messages */

static void reject(struct uct_dgram_link *link)
{
    uct_dgram_end(link, UCS_ERR_IO_ERROR, "sent a message that cannot be received", 0);
    link->inbox.filled = SIZE_MAX;
}

static void forget_message(struct uct_dgram_link *link)
{
    struct uct_dgram_inbox *inbox = &link->inbox;

    if (inbox->target && !inbox->record.placed)
        ucs_pool_put(uct_dgram_pool(uct_dgram_of(link), inbox->record.length), inbox->target);
    inbox->target = NULL;
    inbox->filled = 0;
}

static bool find_target(struct uct_dgram_link *link)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    const struct uct_dgram_record *record = &link->inbox.record;
    const struct uct_host *host = engine->base.host;

    if (!record->placed && record->length <= UCT_DGRAM_MAX_MESSAGE)
        link->inbox.target = ucs_pool_get(uct_dgram_pool(engine, record->length));
    else if (record->placed && record->length <= UCT_DGRAM_MAX_PLACED && host->place)
        link->inbox.target =
            host->place(&link->base, record->type % UCT_TYPES, record->word, record->length);
    return link->inbox.target;
}

/* Adds to a message that does not lie within one packet, and returns how much it took. */
static size_t assemble(struct uct_dgram_link *link, const char *data, size_t length)
{
    struct uct_dgram_inbox *inbox = &link->inbox;
    const struct uct_dgram_record *record = &inbox->record;
    size_t part;

    if (ucs_unlikely(inbox->filled == SIZE_MAX))
        return length;
    if (inbox->filled < RECORD) {
        part = MIN(length, RECORD - inbox->filled);
        memcpy((char *)&inbox->record + inbox->filled, data, part);
        if (inbox->filled + part == RECORD && !find_target(link)) {
            reject(link);
            return length;
        }
    } else {
        const size_t done = inbox->filled - RECORD;

        part = MIN(length, ucs_align_up(record->length, 8) - done);
        memcpy(inbox->target + done, data, MIN(part, record->length - done));
    }
    inbox->filled += part;
    if (inbox->filled >= RECORD + (size_t)record->length) {
        uct_deliver(uct_dgram_of(link)->base.host, &link->base, record->type, record->word,
                    inbox->target, record->length);
        forget_message(link);
    }
    return part;
}

static void consume(struct uct_dgram_link *link, const char *data, size_t length)
{
    const struct uct_host *host = uct_dgram_of(link)->base.host;

    link->inbox.consumed += length;
    while (length > 0) {
        const struct uct_dgram_record *record = (const void *)data;
        size_t used;

        if (link->inbox.filled == 0 && length >= RECORD && !record->placed &&
            record->length <= length - RECORD) {
            used = RECORD + ucs_align_up(record->length, 8);
            uct_deliver(host, &link->base, record->type, record->word, record + 1, record->length);
        } else {
            used = assemble(link, data, length);
        }
        data += used;
        length -= used;
    }
}

/* The store */

static void *get_block(struct uct_dgram *engine)
{
    void *block = engine->stored < STORE_LIMIT ? ucs_pool_get(uct_dgram_pool(engine, BLOCK)) : NULL;

    engine->stored += block ? BLOCK : 0;
    return block;
}

static void put_block(struct uct_dgram *engine, void *block)
{
    if (!block)
        return;
    engine->stored -= BLOCK;
    ucs_pool_put(uct_dgram_pool(engine, BLOCK), block);
}

static void drop_blocks(struct uct_dgram_link *link, uint64_t end_block)
{
    struct uct_dgram_store *store = link->inbox.store;

    for (; store->first_block < end_block; store->first_block++) {
        put_block(uct_dgram_of(link), store->blocks[store->first_block % BLOCKS]);
        store->blocks[store->first_block % BLOCKS] = NULL;
    }
}

static void drop_store(struct uct_dgram_link *link)
{
    drop_blocks(link, link->inbox.store->first_block + BLOCKS);
    put_block(uct_dgram_of(link), link->inbox.store);
    link->inbox.store = NULL;
}

void uct_dgram_empty_inbox(struct uct_dgram_link *link)
{
    forget_message(link);
    if (link->inbox.store)
        drop_store(link);
}

static bool store_bytes(struct uct_dgram_link *link, struct span span, const char *data)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    struct uct_dgram_inbox *inbox = &link->inbox;

    if (!inbox->store) {
        inbox->store = get_block(engine);
        if (!inbox->store)
            return false;
        *inbox->store = (struct uct_dgram_store){.first_block = inbox->consumed / BLOCK};
    }
    while (span.start < span.end) {
        char **block = &inbox->store->blocks[span.start / BLOCK % BLOCKS];
        const size_t skip = span.start % BLOCK, part = MIN(span.end - span.start, BLOCK - skip);

        *block = *block ? *block : get_block(engine);
        if (!*block)
            return false;
        memcpy(*block + skip, data, part);
        data += part;
        span.start += part;
    }
    return true;
}

/* Replaces spans[from] to spans[to - 1] with `count` slots. */
static void splice_spans(struct uct_dgram_inbox *inbox, unsigned from, unsigned to, unsigned count)
{
    struct span *spans = inbox->store->spans;

    memmove(spans + from + count, spans + to, (inbox->gaps - to) * sizeof(*spans));
    inbox->gaps += from + count - to;
}

static bool store_beyond_gap(struct uct_dgram_link *link, struct span span, const char *data)
{
    struct uct_dgram_inbox *inbox = &link->inbox;
    struct span merged = span;
    unsigned to = inbox->gaps, from;

    while (to > 0 && inbox->store->spans[to - 1].start > span.end)
        to--;
    for (from = to; from > 0 && inbox->store->spans[from - 1].end >= span.start; from--) {
        const struct span *old = &inbox->store->spans[from - 1];

        if (old->start <= span.start && span.end <= old->end) {
            uct_dgram_of(link)->counters->replayed++;
            return true;
        }
        merged = (struct span){MIN(merged.start, old->start), MAX(merged.end, old->end)};
    }
    if ((from == to && inbox->gaps == UCT_DGRAM_MAX_RANGES) || !store_bytes(link, span, data))
        return false;
    splice_spans(inbox, from, to, 1);
    inbox->store->spans[from] = merged;
    link->counters->out_of_order++;
    /* A new gap is news for the sender. */
    if (from == to)
        uct_dgram_ack_now(link);
    return true;
}

void uct_dgram_list_ranges(const struct uct_dgram_inbox *inbox, struct uct_dgram_range *ranges)
{
    for (unsigned i = 0; i < inbox->gaps; i++)
        ranges[i] =
            (struct uct_dgram_range){(uint32_t)(inbox->store->spans[i].start - inbox->received),
                                     (uint32_t)(inbox->store->spans[i].end - inbox->received)};
}

static void advance(struct uct_dgram_inbox *inbox, uint64_t end)
{
    unsigned closed = 0;

    for (; closed < inbox->gaps && inbox->store->spans[closed].start <= end; closed++)
        end = MAX(end, inbox->store->spans[closed].end);
    inbox->received = end;
    if (closed)
        splice_spans(inbox, 0, closed, 0);
}

static void consume_stored(struct uct_dgram_link *link)
{
    struct uct_dgram_inbox *inbox = &link->inbox;

    while (inbox->consumed < inbox->received) {
        const size_t skip = inbox->consumed % BLOCK;

        consume(link, inbox->store->blocks[inbox->consumed / BLOCK % BLOCKS] + skip,
                MIN(inbox->received - inbox->consumed, BLOCK - skip));
    }
    if (inbox->store && inbox->gaps)
        drop_blocks(link, inbox->consumed / BLOCK);
    else if (inbox->store)
        drop_store(link);
}

bool uct_dgram_resume(struct uct_dgram *engine, uint64_t now)
{
    const bool any = !engine->base.host->paused && !ucs_list_empty(&engine->stalled);

    engine->now = now;
    while (any && !ucs_list_empty(&engine->stalled)) {
        struct uct_dgram_link *link =
            ucs_container_of(engine->stalled.next, struct uct_dgram_link, stalled);

        consume_stored(link);
        ucs_list_detach(&link->stalled);
        uct_dgram_ack_now(link);
        if (link->state == UCT_DGRAM_ENDING)
            uct_dgram_schedule(link, &link->retry_at, UCT_DGRAM_GRACE);
    }
    return any;
}

/* Packets */

static void receive_data(struct uct_dgram_link *link, struct span span, const char *data)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    struct uct_dgram_inbox *inbox = &link->inbox;

    if (ucs_unlikely(span.end <= inbox->received)) {
        engine->counters->replayed++;
        return;
    }
    if (ucs_unlikely(span.start < inbox->received)) {
        data += inbox->received - span.start;
        span.start = inbox->received;
    }
    if (ucs_unlikely(engine->base.host->paused))
        ucs_list_enlist(&engine->stalled, &link->stalled);

    if (ucs_unlikely(span.start > inbox->received)) {
        engine->counters->unstored += !store_beyond_gap(link, span, data);
    } else if (ucs_likely(ucs_list_empty(&link->stalled))) {
        /* First, since a handler may send, and so acknowledge. */
        advance(inbox, span.end);
        consume(link, data, span.end - span.start);
        if (ucs_unlikely(inbox->store))
            consume_stored(link);
    } else if (store_bytes(link, span, data)) {
        advance(inbox, span.end);
    } else {
        engine->counters->unstored++;
    }
}

void uct_dgram_receive(struct uct_dgram_link *link, const struct uct_dgram_header *header)
{
    struct uct_dgram_counters *counters = uct_dgram_of(link)->counters;
    struct uct_dgram_inbox *inbox = &link->inbox;
    const bool data = header->kind == UCT_DGRAM_DATA, newest = header->serial > inbox->serial;
    const uint64_t offset = uct_dgram_widen(inbox->received, header->offset);
    const struct span span = {offset, offset + (data ? header->length - sizeof(*header) : 0)};

    if (ucs_unlikely(!newest)) {
        if (header->serial + HISTORY < inbox->serial || header->serial == inbox->serial) {
            counters->replayed++;
            return;
        }
        inbox->shuffled_until = inbox->serial + SHUFFLE_MEMORY;
        if (!data) {
            counters->replayed++;
            return;
        }
    }
    /* Completions may send, and they must not yet echo this packet, whose data is not in. */
    if (ucs_unlikely(MAX(span.start, span.end) > inbox->consumed + UCT_DGRAM_SPAN ||
                     (newest && (header->serial - inbox->serial > UINT32_MAX ||
                                 !uct_dgram_acknowledge(link, header))))) {
        counters->malformed++;
        return;
    }
    if (ucs_likely(newest)) {
        inbox->serial = header->serial;
        link->silent_ticks = 0;
    }
    link->counters->packets_received++;
    if (header->flags & UCT_DGRAM_ACK_NOW)
        uct_dgram_ack_now(link);
    else if (data && link->ack_at == UCT_DGRAM_NEVER)
        uct_dgram_schedule(link, &link->ack_at, UCT_DGRAM_ACK_DELAY);
    if (data)
        receive_data(link, span, (const char *)(header + 1));
    else if (header->kind == UCT_DGRAM_CLOSE)
        uct_dgram_end(link, UCS_ERR_CONNECTION_RESET, "has disconnected",
                      offset > inbox->received ? UCT_DGRAM_GRACE : 0);
}
