/* The same transfers with no library: no matching, no requests, no checks of the peer. They show
 * about how much the machine allows, and so how much a library has left to gain. */
#include "tools/perf/worker/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    CACHE_LINE = 64,
    RING_BYTES = 256 << 10,
    FRAGMENT = 8 << 10,
    COPY_THRESHOLD = 16 << 10,
    COPY_BATCH = 64,
    SOCKET_BATCH = 256 << 10,
};

struct record {
    _Atomic uint64_t number; /* released after the data, which shares its cache line */
    char data[];
};

struct ring {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t consumed;
    _Alignas(2 * CACHE_LINE) char records[RING_BYTES];
};

struct cursor {
    struct ring *ring;
    uint64_t number, limit;
    size_t at;
};

static struct shared {
    struct ring rings[2];
    _Alignas(2 * CACHE_LINE) char line[CACHE_LINE];
    _Alignas(2 * CACHE_LINE) struct {
        pid_t pid;
        char *in, *out;
    } sides[2];
} * shared;

static struct cursor writer, reader;
static size_t size, stride, capacity;
static char *in, *out;
static int connection = -1;

static inline struct record *next_record(struct cursor *cursor)
{
    struct record *record = (struct record *)&cursor->ring->records[cursor->at];

    cursor->number++;
    cursor->at = cursor->at + 2 * stride > RING_BYTES ? 0 : cursor->at + stride;
    return record;
}

static inline void copy(void *to, const void *from, size_t length)
{
    if (length == sizeof(uint64_t)) /* one instruction instead of a call */
        memcpy(to, from, sizeof(uint64_t));
    else
        memcpy(to, from, length);
}

static inline void ring_send(size_t length)
{
    size_t done = 0;

    do {
        size_t part = length - done < FRAGMENT ? length - done : FRAGMENT;

        while (writer.number == writer.limit)
            writer.limit =
                atomic_load_explicit(&writer.ring->consumed, memory_order_acquire) + capacity;

        struct record *record = next_record(&writer);

        copy(record->data, out + done, part);
        atomic_store_explicit(&record->number, writer.number, memory_order_release);
        done += part;
    } while (done < length);
}

static inline void ring_receive(size_t length)
{
    size_t done = 0;

    do {
        size_t part = length - done < FRAGMENT ? length - done : FRAGMENT;
        struct record *record = next_record(&reader);

        while (atomic_load_explicit(&record->number, memory_order_acquire) != reader.number)
            ;
        copy(in + done, record->data, part);
        if (reader.number >= reader.limit) {
            atomic_store_explicit(&reader.ring->consumed, reader.number, memory_order_release);
            reader.limit = reader.number + capacity / 4;
        }
        done += part;
    } while (done < length);
}

static void socket_transfer(bool sends, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t moved = sends ? send(connection, out + done, length - done, MSG_NOSIGNAL)
                              : recv(connection, in + done, length - done, 0);

        if (moved == 0)
            perf_fail("the other side has gone");
        if (moved > 0 || errno != EAGAIN)
            done += perf_require(moved, "use the socket");
    }
}

static void transfer(bool sends, size_t length)
{
    if (connection >= 0)
        socket_transfer(sends, length ? length : 1);
    else
        (sends ? ring_send : ring_receive)(length);
}

/* Both directions take turns in one cache line, which moves once per message. */
static void line_ping_pong(uint64_t count)
{
    static uint64_t number;
    struct record *record = (struct record *)shared->line;

    for (; count > 0; count--, number += 2) {
        while (atomic_load_explicit(&record->number, memory_order_acquire) != number + !run.leads)
            ;
        copy(in, record->data, size);
        copy(record->data, out, size);
        atomic_store_explicit(&record->number, number + !run.leads + 1, memory_order_release);
    }
}

static void ping_pong(uint64_t count)
{
    static uint64_t message;

    for (uint64_t turn = 0; turn < 2 * count; turn++, message++) {
        bool sends = turn % 2 == run.job.rank;

        if (sends && (run.flags & PERF_CHECK))
            perf_fill(out, size, message);
        transfer(sends, size);
        if (!sends && (run.flags & PERF_CHECK))
            perf_verify(in, size, message);
    }
}

static void ring_stream(uint64_t count)
{
    for (uint64_t i = 0; run.leads && i < count; i++)
        ring_send(size);
    for (uint64_t i = 0; !run.leads && i < count; i++)
        ring_receive(size);
    transfer(!run.leads, 0);
}

/* A window of small messages goes in one write. */
static void socket_stream(uint64_t count)
{
    size_t each = size ? size : 1, batch = run.job.window;

    while (batch > 1 && batch * each > SOCKET_BATCH)
        batch /= 2;
    for (; count > 0; count -= batch) {
        batch = batch < count ? batch : count;
        socket_transfer(run.leads, batch * each);
    }
    transfer(!run.leads, 0);
}

