/* Output. The first message of a burst leaves at once, and the rest share system calls. */
#include "uct/tcp/tcp.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

enum {
    SMALL = 2 << 10,        /* cheaper to copy than to describe to the kernel */
    GATHER = 256 << 10,     /* a burst is written whenever it reaches this */
    BACKLOG = 256 << 10,    /* what is kept for a full socket, give or take one message */
    LARGEST_PACKET = 65215, /* 64 KiB, less the room that Linux leaves for headers */
    LENT_COPIES = 4 << 20,  /* about what is written between two polls */
    LENT_PAGES = 6 << 20,   /* about what the peer may have yet to read */
};

static const char zeros[8];

static size_t queued(const struct tcp_output *out)
{
    return out->tail - out->head;
}

/* The stream offset of the next byte to be queued. */
static uint64_t end_offset(const struct tcp_output *out)
{
    return out->written + queued(out) + out->lent_unsent;
}

UCS_INLINE char *append_frame(struct tcp_output *out, enum tcp_kind kind, unsigned type,
                              uint64_t word, size_t length)
{
    struct tcp_frame *frame = (struct tcp_frame *)(out->buffer.data + out->tail);

    *frame = (struct tcp_frame){word, (uint32_t)length, (uint16_t)type, kind};
    return (char *)(frame + 1);
}

UCS_INLINE void append(struct tcp_output *out, unsigned type, uint64_t word, const void *data,
                       size_t length)
{
    const size_t tail = out->tail + tcp_frame_size(length);

    /* Clears the padding, which would otherwise leak old bytes. */
    memset(out->buffer.data + tail - 8, 0, 8);

    char *payload = append_frame(out, TCP_MESSAGE, type, word, length);

    out->tail = tail;
    ucs_copy(payload, data, length);
}

/* Whether the link can take `size` more bytes, for which the buffer then has room. */
static bool admit(struct tcp_link *link, size_t size)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);
    struct tcp_output *out = &link->out;

    if (!link->super.ready || link->error || out->lent_unsent ||
        (out->blocked && queued(out) >= BACKLOG))
        return false;
    if (out->tail + size <= out->buffer.size)
        return true;

    /* Frames stay aligned, however much of the first has been written. */
    const size_t spent = out->head & ~(size_t)7;

    if (spent) {
        memmove(out->buffer.data, out->buffer.data + spent, out->tail - spent);
        out->head -= spent;
        out->tail -= spent;
    }
    if (tcp_buffer_grow(iface, &out->buffer, out->tail + size))
        return true;
    tcp_wake_in(iface, TCP_RECHECK);
    return false;
}

/* Returns how much the socket took. */
static size_t write_parts(struct tcp_link *link, struct iovec *parts, size_t count)
{
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    const ssize_t result = count == 1
                               ? send(link->watch.fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                               : sendmsg(link->watch.fd, &message, MSG_NOSIGNAL);
    const size_t taken = (size_t)MAX(result, 0);

    if (result < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
        link->error = errno;
    tcp_count_write(link, taken);
    return taken;
}

void tcp_drop_output(struct tcp_link *link)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);
    struct tcp_output *out = &link->out;

    if (iface->pipe.held && iface->pipe.link == link)
        tcp_pipe_close(&iface->pipe);
    out->head = out->tail = out->limit = 0;
    out->blocked = false;
    link->record->queued = 0;
    ucs_list_detach(&link->held);
    tcp_buffer_release(iface, &out->buffer);
}

/* Leaves the rest of the link's output to the next poll. */
static void hold(struct tcp_link *link)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    ucs_list_enlist(&iface->held, &link->held);
    if (!iface->in_poll)
        iface->super.host->poll_soon(iface->super.host);
}

/* A packet costs the same however short, so the writes of a burst fill each other's last ones. */
static void cork(struct tcp_link *link, bool corked)
{
    const int value = corked;

    if (link->out.corked != corked)
        setsockopt(link->watch.fd, IPPROTO_TCP, TCP_CORK, &value, sizeof(value));
    link->out.corked = corked;
}

