/*
 * What acks teach the sender: what is lost, the round trip, the window and the packet size.
 *
 * A packet is resent only when the receiver has seen a later one without it. A timeout sends just a
 * probe, to be that later packet, so a peer that is merely slow causes no resend.
 */
#include "uct/dgram/internal.h"

#define FIRST_TIMEOUT (2 * UCS_MILLISECOND)
/* A round trip this much above 5/4 of the shortest means that a queue has built up. */
#define QUEUE_DELAY (250 * UCS_MICROSECOND)

enum {
    HEADER = sizeof(struct uct_dgram_header),
    FIRST_WINDOW = 96 << 10, /* the largest message goes at once */
    BLACK_HOLE_ROUNDS = 12,
};

/* Sizes to fall back on: jumbo frames, RDMA's MTUs, Ethernet with IPv4, IPv6 and tunnels. */
static const uint32_t common_sizes[] = {
    8968, 4096, 2048, 1472, 1448, 1400, 1232, 1024, UCT_DGRAM_MIN_PACKET};

static void set_window(struct uct_dgram_link *link, int64_t window)
{
    const int64_t least = 2 * uct_dgram_charge(link, link->mtu - HEADER);
    const int64_t most = MIN(link->recovery.capacity, UCT_DGRAM_SPAN);

    link->counters->window = link->recovery.window = (uint32_t)MAX(MIN(window, most), least);
}

static void set_mtu(struct uct_dgram_link *link, size_t mtu)
{
    link->counters->mtu = link->mtu =
        MAX(MIN(mtu, UCT_DGRAM_MAX_TRAIN), UCT_DGRAM_MIN_PACKET) & ~7U;
    link->recovery.suspect_rounds = 0;
}

void uct_dgram_measure_path(struct uct_dgram_link *link)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    const size_t mtu = engine->setup.driver->mtu(engine, &link->path);

    set_mtu(link, MIN(mtu, link->peer_mtu));
    link->shrunk_ticks = mtu < link->peer_mtu;
}

void uct_dgram_start_recovery(struct uct_dgram_link *link)
{
    uct_dgram_measure_path(link);
    set_window(link, FIRST_WINDOW);
}

static void sample_rtt(struct uct_dgram_link *link, uint64_t sample)
{
    struct uct_dgram_recovery *recovery = &link->recovery;

    if (ucs_unlikely(!recovery->rtt)) {
        recovery->rtt = recovery->min_rtt = sample;
        recovery->rtt_spread = sample / 2;
    }
    recovery->rtt_spread =
        (3 * recovery->rtt_spread + MAX(sample, recovery->rtt) - MIN(sample, recovery->rtt)) / 4;
    link->counters->rtt = recovery->rtt = (7 * recovery->rtt + sample) / 8;
    link->counters->min_rtt = recovery->min_rtt = MIN(recovery->min_rtt, sample);
    recovery->queueing = sample > recovery->min_rtt * 5 / 4 + QUEUE_DELAY;
}

void uct_dgram_await_ack(struct uct_dgram_link *link)
{
    const struct uct_dgram_recovery *recovery = &link->recovery;
    const uint64_t timeout =
        recovery->rtt
            ? recovery->rtt + MIN(4 * recovery->rtt_spread, 2 * recovery->rtt) + UCT_DGRAM_ACK_DELAY
            : FIRST_TIMEOUT;

    if (link->state != UCT_DGRAM_OPEN)
        return;
    if (link->queue.acked == link->queue.queued)
        link->retry_at = UCT_DGRAM_NEVER;
    else
        uct_dgram_schedule(link, &link->retry_at,
                           MIN(MIN(timeout, UCT_DGRAM_TICK) << recovery->backoff, UCT_DGRAM_TICK));
}

void uct_dgram_timed_out(struct uct_dgram_link *link)
{
    link->recovery.backoff = MIN(link->recovery.backoff + 1, 16);
    uct_dgram_probe(link);
    uct_dgram_await_ack(link);
    if (link->recovery.held) {
        link->recovery.held = false;
        uct_dgram_wake(link);
    }
}

/* Takes a round trip from the echo, and returns a time by which that packet had been sent. */
static uint64_t time_echo(struct uct_dgram_link *link, uint64_t echo)
{
    struct uct_dgram_recovery *recovery = &link->recovery;
    uint64_t sent_at = 0, serial = 0;

    for (uint32_t low = recovery->oldest, high = recovery->next; low != high;) {
        const uint32_t middle = low + (high - low) / 2;
        const struct uct_dgram_flight *flight = uct_dgram_flight(recovery, middle);

        if (flight->serial > echo) {
            high = middle;
        } else {
            low = middle + 1;
            sent_at = flight->sent_at;
            serial = flight->serial;
        }
    }
    if (recovery->probe_serial > serial && recovery->probe_serial <= echo) {
        sent_at = recovery->probe_sent_at;
        serial = recovery->probe_serial;
    }
    if (serial == echo && echo > recovery->echoed)
        sample_rtt(link, uct_dgram_of(link)->now - sent_at);
    recovery->echoed = MAX(recovery->echoed, echo);
    return sent_at;
}

static bool has_arrived(const struct uct_dgram_flight *flight, uint64_t acked,
                        const struct uct_dgram_header *header)
{
    const uint64_t end = flight->offset + flight->length;

    if (ucs_likely(end <= acked))
        return true;
    for (unsigned i = 0; i < uct_dgram_range_count(header); i++) {
        const struct uct_dgram_range *range =
            &((const struct uct_dgram_control *)header)->ranges[i];

        if (end <= acked + range->end)
            return flight->offset >= acked + range->start;
    }
    return false;
}

