/* The library under test, and the buffers and operations that the loops share. */
#ifndef WEFT_PERF_SESSION_H
#define WEFT_PERF_SESSION_H

#include "tools/perf/worker/worker.h"

#include <ucp/api/ucp.h>

/* clang-format off */
#define PERF_UCP_CALLS(X) \
    X(worker_progress) X(request_free) X(tag_send_nbx) X(tag_recv_nbx) X(am_send_nbx) \
    X(put_nbx) X(get_nbx) X(atomic_op_nbx) X(ep_flush_nbx) X(am_recv_data_nbx) \
    X(stream_send_nbx) X(stream_recv_nbx) X(tag_probe_nb) X(tag_msg_recv_nbx) \
    X(init_version) X(cleanup) X(worker_create) X(worker_destroy) X(worker_query) \
    X(worker_get_address) X(worker_release_address) X(worker_set_am_recv_handler) \
    X(worker_get_efd) X(worker_arm) X(ep_create) X(ep_close_nbx) X(ep_print_info) \
    X(request_check_status) X(mem_map) X(mem_unmap) X(mem_query) X(rkey_pack) \
    X(rkey_buffer_release) X(ep_rkey_unpack) X(rkey_destroy) X(dt_create_generic) X(dt_destroy) \
    X(listener_create) X(listener_query) X(listener_destroy)
/* clang-format on */

struct perf_library {
#define DECLARE(name) __typeof__(ucp_##name) *(name);
    PERF_UCP_CALLS(DECLARE)
#undef DECLARE
    __typeof__(ucs_status_string) *status_string;
};

/* Tags are laid out as Open MPI's: 24 bits of tag, 20 of source and 20 of context. */
#define PERF_TAG(tag, context) ((ucp_tag_t)(tag) << 40 | (context))
#define PERF_TAG_DATA PERF_TAG(0, 1)
#define PERF_TAG_SIGNAL PERF_TAG(0, 2)
#define PERF_MASK_EXACT UINT64_MAX
#define PERF_MASK_ANY_SOURCE (~(UINT64_C(0xfffff) << 20))

/* One operation in flight, with its arguments prepared. */
struct perf_slot {
    bool busy;
    void *buffer; /* with count, what the library is given: data, or a list of pieces */
    size_t count;
    char *data;
    uint64_t started_ns;
    uint64_t am_header; /* the message's number, when checking */
    ucp_request_param_t param;
};

/* The slots of one direction. */
struct perf_lane {
    struct perf_slot *slots, *end;
    size_t size;
    uint64_t sequence; /* of the next message to fill or verify */
    char *memory, *pieces;
    ucp_dt_iov_t *iov;
    ucp_mem_h handle;
};

struct perf_session {
    ucp_worker_h worker;
    ucp_ep_h ep; /* to the next rank */
    struct perf_lane out, in;
    ucp_context_h context;
    ucp_datatype_t generic;
};

extern struct perf_library ucp;
extern struct perf_session session;

/* session.c */
void perf_expect(ucs_status_t status, const char *call);
ucp_worker_h perf_create_worker(void);
ucp_ep_h perf_create_ep(ucp_worker_h worker, const void *address);
/* Progresses the worker until the request of an operation without a callback is complete. */
ucs_status_t perf_complete(ucp_worker_h worker, ucs_status_ptr_t request);
void perf_signal(void);
void perf_await_signal(void);

/* lanes.c */
void perf_open_lanes(unsigned window);
void perf_close_lanes(void);
/* Gives the slot the contents of the next outgoing message. */
void perf_fill_slot(const struct perf_slot *slot);

/* The loops, and what some of them need before and after. */
perf_loop_fn perf_ping_pong, perf_stream, perf_burst, perf_rpc, perf_match, perf_probe,
    perf_wake_up, perf_rma, perf_connect;
void perf_open_am(void);
bool perf_rpc_is_latency_bound(const struct perf_result *result);
void perf_open_rma(void);
void perf_close_rma(void);
void perf_open_listener(void);
void perf_close_listener(void);
void perf_open_idle_peers(const void *address);
void perf_close_idle_peers(void);

static inline void perf_wait(const struct perf_slot *slot)
{
    while (slot->busy)
        ucp.worker_progress(session.worker);
}

static inline void perf_wait_all(const struct perf_lane *lane)
{
    for (const struct perf_slot *slot = lane->slots; slot < lane->end; slot++)
        perf_wait(slot);
}

/* The slot was marked busy before the call, because its callback may run inside it. */
static inline void perf_posted(struct perf_slot *slot, ucs_status_ptr_t request)
{
    if (!request)
        slot->busy = false;
    else if (UCS_PTR_IS_ERR(request))
        perf_expect(UCS_PTR_STATUS(request), "posting an operation");
}

static inline void perf_verify_slot(const struct perf_slot *slot)
{
    perf_verify(slot->data, session.in.size, session.in.sequence++);
}

#endif
