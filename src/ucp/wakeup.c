/* Sleeping until there is work: the application's way, and the background thread's. */
#include "ucp/core.h"

#include "ucs/idle.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

enum {
    ROUNDS_PER_VISIT = 16 /* short, since an application that returns has to wait */
};

static int watch(int set, int fd, uint32_t events, void *data)
{
    return epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {data}});
}

/* Signals stay out of the worker's poller, so that the background thread cannot swallow one. */
ucs_status_t ucp_wakeup_open(struct ucp_worker *worker, const ucp_worker_params_t *params)
{
    const unsigned events = UCP_FIELD(params, UCP_WORKER_PARAM_FIELD_EVENTS, events, 0);
    const uint32_t edge = events & UCP_WAKEUP_EDGE ? EPOLLET : 0;

    if (!worker->host.may_sleep)
        return UCS_OK;
    worker->external_event_fd = params->field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD;
    worker->event_fd = ucs_own_fd(epoll_create1(EPOLL_CLOEXEC));
    worker->signal_fd = ucs_own_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (worker->event_fd < 0 || worker->signal_fd < 0 ||
        watch(worker->event_fd, worker->poller.fd, EPOLLIN | edge, NULL) != 0 ||
        watch(worker->event_fd, worker->signal_fd, EPOLLIN | edge, NULL) != 0)
        return ucs_fail(ucs_errno_status(errno),
                        "cannot create a worker's event descriptor: %m. Check ulimit -n.");
    if (worker->external_event_fd &&
        watch(params->event_fd, worker->event_fd, EPOLLIN | edge,
              UCP_FIELD(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data, NULL)) != 0)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "cannot use event_fd %d: %m. Give an epoll descriptor.", params->event_fd);
    return UCS_OK;
}

void ucp_wakeup_close(struct ucp_worker *worker)
{
    ucs_close_fd(worker->event_fd);
    ucs_close_fd(worker->signal_fd);
}

static ucs_status_t check_feature(const struct ucp_worker *worker)
{
    if (worker->host.may_sleep)
        return UCS_OK;
    return ucs_fail(UCS_ERR_INVALID_PARAM,
                    "waiting on a worker needs UCP_FEATURE_WAKEUP in ucp_init");
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd)
{
    if (worker->external_event_fd)
        return UCS_ERR_UNSUPPORTED;
    *fd = worker->event_fd;
    return check_feature(worker);
}

/* The flag follows the write, or arm could clear it and leave the descriptor readable for good. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker)
{
    if (worker->host.may_sleep) {
        eventfd_write(worker->signal_fd, 1);
        worker->signalled = true;
    }
    return check_feature(worker);
}

static void wake_sleeper(struct ucp_worker *worker)
{
    worker->duty.sleeping = false;
    worker->sleeper = NULL;
    ucp_worker_signal(worker);
}

/*
 * Polling disarms the transports, and may end what another thread is waiting for. A thread that
 * polls after its own arm may still sleep on the descriptor; then the background thread wakes it.
 */
void ucp_wakeup_note_poll(struct ucp_worker *worker)
{
    atomic_store_explicit(&worker->duty.sleeping, false, memory_order_relaxed);
    worker->host.wake_types = 0;
    if (worker->sleeper && worker->sleeper != __builtin_thread_pointer())
        wake_sleeper(worker);
}

static bool arm_ifaces(struct ucp_worker *worker)
{
    for (unsigned i = 0; i < worker->iface_count; i++)
        if (!worker->ifaces[i]->transport->arm(worker->ifaces[i]))
            return false;
    return true;
}

static bool needs_application(const struct ucp_worker *worker)
{
    return !ucs_list_empty(&worker->finished) || !ucs_list_empty(&worker->backlog) ||
           !ucs_list_empty(&worker->attention) || !ucs_list_empty(&worker->failed) ||
           !ucs_list_empty(&worker->arrivals);
}

static bool arm(struct ucp_worker *worker)
{
    eventfd_t signals;

    /* It is about to sleep, which gives up the core anyway. */
    ucs_idle_note_poll(true);
    worker->duty.look_round = true;
    if (worker->signalled && atomic_exchange(&worker->signalled, false) &&
        eventfd_read(worker->signal_fd, &signals) == 0)
        return false;
    if (worker->polling || worker->owes_look)
        return false;

    /* A link wakes us for room only if it has just refused something. */
    worker->polling = true;

    const unsigned sent = ucp_worker_pump(worker);

    ucp_regions_release(worker);
    worker->polling = false;
    worker->host.wake_types = UINT32_MAX;
    if (sent || needs_application(worker) || !arm_ifaces(worker))
        return false;
    worker->duty.sleeping = true;
    worker->sleeper = __builtin_thread_pointer();
    return true;
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker)
{
    ucs_status_t status = check_feature(worker);

    ucp_worker_enter(worker);
    if (status == UCS_OK && !arm(worker))
        status = UCS_ERR_BUSY;
    ucp_worker_leave(worker);
    return status;
}

ucs_status_t ucp_worker_wait(ucp_worker_h worker)
{
    ucs_status_t status = ucp_worker_arm(worker);

    if (status != UCS_OK)
        return status == UCS_ERR_BUSY ? UCS_OK : status;
    worker->duty.waiting = true;
    while (status == UCS_OK && poll(&(struct pollfd){worker->event_fd, POLLIN, 0}, 1, -1) < 0)
        if (errno != EINTR)
            status = UCS_ERR_IO_ERROR;
    worker->duty.waiting = false;
    return status;
}

/* Only a hint, and callers loop on the memory themselves. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address)
{
    (void)worker, (void)address;
}

bool ucp_worker_serve(struct ucs_duty *duty)
{
    struct ucp_worker *worker = ucs_container_of(duty, struct ucp_worker, duty);
    unsigned rounds = 0;

    ucp_worker_set_background(worker, true);
    worker->host.wake_types = worker->sleeper ? UINT32_MAX : UINT32_MAX << UCP_MSG_FIRST_URGENT;
    while (rounds < ROUNDS_PER_VISIT && ucp_worker_poll(worker, true))
        rounds++;

    const bool armed = rounds < ROUNDS_PER_VISIT && arm_ifaces(worker);

    duty->revisit = ucp_worker_take_stock(worker);
    ucp_worker_set_background(worker, false);
    /* We may have taken the very event that the application is sleeping on. */
    if (worker->sleeper && (rounds || needs_application(worker)))
        wake_sleeper(worker);
    return armed;
}