/* The sender writes the first half of each message while the receiver reads the second. */
static void two_sided_copy(uint64_t count)
{
    struct iovec local[COPY_BATCH], remote[COPY_BATCH];
    size_t half = size / 2, length = run.leads ? half : size - half;
    /* The kernel moves at most 2 GiB in a call. */
    size_t batch = size > PERF_MAX_SIZE / COPY_BATCH ? 1 : COPY_BATCH;

    for (int i = 0; i < COPY_BATCH; i++) {
        local[i] = (struct iovec){run.leads ? out : in + half, length};
        remote[i] =
            (struct iovec){run.leads ? shared->sides[1].in : shared->sides[0].out + half, length};
    }
    for (; count > 0; count -= batch) {
        batch = batch < count ? batch : count;
        perf_require((run.leads ? process_vm_writev : process_vm_readv)(
                         shared->sides[run.leads].pid, local, batch, remote, batch, 0),
                     "copy between processes");
    }
    transfer(!run.leads, 0);
}

static void local_copy(uint64_t count)
{
    for (; run.leads && count > 0; count--) {
        copy(in, out, size);
        atomic_signal_fence(memory_order_seq_cst); /* or only the last would be made */
    }
}

static void open_shared_memory(void)
{
    int fd = run.leads ? perf_require(memfd_create("weft-perf", 0), "create shared memory") : -1;
    char path[64];

    prctl(PR_SET_PTRACER, getppid()); /* Yama, where present, must admit the sibling */
    if (run.leads)
        perf_require(ftruncate(fd, sizeof(*shared)), "size shared memory");
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", getpid(), fd);
    fd = perf_require(open(perf_share(path, strlen(path), 0)->data, O_RDWR), "open shared memory");
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    perf_require(shared == MAP_FAILED ? -1 : 0, "map shared memory");
    shared->sides[run.job.rank].pid = getpid();
    shared->sides[run.job.rank].in = in;
    shared->sides[run.job.rank].out = out;
    writer.ring = &shared->rings[run.leads];
    reader.ring = &shared->rings[!run.leads];
    stride = sizeof(struct record) + (size < FRAGMENT ? size : FRAGMENT);
    stride = (stride + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    capacity = RING_BYTES / stride;
    perf_share(NULL, 0, 0);
}

/* As in Weft, loopback gets Reno. A default such as BBR would pace it, even if replaced later. */
static int open_socket(const struct sockaddr_storage *peer)
{
    const struct sockaddr_in *ipv4 = (const struct sockaddr_in *)peer;
    const int fd = perf_require(socket(peer->ss_family, SOCK_STREAM, 0), "create a socket");

    if (ipv4->sin_family == AF_INET && ipv4->sin_addr.s_addr == htonl(INADDR_LOOPBACK))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof("reno"));
    return fd;
}

static void open_connection(void)
{
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t length = perf_own_address(&storage);
    int on = 1, listener = -1;

    if (!run.leads) {
        listener = open_socket(&storage);
        perf_require(bind(listener, address, length), "bind a socket");
        perf_require(listen(listener, 1), "listen");
        perf_require(getsockname(listener, address, &length), "find the port");
    }

    const struct perf_frame *server = perf_share(address, length, 1);

    memcpy(&storage, server->data, sizeof(storage));
    if (run.leads) {
        connection = open_socket(&storage);
        perf_require(connect(connection, address, server->length), "connect");
    } else {
        connection = perf_require(accept(listener, NULL, NULL), "accept");
    }
    perf_require(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)),
                 "set TCP_NODELAY");
    perf_require(fcntl(connection, F_SETFL, O_NONBLOCK), "set O_NONBLOCK");
}

static perf_loop_fn *choose_loop(bool tcp)
{
    if (run.c->unit == PERF_MEBIBYTES ||
        (run.flags & (PERF_IOV | PERF_BOTH_WAYS | PERF_IDLE_PEERS | PERF_RING)))
        return NULL;
    if (run.c->loop != PERF_PING_PONG && (run.flags & (PERF_CHECK | PERF_DISTINCT)))
        return NULL; /* the loops below use one buffer */
    switch (run.c->loop) {
    case PERF_PING_PONG:
        if (tcp || (run.flags & PERF_CHECK) || size > CACHE_LINE - sizeof(struct record))
            return ping_pong;
        return line_ping_pong;
    case PERF_STREAM:
        if (tcp)
            return socket_stream;
        return size < COPY_THRESHOLD || (run.flags & PERF_NO_CMA) ? ring_stream : two_sided_copy;
    case PERF_RPC:
        return tcp && run.job.window > 1 ? socket_stream : NULL;
    case PERF_PUT:
    case PERF_GET:
        return tcp || run.c->unit != PERF_GIGABYTES ? NULL : local_copy;
    default:
        return NULL;
    }
}

void perf_run_bare(struct perf_result *result)
{
    static char *memory;
    const char *transport = run.job.transport;
    bool tcp = strcasecmp(transport, "tcp") == 0;
    bool shm = strcasecmp(transport, "shm") == 0 || strcasecmp(transport, "sm") == 0;

    size = run.job.size;

    perf_loop_fn *loop = choose_loop(tcp);
    size_t length =
        ((size > SOCKET_BATCH ? size : SOCKET_BATCH) | PERF_MAX_OFFSET) + 1 + PERF_MAX_OFFSET + 1;

    if (!loop || !(tcp || shm))
        return;
    memory = perf_allocate(2 * length);
    out = (char *)memset(memory, 1, length) + run.job.offset;
    in = out + length;
    (tcp ? open_connection : open_shared_memory)();
    perf_measure(loop, result);
}
