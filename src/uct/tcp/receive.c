/*
 * Input. Whole frames are delivered from the iface's inbox. The rest of a payload that is cut off
 * goes straight to its place, or to a buffer that the link borrows meanwhile.
 */
#include "uct/tcp/tcp.h"

#include "ucs/process.h"

#include <errno.h>

enum {
    /* One large payload suggests another, so read little past it and that too is copied once. */
    LARGE = 192 << 10,
    READ_AHEAD = 1 << 10,
    /* Frames per poll. More would outrun the posted receives, and be copied once again. */
    BATCH = 64,
    PLACED_BATCH = 4 << 20,   /* bytes per poll; no fewer than we write, or input would pile up */
    BYTES_PER_PAUSED_NS = 32, /* some three times what a socket carries */
};

#define LONGEST_PAUSE (24 * UCS_MICROSECOND)

static bool reject(struct tcp_link *link)
{
    tcp_link_fail(link, UCS_ERR_IO_ERROR, "it sent a malformed frame");
    return false;
}

static bool handle_control(struct tcp_link *link, const struct tcp_frame *frame)
{
    const struct tcp_frame receipt = {.word = frame->word, .kind = TCP_RECEIPT};

    if (frame->length == 0 && frame->kind == TCP_FLUSH) {
        /* If there is no room, the output that fills it carries the kernel's acknowledgement. */
        tcp_send_control(link, &receipt, sizeof(receipt));
        return true;
    }
    if (frame->length == 0 && frame->kind == TCP_RETURN &&
        frame->word <= tcp_loans_written(&link->out, &link->out.pages)) {
        tcp_end_loans(&link->out.pages, frame->word, UCS_OK);
        if (!link->out.pages.count)
            tcp_limit_unsent(link, false);
        return true;
    }
    if (frame->length != 0 || frame->kind != TCP_RECEIPT || frame->word > link->out.written)
        return reject(link);
    link->out.confirmed = MAX(link->out.confirmed, frame->word);
    tcp_check_flush(link);
    return true;
}

/* Finds room for a payload that cannot be delivered from the inbox. */
static bool begin_payload(struct tcp_link *link, const struct tcp_frame *frame)
{
    const struct uct_host *host = link->super.iface->host;
    struct tcp_input *in = &link->in;

    if (frame->kind != TCP_MESSAGE && frame->length <= TCP_MAX_PLACED && host->place) {
        in->payload =
            host->place(&link->super, frame->type % UCT_TYPES, frame->word, frame->length);
    } else if (frame->kind == TCP_MESSAGE && frame->length <= TCP_MAX_MESSAGE) {
        if (!tcp_buffer_grow(tcp_iface(link->super.iface), &in->buffer, frame->length)) {
            tcp_link_fail(link, UCS_ERR_NO_MEMORY, "there is no memory for its message");
            return false;
        }
        in->payload = in->buffer.data;
    }
    in->frame = *frame;
    in->missing = ucs_align_up(frame->length, 8);
    return in->payload || reject(link);
}

static char *payload_cursor(const struct tcp_input *in, size_t *room)
{
    *room = in->missing - MIN(in->missing, tcp_padding(in->frame.length));
    return in->payload + in->frame.length - *room;
}

static void advance_payload(struct tcp_link *link, size_t count)
{
    struct tcp_input *in = &link->in;

    in->missing -= count;
    if (in->missing)
        return;
    if (in->frame.kind == TCP_PAGES) {
        link->out.returns_owed++;
        tcp_return_pages(link);
    }
    uct_deliver(link->super.iface->host, &link->super, in->frame.type, in->frame.word, in->payload,
                in->frame.length);
    in->payload = NULL;
    tcp_buffer_release(tcp_iface(link->super.iface), &in->buffer);
}

