/* The loops that send and receive: tags, active messages and streams. */
#include "tools/perf/worker/session.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum {
    AM_ID = 0,
    FALL_ASLEEP_NS = 100000,
    UNLOADED_REQUESTS = 33,
    VARIANTS = PERF_AM | PERF_STREAM_API | PERF_CHECK,
};

/* The steps below take the flags as an argument, so that the fastest loops can be compiled with
 * them constant and test nothing per message. */
#define STEP static inline __attribute__((always_inline))

static uint64_t am_arrived, am_awaited;

STEP void post_send(uint32_t flags, struct perf_slot *slot, ucp_tag_t tag)
{
    if (flags & PERF_CHECK) {
        slot->am_header = session.out.sequence;
        perf_fill_slot(slot);
    }
    slot->busy = true;
    if (flags & PERF_AM)
        perf_posted(slot, ucp.am_send_nbx(session.ep, AM_ID, &slot->am_header,
                                          flags & PERF_CHECK ? sizeof(slot->am_header) : 0,
                                          slot->buffer, slot->count, &slot->param));
    else if (flags & PERF_STREAM_API)
        perf_posted(slot, ucp.stream_send_nbx(session.ep, slot->buffer, slot->count, &slot->param));
    else
        perf_posted(slot,
                    ucp.tag_send_nbx(session.ep, slot->buffer, slot->count, tag, &slot->param));
}

STEP void post_tag_receive(struct perf_slot *slot, ucp_tag_t tag, ucp_tag_t mask)
{
    slot->busy = true;
    perf_posted(
        slot, ucp.tag_recv_nbx(session.worker, slot->buffer, slot->count, tag, mask, &slot->param));
}

STEP void post_receive(uint32_t flags, struct perf_slot *slot)
{
    size_t length;

    if (flags & PERF_STREAM_API) {
        slot->busy = true;
        perf_posted(slot, ucp.stream_recv_nbx(session.ep, slot->buffer, slot->count, &length,
                                              &slot->param));
    } else if (!(flags & PERF_AM)) {
        post_tag_receive(slot, PERF_TAG_DATA, PERF_MASK_EXACT);
    }
}

STEP void finish_receive(uint32_t flags, const struct perf_slot *slot)
{
    if (flags & PERF_AM) {
        for (am_awaited++; am_arrived < am_awaited;)
            ucp.worker_progress(session.worker);
        return;
    }
    perf_wait(slot);
    if (flags & PERF_CHECK)
        perf_verify_slot(slot);
}

/* A checked message that comes by rendezvous. Nothing limits how many are under way. */
struct landing {
    uint64_t message;
    char data[];
};

static void on_am_landed(void *request, ucs_status_t status, size_t length, void *user_data)
{
    struct landing *landing = user_data;

    (void)length;
    perf_expect(status, "receiving an active message");
    if (landing) {
        perf_verify(landing->data, run.job.size, landing->message);
        free(landing);
    }
    am_arrived++;
    if (request)
        ucp.request_free(request);
}

static void fetch_am(void *descriptor, const struct perf_slot *slot, uint64_t message)
{
    ucp_request_param_t param = slot->param;
    struct landing *landing = NULL;

    if (run.flags & PERF_CHECK) {
        landing = perf_allocate(sizeof(*landing) + slot->count);
        landing->message = message;
        param.op_attr_mask &= ~UCP_OP_ATTR_FIELD_MEMH;
    }
    param.cb.recv_am = on_am_landed;
    param.user_data = landing;

    ucs_status_ptr_t request = ucp.am_recv_data_nbx(
        session.worker, descriptor, landing ? landing->data : slot->data, slot->count, &param);

    if (!UCS_PTR_IS_PTR(request))
        on_am_landed(NULL, UCS_PTR_STATUS(request), 0, landing);
}

