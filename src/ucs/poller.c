#include "ucs/poller.h"

#include "ucs/list.h"
#include "ucs/log.h"

#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

static ucs_status_t report(const char *action)
{
    return ucs_fail(ucs_errno_status(errno), "cannot %s: %m.%s", action,
                    errno == EMFILE ? " Raise ulimit -n." : "");
}

ucs_status_t ucs_poller_open(struct ucs_poller *poller)
{
    *poller = (struct ucs_poller){.fd = ucs_own_fd(epoll_create1(EPOLL_CLOEXEC))};
    return poller->fd < 0 ? report("create an epoll descriptor") : UCS_OK;
}

void ucs_poller_close(struct ucs_poller *poller)
{
    ucs_close_fd(poller->fd);
}

ucs_status_t ucs_poller_watch(struct ucs_poller *poller, struct ucs_watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    const int operation = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;

    if (events == watch->events)
        return UCS_OK;
    if (epoll_ctl(poller->fd, operation, watch->fd, &event) != 0 && events)
        return report("watch a descriptor");
    watch->events = events;
    for (int i = 0; !events && i < poller->batch_size; i++)
        if (poller->batch[i].data.ptr == watch)
            poller->batch[i].data.ptr = NULL;
    return UCS_OK;
}

void ucs_poller_drop(struct ucs_poller *poller, struct ucs_watch *watch)
{
    ucs_poller_watch(poller, watch, 0);
    ucs_close_fd(watch->fd);
    watch->fd = -1;
}

unsigned ucs_poller_poll(struct ucs_poller *poller)
{
    struct epoll_event batch[64];
    const int count = epoll_wait(poller->fd, batch, ucs_count_of(batch), 0);

    if (count <= 0)
        return 0;
    poller->batch = batch;
    poller->batch_size = count;
    for (int i = 0; i < count; i++) {
        struct ucs_watch *watch = batch[i].data.ptr;

        if (watch)
            watch->ready(watch, batch[i].events);
    }
    poller->batch = NULL;
    poller->batch_size = 0;
    return (unsigned)count;
}

static void timer_ready(struct ucs_watch *watch, uint32_t events)
{
    struct ucs_timer *timer = ucs_container_of(watch, struct ucs_timer, watch);
    uint64_t expirations;

    (void)events;
    if (read(watch->fd, &expirations, sizeof(expirations)) < 0)
        return;
    timer->deadline = 0;
    timer->expired(timer);
}

ucs_status_t ucs_timer_open(struct ucs_timer *timer, struct ucs_poller *poller,
                            void (*expired)(struct ucs_timer *timer))
{
    const int fd = ucs_own_fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));

    *timer = (struct ucs_timer){.watch = {.fd = fd, .ready = timer_ready}, .expired = expired};
    if (fd < 0)
        return report("create a timer");

    const ucs_status_t status = ucs_poller_watch(poller, &timer->watch, EPOLLIN);

    if (status != UCS_OK)
        ucs_poller_drop(poller, &timer->watch);
    return status;
}

void ucs_timer_start(struct ucs_timer *timer, uint64_t deadline)
{
    const struct itimerspec when = {
        .it_value = {(time_t)(deadline / UCS_SECOND), (long)(deadline % UCS_SECOND)}};

    if (timer->deadline && timer->deadline <= deadline)
        return;
    timer->deadline = deadline;
    timerfd_settime(timer->watch.fd, TFD_TIMER_ABSTIME, &when, NULL);
}