/* Leaves what is beyond one batch in the inbox. */
static void parse(struct tcp_link *link, const char *at, const char *end)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);
    const struct uct_host *host = iface->super.host;

    iface->unread.link = NULL;
    for (unsigned count = 0; (size_t)(end - at) >= sizeof(struct tcp_frame); count++) {
        if (count == BATCH) {
            iface->unread.link = link;
            iface->unread.at = at;
            iface->unread.end = end;
            return;
        }

        const struct tcp_frame *frame = (const struct tcp_frame *)at;
        const size_t padded = ucs_align_up(frame->length, 8);

        at += sizeof(*frame);

        const size_t present = MIN(padded, (size_t)(end - at));

        if (ucs_likely(frame->kind == TCP_MESSAGE && present == padded)) {
            uct_deliver(host, &link->super, frame->type, frame->word, at, frame->length);
        } else if (frame->kind > TCP_PAGES) {
            if (!handle_control(link, frame))
                return;
        } else {
            if (!begin_payload(link, frame))
                return;
            memcpy(link->in.payload, at, MIN(present, frame->length));
            advance_payload(link, present);
        }
        at += present;
    }
    link->in.header_bytes = (size_t)(end - at);
    if (at != end)
        memcpy(&link->in.frame, at, link->in.header_bytes);
}

_Static_assert((size_t)TCP_INBOX_SIZE <= TCP_MAX_MESSAGE, "parse checks no whole frame's length");

static size_t read_ahead(const struct tcp_input *in)
{
    return in->frame.length >= LARGE ? READ_AHEAD : TCP_INBOX_SIZE;
}

static ssize_t read_payload(struct tcp_link *link, char *inbox)
{
    const struct tcp_input *in = &link->in;
    char padding[8];
    struct iovec parts[3];
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ucs_count_of(parts)};

    parts[0].iov_base = payload_cursor(in, &parts[0].iov_len);
    parts[1] = (struct iovec){padding, in->missing - parts[0].iov_len};
    parts[2] = (struct iovec){inbox, read_ahead(in)};
    return recvmsg(link->watch.fd, &message, 0);
}

static void end_input(struct tcp_link *link, int error)
{
    /* A write that came first has taken the socket's error for itself. */
    error = link->error ? link->error : error;
    tcp_check_flush(link);
    tcp_link_fail(link, ucs_errno_status(error),
                  error == EPIPE ? "it closed the connection" : strerror(error));
}

/*
 * A reader that is hard on the heels of a stream takes it packet by packet, and each read competes
 * with the kernel's delivery for the socket. So let some gather, but for only a small part of the
 * time that the rest of the payload will take, or that the stream has taken so far.
 */
static void pace(struct tcp_link *link, size_t count, uint64_t start, bool drained)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    if (link != iface->hot)
        return;
    iface->run = link->in.missing ? iface->run + count : 0;

    const uint64_t pause =
        MIN((link->in.missing + iface->run / 4) / BYTES_PER_PAUSED_NS, LONGEST_PAUSE);

    if (drained && count < LARGE && pause >= UCS_MICROSECOND)
        iface->next_read = (start ? start : ucs_now()) + pause;
}

/* Sets `more` if it has begun a placed payload, of which the socket seems to hold more. */
static bool read_once(struct tcp_link *link, bool *more)
{
    char *inbox = tcp_iface(link->super.iface)->inbox;
    struct tcp_input *in = &link->in;
    const size_t kept = in->header_bytes;
    const uint64_t start = in->payload ? ucs_now() : 0;
    const size_t room = in->payload ? in->missing + read_ahead(in) : TCP_INBOX_SIZE - kept;
    const ssize_t result =
        in->payload ? read_payload(link, inbox) : recv(link->watch.fd, inbox + kept, room, 0);

    *more = false;
    if (result < 0 && (errno == EAGAIN || errno == EINTR))
        return false;
    if (result <= 0) {
        end_input(link, result ? errno : EPIPE);
        return true;
    }

    const size_t placed = MIN((size_t)result, in->missing);

    link->record->reads++;
    link->record->received += (size_t)result;
    if (placed)
        advance_payload(link, placed);
    if (kept)
        memcpy(inbox, &in->frame, kept);
    parse(link, inbox, inbox + kept + ((size_t)result - placed));
    pace(link, (size_t)result, start, (size_t)result < room);
    *more = (size_t)result == room && in->missing && in->frame.kind != TCP_MESSAGE &&
            link->watch.fd >= 0;
    return true;
}

bool tcp_receive(struct tcp_link *link)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    while (iface->unread.link) {
        const bool is_own = iface->unread.link == link;

        parse(iface->unread.link, iface->unread.at, iface->unread.end);
        if (is_own)
            return true;
    }

    const uint64_t enough = link->record->received + PLACED_BATCH;
    bool more;
    const bool happened = read_once(link, &more);

    while (more && link->record->received < enough)
        read_once(link, &more);
    return happened;
}