static ucs_status_t on_am(void *arg, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    static struct perf_slot *slot;
    uint64_t message = 0;

    (void)arg;
    if (length != run.job.size)
        perf_fail("wrong length: received %zu bytes, not %u", length, run.job.size);
    if (header_length == sizeof(message))
        memcpy(&message, header, sizeof(message));
    if (!slot || ++slot == session.in.end)
        slot = session.in.slots;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        fetch_am(data, slot, message);
        return UCS_INPROGRESS;
    }
    /* The data ends in the caller's buffer, as it does with tags. */
    if (length && (run.flags & PERF_CHECK))
        perf_verify(data, length, message);
    else if (length)
        memcpy(slot->data, data, length);
    am_arrived++;
    return UCS_OK;
}

void perf_open_am(void)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = AM_ID,
        .cb = on_am,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
    };

    perf_expect(ucp.worker_set_am_recv_handler(session.worker, &handler),
                "ucp_worker_set_am_recv_handler");
}

/* With more than two ranks the message goes round the ring. The receive is posted and the clock
 * is read while the message is under way, so neither adds to the round trip. */
void perf_ping_pong(uint64_t count)
{
    struct perf_slot *out = session.out.slots, *in = session.in.slots;
    const uint32_t flags = run.flags;

    for (uint64_t i = 0, before = 0; i < count; i++) {
        if (!run.leads) {
            post_receive(flags, in);
            finish_receive(flags, in);
        }
        perf_wait(out);
        post_send(flags, out, PERF_TAG_DATA);
        if (run.leads) {
            post_receive(flags, in);
            before = perf_sample_since(before);
            finish_receive(flags, in);
        }
    }
    perf_wait(out);
}

/* Keeps a window of receives posted and at most a window of sends incomplete. */
STEP void stream(uint32_t flags, bool sends, bool receives, uint64_t count)
{
    struct perf_slot *const out = session.out.slots, *const in = session.in.slots;
    const uint32_t window = run.job.window;

    for (uint32_t i = 0; receives && i < window; i++)
        post_receive(flags, &in[i]);
    for (; count > 0; count -= window) {
        for (uint32_t i = 0; sends && i < window; i++) {
            perf_wait(&out[i]);
            post_send(flags, &out[i], PERF_TAG_DATA);
        }
        for (uint32_t i = 0; receives && i < window; i++) {
            finish_receive(flags, &in[i]);
            if (count > window)
                post_receive(flags, &in[i]);
        }
    }
    perf_wait_all(&session.out);
}

void perf_stream(uint64_t count)
{
    const uint32_t flags = run.flags & VARIANTS;

    if (run.flags & PERF_BOTH_WAYS)
        stream(flags, true, true, count);
    else if (flags == 0 && run.leads)
        stream(0, true, false, count);
    else if (flags == 0)
        stream(0, false, true, count);
    else if (flags == PERF_AM && run.leads)
        stream(PERF_AM, true, false, count);
    else
        stream(flags, run.leads, !run.leads, count);
    (run.leads ? perf_await_signal : perf_signal)();
}

void perf_burst(uint64_t count)
{
    for (; count > 0; count -= run.job.window)
        perf_stream(run.job.window);
}

static void rpc(uint32_t window, uint64_t count)
{
    const uint32_t flags = run.flags & PERF_CHECK;

    /* Each pass ends the exchange that used a slot, and begins the next one there. */
    for (uint64_t n = 0, i = 0; n < count + window; n++, i = i + 1 < window ? i + 1 : 0) {
        struct perf_slot *out = &session.out.slots[i], *in = &session.in.slots[i];

        if (n >= window) {
            finish_receive(flags, in);
            perf_wait(out);
            if (!run.leads)
                post_send(flags, out, PERF_TAG_DATA);
        }
        if (run.leads)
            in->started_ns = perf_sample_since(n >= window ? in->started_ns : 0);
        if (n < count) {
            post_receive(flags, in);
            if (run.leads)
                post_send(flags, out, PERF_TAG_DATA);
        }
    }
    perf_wait_all(&session.out);
}

