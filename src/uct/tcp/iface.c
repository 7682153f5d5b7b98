/* The device, the iface, and its progress. */
#include "uct/tcp/tcp.h"

#include "ucs/counters.h"
#include "ucs/log.h"

#include <stdlib.h>

enum {
    SMALLEST_BUFFER = 4 << 10,
    HOT_TURNS = 4,   /* a busy link yields to the others at least this often */
    IDLE_POLLS = 48, /* more than a round trip takes */
    GAP_STEP = 4,    /* nanoseconds */
};

#define LONGEST_GAP (2 * UCS_MICROSECOND)
#define FIELD(member) UCS_FIELD(struct tcp_iface_record, member, #member, NUMBER)

static const struct ucs_schema schema = {
    "tcp", sizeof(struct tcp_iface_record),
    (const struct ucs_field[]){FIELD(port), FIELD(accepted), FIELD(refused), FIELD(strays), {0}}};

bool tcp_buffer_grow(struct tcp_iface *iface, struct tcp_buffer *buffer, size_t size)
{
    if (!buffer->data && iface->spare_count)
        *buffer = iface->spares[--iface->spare_count];
    if (buffer->data && size <= buffer->size)
        return true;
    size = MAX(size + size / 2, SMALLEST_BUFFER);

    char *data = realloc(buffer->data, size);

    if (data)
        *buffer = (struct tcp_buffer){data, size};
    return data != NULL;
}

void tcp_buffer_release(struct tcp_iface *iface, struct tcp_buffer *buffer)
{
    if (!buffer->data)
        return;
    if (iface->spare_count < TCP_SPARE_BUFFERS)
        iface->spares[iface->spare_count++] = *buffer;
    else
        free(buffer->data);
    *buffer = (struct tcp_buffer){0};
}

static void push_held(struct tcp_iface *iface)
{
    while (!ucs_list_empty(&iface->held))
        tcp_push(ucs_container_of(iface->held.next, struct tcp_link, held));
    iface->burst++;
}

bool tcp_enter(struct tcp_iface *iface)
{
    const bool nested = iface->in_poll;

    iface->in_poll = true;
    return nested;
}

/* A completion may start another send_zc, which then waits for the next poll. */
static unsigned call_due(struct tcp_iface *iface)
{
    struct ucs_list due;
    unsigned count = 0;

    ucs_list_init(&due);
    ucs_list_splice(&due, &iface->due);
    for (; !ucs_list_empty(&due); count++) {
        struct tcp_link *link = ucs_container_of(due.next, struct tcp_link, due);

        ucs_list_detach(&link->due);
        tcp_end_loans(&link->out.copies, tcp_loans_written(&link->out, &link->out.copies), UCS_OK);
        if (link->unwatched && link->watch.fd >= 0 && !link->closing)
            tcp_link_fail(link, UCS_ERR_NO_MEMORY, "cannot watch the socket");
    }
    return count;
}

unsigned tcp_leave(struct tcp_iface *iface, bool nested)
{
    if (nested)
        return 0;

    const unsigned count = ucs_list_empty(&iface->due) ? 0 : call_due(iface);

    push_held(iface);
    iface->in_poll = false;
    return count;
}

static void unpark(struct tcp_iface *iface)
{
    if (ucs_likely(!iface->parked) || iface->super.host->paused)
        return;
    iface->parked = false;
    iface->idle_polls = 0;
    ucs_list_for_each (node, &iface->links) {
        struct tcp_link *link = ucs_container_of(node, struct tcp_link, list);

        link->parked = false;
        tcp_link_watch(link);
    }
}

/*
 * Each system call that finds nothing puts off the next a little more. That spares shm's latency
 * and a program that polls between small steps of work, and adds at most a few percent to a wait.
 */
static bool is_resting(struct tcp_iface *iface)
{
    if (iface->idle_polls < IDLE_POLLS) {
        iface->idle_polls++;
        return false;
    }

    const uint64_t now = ucs_now();

    if (now < iface->next_look && ucs_list_empty(&iface->due))
        return true;
    iface->idle_polls = MIN(iface->idle_polls + 1, LONGEST_GAP / GAP_STEP);
    iface->next_look = now + (uint64_t)iface->idle_polls * GAP_STEP;
    return false;
}

static bool is_pacing(struct tcp_iface *iface)
{
    if (iface->next_read && (iface->unread.link || ucs_now() >= iface->next_read))
        iface->next_read = 0;
    return iface->next_read;
}

static unsigned poll_iface(struct uct_iface *super)
{
    struct tcp_iface *iface = tcp_iface(super);
    struct tcp_link *next = iface->unread.link ? iface->unread.link : iface->hot;
    struct tcp_link *hot = super->host->paused ? NULL : next;
    unsigned count = 0;

    push_held(iface);
    unpark(iface);
    if (is_resting(iface))
        return 0;
    tcp_enter(iface);
    /* A pause counts as work, or on a crowded host it would give the core away for a slice. */
    if (hot && (is_pacing(iface) || tcp_receive(hot))) {
        iface->idle_polls = 0;
        iface->streak = hot == iface->hot ? 0 : iface->streak;
        count = 1;
    }
    /* With nothing but the hot link, the host's own rare look at the poller is enough. */
    if (!hot || hot->out.blocked ||
        (iface->users > 1 && (!count || ++iface->busy_polls % HOT_TURNS == 0)))
        count += ucs_poller_poll(super->host->poller);
    return count + tcp_leave(iface, false);
}

