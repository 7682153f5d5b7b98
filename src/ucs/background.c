#include "ucs/background.h"

#include "ucs/log.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* Two looks show that the application has gone, so this keeps the promise of a millisecond. */
#define SHORTEST_PERIOD (500 * UCS_MICROSECOND)
/* Each look interrupts a busy core, so they thin out while the application polls. */
#define LONGEST_PERIOD (8 * UCS_MILLISECOND)

static struct background {
    pthread_mutex_t lifecycle; /* orders starting and joining */
    pthread_mutex_t mutex;     /* held by the thread unless it sleeps */
    struct ucs_list duties;
    struct ucs_poller poller;
    int stop_fd;
    pthread_t thread;
} background;

static void reset(void)
{
    background = (struct background){.lifecycle = PTHREAD_MUTEX_INITIALIZER,
                                     .mutex = PTHREAD_MUTEX_INITIALIZER};
    ucs_list_init(&background.duties);
}

/* A forked child has no thread, and must leave its parent's duties alone. */
static void after_fork(void)
{
    /* Otherwise another thread was changing the list. */
    if (pthread_mutex_trylock(&background.lifecycle) == 0) {
        ucs_list_for_each (node, &background.duties) {
            struct ucs_duty *duty = ucs_container_of(node, struct ucs_duty, list);

            duty->lock.mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
            duty->disown(duty);
        }
    }
    reset();
}

__attribute__((constructor)) static void prepare(void)
{
    reset();
    pthread_atfork(NULL, NULL, after_fork);
}

/* With 0, never. */
static void look_in(const struct ucs_duty *duty, uint64_t delay)
{
    const struct itimerspec when = {.it_value.tv_nsec = (long)delay};

    timerfd_settime(duty->tick.fd, 0, &when, NULL);
}

void ucs_duty_alert(struct ucs_duty *duty)
{
    duty->alert = true;
    look_in(duty, SHORTEST_PERIOD);
}

static void application_returned(struct ucs_lock *lock)
{
    struct ucs_duty *duty = ucs_container_of(lock, struct ucs_duty, lock);

    duty->look_round = true;
    ucs_duty_alert(duty);
}

static bool is_urgent(const struct ucs_duty *duty)
{
    return duty->urgent || duty->promises;
}

static void stand_back(struct ucs_duty *duty, uint64_t period)
{
    ucs_poller_watch(&background.poller, &duty->events, 0);
    duty->look_round = true;
    duty->period = period;
    duty->alert = period == SHORTEST_PERIOD;
    look_in(duty, period);
    /* The application may have set the timer just before we did. */
    if (period != SHORTEST_PERIOD && is_urgent(duty))
        ucs_duty_alert(duty);
}

static void take_over(struct ucs_duty *duty)
{
    if (!ucs_lock_visit(&duty->lock))
        return stand_back(duty, MIN(2 * duty->period, LONGEST_PERIOD));
    duty->urgent = false;
    duty->period = SHORTEST_PERIOD;

    const bool armed =
        duty->serve(duty) && ucs_poller_watch(&background.poller, &duty->events, EPOLLIN) == UCS_OK;

    look_in(duty, armed ? duty->revisit : 10 * UCS_MICROSECOND);
    ucs_lock_end_visit(&duty->lock);
}

static void on_tick(struct ucs_watch *watch, uint32_t events)
{
    struct ucs_duty *duty = ucs_container_of(watch, struct ucs_duty, tick);
    const uint32_t polls = duty->polls;

    (void)events;
    /* Between the events of a busy spell, taking over would only have both threads woken. */
    if (duty->waiting && !is_urgent(duty) &&
        (polls != duty->polls_seen || duty->period < LONGEST_PERIOD)) {
        duty->polls_seen = polls;
        return stand_back(duty, LONGEST_PERIOD);
    }
    if (polls == duty->polls_seen)
        return take_over(duty);
    duty->polls_seen = polls;
    stand_back(duty, is_urgent(duty) ? SHORTEST_PERIOD : MIN(2 * duty->period, LONGEST_PERIOD));
}

static void on_events(struct ucs_watch *watch, uint32_t events)
{
    struct ucs_duty *duty = ucs_container_of(watch, struct ucs_duty, events);

    (void)events;
    /* An application that sleeps on the same events is about to handle them itself. */
    if (duty->lock.visited && !duty->sleeping)
        take_over(duty);
    else
        stand_back(duty, SHORTEST_PERIOD);
}

