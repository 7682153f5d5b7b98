#include "ucp/race.h"

enum {
    GET_ROUNDS = 3 /* the first ones fault pages in and move the data between caches */
};

#define ROUND (200 * UCS_MICROSECOND)
#define FIRST_TERM (16 * UCS_MILLISECOND)
#define LONGEST_TERM UCS_SECOND
/* Pulls need more of the peer, so they must be clearly faster. */
#define MARGIN 0.95
/* In nanoseconds. A lead lets pulls survive a hiccup, but not a sender that keeps computing. */
#define LONGEST_LEAD 2e6
#define LONGEST_LAG 1e5

static void change_way(struct ucp_race *race, enum ucp_way way, uint64_t term)
{
    race->way = way;
    race->until = race->last_end + term;
    race->rounds = 0;
}

static void judge_gets(struct ucp_race *race)
{
    const double cost = (double)race->time / (double)race->bytes;

    /* The better of the last two, since a hiccup only ever makes a round slower. */
    if (race->rounds < GET_ROUNDS || race->last_end < race->until) {
        race->get_cost = cost;
        return;
    }
    race->get_cost = MIN(race->get_cost, cost);
    race->lead = race->pulls_won ? race->lead : 0;
    change_way(race, UCP_WAY_PULL, race->pulls_won ? race->term : FIRST_TERM);
}

static void judge_pulls(struct ucp_race *race)
{
    const double saved = (double)race->bytes * race->get_cost * MARGIN - (double)race->time;

    race->lead = MIN(race->lead + saved, LONGEST_LEAD);

    const bool won = race->lead > -LONGEST_LAG;

    if (won && race->last_end < race->until)
        return;
    race->term =
        race->term && won == race->pulls_won ? MIN(4 * race->term, LONGEST_TERM) : FIRST_TERM;
    race->pulls_won = won;
    change_way(race, UCP_WAY_GET, won ? 0 : race->term);
}

/* Transfers end in batches, which a round that ends here does not split. */
enum ucp_way ucp_race_begin(struct ucp_race *race, bool may_pull)
{
    if (race->time > ROUND) {
        race->rounds++;
        (race->way == UCP_WAY_GET ? judge_gets : judge_pulls)(race);
        race->time = race->bytes = 0;
    }

    const enum ucp_way way = may_pull ? race->way : UCP_WAY_GET;

    race->open[way]++;
    return way;
}

void ucp_race_postpone(struct ucp_race *race, uint64_t now)
{
    if (race->way == UCP_WAY_GET)
        race->until = MAX(race->until, now + FIRST_TERM);
}

void ucp_race_end(struct ucp_race *race, enum ucp_way way, size_t length, uint64_t start,
                  uint64_t now)
{
    race->open[way]--;
    /* Transfers overlap, so each is charged only for the time since the one before it ended. */
    if (way == race->way && !race->open[!way]) {
        race->time += now - MAX(start, race->last_end);
        race->bytes += length;
    }
    race->last_end = now;
}
