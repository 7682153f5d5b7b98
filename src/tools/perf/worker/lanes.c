/* Prepares buffers and request parameters, so that the timed loops only make calls. */
#include "tools/perf/worker/session.h"

#include <stdlib.h>
#include <string.h>

enum {
    CACHE_LINE = 64,
    PIECE = 64, /* of a gathered message; as much again is skipped after each */
    REPLY_SIZE = 32,
    HANDLE_THRESHOLD = 1024, /* smaller messages are copied, and a handle only costs time */
};

static void on_done(void *request, ucs_status_t status, void *user_data)
{
    if (status != UCS_OK)
        perf_expect(status, "completing an operation");
    ((struct perf_slot *)user_data)->busy = false;
    ucp.request_free(request);
}

static void on_stream_received(void *request, ucs_status_t status, size_t length, void *user_data)
{
    if (status == UCS_OK && length != session.in.size)
        perf_fail("wrong length: received %zu bytes, not %zu", length, session.in.size);
    on_done(request, status, user_data);
}

static void on_tag_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                            void *user_data)
{
    on_stream_received(request, status, info->length, user_data);
}

/* A generic datatype whose packed form is the buffer itself, which leaves the library's cost. */
static void *start_pack(void *context, const void *buffer, size_t count)
{
    (void)context, (void)count;
    return (void *)buffer;
}

static void *start_unpack(void *context, void *buffer, size_t count)
{
    return start_pack(context, buffer, count);
}

static size_t packed_size(void *state)
{
    (void)state;
    return run.job.size;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    size_t length = run.job.size - offset < room ? run.job.size - offset : room;

    memcpy(to, (char *)state + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    if (length)
        memcpy((char *)state + offset, from, length);
    return UCS_OK;
}

static void finish(void *state)
{
    (void)state;
}

static bool is_one_sided(void)
{
    return run.c->loop == PERF_PUT || run.c->loop == PERF_GET || run.c->loop == PERF_FETCH_ADD;
}

static void map_memory(struct perf_lane *lane, size_t length)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = length,
    };
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};

    if (run.flags & PERF_ALLOCATE)
        params.flags = UCP_MEM_MAP_ALLOCATE;
    else
        params.address = lane->memory = perf_allocate(length);
    if (!params.flags && !is_one_sided() && lane->size < HANDLE_THRESHOLD)
        return;
    perf_expect(ucp.mem_map(session.context, &params, &lane->handle), "ucp_mem_map");
    if (params.flags) {
        perf_expect(ucp.mem_query(lane->handle, &mapped), "ucp_mem_query");
        lane->memory = mapped.address;
    }
}

/* Points the slots at lists of pieces. */
static void scatter(struct perf_lane *lane, size_t buffers)
{
    size_t count = (lane->size + PIECE - 1) / PIECE, length = buffers * count * 2 * PIECE;

    lane->pieces = memset(perf_allocate(length + run.job.offset), 1, length + run.job.offset);
    lane->iov = perf_allocate(buffers * count * sizeof(*lane->iov));
    for (size_t i = 0; i < buffers * count; i++) {
        size_t left = lane->size - i % count * PIECE;

        lane->iov[i] = (ucp_dt_iov_t){.buffer = lane->pieces + run.job.offset + i * 2 * PIECE,
                                      .length = left < PIECE ? left : PIECE};
    }
    for (struct perf_slot *slot = lane->slots; slot < lane->end; slot++) {
        slot->buffer = lane->iov + (size_t)(slot - lane->slots) % buffers * count;
        slot->count = count;
    }
}

static void open_lane(struct perf_lane *lane, size_t size, unsigned window,
                      ucp_request_param_t param)
{
    size_t buffers = run.flags & (PERF_CHECK | PERF_DISTINCT) ? window : 1;
    size_t offset = run.c->loop == PERF_FETCH_ADD ? 0 : run.job.offset;
    size_t stride = ((offset + size) / CACHE_LINE + 1) * CACHE_LINE;

    lane->size = size;
    map_memory(lane, buffers * stride);
    /* Untouched pages would all be the one page of zeros, which is always in the cache. */
    if (lane == &session.out)
        memset(lane->memory, 1, buffers * stride);

    param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    if (param.datatype) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    } else if (size >= HANDLE_THRESHOLD) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        param.memh = lane->handle;
    }
    lane->slots = perf_allocate(window * sizeof(*lane->slots));
    lane->end = lane->slots + window;
    for (unsigned i = 0; i < window; i++) {
        char *data = lane->memory + i % buffers * stride + offset;

        param.user_data = &lane->slots[i];
        lane->slots[i] =
            (struct perf_slot){.buffer = data, .count = size, .data = data, .param = param};
    }
    if (param.datatype == ucp_dt_make_iov())
        scatter(lane, buffers);
}

void perf_open_lanes(unsigned window)
{
    static const ucp_generic_dt_ops_t generic = {start_pack, start_unpack, packed_size,
                                                 pack,       unpack,       finish};
    ucp_request_param_t out = {.cb.send = on_done}, in = {.cb.recv = on_tag_received};
    bool rpc = run.c->loop == PERF_RPC;

    if (is_one_sided())
        in.cb.send = on_done;
    if (run.flags & PERF_STREAM_API) {
        if (run.job.size == 0)
            perf_fail("a stream has no empty messages");
        in.cb.recv_stream = on_stream_received;
        in.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
        in.flags = UCP_STREAM_RECV_FLAG_WAITALL;
    }
    /* Tells UCX to choose its protocols for throughput, as its own benchmark does. */
    if (window > 1) {
        out.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
        in.op_attr_mask |= run.c->loop == PERF_GET ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0;
    }
    if (run.flags & PERF_IOV)
        out.datatype = ucp_dt_make_iov();
    if (run.flags & PERF_GENERIC) {
        perf_expect(ucp.dt_create_generic(&generic, NULL, &session.generic),
                    "ucp_dt_create_generic");
        out.datatype = in.datatype = session.generic;
    }
    open_lane(&session.out, rpc && !run.leads ? REPLY_SIZE : run.job.size, window, out);
    open_lane(&session.in, rpc && run.leads ? REPLY_SIZE : run.job.size, window, in);
}

static void close_lane(const struct perf_lane *lane)
{
    if (lane->handle)
        perf_expect(ucp.mem_unmap(session.context, lane->handle), "ucp_mem_unmap");
    if (!(run.flags & PERF_ALLOCATE))
        free(lane->memory);
    free(lane->pieces);
    free(lane->iov);
    free(lane->slots);
}

void perf_close_lanes(void)
{
    close_lane(&session.out);
    close_lane(&session.in);
    if (session.generic)
        ucp.dt_destroy(session.generic);
}

void perf_fill_slot(const struct perf_slot *slot)
{
    const ucp_dt_iov_t *iov = slot->buffer;

    perf_fill(slot->data, session.out.size, session.out.sequence++);
    for (size_t i = 0; (run.flags & PERF_IOV) && i < slot->count; i++)
        memcpy(iov[i].buffer, slot->data + i * PIECE, iov[i].length);
}
