/* UCP's objects, and what its files offer each other. All of it runs under the worker's lock. */
#ifndef UCP_CORE_H
#define UCP_CORE_H

#include "ucp/datatype.h"
#include "ucp/match.h"
#include "ucp/race.h"
#include "ucp/records.h"
#include "ucp/wire.h"
#include "ucs/background.h"
#include "ucs/beacon.h"
#include "ucs/log.h"
#include "ucs/pool.h"
#include "ucs/table.h"
#include "uct/devices.h"

#include <sys/queue.h>

#pragma GCC visibility push(hidden)

/* A caller's field if its bit is set in the structure's field_mask. Others may be garbage. */
#define UCP_FIELD(params, bit, field, otherwise)                                                   \
    ((params)->field_mask & (bit) ? (params)->field : (otherwise))

enum {
    UCP_IFACES_MAX = 24,
    UCP_BULK_LINKS = 3,
    UCP_LINKS_MAX = UCP_BULK_LINKS + 2,
    UCP_PEER_NAME_MAX = 48,
    UCP_LOOK_BITS = 27,
    UCP_LOOK_WRAP = 1 << UCP_LOOK_BITS,
};

struct ucp_config {
    struct ucs_config settings;
};

struct ucp_context {
    struct ucs_config config;
    struct ucs_list devices;
    uint64_t features;
    uint32_t id; /* the upper half of its workers' uids */
    _Atomic uint32_t next_worker;
    uint64_t host;
    pid_t pid;
    bool shared;        /* the application asked for workers in several threads */
    bool shares_memory; /* shm is allowed */
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    pthread_rwlock_t regions_lock;
    struct ucs_table regions;
    struct ucp_context_record *record;
    char name[UCP_ENTITY_NAME_MAX];
};

struct ucp_am_handler {
    ucp_am_recv_callback_t callback;
    ucp_am_callback_t legacy_callback;
    void *argument;
    uint32_t flags;
};

/* The part of an endpoint that it gets at first use. */
struct ucp_ep_work {
    struct ucs_list sends;    /* the application's requests, in order */
    struct ucs_list replies;  /* go first, so that nothing the peer waits for is behind a fence */
    struct ucs_list payloads; /* data that the peer has asked for; goes last */
    struct ucs_list others;   /* every unfinished request that is not in `ordered` */
    struct ucs_list in_blocked;
    struct ucp_ep *ep;

    struct uct_link *spare; /* the link that the peer dialled while we dialled ours */
    struct uct_link *bulk[UCP_BULK_LINKS];
    struct uct_link *call;     /* shows that the peer of an unused endpoint lives */
    uint8_t next_iface;        /* the next one to dial with */
    uint32_t long_poll;        /* the poll that the last long message followed */
    uint32_t open_offers;      /* of data that the peer may get */
    struct ucp_race race;      /* between getting and pulling what the peer offers */
    uint64_t messages_flushed; /* how many had been sent at the worker's last flush */
    uint64_t deadline;         /* of a wait for a link: to be dialled, to answer, or to end */

    struct ucp_assembly *assembly; /* a long message that is arriving */
    struct ucp_stream *stream;
    struct ucp_failover *failover; /* NULL until a path has broken */
};

struct ucp_worker {
    struct ucs_duty duty;
    struct uct_host host;
    bool polling;      /* inside a transport, which must not be connected or disconnected now */
    bool background;   /* none of the application's code may run */
    bool regions_held; /* we hold the context's regions_lock */
    bool has_chores;   /* one of the lists from `blocked` to `arrivals` may have something */
    bool owes_look;    /* at the descriptors, which a wake-up has put off */
    struct ucs_list finished; /* requests whose callbacks are due */
    struct ucp_matcher matcher;
    struct ucs_pool requests; /* each followed by the application's area */
    unsigned iface_count;
    struct uct_iface *ifaces[UCP_IFACES_MAX];

    struct ucs_list blocked;   /* endpoints with something queued */
    struct ucs_list attention; /* endpoints whose links need seeing to */
    struct ucs_list backlog;   /* messages that came while the application was away */
    struct ucs_list failed;    /* endpoints whose error callbacks are due */
    struct ucs_list arrivals;  /* connection requests whose callbacks are due */

