/*
 * The transport interface. A transport moves bytes and reports completion or failure; every
 * protocol is in UCP, once.
 *
 *   transport  the code: shm, tcp, rc_mlx5...
 *   device     a transport on one adapter or set of interfaces; belongs to a context
 *   domain     where memory is registered; the devices of one adapter share one
 *   iface      a device opened by one worker
 *   link       a reliable, ordered, two-way connection between two ifaces
 *
 * Rules:
 * - One thread at a time calls an iface and its links, but not always the same one: the background
 *   thread polls and arms them while the application computes. Domains are called from any thread.
 * - No operation waits for a peer.
 * - Upcalls and completions are made only from poll, from a watch or timer on the host's poller,
 *   and (completions alone) from disconnect. They may send on any link, but never connect,
 *   disconnect or poll.
 * - Nothing from a peer is trusted: a link that carries nonsense fails, and only that link.
 * - A dead peer fails its links within a second on one host, and within config->peer_timeout across
 *   a network, even if they are idle. A peer that is stopped or computing is not dead.
 */
#ifndef UCT_H
#define UCT_H

#include "ucs/beacon.h"
#include "ucs/config.h"
#include "ucs/list.h"
#include "ucs/poller.h"

enum {
    UCT_TYPES = 32,       /* message types; what they mean is up to the host */
    UCT_HELLO_SIZE = 32,  /* what a dialler presents, and the other host verifies */
    UCT_KEY_SIZE = 32,    /* a packed remote key */
    UCT_ADDRESS_MAX = 96, /* keep addresses short: MPICH's port names hold about 118 bytes in all */
    UCT_PIECES = 3,       /* of a message from send_pieces */
    UCT_NAME_MAX = 32,
    UCT_REASON_MAX = 160,
};

/* These go on the wire. Where two reach a peer, the lower one is preferred. */
enum uct_transport_id {
    UCT_SELF,
    UCT_SHM,
    UCT_GGA_MLX5,
    UCT_RC_MLX5,
    UCT_DC_MLX5,
    UCT_RC_VERBS,
    UCT_UD_VERBS,
    UCT_TCP,
    UCT_UDP,
    UCT_TRANSPORTS
};

struct uct_link;
struct uct_iface;
struct uct_device;

/* May be given to several operations; it is called once for each. */
struct uct_completion {
    void (*done)(struct uct_completion *completion, ucs_status_t status);
};

/* Memory */

enum uct_access {
    UCT_LOCAL_WRITE = 1, /* local reading is always allowed */
    UCT_REMOTE_READ = 2,
    UCT_REMOTE_WRITE = 4, /* atomics too */
    UCT_ONE_TRANSFER = 8, /* for one operation, not ucp_mem_map: worth caching */
};

/* The file that some memory maps. */
struct uct_file {
    int fd;
    uintptr_t start; /* the address that its offset 0 would have */
};

static inline off_t uct_file_offset(const struct uct_file *file, const void *address)
{
    return (off_t)((uintptr_t)address - file->start);
}

struct uct_memory {
    /* Set before reg. Registrations that are in use together share a key only if this is equal. */
    const void *audience;
    const struct uct_file *file; /* likewise, and read only there; NULL if none is known */
    void *handle;                /* the domain's own */
    uint8_t key[UCT_KEY_SIZE];
};

struct uct_domain {
    uint64_t id; /* differs between the domains of a context; peers learn it from our address */
    /* If this fails, UCP copies through messages instead. `length` is not 0. */
    ucs_status_t (*reg)(struct uct_domain *domain, void *address, size_t length, unsigned access,
                        struct uct_memory *memory);
    void (*dereg)(struct uct_domain *domain, struct uct_memory *memory);
    /* For a domain that caches: the key must die with its last dereg, as a peer may yet use it. */
    void (*revoke)(struct uct_domain *domain, struct uct_memory *memory);
};

enum uct_opcode {
    UCT_PUT,
    UCT_GET,
    UCT_FETCH_ADD,   /* 8 bytes, aligned */
    UCT_COMPARE_SWAP /* likewise */
};

