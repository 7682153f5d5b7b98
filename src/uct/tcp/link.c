/* A link's life: its socket, its events, signs of life from the peer, and its end. */
#include "uct/tcp/tcp.h"

#include "ucs/counters.h"
#include "ucs/process.h"

#include <errno.h>
#include <linux/tcp.h>
#include <stdlib.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 */
#endif

enum {
    HOT_STREAK = 8,     /* reads in a row that pay for taking a socket out of epoll */
    MAX_DISCARDS = 256, /* reads that empty the largest socket buffer */
    CHECKS = 8,         /* for signs of life, in one peer timeout */
    MAX_PROBE_GAP = 120 /* seconds; the most that TCP_RTO_MAX_MS takes */
};

enum {
    LOOPBACK_PAGES_MIN = 320 << 10,
    REMOTE_PAGES_MIN = 1 << 20, /* spliced pages do not fill packets of small segments evenly */
    SHORT_PATH = 30,            /* microseconds, there and back */
    FEW_UNSENT = 128 << 10,
};

#define FIELD(member, name, type) UCS_FIELD(struct tcp_link_record, member, name, type)

static const struct ucs_schema schema = {"socket", sizeof(struct tcp_link_record),
                                         (const struct ucs_field[]){
                                             FIELD(local, "local_address", TEXT),
                                             FIELD(remote, "remote_address", TEXT),
                                             FIELD(queued, "outstanding", NUMBER),
                                             FIELD(sent, "tx/bytes", NUMBER),
                                             FIELD(spliced, "tx/spliced", NUMBER),
                                             FIELD(received, "rx/bytes", NUMBER),
                                             FIELD(writes, "tx/system_calls", NUMBER),
                                             FIELD(reads, "rx/system_calls", NUMBER),
                                             FIELD(stalls, "tx/stalls", NUMBER),
                                             {0},
                                         }};

static void set_option(int fd, int name, uint64_t value)
{
    const int number = (int)MIN(value, INT_MAX);

    setsockopt(fd, IPPROTO_TCP, name, &number, sizeof(number));
}

static bool is_loopback(const union uct_ip_address *address)
{
    const struct in6_addr *v6 = &address->v6.sin6_addr;

    if (address->any.sa_family == AF_INET)
        return address->v4.sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    return IN6_IS_ADDR_LOOPBACK(v6) ||
           (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr32[3] == htonl(INADDR_LOOPBACK));
}

static uint64_t check_period(const struct tcp_iface *iface)
{
    return MAX(iface->super.host->config->peer_timeout / CHECKS, TCP_RECHECK);
}

/* There is no congestion to control, and a default such as BBR paces with timers. */
void tcp_tune_for_loopback(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof("reno"));
}

bool tcp_tune_socket(const struct tcp_iface *iface, int fd, const union uct_ip_address *peer)
{
    const uint64_t gap = MIN(MAX(check_period(iface) / UCS_SECOND, 1), MAX_PROBE_GAP);
    const int on = 1;

    set_option(fd, TCP_NODELAY, 1);
    if (is_loopback(peer)) {
        tcp_tune_for_loopback(fd);
        return false;
    }
    /* The kernel probes an idle or full connection, and is_cut judges the outcome. */
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
    set_option(fd, TCP_KEEPIDLE, MAX(2 * check_period(iface) / UCS_SECOND, 1));
    set_option(fd, TCP_KEEPINTVL, gap);
    set_option(fd, TCP_KEEPCNT, 2 * CHECKS);
    set_option(fd, TCP_RTO_MAX_MS, gap * 1000);
    set_option(fd, TCP_USER_TIMEOUT,
               MAX(iface->super.host->config->peer_timeout / UCS_MILLISECOND, 1));
    return true;
}

void tcp_link_watch(struct tcp_link *link)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);
    const uint32_t events =
        (link == iface->hot || link->parked ? 0 : EPOLLIN) | (link->out.blocked ? EPOLLOUT : 0);

    if (link->watch.fd < 0 ||
        ucs_poller_watch(iface->super.host->poller, &link->watch, events) == UCS_OK)
        return;
    link->unwatched = true;
    ucs_list_enlist(&iface->due, &link->due);
    tcp_wake_in(iface, 0);
}

/* Returns false once the peer has closed. */
static bool discard_input(const struct tcp_link *link)
{
    char *inbox = tcp_iface(link->super.iface)->inbox;
    ssize_t result = TCP_INBOX_SIZE;

    /* With MSG_TRUNC the kernel copies nothing. A peer that never stops must not keep us here. */
    for (unsigned reads = 0; reads < MAX_DISCARDS && result == TCP_INBOX_SIZE; reads++)
        result = recv(link->watch.fd, inbox, TCP_INBOX_SIZE, MSG_TRUNC);
    return result > 0 || (result < 0 && errno == EAGAIN);
}

