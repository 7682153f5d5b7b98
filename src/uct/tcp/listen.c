/* Answering. Anyone can call, so a caller costs little until the host has accepted its hello. */
#include "uct/tcp/tcp.h"

#include "ucs/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

/* How long a caller may stay silent. A true peer that was stopped is told to dial again. */
#define PATIENCE (10 * UCS_SECOND)
#define PATIENCE_WHEN_FULL (UCS_SECOND / 4)

enum {
    ACCEPTS_PER_POLL = 32
};

struct caller {
    struct tcp_handshake handshake;
    struct tcp_iface *iface;
    uint64_t since;
    struct ucs_list list; /* the oldest first */
};

static void drop(struct caller *caller)
{
    ucs_poller_drop(caller->iface->super.host->poller, &caller->handshake.watch);
    tcp_count_users(caller->iface, -1);
    ucs_list_remove(&caller->list);
    free(caller);
}

static void admit(struct tcp_iface *iface, struct tcp_handshake *handshake)
{
    struct uct_host *host = iface->super.host;
    struct tcp_greeting answer = tcp_greeting(TCP_ANSWER, UCS_OK, host->uid);
    struct tcp_link *link = tcp_link_new(iface, NULL);
    const int fd = handshake->watch.fd;
    ucs_status_t status = UCS_ERR_NO_MEMORY;

    if (link) {
        ucs_poller_watch(host->poller, &handshake->watch, 0);
        handshake->watch.fd = -1;
        tcp_link_start(link, fd, handshake->remote);
        /* Queued first, since the host may send as it accepts. */
        if (tcp_send_control(link, &answer, sizeof(answer)))
            status = host->accept(&link->super, handshake->greeting.hello);
    }
    if (status == UCS_OK) {
        iface->record->accepted++;
        return tcp_link_publish(link);
    }
    iface->record->refused++;
    answer.status = status;
    tcp_write_greeting(fd, answer);
    if (link) {
        tcp_drop_output(link);
        link->out.confirmed = link->out.written;
        tcp_disconnect(&link->super, status);
    }
}

static void caller_ready(struct ucs_watch *watch, uint32_t events)
{
    struct caller *caller = ucs_container_of(watch, struct caller, handshake.watch);
    struct tcp_iface *iface = caller->iface;
    const int error = tcp_read_greeting(&caller->handshake);

    (void)events;
    if (error == EAGAIN)
        return;

    const bool nested = tcp_enter(iface);

    if (!error && caller->handshake.greeting.step == TCP_HELLO)
        admit(iface, &caller->handshake);
    else
        iface->record->strays++;
    drop(caller);
    tcp_leave(iface, nested);
}

void tcp_greet(struct tcp_iface *iface, int fd, const union uct_ip_address *peer)
{
    struct uct_host *host = iface->super.host;
    struct caller *caller = malloc(sizeof(*caller));

    if (!caller)
        return ucs_close_fd(fd);
    *caller = (struct caller){.handshake = {.watch = {.fd = fd, .ready = caller_ready},
                                            .remote = tcp_tune_socket(iface, fd, peer)},
                              .iface = iface,
                              .since = ucs_now()};
    ucs_list_append(&iface->callers, &caller->list);
    tcp_count_users(iface, 1);
    if (ucs_poller_watch(host->poller, &caller->handshake.watch, EPOLLIN) != UCS_OK)
        return drop(caller);
    tcp_write_greeting(fd, tcp_greeting(TCP_BANNER, UCS_OK, host->uid));
    ucs_timer_start(&iface->timer, caller->since + PATIENCE);
    iface->idle_polls = 0;
}

static void drop_silent(struct tcp_iface *iface, uint64_t now, uint64_t patience)
{
    ucs_list_for_each (node, &iface->callers) {
        struct caller *caller = ucs_container_of(node, struct caller, list);

        if (now < caller->since + patience)
            return ucs_timer_start(&iface->timer, caller->since + patience);
        tcp_write_greeting(caller->handshake.watch.fd, tcp_greeting(TCP_REDIAL, UCS_OK, 0));
        iface->record->strays++;
        drop(caller);
    }
}

