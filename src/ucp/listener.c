/*
 * Connection by socket address. Client and server swap their workers' addresses over a plain
 * socket; then the client dials the best transport, as for any other endpoint.
 */
#include "ucp/core.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>

/* A client that hangs up may have dialled first, so its link gets a moment to show. */
#define LAST_CALL (300 * UCS_MILLISECOND)
#define RETRY_ACCEPT (100 * UCS_MILLISECOND)

struct ucp_listener {
    struct ucs_watch watch;
    struct ucs_timer timer;
    struct ucp_worker *worker;
    struct ucs_list list;
    struct ucs_list greeting; /* clients that have yet to say who they are, oldest first */
    ucp_listener_conn_handler_t on_request;
    ucp_listener_accept_handler_t on_endpoint;
    struct ucp_socket_record *record;
};

/* One side of the exchange. */
struct ucp_conn_request {
    struct ucs_watch watch;
    struct ucs_list list;
    struct ucp_listener *listener;
    struct ucp_ep *ep;
    bool is_server, sends_client_id;
    uint64_t deadline;
    struct sockaddr_storage local, remote;
    size_t filled;
    struct {
        struct ucp_greeting greeting;
        uint8_t address[UCP_ADDRESS_MAX];
    } in;
};

static struct ucp_socket_record describe(const struct sockaddr_storage *address)
{
    /* The port is in the same place in both families. */
    struct ucp_socket_record record = {"?", ntohs(((const struct sockaddr_in *)address)->sin_port)};

    getnameinfo((const struct sockaddr *)address, sizeof(*address), record.ip, sizeof(record.ip),
                NULL, 0, NI_NUMERICHOST);
    return record;
}

static const char *format(const struct sockaddr_storage *address, char text[UCP_PEER_NAME_MAX])
{
    const struct ucp_socket_record parts = describe(address);

    snprintf(text, UCP_PEER_NAME_MAX, address->ss_family == AF_INET6 ? "[%.39s]:%u" : "%.39s:%u",
             parts.ip, parts.port);
    return text;
}

static bool read_sockaddr(struct sockaddr_storage *to, const ucs_sock_addr_t *from)
{
    const sa_family_t family = from->addr ? from->addr->sa_family : AF_UNSPEC;

    if (family != AF_INET && family != AF_INET6)
        return false;
    *to = (struct sockaddr_storage){0};
    memcpy(to, from->addr,
           family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
    return true;
}

static int open_socket(sa_family_t family)
{
    return ucs_own_fd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* A host that falls silent during the exchange ends it. */
static void limit_silence(int fd, const struct ucp_worker *worker)
{
    const uint64_t timeout = MIN(worker->context->config.peer_timeout, 3600 * UCS_SECOND);

    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, (int)(timeout / UCS_SECOND / 4 + 1));
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, (int)(timeout / UCS_SECOND / 4 + 1));
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)(timeout / UCS_MILLISECOND));
}

static void note_local_address(struct ucp_conn_request *request)
{
    getsockname(request->watch.fd, (struct sockaddr *)&request->local,
                &(socklen_t){sizeof(request->local)});
}

/* It is the first thing on the socket, so it fits. `address` is NULL in a refusal. */
static bool send_greeting(int fd, struct ucp_greeting greeting, const struct ucp_address *address)
{
    struct iovec parts[] = {{&greeting, sizeof(greeting)},
                            {(void *)address, address ? address->length : 0}};

    greeting.magic = UCP_GREETING_MAGIC;
    greeting.version = UCP_WIRE_VERSION;
    greeting.address_length = (uint32_t)parts[1].iov_len;
    return sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL) ==
           (ssize_t)(sizeof(greeting) + parts[1].iov_len);
}

static const struct ucp_address *address_in(const struct ucp_conn_request *request)
{
    return (const struct ucp_address *)request->in.address;
}

