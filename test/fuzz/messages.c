/*
 * Hellos and every UCP message, from a peer on make-believe links. The input is a series of steps:
 * a message, or something that a link or the application does. At the end, every request must end.
 */
#include "worker.h"

enum {
    MAX_MESSAGE = 1024,
    REGION = 4096,
    LINKS = 4,
    REQUESTS = 32,
};

/* Below the worker's own; one changed bit makes it the other that leads. */
#define PEER ((uint64_t)1 << 62)

enum action {
    DIAL = UCT_TYPES, /* the payload is a hello */
    BREAK,
    CLOG,  /* or unclog */
    LEAVE, /* or come back: the application computes */
    SEND,
    RECEIVE,
    READ_STREAM,
    GET,
    FLUSH,
    CLOSE,
    ACTIONS
};

struct __attribute__((packed)) step {
    uint8_t action, link;
    uint16_t length; /* of the payload that follows */
    uint64_t word;
};

static struct ucp_worker *worker;
static struct ucp_mem *region;
static struct uct_link links[LINKS]; /* in use while it has an owner */
static struct ucp_ep *handle;
static bool clogged;
static unsigned request_count;
static struct {
    void *request, *buffer;
} requests[REQUESTS];

static void *reserve(struct uct_link *link, size_t length)
{
    static uint64_t room[MAX_MESSAGE / sizeof(uint64_t)];

    fuzz_check(link->owner && length <= MAX_MESSAGE, "a message that fits a living link");
    return clogged || link->status != UCS_OK ? NULL : room;
}

static void commit(struct uct_link *link, unsigned type, uint64_t word, size_t length)
{
    (void)link, (void)type, (void)word, (void)length;
}

static bool transmit(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                     size_t length)
{
    void *room = reserve(link, length);

    (void)type, (void)word;
    if (room)
        ucs_copy(room, data, length);
    return room;
}

static void disconnect(struct uct_link *link, ucs_status_t status)
{
    (void)status;
    fuzz_check(link->owner, "one disconnect");
    link->owner = NULL;
}

static const struct uct_transport transport = {.send = transmit,
                                               .reserve = reserve,
                                               .commit = commit,
                                               .disconnect = disconnect,
                                               .id = UCT_TCP};
static struct uct_device device = {.transport = &transport, .name = "fuzz"};
static struct uct_iface iface;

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

static void dial(struct uct_link *link, const uint8_t *data, size_t size)
{
    struct ucp_hello hello;

    fuzz_take(&hello, sizeof(hello), &data, &size);
    hello.secret ^= worker->secret;
    uct_link_init(link, &iface, NULL);
    link->max_message = MAX_MESSAGE;
    if (worker->host.accept(link, (const uint8_t *)&hello) != UCS_OK || handle)
        return;
    handle = link->owner;
    handle->flags |= UCP_EP_CLAIMED;
    ucp_ep_expose(handle);
}

/* Remote access is given relative to the one region. */
static void deliver(struct uct_link *link, struct step step, const uint8_t *data)
{
    uint64_t *payload = memcpy(malloc(step.length), data, step.length);

    if (step.action == UCP_MSG_PUT || step.action == UCP_MSG_GET || step.action == UCP_MSG_ATOMIC) {
        step.word ^= region->region;
        if (step.length >= sizeof(*payload))
            *payload += (uintptr_t)region->address;
    }
    /* A long message takes its memory at once, and libFuzzer refuses more than 2 GB. */
    if (step.action == UCP_MSG_LONG && step.length == sizeof(struct ucp_long) &&
        payload[1] <= (uint64_t)1 << 40)
        payload[1] %= 1 << 20;
    if (step.action == UCP_MSG_INTRO)
        fuzz_seal_address((struct ucp_address *)payload, step.length);
    worker->polling = true;
    uct_deliver(&worker->host, link, step.action, step.word, payload, step.length);
    ucp_regions_release(worker);
    worker->polling = false;
    free(payload);
}

static void call(const struct step *step)
{
    static struct ucp_rkey key = {.length = UINT32_MAX, .access = UCT_REMOTE_READ, .references = 1};
    const ucp_request_param_t plain = {0};
    const size_t length = step->word % (2 * REGION);
    void *buffer = new_buffer(length);

    if (step->action == RECEIVE) {
        track(ucp_tag_recv_nbx(worker, buffer, length, 0, 0, &plain));
    } else if (!handle) {
        track(NULL);
    } else if (step->action == SEND) {
        track(ucp_tag_send_nbx(handle, buffer, length, 0, &plain));
    } else if (step->action == READ_STREAM) {
        track(ucp_stream_recv_nbx(handle, buffer, length, &(size_t){0}, &plain));
    } else if (step->action == GET) {
        track(ucp_get_nbx(handle, buffer, length, 0, &key, &plain));
    } else if (step->action == FLUSH) {
        track(ucp_ep_flush_nbx(handle, &plain));
    } else {
        track(ucp_ep_close_nb(handle, length % 2));
        handle = NULL;
    }
}

static void take_step(struct step step, const uint8_t *payload)
{
    struct uct_link *link = &links[step.link % LINKS];
    const bool is_up = link->owner && link->status == UCS_OK;

    if (step.action < UCT_TYPES && is_up)
        deliver(link, step, payload);
    else if (step.action == DIAL && !link->owner)
        dial(link, payload, step.length);
    else if (step.action == BREAK && is_up)
        worker->host.failed(link, UCS_ERR_CONNECTION_RESET, "it broke");
    else if (step.action == CLOG)
        clogged = !clogged;
    else if (step.action == LEAVE)
        ucp_worker_set_background(worker, !worker->background);
    else if (step.action >= SEND && request_count < REQUESTS && !worker->background)
        call(&step);
    if (worker->background)
        ucp_worker_poll(worker, false);
    else if (step.link < 0x80 || step.action == LEAVE)
        ucp_worker_progress(worker);
}

