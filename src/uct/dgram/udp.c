/* The udp transport: one socket for all peers, a train per call each way with GSO and GRO. */
#include "ucs/log.h"
#include "uct/dgram/iface.h"
#include "uct/ip.h"

#include <errno.h>
#include <linux/errqueue.h>
#include <netinet/udp.h>
#include <stdlib.h>

enum {
    BUFFER = 64 << 10,
    /* Buffers in one receive call. Only acks and replies, which are quick to handle, get all. */
    BATCH = 16,
    LIGHT_BATCH = 4096, /* bytes */
    TRAIN_PACKETS = 64, /* the most that every kernel with GSO takes */
    /* The kernel doubles a socket's limit to allow for overhead, of which any packet has this. */
    PACKET_COST = 512,
    BUSY_POLLS = 256, /* without an arm, after which the socket leaves the poller */
    V4_HEADERS = 28,
    V6_HEADERS = 48,
};

_Static_assert(sizeof(union uct_ip_address) <= sizeof(struct uct_dgram_path), "a path holds one");
_Static_assert((int)UCT_IP_CANDIDATES <= (int)UCT_DGRAM_CANDIDATES, "all are dialled");
_Static_assert((int)UCT_IP_TEXT <= (int)UCT_DGRAM_PATH_TEXT, "a name holds one");

struct udp_device {
    struct uct_device base;
    struct uct_ip ip;
};

struct udp_iface {
    struct uct_dgram_iface base;
    struct ucs_watch socket;
    bool gso;
    bool bounced;   /* the socket's error queue has news */
    unsigned batch; /* asking for more than is there delays the first packet */
    unsigned polls; /* since the last arm */
    char *buffers;  /* BATCH to receive in, then the train */
    /* The train, of which the kernel has taken `done` bytes. */
    struct {
        struct uct_dgram_path path;
        size_t size, length, done;
    } out;
    struct mmsghdr messages[BATCH];
    struct {
        struct iovec iov;
        struct uct_dgram_path source;
        _Alignas(struct cmsghdr) char control[2 * CMSG_SPACE(sizeof(int))];
    } in[BATCH];
};

static struct udp_iface *udp_of(const struct uct_dgram *engine)
{
    return ucs_container_of(engine, struct udp_iface, base.engine);
}

static struct udp_device *device_of(const struct uct_device *device)
{
    return ucs_container_of(device, struct udp_device, base);
}

static union uct_ip_address address_of(const struct uct_dgram_path *path)
{
    union uct_ip_address address;

    memcpy(&address, path, sizeof(address));
    return address;
}

static char *train_of(const struct udp_iface *udp)
{
    return udp->buffers + BATCH * BUFFER;
}

/* Hands the kernel as much of the train as one call takes. Returns 0 or an errno. */
static int send_some(struct udp_iface *udp)
{
    union uct_ip_address address = address_of(&udp->out.path);
    const size_t left = udp->out.length - udp->out.done;
    const size_t step = udp->gso ? left : udp->out.size;
    const uint16_t size = (uint16_t)udp->out.size;
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(size))];
    } segment = {.bytes = {0}};
    struct mmsghdr messages[TRAIN_PACKETS];
    struct iovec iovs[TRAIN_PACKETS];
    unsigned count = 0;

    if (left <= size) {
        if (sendto(udp->socket.fd, train_of(udp) + udp->out.done, left, 0, &address.any,
                   uct_ip_length(&address)) < 0)
            return errno;
        udp->out.done += left;
        return 0;
    }
    segment.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(size)), .cmsg_level = SOL_UDP, .cmsg_type = UDP_SEGMENT};
    memcpy(CMSG_DATA(&segment.header), &size, sizeof(size));
    for (size_t at = 0; at < left; at += step, count++) {
        iovs[count] = (struct iovec){train_of(udp) + udp->out.done + at, MIN(step, left - at)};
        messages[count].msg_hdr = (struct msghdr){.msg_name = &address,
                                                  .msg_namelen = uct_ip_length(&address),
                                                  .msg_iov = &iovs[count],
                                                  .msg_iovlen = 1,
                                                  .msg_control = &segment,
                                                  .msg_controllen = udp->gso ? sizeof(segment) : 0};
    }

    const int sent = sendmmsg(udp->socket.fd, messages, count, 0);

    if (sent < 0)
        return errno;
    udp->out.done += MIN(sent * step, left);
    return 0;
}

