/* The ifaces and links of the connected transports: rc_verbs, rc_mlx5, dc_mlx5 and gga_mlx5. */
#ifndef UCT_IB_LINK_H
#define UCT_IB_LINK_H

#include "uct/ib/sq.h"

#include "ucs/counters.h"
#include "ucs/pool.h"
#include "ucs/process.h"

enum {
    IB_MESSAGE_MAX = 8192,
    IB_WORD = sizeof(uint64_t),
    IB_BUFFER_SIZE = IB_MESSAGE_MAX + UCS_CACHE_LINE, /* a word and a message */
    IB_CHUNK_BUFFERS = 16,                            /* registered together */
    IB_RECEIVE_ENTRIES = 4096,
    IB_REPOST_BATCH = 16,
    IB_POLL_BUDGET = 64,
    IB_BUCKETS = 1024,
    IB_IFACE_ADDRESS_MAX = 32,

    /* A send's immediate data: the type, this flag, and the receiving link's id. */
    IB_CREDIT_FLAG = UCT_TYPES,
    IB_ID_SHIFT = 6
};

#define IB_TICK (200 * UCS_MILLISECOND)

/* A registered buffer for a copied send, put or get. */
struct ib_bounce {
    struct ib_bounce *next;
    char *data;
    uint32_t lkey;
};

/* Registered buffers, added as they are needed. */
struct ib_chunks {
    unsigned count, most;
    struct ib_chunk {
        struct ib_chunk *next;
        struct ibv_mr *mr;
        struct ib_bounce buffers[IB_CHUNK_BUFFERS];
    } * newest;
};

/* An entry of the shared receive queue. */
struct ib_slot {
    char *data;
    uint32_t lkey;
    /* While its message is parked. */
    uint32_t immediate, qp_num;
    uint16_t length, next;
};

/* Where a peer's iface is: its address, unpacked. */
struct ib_peer {
    struct ib_address port;
    uint64_t place;  /* of its worker's beacon */
    uint32_t qp_num; /* of its QP for greetings */
    uint32_t kin;    /* only ifaces of equal kin connect */
};

/* What one end tells the other so that it can connect. */
struct ib_terms {
    uint64_t dc_key;
    uint64_t host;
    uint32_t qp_num, psn;
    uint32_t id;
    uint16_t credits;
    uint8_t reads; /* outstanding at a time, at most */
    uint8_t reserved;
};

enum ib_phase {
    IB_DIALLING,
    IB_ANSWERED, /* accepted here; the dialler's QP may not be ready yet */
    IB_OPEN,
    IB_STOPPING, /* the adapter is letting go of its work */
    IB_QUIET,    /* it has; the host is told once the last message is delivered */
    IB_FAILED
};

enum ib_greeting_kind {
    IB_SILENCE,
    IB_REQUEST,
    IB_REPLY,
    IB_READY,
    IB_GOODBYE, /* also refuses a request */
    IB_FAREWELL
};

struct ib_link {
    struct uct_link base;
    struct ib_iface *iface;
    struct ib_sq *sq; /* the iface's `no_queue` while it has none */
    uint32_t sent, send_limit;
    uint32_t immediate; /* names the peer's link */
    uint32_t vector_size;
    /* As the CQE of a message for it has them. Unless it is open they match none. */
    uint32_t own_immediate, own_qp_field;
    uint32_t until_grant, grant_at; /* it has received their difference */
    uint8_t vector[IB_VECTOR_MAX];  /* a DCT's address, as WQEs carry it */

    uint32_t window; /* messages for which buffers are set aside */
    uint32_t parked;
    enum ib_phase phase;
    bool owned; /* by the host */
    bool same_host;
    bool owes_grant, owes_probe;
    bool awaits_last_wqe;
    bool shows_life; /* something completed since the last probe was due */
    uint32_t ticks;  /* in this phase, or since a probe was due */
    struct ucs_list chore;
    ucs_status_t status;
    char reason[UCT_REASON_MAX];

    struct ib_terms ours;
    struct ib_peer peer;
    uint64_t peer_uid;
    uint64_t token; /* names the link in greetings; the two ends differ in the lowest bit */
    uint8_t hello[UCT_HELLO_SIZE];
    enum ib_greeting_kind greeting; /* the one that is repeated until it is answered */
    uint64_t greeting_due, greeting_waited;
    uint32_t vigil; /* at the peer's beacon, while that greeting goes unanswered */
    struct ucs_list talk;
    LIST_ENTRY(ib_link) bucket;
};

