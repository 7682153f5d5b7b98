/* Put, get and fetch-and-add from rank 0. Rank 1 only calls progress, which emulated ones need. */
#include "tools/perf/worker/session.h"

#include <inttypes.h>
#include <string.h>

static ucp_rkey_h key;
static uint64_t remote_base; /* of the target's lane, which is laid out as the one here */
static uint64_t additions;

/* On either rank. Gets read the target's outgoing buffers; the others write its incoming ones. */
static const struct perf_lane *target_lane(void)
{
    return run.c->loop == PERF_GET ? &session.out : &session.in;
}

void perf_open_rma(void)
{
    const struct perf_lane *lane = target_lane();
    void *packed;
    size_t length;

    if (run.c->loop == PERF_FETCH_ADD) {
        memset(lane->slots->data, 0, sizeof(uint64_t));
        for (struct perf_slot *slot = lane->slots; slot < lane->end; slot++) {
            slot->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
            slot->param.datatype = ucp_dt_make_contig(sizeof(uint64_t));
            slot->param.reply_buffer = slot->data;
        }
    }
    memcpy(&remote_base, perf_share(&lane->memory, sizeof(lane->memory), 1)->data,
           sizeof(remote_base));
    perf_expect(ucp.rkey_pack(session.context, lane->handle, &packed, &length), "ucp_rkey_pack");

    const struct perf_frame *shared = perf_share(packed, length, 1);

    ucp.rkey_buffer_release(packed);
    if (run.leads)
        perf_expect(ucp.ep_rkey_unpack(session.ep, shared->data, &key), "ucp_ep_rkey_unpack");
}

void perf_close_rma(void)
{
    if (key)
        ucp.rkey_destroy(key);
}

static inline __attribute__((always_inline)) void
issue(enum perf_loop loop, const struct perf_lane *lane, uint64_t count)
{
    static const ucp_request_param_t plain;
    static const uint64_t one = 1;
    const uint64_t shift = remote_base - (uintptr_t)lane->memory;

    for (; count > 0; count -= run.job.window) {
        for (struct perf_slot *slot = lane->slots; slot < lane->end; slot++) {
            uint64_t address = (uintptr_t)slot->data + shift;

            perf_wait(slot);
            slot->busy = true;
            if (loop == PERF_PUT)
                perf_posted(slot, ucp.put_nbx(session.ep, slot->data, slot->count, address, key,
                                              &slot->param));
            else if (loop == PERF_GET)
                perf_posted(slot, ucp.get_nbx(session.ep, slot->data, slot->count, address, key,
                                              &slot->param));
            else
                perf_posted(slot, ucp.atomic_op_nbx(session.ep, UCP_ATOMIC_OP_ADD, &one, 1,
                                                    remote_base, key, &slot->param));
        }
        if (loop == PERF_PUT)
            perf_expect(perf_complete(session.worker, ucp.ep_flush_nbx(session.ep, &plain)),
                        "ucp_ep_flush_nbx");
    }
    perf_wait_all(lane);
}

/* The counter holds the number of additions, and each has fetched one of its earlier values. */
static void verify_additions(void)
{
    uint64_t window = run.job.window, got = 0, wanted = additions + window;

    if (run.leads) {
        wanted = window * additions + window * (window - 1) / 2;
        for (const struct perf_slot *slot = session.in.slots; slot < session.in.end; slot++)
            got += *(const uint64_t *)slot->data;
    } else {
        got = *(const uint64_t *)session.in.slots->data;
    }
    if (got != wanted)
        perf_fail("wrong data: %s %" PRIu64 ", not %" PRIu64,
                  run.leads ? "the fetched values add up to" : "the counter is", got, wanted);
    additions += window;
}

static void transfer(uint64_t count)
{
    if (!run.leads) {
        perf_signal();
        perf_await_signal();
        return;
    }
    perf_await_signal();
    if (run.c->loop == PERF_PUT)
        issue(PERF_PUT, &session.out, count);
    else if (run.c->loop == PERF_GET)
        issue(PERF_GET, &session.in, count);
    else
        issue(PERF_FETCH_ADD, &session.in, count);
    perf_signal();
}

void perf_rma(uint64_t count)
{
    const bool is_source = run.leads == (run.c->loop == PERF_PUT);

    if (!(run.flags & PERF_CHECK)) {
        transfer(count);
        return;
    }
    /* The ranks meet after each window, to look at it before the next overwrites it. */
    for (; count > 0; count -= run.job.window) {
        for (unsigned i = 0; is_source && i < run.job.window; i++)
            perf_fill_slot(&session.out.slots[i]);
        transfer(run.job.window);
        if (run.c->loop == PERF_FETCH_ADD)
            verify_additions();
        else
            for (unsigned i = 0; !is_source && i < run.job.window; i++)
                perf_verify_slot(&session.in.slots[i]);
    }
}