static void linger(struct tcp_link *link, uint32_t events)
{
    if (link->out.blocked && (events & EPOLLOUT))
        tcp_push(link);
    if (link->error || link->unwatched || !discard_input(link) ||
        (!link->out.blocked && tcp_is_acknowledged(link, link->out.written)))
        tcp_link_free(link);
    else if (!link->out.blocked)
        shutdown(link->watch.fd, SHUT_WR);
}

static void note_read(struct tcp_iface *iface, struct tcp_link *link)
{
    struct tcp_link *previous = iface->hot;

    iface->idle_polls = 0;
    iface->streak = link == iface->last ? iface->streak + 1 : 1;
    iface->last = link;
    if (iface->streak < HOT_STREAK || link == previous || link->watch.fd < 0)
        return;
    iface->hot = link;
    tcp_link_watch(link);
    if (previous)
        tcp_link_watch(previous);
}

static void socket_ready(struct ucs_watch *watch, uint32_t events)
{
    struct tcp_link *link = ucs_container_of(watch, struct tcp_link, watch);
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    if (link->closing)
        return linger(link, events);

    const bool nested = tcp_enter(iface);

    if (link->out.blocked && (events & ~EPOLLIN))
        tcp_push(link);
    if ((events & ~EPOLLOUT) && iface->super.host->paused) {
        link->parked = iface->parked = true;
        tcp_link_watch(link);
    } else if ((events & ~EPOLLOUT) && tcp_receive(link)) {
        note_read(iface, link);
    }
    tcp_leave(iface, nested);
}

struct tcp_link *tcp_link_new(struct tcp_iface *iface, const struct uct_dial *dial)
{
    struct tcp_link *link = malloc(sizeof(*link));

    if (!link)
        return NULL;
    *link = (struct tcp_link){.watch = {.fd = -1, .ready = socket_ready},
                              .record = &iface->unpublished};
    uct_link_init(&link->super, &iface->super, dial);
    link->super.max_message = TCP_MAX_MESSAGE;
    ucs_list_init(&link->held);
    ucs_list_init(&link->due);
    ucs_list_append(&iface->links, &link->list);
    tcp_count_users(iface, 1);
    return link;
}

void tcp_link_start(struct tcp_link *link, int fd, bool remote)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    link->watch.fd = fd;
    link->remote = remote;
    link->super.ready = true;
    link->super.min_pages = remote ? 0 : LOOPBACK_PAGES_MIN;
    tcp_link_watch(link);
    if (remote) {
        /* It served the handshake, but would also end a link whose peer is merely not reading. */
        set_option(fd, TCP_USER_TIMEOUT, 0);
        tcp_wake_in(iface, check_period(iface));
    }
}

/* Over a longer path, waiting for pages to be returned costs more than copying them. */
void tcp_link_gauge(struct tcp_link *link)
{
    struct tcp_info info = {.tcpi_min_rtt = UINT32_MAX};
    socklen_t length = sizeof(info);

    getsockopt(link->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &length);
    link->super.min_pages = info.tcpi_min_rtt <= SHORT_PATH ? REMOTE_PAGES_MIN : 0;
}

/* What waits in the socket is sent by whichever core takes an acknowledgement: often the reader's.
 */
void tcp_limit_unsent(const struct tcp_link *link, bool limited)
{
    set_option(link->watch.fd, TCP_NOTSENT_LOWAT, limited ? FEW_UNSENT : 0);
}

void tcp_link_publish(struct tcp_link *link)
{
    struct tcp_link_record *record = ucs_publish(&schema, link->super.record, "%d", link->watch.fd);
    union uct_ip_address address;
    socklen_t length = sizeof(address);

    if (!record)
        return;
    if (getsockname(link->watch.fd, &address.any, &length) == 0)
        uct_ip_format(&address, record->local);
    if (getpeername(link->watch.fd, &address.any, &length) == 0)
        uct_ip_format(&address, record->remote);
    link->record = record;
}

void tcp_describe(const struct uct_link *link, FILE *stream)
{
    const struct tcp_link_record *record = tcp_link(link)->record;

    fprintf(stream, "#   socket: %s -> %s\n", record->local, record->remote);
}

void tcp_link_break(struct tcp_link *link, int error)
{
    link->error = error;
    tcp_drop_output(link);
    /* What has arrived stays readable, and then the end of the stream is. */
    shutdown(link->watch.fd, SHUT_RDWR);
    tcp_link_watch(link);
}