    struct ucs_list held;     /* messages that overtook others when their sender changed links */
    struct ucs_list waiting;  /* endpoints that want attention when the timer expires */
    struct ucs_list dirty;    /* endpoints that a flush of the worker must visit */
    struct ucs_list readable; /* streams with data that no receive is waiting for */
    struct ucs_list listeners;
    struct ucs_list probed; /* messages that a probe took, and no receive has yet */
    size_t backlog_bytes;
    unsigned holding; /* endpoints that add to `held` */
    unsigned leaving; /* endpoints whose last output has yet to go */
    unsigned fence;   /* counts calls of ucp_worker_fence */

    struct ucs_pool internal_requests, small_messages[3];
    struct ucs_table awaited; /* requests that a peer will answer */
    uint32_t next_salt;
    /* Hashed by uid. Not with uthash, whose 56 bytes for each would make endpoints too dear. */
    SLIST_HEAD(ucp_peers, ucp_peer) * peers;
    size_t peer_count, peer_buckets, departed_count;
    STAILQ_HEAD(, ucp_peer) departed; /* those that have left and have no endpoint, oldest first */
    struct ucp_ep_work no_work;       /* of every unused endpoint; stays empty */
    struct ucp_am_handler *am_handlers;
    size_t am_handler_count, am_alignment;
    struct ucs_list am_kept; /* data that handlers have kept */

    struct ucs_poller poller;
    struct ucs_timer timer;
    struct ucs_beacon beacon;
    uint64_t last_calls[2];  /* when the latest ones are booked for; see watch.c */
    int event_fd, signal_fd; /* with UCP_FEATURE_WAKEUP */
    bool external_event_fd;
    _Atomic bool signalled;
    const void *sleeper; /* the thread that last armed it, until we have signalled */

    struct ucp_context *context;
    struct ucp_worker_record *record;
    uint64_t next_stock; /* when the posted receives may be counted again */
    struct ucp_address *address;
    ucs_thread_mode_t thread_mode;
    uint64_t secret, client_id;
    char name[UCP_ENTITY_NAME_MAX];
};

/* Another worker. Each side numbers its endpoints to the other, and equal numbers share a link. */
struct ucp_peer {
    uint64_t uid;
    uint32_t next_pair;
    bool has_left : 1;                                /* as far as its latest endpoint could tell */
    bool is_departed : 1;                             /* it is in that list */
    uint32_t sighting : 3, next_look : UCP_LOOK_BITS; /* see watch.c */
    struct ucp_address *address;                      /* NULL until it is known */
    struct ucs_list endpoints; /* those that the application has not claimed come first */
    STAILQ_ENTRY(ucp_peer) in_departed;
    SLIST_ENTRY(ucp_peer) in_bucket;
};

enum ucp_ep_flags {
    UCP_EP_CLAIMED = 1 << 0,       /* by ucp_ep_create; the others exist because a peer dialled */
    UCP_EP_EXPOSED = 1 << 1,       /* the application has the handle, and may use it at any time */
    UCP_EP_CLOSED = 1 << 2,        /* by the application */
    UCP_EP_CLIENT_SERVER = 1 << 3, /* made through a listener: both ends close together */
    UCP_EP_PEER_ERRORS = 1 << 4,
    UCP_EP_CROSSED = 1 << 5, /* to our own worker, paired with the next or previous one */
    UCP_EP_SAID_BYE = 1 << 6,
    UCP_EP_HEARD_BYE = 1 << 7,
    UCP_EP_PEER_LEFT = 1 << 8, /* its worker has ended, or seems to have */
    UCP_EP_ENDED = 1 << 9,     /* it has no links or requests, and never will */
    UCP_EP_DIALLED = 1 << 10,  /* `link` is ours, and has not been introduced yet */
    UCP_EP_ASKED_TO_MOVE = 1 << 11,
    UCP_EP_MUST_MOVE = 1 << 12,
    UCP_EP_HOLDING = 1 << 13,
    UCP_EP_SAW_RETIRED = 1 << 14,
    UCP_EP_UNFLUSHED_MESSAGES = 1 << 15, /* puts or atomics went as messages */
    UCP_EP_UNFLUSHED_RMA = 1 << 16,      /* puts went to a link with no completion */
    UCP_EP_ADVANCING = 1 << 17,          /* in ucp_ep_advance_flushes */
    UCP_EP_PEER_PULLS = 1 << 18,         /* it wants offered data as messages */
    UCP_EP_PEER_FORCED = 1 << 23,        /* it closed its end by force */
    UCP_EP_RECOVERING = 1 << 24,         /* its links are being replaced; nothing is sent */
};

