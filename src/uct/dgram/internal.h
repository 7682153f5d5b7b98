/* What the parts of the engine call in each other. */
#ifndef UCT_DGRAM_INTERNAL_H
#define UCT_DGRAM_INTERNAL_H

#include "uct/dgram/engine.h"

#define UCT_DGRAM_TICK (250 * UCS_MILLISECOND)
/* How long an ack waits for data to carry it. */
#define UCT_DGRAM_ACK_DELAY (50 * UCS_MICROSECOND)
/* How long packets that were overtaken by the news of a link's end get to arrive. */
#define UCT_DGRAM_GRACE (10 * UCS_MILLISECOND)

/* engine.c */

/* The smallest pool whose objects hold `size` bytes. */
struct ucs_pool *uct_dgram_pool(struct uct_dgram *engine, size_t size);
struct uct_dgram_link *uct_dgram_new_link(struct uct_dgram *engine, const struct uct_dial *dial);
/* Changes the token, so that the link takes no packet that was meant for it until now. */
void uct_dgram_new_epoch(struct uct_dgram_link *link);
void uct_dgram_free_link(struct uct_dgram_link *link);
struct uct_dgram_link *uct_dgram_find(const struct uct_dgram *engine, uint64_t token);
/* Makes a link that has its peer and its path ready for work. */
bool uct_dgram_open(struct uct_dgram_link *link);
/* Has the link reported as failed after `grace`. `cause` is a constant that follows its peer. */
void uct_dgram_end(struct uct_dgram_link *link, ucs_status_t status, const char *cause,
                   uint64_t grace);

/* Its beacon can be seen from here. */
static inline bool uct_dgram_is_neighbour(const struct uct_dgram_link *link)
{
    return link->peer.place == uct_dgram_of(link)->setup.identity.place;
}

/* `timer` is the link's ack_at or retry_at. */
static inline void uct_dgram_schedule(struct uct_dgram_link *link, uint64_t *timer, uint64_t delay)
{
    struct uct_dgram *engine = uct_dgram_of(link);

    *timer = engine->now + delay;
    engine->deadline = MIN(engine->deadline, MAX(*timer, engine->rest_until));
    ucs_list_enlist(&engine->timed, &link->timed);
}

static inline void uct_dgram_wake(struct uct_dgram_link *link)
{
    ucs_list_enlist(&uct_dgram_of(link)->senders, &link->sending);
}

static inline void uct_dgram_ack_now(struct uct_dgram_link *link)
{
    link->ack_at = 0;
    uct_dgram_wake(link);
}

/* handshake.c */

/* Handles a packet from DIAL on. `link` is NULL if its token names none. */
void uct_dgram_handshake(struct uct_dgram *engine, struct uct_dgram_link *link,
                         const struct uct_dgram_control *packet,
                         const struct uct_dgram_path *source);
/* Counts a packet for no link of ours, and tells its sender so where that is of use. */
void uct_dgram_disown(struct uct_dgram *engine, const struct uct_dgram_control *packet,
                      const struct uct_dgram_path *source);
void uct_dgram_redial(struct uct_dgram_link *link);
void uct_dgram_accepted(struct uct_dgram_link *link);
void uct_dgram_rule_out(struct uct_dgram_link *link, uint32_t candidate, const char *cause);

/* queue.c */

/* Copies part of the outgoing stream. */
void uct_dgram_gather(struct uct_dgram_queue *queue, uint64_t offset, size_t length, char *to);
/* Frees and completes what lies before `offset`. */
void uct_dgram_release(struct uct_dgram_link *link, uint64_t offset, ucs_status_t status);

/* send.c */

/* Sets the length and sends it. Returns false if the device is busy. */
bool uct_dgram_send_control(struct uct_dgram *engine, struct uct_dgram_path *path,
                            struct uct_dgram_control *packet, size_t body);
/* `kind` is ACK or CLOSE. */
bool uct_dgram_send_ack(struct uct_dgram_link *link, enum uct_dgram_kind kind, uint8_t flags);
/* Asks for an ack, whose echo will show what was lost. */
void uct_dgram_probe(struct uct_dgram_link *link);

/* recovery.c */

void uct_dgram_start_recovery(struct uct_dgram_link *link);
/* Asks the driver for the path's MTU. */
void uct_dgram_measure_path(struct uct_dgram_link *link);
/* Acts on the ack fields of the newest packet so far. Returns false if they are impossible. */
bool uct_dgram_acknowledge(struct uct_dgram_link *link, const struct uct_dgram_header *header);
/* Restarts the wait for an ack. */
void uct_dgram_await_ack(struct uct_dgram_link *link);
void uct_dgram_timed_out(struct uct_dgram_link *link);

static inline struct uct_dgram_flight *uct_dgram_flight(const struct uct_dgram_recovery *recovery,
                                                        uint32_t index)
{
    return &recovery->flights[index & (recovery->size - 1)];
}

/* What a packet with `length` bytes of data takes out of the window. */
static inline uint32_t uct_dgram_charge(const struct uct_dgram_link *link, uint32_t length)
{
    return MAX(length + sizeof(struct uct_dgram_header), uct_dgram_of(link)->setup.packet_cost);
}

/* receive.c */

/* Handles DATA, ACK or CLOSE. */
void uct_dgram_receive(struct uct_dgram_link *link, const struct uct_dgram_header *header);
/* Writes inbox.gaps ranges. */
void uct_dgram_list_ranges(const struct uct_dgram_inbox *inbox, struct uct_dgram_range *ranges);
void uct_dgram_empty_inbox(struct uct_dgram_link *link);

#endif
