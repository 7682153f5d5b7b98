/* The engine: one thread, in a process of its own, that plays the kernel driver, the adapters and
 * the switch. Like hardware, it reaches a program only through doorbell pages and DMA. */
#ifndef WEFT_SIM_H
#define WEFT_SIM_H

#include "sim/fabric.h"
#include "sim/wire.h"

#include <infiniband/mlx5dv.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stddef.h>
#include <sys/param.h>
#include <sys/queue.h>

#define NEVER UINT64_MAX
#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum {
    PSN_MASK = 0xffffff,
    NUMBER_MASK = 0xffffff,
    BLOCK = MLX5_SEND_WQE_BB,
    SEGMENT = 16,
    MAX_WQE_SIZE = 512,
    MAX_SEGMENTS = MAX_WQE_SIZE / SEGMENT,
    MAX_QUEUE = 1 << 15,
    MAX_CQE = 1 << 22,
    MAX_MESSAGE = 1 << 30,
    MAX_RD_ATOMIC = 16,
    LOG_MAX_MMO = 21,
    MAX_BURST = 128 << 10, /* consecutive packets are copied together, up to this many bytes */
    MAX_UARS = 1 << 14,
    BF_HALF = 256,
    BF_HALVES = 4, /* a page has two registers of two halves */
    GRH_SIZE = 40
};

/* Objects. One number serves as handle and as QP number, CQ number, key index and so on. */

enum object_type {
    OBJECT_PD,
    OBJECT_AH,
    OBJECT_UAR,
    OBJECT_KEY,
    OBJECT_CHANNEL,
    OBJECT_CQ,
    OBJECT_SRQ,
    OBJECT_QP,
    OBJECT_TYPES
};

struct object {
    enum object_type type;
    uint32_t number;
    struct context *context;
    struct object *parents[5]; /* cannot be destroyed before this one; the PD comes first */
    unsigned users;
    uint64_t pinned;      /* bytes counted against the memlock limit */
    uint64_t user_handle; /* names the object in events */
    uint32_t async_events;
    LIST_ENTRY(object) of_context;
    LIST_ENTRY(object) of_type;
};

LIST_HEAD(object_list, object);

/* Something that the event loop waits for. */
struct watch {
    int fd;
    void (*ready)(struct watch *watch);
};

/* One open device. */
struct context {
    struct watch socket;
    struct watch process; /* a pidfd */
    unsigned adapter;
    pid_t pid;
    bool devx;
    bool dead;
    int async_pipe;
    uint64_t pinned;
    struct object_list objects; /* newest first, so users precede what they use */
    LIST_ENTRY(context) link;
};

struct range {
    uint64_t start, end;
};

struct data_segment {
    uint32_t key;
    uint64_t address;
    uint64_t length;
};

enum key_kind {
    KEY_REGION,
    KEY_INDIRECT,
    KEY_ALIAS
};

struct key {
    struct object object;
    enum key_kind kind;
    uint8_t tag;
    unsigned access;
    uint64_t iova, length;
    uint64_t address;    /* region: where iova lies in the process */
    struct range *holes; /* region: what was unmapped since */
    unsigned hole_count;
    struct data_segment *parts; /* indirect: what it is made of; alias: the exported key */
    unsigned part_count;
    bool exported;
    uint8_t token[32];
};

struct uar {
    struct object object;
    uint32_t slot;
    uint8_t *page;
    bool write_combining;
    uint8_t shadow[BF_HALVES][BF_HALF]; /* the registers as last seen */
    struct {
        uint64_t pass; /* when a write was last seen */
        uint32_t qpn;  /* of the last write, if it was a BlueFlame copy known to be the latest */
        unsigned half;
    } last[BF_HALVES / 2];
    LIST_HEAD(, qp) qps;
};

struct channel {
    struct object object;
    int pipe;
};

struct cq {
    struct object object;
    struct channel *channel;
    uint64_t ring, record;
    uint32_t size, cqe_size;
    uint32_t produced, consumed, solicited; /* the last is `produced` after a solicited CQE */
    bool ignore_overrun, overrun;
    bool armed, solicited_only;
    unsigned arm_sequence, fired_sequence;
    uint32_t events;
};

/* A QP's own receive queue, or the one in an SRQ. */
struct receive_queue {
    uint64_t ring, record;
    uint32_t size, stride;
    uint16_t posted, taken;
};

struct srq {
    struct object object;
    struct receive_queue queue;
    uint16_t head;
    uint32_t limit, max_sge;
};

/* What a responder remembers between the packets of one connection. */
struct inbound {
    uint32_t psn;     /* the next one expected */
    struct qp *owner; /* the QP whose receive WQE below is being filled, or NULL */
    uint16_t index;
    unsigned count;
    struct data_segment scatter[MAX_SEGMENTS];
};

