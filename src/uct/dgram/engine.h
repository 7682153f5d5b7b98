/*
 * Reliable, ordered links over unreliable packets. The engine has no socket and no clock: it is
 * handed packets and the time, and sends through a driver. docs/datagrams.md gives the protocol.
 */
#ifndef UCT_DGRAM_ENGINE_H
#define UCT_DGRAM_ENGINE_H

#include "ucs/pool.h"
#include "uct/dgram/wire.h"

#define UCT_DGRAM_NEVER UINT64_MAX

enum {
    UCT_DGRAM_CANDIDATES = 8,
    UCT_DGRAM_POOLS = 4,
    UCT_DGRAM_PATH_TEXT = 64,
};

struct uct_dgram;
struct uct_dgram_link;

/* Where a peer is, in the driver's terms. */
struct uct_dgram_path {
    uint64_t opaque[4];
};

struct uct_dgram_driver {
    /*
     * Room for a train: *count packets of `size` bytes, back to back. It may lower *count, and
     * returns NULL while the device is busy.
     */
    void *(*claim)(struct uct_dgram *engine, size_t size, unsigned *count);
    /*
     * Sends the first `length` bytes of the claimed room; only the last packet may be short. Any of
     * it may be lost. Returns false if it was because the path no longer takes `size`.
     */
    bool (*transmit)(struct uct_dgram *engine, struct uct_dgram_path *path, size_t size,
                     size_t length);
    /* The largest packet that the path is known to take, or 0 with errno if there is no way. */
    size_t (*mtu)(struct uct_dgram *engine, struct uct_dgram_path *path);
    void (*name)(const struct uct_dgram_path *path, char text[UCT_DGRAM_PATH_TEXT]);
};

enum uct_dgram_presence {
    UCT_DGRAM_GONE,
    UCT_DGRAM_PRESENT, /* but perhaps stopped */
    UCT_DGRAM_RUNNING
};

struct uct_dgram_counters {
    uint64_t malformed, foreign, replayed, unstored, overflowed;
    uint64_t reposts, repost_batches;
    uint32_t links, capacity;
};

struct uct_dgram_link_counters {
    uint64_t packets_sent, packets_received, retransmissions, probes, out_of_order;
    uint64_t outstanding, rtt, min_rtt;
    uint32_t window, in_flight, mtu;
    char peer[UCT_DGRAM_PATH_TEXT];
};

/* The driver fills this in. */
struct uct_dgram_setup {
    const struct uct_dgram_driver *driver;
    /* Looks for a peer that has our `place`. Only if `suspect` need it tell whether it runs. */
    enum uct_dgram_presence (*presence)(struct uct_dgram_link *link, bool suspect);
    struct uct_dgram_identity identity;
    uint32_t capacity;      /* see the greeting */
    uint32_t packet_cost;   /* the least that a packet takes out of a receiver's capacity */
    uint32_t train_packets; /* the most in one train */
};

struct uct_dgram {
    struct uct_iface base;
    struct uct_dgram_setup setup;
    struct uct_dgram_counters *counters;
    uint64_t now;
    uint64_t deadline;   /* no timed link is due before this */
    uint64_t rest_until; /* nor does it come before this: many links are gone over less often */
    uint64_t tick_at;    /* when all links are next checked for life */
    struct ucs_list links;
    struct ucs_list senders; /* may have something to send */
    struct ucs_list timed;
    struct ucs_list stalled; /* hold data that a paused host has not taken */
    struct uct_dgram_link **slots;
    uint32_t slot_count, next_slot, offers;
    size_t stored; /* bytes held for all links that could not be delivered on arrival */
    struct ucs_pool pools[UCT_DGRAM_POOLS];
};

enum uct_dgram_state {
    UCT_DGRAM_DIALLING,
    UCT_DGRAM_CONFIRMING,
    UCT_DGRAM_OFFERED, /* the host does not know of it yet */
    UCT_DGRAM_OPEN,
    UCT_DGRAM_ENDING, /* what is on its way may still arrive */
    UCT_DGRAM_ENDED
};

/* The outgoing stream: acked <= sent <= queued. */
struct uct_dgram_queue {
    uint64_t acked, sent, queued;
    uint64_t limit;  /* the receiver has room up to here */
    uint64_t urgent; /* someone waits for the ack of this offset */
    struct uct_dgram_piece *first, *last, *cursor;
    struct uct_dgram_wait *first_wait, *last_wait;
};

/* A data packet whose fate is open, or that is lost and not yet replaced. */
struct uct_dgram_flight {
    uint64_t serial, offset, sent_at;
    uint32_t length;
};