/* Sends the train or drops it, unless the socket is full. Returns false if its size is to blame. */
static bool send_train(struct udp_iface *udp)
{
    for (int failures = 0; udp->out.done < udp->out.length;) {
        const int error = send_some(udp);

        if (error == EAGAIN)
            break;
        if (error == EIO && udp->gso) {
            udp->gso = false; /* the device cannot compute checksums */
        } else if (error) {
            /* The error may be about an earlier packet, to another peer. */
            udp->bounced = true;
            if (++failures == 2) {
                udp->out.done = udp->out.length;
                return error != EMSGSIZE && error != EINVAL;
            }
        }
    }
    return true;
}

static void *udp_claim(struct uct_dgram *engine, size_t size, unsigned *count)
{
    struct udp_iface *udp = udp_of(engine);

    (void)size, (void)count;
    send_train(udp);
    return udp->out.done == udp->out.length ? train_of(udp) : NULL;
}

static bool udp_transmit(struct uct_dgram *engine, struct uct_dgram_path *path, size_t size,
                         size_t length)
{
    struct udp_iface *udp = udp_of(engine);

    udp->out = (__typeof__(udp->out)){*path, size, length, 0};
    return send_train(udp);
}

/* Only a connected socket tells the MTU of a route, with what ICMP has taught the kernel. */
static size_t udp_mtu(struct uct_dgram *engine, struct uct_dgram_path *path)
{
    const union uct_ip_address address = address_of(path);
    const bool v6 = address.any.sa_family == AF_INET6;
    const int fd = ucs_own_fd(socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const int headers =
        v6 && !IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr) ? V6_HEADERS : V4_HEADERS;
    int mtu = 1280; /* if the kernel cannot be asked */
    socklen_t length = sizeof(mtu);
    const bool routed = fd < 0 || connect(fd, &address.any, uct_ip_length(&address)) == 0;

    (void)engine;
    if (routed)
        getsockopt(fd, v6 ? SOL_IPV6 : SOL_IP, v6 ? IPV6_MTU : IP_MTU, &mtu, &length);
    ucs_close_fd(fd);
    return routed ? (size_t)MAX(mtu - headers, UCT_DGRAM_MIN_PACKET) : 0;
}

static void udp_name(const struct uct_dgram_path *path, char text[UCT_DGRAM_PATH_TEXT])
{
    const union uct_ip_address address = address_of(path);

    uct_ip_format(&address, text);
}

/* ICMP errors quote the packet that caused them. */
static void read_bounces(struct udp_iface *udp)
{
    struct uct_dgram_control packet;
    struct iovec iov = {&packet, sizeof(packet)};
    _Alignas(struct cmsghdr) char control[256];

    udp->bounced = false;
    for (int i = 0; i < 256; i++) {
        struct msghdr message = {.msg_iov = &iov,
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof(control)};
        const ssize_t length = recvmsg(udp->socket.fd, &message, MSG_ERRQUEUE);

        if (length < 0)
            return;
        for (struct cmsghdr *c = CMSG_FIRSTHDR(&message); c; c = CMSG_NXTHDR(&message, c))
            if (((c->cmsg_level == SOL_IP && c->cmsg_type == IP_RECVERR) ||
                 (c->cmsg_level == SOL_IPV6 && c->cmsg_type == IPV6_RECVERR)) &&
                ((const struct sock_extended_err *)CMSG_DATA(c))->ee_errno == ECONNREFUSED)
                uct_dgram_bounced(&udp->base.engine, &packet, (size_t)length, ucs_now());
    }
    udp->bounced = true;
}

static void prepare_buffer(struct udp_iface *udp, int i)
{
    udp->in[i].iov = (struct iovec){udp->buffers + i * BUFFER, BUFFER};
    udp->messages[i].msg_hdr = (struct msghdr){.msg_name = &udp->in[i].source,
                                               .msg_namelen = sizeof(union uct_ip_address),
                                               .msg_iov = &udp->in[i].iov,
                                               .msg_iovlen = 1,
                                               .msg_control = udp->in[i].control,
                                               .msg_controllen = sizeof(udp->in[i].control)};
}