struct ucp_ep {
    struct ucp_worker *worker;
    struct uct_link *link;        /* carries our messages */
    size_t eager_limit;           /* shorter messages may go at once; 0 forces the slow way */
    struct ucp_ep_record *record; /* NULL until first use */
    uint32_t flags;
    ucs_status_t status;       /* why it failed */
    ucs_status_t rma_status;   /* what we refused since the peer's last flush */
    ucs_status_t flush_status; /* an error that only our next flush can report */
    uint8_t transport;
    unsigned fence; /* the last one obeyed */
    uint32_t pair;
    uint32_t requests;   /* in `ordered` and `others` */
    uint32_t references; /* from the application's handle, and from stored messages */

    struct ucs_list ordered;  /* unfinished one-sided operations and flushes, oldest first */
    struct ucp_ep_work *work; /* the worker's `no_work` until first use */
    struct ucp_peer *peer;
    struct ucs_list in_peer, in_attention, in_dirty;

    struct ucp_conn_request *handshake;
    ucp_err_handler_cb_t on_error;
    void *user_data; /* also the argument of on_error */
    char *name;
};

_Static_assert(sizeof(struct ucp_ep) <= 168 && sizeof(struct ucp_peer) <= 56,
               "with malloc's headers, they leave an address half of an endpoint's 512 bytes");

/* One buffer's registrations. */
struct ucp_keys {
    unsigned count;
    struct ucp_key {
        struct uct_domain *domain;
        struct uct_memory memory;
    } keys[];
};

struct ucp_mem {
    struct ucp_context *context;
    char *address;
    size_t length;
    unsigned access;
    uint64_t region;
    struct ucp_keys *keys;
    bool allocated;
    int fd; /* of allocated memory that peers can map, or -1 */
};

struct ucp_rkey {
    uint64_t address, length, region;
    unsigned access;
    _Atomic unsigned references;
    char *mapping;                  /* the same memory in this process, or NULL */
    const _Atomic uint8_t *revoked; /* in the page after the mapping */
    unsigned key_count;
    struct ucp_packed_key keys[];
};

#include "ucp/request.h"

/* address.c */

struct ucp_remote_iface {
    enum uct_transport_id transport;
    uint64_t domain;
    const uint8_t *address;
    size_t length;
};

struct ucp_address *ucp_address_pack(const struct ucp_worker *worker, bool network_only);
/* What is wrong with an address of at most `limit` bytes, or NULL. */
const char *ucp_address_fault(const struct ucp_address *address, size_t limit);
/* Steps through a checked address; *cursor starts at 0. */
bool ucp_address_next(const struct ucp_address *address, size_t *cursor,
                      struct ucp_remote_iface *remote);
/* The peer's iface that ours should dial, if any. */
bool ucp_address_match(const struct ucp_worker *worker, const struct uct_iface *iface,
                       const struct ucp_address *address, struct ucp_remote_iface *remote);
/* The first iface from number `first` on that can carry messages there; iface_count if none. */
unsigned ucp_address_choose(const struct ucp_worker *worker, const struct ucp_address *address,
                            unsigned first, struct ucp_remote_iface *remote);
/* Logs why, if the worker shares no transport with the address. */
ucs_status_t ucp_address_check_reach(const struct ucp_worker *worker,
                                     const struct ucp_address *address);
const char *ucp_address_transports(const struct ucp_address *address, char *text, size_t size);
const char *ucp_address_name(const struct ucp_address *address, char name[UCP_PEER_NAME_MAX]);

/* endpoint.c */

/* Finds or adds a peer; keeps a copy of `address`, a checked one or NULL, if it has none yet. */
struct ucp_peer *ucp_peer_get(struct ucp_worker *worker, uint64_t uid,
                              const struct ucp_address *address);
