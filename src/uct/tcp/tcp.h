/* The tcp transport: one socket per link. See docs/tcp.md. */
#ifndef UCT_TCP_H
#define UCT_TCP_H

#include "uct/ip.h"
#include "uct/tcp/wire.h"

enum {
    TCP_INBOX_SIZE = 256 << 10,
    TCP_SPARE_BUFFERS = 4,
    TCP_LOANS = 8,
};

#define TCP_RECHECK (20 * UCS_MILLISECOND) /* for what the kernel gives no event for */

/* A link holds one only while it has bytes to keep. */
struct tcp_buffer {
    char *data;
    size_t size;
};

struct tcp_link_record {
    char local[UCT_IP_TEXT], remote[UCT_IP_TEXT];
    uint64_t queued, sent, spliced, received; /* bytes */
    uint64_t writes, reads, stalls;
};

struct tcp_iface_record {
    uint64_t accepted, refused, strays;
    uint16_t port;
};

/* The calls of send_zc, or of send_pages, that have yet to complete; oldest first. */
struct tcp_loans {
    size_t count;
    struct uct_completion *list[TCP_LOANS];
};

struct tcp_output {
    struct tcp_buffer buffer;
    size_t head, tail;  /* of the unsent bytes */
    size_t limit;       /* sends may fill the buffer to here with no other check; often 0 */
    uint64_t burst;     /* the iface's, when this link last wrote */
    uint64_t written;   /* bytes given to the kernel */
    uint64_t confirmed; /* no flush needs to wait for the stream before this offset */
    uint32_t packet;    /* the most that the kernel sends as one, once we know */
    bool blocked;       /* the socket is full */
    bool corked;        /* the kernel keeps back a last, short packet */

    /* The payload of the latest loan, which follows the buffer. The count includes its padding. */
    const char *lent;
    size_t lent_length, lent_unsent;
    const struct tcp_loans *lender;
    const struct uct_file *file; /* where its pages come from, or NULL */
    bool crowded;          /* a loan was refused since the last one, so more will follow the next */
    bool splices;          /* the rest of it need not be copied */
    uint32_t returns_owed; /* to the peer, for its pages */
    struct tcp_loans copies, pages;

    uint64_t flush_offset;
    struct uct_completion *flush_completion;
};

struct tcp_input {
    struct tcp_frame frame; /* one that has not all arrived */
    size_t header_bytes;    /* how much of it has, if not even the header is whole */
    char *payload;          /* where its payload is going, or NULL */
    size_t missing;         /* of the payload and its padding */
    struct tcp_buffer buffer;
};

struct tcp_link {
    struct uct_link super;
    struct tcp_output out;
    struct tcp_input in;
    struct ucs_watch watch;
    struct tcp_link_record *record;
    struct tcp_dial *dial; /* until it is ready */
    int error;             /* output has ended with this errno; the input is still delivered */
    bool remote;           /* not loopback, so it can be cut */
    bool parked;           /* has input that a paused host does not want */
    bool unwatched;        /* epoll refused it */
    bool closing;          /* disconnected, and still sending what it had accepted */
    uint8_t suspicion;     /* checks in a row that found it waiting for the peer's kernel */
    struct ucs_list list, held, due;
};

struct tcp_pipe {
    int fds[2];
    size_t held; /* the next bytes of `link`, whose socket is full */
    const struct tcp_link *link;
    bool used; /* since the last check */
};

struct tcp_device {
    struct uct_device super;
    struct uct_ip ip;
};

struct tcp_iface {
    struct uct_iface super;
    struct tcp_link *hot;  /* read directly, and not through epoll */
    struct tcp_link *last; /* the source of the latest `streak` reads */
    unsigned streak;
    unsigned users; /* the host's links, and connections that may become one */
    unsigned idle_polls, busy_polls;
    uint64_t next_look; /* when a long idle iface next asks the kernel */
    uint64_t next_read; /* of the hot link, or 0 */
    size_t run;         /* bytes read since a read last ended with a frame */
    uint64_t burst;     /* counts polls; a burst is what is sent between two */
    bool in_poll, parked;
    struct ucs_list held; /* links with gathered output */
    struct ucs_list due;  /* links that owe the host a call */
    struct ucs_list links, dials, callers;
    char *inbox; /* every link reads into this */
    struct {
        struct tcp_link *link; /* NULL when the inbox is empty */
        const char *at, *end;
    } unread;
    struct tcp_buffer spares[TCP_SPARE_BUFFERS];
    unsigned spare_count;
    struct tcp_pipe pipe;

    struct ucs_watch listener;
    int reserve_fd; /* given up to turn a caller away when descriptors have run out */
    struct ucs_timer timer;
    uint64_t next_check; /* for signs of life */
    struct tcp_iface_record *record;
    struct tcp_link_record unpublished; /* for links that have no record of their own */
};

static inline struct tcp_iface *tcp_iface(const struct uct_iface *iface)
{
    return ucs_container_of(iface, struct tcp_iface, super);
}

static inline struct tcp_link *tcp_link(const struct uct_link *link)
{
    return ucs_container_of(link, struct tcp_link, super);
}

static inline const struct uct_ip *tcp_ip(const struct uct_iface *iface)
{
    return &ucs_container_of(iface->device, struct tcp_device, super)->ip;
}

static inline void tcp_count_users(struct tcp_iface *iface, int change)
{
    iface->users += (unsigned)change;
    iface->super.active = iface->users != 0;
}

static inline void tcp_wake_in(struct tcp_iface *iface, uint64_t delay)
{
    ucs_timer_start(&iface->timer, ucs_now() + delay);
}