static int accept_one(const struct tcp_iface *iface, union uct_ip_address *peer)
{
    socklen_t length = sizeof(*peer);

    return ucs_own_fd(
        accept4(iface->listener.fd, &peer->any, &length, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

static void keep_reserve(struct tcp_iface *iface)
{
    if (iface->reserve_fd < 0)
        iface->reserve_fd = ucs_own_fd(fcntl(iface->timer.watch.fd, F_DUPFD_CLOEXEC, 0));
}

/* Tells one caller that we have no descriptor for it, rather than leave it waiting for ever. */
static bool turn_away(struct tcp_iface *iface)
{
    union uct_ip_address peer;

    ucs_close_fd(iface->reserve_fd);
    iface->reserve_fd = -1;

    const int fd = accept_one(iface, &peer);

    if (fd >= 0) {
        ucs_warn("tcp: refused a connection for lack of descriptors. Raise ulimit -n.");
        iface->record->refused++;
        tcp_write_greeting(fd,
                           tcp_greeting(TCP_BANNER, UCS_ERR_EXCEEDS_LIMIT, iface->super.host->uid));
        ucs_close_fd(fd);
    }
    keep_reserve(iface);
    return fd >= 0;
}

static void make_room(struct tcp_iface *iface, int error)
{
    const unsigned users = iface->users;

    drop_silent(iface, ucs_now(), PATIENCE_WHEN_FULL);
    if (iface->users != users || (ucs_list_empty(&iface->callers) &&
                                  (error == EMFILE || error == ENFILE) && turn_away(iface)))
        return;
    /* The listener stays readable, so watching it now would spin. */
    ucs_poller_watch(iface->super.host->poller, &iface->listener, 0);
    tcp_wake_in(iface, TCP_RECHECK);
}

static void listener_ready(struct ucs_watch *watch, uint32_t events)
{
    struct tcp_iface *iface = ucs_container_of(watch, struct tcp_iface, listener);
    union uct_ip_address peer;

    (void)events;
    for (unsigned i = 0; i < ACCEPTS_PER_POLL; i++) {
        const int fd = accept_one(iface, &peer);

        /* After the first, EMFILE does not say that anyone is calling. */
        if (fd < 0 && i == 0 && errno != EAGAIN && errno != ECONNABORTED)
            make_room(iface, errno);
        if (fd < 0)
            return;
        tcp_greet(iface, fd, &peer);
    }
}

void tcp_callers_check(struct tcp_iface *iface, uint64_t now)
{
    drop_silent(iface, now, PATIENCE);
    if (iface->listener.fd < 0)
        return;
    keep_reserve(iface);
    if (ucs_poller_watch(iface->super.host->poller, &iface->listener, EPOLLIN) != UCS_OK)
        tcp_wake_in(iface, TCP_RECHECK);
}

ucs_status_t tcp_listen(struct tcp_iface *iface)
{
    const struct uct_ip *ip = tcp_ip(&iface->super);

    iface->listener.ready = listener_ready;
    iface->listener.fd = uct_ip_bind(ip, SOCK_STREAM, &iface->record->port);
    if (iface->listener.fd < 0 || listen(iface->listener.fd, INT_MAX) != 0)
        return ucs_fail(ucs_errno_status(errno), "tcp: cannot listen on %s: %m.%s", ip->name,
                        errno == EMFILE ? " Raise ulimit -n." : "");
    /* A connection that BBR has begun is paced for good, so accept is too late to change it. */
    if (ip->loopback_only)
        tcp_tune_for_loopback(iface->listener.fd);
    keep_reserve(iface);
    iface->super.address_length = uct_ip_pack(ip, iface->record->port, iface->super.address);
    return ucs_poller_watch(iface->super.host->poller, &iface->listener, EPOLLIN);
}