void ucp_peer_put(struct ucp_worker *worker, struct ucp_peer *peer);
void ucp_peers_init(struct ucp_worker *worker);
/* They have no endpoints by now. */
void ucp_peers_cleanup(struct ucp_worker *worker);
/* Gives NULL, and lets go of `peer`, when memory is short or `peer` is NULL. */
struct ucp_ep *ucp_ep_new(struct ucp_worker *worker, struct ucp_peer *peer, uint32_t pair);
/* Gives it `work` of its own. False when memory is short. */
bool ucp_ep_equip(struct ucp_ep *ep);
void ucp_ep_unequip(struct ucp_ep *ep);
/* Gives it that and a record, which everything that is counted needs. */
bool ucp_ep_publish(struct ucp_ep *ep);
void ucp_ep_expose(struct ucp_ep *ep);
/* Moves it to another peer, behind the unclaimed endpoints if it is claimed. */
void ucp_ep_set_peer(struct ucp_ep *ep, struct ucp_peer *peer);
void ucp_ep_put(struct ucp_ep *ep);
void ucp_ep_free(struct ucp_ep *ep);
const char *ucp_ep_peer_name(const struct ucp_ep *ep, char name[UCP_PEER_NAME_MAX]);
/* Calls `visit` on every endpoint; it may free the one that it is given. */
void ucp_worker_each_ep(struct ucp_worker *worker, void (*visit)(struct ucp_ep *ep));

static inline bool ucp_ep_is_ready(const struct ucp_ep *ep)
{
    return ep->link && ep->link->ready;
}

static inline bool ucp_ep_has_requests(const struct ucp_ep *ep)
{
    return !ucs_list_empty(&ep->ordered) || !ucs_list_empty(&ep->work->others);
}

/* wireup.c */

void ucp_wireup_init(struct ucp_worker *worker);
/* Has ucp_ep_see_to called when no transport is running. */
void ucp_ep_attend(struct ucp_ep *ep);
void ucp_ep_attend_at(struct ucp_ep *ep, uint64_t deadline);
/* Takes the endpoint's links one step further: dials, moves, says goodbye, or ends. */
void ucp_ep_see_to(struct ucp_ep *ep);
/* Starts to connect, unless that is under way. */
void ucp_ep_connect(struct ucp_ep *ep);
ucs_status_t ucp_ep_dial(struct ucp_ep *ep, struct uct_iface *iface,
                         const struct ucp_remote_iface *remote, enum ucp_link_role role,
                         struct uct_link **slot);
/* Dials the copy engine and the rails that it lacks. False if it lacks none. */
bool ucp_ep_dial_bulk_links(struct ucp_ep *ep);
void ucp_link_disconnect(struct uct_link **slot, ucs_status_t status);
/* Lists every link of the endpoint, the one for messages first. */
unsigned ucp_ep_links(const struct ucp_ep *ep, struct uct_link *links[UCP_LINKS_MAX]);
uct_handler ucp_on_intro, ucp_on_move, ucp_on_retired, ucp_on_moved;

/* watch.c */

void ucp_watch_start(struct ucp_ep *ep);
/* Takes the next step, when no transport is running. */
void ucp_watch(struct ucp_ep *ep);
void ucp_watch_hang_up(struct ucp_ep *ep);

/* scout.c */

/* Takes the next step for a first dial that has not been answered. */
void ucp_scout(struct ucp_ep *ep);
/* Notes that a first dial has begun, or failed by `status`: its path may be down for a while. */
void ucp_scout_note_dial(struct ucp_ep *ep, const struct uct_iface *iface, ucs_status_t status);
/* All first dials have failed. True if they will be tried again. */
bool ucp_scout_will_redial(struct ucp_ep *ep);

/* failover.c and candidates.c */

/* UCS_OK if the endpoint's links are in order, UCS_INPROGRESS while they are replaced. */
ucs_status_t ucp_failover_advance(struct ucp_ep *ep);
/* Where to keep a link that the peer has dialled to rescue the endpoint, or NULL. */
struct uct_link **ucp_failover_free_slot(struct ucp_ep *ep);
/* Whether it is too late for the peer's first dial. */
bool ucp_failover_has_chosen(const struct ucp_ep *ep);
/* Sends UCP_MSG_MOVED, and all else, once nothing on the retired link can be lost. */
void ucp_failover_announce_move(struct ucp_ep *ep);
void ucp_failover_end(struct ucp_ep *ep);
uct_handler ucp_on_end, ucp_on_help, ucp_on_resume;