struct uct_rma {
    enum uct_opcode opcode;
    void *buffer; /* an atomic's old value goes here */
    /* From this iface's domain. NULL for atomics, and allowed to be up to max_rma_copy bytes. */
    const struct uct_memory *memory;
    size_t length; /* 1 to max_rma */
    uint64_t remote_address;
    const uint8_t *key; /* read during the call only */
    uint64_t region;    /* the host's name for the remote memory, kept for replay after a fault */
    uint64_t operand, compare;
    /* Called when it is done at both ends. NULL only for a put with no `memory`: flush covers it.
     */
    struct uct_completion *completion;
};

struct uct_piece {
    const void *buffer;
    size_t length;
    const struct uct_memory *memory; /* from this iface's domain */
};

/* How much of a failed link's traffic arrived at one end. Only its transport can read it. */
struct uct_receipt {
    uint64_t link;
    uint32_t position, messages;
};

/* Is given what a failed link had accepted and not delivered, in the order of acceptance. */
struct uct_salvage {
    void (*message)(struct uct_salvage *salvage, unsigned type, uint64_t word, const void *data,
                    size_t length);
    /* One that had no completion. */
    void (*put)(struct uct_salvage *salvage, uint64_t region, uint64_t remote_address,
                const void *data, size_t length);
};

/* What transports see of the worker that opened them */

typedef void uct_handler(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                         size_t length);

struct uct_host {
    uct_handler *const *handlers; /* see uct_deliver */
    const struct ucs_config *config;
    struct ucs_poller *poller; /* polled only every few hundred calls, unless a transport does it */
    struct ucs_beacon *beacon;
    const void *record; /* the worker's published counters, parent of each iface's */
    uint64_t uid;       /* random, public, and different for every worker */
    /*
     * The application is away and enough is queued for it. Start to deliver no more messages, nor
     * let them make arm busy, but keep sending and keep showing signs of life. It is only ever set
     * between polls; a link that fails meanwhile is reported after its messages, as always.
     */
    bool paused;
    /*
     * A hint: the message types, as bits, that arm must wake for. The background thread cares for
     * few, and for a sender that has no room; 0 means that the application is polling.
     */
    uint32_t wake_types;
    bool may_sleep; /* the application may arm; if not, a wake-up may be a millisecond late */
    /*
     * A transport may say where an answer would be written. The host asks for that line as it
     * returns to the application: any sooner, and the peer's polling would have taken it back.
     */
    const void *answer_line;

    /*
     * A peer has dialled. With UCS_OK the link is the host's, is ready, and has its owner and its
     * record. Any other status goes back to the dialler, and the transport frees the link.
     */
    ucs_status_t (*accept)(struct uct_link *link, const uint8_t hello[UCT_HELLO_SIZE]);
    /* A dialled link has become ready, and was not yet when connect returned. */
    void (*ready)(struct uct_link *link);
    /*
     * The link is over, by a fault or because the peer disconnected (UCS_ERR_CONNECTION_RESET).
     * Called once, after every message that arrived. From then on it refuses all work.
     */
    void (*failed)(struct uct_link *link, ucs_status_t status, const char *reason);
    /*
     * Optional, for a stream: asks where the payload of a message from send_zc should land. With
     * NULL the link must fail. Once it is all there, deliver the message with that `data`.
     */
    void *(*place)(struct uct_link *link, unsigned type, uint64_t word, size_t length);
    /*
     * The transport holds output that only a later poll or arm will push. This promises one within
     * about a millisecond, and at exit. Cheap, and callable from any operation.
     */
    void (*poll_soon)(struct uct_host *host);
};

/* Objects. A transport embeds each in its own struct. */

struct uct_device {
    const struct uct_transport *transport;
    char name[UCT_NAME_MAX];   /* lo, mlx5_0:1 */
    struct uct_domain *domain; /* NULL without rma */
    struct ucs_list list;      /* the host's */
};

struct uct_iface {
    const struct uct_transport *transport;
    struct uct_device *device;
    struct uct_host *host;
    bool active; /* the transport's to set: poll is called only while it is true */

