/* Dialling. A peer's addresses are tried in order, each soon after the last, until one answers. */
#include "uct/tcp/tcp.h"

#include "ucs/process.h"

#include <errno.h>
#include <stdlib.h>

#define STAGGER (50 * UCS_MILLISECOND)
#define BEACON_GAP (200 * UCS_MILLISECOND)

struct attempt {
    struct tcp_handshake handshake;
    struct tcp_dial *dial;
    bool taken; /* by the kernel at that address */
};

struct tcp_dial {
    struct tcp_link *link;
    struct ucs_list list;
    uint64_t uid;
    uint8_t hello[UCT_HELLO_SIZE];
    uint64_t next_start;
    unsigned count, started, open, taken;
    bool introduced; /* the one attempt that is left has sent the hello */
    ucs_status_t status;
    char reason[UCT_REASON_MAX];
    union uct_ip_address addresses[UCT_IP_CANDIDATES];
    struct attempt attempts[UCT_IP_CANDIDATES];
};

struct tcp_greeting tcp_greeting(enum tcp_step step, ucs_status_t status, uint64_t uid)
{
    struct tcp_greeting greeting = {
        .version = TCP_VERSION, .step = step, .status = status, .uid = uid};

    memcpy(greeting.magic, TCP_MAGIC, sizeof(greeting.magic));
    return greeting;
}

/* A new socket has room, and any error shows in the next read. */
void tcp_write_greeting(int fd, struct tcp_greeting greeting)
{
    if (send(fd, &greeting, sizeof(greeting), MSG_NOSIGNAL) != sizeof(greeting))
        shutdown(fd, SHUT_RDWR);
}

int tcp_read_greeting(struct tcp_handshake *handshake)
{
    struct tcp_greeting *greeting = &handshake->greeting;
    const ssize_t result = recv(handshake->watch.fd, (char *)greeting + handshake->received,
                                sizeof(*greeting) - handshake->received, 0);

    if (result <= 0)
        return result == 0 ? ECONNRESET : errno == EINTR ? EAGAIN : errno;
    handshake->received += (size_t)result;
    if (memcmp(greeting->magic, TCP_MAGIC, MIN(handshake->received, sizeof(greeting->magic))) != 0)
        return EPROTO;
    if (handshake->received < sizeof(*greeting))
        return EAGAIN;
    handshake->received = 0;
    return greeting->version == TCP_VERSION ? 0 : EPROTO;
}

static struct tcp_iface *iface_of(const struct tcp_dial *dial)
{
    return tcp_iface(dial->link->super.iface);
}

static void set_taken(struct attempt *attempt, bool taken)
{
    attempt->dial->taken += taken - attempt->taken;
    attempt->taken = taken;
    attempt->dial->link->super.vouched = attempt->dial->taken;
}

static void hang_up(struct attempt *attempt)
{
    set_taken(attempt, false);
    attempt->dial->open -= attempt->handshake.watch.fd >= 0;
    ucs_poller_drop(attempt->dial->link->super.iface->host->poller, &attempt->handshake.watch);
}

/* The status is that of the first failure, and the reason lists as many as fit. */
static void give_up(struct attempt *attempt, ucs_status_t status, const char *cause)
{
    struct tcp_dial *dial = attempt->dial;
    const size_t length = strlen(dial->reason);
    char text[UCT_IP_TEXT];

    dial->status = length ? dial->status : status;
    snprintf(dial->reason + length, sizeof(dial->reason) - length, "%s%s: %s", length ? "; " : "",
             uct_ip_format(&dial->addresses[attempt - dial->attempts], text), cause);
    hang_up(attempt);
}

static void give_up_for(struct attempt *attempt, int error)
{
    if (error == EPROTO)
        give_up(attempt, UCS_ERR_UNREACHABLE, "what answered is not this version of Weft");
    else if (error == EMFILE)
        give_up(attempt, UCS_ERR_EXCEEDS_LIMIT, "we are out of descriptors (raise ulimit -n)");
    else
        give_up(attempt, ucs_errno_status(error), strerror(error));
}

static void attempt_ready(struct ucs_watch *watch, uint32_t events);