/* replay.c */

/* Queues first what a failed link did not deliver, by the peer's receipts. */
ucs_status_t ucp_replay(struct ucp_ep *ep, struct uct_link *link,
                        const struct uct_receipt *receipts, size_t count);

/* close.c */

/* Marks the endpoint as failed, unless it is already. It ends soon, and its requests with it. */
void ucp_ep_fail(struct ucp_ep *ep, ucs_status_t status, const char *format, ...) UCS_PRINTF(3, 4);
/* The peer has sent something that no correct peer would. */
void ucp_ep_reject_message(struct ucp_ep *ep, unsigned type);
void ucp_ep_out_of_memory(struct ucp_ep *ep);
/* The same without a word, since the application has asked for it. */
void ucp_ep_stop(struct ucp_ep *ep, ucs_status_t status);
void ucp_ep_say_bye_if_done(struct ucp_ep *ep);
/* Disconnects a failed endpoint and ends its requests. May free it. */
void ucp_ep_end(struct ucp_ep *ep);
/* Has the error callback of an endpoint that has ended called, if there is one. */
void ucp_ep_report_failure(struct ucp_ep *ep);
/* Before the worker goes: tells its peers, and gives its output a moment to leave. */
void ucp_worker_take_leave(struct ucp_worker *worker);
uct_handler ucp_on_bye;

/* progress.c */

extern uct_handler *const ucp_handlers[UCT_TYPES];
/* Picks the table of handlers, after a change of `background` or `holding`. */
void ucp_worker_route(struct ucp_worker *worker);
/* Delivers the messages held for an endpoint, or drops them if it has failed. */
void ucp_ep_stop_holding(struct ucp_ep *ep);
/* One round in the background. */
unsigned ucp_worker_poll(struct ucp_worker *worker, bool descriptors);
unsigned ucp_worker_run_callbacks(struct ucp_worker *worker);
/* Only the callbacks of requests. */
unsigned ucp_worker_report_finished(struct ucp_worker *worker);
void ucp_worker_set_background(struct ucp_worker *worker, bool background);
void ucp_worker_drop_backlog(struct ucp_worker *worker);

/* wakeup.c */

ucs_status_t ucp_wakeup_open(struct ucp_worker *worker, const ucp_worker_params_t *params);
void ucp_wakeup_close(struct ucp_worker *worker);
/* The application polls again, which does not show that whoever armed the worker has woken. */
void ucp_wakeup_note_poll(struct ucp_worker *worker);
/* The background thread's turn. */
bool ucp_worker_serve(struct ucs_duty *duty);

/* send.c */

/* Whether the application's messages may go now, as far as the endpoint knows. */
bool ucp_ep_is_clear(const struct ucp_ep *ep);
/* Works out eager_limit again. */
void ucp_ep_update_limit(struct ucp_ep *ep);
/* Has the request's `step` called, now if possible, until it returns true. */
void ucp_ep_enqueue(struct ucp_ep *ep, struct ucs_list *queue, struct ucp_request *request,
                    ucp_step *step);
unsigned ucp_worker_pump(struct ucp_worker *worker);
/* Sends a control message. A payload over 40 bytes must outlive the endpoint. */
void ucp_ep_tell(struct ucp_ep *ep, unsigned type, uint64_t word, const void *payload,
                 size_t length);
void ucp_ep_tell_done(struct ucp_ep *ep, uint64_t id, ucs_status_t status);
/* Steps. The first sends `prefix` and the data as one message; the second, as many as it takes. */
bool ucp_send_message(struct ucp_request *request);
bool ucp_send_parts(struct ucp_request *request);
uct_handler ucp_on_long, ucp_on_long_part, ucp_on_done;

UCS_INLINE bool ucp_link_send(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                              size_t length)
{
    return link->transport->send(link, type, word, data, length);
}

UCS_INLINE void ucp_ep_count_sent(const struct ucp_ep *ep, size_t length)
{
    ep->record->messages_sent++;
    ep->record->bytes_sent += length;
}