/*
 * A cork keeps back less than one segment, and where those are small the kernel sends many as one
 * packet. Returns how much of a write of `size` would make a short one.
 */
static size_t excess(struct tcp_link *link, size_t size)
{
    struct tcp_output *out = &link->out;
    int segment = 0;
    socklen_t length = sizeof(segment);

    if (!link->remote || !out->corked || size < GATHER / 2)
        return 0;
    if (!out->packet &&
        getsockopt(link->watch.fd, IPPROTO_TCP, TCP_MAXSEG, &segment, &length) == 0 && segment > 0)
        out->packet = LARGEST_PACKET - LARGEST_PACKET % (unsigned)segment;
    return out->packet ? size % out->packet : 0;
}

static void after_write(struct tcp_link *link)
{
    struct uct_host *host = link->super.iface->host;
    struct tcp_output *out = &link->out;
    const bool was_blocked = out->blocked;

    if (link->error)
        return tcp_link_break(link, link->error);
    if (queued(out) || out->lent_unsent) {
        out->limit = 0;
        out->blocked = true;
        link->record->queued = queued(out) + out->lent_unsent;
        link->record->stalls++;
        ucs_list_detach(&link->held);
        host->poll_soon(host);
    } else {
        tcp_drop_output(link);
        if (out->corked)
            hold(link);
    }
    if (out->blocked != was_blocked)
        tcp_link_watch(link);
    if (out->returns_owed)
        tcp_return_pages(link);
}

/* Describes the last `unsent` bytes of a payload and its padding. Returns the number of parts. */
static size_t describe_payload(struct iovec *parts, const char *data, size_t length, size_t unsent)
{
    const size_t padding = MIN(tcp_padding(length), unsent), rest = unsent - padding;
    size_t count = 0;

    if (rest)
        parts[count++] = (struct iovec){(char *)data + length - rest, rest};
    if (padding)
        parts[count++] = (struct iovec){(char *)zeros, padding};
    return count;
}

/*
 * Writes the buffer and then the end of a payload, but for the last `kept` bytes.
 * Returns how much of the payload is left.
 */
static size_t write_with(struct tcp_link *link, const char *data, size_t length, size_t unsent,
                         size_t kept)
{
    struct tcp_output *out = &link->out;
    struct iovec parts[3] = {{out->buffer.data + out->head, queued(out)}};
    size_t count = 1 + describe_payload(parts + 1, data, length, unsent);

    for (; count > 1 && kept >= parts[count - 1].iov_len; count--)
        kept -= parts[count - 1].iov_len;
    parts[count - 1].iov_len -= kept;

    const size_t taken = write_parts(link, parts, count), from_buffer = MIN(taken, queued(out));

    out->head += from_buffer;
    return unsent - (taken - from_buffer);
}

static void gather(struct tcp_link *link)
{
    link->record->queued = queued(&link->out);
    link->out.limit = MIN(link->out.buffer.size, GATHER);
    hold(link);
}

/* Copies the end of a payload to the buffer, which has room. */
static void keep_payload(struct tcp_output *out, const char *data, size_t length, size_t unsent)
{
    struct iovec rest[2];
    const size_t count = describe_payload(rest, data, length, unsent);

    if (!queued(out))
        out->head = out->tail = tcp_padding(unsent);
    for (size_t i = 0; i < count; i++) {
        memcpy(out->buffer.data + out->tail, rest[i].iov_base, rest[i].iov_len);
        out->tail += rest[i].iov_len;
    }
}

/* Returns whether to go on, and copy any of the lent payload that is left. */
static bool write_pages(struct tcp_link *link)
{
    if (queued(&link->out))
        write_with(link, NULL, 0, 0, 0);
    return !queued(&link->out) && tcp_splice(link);
}