/* Gives UCS_INPROGRESS until the greeting is whole, and then its own status. */
static ucs_status_t receive_greeting(struct ucp_conn_request *request, const char **reason)
{
    const struct ucp_greeting *greeting = &request->in.greeting;
    const ssize_t got = recv(request->watch.fd, (char *)&request->in + request->filled,
                             sizeof(request->in) - request->filled, 0);

    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return UCS_INPROGRESS;
    *reason = got < 0 ? strerrordesc_np(errno) : "it hung up";
    if (got <= 0)
        return got < 0 ? ucs_errno_status(errno) : UCS_ERR_CONNECTION_RESET;
    request->filled += (size_t)got;
    *reason = "it does not speak this release of Weft. Run one release on both sides";
    if (request->filled >= offsetof(struct ucp_greeting, status) &&
        (greeting->magic != UCP_GREETING_MAGIC || greeting->version != UCP_WIRE_VERSION))
        return UCS_ERR_UNREACHABLE;
    if (request->filled < sizeof(*greeting))
        return UCS_INPROGRESS;
    if (greeting->address_length > UCP_ADDRESS_MAX)
        return UCS_ERR_UNREACHABLE;
    if (greeting->status != UCS_OK) {
        const bool apart = greeting->status == UCS_ERR_UNREACHABLE;

        *reason =
            apart ? "we share no transport. Add one to UCX_TLS" : "it rejected the connection";
        return apart ? UCS_ERR_UNREACHABLE : UCS_ERR_REJECTED;
    }
    if (request->filled < sizeof(*greeting) + greeting->address_length)
        return UCS_INPROGRESS;
    return ucp_address_fault(address_in(request), greeting->address_length) ? UCS_ERR_UNREACHABLE
                                                                            : UCS_OK;
}

void ucp_handshake_free(struct ucp_conn_request *request)
{
    if (request)
        ucs_close_fd(request->watch.fd);
    free(request);
}

void ucp_handshake_hang_up(struct ucp_ep *ep)
{
    if (ep->handshake)
        ucs_poller_drop(&ep->worker->poller, &ep->handshake->watch);
}

bool ucp_handshake_is_pending(const struct ucp_ep *ep)
{
    return ep->handshake && (ep->handshake->is_server || !ep->peer->uid);
}

void ucp_handshake_query(const struct ucp_conn_request *request, ucp_ep_attr_t *attr)
{
    if (attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR)
        attr->local_sockaddr = request->local;
    if (attr->field_mask & UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
        attr->remote_sockaddr = request->remote;
}

const char *ucp_handshake_peer_name(const struct ucp_conn_request *request,
                                    char name[UCP_PEER_NAME_MAX])
{
    return format(&request->remote, name);
}

static void on_hang_up(struct ucs_watch *watch, uint32_t events)
{
    struct ucp_conn_request *request = ucs_container_of(watch, struct ucp_conn_request, watch);
    struct ucp_ep *ep = request->ep;

    (void)events;
    ucp_handshake_hang_up(ep);
    if (request->is_server && !ep->link) {
        ep->work->deadline = ucs_now() + LAST_CALL;
        ucp_ep_attend(ep);
    }
}

static void attach(struct ucp_ep *ep, struct ucp_conn_request *request, uint32_t events)
{
    ep->flags |= UCP_EP_CLIENT_SERVER | UCP_EP_CROSSED;
    ep->handshake = request;
    request->ep = ep;
    if (!ucp_ep_publish(ep) ||
        ucs_poller_watch(&ep->worker->poller, &request->watch, events) != UCS_OK)
        return ucp_ep_out_of_memory(ep);
    ep->record->local = describe(&request->local);
    ep->record->remote = describe(&request->remote);
}

/* The client */

static void on_answer(struct ucs_watch *watch, uint32_t events)
{
    struct ucp_conn_request *request = ucs_container_of(watch, struct ucp_conn_request, watch);
    const struct ucp_address *address = address_in(request);
    struct ucp_ep *ep = request->ep;
    const char *reason = NULL;
    const ucs_status_t status = receive_greeting(request, &reason);

    (void)events;
    if (status == UCS_INPROGRESS)
        return;
    watch->ready = on_hang_up;
    if (status != UCS_OK)
        return ucp_ep_fail(ep, status, "%s", reason);
    if (ucp_address_check_reach(ep->worker, address) != UCS_OK)
        return ucp_ep_stop(ep, UCS_ERR_UNREACHABLE);

    struct ucp_peer *peer = ucp_peer_get(ep->worker, address->uid, address);

    if (!peer)
        return ucp_ep_out_of_memory(ep);
    ucp_ep_set_peer(ep, peer);
    ucp_ep_attend(ep);
}

static void fail_to_connect(struct ucp_ep *ep, int error)
{
    ucp_handshake_hang_up(ep);
    ucp_ep_fail(ep, ucs_errno_status(error), "%s. Check that a listener is running there",
                strerrordesc_np(error));
}

static void on_connected(struct ucs_watch *watch, uint32_t events)
{
    struct ucp_conn_request *request = ucs_container_of(watch, struct ucp_conn_request, watch);
    struct ucp_ep *ep = request->ep;
    const struct ucp_greeting greeting = {.pair = ep->pair,
                                          .client_id =
                                              request->sends_client_id ? ep->worker->client_id : 0,
                                          .has_client_id = request->sends_client_id};

    (void)events;
    errno = EPIPE;
    if (!send_greeting(watch->fd, greeting, ep->worker->address)) {
        if (errno != EAGAIN)
            fail_to_connect(ep, errno);
        return;
    }
    watch->ready = on_answer;
    ucs_poller_watch(&ep->worker->poller, watch, EPOLLIN);
}

static ucs_status_t open_client_socket(struct ucp_conn_request *request,
                                       const ucp_ep_params_t *params)
{
    const bool binds = params->field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    char name[UCP_PEER_NAME_MAX];

    if (!read_sockaddr(&request->remote, &params->sockaddr) ||
        (binds && !read_sockaddr(&request->local, &params->local_sockaddr)))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "an endpoint's socket address must be IPv4 or IPv6");
    request->watch.fd = open_socket(request->remote.ss_family);
    if (request->watch.fd < 0 ||
        (binds &&
         bind(request->watch.fd, (struct sockaddr *)&request->local, sizeof(request->local))))
        return ucs_fail(ucs_errno_status(errno), "cannot open a socket to %s: %m",
                        format(&request->remote, name));
    return UCS_OK;
}

