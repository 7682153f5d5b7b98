/* Starts workers, here or for a client, and sees them through one run. */
#include "tools/perf/driver.h"

#include <ctype.h>
#include <errno.h>
#include <error.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    GREETING_TIMEOUT_S = 5,
    WATCH_INTERVAL_MS = 10,
};

struct trial {
    unsigned ranks;
    pid_t pids[PERF_MAX_RANKS]; /* 0 if remote or reaped */
    int fds[PERF_MAX_RANKS];
    struct perf_frame frames[PERF_MAX_RANKS];
    uint64_t deadline_ns;
    struct perf_error *error;
};

__attribute__((format(printf, 2, 3))) static bool fail(struct trial *trial, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(trial->error->text, sizeof(trial->error->text), format, arguments);
    va_end(arguments);
    /* Part of it may come from another host, and it goes to a terminal. */
    for (char *c = trial->error->text; *c; c++)
        if (!isprint((unsigned char)*c))
            *c = '?';
    return false;
}

static void limit_waits(int fd, unsigned seconds)
{
    struct timeval limit = {.tv_sec = seconds};

    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
}

static int control_socket(const struct addrinfo *address)
{
    int on = 1, fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (fd < 0)
        error(EXIT_FAILURE, errno, "cannot create a socket");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    return fd;
}

/* UCX 1.22 spends 0.4 s patching libc as it loads, ten times as long as a run. The patches serve
 * its cache of registrations with an adapter, so loopback can do without them. */
static void skip_memory_hooks(const struct perf_case *c)
{
    const char *devices = getenv("UCX_NET_DEVICES");

    if (devices && strcmp(devices, "lo") == 0 && c->loop != PERF_START_UP &&
        c->unit != PERF_MEBIBYTES)
        setenv("UCX_MEM_MMAP_HOOK_MODE", "none", 0);
}