/* With `more`, a last short packet waits for the next poll, and for what is sent until then. */
static void push(struct tcp_link *link, bool more)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);
    struct tcp_output *out = &link->out;
    const bool splices = out->lent_unsent && out->splices;

    if (more || splices)
        cork(link, true);

    const size_t kept = more && !splices ? excess(link, queued(out) + out->lent_unsent) : 0;

    if ((!splices || write_pages(link)) && (queued(out) || out->lent_unsent))
        out->lent_unsent = write_with(link, out->lent, out->lent_length, out->lent_unsent, kept);
    if (!more)
        cork(link, false);

    const bool trimmed = kept && queued(out) + out->lent_unsent == kept;

    if (trimmed) {
        keep_payload(out, out->lent, out->lent_length, out->lent_unsent);
        out->lent_unsent = 0;
    }
    if (tcp_loans_written(out, &out->copies))
        ucs_list_enlist(&iface->due, &link->due);
    if (trimmed)
        gather(link);
    else
        after_write(link);
}

void tcp_push(struct tcp_link *link)
{
    push(link, false);
}

static bool in_burst(const struct tcp_link *link)
{
    const struct tcp_iface *iface = tcp_iface(link->super.iface);

    return iface->in_poll || link->out.burst == iface->burst;
}

/* Decides when what has just been appended will leave. */
static void dispatch(struct tcp_link *link)
{
    struct tcp_output *out = &link->out;

    link->record->queued = queued(out);
    if (out->blocked)
        return;
    if (!in_burst(link)) {
        tcp_push(link);
    } else if (queued(out) < GATHER) {
        gather(link);
    } else {
        cork(link, true);
        write_with(link, NULL, 0, 0, 0);
        after_write(link);
    }
}

/* Writes straight from the caller's memory, and copies only what the socket does not take. */
static void send_directly(struct tcp_link *link, unsigned type, uint64_t word, const char *data,
                          size_t length)
{
    struct tcp_output *out = &link->out;
    const size_t padded = ucs_align_up(length, 8);

    append_frame(out, TCP_MESSAGE, type, word, length);
    out->tail += sizeof(struct tcp_frame);
    cork(link, in_burst(link));

    const size_t kept = excess(link, queued(out) + padded);

    keep_payload(out, data, length, write_with(link, data, length, padded, kept));
    if (kept && queued(out) == kept)
        gather(link);
    else
        after_write(link);
}

static UCS_NOINLINE bool send_slowly(struct tcp_link *link, unsigned type, uint64_t word,
                                     const void *data, size_t length)
{
    const size_t size = tcp_frame_size(length);

    if (!admit(link, size))
        return false;
    if (length <= SMALL || link->out.blocked ||
        (in_burst(link) && length < GATHER / 2 && queued(&link->out) + size < GATHER)) {
        append(&link->out, type, word, data, length);
        dispatch(link);
    } else {
        send_directly(link, type, word, data, length);
    }
    return true;
}

bool tcp_send(struct uct_link *super, unsigned type, uint64_t word, const void *data, size_t length)
{
    struct tcp_link *link = tcp_link(super);

    if (ucs_unlikely(length > SMALL || link->out.tail + tcp_frame_size(length) > link->out.limit))
        return send_slowly(link, type, word, data, length);
    append(&link->out, type, word, data, length);
    return true;
}

void *tcp_reserve(struct uct_link *super, size_t length)
{
    struct tcp_link *link = tcp_link(super);
    const size_t size = tcp_frame_size(length);

    if (link->out.tail + size > link->out.limit && !admit(link, size))
        return NULL;
    return link->out.buffer.data + link->out.tail + sizeof(struct tcp_frame);
}

void tcp_commit(struct uct_link *super, unsigned type, uint64_t word, size_t length)
{
    struct tcp_link *link = tcp_link(super);
    struct tcp_output *out = &link->out;
    char *payload = append_frame(out, TCP_MESSAGE, type, word, length);

    if (tcp_padding(length))
        memset(payload + length, 0, tcp_padding(length));
    out->tail += tcp_frame_size(length);
    if (out->tail > out->limit)
        dispatch(link);
}