ucs_status_t ucp_handshake_dial(struct ucp_worker *worker, const ucp_ep_params_t *params,
                                struct ucp_ep **result)
{
    struct ucp_conn_request *request = calloc(1, sizeof(*request));

    if (!request)
        return UCS_ERR_NO_MEMORY;
    request->watch = (struct ucs_watch){.fd = -1, .ready = on_connected};
    request->sends_client_id = params->flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;

    const uint32_t pair = (uint32_t)ucs_random() | UCP_PAIR_OF_LISTENER;
    const ucs_status_t status = open_client_socket(request, params);
    struct ucp_ep *ep =
        status == UCS_OK ? ucp_ep_new(worker, ucp_peer_get(worker, 0, NULL), pair) : NULL;

    if (!ep) {
        ucp_handshake_free(request);
        return status == UCS_OK ? UCS_ERR_NO_MEMORY : status;
    }
    limit_silence(request->watch.fd, worker);

    const int error =
        connect(request->watch.fd, (struct sockaddr *)&request->remote, sizeof(request->remote))
            ? errno
            : 0;

    note_local_address(request);
    attach(ep, request, EPOLLOUT);
    if (error && error != EINPROGRESS)
        fail_to_connect(ep, error);
    else
        on_connected(&request->watch, 0);
    *result = ep;
    return UCS_OK;
}

/* The server */

static void refuse(struct ucp_conn_request *request, ucs_status_t status)
{
    send_greeting(request->watch.fd, (struct ucp_greeting){.status = status}, NULL);
    ucp_handshake_free(request);
}

ucs_status_t ucp_handshake_answer(struct ucp_worker *worker, struct ucp_conn_request *request,
                                  struct ucp_ep **result)
{
    const struct ucp_address *address = address_in(request);
    const ucs_status_t status = ucp_address_check_reach(worker, address);
    struct ucp_ep *ep = status != UCS_OK
                            ? NULL
                            : ucp_ep_new(worker, ucp_peer_get(worker, address->uid, address),
                                         (request->in.greeting.pair ^ 1) | UCP_PAIR_OF_LISTENER);

