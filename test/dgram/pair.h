/* Two pinned processes on loopback, for the programs that udp is compared with. */
#ifndef TEST_DGRAM_PAIR_H
#define TEST_DGRAM_PAIR_H

#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void *shared_memory(size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

/* Forks, and returns true in the parent. The child ends with it, and both within seconds. */
static bool split(void)
{
    const bool leads = fork() != 0;
    cpu_set_t allowed, mine;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(10);
    sched_getaffinity(0, sizeof(allowed), &allowed);
    CPU_ZERO(&mine);
    for (int cpu = 0, skip = !leads; cpu < CPU_SETSIZE && CPU_COUNT(&mine) == 0; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0)
            CPU_SET(cpu, &mine);
    if (sched_setaffinity(0, sizeof(mine), &mine) != 0)
        errx(1, "two cores are needed");
    return leads;
}

/* Warms up, then gives the seconds that one step takes. */
static double time_steps(void (*step)(void))
{
    double start = 0, elapsed = 0;
    unsigned long steps = 0;

    for (int pass = 1; pass <= 2; pass++)
        for (start = now(), steps = 0; (elapsed = now() - start) < 0.05 * pass; steps += 16)
            for (int i = 0; i < 16; i++)
                step();
    return elapsed / (double)steps;
}

#endif