/* What one ack settled, as charged to the window. */
struct outcome {
    uint32_t arrived, lost;
    uint32_t smallest_lost; /* of the packets that could be cut smaller */
    uint64_t last_lost;
};

static struct outcome settle_flights(struct uct_dgram_link *link,
                                     const struct uct_dgram_header *header, uint64_t echo)
{
    struct uct_dgram_recovery *recovery = &link->recovery;
    const uint64_t echo_sent_at = time_echo(link, echo);
    struct outcome outcome = {.smallest_lost = UINT32_MAX};

    for (; recovery->oldest != recovery->next; recovery->oldest++) {
        struct uct_dgram_flight *flight = uct_dgram_flight(recovery, recovery->oldest);
        const uint32_t size = HEADER + flight->length;

        if (has_arrived(flight, link->queue.acked, header)) {
            outcome.arrived += uct_dgram_charge(link, flight->length);
            flight->length = 0;
            recovery->resend += recovery->resend == recovery->oldest;
            if (size >= recovery->suspect_size)
                recovery->suspect_rounds = 0;
            continue;
        }
        /* Where packets overtake each other, one that is missing gets another round trip. */
        if (flight->serial > echo || header->flags & UCT_DGRAM_GAPS ||
            (header->flags & UCT_DGRAM_SHUFFLED && echo_sent_at < flight->sent_at + recovery->rtt))
            break;
        outcome.lost += uct_dgram_charge(link, flight->length);
        outcome.last_lost = flight->serial;
        if (size > UCT_DGRAM_MIN_PACKET && size <= link->mtu)
            outcome.smallest_lost = MIN(outcome.smallest_lost, size);
    }
    if (recovery->probe_serial <= echo && !(header->flags & UCT_DGRAM_GAPS))
        recovery->probe_serial = 0;
    return outcome;
}

/*
 * Loss behind a queue is congestion, and halves the window once a round trip. Loss without one may
 * be noise or a shallow buffer, and costs twice what was lost: noise is outweighed by growth, while
 * an overflow still drives the window down.
 */
static void steer_window(struct uct_dgram_link *link, const struct outcome *outcome)
{
    struct uct_dgram_recovery *recovery = &link->recovery;
    int64_t window = recovery->window;

    if (recovery->in_flight >= window / 2) {
        const int64_t packet_per_trip = (int64_t)outcome->arrived * link->mtu / window;

        window += recovery->queueing     ? packet_per_trip
                  : recovery->cut_serial ? packet_per_trip / 2 + outcome->arrived / 16
                                         : outcome->arrived;
    }
    if (outcome->lost && !recovery->queueing) {
        window -= 2 * (int64_t)outcome->lost;
        recovery->cut_serial = MAX(recovery->cut_serial, outcome->last_lost);
    } else if (outcome->last_lost > recovery->cut_serial) {
        window /= 2;
        recovery->cut_serial = recovery->serial;
    }
    set_window(link, window);
}

/* A link on the path may drop large packets without telling anyone. */
static void suspect_black_hole(struct uct_dgram_link *link, uint32_t size)
{
    struct uct_dgram_recovery *recovery = &link->recovery;
    const uint32_t *smaller = common_sizes;

    if (recovery->suspect_rounds++ == 0 || size < recovery->suspect_size)
        recovery->suspect_size = size;
    if (recovery->suspect_rounds < BLACK_HOLE_ROUNDS)
        return;
    while (*smaller >= recovery->suspect_size)
        smaller++;
    set_mtu(link, *smaller);
    link->shrunk_ticks = 1;
}

bool uct_dgram_acknowledge(struct uct_dgram_link *link, const struct uct_dgram_header *header)
{
    struct uct_dgram_recovery *recovery = &link->recovery;
    struct uct_dgram_queue *queue = &link->queue;
    const uint64_t acked = uct_dgram_widen(queue->acked, header->ack);
    const uint64_t echo = uct_dgram_widen(recovery->serial, header->echo);
    const bool hold = header->flags & UCT_DGRAM_HOLD;
    const bool advanced = acked > queue->acked;

    if (ucs_unlikely(acked < queue->acked || acked > queue->sent || echo > recovery->serial))
        return false;
    /* Each packet of a train says the same. But any may be the news that a hold is over. */
    if (header->kind == UCT_DGRAM_DATA && !advanced && echo == recovery->echoed &&
        queue->limit == acked + UCT_DGRAM_SPAN && !recovery->held)
        return true;
    queue->acked = acked;
    link->counters->outstanding = queue->queued - acked;
    if (!hold) {
        queue->limit = acked + UCT_DGRAM_SPAN;
        recovery->held = false;
    }

    const struct outcome outcome = settle_flights(link, header, echo);

    /* What a paused receiver has no room for says nothing about the path. */
    if (hold && outcome.lost) {
        recovery->held = true;
        set_window(link, 0);
    } else if (outcome.arrived || outcome.lost) {
        recovery->backoff = 0;
        steer_window(link, &outcome);
        if (outcome.smallest_lost != UINT32_MAX)
            suspect_black_hole(link, outcome.smallest_lost);
    }
    if (advanced || hold)
        link->losing_ticks = recovery->losing = false;
    else if (outcome.lost)
        recovery->losing = true;
    link->counters->in_flight = recovery->in_flight -= outcome.arrived + outcome.lost;
    if (advanced || outcome.arrived || outcome.lost)
        uct_dgram_await_ack(link);
    if (acked == queue->queued)
        recovery->resend = recovery->oldest;
    else if (queue->sent < queue->queued || recovery->resend != recovery->oldest)
        uct_dgram_wake(link);
    if (advanced)
        uct_dgram_release(link, acked, UCS_OK);
    return true;
}