struct uct_dgram_recovery {
    /* A ring. Those from `resend` to `oldest` are lost unless empty, the rest are in flight. */
    struct uct_dgram_flight *flights;
    uint32_t size, resend, oldest, next;
    uint64_t serial, echoed;
    uint64_t probe_serial, probe_sent_at; /* of the first unanswered probe */
    uint64_t rtt, rtt_spread, min_rtt;
    uint64_t cut_serial; /* losses up to here have had their effect; 0 before any loss */
    uint32_t window, in_flight, unrequested, capacity;
    uint32_t suspect_size, suspect_rounds; /* packets this large keep vanishing */
    uint8_t backoff;
    bool queueing; /* the last round trip was long */
    bool held;     /* a paused receiver had no room */
    bool losing;   /* since the last tick, and the stream has not advanced since */
};

/* The incoming stream: consumed <= received. */
struct uct_dgram_inbox {
    uint64_t consumed, received;
    uint64_t serial, shuffled_until;
    struct uct_dgram_store *store; /* NULL unless something is stored */
    unsigned gaps;
    /* The message that is being put together; `filled` counts its record too. */
    struct uct_dgram_record record;
    size_t filled;
    char *target;
};

struct uct_dgram_link {
    struct uct_link base;
    enum uct_dgram_state state;
    uint32_t mtu, peer_mtu;
    uint64_t token, peer_token;
    uint64_t ack_at, retry_at; /* retry_at times dials, probes and the end */
    struct uct_dgram_queue queue;
    struct uct_dgram_recovery recovery;
    struct uct_dgram_inbox inbox;
    struct uct_dgram_link_counters *counters;
    struct ucs_list listed, sending, timed, stalled;
    struct uct_dgram_path path;
    struct uct_dgram_dialling *dialling;
    struct uct_dgram_identity peer;
    uint64_t peer_uid;
    bool asking; /* the next packet asks for an ack */
    uint32_t silent_ticks, shrunk_ticks, losing_ticks, attempts;
    ucs_status_t end_status;
    const char *end_cause;
    /* The iface's own. */
    uint32_t round, vigil;
};

static inline struct uct_dgram *uct_dgram_of(const struct uct_dgram_link *link)
{
    return ucs_container_of(link->base.iface, struct uct_dgram, base);
}

static inline struct uct_dgram_link *uct_dgram_link_of(const struct uct_link *link)
{
    return ucs_container_of(link, struct uct_dgram_link, base);
}

/* engine->base is already set up. The record is published under `name`. */
ucs_status_t uct_dgram_init(struct uct_dgram *engine, const struct uct_dgram_setup *setup,
                            const char *name);
void uct_dgram_cleanup(struct uct_dgram *engine);

/* Dials up to UCT_DGRAM_CANDIDATES paths, the likeliest first; otherwise as uct_transport's. */
ucs_status_t uct_dgram_connect(struct uct_dgram *engine, const struct uct_dial *dial,
                               const struct uct_dgram_identity *peer,
                               const struct uct_dgram_path *paths, unsigned count, uint64_t now,
                               struct uct_link **result, char reason[UCT_REASON_MAX]);
void uct_dgram_disconnect(struct uct_dgram_link *link, ucs_status_t status, uint64_t now);

/* As uct_transport's, but these only queue; uct_dgram_push sends. */
void *uct_dgram_reserve(struct uct_dgram_link *link, size_t length);
void uct_dgram_commit(struct uct_dgram_link *link, unsigned type, uint64_t word, size_t length);
bool uct_dgram_lend(struct uct_dgram_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length, struct uct_completion *completion);
ucs_status_t uct_dgram_flush(struct uct_dgram_link *link, struct uct_completion *completion);

/* Whether the link could send a whole train now. */
bool uct_dgram_has_train(const struct uct_dgram_link *link);
/* Sends one train. Returns whether the link may have more to send. */
bool uct_dgram_push(struct uct_dgram_link *link, uint64_t now);
/* Sends all that may be sent, in turns. If senders remain, the device is busy. */
void uct_dgram_push_all(struct uct_dgram *engine, uint64_t now);
/* Makes the acks that wait for data to carry them go with the next push. */
void uct_dgram_hasten_acks(struct uct_dgram *engine);

/* These make upcalls, and leave what they cause to be sent to uct_dgram_push_all. */

void uct_dgram_input(struct uct_dgram *engine, const void *packet, size_t length,
                     const struct uct_dgram_path *source, uint64_t now);
/* The network says that nobody listens where this packet of ours went. It may be cut short. */
void uct_dgram_bounced(struct uct_dgram *engine, const void *packet, size_t length, uint64_t now);
/* Delivers what was stored while the host was paused. Returns whether there was any. */
bool uct_dgram_resume(struct uct_dgram *engine, uint64_t now);
/*
 * Runs the timers that are due, and returns the number of links that failed. `drained` says that
 * the device has just been found empty.
 */
unsigned uct_dgram_expire(struct uct_dgram *engine, uint64_t now, bool drained);

static inline uint64_t uct_dgram_deadline(const struct uct_dgram *engine)
{
    return MIN(engine->deadline, engine->tick_at);
}

#endif