void perf_rpc(uint64_t count)
{
    rpc(run.job.window, count);
}

/* If requests take hardly longer than one alone does, they are not queueing for anything, and
 * more of them in flight would raise the throughput. */
bool perf_rpc_is_latency_bound(const struct perf_result *result)
{
    run.sample_count = 0;
    rpc(1, UNLOADED_REQUESTS);
    return run.job.window == 1 || result->percentile_ns[0] < 1.5 * perf_sample_quantile(0.5);
}

void perf_match(uint64_t count)
{
    const uint32_t flags = run.flags & PERF_CHECK, depth = run.job.window;

    for (; count > 0; count -= depth) {
        if (run.leads) {
            perf_await_signal();
            for (uint32_t i = depth; i-- > 0;)
                post_send(flags, &session.out.slots[i], PERF_TAG(i, 1));
            perf_wait_all(&session.out);
        } else {
            for (uint32_t i = 0; i < depth; i++)
                post_tag_receive(&session.in.slots[i], PERF_TAG(i, 1), PERF_MASK_ANY_SOURCE);
            perf_signal();
            for (uint32_t i = depth; i-- > 0;)
                finish_receive(flags, &session.in.slots[i]);
        }
    }
    (run.leads ? perf_await_signal : perf_signal)();
}

static void probe_last_first(uint32_t depth)
{
    for (uint32_t i = depth; i-- > 0;) {
        struct perf_slot *slot = &session.in.slots[i];
        ucp_tag_recv_info_t info;
        ucp_tag_message_h message =
            ucp.tag_probe_nb(session.worker, PERF_TAG(i, 1), PERF_MASK_ANY_SOURCE, 1, &info);

        if (!message)
            perf_fail("message %u was overtaken by a later one, or lost", i);
        slot->busy = true;
        perf_posted(slot, ucp.tag_msg_recv_nbx(session.worker, slot->buffer, slot->count, message,
                                               &slot->param));
    }
}

void perf_probe(uint64_t count)
{
    const uint32_t flags = run.flags & PERF_CHECK, depth = run.job.window;

    for (; count > 0; count -= depth) {
        if (run.leads) {
            for (uint32_t i = 0; i < depth; i++)
                post_send(flags, &session.out.slots[i], PERF_TAG(i, 1));
            perf_signal();
            perf_wait_all(&session.out);
            perf_await_signal();
        } else {
            perf_await_signal();
            probe_last_first(depth);
            for (uint32_t i = 0; i < depth; i++)
                finish_receive(flags, &session.in.slots[i]);
            perf_signal();
        }
    }
}

static void sleep_until_done(const struct perf_slot *slot)
{
    struct pollfd event = {.events = POLLIN};

    perf_expect(ucp.worker_get_efd(session.worker, &event.fd), "ucp_worker_get_efd");
    while (slot->busy) {
        if (ucp.worker_progress(session.worker) || !slot->busy)
            continue;

        ucs_status_t status = ucp.worker_arm(session.worker);

        if (status != UCS_ERR_BUSY) {
            perf_expect(status, "ucp_worker_arm");
            poll(&event, 1, -1);
        }
    }
}

void perf_wake_up(uint64_t count)
{
    struct perf_slot *out = session.out.slots, *in = session.in.slots;
    const uint32_t flags = run.flags & PERF_CHECK;

    for (; count > 0; count--) {
        uint64_t paused = perf_now_ns(), start = paused;

        post_receive(flags, in);
        if (run.leads) {
            while ((start = perf_now_ns()) < paused + FALL_ASLEEP_NS)
                ucp.worker_progress(session.worker);
            run.untimed_ns += start - paused;
            post_send(flags, out, PERF_TAG_DATA);
            finish_receive(flags, in);
            perf_sample_since(start);
        } else {
            sleep_until_done(in);
            finish_receive(flags, in);
            post_send(flags, out, PERF_TAG_DATA);
        }
        perf_wait(out);
    }
}
