/* The engine's event loop: connections, their requests, and when to poll the doorbells. */
#include "sim/sim.h"

#include <error.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

/* The engine never spins, since it may share a core with a program that does. It naps between polls
 * for a fraction of the time that it has been idle, within these bounds. A shorter nap would end
 * before that program had got the core back. */
#define SHORTEST_NAP (16 * MICROSECOND)
#define LONGEST_NAP (16 * MILLISECOND)
#define AUDIT_PERIOD (500 * MILLISECOND)

enum {
    NAP_FRACTION = 8
};

static int epoll_fd;
static struct watch device_listeners[SIM_MAX_ADAPTERS], control_listener;
static uint64_t started, last_work, next_audit;

/* Time starts at 0 with the fabric. */
static void read_clock(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    fabric.now = time.tv_sec * 1000 * MILLISECOND + time.tv_nsec - started;
}

void server_watch(struct watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};

    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, watch->fd, &event) != 0)
        error(SIM_EXIT_FAILURE, errno, "the engine cannot watch a descriptor");
}

static void close_context(struct context *context)
{
    context->dead = true;
    while (!LIST_EMPTY(&context->objects))
        object_destroy(LIST_FIRST(&context->objects));
    LIST_REMOVE(context, link);
    close(context->socket.fd);
    close(context->process.fd);
    close(context->async_pipe);
    free(context);
}

/* A child may keep the socket open, and the PID may be reused. */
static void process_ended(struct watch *watch)
{
    close_context((struct context *)((char *)watch - offsetof(struct context, process)));
}

static void serve_device(struct watch *watch)
{
    static struct sim_reply reply;
    struct context *context = (struct context *)watch;
    struct sim_request request;

    if (recv(watch->fd, &request, sizeof(request), 0) != sizeof(request) ||
        request.type == SIM_CLOSE) {
        close_context(context);
        return;
    }

    struct call call = {.context = context, .address = request.address, .reply = &reply, .fd = -1};

    reply.error = reply.length = reply.fd_address = 0;
    if (request.type == SIM_HEAP_CUT) {
        unmap_range(context->pid, request.address, request.length);
    } else if (request.type == SIM_IOCTL) {
        uint64_t deadline = NEVER;

        /* Hardware would long have started on what was posted before this command. */
        doorbells_settle(context);
        if (!fabric.paused)
            requesters_run(&deadline);
        reply.error = uverbs_ioctl(&call);
    }
    sim_send(watch->fd, &reply, offsetof(struct sim_reply, outputs) + reply.length,
             request.type == SIM_OPEN ? fabric.uar_file : call.fd);
    if (call.fd >= 0)
        close(call.fd);
    last_work = fabric.now;
}

static int accept_client(const struct watch *listener)
{
    int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);

    if (fd < 0 && (errno == EMFILE || errno == ENFILE))
        error(SIM_EXIT_FAILURE, errno, "the engine cannot go on; raise 'ulimit -Hn'");
    return fd;
}

static void accept_device(struct watch *listener)
{
    int fd = accept_client(listener), process = -1;
    struct ucred peer;
    socklen_t length = sizeof(peer);

    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
        (process = pidfd_open(peer.pid, 0)) < 0) {
        close(fd);
        return;
    }

    struct context *context = sim_allocate(sizeof(*context));

    *context = (struct context){.socket = {fd, serve_device},
                                .process = {process, process_ended},
                                .adapter = listener - device_listeners,
                                .pid = peer.pid,
                                .async_pipe = -1};
    LIST_INSERT_HEAD(&fabric.contexts, context, link);
    server_watch(&context->socket);
    server_watch(&context->process);
}

static void serve_control(struct watch *watch)
{
    char command[WEFT_SIM_TEXT_MAX + 1] = "";

    if (recv(watch->fd, command, sizeof(command) - 1, 0) > 0) {
        doorbells_poll();

        struct weft_sim_answer answer = sim_control(command);

        sim_send(watch->fd, &answer, sizeof(answer), -1);
    }
    close(watch->fd);
    free(watch);
    last_work = fabric.now;
}

static void accept_control(struct watch *listener)
{
    int fd = accept_client(listener);

    if (fd < 0)
        return;

    struct watch *watch = sim_allocate(sizeof(*watch));

    *watch = (struct watch){fd, serve_control};
    server_watch(watch);
}

