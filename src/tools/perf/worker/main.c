/* Takes a job from the control socket, times it, and answers. */
#include "tools/perf/worker/worker.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    SAMPLES = 1 << 14, /* the latest are kept */
    PAGE = 4096,
    MAX_GROWTH = 32,
};

struct perf_run run;
static double samples[SAMPLES];

void perf_fail(const char *format, ...)
{
    char text[256];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    perf_frame_send(PERF_CONTROL_FD, PERF_FRAME_ERROR, text, strlen(text));
    _exit(EXIT_FAILURE);
}

long perf_require(long result, const char *action)
{
    if (result < 0)
        perf_fail("cannot %s: %s", action, strerror(errno));
    return result;
}

void *perf_allocate(size_t length)
{
    void *memory = aligned_alloc(PAGE, (length / PAGE + 1) * PAGE);

    if (!memory)
        perf_fail("cannot allocate %zu bytes", length);
    return memory;
}

const struct perf_frame *perf_share(const void *data, size_t length, unsigned from)
{
    static struct perf_frame wanted, other;
    struct pollfd control = {.fd = PERF_CONTROL_FD, .events = POLLIN};

    if (!perf_frame_send(PERF_CONTROL_FD, PERF_FRAME_SHARE, data, length))
        perf_fail("cannot pass %zu bytes to the other side", length);
    do {
        if (run.keep_alive)
            run.keep_alive();
    } while (poll(&control, 1, 1) <= 0);
    for (unsigned rank = 0; rank < run.ranks; rank++)
        if (!perf_frame_receive(PERF_CONTROL_FD, rank == from ? &wanted : &other))
            perf_fail("the other side has gone");
    return &wanted;
}

socklen_t perf_own_address(struct sockaddr_storage *address)
{
    struct sockaddr_in *ipv4 = (struct sockaddr_in *)address;
    socklen_t length = sizeof(*address);

    perf_require(getsockname(PERF_CONTROL_FD, (struct sockaddr *)address, &length),
                 "find this host's address");
    if (address->ss_family == AF_UNIX) {
        *ipv4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
        length = sizeof(*ipv4);
    }
    ipv4->sin_port = 0; /* IPv6 has it in the same place */
    return length;
}

uint64_t perf_sample_since(uint64_t start_ns)
{
    uint64_t now = perf_now_ns();

    /* The samples' pages would count as the library's memory. */
    if (start_ns && run.c->unit != PERF_MEBIBYTES)
        samples[run.sample_count++ % SAMPLES] = (double)(now - start_ns);
    return now;
}

double perf_sample_quantile(double fraction)
{
    return perf_quantile(samples, run.sample_count < SAMPLES ? run.sample_count : SAMPLES,
                         fraction);
}

void perf_measure(perf_loop_fn *loop, struct perf_result *result)
{
    static const double fractions[] = {0.5, 0.99, 0.999};
    const uint64_t step = run.flags & PERF_IDLE_PEERS ? 1 : run.job.window;
    const double duration = run.job.duration_us * 1e3;
    uint64_t count = step;
    double elapsed;

    for (;;) {
        loop(step); /* brings the ranks into step, and the first time connects them */
        run.sample_count = run.untimed_ns = 0;

        uint64_t start = perf_now_ns();

        loop(count);
        elapsed = (double)(perf_now_ns() - start);
        memcpy(&elapsed, perf_share(&elapsed, sizeof(elapsed), 0)->data, sizeof(elapsed));
        if (elapsed >= duration * 0.6)
            break;

        /* A very short run predicts poorly, so a middling one comes first, as the warm-up. */
        double growth = (elapsed < duration / 10 ? duration / 6 : duration) / elapsed;

        count = (uint64_t)((double)count * (growth < MAX_GROWTH ? growth : MAX_GROWTH));
        count += step - count % step;
    }

    unsigned messages = run.c->loop == PERF_PING_PONG ? run.ranks : 1;

    if (run.flags & PERF_BOTH_WAYS)
        messages = 2;
    result->cost = (elapsed - (double)run.untimed_ns) / (double)(count * messages);
    for (int i = 0; i < 3; i++)
        result->percentile_ns[i] = perf_sample_quantile(fractions[i]) / messages;
}

/* As a container's default policy does. */
static void refuse_cross_process_copy(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog program = {.len = sizeof(filter) / sizeof(filter[0]), .filter = filter};

    perf_require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "give up privileges");
    /* Without the flag some kernels also turn off speculation, which would be measured too. */
    perf_require(
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program),
        "install a seccomp filter");
}

int main(int argc, char **argv)
{
    struct perf_result result = {0};

    if (recv(PERF_CONTROL_FD, &run.job, sizeof(run.job), MSG_WAITALL) != sizeof(run.job) ||
        perf_job_fault(&run.job)) {
        fprintf(stderr, "%s is a part of 'weft perf'; run that instead\n", argv[0]);
        return EXIT_FAILURE;
    }
    alarm(run.job.timeout_s + 1); /* in case the command's host vanishes without a word */
    run.c = &perf_cases[run.job.case_index];
    run.flags = run.c->flags | run.job.flags;
    run.ranks = perf_case_ranks(run.c);
    run.leads = run.job.rank == 0;
    if (run.flags & PERF_NO_CMA)
        refuse_cross_process_copy();
    if (argc > 1)
        perf_run_library(argv[1], &result);
    else
        perf_run_bare(&result);
    return !perf_frame_send(PERF_CONTROL_FD, PERF_FRAME_RESULT, &result, sizeof(result));
}