/* What differs between the transports. Those that return bool leave errno for a failure. */
struct ib_driver {
    const char *name;
    size_t iface_size, link_size;
    bool has_nop;
    bool shares_queues;
    /* Makes the data queues, when the first link needs them. stop undoes any part of that. */
    bool (*start)(struct ib_iface *iface);
    void (*stop)(struct ib_iface *iface);
    /* Fills in its part of link->ours. destroy undoes any part of that, and may be repeated. */
    bool (*create)(struct ib_link *link);
    bool (*connect)(struct ib_link *link, const struct ib_terms *theirs);
    void (*destroy)(struct ib_link *link);
    void (*post)(struct ib_link *link, const struct ib_wqe *wqe, enum ib_purpose purpose);

    /* Gives the adapter a receive buffer; `flush` makes sure that it has all. NULL without SRQ. */
    void (*repost)(struct ib_iface *iface, unsigned slot, bool flush);
    /* Each polls one CQ and returns the number of entries. reap makes no upcall. */
    unsigned (*receive)(struct ib_iface *iface);
    unsigned (*reap)(struct ib_iface *iface);
    bool (*arm)(struct ib_iface *iface);
    void (*disarmed)(struct ib_iface *iface, struct ibv_cq *cq);

    /* With shared queues: gets the link one to post on, and hears of one that has progressed. */
    bool (*claim)(struct ib_link *link);
    void (*review)(struct ib_sq *sq);
};

struct ib_iface {
    struct uct_iface base;
    const struct ib_driver *driver;
    uint32_t epoch; /* counts polls */
    bool busy;      /* the next poll has more to do than to read CQs */
    uint32_t parked;
    int budget;             /* blocks that no queue has taken */
    int signal_below;       /* with less budget than this, every doorbell asks for a CQE */
    struct ib_link **links; /* by the low bits of their ids */
    uint32_t link_mask, link_count, next_id;
    struct ib_slot *slots;
    struct ucs_list held, advanced; /* queues */
    struct ucs_list chores;         /* links */

    struct ucs_pool ops;
    struct ib_op *spare_op;
    struct ib_bounce *bounces;
    struct ib_chunks send_chunks, receive_chunks;
    uint32_t slots_promised;
    uint16_t first_parked, last_parked;

    struct ib_device *device;
    struct ib_peer self;
    uint64_t host_id;
    uint32_t next_psn; /* where the next QP starts */
    bool port_down, closing;
    struct ib_iface_record {
        uint64_t links, receive_buffers, send_buffers, parked, strays, greetings_repeated;
    } * record;
    struct ib_events events;
    struct ucs_timer timer;
    uint64_t next_tick;
    struct ib_greeter *greeter;
    struct ucs_list talking; /* links with a greeting to repeat */
    struct ib_sq no_queue;
    LIST_HEAD(, ib_sq) queues[IB_BUCKETS];
    LIST_HEAD(, ib_link) tokens[IB_BUCKETS];
};

UCS_INLINE struct ib_iface *ib_iface_of(const struct uct_iface *iface)
{
    return ucs_container_of(iface, struct ib_iface, base);
}

UCS_INLINE struct ib_link *ib_link_of(const struct uct_link *link)
{
    return ucs_container_of(link, struct ib_link, base);
}

/* iface.c */

ucs_status_t ib_iface_open(struct uct_device *device, struct uct_host *host,
                           const struct ib_driver *driver, uint32_t kin, struct uct_iface **result);
void ib_iface_close(struct uct_iface *base);
bool ib_iface_arm(struct uct_iface *base);
bool ib_iface_start(struct ib_iface *iface);
unsigned ib_iface_work(struct ib_iface *iface);
/* Registers one more chunk, which becomes the newest. */
bool ib_chunks_grow(struct ib_chunks *chunks, struct ib_adapter *adapter);

/* Ends every poll. What is posted after it starts a new burst. */
UCS_INLINE unsigned ib_iface_end_poll(struct ib_iface *iface, unsigned count)
{
    if (iface->busy || iface->parked)
        count += ib_iface_work(iface);
    iface->epoch++;
    return count;
}

/* link.c */

/* Gives a link with its queue pair, or NULL with errno. */
struct ib_link *ib_link_create(struct ib_iface *iface, const struct uct_dial *dial, uint64_t token);
bool ib_link_connect(struct ib_link *link, const struct ib_terms *theirs);
void ib_link_open(struct ib_link *link);
void ib_link_free(struct ib_link *link);
/* Starts to stop the link, unless that has begun. Makes no upcall. */
void ib_link_fail(struct ib_link *link, ucs_status_t status, const char *format, ...)
    UCS_PRINTF(3, 4);
/* Has the next poll call ib_link_attend. */
void ib_link_remind(struct ib_link *link);
/* Does what the link has waiting, and may free it. Returns the number of upcalls. */
unsigned ib_link_attend(struct ib_link *link);
void ib_link_tick(struct ib_link *link);
void ib_link_disconnect(struct uct_link *base, ucs_status_t status);
void ib_link_describe(const struct uct_link *base, FILE *stream);

