/* The parts of the `weft perf` command. */
#ifndef WEFT_PERF_DRIVER_H
#define WEFT_PERF_DRIVER_H

#include "tools/perf/perf.h"

#include <netdb.h>

enum {
    PERF_MAX_CONTENDERS = 8,
    PERF_MAX_SETTINGS = 16,
    PERF_MAX_ROUNDS = 999,
};

struct perf_contender {
    const char *name;
    char *library;                         /* NULL for the bare loops */
    char *settings[PERF_MAX_SETTINGS + 1]; /* NAME=VALUE */
};

/* What workers are started with. The first contender is the one that ratios speak of. */
struct perf_setup {
    struct perf_contender contenders[PERF_MAX_CONTENDERS + 1];
    unsigned contender_count;
    char *worker;
    int cpus[2];
    const struct addrinfo *server; /* NULL if all ranks are local */
};

struct perf_error {
    char text[256];
};

/* Runs the job once, in fresh processes. */
bool perf_trial(const struct perf_setup *setup, struct perf_job job, struct perf_result *result,
                struct perf_error *error);

/* Is rank 1 for one client after another, until killed. */
_Noreturn void perf_serve(const struct perf_setup *setup);

/* One contender's medians at one size and window. */
struct perf_score {
    struct perf_result median;
    double ratio; /* to the best rival, above 1 if ahead; 0 for the rivals themselves */
    struct perf_error error;
};

struct perf_point {
    struct perf_job job;
    unsigned rounds;
    struct perf_score scores[PERF_MAX_CONTENDERS + 1];
};

/* Alternates the contenders; with rounds 0, as often as fits into a few seconds. */
void perf_compare(const struct perf_setup *setup, unsigned rounds, struct perf_point *point);

void perf_print_heading(void);
void perf_print_rows(const struct perf_setup *setup, const struct perf_point *point);
/* One line for each point. */
void perf_print_json(const struct perf_setup *setup, const struct perf_point *point);

#endif
