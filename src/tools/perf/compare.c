/* Alternates the contenders at one point. A machine's speed drifts over seconds, so a ratio is
 * the median of the ratios within each round, not the ratio of two medians. */
#include "tools/perf/driver.h"

#include <math.h>

enum {
    DEFAULT_ROUNDS = 7,
    DEFAULT_BUDGET_S = 3,
};

static struct perf_result results[PERF_MAX_CONTENDERS + 1][PERF_MAX_ROUNDS];

static double median_of(unsigned contender, unsigned rounds, size_t field_offset)
{
    double values[PERF_MAX_ROUNDS];

    for (unsigned i = 0; i < rounds; i++)
        values[i] = *(const double *)((const char *)&results[contender][i] + field_offset);
    return perf_quantile(values, rounds, 0.5);
}

static bool has_score(const struct perf_point *point, unsigned contender)
{
    return !point->scores[contender].error.text[0] && results[contender][0].cost > 0;
}

static double ratio_to_best_rival(const struct perf_setup *setup, const struct perf_point *point,
                                  unsigned contender)
{
    double least = INFINITY, ratios[PERF_MAX_ROUNDS];

    for (unsigned rival = 1; rival < setup->contender_count; rival++) {
        if (!setup->contenders[rival].library || !has_score(point, rival))
            continue;
        for (unsigned i = 0; i < point->rounds; i++)
            ratios[i] = results[rival][i].cost / results[contender][i].cost;

        double ratio = perf_quantile(ratios, point->rounds, 0.5);

        if (ratio < least)
            least = ratio;
    }
    return isinf(least) ? 0 : least;
}

static void run_round(const struct perf_setup *setup, struct perf_point *point)
{
    unsigned round = point->rounds++, count = setup->contender_count;
    struct perf_job job = point->job;

    for (unsigned turn = 0; turn < count; turn++) {
        unsigned i = round % 2 ? count - 1 - turn : turn; /* nobody is always first */

        job.contender = setup->contenders[i].library ? i : PERF_BARE;
        if (round == 0 || has_score(point, i))
            perf_trial(setup, job, &results[i][round], &point->scores[i].error);
    }
}

void perf_compare(const struct perf_setup *setup, unsigned rounds, struct perf_point *point)
{
    uint64_t deadline = perf_now_ns() + DEFAULT_BUDGET_S * UINT64_C(1000000000);

    do
        run_round(setup, point);
    while (rounds ? point->rounds < rounds
                  : point->rounds < DEFAULT_ROUNDS && perf_now_ns() < deadline);

    for (unsigned i = 0; i < setup->contender_count; i++) {
        struct perf_score *score = &point->scores[i];

        if (!has_score(point, i))
            continue;
        /* A result is all doubles. */
        for (size_t at = 0; at < sizeof(score->median); at += sizeof(double))
            *(double *)((char *)&score->median + at) = median_of(i, point->rounds, at);
        if (i == 0 || !setup->contenders[i].library)
            score->ratio = ratio_to_best_rival(setup, point, i);
    }
}