static bool arm(struct uct_iface *super)
{
    struct tcp_iface *iface = tcp_iface(super);
    struct tcp_link *hot = iface->hot;

    iface->hot = NULL;
    iface->streak = 0;
    iface->next_look = 0;
    if (hot)
        tcp_link_watch(hot);
    push_held(iface);
    unpark(iface);
    return ucs_list_empty(&iface->due) && (!iface->unread.link || super->host->paused);
}

static void timer_expired(struct ucs_timer *timer)
{
    struct tcp_iface *iface = ucs_container_of(timer, struct tcp_iface, timer);
    const uint64_t now = ucs_now();
    const bool nested = tcp_enter(iface);

    tcp_callers_check(iface, now);
    tcp_dials_check(iface, now);
    tcp_links_check(iface, now);
    tcp_pipe_check(iface);
    tcp_leave(iface, nested);
}

static bool reaches(const struct uct_iface *iface, const uint8_t *address, size_t length)
{
    union uct_ip_address candidates[UCT_IP_CANDIDATES];

    return uct_ip_unpack(tcp_ip(iface), address, length, candidates) != 0;
}

static void close_iface(struct uct_iface *super)
{
    struct tcp_iface *iface = tcp_iface(super);

    ucs_poller_drop(super->host->poller, &iface->listener);
    tcp_callers_check(iface, UINT64_MAX);
    ucs_list_for_each (node, &iface->links) {
        struct tcp_link *link = ucs_container_of(node, struct tcp_link, list);

        if (link->out.blocked)
            tcp_push(link);
        tcp_link_free(link);
    }
    ucs_poller_drop(super->host->poller, &iface->timer.watch);
    ucs_close_fd(iface->reserve_fd);
    tcp_pipe_close(&iface->pipe);
    ucs_unpublish(iface->record);
    while (iface->spare_count)
        free(iface->spares[--iface->spare_count].data);
    free(iface->inbox);
    free(iface);
}

static ucs_status_t open_iface(struct uct_device *device, struct uct_host *host,
                               struct uct_iface **result)
{
    struct tcp_iface *iface = malloc(sizeof(*iface));

    if (!iface)
        return ucs_fail(UCS_ERR_NO_MEMORY, "tcp: out of memory.");
    *iface = (struct tcp_iface){.listener.fd = -1,
                                .timer.watch.fd = -1,
                                .reserve_fd = -1,
                                .pipe.fds = {-1, -1},
                                .burst = 1,
                                .inbox = malloc(TCP_INBOX_SIZE),
                                .record = ucs_publish(&schema, host->record, "%s", device->name)};
    uct_iface_init(&iface->super, device, host);
    iface->super.latency = 10e-6;
    iface->super.bandwidth = tcp_ip(&iface->super)->bandwidth;
    ucs_list_init(&iface->held);
    ucs_list_init(&iface->due);
    ucs_list_init(&iface->links);
    ucs_list_init(&iface->dials);
    ucs_list_init(&iface->callers);

    ucs_status_t status = iface->inbox && iface->record
                              ? ucs_timer_open(&iface->timer, host->poller, timer_expired)
                              : ucs_fail(UCS_ERR_NO_MEMORY, "tcp: out of memory.");

    if (status == UCS_OK)
        status = tcp_listen(iface);
    if (status == UCS_OK)
        *result = &iface->super;
    else
        close_iface(&iface->super);
    return status;
}

static void release(struct uct_device *super)
{
    struct tcp_device *device = ucs_container_of(super, struct tcp_device, super);

    uct_ip_release(&device->ip);
    free(device);
}

static const struct uct_transport transport = {
    .send = tcp_send,
    .reserve = tcp_reserve,
    .commit = tcp_commit,
    .send_zc = tcp_send_zc,
    .send_pages = tcp_send_pages,
    .flush = tcp_flush,
    .poll = poll_iface,
    .arm = arm,
    .reaches = reaches,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .describe = tcp_describe,
    .open = open_iface,
    .close = close_iface,
    .release = release,
    .id = UCT_TCP,
};

void uct_tcp_probe(struct uct_probe *probe)
{
    struct tcp_device *device = calloc(1, sizeof(*device));

    if (!device)
        return probe->unusable(probe, UCT_TCP, NULL, "out of memory");
    if (!uct_ip_discover(&device->ip, probe, UCT_TCP))
        return free(device);
    device->super.transport = &transport;
    memcpy(device->super.name, device->ip.name, UCT_NAME_MAX);
    probe->found(probe, &device->super);
}