static bool lend(struct tcp_link *link, enum tcp_kind kind, unsigned type, uint64_t word,
                 const void *data, size_t length, const struct uct_file *file,
                 struct uct_completion *completion)
{
    struct tcp_output *out = &link->out;
    const bool splices = kind == TCP_PAGES;
    struct tcp_loans *loans = splices ? &out->pages : &out->copies;
    const size_t most_kept = link->remote ? tcp_frame_size(LARGEST_PACKET) : 0;

    if (loans->count == TCP_LOANS ||
        loans->count * length >= (splices ? LENT_PAGES : LENT_COPIES) || out->blocked ||
        !admit(link, sizeof(struct tcp_frame) + most_kept)) {
        out->crowded = true;
        return false;
    }
    if (splices && !loans->count)
        tcp_limit_unsent(link, true);
    append_frame(out, kind, type, word, length);
    out->tail += sizeof(struct tcp_frame);
    out->lent = data;
    out->lent_length = length;
    out->lent_unsent = ucs_align_up(length, 8);
    out->lender = loans;
    out->splices = splices;
    out->file = file;
    loans->list[loans->count++] = completion;
    push(link, splices || loans->count > 1 || out->crowded);
    out->crowded = false;
    link->super.iface->host->poll_soon(link->super.iface->host);
    return true;
}

bool tcp_send_zc(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length, struct uct_completion *completion)
{
    if (!lend(tcp_link(link), TCP_PLACED, type, word, data, length, NULL, completion))
        return false;
    if (!link->min_pages)
        tcp_link_gauge(tcp_link(link));
    return true;
}

bool tcp_send_pages(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length, const struct uct_file *file, struct uct_completion *completion)
{
    return lend(tcp_link(link), TCP_PAGES, type, word, data, length, file, completion);
}

bool tcp_send_control(struct tcp_link *link, const void *bytes, size_t size)
{
    struct tcp_output *out = &link->out;

    if (!admit(link, size))
        return false;
    if (out->confirmed == end_offset(out))
        out->confirmed += size;
    memcpy(out->buffer.data + out->tail, bytes, size);
    out->tail += size;
    dispatch(link);
    return true;
}

bool tcp_is_acknowledged(const struct tcp_link *link, uint64_t offset)
{
    int unacknowledged;

    return offset <= link->out.written && ioctl(link->watch.fd, SIOCOUTQ, &unacknowledged) == 0 &&
           offset + (uint64_t)unacknowledged <= link->out.written;
}

/* Being in our kernel is not enough: it drops unsent bytes if input meets a closed socket. */
ucs_status_t tcp_flush(struct uct_link *super, struct uct_completion *completion)
{
    struct tcp_link *link = tcp_link(super);
    struct tcp_output *out = &link->out;
    const uint64_t offset = end_offset(out);
    const struct tcp_frame request = {.word = offset + sizeof(request), .kind = TCP_FLUSH};

    if (!super->ready || link->error || out->flush_completion)
        return UCS_ERR_NO_RESOURCE;
    if (out->confirmed == offset || tcp_is_acknowledged(link, offset)) {
        out->confirmed = offset;
        return UCS_OK;
    }
    if (!tcp_send_control(link, &request, sizeof(request)))
        return UCS_ERR_NO_RESOURCE;
    out->flush_offset = offset;
    out->flush_completion = completion;
    tcp_wake_in(tcp_iface(super->iface), TCP_RECHECK);
    return UCS_INPROGRESS;
}

void tcp_check_flush(struct tcp_link *link)
{
    struct tcp_output *out = &link->out;

    if (out->flush_completion &&
        (out->flush_offset <= out->confirmed || tcp_is_acknowledged(link, out->flush_offset)))
        tcp_complete(&out->flush_completion, UCS_OK);
}
