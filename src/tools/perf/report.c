/* Prints points as a table or as JSON. */
#include "tools/perf/driver.h"

#include <jansson.h>
#include <stdio.h>

static const char *const unit_names[] = {
    [PERF_MICROSECONDS] = "us", [PERF_MILLISECONDS] = "ms", [PERF_MILLIONS] = "M/s",
    [PERF_THOUSANDS] = "k/s",   [PERF_GIGABYTES] = "GB/s",  [PERF_GIGABITS] = "Gb/s",
    [PERF_MEBIBYTES] = "MiB",
};

static double in_unit(const struct perf_job *job, double cost)
{
    const double values[] = {
        [PERF_MICROSECONDS] = cost / 1e3,    [PERF_MILLISECONDS] = cost / 1e6,
        [PERF_MILLIONS] = 1e3 / cost,        [PERF_THOUSANDS] = 1e6 / cost,
        [PERF_GIGABYTES] = job->size / cost, [PERF_GIGABITS] = 8.0 * job->size / cost,
        [PERF_MEBIBYTES] = cost / (1 << 20),
    };

    return values[perf_cases[job->case_index].unit];
}

void perf_print_heading(void)
{
    printf("%-10s %10s %6s %10s %-4s %9s %9s %9s %7s  %s\n", "case", "bytes", "window", "result",
           "", "p50 us", "p99 us", "p99.9 us", "ratio", "library");
}

static void print_cell(int width, int decimals, double value)
{
    if (value > 0)
        printf(" %*.*f", width, decimals, value);
    else
        printf(" %*s", width, "-");
}

void perf_print_rows(const struct perf_setup *setup, const struct perf_point *point)
{
    const struct perf_job *job = &point->job;
    const struct perf_case *c = &perf_cases[job->case_index];

    for (unsigned i = 0; i < setup->contender_count; i++) {
        const struct perf_score *score = &point->scores[i];
        const struct perf_result *result = &score->median;

        if (!score->error.text[0] && result->cost == 0)
            continue;
        printf("%-10s %10u %6u", c->name, job->size, job->window);
        if (score->error.text[0]) {
            printf(" %10s  %s: %s\n", "failed", setup->contenders[i].name, score->error.text);
            continue;
        }

        double value = in_unit(job, result->cost);

        printf(" %10.*f %-4s", value < 0.01 ? 5 : 3, value, unit_names[c->unit]);
        for (int k = 0; k < 3; k++)
            print_cell(9, 3, result->percentile_ns[k] / 1e3);
        print_cell(7, 2, score->ratio);
        printf("  %s", setup->contenders[i].name);
        if (result->mtu > 0)
            printf(", MTU %.0f, %.0f retransmissions", result->mtu, result->retransmissions);
        puts(result->latency_bound > 0.5 ? ", bound by latency: raise the window" : "");
    }
}

static json_t *score_json(const struct perf_job *job, const char *name,
                          const struct perf_score *score)
{
    static const char *const percentile_keys[] = {"p50_us", "p99_us", "p999_us"};
    const struct perf_result *result = &score->median;
    json_t *object = json_pack("{s:s}", "library", name);

    if (score->error.text[0]) {
        json_object_set_new(object, "error", json_string(score->error.text));
        return object;
    }
    json_object_set_new(object, "value", json_real(in_unit(job, result->cost)));
    if (score->ratio > 0)
        json_object_set_new(object, "ratio", json_real(score->ratio));
    for (int k = 0; k < 3 && result->percentile_ns[k] > 0; k++)
        json_object_set_new(object, percentile_keys[k], json_real(result->percentile_ns[k] / 1e3));
    if (result->mtu > 0) {
        json_object_set_new(object, "mtu", json_integer((json_int_t)result->mtu));
        json_object_set_new(object, "retransmissions",
                            json_integer((json_int_t)result->retransmissions));
    }
    if (perf_cases[job->case_index].loop == PERF_RPC)
        json_object_set_new(object, "latency_bound", json_boolean(result->latency_bound > 0.5));
    return object;
}

void perf_print_json(const struct perf_setup *setup, const struct perf_point *point)
{
    const struct perf_job *job = &point->job;
    const struct perf_case *c = &perf_cases[job->case_index];
    json_t *scores = json_array();

    for (unsigned i = 0; i < setup->contender_count; i++)
        if (point->scores[i].error.text[0] || point->scores[i].median.cost > 0)
            json_array_append_new(scores,
                                  score_json(job, setup->contenders[i].name, &point->scores[i]));

    json_t *line = json_pack("{s:s, s:s, s:i, s:i, s:i, s:s, s:o}", "case", c->name, "transport",
                             job->transport, "size", job->size, "window", job->window, "rounds",
                             point->rounds, "unit", unit_names[c->unit], "results", scores);

    json_dumpf(line, stdout, JSON_REAL_PRECISION(5));
    putchar('\n');
    json_decref(line);
}
