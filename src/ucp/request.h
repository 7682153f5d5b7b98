/*
 * A request ends when its last hold is dropped. Its creator has one; so has each queue that it is
 * in, each answer that it awaits, and each operation that a transport runs for it. Part of core.h.
 */
#ifndef UCP_REQUEST_H
#define UCP_REQUEST_H

enum ucp_request_flags {
    UCP_REQUEST_EXTERNAL = 1 << 0, /* in the caller's memory */
    UCP_REQUEST_INTERNAL = 1 << 1, /* the application never sees it */
    UCP_REQUEST_RELEASED = 1 << 2, /* by the application, before it ended */
    UCP_REQUEST_CALLBACK = 1 << 3,
    UCP_REQUEST_REPORTS_TAG = 1 << 4,    /* its callback also takes `info` */
    UCP_REQUEST_REPORTS_LENGTH = 1 << 5, /* or info.length */
    UCP_REQUEST_IN_CALLBACK = 1 << 6,
    UCP_REQUEST_POSTED = 1 << 7,    /* an unmatched tag receive */
    UCP_REQUEST_IN_STREAM = 1 << 8, /* a stream receive that is waiting */
    UCP_REQUEST_BOUND = 1 << 9,     /* the fields from `ep` on are valid */
    UCP_REQUEST_LAST = 1 << 10,     /* it ends after the callbacks that are due */
    UCP_REQUEST_SYNCHRONOUS = 1 << 11,
    UCP_REQUEST_EAGER = 1 << 12,      /* the caller insists */
    UCP_REQUEST_RENDEZVOUS = 1 << 13, /* likewise */
    UCP_REQUEST_OFFERED = 1 << 14,
    UCP_REQUEST_WANTS_DATA = 1 << 15,
    UCP_REQUEST_OWNS_KEYS = 1 << 16,
    UCP_REQUEST_ORDERED = 1 << 17,
    UCP_REQUEST_AWAITS_TURN = 1 << 18, /* held until it is the first of `ordered`, or is aborted */
    UCP_REQUEST_REPEAT = 1 << 19,      /* a transport gave part of it back */
    UCP_REQUEST_CONFIRM = 1 << 20,     /* a put that flushes itself */
    UCP_REQUEST_ZERO_COPY = 1 << 21,
    UCP_REQUEST_OWNS_RKEY = 1 << 22,
    UCP_REQUEST_PLACING = 1 << 23,   /* a stream is writing into its buffer */
    UCP_REQUEST_FORGIVING = 1 << 24, /* a close that succeeds even if the peer has gone */
    UCP_REQUEST_IN_PARTS = 1 << 25,
    UCP_REQUEST_PROMISED = 1 << 26,
    UCP_REQUEST_RACING = 1 << 27,
    UCP_REQUEST_FROM_FILE = 1 << 28, /* data.file is valid */
};

struct ucp_request;

/* Sends what it can. False means that it is blocked; true, that it has nothing more to send. */
typedef bool ucp_step(struct ucp_request *request);

/* Not cleared when it is taken: each path sets the fields that it needs. */
struct ucp_request {
    _Alignas(16) union {
        struct ucs_list queue;
        struct ucp_posted posted;
    };
    uint32_t flags;
    _Atomic ucs_status_t status; /* what the application sees */
    ucs_status_t result;         /* the first error so far */
    struct ucp_worker *worker;
    void (*callback)(void);
    void *user_data;
    ucp_tag_recv_info_t info;
    struct ucp_data data;
    struct ucp_mem *memh; /* covers the buffer, or is NULL */
    unsigned holds;
    unsigned type; /* of the message to send, or the opcode of a transfer */

    struct ucp_ep *ep; /* NULL for one that only waits for its children */
    struct ucs_list in_ep;
    ucp_step *step;
    void (*then)(struct ucp_request *request); /* runs, with a hold, when the others are gone */
    struct ucp_request *parent;
    struct uct_completion completion;
    uint64_t id; /* while it awaits an answer */
    uint64_t word;
    const void *prefix; /* goes before the data */
    size_t prefix_length;
    void *owned; /* freed with the request */
    struct ucp_keys *keys;
    struct ucp_rkey *rkey;
    uint64_t remote_address;
    union {
        struct ucp_atomic atomic;
        uint8_t bytes[sizeof(struct ucp_atomic)];
        unsigned links_flushed;
        struct {
            uint64_t start;
            enum ucp_way way;
        } race;
        size_t granule; /* a stream receive ends at a multiple of this */
    };
};

static inline struct ucp_request *ucp_request_of(void *handle)
{
    return (struct ucp_request *)handle - 1;
}

static inline struct ucp_request *ucp_request_queued(struct ucs_list *node)
{
    return ucs_container_of(node, struct ucp_request, queue);
}