static inline void tcp_count_write(struct tcp_link *link, size_t bytes)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);

    link->record->writes++;
    link->record->sent = link->out.written += bytes;
    link->out.burst = iface->burst;
    iface->idle_polls = 0;
}

/* How many of the loans the kernel has taken whole. */
static inline size_t tcp_loans_written(const struct tcp_output *out, const struct tcp_loans *loans)
{
    return loans->count - (out->lent_unsent && out->lender == loans);
}

/* iface.c */

/* Makes a buffer at least this large, keeping its contents. */
bool tcp_buffer_grow(struct tcp_iface *iface, struct tcp_buffer *buffer, size_t size);
void tcp_buffer_release(struct tcp_iface *iface, struct tcp_buffer *buffer);
/* Upcalls go between these two, so that what they send leaves in one write. They may nest. */
bool tcp_enter(struct tcp_iface *iface);
unsigned tcp_leave(struct tcp_iface *iface, bool nested);

/* link.c */

struct tcp_link *tcp_link_new(struct tcp_iface *iface, const struct uct_dial *dial);
/* Gives the link its connected socket, and makes it ready. */
void tcp_link_start(struct tcp_link *link, int fd, bool remote);
/* Sets min_pages if the path is short. */
void tcp_link_gauge(struct tcp_link *link);
/* Whether the socket takes only a little more than it can send at once. */
void tcp_limit_unsent(const struct tcp_link *link, bool limited);
void tcp_link_publish(struct tcp_link *link);
/* Brings the events that are watched into line with the link's state. */
void tcp_link_watch(struct tcp_link *link);
/* Ends the output. The link fails once its input has been delivered. */
void tcp_link_break(struct tcp_link *link, int error);
/* Closes the socket and tells the host. */
void tcp_link_fail(struct tcp_link *link, ucs_status_t status, const char *cause);
void tcp_link_free(struct tcp_link *link);
void tcp_links_check(struct tcp_iface *iface, uint64_t now);
/* Returns whether the peer is on another network stack. */
bool tcp_tune_socket(const struct tcp_iface *iface, int fd, const union uct_ip_address *peer);
void tcp_tune_for_loopback(int fd);
void tcp_disconnect(struct uct_link *link, ucs_status_t status);
void tcp_describe(const struct uct_link *link, FILE *stream);

/* send.c */

bool tcp_send(struct uct_link *link, unsigned type, uint64_t word, const void *data, size_t length);
void *tcp_reserve(struct uct_link *link, size_t length);
void tcp_commit(struct uct_link *link, unsigned type, uint64_t word, size_t length);
bool tcp_send_zc(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                 size_t length, struct uct_completion *completion);
bool tcp_send_pages(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length, const struct uct_file *file, struct uct_completion *completion);
ucs_status_t tcp_flush(struct uct_link *link, struct uct_completion *completion);
/* Sends bytes that no flush waits for, if there is room. */
bool tcp_send_control(struct tcp_link *link, const void *bytes, size_t size);
/* Writes as much of the queued output as the socket takes. */
void tcp_push(struct tcp_link *link);
void tcp_drop_output(struct tcp_link *link);
/* Asks the kernel whether the peer's has acknowledged the stream up to `offset`. */
bool tcp_is_acknowledged(const struct tcp_link *link, uint64_t offset);

static inline void tcp_complete(struct uct_completion **slot, ucs_status_t status)
{
    struct uct_completion *completion = *slot;

    *slot = NULL;
    if (completion)
        completion->done(completion, status);
}

/* Completes the flush, if there is one and it is done. */
void tcp_check_flush(struct tcp_link *link);

/* splice.c */

/* Writes what it can of the lent payload. Returns whether to go on, and copy any that is left. */
bool tcp_splice(struct tcp_link *link);
/* Completes the oldest. */
void tcp_end_loans(struct tcp_loans *loans, size_t count, ucs_status_t status);
/* Tells the peer of the pages that we have read, if there are any and there is room. */
void tcp_return_pages(struct tcp_link *link);
void tcp_pipe_close(struct tcp_pipe *pipe);
/* Closes the pipe if it is no longer in use. */
void tcp_pipe_check(struct tcp_iface *iface);

/* receive.c */

/* Delivers a batch, after reading if none is waiting. Returns whether anything happened. */
bool tcp_receive(struct tcp_link *link);

/* connect.c */

ucs_status_t tcp_connect(struct uct_iface *iface, const struct uct_dial *dial,
                         struct uct_link **link, char reason[UCT_REASON_MAX]);
void tcp_dial_end(struct tcp_link *link);
void tcp_dials_check(struct tcp_iface *iface, uint64_t now);

/* A connection whose greetings are under way. */
struct tcp_handshake {
    struct ucs_watch watch;
    struct tcp_greeting greeting; /* the one that is arriving */
    size_t received;
    bool remote;
};

/* Returns 0 once the greeting is whole, or else EAGAIN, EPROTO for a foreign one, or an errno. */
int tcp_read_greeting(struct tcp_handshake *handshake);
struct tcp_greeting tcp_greeting(enum tcp_step step, ucs_status_t status, uint64_t uid);
void tcp_write_greeting(int fd, struct tcp_greeting greeting);

/* listen.c */

ucs_status_t tcp_listen(struct tcp_iface *iface);
/* Takes over a socket that has just been accepted. */
void tcp_greet(struct tcp_iface *iface, int fd, const union uct_ip_address *peer);
/* Drops the callers that have been silent too long; all of them, for a `now` of UINT64_MAX. */
void tcp_callers_check(struct tcp_iface *iface, uint64_t now);

#endif