/* A send WQE between its doorbell and its completion. */
struct wqe {
    STAILQ_ENTRY(wqe) link;
    uint16_t index, blocks;
    uint8_t opcode, flags;
    uint8_t syndrome; /* set if it is malformed */
    __be32 immediate;
    uint32_t size; /* of its segments */
    uint32_t length;
    uint32_t psn, packets;
    uint32_t acked; /* packets */
    bool done;
    bool executed; /* an atomic: the responder keeps its result for duplicates */
    uint64_t result;
    const struct mlx5_wqe_av *av;
    bool extended_av;
    struct data_segment remote;
    const struct mlx5_wqe_atomic_seg *atomic;
    const uint8_t *data; /* its data segments, up to raw + size */
    _Alignas(8) uint8_t raw[];
};

enum qp_type {
    QP_RC,
    QP_UD,
    QP_DCI,
    QP_DCT,
    QP_TYPES
};

struct qp {
    struct object object;
    enum qp_type type;
    enum ibv_qp_state state;
    struct ib_uverbs_modify_qp attr;
    struct cq *send_cq, *recv_cq;
    struct srq *srq;
    struct uar *uar;
    uint32_t user_index;
    uint64_t dc_key;
    bool scatter_to_cqe, signal_all, mmo;

    struct receive_queue rq;
    struct inbound inbound; /* a DCI holds that of the DCT that it is connected to */

    uint64_t sq_ring, record;
    uint32_t sq_size;        /* in blocks */
    uint16_t fetched, freed; /* blocks read, and blocks that a CQE has given back */
    uint32_t next_psn;       /* for the next WQE fetched */
    STAILQ_HEAD(, wqe) wqes; /* oldest first */
    struct wqe *cursor;      /* the next to transmit, or NULL */
    uint32_t cursor_packet;  /* and its next packet */
    unsigned retries, rnr_retries;
    uint64_t hold_until;   /* an RNR wait or a delay */
    uint64_t ack_deadline; /* 0 while the timer is not running */
    bool stalled;          /* after a loss, until the timer fires */
    bool delayed;          /* the next packet has served its delay */
    bool mtu_reported;
    uint64_t random;

    uint8_t last_wqe[BF_HALF]; /* its BlueFlame copy may still be on the way */
    uint32_t last_wqe_size;
    unsigned unrung_audits; /* in a row that found the record ahead of the doorbells */
    uint64_t cpu_time;      /* of its process, at the last of them */

    bool scheduled;
    TAILQ_ENTRY(qp) run_link;
    LIST_ENTRY(qp) of_uar;
};

enum counter {
    COUNT_WQES,
    COUNT_PACKETS,
    COUNT_CQES,
    COUNT_DOORBELLS,
    COUNT_BLUEFLAMES,
    COUNT_MMOS,
    COUNT_RNRS,
    COUNT_RETRIES,
    COUNT_DROPS,
    COUNT_FAULTS,
    COUNT_REGISTRATIONS,
    COUNT_VIOLATIONS,
    COUNTERS
};

struct fabric {
    uint64_t now;
    bool paused;
    bool port_down[SIM_MAX_ADAPTERS];
    uint64_t ack_timeout; /* replaces that of every QP, unless 0 */
    int uar_file;
    uint8_t *uar_pages;
    LIST_HEAD(, context) contexts;
    struct object_list objects[OBJECT_TYPES];
    uint64_t counters[COUNTERS];
    char first_violation[WEFT_SIM_TEXT_MAX];
};

extern struct fabric fabric;

/* object.c */
void *sim_allocate(size_t size);
void *object_create(struct context *context, enum object_type type, size_t size);
void object_use(struct object *object, void *parent);
void *object_find(enum object_type type, uint32_t number);
void *object_of(const struct context *context, enum object_type type, uint64_t handle);
int object_pin(struct object *object, uint64_t address, uint64_t length);
int object_destroy(struct object *object);
__attribute__((format(printf, 2, 3))) void violation(const struct object *object,
                                                     const char *format, ...);
__attribute__((format(printf, 2, 3))) void trace(const struct object *object, const char *format,
                                                 ...);

/* event.c */
int event_pipe(int *read_end);
void event_raise(struct object *object, enum ibv_event_type type);
void event_raise_port(unsigned adapter, enum ibv_event_type type);
uint32_t event_retract(int pipe, size_t event_size, uint64_t user_handle);

/* memory.c */
enum direction {
    DMA_READ,
    DMA_WRITE
};

bool dma(struct context *context, enum direction direction, uint64_t address, void *buffer,
         size_t length);
bool queue_dma(struct object *queue, enum direction direction, uint64_t address, void *buffer,
               size_t length);
bool record_read(struct object *queue, uint64_t address, uint32_t *value);
uint32_t key_value(const struct key *key);
struct key *key_find(uint32_t value);
bool key_access(const struct qp *qp, struct data_segment segment, unsigned rights, void *buffer);
struct data_segment data_segment_at(const void *bytes);

/* unmap.c */
int unmap_filter_install(void);
void unmap_notified(struct watch *watch);
void unmap_range(pid_t thread, uint64_t address, uint64_t length);