    size_t min_rma; /* smaller puts and gets are faster as messages */
    size_t max_rma;
    size_t max_rma_copy; /* puts and gets up to this need no local registration */
    bool atomics;
    double latency, bandwidth; /* rough: seconds, and bytes per second */

    size_t address_length;
    uint8_t address[UCT_ADDRESS_MAX];
};

struct uct_link {
    const struct uct_transport *transport;
    struct uct_iface *iface;
    void *owner;        /* the host's */
    const void *record; /* the host's: the parent of whatever the link publishes */
    size_t max_message; /* payload bytes, at least 1024 once ready; the same at both ends */
    size_t max_lone;  /* if set, one message up to this long arrives sooner in parts than by get */
    size_t min_pages; /* if set, send_pages pays from this length; may change at any time */
    bool ready;       /* it has reached the peer; until then it refuses all work */
    bool rma;         /* rma works on it; may change at any time */
    bool rma_by_cpu;  /* so messages may well carry bulk data faster */
    /*
     * The peer lives, so a dial waits however long it takes to answer. A transport sets this once
     * the peer's kernel has taken the call, and the host passes it on to other dials.
     */
    bool vouched;
    bool committed; /* the peer may be sending already, so the dial must not be dropped */
    /* The host's. */
    uint64_t remote_domain;
    uint8_t role, marks;
    ucs_status_t status;
};

struct uct_dial {
    const uint8_t *address; /* one that `reaches` approved; read during the call only */
    size_t address_length;
    uint64_t uid; /* of the peer's host */
    uint8_t hello[UCT_HELLO_SIZE];
    void *owner;
    const void *record;
};

/* Collects the devices of a context. */
struct uct_probe {
    const struct ucs_config *config;
    size_t expected_peers;
    /* Whether UCX_TLS allows a transport and UCX_NET_DEVICES a device; notes that it exists. */
    bool (*allows)(struct uct_probe *probe, enum uct_transport_id id, const char *device);
    void (*found)(struct uct_probe *probe, struct uct_device *device);
    /* For `weft info` and for the error when nothing is left. `device` may be NULL. */
    void (*unusable)(struct uct_probe *probe, enum uct_transport_id id, const char *device,
                     const char *reason);
};

/*
 * Operations that return bool give false for "not now, and nothing was done". The host tries again
 * after each poll; after a refusal, arm must see to it that the poller wakes when there is room.
 */
struct uct_transport {
    /*
     * A message is a type, a word and up to max_message bytes. send copies it. reserve returns room
     * for `length` bytes, aligned to 8, or NULL; commit, the next call on the iface, sends at most
     * that many. A reservation that is not committed is void. All three are NULL for a bulk link.
     */
    bool (*send)(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length);
    void *(*reserve)(struct uct_link *link, size_t length);
    void (*commit)(struct uct_link *link, unsigned type, uint64_t word, size_t length);
    /* Optional: a message of up to 1 GiB, in order with the rest, that arrives through `place`. */
    bool (*send_zc)(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length, struct uct_completion *completion);
    /*
     * Optional: the same with no copy, and complete once the peer has read it. If it does not
     * succeed, the peer may yet be given what the memory holds later, even after disconnect. So the
     * peer must not trust it until it gets a message that was sent after the completion. `file` is
     * NULL, or lasts as long as the data.
     */
    bool (*send_pages)(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                       size_t length, const struct uct_file *file,
                       struct uct_completion *completion);
    /* Optional: an ordinary message, which the adapter gathers from registered memory. */
    bool (*send_pieces)(struct uct_link *link, unsigned type, uint64_t word,
                        const struct uct_piece *pieces, unsigned count,
                        struct uct_completion *completion);
    /*
     * Optional, and in no order with messages or other rma. UCS_ERR_NO_PROGRESS in a completion
     * asks the host to repeat the operation, by other means if link->rma has become false.
     */
    bool (*rma)(struct uct_link *link, const struct uct_rma *rma);
    /*
     * UCS_OK if every put without a completion is done at the peer and every message would reach it
     * even if we exited now. Otherwise UCS_INPROGRESS and a completion when that is so, or
     * UCS_ERR_NO_RESOURCE for "not now". NULL if it always holds.
     */
    ucs_status_t (*flush)(struct uct_link *link, struct uct_completion *completion);