/* Since Linux 6.12, a thread that asks for short slices preempts a busy one as soon as it wakes. */
static void ask_for_short_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {.size = sizeof(attributes),
                    .policy = SCHED_OTHER,
                    .nice = getpriority(PRIO_PROCESS, 0),
                    .runtime = 100 * UCS_MICROSECOND};

    if (sched_getscheduler(0) == SCHED_OTHER)
        syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void *run(void *unused)
{
    struct pollfd fds[] = {{background.poller.fd, POLLIN, 0}, {background.stop_fd, POLLIN, 0}};

    pthread_setname_np(pthread_self(), "weft");
    ask_for_short_slices();
    ucs_lock_prepare_visits();
    /* An application that closes our descriptors ends the thread; it must not make it spin. */
    while (poll(fds, ucs_count_of(fds), -1) < 0 || !(fds[1].revents || fds[0].revents & POLLNVAL)) {
        pthread_mutex_lock(&background.mutex);
        ucs_poller_poll(&background.poller);
        pthread_mutex_unlock(&background.mutex);
    }
    return unused;
}

static ucs_status_t start_thread(void)
{
    const ucs_status_t status = ucs_poller_open(&background.poller);
    sigset_t all, previous;

    if (status != UCS_OK)
        return status;
    if (__libc_single_threaded)
        ucs_lock_prepare_visits();
    background.stop_fd = ucs_own_fd(eventfd(0, EFD_CLOEXEC));
    if (background.stop_fd >= 0) {
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous);

        const int error = pthread_create(&background.thread, NULL, run, NULL);

        pthread_sigmask(SIG_SETMASK, &previous, NULL);
        if (!error)
            return UCS_OK;
        errno = error;
    }
    ucs_close_fd(background.stop_fd);
    ucs_poller_close(&background.poller);
    return ucs_fail(ucs_errno_status(errno),
                    "cannot start the background thread: %m. Check ulimit -n and ulimit -u.");
}

static void stop_thread_if_idle(void)
{
    if (!ucs_list_empty(&background.duties))
        return;
    eventfd_write(background.stop_fd, 1);
    pthread_join(background.thread, NULL);
    ucs_close_fd(background.stop_fd);
    ucs_poller_close(&background.poller);
}

void ucs_duty_init_lock(struct ucs_duty *duty, bool concurrent)
{
    ucs_lock_init(&duty->lock, concurrent, application_returned);
    duty->tick.fd = -1;
    ucs_list_init(&duty->list);
}

ucs_status_t ucs_duty_start(struct ucs_duty *duty, int fd)
{
    const int timer = ucs_own_fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));

    if (timer < 0)
        return ucs_fail(ucs_errno_status(errno), "cannot create a timer: %m. Check ulimit -n.");
    duty->tick = (struct ucs_watch){.fd = timer, .ready = on_tick};
    duty->events = (struct ucs_watch){.fd = fd, .ready = on_events};
    pthread_mutex_lock(&background.lifecycle);

    ucs_status_t status = ucs_list_empty(&background.duties) ? start_thread() : UCS_OK;

    if (status == UCS_OK) {
        pthread_mutex_lock(&background.mutex);
        status = ucs_poller_watch(&background.poller, &duty->tick, EPOLLIN);
        if (status == UCS_OK) {
            ucs_list_append(&background.duties, &duty->list);
            stand_back(duty, SHORTEST_PERIOD);
        }
        pthread_mutex_unlock(&background.mutex);
        stop_thread_if_idle();
    }
    pthread_mutex_unlock(&background.lifecycle);
    if (status != UCS_OK)
        ucs_poller_drop(&background.poller, &duty->tick);
    return status;
}

void ucs_duty_stop(struct ucs_duty *duty)
{
    if (duty->tick.fd < 0)
        return;
    pthread_mutex_lock(&background.lifecycle);
    pthread_mutex_lock(&background.mutex);
    ucs_poller_watch(&background.poller, &duty->events, 0);
    ucs_poller_drop(&background.poller, &duty->tick);
    ucs_list_remove(&duty->list);
    pthread_mutex_unlock(&background.mutex);
    stop_thread_if_idle();
    pthread_mutex_unlock(&background.lifecycle);
}

void ucs_duties_exit(void)
{
    pthread_mutex_lock(&background.mutex);
    ucs_list_for_each (node, &background.duties) {
        struct ucs_duty *duty = ucs_container_of(node, struct ucs_duty, list);

        if (ucs_lock_visit(&duty->lock)) {
            duty->at_exit(duty);
            ucs_lock_end_visit(&duty->lock);
        }
    }
    pthread_mutex_unlock(&background.mutex);
}