    if (!ep) {
        refuse(request, status == UCS_OK ? UCS_ERR_REJECTED : status);
        return status == UCS_OK ? UCS_ERR_NO_MEMORY : status;
    }
    request->watch.ready = on_hang_up;
    attach(ep, request, EPOLLIN);
    errno = EPIPE;
    if (ep->status == UCS_OK &&
        !send_greeting(request->watch.fd, (struct ucp_greeting){0}, worker->address))
        ucp_ep_fail(ep, ucs_errno_status(errno), "%s", strerrordesc_np(errno));
    *result = ep;
    return UCS_OK;
}

ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h request)
{
    (void)listener;
    refuse(request, UCS_ERR_REJECTED);
    return UCS_OK;
}

ucs_status_t ucp_conn_request_query(ucp_conn_request_h request, ucp_conn_request_attr_t *attr)
{
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR)
        attr->client_address = request->remote;
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID)
        attr->client_id = request->in.greeting.client_id;
    return UCS_OK;
}

static struct ucp_conn_request *request_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct ucp_conn_request, list);
}

/* From here on the request belongs to no worker, so any may answer it. */
static void let_go(struct ucp_conn_request *request)
{
    ucs_poller_watch(&request->listener->worker->poller, &request->watch, 0);
    ucs_list_remove(&request->list);
}

static void turn_away(struct ucp_conn_request *request)
{
    let_go(request);
    refuse(request, UCS_ERR_REJECTED);
}

void ucp_listener_announce(struct ucp_worker *worker)
{
    struct ucp_conn_request *request = request_of(worker->arrivals.next);
    const struct ucp_listener *listener = request->listener;
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                    .conn_request = request};
    struct ucp_ep *ep;

    let_go(request);
    if (listener->on_request.cb)
        listener->on_request.cb(request, listener->on_request.arg);
    else if (ucp_ep_create(worker, &params, &ep) == UCS_OK)
        listener->on_endpoint.cb(ep, listener->on_endpoint.arg);
}

static void on_greeting(struct ucs_watch *watch, uint32_t events)
{
    struct ucp_conn_request *request = ucs_container_of(watch, struct ucp_conn_request, watch);
    struct ucp_worker *worker = request->listener->worker;
    const char *reason = NULL;
    const ucs_status_t status = receive_greeting(request, &reason);
    char name[UCP_PEER_NAME_MAX];

    (void)events;
    if (status == UCS_OK) {
        let_go(request);
        ucs_list_append(&worker->arrivals, &request->list);
        worker->has_chores = true;
    } else if (status != UCS_INPROGRESS) {
        ucs_info("a listener drops %s: %s", format(&request->remote, name), reason);
        turn_away(request);
    }
}

static void on_client(struct ucs_watch *watch, uint32_t events)
{
    struct ucp_listener *listener = ucs_container_of(watch, struct ucp_listener, watch);
    struct ucp_worker *worker = listener->worker;
    struct ucp_conn_request *request = calloc(1, sizeof(*request));
    const int fd = !request ? -1
                            : ucs_own_fd(accept4(watch->fd, (struct sockaddr *)&request->remote,
                                                 &(socklen_t){sizeof(request->remote)},
                                                 SOCK_NONBLOCK | SOCK_CLOEXEC));

    (void)events;
    if (fd < 0) {
        /* The client stays in the queue, and would wake us without end. */
        if (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) {
            ucs_poller_watch(&worker->poller, watch, 0);
            ucs_timer_start(&listener->timer, ucs_now() + RETRY_ACCEPT);
        }
        return free(request);
    }
    request->watch = (struct ucs_watch){.fd = fd, .ready = on_greeting};
    request->listener = listener;
    request->is_server = true;
    request->deadline = ucs_now() + worker->context->config.peer_timeout;
    note_local_address(request);
    limit_silence(fd, worker);
    ucs_list_append(&listener->greeting, &request->list);
    ucs_timer_start(&listener->timer, request->deadline);
    if (ucs_poller_watch(&worker->poller, &request->watch, EPOLLIN) == UCS_OK)
        on_greeting(&request->watch, 0);
    else
        turn_away(request);
}