static void listen_at(struct watch *watch, const char *name, void (*ready)(struct watch *))
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    snprintf(address.sun_path, sizeof(address.sun_path), ".%s", name);
    *watch =
        (struct watch){socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), ready};
    if (bind(watch->fd, (struct sockaddr *)&address, sizeof(address)) != 0 ||
        listen(watch->fd, SOMAXCONN) != 0)
        error(SIM_EXIT_FAILURE, errno, "cannot listen at %s", name);
    server_watch(watch);
}

/* Asks to run at once on waking, ahead of programs that poll: in real time if allowed, else with a
 * short slice. A low nice value would make the scheduler crowd those programs onto the other cores.
 */
static void ask_for_promptness(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice, deadline, period;
    } attributes = {.size = sizeof(attributes), .policy = SCHED_OTHER, .slice = 100 * MICROSECOND};

    attributes.nice = getpriority(PRIO_PROCESS, 0);
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        syscall(SYS_sched_setattr, 0, &attributes, 0);
    prctl(PR_SET_TIMERSLACK, 1);
}

/* Builds the fabric in the current directory. */
void server_open(void)
{
    size_t uar_bytes = (size_t)MAX_UARS * getpagesize();
    struct rlimit files;
    char name[48];

    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    ask_for_promptness();
    read_clock();
    started = fabric.now;
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    fabric.uar_file = memfd_create("weft-sim-doorbells", MFD_CLOEXEC);
    if (ftruncate(fabric.uar_file, (off_t)uar_bytes) != 0 ||
        (fabric.uar_pages = mmap(NULL, uar_bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                                 fabric.uar_file, 0)) == MAP_FAILED)
        error(SIM_EXIT_FAILURE, errno, "cannot create the doorbell pages");
    sysfs_create();
    for (unsigned adapter = 0; adapter < sim_options.adapters; adapter++) {
        snprintf(name, sizeof(name), SIM_DEVICE_PREFIX "%u", adapter);
        listen_at(&device_listeners[adapter], name, accept_device);
    }
    listen_at(&control_listener, "/control", accept_control);
}

/* Returns how long the engine may sleep. */
static uint64_t work(void)
{
    read_clock();

    uint64_t deadline = control_run_due();

    if (LIST_EMPTY(&fabric.objects[OBJECT_QP]))
        return deadline == NEVER ? NEVER : deadline - MIN(deadline, fabric.now);

    bool busy = doorbells_poll();

    if (!fabric.paused && requesters_run(&deadline))
        read_clock();
    if (busy || deadline == 0)
        last_work = fabric.now;
    if (fabric.now >= next_audit) {
        doorbells_audit();
        next_audit = fabric.now + AUDIT_PERIOD;
    }

    uint64_t nap = MIN(MAX((fabric.now - last_work) / NAP_FRACTION, SHORTEST_NAP), LONGEST_NAP);

    /* Timers are lower bounds, so a QP that retries for ever need not keep the engine awake. */
    uint64_t soonest = MAX(MIN(nap, MILLISECOND) / 4, SHORTEST_NAP);

    return deadline == 0 ? 0 : MIN(nap, MAX(deadline - MIN(deadline, fabric.now), soonest));
}

/* One event at a time, since handling one can free the watch of another. */
void server_turn(void)
{
    uint64_t nap = work(), second = 1000 * MILLISECOND;
    struct timespec timeout = {(time_t)(nap / second), (long)(nap % second)};
    struct epoll_event event;

    int ready = epoll_pwait2(epoll_fd, &event, 1, nap == NEVER ? NULL : &timeout, NULL);

    if (ready < 0 && errno != EINTR)
        error(SIM_EXIT_FAILURE, errno, "the engine needs Linux 5.14 or later: epoll_pwait2");
    if (ready != 1)
        return;

    struct watch *watch = event.data.ptr;

    read_clock();
    /* The filter's descriptor hangs up when the last program has ended. */
    if (watch->ready == unmap_notified && !(event.events & EPOLLIN)) {
        if (event.events & EPOLLHUP)
            epoll_ctl(epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    } else {
        watch->ready(watch);
    }
}
