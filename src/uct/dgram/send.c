/* Cutting the stream into packets, and packets into trains. */
#include "uct/dgram/internal.h"

#include <stdlib.h>

enum {
    HEADER = sizeof(struct uct_dgram_header)
};

/* In place: a copy would have to wait for the stores of the packet before. */
UCS_INLINE void write_header(struct uct_dgram_link *link, struct uct_dgram_header *header,
                             enum uct_dgram_kind kind, uint64_t offset, unsigned flags)
{
    const struct uct_dgram_inbox *inbox = &link->inbox;

    if (link->asking)
        flags |= UCT_DGRAM_ACK_NOW;
    link->asking = false;
    if (!ucs_list_empty(&link->stalled))
        flags |= UCT_DGRAM_HOLD;
    if (inbox->serial < inbox->shuffled_until)
        flags |= UCT_DGRAM_SHUFFLED;
    if (kind == UCT_DGRAM_DATA && inbox->gaps)
        flags |= UCT_DGRAM_GAPS;
    else
        link->ack_at = UCT_DGRAM_NEVER;
    link->counters->packets_sent++;
    *header = (struct uct_dgram_header){.token = link->peer_token,
                                        .serial = ++link->recovery.serial,
                                        .offset = (uint32_t)offset,
                                        .ack = (uint32_t)inbox->received,
                                        .echo = (uint32_t)inbox->serial,
                                        .kind = kind,
                                        .flags = (uint8_t)flags};
}

bool uct_dgram_send_control(struct uct_dgram *engine, struct uct_dgram_path *path,
                            struct uct_dgram_control *packet, size_t body)
{
    const size_t length = UCT_DGRAM_CONTROL_HEAD + body;
    unsigned count = 1;
    void *room = engine->setup.driver->claim(engine, length, &count);

    if (!room)
        return false;
    packet->header.length = (uint16_t)length;
    memcpy(room, packet, length);
    engine->setup.driver->transmit(engine, path, length, length);
    return true;
}

bool uct_dgram_send_ack(struct uct_dgram_link *link, enum uct_dgram_kind kind, uint8_t flags)
{
    struct uct_dgram_control packet;

    write_header(link, &packet.header, kind, link->queue.sent, flags);
    packet.sender = link->token;
    uct_dgram_list_ranges(&link->inbox, packet.ranges);
    if (uct_dgram_send_control(uct_dgram_of(link), &link->path, &packet,
                               link->inbox.gaps * sizeof(*packet.ranges)))
        return true;
    uct_dgram_ack_now(link);
    return false;
}

void uct_dgram_probe(struct uct_dgram_link *link)
{
    struct uct_dgram_recovery *recovery = &link->recovery;

    if (!uct_dgram_send_ack(link, UCT_DGRAM_ACK, UCT_DGRAM_ACK_NOW))
        return;
    link->counters->probes++;
    if (!recovery->probe_serial) {
        recovery->probe_serial = recovery->serial;
        recovery->probe_sent_at = uct_dgram_of(link)->now;
    }
}

/* Gives the first loss that still needs replacing, or NULL. */
static struct uct_dgram_flight *first_loss(struct uct_dgram_link *link)
{
    struct uct_dgram_recovery *recovery = &link->recovery;

    for (; recovery->resend != recovery->oldest; recovery->resend++) {
        struct uct_dgram_flight *flight = uct_dgram_flight(recovery, recovery->resend);

        if (flight->length && flight->offset + flight->length > link->queue.acked)
            return flight;
    }
    return NULL;
}

static uint64_t unsent(const struct uct_dgram_queue *queue)
{
    return MIN(queue->queued, queue->limit) - queue->sent;
}

static bool window_is_open(const struct uct_dgram_link *link)
{
    return link->recovery.in_flight < link->recovery.window && !link->recovery.held;
}

static bool can_send(struct uct_dgram_link *link)
{
    return window_is_open(link) && (first_loss(link) || unsent(&link->queue) > 0);
}

static unsigned train_packets(const struct uct_dgram_link *link)
{
    return MIN(UCT_DGRAM_MAX_TRAIN / link->mtu, uct_dgram_of(link)->setup.train_packets);
}

bool uct_dgram_has_train(const struct uct_dgram_link *link)
{
    const uint64_t waiting = unsent(&link->queue);

    return waiting >= link->mtu - HEADER && window_is_open(link) &&
           waiting >= train_packets(link) * (link->mtu - HEADER);
}