UCS_INLINE void ucp_ep_count_received(const struct ucp_ep *ep, size_t length)
{
    ep->record->messages_received++;
    ep->record->bytes_received += length;
}

/* The path of most messages: no request, no queue. */
UCS_INLINE bool ucp_ep_send_at_once(const struct ucp_ep *ep, unsigned type, uint64_t word,
                                    const void *buffer, size_t length)
{
    if (ucs_unlikely(length >= ep->eager_limit ||
                     !ucp_link_send(ep->link, type, word, buffer, length)))
        return false;
    ucp_ep_count_sent(ep, length);
    return true;
}

/* rendezvous.c */

/* The step of a tagged or active message: sends it whole, or sends an offer with `type` + 1. */
bool ucp_send_or_offer(struct ucp_request *request);
/* Checks a private copy of an offer that is `length` bytes in all. */
bool ucp_offer_is_valid(const struct ucp_offer *offer, size_t length);
/* Receives what was offered into the request's data. */
void ucp_offer_accept(struct ucp_ep *ep, const struct ucp_offer *offer,
                      struct ucp_request *request);
/* The status in the answer to an offer, which also tells how the peer wants the next. */
ucs_status_t ucp_offer_outcome(const struct ucp_request *request, ucs_status_t answer);
uct_handler ucp_on_pull, ucp_on_data;
void *ucp_place_data(struct uct_link *link, unsigned type, uint64_t word, size_t length);

/* transfer.c: moving data with the links' own put and get */

/* The links to use for `length` bytes; with `rkey`, only those that it has a key for. */
unsigned ucp_ep_rails(const struct ucp_ep *ep, const struct ucp_rkey *rkey, size_t length,
                      struct uct_link *rails[UCP_LINKS_MAX]);
/* Gives the request keys to its buffer for all the rails, or fails. */
bool ucp_request_register(struct ucp_request *request, struct uct_link *const *rails,
                          unsigned count, unsigned access);
/* Whether to move the request's data with ucp_transfer_step; if so it is registered. */
bool ucp_transfer_prepare(struct ucp_request *request, enum uct_opcode opcode);
bool ucp_transfer_step(struct ucp_request *request);
/* True, once, if the transfer must start again; the request is then rewound. */
bool ucp_transfer_must_repeat(struct ucp_request *request);
/* The step that best sends the data of an offer that has been pulled. */
ucp_step *ucp_transfer_pulled(const struct ucp_request *request);
const uint8_t *ucp_rkey_for(const struct ucp_rkey *rkey, const struct uct_link *link);

/* memory.c and rkey.c */

/* Domains that refuse are left out. NULL when memory is short. */
struct ucp_keys *ucp_keys_register(struct uct_domain *const *domains, unsigned count, void *address,
                                   size_t length, unsigned access, const void *audience,
                                   const struct uct_file *file);
/* Makes sure that cached keys stop working when they are released. */
void ucp_keys_revoke(struct ucp_keys *keys);
void ucp_keys_release(struct ucp_keys *keys);
const struct uct_memory *ucp_keys_find(const struct ucp_keys *keys,
                                       const struct uct_domain *domain);
void ucp_keys_pack(const struct ucp_keys *keys, struct ucp_packed_key *packed);
/* Checks a peer's access. If allowed, the memory stays mapped until ucp_regions_release. */
ucs_status_t ucp_region_check(struct ucp_worker *worker, uint64_t region, uint64_t address,
                              uint64_t length, unsigned access);
/* Where an rkey's `revoked` byte lies in the file behind memory of this length. */
size_t ucp_revoked_offset(size_t length);
/* A key to memory that is only known by its packed keys. */
struct ucp_rkey *ucp_rkey_new(const void *keys, unsigned count);

static inline void ucp_regions_release(struct ucp_worker *worker)
{
    if (ucs_unlikely(worker->regions_held)) {
        worker->regions_held = false;
        pthread_rwlock_unlock(&worker->context->regions_lock);
    }
}

/* rma.c, rma_target.c and flush.c */

/* Performs an atomic on memory of this process, and returns the old value. */
uint64_t ucp_atomic_apply(void *target, const struct ucp_atomic *atomic);