    /* Returns how much it did; 0 lets the caller yield or sleep. */
    unsigned (*poll)(struct uct_iface *iface);
    /*
     * Pushes held output, and makes the host's poller readable as soon as there is anything to do,
     * timers included. False if there already is. Called whether or not the iface is active.
     */
    bool (*arm)(struct uct_iface *iface);

    /* Whether a peer's iface of this transport might be reached. No system calls. */
    bool (*reaches)(const struct uct_iface *iface, const uint8_t *address, size_t length);
    /*
     * Starts to connect. If that fails, at once (with `reason`) or before the link is ready, the
     * host tries its next transport, so do not log. If one address leads to the wrong worker, which
     * refuses the hello, try the others.
     */
    ucs_status_t (*connect)(struct uct_iface *iface, const struct uct_dial *dial,
                            struct uct_link **link, char reason[UCT_REASON_MAX]);
    /*
     * Frees the link, and lets the peer know. Each operation still outstanding completes with
     * `status` before this returns, and no buffer is touched afterwards. Messages that were
     * accepted are still delivered where that needs no waiting.
     */
    void (*disconnect)(struct uct_link *link, ucs_status_t status);

    /*
     * Optional, for failover; all three or none. In such a transport UCS_ERR_ENDPOINT_TIMEOUT, from
     * connect or `failed`, means that the path is broken and the peer may be well.
     *
     * halt breaks a link at both ends. Once `failed` has been called, receipt says how much arrived
     * here. salvage picks the other end's receipt, completes what was delivered, hands back the
     * rest, and ends an undone operation that has a completion with UCS_ERR_NO_PROGRESS. It does
     * nothing if the receipt cannot be true, or is needed and missing (UCS_ERR_NO_ELEM).
     */
    void (*halt)(struct uct_link *link);
    ucs_status_t (*receipt)(struct uct_link *link, struct uct_receipt *receipt);
    ucs_status_t (*salvage)(struct uct_link *link, const struct uct_receipt *receipts, size_t count,
                            struct uct_salvage *salvage);

    /* Optional: lines such as "#   mtu: 1500" for ucp_ep_print_info. */
    void (*describe)(const struct uct_link *link, FILE *stream);

    /* Logs its own errors. */
    ucs_status_t (*open)(struct uct_device *device, struct uct_host *host,
                         struct uct_iface **iface);
    /* The host has disconnected all its links. */
    void (*close)(struct uct_iface *iface);
    /* Frees a device that has no iface left. */
    void (*release)(struct uct_device *device);

    enum uct_transport_id id;
};

/* `data` is aligned to 8 and valid during the call. */
UCS_INLINE void uct_deliver(const struct uct_host *host, struct uct_link *link, unsigned type,
                            uint64_t word, const void *data, size_t length)
{
    host->handlers[type % UCT_TYPES](link, type % UCT_TYPES, word, data, length);
}

static inline void uct_iface_init(struct uct_iface *iface, struct uct_device *device,
                                  struct uct_host *host)
{
    *iface = (struct uct_iface){.transport = device->transport, .device = device, .host = host};
}

/* `dial` is NULL for a link that a peer has dialled. */
static inline void uct_link_init(struct uct_link *link, struct uct_iface *iface,
                                 const struct uct_dial *dial)
{
    *link = (struct uct_link){.transport = iface->transport,
                              .iface = iface,
                              .owner = dial ? dial->owner : NULL,
                              .record = dial ? dial->record : NULL};
}

/* Each finds the devices of its transports. They are listed in devices.c. */
void uct_self_probe(struct uct_probe *probe);
void uct_shm_probe(struct uct_probe *probe);
void uct_tcp_probe(struct uct_probe *probe);
void uct_udp_probe(struct uct_probe *probe);

/* The one symbol of lib/weft/ib.so. It must first set its own ucs_process to `process`. */
struct ucs_process;
void weft_ib_probe(struct ucs_process *process, struct uct_probe *probe);

#endif
