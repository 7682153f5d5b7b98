/*
 * Whether to get or to pull what a peer offers, where a CPU does the copying either way. That
 * depends on where the cores are, on whether the data is in a cache, and on whether the sender is
 * computing, so both are timed. Pulls go on for as long as they beat the latest gets.
 */
#ifndef UCP_RACE_H
#define UCP_RACE_H

#include "ucs/base.h"

#pragma GCC visibility push(hidden)

enum ucp_way {
    UCP_WAY_GET,
    UCP_WAY_PULL
};

/* Starts as all zeros. */
struct ucp_race {
    enum ucp_way way;
    unsigned open[2];     /* transfers of each way that have not ended */
    uint64_t last_end;    /* of any */
    uint64_t time, bytes; /* of this round */
    unsigned rounds;      /* since the way changed */
    bool pulls_won;       /* the last time that they ran */
    uint64_t term, until; /* how long the winner goes unchallenged */
    double get_cost;      /* nanoseconds for a byte */
    double lead;          /* nanoseconds that the pulls have saved */
};

enum ucp_way ucp_race_begin(struct ucp_race *race, bool may_pull);
/* For traffic both ways at once, where each side's choice would spoil the other's timing. */
void ucp_race_postpone(struct ucp_race *race, uint64_t now);
void ucp_race_end(struct ucp_race *race, enum ucp_way way, size_t length, uint64_t start,
                  uint64_t now);

#pragma GCC visibility pop

#endif