static bool start_attempt(struct tcp_dial *dial)
{
    const union uct_ip_address *address = &dial->addresses[dial->started];
    struct attempt *attempt = &dial->attempts[dial->started++];
    struct tcp_iface *iface = iface_of(dial);
    const int fd =
        ucs_own_fd(socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

    *attempt = (struct attempt){{.watch = {.fd = fd, .ready = attempt_ready}}, dial, false};
    if (fd >= 0) {
        dial->open++;
        attempt->handshake.remote = tcp_tune_socket(iface, fd, address);
        if ((connect(fd, &address->any, uct_ip_length(address)) == 0 || errno == EINPROGRESS) &&
            ucs_poller_watch(iface->super.host->poller, &attempt->handshake.watch,
                             EPOLLIN | EPOLLOUT) == UCS_OK)
            return true;
    }
    give_up_for(attempt, errno);
    return false;
}

/* Starts one more attempt, if it can, and returns whether any is open. */
static bool try_next(struct tcp_dial *dial)
{
    while (dial->started < dial->count && !start_attempt(dial))
        continue;
    dial->next_start = ucs_now() + STAGGER;
    if (dial->started < dial->count)
        ucs_timer_start(&iface_of(dial)->timer, dial->next_start);
    return dial->open != 0;
}

static void carry_on(struct tcp_dial *dial)
{
    if (dial->introduced ? dial->open == 0 : !try_next(dial))
        tcp_link_fail(dial->link, dial->status, dial->reason);
}

static void introduce(struct attempt *attempt)
{
    struct tcp_dial *dial = attempt->dial;
    struct tcp_greeting greeting = tcp_greeting(TCP_HELLO, UCS_OK, dial->uid);

    for (struct attempt *other = dial->attempts; other < dial->attempts + dial->started; other++)
        if (other != attempt)
            hang_up(other);
    dial->introduced = dial->link->super.committed = true;
    *dial->reason = '\0';
    memcpy(greeting.hello, dial->hello, sizeof(greeting.hello));
    tcp_write_greeting(attempt->handshake.watch.fd, greeting);
}

static void succeed(struct attempt *attempt)
{
    struct tcp_handshake *handshake = &attempt->handshake;
    struct tcp_link *link = attempt->dial->link;
    struct uct_host *host = link->super.iface->host;

    ucs_poller_watch(host->poller, &handshake->watch, 0);
    tcp_link_start(link, handshake->watch.fd, handshake->remote);
    handshake->watch.fd = -1;
    tcp_dial_end(link);
    tcp_link_publish(link);
    host->ready(&link->super);
}

/* Returns whether all went well. */
static bool take_greeting(struct attempt *attempt)
{
    const struct tcp_greeting *greeting = &attempt->handshake.greeting;
    const ucs_status_t status = (ucs_status_t)greeting->status;
    struct tcp_dial *dial = attempt->dial;

    if (dial->introduced && greeting->step == TCP_REDIAL) {
        hang_up(attempt);
        dial->introduced = dial->link->super.committed = false;
        dial->started = 0;
    } else if (greeting->step != (dial->introduced ? TCP_ANSWER : TCP_BANNER) ||
               greeting->status > UCS_OK || greeting->status <= UCS_ERR_LAST) {
        give_up_for(attempt, EPROTO);
    } else if (greeting->uid != dial->uid) {
        give_up(attempt, UCS_ERR_UNREACHABLE, "another worker answered; the address may be stale");
    } else if (status != UCS_OK) {
        give_up(attempt, status,
                dial->introduced ? "it refused the connection"
                                 : "it is out of descriptors (raise its ulimit -n)");
    } else {
        (dial->introduced ? succeed : introduce)(attempt);
        return true;
    }
    return false;
}

static void attempt_ready(struct ucs_watch *watch, uint32_t events)
{
    struct attempt *attempt = ucs_container_of(watch, struct attempt, handshake.watch);
    struct tcp_iface *iface = iface_of(attempt->dial);
    const int error = tcp_read_greeting(&attempt->handshake);

    if (events & EPOLLOUT && (!error || error == EAGAIN)) {
        set_taken(attempt, true);
        ucs_poller_watch(iface->super.host->poller, watch, EPOLLIN);
        if (!attempt->handshake.remote)
            tcp_wake_in(iface, BEACON_GAP);
    }
    if (error == EAGAIN)
        return;

    const bool nested = tcp_enter(iface);

    if (error)
        give_up_for(attempt, error);
    if (error || !take_greeting(attempt))
        carry_on(attempt->dial);
    tcp_leave(iface, nested);
}

ucs_status_t tcp_connect(struct uct_iface *super, const struct uct_dial *request,
                         struct uct_link **result, char reason[UCT_REASON_MAX])
{
    struct tcp_iface *iface = tcp_iface(super);
    struct tcp_dial *dial = calloc(1, sizeof(*dial));
    struct tcp_link *link = dial ? tcp_link_new(iface, request) : NULL;

    if (!link) {
        free(dial);
        snprintf(reason, UCT_REASON_MAX, "out of memory");
        return UCS_ERR_NO_MEMORY;
    }
    link->dial = dial;
    dial->link = link;
    dial->uid = request->uid;
    dial->status = UCS_ERR_UNREACHABLE;
    dial->count =
        uct_ip_unpack(tcp_ip(super), request->address, request->address_length, dial->addresses);
    memcpy(dial->hello, request->hello, sizeof(dial->hello));
    ucs_list_append(&iface->dials, &dial->list);
    if (!try_next(dial)) {
        const ucs_status_t status = dial->status;

        memcpy(reason, dial->reason, UCT_REASON_MAX);
        tcp_disconnect(&link->super, status);
        return status;
    }
    super->host->poll_soon(super->host);
    *result = &link->super;
    return UCS_OK;
}

void tcp_dial_end(struct tcp_link *link)
{
    struct tcp_dial *dial = link->dial;

    if (!dial)
        return;
    for (unsigned i = 0; i < dial->started; i++)
        hang_up(&dial->attempts[i]);
    ucs_list_remove(&dial->list);
    free(dial);
    link->dial = NULL;
}

/* A server that has inherited a dead worker's port may be as silent as a stopped worker. */
static void drop_strangers(struct tcp_dial *dial)
{
    struct tcp_iface *iface = iface_of(dial);

    for (struct attempt *attempt = dial->attempts; attempt < dial->attempts + dial->started;
         attempt++) {
        if (!attempt->taken || attempt->handshake.remote)
            continue;
        if (ucs_beacon_look(iface->super.host->beacon, dial->uid) == UCS_LIGHT_OUT)
            give_up(attempt, UCS_ERR_UNREACHABLE, "another program has the port");
        else
            tcp_wake_in(iface, BEACON_GAP);
    }
}

void tcp_dials_check(struct tcp_iface *iface, uint64_t now)
{
    ucs_list_for_each (node, &iface->dials) {
        struct tcp_dial *dial = ucs_container_of(node, struct tcp_dial, list);

        if (dial->introduced)
            continue;
        drop_strangers(dial);
        if (now >= dial->next_start || !dial->open)
            carry_on(dial);
        else if (dial->started < dial->count)
            ucs_timer_start(&iface->timer, dial->next_start);
    }
}