static pid_t spawn(const struct perf_setup *setup, const struct perf_job *job, int control)
{
    static const struct perf_contender bare;
    const struct perf_contender *contender =
        job->contender == PERF_BARE ? &bare : &setup->contenders[job->contender];
    const struct perf_case *c = &perf_cases[job->case_index];
    pid_t pid = fork();
    cpu_set_t cpus;

    if (pid < 0)
        error(EXIT_FAILURE, errno, "cannot start a worker");
    if (pid > 0)
        return pid;

    CPU_ZERO(&cpus);
    for (unsigned i = 0; i < 2; i++)
        if (i == job->rank || (c->flags & PERF_RING))
            CPU_SET(setup->cpus[i], &cpus);
    if (job->transport[0])
        setenv("UCX_TLS", job->transport, 1);
    for (char *const *setting = contender->settings; *setting; setting++)
        putenv(*setting);
    skip_memory_hooks(c);
    /* UCX logs to standard output, which is for results. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && sched_setaffinity(0, sizeof(cpus), &cpus) == 0 &&
        dup2(STDERR_FILENO, STDOUT_FILENO) >= 0 && dup2(control, PERF_CONTROL_FD) >= 0 &&
        fcntl(PERF_CONTROL_FD, F_SETFD, 0) == 0)
        execl(setup->worker, setup->worker, contender->library, (char *)NULL);
    error(0, errno, "cannot run %s", setup->worker);
    _exit(EXIT_FAILURE);
}

static bool start_rank(struct trial *trial, const struct perf_setup *setup,
                       const struct perf_job *job)
{
    bool remote = setup->server && job->rank == 1;
    int pair[2];

    if (remote) {
        pair[0] = control_socket(setup->server);
    } else {
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
            error(EXIT_FAILURE, errno, "cannot create a socket");
        trial->pids[job->rank] = spawn(setup, job, pair[1]);
        close(pair[1]);
    }
    trial->fds[trial->ranks++] = pair[0];
    limit_waits(pair[0], job->timeout_s);
    if (remote && connect(pair[0], setup->server->ai_addr, setup->server->ai_addrlen) != 0)
        error(EXIT_FAILURE, errno == EINPROGRESS ? ETIMEDOUT : errno,
              "cannot reach the server (start it with weft perf --listen)");
    if (send(pair[0], job, sizeof(*job), MSG_NOSIGNAL) != sizeof(*job))
        return fail(trial, "rank %u did not start", job->rank);
    return true;
}

/* For a rank that has closed its socket. Returns whether it ended well. */
static bool reap(struct trial *trial, unsigned rank)
{
    int status = 0;

    if (trial->pids[rank])
        waitpid(trial->pids[rank], &status, 0);
    trial->pids[rank] = 0;
    if (WIFSIGNALED(status))
        return fail(trial, "rank %u died: %s", rank, strsignal(WTERMSIG(status)));
    return status == 0 || fail(trial, "rank %u exited with %d", rank, WEXITSTATUS(status));
}

/* A rank may only be complaining that its peer has quit, so the peer's reason is given too. */
static bool fail_as_told(struct trial *trial, unsigned rank)
{
    const unsigned peer = (rank + 1) % trial->ranks;
    struct pollfd other = {.fd = trial->fds[peer], .events = POLLIN};
    struct perf_frame *theirs = &trial->frames[peer];

    if (peer != rank && poll(&other, 1, 0) == 1 && perf_frame_receive(other.fd, theirs) &&
        theirs->type == PERF_FRAME_ERROR)
        return fail(trial, "rank %u: %.110s; rank %u: %.110s", peer, theirs->data, rank,
                    trial->frames[rank].data);
    return fail(trial, "rank %u: %.200s", rank, trial->frames[rank].data);
}

/* Takes the next frame of every rank, in whatever order, so that a death is seen at once. */
static bool collect(struct trial *trial)
{
    struct pollfd waiting[PERF_MAX_RANKS];

    for (unsigned rank = 0; rank < trial->ranks; rank++)
        waiting[rank] = (struct pollfd){.fd = trial->fds[rank], .events = POLLIN};
    for (unsigned left = trial->ranks; left > 0;) {
        int64_t ms = (int64_t)(trial->deadline_ns - perf_now_ns()) / 1000000;

        if (ms <= 0 || poll(waiting, trial->ranks, (int)ms) <= 0)
            return fail(trial, "no result in time (see --timeout)");
        for (unsigned rank = 0; rank < trial->ranks; rank++) {
            struct perf_frame *frame = &trial->frames[rank];

            if (!waiting[rank].revents)
                continue;
            if (!perf_frame_receive(waiting[rank].fd, frame))
                return reap(trial, rank) && fail(trial, "rank %u has gone", rank);
            if (frame->type == PERF_FRAME_ERROR)
                return fail_as_told(trial, rank);
            waiting[rank].fd = -1;
            left--;
        }
    }
    return true;
}

static bool finish(struct trial *trial, struct perf_result *result)
{
    for (unsigned rank = 0; rank < trial->ranks; rank++) {
        const struct perf_frame *frame = &trial->frames[rank];
        struct perf_result part;

        if (frame->type != PERF_FRAME_RESULT || frame->length != sizeof(part))
            return fail(trial, "rank %u is out of step", rank);
        memcpy(&part, frame->data, sizeof(part));
        if (rank == 0)
            *result = part;
        else
            result->retransmissions += part.retransmissions;
        if (!reap(trial, rank))
            return false;
    }
    return true;
}

static bool relay(struct trial *trial, struct perf_result *result)
{
    while (collect(trial)) {
        if (trial->frames[0].type == PERF_FRAME_RESULT)
            return finish(trial, result);
        /* A rank that cannot be written to is found by the next collect(). */
        for (unsigned to = 0; to < trial->ranks; to++)
            for (unsigned from = 0; from < trial->ranks; from++)
                perf_frame_send(trial->fds[to], PERF_FRAME_SHARE, trial->frames[from].data,
                                trial->frames[from].length);
    }
    return false;
}

static void stop(pid_t pid)
{
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
}

bool perf_trial(const struct perf_setup *setup, struct perf_job job, struct perf_result *result,
                struct perf_error *error)
{
    struct trial trial = {
        .deadline_ns = perf_now_ns() + job.timeout_s * UINT64_C(1000000000),
        .error = error,
    };
    bool ok = true;

    for (job.rank = 0; ok && job.rank < perf_case_ranks(&perf_cases[job.case_index]); job.rank++)
        ok = start_rank(&trial, setup, &job);
    ok = ok && relay(&trial, result);
    for (unsigned rank = 0; rank < trial.ranks; rank++) {
        if (trial.pids[rank])
            stop(trial.pids[rank]);
        close(trial.fds[rank]);
    }
    return ok;
}

/* The client picks among this side's contenders by position. It never names a file to load. */
static void serve_client(const struct perf_setup *setup, int client)
{
    struct pollfd hang_up = {.fd = client, .events = POLLRDHUP};
    struct perf_job job;

    limit_waits(client, GREETING_TIMEOUT_S);
    /* Peeked, because the worker reads it as a local one does. */
    if (recv(client, &job, sizeof(job), MSG_PEEK | MSG_WAITALL) != sizeof(job))
        return;

    const char *fault = perf_job_fault(&job);

    if (!fault && job.contender != PERF_BARE && job.contender >= setup->contender_count)
        fault = "the server has fewer libraries; give it the client's --against options";
    if (fault) {
        recv(client, &job, sizeof(job), 0); /* or closing would reset the connection */
        perf_frame_send(client, PERF_FRAME_ERROR, fault, strlen(fault));
        return;
    }

    pid_t pid = spawn(setup, &job, client);

    while (waitpid(pid, NULL, WNOHANG) == 0) {
        if (poll(&hang_up, 1, WATCH_INTERVAL_MS) != 0) {
            stop(pid);
            return;
        }
    }
}

void perf_serve(const struct perf_setup *setup)
{
    int listener = control_socket(setup->server);
    struct sockaddr_storage address;
    socklen_t length = sizeof(address);
    char host[NI_MAXHOST], port[NI_MAXSERV];

    if (bind(listener, setup->server->ai_addr, setup->server->ai_addrlen) != 0 ||
        listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &length) != 0 ||
        getnameinfo((struct sockaddr *)&address, length, host, sizeof(host), port, sizeof(port),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        error(EXIT_FAILURE, errno, "cannot listen");
    printf("listening on %s port %s\n", host, port);
    fflush(stdout);
    for (;;) {
        int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

        if (client < 0 && errno != ECONNABORTED)
            error(EXIT_FAILURE, errno, "cannot accept a client");
        if (client >= 0) {
            serve_client(setup, client);
            close(client);
        }
    }
}