/* Writes a word in one store, since its owner may be polling it and may then change it. */
UCS_INLINE void ucp_put_bytes(void *to, const void *from, size_t length)
{
    if (length == sizeof(uint64_t))
        memcpy(to, from, sizeof(uint64_t));
    else if (length == sizeof(uint32_t))
        memcpy(to, from, sizeof(uint32_t));
    else
        memcpy(to, from, length);
}

uct_handler ucp_on_put, ucp_on_get, ucp_on_atomic, ucp_on_flush;
/* Makes `request` a flush of the endpoint. */
void ucp_ep_start_flush(struct ucp_ep *ep, struct ucp_request *request);
/* Starts one of our own, which `parent`, if given, waits for. */
void ucp_ep_flush_for(struct ucp_ep *ep, struct ucp_request *parent);
/* A step: has the links hand over all that they hold, from number `links_flushed` on. */
bool ucp_flush_links(struct ucp_request *request);
/* If a fence came since the last one-sided operation, holds back the next until those are done. */
void ucp_ep_obey_fence(struct ucp_ep *ep);
/* Keeps a flush of the worker from passing the endpoint by. */
static inline void ucp_ep_mark_dirty(struct ucp_ep *ep)
{
    ucs_list_enlist(&ep->worker->dirty, &ep->in_dirty);
}

/* A request has left `ordered`. */
void ucp_ep_advance_flushes(struct ucp_ep *ep);

static inline bool ucp_ep_is_flushed(const struct ucp_ep *ep)
{
    return ucs_list_empty(&ep->ordered) &&
           !(ep->flags & (UCP_EP_UNFLUSHED_MESSAGES | UCP_EP_UNFLUSHED_RMA));
}

/* tag.c, am.c, stream.c and listener.c */

void ucp_tag_init(struct ucp_worker *worker);
void ucp_tag_cleanup(struct ucp_worker *worker);
uct_handler ucp_on_tag, ucp_on_tag_offer, ucp_on_am, ucp_on_stream;
/* If a receive is posted for a message that comes in parts, gives the id that takes them; else 0.
 */
uint64_t ucp_tag_expect(struct ucp_ep *ep, ucp_tag_t tag, size_t length);
void ucp_am_cleanup(struct ucp_worker *worker);
bool ucp_stream_has_data(const struct ucp_ep *ep);
/* Ends the receives that are waiting. Data that has arrived stays readable. */
void ucp_stream_end(struct ucp_ep *ep, ucs_status_t status);
/* Decides again whether ucp_stream_worker_poll should name the endpoint. */
void ucp_stream_update(struct ucp_ep *ep);
void ucp_stream_free(struct ucp_ep *ep);
/* These two make the client's and the server's endpoint. The second always consumes `request`. */
ucs_status_t ucp_handshake_dial(struct ucp_worker *worker, const ucp_ep_params_t *params,
                                struct ucp_ep **result);
ucs_status_t ucp_handshake_answer(struct ucp_worker *worker, struct ucp_conn_request *request,
                                  struct ucp_ep **result);
/* Closes the socket. The two addresses remain, for ucp_ep_query, until ucp_handshake_free. */
void ucp_handshake_hang_up(struct ucp_ep *ep);
void ucp_handshake_free(struct ucp_conn_request *request);
/* Whether the peer, not we, is to dial. */
bool ucp_handshake_is_pending(const struct ucp_ep *ep);
void ucp_handshake_query(const struct ucp_conn_request *request, ucp_ep_attr_t *attr);
const char *ucp_handshake_peer_name(const struct ucp_conn_request *request,
                                    char name[UCP_PEER_NAME_MAX]);
/* Hands the first of the worker's `arrivals` to its listener. */
void ucp_listener_announce(struct ucp_worker *worker);
void ucp_listeners_cleanup(struct ucp_worker *worker);

UCS_INLINE void ucp_worker_enter(struct ucp_worker *worker)
{
    ucs_lock_enter(&worker->duty.lock);
}

UCS_INLINE void ucp_worker_leave(struct ucp_worker *worker)
{
    ucs_lock_leave(&worker->duty.lock);
}

/* A forked child must leave alone the links that it has inherited. */
bool ucp_context_is_inherited(const struct ucp_context *context);

#pragma GCC visibility pop

#endif