static void stop(struct ucp_ep *ep)
{
    ucp_ep_stop(ep, UCS_ERR_CANCELED);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = on_am};

    worker = fuzz_worker("self");
    worker->host.uid = 2 * PEER;
    region = region ? region : fuzz_map(worker->context, calloc(1, REGION), REGION);
    handle = NULL;
    clogged = false;
    uct_iface_init(&iface, &device, &worker->host);
    ucp_worker_set_am_recv_handler(worker, &handler);
    while (size) {
        struct step step;

        fuzz_take(&step, sizeof(step), &data, &size);
        step.action %= ACTIONS;
        step.length = MIN(MIN(step.length, MAX_MESSAGE), size);
        take_step(step, data);
        data += step.length;
        size -= step.length;
    }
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
    return 0;
}

static uint8_t *end;

static void add(unsigned action, unsigned link, uint64_t word, const void *payload, size_t length)
{
    end = mempcpy(end, &(struct step){action, link, length, word}, sizeof(struct step));
    ucs_copy(end, payload, length);
    end += length;
}

#define ADD(action, word, ...) add(action, 0, word, &(__VA_ARGS__), sizeof(__VA_ARGS__))
/* The id of the nth request to await an answer, while each is answered before the next. */
#define ID(n) ((uint64_t)(n) << 32)

static void add_hello(unsigned link, enum ucp_link_role role)
{
    add(DIAL, link, 0, &(struct ucp_hello){UCP_HELLO_MAGIC, UCP_WIRE_VERSION, role, 0, 0, PEER, 0},
        sizeof(struct ucp_hello));
}

static void add_two_sided(void)
{
    add(UCP_MSG_TAG, 0, 1, "8 bytes", 8);
    add(RECEIVE, 0, 100, NULL, 0);
    add(RECEIVE, 0, 100, NULL, 0);
    ADD(UCP_MSG_TAG_OFFER, 1, (struct ucp_offer){.id = 1, .length = 8});
    add(UCP_MSG_DATA, 0, ID(1), "8 bytes", 8);
    ADD(UCP_MSG_AM_OFFER, 0, (struct ucp_offer){.id = 2, .length = 8});
    add(UCP_MSG_DATA, 0, ID(2), "8 bytes", 8);
    add(SEND, 0, 3000, NULL, 0);
    ADD(UCP_MSG_PULL, ID(3), (struct ucp_pull){.id = 1});
    add(READ_STREAM, 0, 4, NULL, 0);
    add(UCP_MSG_STREAM, 0, 0, "8 bytes", 8);
    ADD(UCP_MSG_LONG, ID(8), (struct ucp_long){UCP_MSG_AM, 16});
    add(UCP_MSG_LONG_PART, 0, 0, "header. 8 bytes", 16);
    add(CLOSE, 0, 1, NULL, 0);
    add(UCP_MSG_BYE, 0, UCP_BYE_CLOSED, NULL, 0);
}

static void add_one_sided(void)
{
    add(GET, 0, 8, NULL, 0);
    add(LEAVE, 0, 0, NULL, 0);
    add(UCP_MSG_DATA, 0, ID(1), "8 bytes", 8);
    add(UCP_MSG_TAG, 0, 1, "8 bytes", 8);
    ADD(UCP_MSG_PUT, 0, (uint64_t[]){REGION - 8, 1});
    add(CLOG, 0, 0, NULL, 0);
    ADD(UCP_MSG_GET, 0, (struct ucp_get){0, REGION, 1});
    ADD(UCP_MSG_ATOMIC, 0, (struct ucp_atomic){.address = REGION - 8, .id = 2, .size = 8});
    add(CLOG, 0, 0, NULL, 0);
    add(UCP_MSG_FLUSH, 0, 3, NULL, 0);
    add(LEAVE, 0, 0, NULL, 0);
    add(SEND, 0, 3000, NULL, 0);
    add(UCP_MSG_DONE, 0, ID(2), NULL, 0);
    add(FLUSH, 0, 0, NULL, 0);
}

static void add_wireup(void)
{
    ADD(UCP_MSG_INTRO, 0,
        (struct ucp_address){UCP_ADDRESS_MAGIC, UCP_WIRE_VERSION, 0, sizeof(struct ucp_address), 0,
                             PEER, 0, 0});
    add_hello(1, UCP_LINK_MESSAGES);
    add(UCP_MSG_MOVE, 1, 0, NULL, 0);
    add_hello(2, UCP_LINK_RESCUE);
    add(UCP_MSG_END, 0, 0, NULL, 0);
    add(UCP_MSG_END, 1, 0, NULL, 0);
    add(UCP_MSG_RESUME, 2, 1, NULL, 0);
    add_hello(3, UCP_LINK_BULK);
    add(UCP_MSG_HELP, 2, 1, NULL, 0);
    add(BREAK, 2, 0, NULL, 0);
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    static void (*const parts[])(void) = {add_two_sided, add_one_sided, add_wireup};

    if (index == ucs_count_of(parts))
        return 0;
    end = seed;
    add_hello(0, UCP_LINK_MESSAGES);
    parts[index]();
    return (size_t)(end - seed);
}