/* greeter.c and handshake.c */

ucs_status_t ib_connect(struct uct_iface *base, const struct uct_dial *dial,
                        struct uct_link **result, char reason[UCT_REASON_MAX]);
bool ib_reaches(const struct uct_iface *base, const uint8_t *address, size_t length);
/* Sends a greeting, and repeats it until the next call; IB_SILENCE just ends the repeating. */
void ib_greet(struct ib_link *link, enum ib_greeting_kind kind);
/* Handles the greetings that have come, and sends those that are due. */
void ib_converse(struct ib_iface *iface);

/* post.c */

/* Makes room for the longest WQE. */
bool ib_link_admit(struct ib_link *link);
/* Sets aside the next post's ib_op and, if wanted, its bounce buffer. */
bool ib_iface_provide(struct ib_iface *iface, bool bounce);
/* A NOP, or a probe: a write of nothing, which takes a PSN and only a live QP acknowledges. */
void ib_post_empty(struct ib_link *link, enum ib_purpose purpose);
void *ib_reserve(struct uct_link *base, size_t length);
bool ib_send_pieces(struct uct_link *base, unsigned type, uint64_t word,
                    const struct uct_piece *pieces, unsigned count,
                    struct uct_completion *completion);
void ib_post_bounced(struct ib_link *link, unsigned type, uint64_t word, size_t length);
bool ib_send_bounced(struct ib_link *link, unsigned type, uint64_t word, const void *data,
                     size_t length);
/* Makes the ib_op of an operation, after ib_link_admit, and says where its local bytes are. */
bool ib_stage_rma(struct ib_link *link, const struct uct_rma *rma, struct ibv_sge *local);
/* Ties the newest ib_op to the newest WQE, and lets the adapter have it. */
void ib_submit_op(struct ib_sq *sq, size_t length);
bool ib_post_rma(struct ib_link *link, const struct uct_rma *rma);
ucs_status_t ib_flush(struct uct_link *base, struct uct_completion *completion);

/* qp.c */

enum {
    IB_RETRIES = 6,      /* Soft-RoCE takes 7 to mean for ever */
    IB_RNR_FOR_EVER = 7, /* a receiver that is out of buffers is slow, not dead */
    IB_RNR_TIMER = 12,   /* 0.64 ms */
    IB_RTS_MASK = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                  IBV_QP_MAX_QP_RD_ATOMIC
};

/* The queue pair of a link that has one to itself. */
struct ib_rc_link {
    struct ib_link base;
    struct ib_sq sq;
};

static inline struct ib_sq *ib_own_sq(struct ib_link *link)
{
    return &ucs_container_of(link, struct ib_rc_link, base)->sq;
}

/* An ib_offer's check. */
const char *ib_rc_check(struct ib_device *device);
/* The exponent for a QP's timeout, such that all its retries end well within peer_timeout. */
uint8_t ib_ack_timeout(const struct ib_iface *iface, bool same_host);
unsigned ib_remote_access(const struct ib_iface *iface);
/* Modifies a QP, and leaves errno if that fails. */
bool ib_qp_modify(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask);
/* Completes `create`, once the link's own queue has a QP and a ring. */
bool ib_rc_adopt(struct ib_link *link);
/* The one way to connect an RC QP, so that every such queue learns its MTU and first PSN. */
bool ib_rc_connect(struct ib_link *link, const struct ib_terms *theirs);
void ib_rc_destroy(struct ib_link *link);
void ib_rc_post(struct ib_link *link, const struct ib_wqe *wqe, enum ib_purpose purpose);
bool ib_rc_send(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                size_t length);
void ib_rc_commit(struct uct_link *base, unsigned type, uint64_t word, size_t length);
bool ib_rc_rma(struct uct_link *base, const struct uct_rma *rma);

/* salvage.c */

void ib_halt(struct uct_link *base);
ucs_status_t ib_receipt(struct uct_link *base, struct uct_receipt *receipt);
ucs_status_t ib_salvage(struct uct_link *base, const struct uct_receipt *receipts, size_t count,
                        struct uct_salvage *salvage);

/* The parts of a uct_transport that all four share, and those of the two that carry RC messages. */
#define IB_LINK_OPERATIONS                                                                         \
    .flush = ib_flush, .arm = ib_iface_arm, .reaches = ib_reaches, .connect = ib_connect,          \
    .disconnect = ib_link_disconnect, .describe = ib_link_describe, .close = ib_iface_close,       \
    .release = ib_device_release
#define IB_FAILOVER_OPERATIONS .halt = ib_halt, .receipt = ib_receipt, .salvage = ib_salvage
#define IB_RC_OPERATIONS                                                                           \
    .reserve = ib_reserve, .commit = ib_rc_commit, .send_pieces = ib_send_pieces, .rma = ib_rc_rma

#endif
