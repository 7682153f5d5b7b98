/* For targets whose input is a series of steps: the application's steps, and the making of seeds.
 */
#ifndef TEST_FUZZ_APPLICATION_H
#define TEST_FUZZ_APPLICATION_H

#include "worker.h"

enum {
    REGION = 4096,
    REQUESTS = 32,
};

/* Below the worker's own; one changed bit makes it the other that leads. */
#define PEER ((uint64_t)1 << 62)

/* Those below are messages from the peer, and each target has more above. */
enum call {
    LEAVE = UCT_TYPES, /* or come back: the application computes */
    SEND,
    RECEIVE,
    READ_STREAM,
    PUT,
    GET,
    ADD_ONE,
    FLUSH,
    CLOSE,
    CALLS
};

struct __attribute__((packed)) step {
    uint8_t action, link;
    uint16_t length; /* of the payload that follows */
    uint64_t word;
};

static struct ucp_worker *worker;
static struct ucp_mem *region;
static struct ucp_ep *handle;
static unsigned request_count;
static struct {
    void *request, *buffer;
} requests[REQUESTS];

static void *new_buffer(size_t length)
{
    return requests[request_count].buffer = calloc(1, length);
}

static void track(ucs_status_ptr_t result)
{
    requests[request_count++].request = UCS_PTR_IS_PTR(result) ? result : NULL;
}

static ucs_status_t on_am(void *unused, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    const bool offered = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    void *copy = malloc(header_length + (offered ? 0 : length));

    (void)unused;
    ucs_copy(copy, header, header_length);
    ucs_copy(copy, data, offered ? 0 : length);
    free(copy);
    if (offered && request_count < REQUESTS)
        track(ucp_am_recv_data_nbx(worker, data, new_buffer(REGION), REGION,
                                   &(ucp_request_param_t){0}));
    return UCS_OK;
}

static void start_application(void)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = on_am};

    worker = fuzz_worker("self");
    worker->host.uid = 2 * PEER;
    region = region ? region : fuzz_map(worker->context, calloc(1, REGION), REGION);
    handle = NULL;
    ucp_worker_set_am_recv_handler(worker, &handler);
}

/* The application uses the first endpoint that a peer dials. */
static void claim(struct ucp_ep *ep)
{
    if (handle || ep->flags & UCP_EP_CLOSED)
        return;
    handle = ep;
    handle->flags |= UCP_EP_CLAIMED;
    ucp_ep_expose(handle);
}

static void call(const struct step *step)
{
    static const uint64_t one = 1;
    static struct ucp_rkey *key;
    const ucp_request_param_t plain = {0};
    const size_t length = step->word % (2 * REGION);
    void *buffer = new_buffer(step->action == ADD_ONE ? sizeof(one) : length);
    const ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE |
                                                       UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                       .datatype = ucp_dt_make_contig(sizeof(one)),
                                       .reply_buffer = buffer};

    if (!key) {
        key = ucp_rkey_new(&(struct ucp_packed_key){0}, 1);
        key->length = UINT32_MAX;
        key->access = UCT_REMOTE_READ | UCT_REMOTE_WRITE;
    }
    if (step->action == RECEIVE) {
        track(ucp_tag_recv_nbx(worker, buffer, length, 0, 0, &plain));
    } else if (!handle) {
        track(NULL);
    } else if (step->action == SEND) {
        track(ucp_tag_send_nbx(handle, buffer, length, 0, &plain));
    } else if (step->action == READ_STREAM) {
        track(ucp_stream_recv_nbx(handle, buffer, length, &(size_t){0}, &plain));
    } else if (step->action == PUT) {
        track(ucp_put_nbx(handle, buffer, length, 0, key, &plain));
    } else if (step->action == GET) {
        track(ucp_get_nbx(handle, buffer, length, 0, key, &plain));
    } else if (step->action == ADD_ONE) {
        track(ucp_atomic_op_nbx(handle, UCP_ATOMIC_OP_ADD, &one, 1, 0, key, &fetch));
    } else if (step->action == FLUSH) {
        track(ucp_ep_flush_nbx(handle, &plain));
    } else {
        track(ucp_ep_close_nb(handle, length % 2));
        handle = NULL;
    }
}

/* Turns a message's fields, which the input gives relative to the one region, into real ones. */
static void prepare_message(struct step *step, uint64_t *payload)
{
    if (step->action == UCP_MSG_PUT || step->action == UCP_MSG_GET ||
        step->action == UCP_MSG_ATOMIC) {
        step->word ^= region->region;
        if (step->length >= sizeof(*payload))
            *payload += (uintptr_t)region->address;
    }
    /* A long message takes its memory at once, and libFuzzer refuses more than 2 GB. */
    if (step->action == UCP_MSG_LONG && step->length == sizeof(struct ucp_long) &&
        payload[1] <= (uint64_t)1 << 40)
        payload[1] %= 1 << 20;
    if (step->action == UCP_MSG_INTRO)
        fuzz_seal_address((struct ucp_address *)payload, step->length);
}

/* `take_step` does the actions that are not calls. Each step ends with a poll, unless its link says
 * no. */
static void take_steps(const uint8_t *data, size_t size, unsigned actions, size_t longest,
                       void (*take_step)(struct step step, const uint8_t *payload))
{
    while (size) {
        struct step step;

        fuzz_take(&step, sizeof(step), &data, &size);
        step.action %= actions;
        step.length = MIN(MIN(step.length, longest), size);
        if (step.action < LEAVE || step.action >= CALLS)
            take_step(step, data);
        else if (step.action == LEAVE)
            ucp_worker_set_background(worker, !worker->background);
        else if (request_count < REQUESTS && !worker->background)
            call(&step);
        if (worker->background)
            ucp_worker_poll(worker, false);
        else if (step.link < 0x80 || step.action == LEAVE)
            ucp_worker_progress(worker);
        data += step.length;
        size -= step.length;
    }
}

static void stop(struct ucp_ep *ep)
{
    ucp_ep_stop(ep, UCS_ERR_CANCELED);
}

static void end_application(void)
{
    ucp_worker_set_background(worker, false);
    ucp_worker_each_ep(worker, stop);
    while (ucp_worker_progress(worker))
        continue;
    while (request_count) {
        void *request = requests[--request_count].request;

        if (request) {
            ucp_request_cancel(worker, request);
            fuzz_check(ucp_request_check_status(request) != UCS_INPROGRESS, "each request to end");
            ucp_request_free(request);
        }
        free(requests[request_count].buffer);
    }
    ucp_worker_destroy(worker);
}

/* Seeds */

static uint8_t *end;

static void add(unsigned action, unsigned link, uint64_t word, const void *payload, size_t length)
{
    end = mempcpy(end, &(struct step){action, link, length, word}, sizeof(struct step));
    if (length)
        memcpy(end, payload, length);
    end += length;
}

#endif