/* Drops silent clients: when their time is up, or early if we have run out of descriptors. */
static void on_timer(struct ucs_timer *timer)
{
    struct ucp_listener *listener = ucs_container_of(timer, struct ucp_listener, timer);
    const uint64_t timeout = listener->worker->context->config.peer_timeout;
    const uint64_t now =
        ucs_now() + (listener->watch.events ? 0 : timeout - MIN(timeout, UCS_SECOND));

    ucs_list_for_each (node, &listener->greeting) {
        if (request_of(node)->deadline > now) {
            ucs_timer_start(timer, request_of(node)->deadline);
            break;
        }
        turn_away(request_of(node));
    }
    if (ucs_poller_watch(&listener->worker->poller, &listener->watch, EPOLLIN) != UCS_OK)
        ucs_timer_start(timer, ucs_now() + RETRY_ACCEPT);
}

static ucs_status_t start_listening(struct ucp_listener *listener,
                                    const ucp_listener_params_t *params)
{
    struct ucs_poller *poller = &listener->worker->poller;
    struct sockaddr_storage address;
    char name[UCP_PEER_NAME_MAX];

    if (!(params->field_mask & UCP_LISTENER_PARAM_FIELD_SOCK_ADDR) ||
        !read_sockaddr(&address, &params->sockaddr) ||
        !listener->on_request.cb == !listener->on_endpoint.cb)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "a listener needs an IPv4 or IPv6 address, and exactly one handler");

    const int fd = listener->watch.fd = open_socket(address.ss_family);

    if (fd >= 0)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, SOMAXCONN)) {
        const int error = errno;

        return ucs_fail(ucs_errno_status(error), "cannot listen on %s: %s", format(&address, name),
                        strerrordesc_np(error));
    }
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)});
    listener->record = ucs_publish(&ucp_listener_schema, listener->worker->record, "%d", fd);
    if (!listener->record)
        return UCS_ERR_NO_MEMORY;
    *listener->record = describe(&address);

    const ucs_status_t status = ucs_timer_open(&listener->timer, poller, on_timer);

    return status == UCS_OK ? ucs_poller_watch(poller, &listener->watch, EPOLLIN) : status;
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *result)
{
    struct ucp_listener *listener = malloc(sizeof(*listener));

    if (!listener)
        return UCS_ERR_NO_MEMORY;
    *listener = (struct ucp_listener){
        .watch = {.fd = -1, .ready = on_client}, .timer.watch.fd = -1, .worker = worker};
    if (params->field_mask & UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
        listener->on_request = params->conn_handler;
    if (params->field_mask & UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER)
        listener->on_endpoint = params->accept_handler;
    ucs_list_init(&listener->greeting);
    ucp_worker_enter(worker);
    ucs_list_append(&worker->listeners, &listener->list);

    const ucs_status_t status = start_listening(listener, params);

    if (status == UCS_OK)
        *result = listener;
    else
        ucp_listener_destroy(listener);
    ucp_worker_leave(worker);
    return status;
}

void ucp_listener_destroy(ucp_listener_h listener)
{
    struct ucp_worker *worker = listener->worker;

    if (ucp_context_is_inherited(worker->context))
        return;
    ucp_worker_enter(worker);
    ucs_list_for_each (node, &listener->greeting)
        turn_away(request_of(node));
    ucs_list_for_each (node, &worker->arrivals)
        if (request_of(node)->listener == listener)
            turn_away(request_of(node));
    ucs_poller_drop(&worker->poller, &listener->watch);
    ucs_poller_drop(&worker->poller, &listener->timer.watch);
    ucs_list_remove(&listener->list);
    ucs_unpublish(listener->record);
    free(listener);
    ucp_worker_leave(worker);
}

void ucp_listeners_cleanup(struct ucp_worker *worker)
{
    ucs_list_for_each (node, &worker->listeners)
        ucp_listener_destroy(ucs_container_of(node, struct ucp_listener, list));
}

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr)
{
    if (attr->field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR &&
        getsockname(listener->watch.fd, (struct sockaddr *)&attr->sockaddr,
                    &(socklen_t){sizeof(attr->sockaddr)}) != 0)
        return UCS_ERR_IO_ERROR;
    return UCS_OK;
}
