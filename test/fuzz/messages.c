/*
 * Hellos and every UCP message, from a peer on make-believe links. The input is a series of steps:
 * a message, or something that a link or the application does. At the end, every request must end.
 */
#include "application.h"

enum {
    MAX_MESSAGE = 1024,
    LINKS = 4,
};

enum action {
    DIAL = CALLS, /* the payload is a hello */
    BREAK,
    CLOG, /* or unclog */
    ACTIONS
};

static struct uct_link links[LINKS]; /* in use while it has an owner */
static bool clogged;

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

static void dial(struct uct_link *link, const uint8_t *data, size_t size)
{
    struct ucp_hello hello;

    fuzz_take(&hello, sizeof(hello), &data, &size);
    hello.secret ^= worker->secret;
    uct_link_init(link, &iface, NULL);
    link->max_message = MAX_MESSAGE;
    if (worker->host.accept(link, (const uint8_t *)&hello) == UCS_OK)
        claim(link->owner);
}

static void deliver(struct uct_link *link, struct step step, const uint8_t *data)
{
    uint64_t *payload = memcpy(malloc(step.length), data, step.length);

    prepare_message(&step, payload);
    worker->polling = true;
    uct_deliver(&worker->host, link, step.action, step.word, payload, step.length);
    ucp_regions_release(worker);
    worker->polling = false;
    free(payload);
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
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    start_application();
    clogged = false;
    uct_iface_init(&iface, &device, &worker->host);
    take_steps(data, size, ACTIONS, MAX_MESSAGE, take_step);
    end_application();
    return 0;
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