void ucp_request_pools_init(struct ucp_worker *worker);

/* For a call of the application. The data is left to the caller. NULL when memory is short. */
UCS_INLINE struct ucp_request *ucp_request_new(struct ucp_worker *worker,
                                               const ucp_request_param_t *param, uint32_t flags)
{
    const uint32_t mask = param->op_attr_mask;
    struct ucp_request *request;

    if (mask & UCP_OP_ATTR_FIELD_REQUEST) {
        request = ucp_request_of(param->request);
        flags |= UCP_REQUEST_EXTERNAL;
    } else if (ucs_unlikely(!(request = ucs_pool_get(&worker->requests)))) {
        return NULL;
    }
    if (mask & UCP_OP_ATTR_FIELD_CALLBACK && param->cb.send) {
        flags |= UCP_REQUEST_CALLBACK;
        request->callback = (void (*)(void))param->cb.send;
        request->user_data = mask & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    }
    request->flags = flags;
    atomic_store_explicit(&request->status, UCS_INPROGRESS, memory_order_relaxed);
    request->result = UCS_OK;
    request->worker = worker;
    request->memh = mask & UCP_OP_ATTR_FIELD_MEMH ? param->memh : NULL;
    request->holds = 1;
    return request;
}

/* The same with its data, bound to `ep`. If that cannot be, its `result` says why. */
struct ucp_request *ucp_request_for_ep(struct ucp_ep *ep, const void *buffer, size_t count,
                                       const ucp_request_param_t *param, uint32_t flags,
                                       bool sending);
/* A get or an atomic as one message, in which `id` points to the place for the request's. */
struct ucp_question {
    unsigned type;
    uint64_t region;
    const void *bytes;
    size_t length;
    uint64_t *id;
};

/*
 * Sends the question at once, and gives a request whose one hold is the data in answer. With NULL,
 * nothing was done.
 */
struct ucp_request *ucp_request_ask(struct ucp_ep *ep, void *buffer, size_t length,
                                    const ucp_request_param_t *param,
                                    const struct ucp_question *question);
/* One of our own, with no data, bound to `ep`, which fails if memory is short. */
struct ucp_request *ucp_request_internal(struct ucp_ep *ep, uint32_t flags);
void ucp_request_bind(struct ucp_request *request, struct ucp_ep *ep);
void ucp_request_adopt(struct ucp_request *parent, struct ucp_request *child);
/* Until it ends, the background thread steps in soon after the application stops polling. */
void ucp_request_promise(struct ucp_request *request);
/* Gives it an id, and a hold until ucp_request_answer. On failure its `result` says why. */
bool ucp_request_await(struct ucp_request *request);
/* The request of this endpoint that awaits an answer under `id`, or NULL. */
struct ucp_request *ucp_request_find(const struct ucp_ep *ep, uint64_t id);
void ucp_request_answer(struct ucp_request *request, ucs_status_t status);
/* Takes away the holds that depend on its endpoint, whose links are gone. */
void ucp_request_abort(struct ucp_request *request, ucs_status_t status);
void ucp_request_drop_hold(struct ucp_request *request, ucs_status_t status);
/* Drops the creator's hold, and gives what the application's call should return. */
ucs_status_ptr_t ucp_request_return(struct ucp_request *request, const ucp_request_param_t *param);
void ucp_request_recycle(struct ucp_request *request);
/* Progresses until a call's result has ended, and frees it. */
ucs_status_t ucp_request_wait(struct ucp_worker *worker, ucs_status_ptr_t result);

static inline void ucp_request_note(struct ucp_request *request, ucs_status_t status)
{
    if (status != UCS_OK && request->result == UCS_OK && !(request->flags & UCP_REQUEST_FORGIVING))
        request->result = status;
}

/* Ends a request that is bound to nothing, whatever its holds, and has no generic datatype. */
UCS_INLINE void ucp_request_end_plain(struct ucp_request *request, struct ucp_worker *worker)
{
    /* Even a bare status waits for the application, or it could miss it and then sleep. */
    if (request->flags & (UCP_REQUEST_CALLBACK | UCP_REQUEST_LAST | UCP_REQUEST_RELEASED) ||
        worker->background)
        ucs_list_append(&worker->finished, &request->queue);
    else
        atomic_store_explicit(&request->status, request->result, memory_order_release);
}

/* The same for any datatype. A generic one is finished with the callbacks. */
UCS_INLINE void ucp_request_end(struct ucp_request *request)
{
    if (request->data.kind == UCP_DATATYPE_GENERIC)
        ucs_list_append(&request->worker->finished, &request->queue);
    else
        ucp_request_end_plain(request, request->worker);
}

#endif