/* uverbs.c. Handlers return 0 or an errno. */
struct call {
    struct context *context;
    struct ib_uverbs_ioctl_hdr *header;
    uint64_t address; /* of the header in the caller */
    struct sim_reply *reply;
    int fd; /* to hand over, or -1 */
};

int uverbs_ioctl(struct call *call);
struct ib_uverbs_attr *call_attribute(const struct call *call, unsigned id);
size_t call_input(const struct call *call, unsigned id, void *buffer, size_t size);
void call_input_either(const struct call *call, bool extended, void *command, size_t size);
void call_output(struct call *call, unsigned id, const void *data, size_t size);
void call_output_handle(struct call *call, unsigned id, const struct object *object);
void *call_object(const struct call *call, unsigned id, enum object_type type);
int call_output_pipe(struct call *call);

/* device.c */
uint64_t adapter_guid(unsigned adapter);
uint64_t adapter_image_guid(unsigned adapter);
uint16_t adapter_lid(unsigned adapter);
unsigned adapter_gid_count(void);
union ibv_gid adapter_gid(unsigned adapter, unsigned index);
int adapter_at(uint16_t lid, const uint8_t *gid);
int device_check_path(uint8_t port, bool global, uint8_t gid_index, const uint8_t *gid);
int device_get_context(struct call *call);
int device_query(struct call *call);
int device_query_port(struct call *call);
int device_create_ah(struct call *call);

/* sysfs.c */
void sysfs_create(void);

/* devx.c */
int devx_ioctl(struct call *call);

/* cq.c */
int cq_create_channel(struct call *call);
int cq_create(struct call *call, bool extended);
void cq_check_arm(struct cq *cq);
void cq_push(struct cq *cq, struct mlx5_cqe64 *cqe, const void *payload, size_t length);
void cq_push_error(struct cq *cq, struct mlx5_cqe64 *cqe, uint8_t syndrome, uint8_t vendor);

/* qp.c */
int qp_create(struct call *call, bool extended);
int qp_modify(struct call *call);
int qp_query(struct call *call);
uint32_t qp_mtu(const struct qp *qp);
void qp_enter_error(struct qp *qp);
void qp_reset(struct qp *qp);

/* doorbell.c */
int uar_create(struct call *call);
void uar_release(struct uar *uar);
bool doorbells_poll(void);
void doorbells_settle(const struct context *context);
void doorbells_audit(void);

/* wqe.c */
const char *wqe_name(uint8_t opcode);
struct wqe *wqe_fetch(struct qp *qp, uint16_t record);
bool wqe_is_send(const struct wqe *wqe);
bool wqe_has_immediate(const struct wqe *wqe);
bool wqe_has_response(const struct wqe *wqe);
bool wqe_copy(const struct qp *qp, const struct wqe *wqe, uint64_t offset, uint8_t *buffer,
              uint64_t length);

/* requester.c */
void requester_schedule(struct qp *qp);
void requester_forget(struct qp *qp);
void requester_fail(struct qp *qp, uint8_t syndrome);
uint32_t requester_psn(const struct qp *qp);
bool requesters_run(uint64_t *deadline);
uint64_t requesters_step(uint64_t steps);

/* responder.c. A burst is a run of consecutive packets of one message. */
struct burst {
    struct qp *sender;
    struct wqe *wqe;
    uint32_t first, count; /* packets of the message */
    uint32_t offset, length;
    uint8_t *data;
};

enum {
    RESPONSE_ACK = 0,
    /* Between these lie the NAKs, each as the syndrome that the requester reports. */
    RESPONSE_NONE = 0x100,
    RESPONSE_RNR
};

int responder_receive(struct qp *qp, struct inbound *inbound, const struct burst *burst);
void responder_receive_datagram(struct qp *qp, const struct burst *burst);
void responder_abort(struct inbound *inbound);
void responder_flush(struct qp *qp);

/* fault.c */
enum fault_kind {
    FAULT_NONE,
    FAULT_DROP,
    FAULT_LOSE_ACK,
    FAULT_DELAY,
    FAULT_FAIL
};

struct fault {
    enum fault_kind kind;
    uint64_t qpn, adapter, type; /* of the sender; NEVER for any */
    uint64_t psn;                /* dormant until this one is sent; NEVER once awake */
    uint64_t after, count, delay;
    double rate;
    STAILQ_ENTRY(fault) link;
};

void fault_add(const struct fault *fault);
void faults_clear(void);
bool faults_concern(const struct qp *qp);
const struct fault *fault_draw(struct qp *qp, uint32_t psn, bool response);
uint32_t fault_kill(const struct fault *target);

/* control.c */
uint64_t control_run_due(void);

/* server.c */
void server_open(void);
void server_watch(struct watch *watch);
void server_turn(void);

/* launch.c */
bool process_status(pid_t pid, char *state, pid_t *parent);

#endif