/* Takes the link off the paths that serve the host. */
static void retire(struct tcp_link *link)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    iface->hot = iface->hot == link ? NULL : iface->hot;
    iface->unread.link = iface->unread.link == link ? NULL : iface->unread.link;
    iface->last = NULL;
    link->parked = false;
    link->out.limit = 0;
    ucs_list_detach(&link->due);
    tcp_buffer_release(iface, &link->in.buffer);
    tcp_dial_end(link);
}

void tcp_link_fail(struct tcp_link *link, ucs_status_t status, const char *cause)
{
    struct uct_host *host = link->super.iface->host;
    char reason[UCT_REASON_MAX];

    snprintf(reason, sizeof(reason), "%s%s%s", link->record->remote,
             *link->record->remote ? ": " : "", cause);
    link->error = ENOTCONN;
    retire(link);
    tcp_drop_output(link);
    ucs_poller_drop(host->poller, &link->watch);
    host->failed(&link->super, status, reason);
}

void tcp_link_free(struct tcp_link *link)
{
    /*
     * The kernel goes on sending after a close, but with input left unread it resets instead. Even
     * then, the FIN has acknowledged what we received, which the peer's flush may be waiting for.
     */
    if (link->watch.fd >= 0) {
        shutdown(link->watch.fd, SHUT_WR);
        discard_input(link);
    }
    ucs_poller_drop(link->super.iface->host->poller, &link->watch);
    tcp_drop_output(link);
    ucs_list_remove(&link->due);
    ucs_list_remove(&link->list);
    free(link);
}

void tcp_disconnect(struct uct_link *super, ucs_status_t status)
{
    struct tcp_link *link = tcp_link(super);
    struct tcp_iface *iface = tcp_iface(super->iface);
    struct tcp_output *out = &link->out;

    super->ready = false;
    out->lent_unsent = 0;
    if (link->watch.fd >= 0 && !link->error)
        tcp_push(link);
    retire(link);
    tcp_end_loans(&out->copies, out->copies.count, status);
    tcp_end_loans(&out->pages, out->pages.count, status);
    tcp_complete(&out->flush_completion, status);
    if (link->record != &iface->unpublished)
        ucs_unpublish(link->record);
    link->record = &iface->unpublished;
    link->closing = true;
    tcp_count_users(iface, -1);
    if (link->watch.fd < 0 || (!out->blocked && out->confirmed == out->written))
        return tcp_link_free(link);
    out->blocked = out->tail != out->head;
    tcp_link_watch(link);
    tcp_wake_in(iface, TCP_RECHECK);
    iface->super.host->poll_soon(iface->super.host);
    linger(link, 0);
}

/* The peer's kernel answers even while the peer is stopped, so silence means a cut or a crash. */
static bool is_cut(struct tcp_link *link, uint64_t period)
{
    struct tcp_info info = {0};
    socklen_t length = sizeof(info);

    if (getsockopt(link->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0)
        return false;

    const uint32_t silent_ms = MIN(info.tcpi_last_ack_recv, info.tcpi_last_data_recv);
    const uint64_t silence = silent_ms * UCS_MILLISECOND;
    /* A full peer may drop bytes and yet answer each of our ever rarer retransmissions. */
    const bool unanswered =
        info.tcpi_unacked && (info.tcpi_snd_wnd || info.tcpi_last_data_sent <= silent_ms);

    link->suspicion = unanswered && silence >= period ? link->suspicion + 1 : 0;
    return silence >= (CHECKS - 2) * period &&
           (info.tcpi_probes >= 2 || link->suspicion >= CHECKS / 4);
}

void tcp_links_check(struct tcp_iface *iface, uint64_t now)
{
    const bool check_life = now >= iface->next_check;

    if (check_life)
        iface->next_check = now + check_period(iface);
    ucs_list_for_each (node, &iface->links) {
        struct tcp_link *link = ucs_container_of(node, struct tcp_link, list);

        if (link->watch.fd < 0)
            continue;
        if (check_life && link->remote && !link->error && is_cut(link, check_period(iface)))
            tcp_link_break(link, ETIMEDOUT);
        tcp_return_pages(link);
        tcp_check_flush(link);
        if (link->out.flush_completion)
            ucs_timer_start(&iface->timer, now + TCP_RECHECK);
        if (link->remote || link->closing)
            ucs_timer_start(&iface->timer, iface->next_check);
        if (link->closing)
            linger(link, 0);
    }
}
