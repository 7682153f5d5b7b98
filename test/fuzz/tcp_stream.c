/*
 * What a tcp iface reads from a peer: the greetings, then frames. The first byte of the input says
 * who dials, and in what pieces the rest arrives.
 */
#include "fuzz.h"

#include "ucs/process.h"
#include "uct/devices.h"
#include "uct/tcp/tcp.h"

#include <netinet/tcp.h>
#include <unistd.h>

enum {
    UID = 7,
    SEED_MESSAGES = 5
};

static struct uct_iface *iface;
static struct ucs_poller poller;
static struct uct_link *the_link;
static int listener = -1;
static char *placed;
static bool over;
static unsigned messages;

/* Sending it back makes a sanitizer check every byte. */
static void echo(struct uct_link *link, unsigned type, uint64_t word, const void *data, size_t size)
{
    fuzz_check(!over && link == the_link && (uintptr_t)data % 8 == 0, "a live link");
    fuzz_check(size <= link->max_message, "a message within the limit");
    link->transport->send(link, type, word, data, size);
    messages++;
}

static void *place(struct uct_link *link, unsigned type, uint64_t word, size_t size)
{
    (void)word;
    fuzz_check(type < UCT_TYPES, "a known type");
    free(placed);
    return placed = size <= link->max_message ? malloc(size) : NULL;
}

static ucs_status_t accept_link(struct uct_link *link, const uint8_t hello[UCT_HELLO_SIZE])
{
    fuzz_check(!the_link, "one link for one connection");
    the_link = hello[0] ? NULL : link;
    return hello[0] ? UCS_ERR_REJECTED : UCS_OK;
}

static void ready(struct uct_link *link)
{
    fuzz_check(link->ready && !over, "a ready link");
}

static void failed(struct uct_link *link, ucs_status_t status, const char *reason)
{
    fuzz_check(!over && link == the_link && status < UCS_OK && *reason, "one explained failure");
    over = true;
}

static void poll_soon(struct uct_host *host)
{
    (void)host;
}

static void open_iface(void)
{
    static uct_handler *handlers[UCT_TYPES];
    static struct ucs_config config = {
        .transports = "tcp", .devices = "lo", .peer_timeout = 30 * UCS_SECOND};
    static struct ucs_beacon blind = {.socket = -1};
    static struct uct_host host = {.handlers = handlers,
                                   .beacon = &blind,
                                   .config = &config,
                                   .poller = &poller,
                                   .uid = UID,
                                   .accept = accept_link,
                                   .ready = ready,
                                   .failed = failed,
                                   .place = place,
                                   .poll_soon = poll_soon};
    static struct ucs_list devices = {&devices, &devices};

    for (size_t i = 0; i < UCT_TYPES; i++)
        handlers[i] = echo;
    fuzz_check(uct_devices_find(&config, 2, NULL, &devices) == UCS_OK, "a device");

    struct uct_device *device = ucs_container_of(devices.next, struct uct_device, list);

    fuzz_check(ucs_poller_open(&poller) == UCS_OK &&
                   device->transport->open(device, &host, &iface) == UCS_OK,
               "an iface");
}

static int be_dialled(void)
{
    static uint16_t port;
    uint8_t address[UCT_IP_PACKED_MAX];
    struct uct_dial dial = {.address = address, .uid = UID};
    char reason[UCT_REASON_MAX];

    if (listener < 0) {
        listener = uct_ip_bind(tcp_ip(iface), SOCK_STREAM, &port);
        fuzz_check(listen(listener, 8) == 0, "a listener");
    }
    dial.address_length = uct_ip_pack(tcp_ip(iface), port, address);
    fuzz_check(iface->transport->connect(iface, &dial, &the_link, reason) == UCS_OK, "to dial");

    int fd;

    while ((fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) < 0)
        usleep(100);
    return fd;
}

static int call(void)
{
    const union uct_ip_address nowhere = {.v4.sin_family = AF_INET};
    int ends[2];

    fuzz_check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0, "sockets");
    tcp_greet(tcp_iface(iface), ucs_own_fd(ends[0]), &nowhere);
    return ends[1];
}

static void settle(void)
{
    while (iface->transport->poll(iface) + ucs_poller_poll(&poller))
        continue;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const struct linger reset = {1, 0}; /* leaves no port in TIME_WAIT */
    const int on = 1;

    if (size == 0)
        return 0;
    if (!iface)
        open_iface();
    the_link = NULL;
    over = false;
    messages = 0;

    const int fd = data[0] % 2 ? be_dialled() : call();
    const size_t piece = MAX(data[0] / 2U, size / 64 + 1);

    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    for (size_t at = 1; at < size; at += piece) {
        send(fd, data + at, MIN(piece, size - at), MSG_NOSIGNAL);
        settle();
    }
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    close(fd);
    /* Whatever it was sent, the connection must end, and so must any that it was asked to redial.
     */
    while (the_link ? !over : iface->active) {
        settle();
        close(accept(listener, NULL, NULL));
    }
    if (the_link)
        iface->transport->disconnect(the_link, UCS_ERR_CANCELED);
    return 0;
}

static uint8_t *add_frame(uint8_t *at, enum tcp_kind kind, uint32_t length)
{
    const struct tcp_frame frame = {.length = length, .type = 3, .kind = kind};

    memset(mempcpy(at, &frame, sizeof(frame)), 'x', ucs_align_up(length, 8));
    return at + tcp_frame_size(length);
}

static uint8_t *add_greeting(uint8_t *at, enum tcp_step step)
{
    const struct tcp_greeting greeting = tcp_greeting(step, UCS_OK, UID);

    return mempcpy(at, &greeting, sizeof(greeting));
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    static const uint8_t modes[] = {2 * 127, 2 * 7, 2 * 50 + 1};

    if (index >= sizeof(modes))
        return 0;
    seed[0] = modes[index];

    uint8_t *at = seed[0] % 2 ? add_greeting(add_greeting(seed + 1, TCP_BANNER), TCP_ANSWER)
                              : add_greeting(seed + 1, TCP_HELLO);

    at = add_frame(add_frame(at, TCP_MESSAGE, 0), TCP_MESSAGE, 13);
    at = add_frame(add_frame(at, TCP_PLACED, 21), TCP_FLUSH, 0);
    at = add_frame(add_frame(at, TCP_PAGES, 21), TCP_RETURN, 0);
    at = add_frame(add_frame(at, TCP_RECEIPT, 0), TCP_MESSAGE, 8);
    LLVMFuzzerTestOneInput(seed, (size_t)(at - seed));
    fuzz_check(messages == SEED_MESSAGES, "the seed to be valid");
    return (size_t)(at - seed);
}