static void read_buffer(struct udp_iface *udp, int i, uint64_t now)
{
    struct uct_dgram *engine = &udp->base.engine;
    struct msghdr *message = &udp->messages[i].msg_hdr;
    const size_t length = udp->messages[i].msg_len;
    size_t size = length, at = 0;

    for (struct cmsghdr *c = CMSG_FIRSTHDR(message); c; c = CMSG_NXTHDR(message, c)) {
        const uint32_t value = *(const uint32_t *)CMSG_DATA(c);

        if (c->cmsg_level == SOL_UDP)
            size = value;
        else
            engine->counters->overflowed = value;
    }
    do {
        uct_dgram_input(engine, udp->buffers + i * BUFFER + at, MIN(size, length - at),
                        &udp->in[i].source, now);
        at += size;
    } while (at < length);
    prepare_buffer(udp, i);
}

static unsigned udp_receive(struct uct_dgram_iface *iface)
{
    struct udp_iface *udp = udp_of(&iface->engine);

    /* A watched socket costs a wake-up call for every packet, sent or received. */
    if (ucs_unlikely(iface->engine.base.active && ++udp->polls == BUSY_POLLS))
        ucs_poller_watch(iface->engine.base.host->poller, &udp->socket, 0);
    if (ucs_unlikely(udp->bounced))
        read_bounces(udp);
    if (ucs_unlikely(udp->out.done < udp->out.length))
        send_train(udp);

    const int count = recvmmsg(udp->socket.fd, udp->messages, udp->batch, 0, NULL);

    if (count < 0) {
        udp->batch = 1;
        udp->bounced |= errno != EAGAIN;
        return udp->bounced;
    }

    const uint64_t now = ucs_now();
    size_t bytes = 0;

    /* The kernel has its buffers back already, before any packet is handled. */
    iface->engine.counters->reposts += count;
    iface->engine.counters->repost_batches++;
    for (int i = 0; i < count; i++) {
        bytes += udp->messages[i].msg_len;
        read_buffer(udp, i, now);
    }
    udp->batch = MIN(2 * count, bytes <= LIGHT_BATCH ? BATCH : BATCH / 2);
    return (unsigned)count;
}

static bool udp_arm(struct uct_dgram_iface *iface)
{
    struct udp_iface *udp = udp_of(&iface->engine);

    udp->polls = 0;
    send_train(udp);

    const bool full = udp->out.done < udp->out.length || !ucs_list_empty(&iface->engine.senders);

    return ucs_poller_watch(iface->engine.base.host->poller, &udp->socket,
                            full ? EPOLLIN | EPOLLOUT : EPOLLIN) == UCS_OK;
}

static void socket_ready(struct ucs_watch *watch, uint32_t events)
{
    struct udp_iface *udp = ucs_container_of(watch, struct udp_iface, socket);

    udp->bounced |= (events & EPOLLERR) != 0;
    if (events & EPOLLOUT)
        ucs_poller_watch(udp->base.engine.base.host->poller, watch, EPOLLIN);
    uct_dgram_iface_poll(&udp->base.engine.base);
}

static unsigned udp_unpack(const struct uct_dgram_iface *iface, const uint8_t *address,
                           size_t length, struct uct_dgram_path paths[UCT_DGRAM_CANDIDATES])
{
    union uct_ip_address candidates[UCT_IP_CANDIDATES];
    const unsigned count =
        uct_ip_unpack(&device_of(iface->engine.base.device)->ip, address, length, candidates);

    for (unsigned i = 0; i < count; i++)
        memcpy(&paths[i], &candidates[i], sizeof(*candidates));
    return count;
}

static const struct uct_dgram_device_ops udp_ops = {
    {udp_claim, udp_transmit, udp_mtu, udp_name}, udp_receive, udp_arm, udp_unpack};

static bool set_option(const struct udp_iface *udp, int level, int name, int value)
{
    return setsockopt(udp->socket.fd, level, name, &value, sizeof(value)) == 0;
}

