/*
 * Shared memory. Each link has a ring each way, with one writer and one reader, and a Unix socket
 * that sets it up, wakes a sleeping reader, and ends when the peer dies.
 */
#ifndef UCT_SHM_H
#define UCT_SHM_H

#include "ucs/counters.h"
#include "ucs/table.h"
#include "uct/shm/segment.h"

#include <pthread.h>
#include <sys/un.h>

struct shm_device {
    struct uct_device device;
    struct uct_domain domain;
    uint64_t host;
    pthread_rwlock_t lock;
    struct ucs_table registrations;
    uint32_t salt;
};

struct shm_listener {
    struct ucs_watch watch;
    struct shm_iface *shm;
};

struct shm_iface {
    struct uct_iface iface;
    struct ucs_list hot; /* links that are polled; the others' peers ring the socket */
    unsigned links, cold_links, polls;
    bool armed, is_short; /* of descriptors or memory */
    bool is_calm;         /* the last poll left nothing to do but wait for the peers */
    uint64_t next_sweep, next_look;
    void *bench;                      /* where a long message is put together */
    struct ucs_list callers;          /* connections whose request has yet to be read */
    struct shm_listener listeners[2]; /* by an abstract name, and in WEFT_SHM_DIR */
    struct ucs_timer timer;
};

struct shm_link_record {
    uint64_t ring_size, ring_full, wakeups_sent, distance;
    uint64_t copies, copied_bytes, copies_for_peer, copied_bytes_for_peer, file_bytes;
    uint32_t outstanding;
    char direct_copy[60];
};

struct shm_link {
    struct uct_link link;
    struct ucs_list list; /* in `hot`, or detached */
    uint64_t mask;        /* of a position in either ring */
    struct shm_side *ours, *theirs;
    struct shm_segment *segment;
    uint32_t side; /* 0 for the dialler */
    bool has_shuttle;
    uint8_t shuttle_rest; /* how many messages must take the ring before we use it again */

    /* Positions count bytes from the start of the link. */
    uintptr_t origin;     /* plus a position up to `limit` gives where to write it */
    uint64_t tail, limit; /* `limit` is as far as we have looked */
    uint64_t clean_from;  /* from here on, every line of the last lap began with a header */
    uint64_t burst_start; /* the tail when we first sent after a poll */
    unsigned burst_poll;  /* and which poll that was */
    bool peer_may_sleep, refused, gathering;
    bool near; /* the peer's core shares a cache with ours */
    char *reserved;
    unsigned near_gaugings; /* in a row */
    uint64_t next_gauging;
    uint64_t tray_start;
    uint64_t room_seen; /* the end of the room when we last refused */
    char *out;

    const char *in;
    uint64_t head, published;
    bool was_empty, has_received, hung_up, failed, drowsy;
    uint64_t their_tray_start; /* of the tray that we have come to, or UINT64_MAX */
    uint64_t their_tray_due;   /* when to stop waiting for it to be delivered */

    uint32_t posted, completed;
    uint32_t helped_until;    /* the peer's jobs up to here need nothing from us */
    struct shm_own_job *jobs; /* our private copy, from the first put or get on */
    pid_t pid;                /* 0 if it has none in our namespace */
    uint64_t pid_checked;     /* when we last made sure that it is still the peer's */
    bool is_same_user;        /* another's files would be opened with our rights, so they are not */
    struct {
        uint64_t key; /* 0, or the id of the key whose file we last tried to open */
        int fd;
    } file;

    struct ucs_watch watch;
    ucs_status_t reason;
    struct shm_link_record *record;
};

extern const struct uct_transport shm_transport;

static inline struct shm_iface *shm_iface_of(const struct uct_iface *iface)
{
    return ucs_container_of(iface, struct shm_iface, iface);
}

static inline struct shm_link *shm_link_of(const struct uct_link *link)
{
    return ucs_container_of(link, struct shm_link, link);
}

/* distance.c */

/* Updates `near`. Call it now and then while data flows. */
void shm_gauge(struct shm_link *link);

/* send.c */

bool shm_send(struct uct_link *link, unsigned type, uint64_t word, const void *data, size_t length);
void *shm_reserve(struct uct_link *link, size_t length);
void shm_commit(struct uct_link *link, unsigned type, uint64_t word, size_t length);
/* Moves the tray's records to the ring, and goes on writing there. */
void shm_stop_gathering(struct shm_link *link);
uint64_t shm_end_of_room(const struct shm_link *link);
/* Wakes the peer if it has asked for that in `request`, which is cleared. */
void shm_ring_socket(struct shm_link *link, _Atomic uint32_t *request);

static inline void shm_stop_sending(struct shm_link *link)
{
    link->failed = true;
    link->limit = 0;
    link->has_shuttle = link->link.rma = false;
}

/* receive.c */

unsigned shm_poll(struct uct_iface *iface);
bool shm_arm(struct uct_iface *iface);
/* Ends a link that is being polled. Returns 1, the work that this counts for. */
unsigned shm_fail(struct shm_link *link, ucs_status_t status, const char *reason);
/* Has the link polled again. */
void shm_warm(struct shm_link *link);

/* connect.c */

ucs_status_t shm_listen(struct shm_iface *shm);
void shm_stop_listening(struct shm_iface *shm);
ucs_status_t shm_connect(struct uct_iface *iface, const struct uct_dial *dial,
                         struct uct_link **link, char reason[UCT_REASON_MAX]);
void shm_disconnect(struct uct_link *link, ucs_status_t status);

/* file.c */

void shm_name_file(struct shm_key *key, const struct uct_file *file);
/* Gives UCS_ERR_NO_PROGRESS if the mapping has to be copied instead. */
ucs_status_t shm_read_file(struct shm_link *link, const struct shm_key *key, struct iovec here,
                           uint64_t there);
/* The last file read stays open until this, or until another is read. */
void shm_close_file(struct shm_link *link);

/* copy.c */

void shm_domain_init(struct shm_device *device);
/* Decides whether the link may copy between the processes. */
void shm_copy_init(struct shm_link *link);
bool shm_rma(struct uct_link *link, const struct uct_rma *rma);
/* Does some of our jobs or the peer's, and completes those of ours that are done. */
unsigned shm_copy_progress(struct shm_link *link);
/* Whether our unfinished jobs wait only for the peer, which rings when it has copied. */
bool shm_copy_awaits_peer(const struct shm_link *link);
void shm_copy_abort(struct shm_link *link, ucs_status_t status);

static inline bool shm_peer_has_jobs(const struct shm_link *link)
{
    const struct shm_side *origin = link->theirs;
    const uint32_t posted = atomic_load_explicit(&origin->posted, memory_order_relaxed);

    return posted != link->helped_until;
}

#endif