static bool make_room_for_flights(struct uct_dgram_recovery *recovery, unsigned count)
{
    const uint32_t needed = recovery->next - recovery->resend + count;
    uint32_t size = MAX(recovery->size, 1);

    if (ucs_likely(needed <= recovery->size))
        return true;
    while (size < needed)
        size *= 2;

    struct uct_dgram_flight *flights = malloc(size * sizeof(*flights));

    if (!flights)
        return false;
    for (uint32_t i = recovery->resend; i != recovery->next; i++)
        flights[i & (size - 1)] = *uct_dgram_flight(recovery, i);
    free(recovery->flights);
    recovery->flights = flights;
    recovery->size = size;
    return true;
}

/* Returns the packet's length. */
static size_t write_packet(struct uct_dgram_link *link, char *packet, uint64_t now)
{
    struct uct_dgram_recovery *recovery = &link->recovery;
    struct uct_dgram_queue *queue = &link->queue;
    struct uct_dgram_flight *loss = first_loss(link);
    const uint64_t offset = loss ? MAX(loss->offset, queue->acked) : queue->sent;
    const uint64_t available = loss ? loss->offset + loss->length - offset : unsent(queue);
    const uint32_t length = (uint32_t)MIN(available, link->mtu - HEADER);
    const uint32_t charge = uct_dgram_charge(link, length);

    if (loss) {
        loss->offset = offset + length;
        loss->length = (uint32_t)available - length;
        link->counters->retransmissions++;
    } else {
        queue->sent += length;
    }
    recovery->in_flight += charge;
    recovery->unrequested += charge;

    /* An ack of its own is asked for only where waiting for one would cost time. */
    const bool ask = loss || queue->urgent - offset - 1 < length ||
                     (recovery->in_flight >= recovery->window / 2 &&
                      recovery->unrequested >= recovery->window / 4);
    struct uct_dgram_header *header = (void *)packet;

    if (ask)
        recovery->unrequested = 0;
    write_header(link, header, UCT_DGRAM_DATA, offset, ask ? UCT_DGRAM_ACK_NOW : 0);
    header->length = (uint16_t)(HEADER + length);
    uct_dgram_gather(queue, offset, length, packet + HEADER);
    *uct_dgram_flight(recovery, recovery->next++) =
        (struct uct_dgram_flight){recovery->serial, offset, now, length};
    return HEADER + length;
}

/* Returns false if the device is busy. */
static bool send_train(struct uct_dgram_link *link)
{
    struct uct_dgram *engine = uct_dgram_of(link);
    const size_t size = link->mtu;
    unsigned count = train_packets(link);
    size_t length = 0, last;
    char *train = make_room_for_flights(&link->recovery, count)
                      ? engine->setup.driver->claim(engine, size, &count)
                      : NULL;

    if (!train)
        return false;
    do {
        last = write_packet(link, train + length, engine->now);
        length += last;
    } while (last == size && --count > 0 && can_send(link));
    link->counters->in_flight = link->recovery.in_flight;
    if (!engine->setup.driver->transmit(engine, &link->path, size, length))
        uct_dgram_measure_path(link);
    uct_dgram_await_ack(link);
    return true;
}

/* A link stays among the senders until it has nothing left that it may send. */
bool uct_dgram_push(struct uct_dgram_link *link, uint64_t now)
{
    uct_dgram_of(link)->now = now;
    if (ucs_likely(link->state == UCT_DGRAM_OPEN)) {
        const bool data = can_send(link);

        if (link->ack_at == 0 && (!data || link->inbox.gaps) &&
            !uct_dgram_send_ack(link, UCT_DGRAM_ACK, 0))
            return false;
        if (data && !send_train(link))
            return false;
        if (can_send(link))
            return true;
        /* The news that the receiver has room again may get lost. */
        if (link->retry_at == UCT_DGRAM_NEVER)
            uct_dgram_await_ack(link);
    }
    ucs_list_detach(&link->sending);
    return false;
}

void uct_dgram_push_all(struct uct_dgram *engine, uint64_t now)
{
    while (!ucs_list_empty(&engine->senders)) {
        struct ucs_list *node = engine->senders.next;

        if (uct_dgram_push(ucs_container_of(node, struct uct_dgram_link, sending), now)) {
            ucs_list_remove(node);
            ucs_list_append(&engine->senders, node);
        } else if (!ucs_list_empty(node)) {
            return;
        }
    }
}