/* Returns how many bytes it can hold. Those options that do not fit the socket's family fail. */
static uint32_t tune_socket(struct udp_iface *udp)
{
    int limit = 0;
    socklen_t length = sizeof(limit);

    set_option(udp, SOL_SOCKET, SO_RCVBUF, UCT_DGRAM_SPAN);
    set_option(udp, SOL_SOCKET, SO_SNDBUF, UCT_DGRAM_SPAN);
    set_option(udp, SOL_SOCKET, SO_RXQ_OVFL, 1);
    set_option(udp, SOL_IP, IP_RECVERR, 1);
    set_option(udp, SOL_IPV6, IPV6_RECVERR, 1);
    set_option(udp, SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    set_option(udp, SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
    set_option(udp, SOL_UDP, UDP_GRO, 1);
    udp->gso = set_option(udp, SOL_UDP, UDP_SEGMENT, 0);
    getsockopt(udp->socket.fd, SOL_SOCKET, SO_RCVBUF, &limit, &length);
    return (uint32_t)limit / 2;
}

static void free_iface(struct udp_iface *udp)
{
    ucs_poller_drop(udp->base.engine.base.host->poller, &udp->socket);
    free(udp->buffers);
    free(udp);
}

static ucs_status_t udp_open(struct uct_device *device, struct uct_host *host,
                             struct uct_iface **result)
{
    const struct uct_ip *ip = &device_of(device)->ip;
    struct udp_iface *udp = calloc(1, sizeof(*udp));
    uint16_t port;

    if (!udp)
        return ucs_fail(UCS_ERR_NO_MEMORY, "cannot open udp: memory is short.");

    struct uct_iface *iface = &udp->base.engine.base;
    ucs_status_t status;

    uct_iface_init(iface, device, host);
    udp->batch = 1;
    udp->buffers = aligned_alloc(UCS_CACHE_LINE, (BATCH + 1) * BUFFER);
    udp->socket =
        (struct ucs_watch){.fd = uct_ip_bind(ip, SOCK_DGRAM, &port), .ready = socket_ready};
    if (!udp->buffers || udp->socket.fd < 0)
        status = ucs_fail(ucs_errno_status(errno), "cannot open a udp socket on %s: %m.", ip->name);
    else
        status = ucs_poller_watch(host->poller, &udp->socket, EPOLLIN);
    if (status == UCS_OK)
        status = uct_dgram_iface_open(&udp->base, &udp_ops,
                                      (struct uct_dgram_setup){.capacity = tune_socket(udp),
                                                               .packet_cost = PACKET_COST,
                                                               .train_packets = TRAIN_PACKETS},
                                      "udp");
    if (status != UCS_OK) {
        free_iface(udp);
        return status;
    }
    for (int i = 0; i < BATCH; i++)
        prepare_buffer(udp, i);
    iface->address_length += uct_ip_pack(ip, port, iface->address + iface->address_length);
    iface->latency = 10e-6;
    iface->bandwidth = ip->bandwidth;
    *result = iface;
    return UCS_OK;
}

static void udp_close(struct uct_iface *iface)
{
    struct udp_iface *udp = udp_of(&uct_dgram_iface_of(iface)->engine);

    send_train(udp);
    uct_dgram_iface_close(&udp->base);
    free_iface(udp);
}

static void udp_release(struct uct_device *device)
{
    uct_ip_release(&device_of(device)->ip);
    free(device_of(device));
}

static const struct uct_transport udp_transport = {UCT_DGRAM_OPERATIONS, .open = udp_open,
                                                   .close = udp_close, .release = udp_release,
                                                   .id = UCT_UDP};

void uct_udp_probe(struct uct_probe *probe)
{
    struct udp_device *device = calloc(1, sizeof(*device));

    if (!device)
        return probe->unusable(probe, UCT_UDP, NULL, "memory is short");
    if (!uct_ip_discover(&device->ip, probe, UCT_UDP))
        return free(device);
    device->base.transport = &udp_transport;
    memcpy(device->base.name, device->ip.name, UCT_NAME_MAX);
    probe->found(probe, &device->base);
}
