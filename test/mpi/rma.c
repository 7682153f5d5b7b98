/* One-sided communication: each kind of window, and each way to synchronise. */
#include "cases.h"

#include <stdint.h>
#include <string.h>

enum {
    WINDOW = LARGE + 7
};

/* Writes to the next rank's memory, which starts at `displacement`, and reads it back. */
static void put_and_get(MPI_Win window, char *base, MPI_Aint displacement)
{
    char *data = allocate(LARGE);

    for (int i = 0; i < LENGTH(lengths); i++) {
        int length = lengths[i];

        memset(base, 0, WINDOW);
        fill(data, length, rank + i);
        MPI_Win_fence(0, window);
        MPI_Put(data, length, MPI_BYTE, next, displacement + 3, length, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(is_filled(base + 3, length, previous + i));
        CHECK(is_zero(base, 3) && is_zero(base + 3 + length, WINDOW - 3 - length));
        memset(data, 0, length);
        MPI_Get(data, length, MPI_BYTE, next, displacement + 3, length, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(is_filled(data, length, rank + i));
    }
    free(data);
}

static void created(void)
{
    char *base = allocate(WINDOW);
    MPI_Win window;

    MPI_Win_create(base, WINDOW, 1, MPI_INFO_NULL, WORLD, &window);
    put_and_get(window, base, 0);
    MPI_Win_free(&window);
    free(base);
}

static void allocated(void)
{
    char *base;
    MPI_Win window;

    MPI_Win_allocate(WINDOW, 1, MPI_INFO_NULL, WORLD, &base, &window);
    put_and_get(window, base, 0);
    MPI_Win_free(&window);
}

static void dynamic(void)
{
    char *base = allocate(WINDOW);
    MPI_Aint mine, theirs;
    MPI_Win window;

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, base, WINDOW);
    MPI_Get_address(base, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, previous, 0, &theirs, 1, MPI_AINT, next, 0, WORLD,
                 MPI_STATUS_IGNORE);
    put_and_get(window, base, theirs);
    MPI_Win_detach(window, base);
    MPI_Win_free(&window);
    free(base);
}

/* This bypasses UCP, but the settings of `weft run` must leave it working. */
static void shared_window(void)
{
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint size;
    int *mine, *theirs, unit, local_ranks;

    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &local_ranks);
    CHECK(local_ranks == ranks);
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, host, &mine, &window);
    *mine = 100 + rank;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, next, &size, &unit, &theirs);
    CHECK(*theirs == 100 + next);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

const struct test_case shared_cases[] = {
    {"shared/window", shared_window},
    {0},
};

enum {
    WORDS = 2000
};
static int64_t words[WORDS];

static MPI_Win expose_words(void)
{
    MPI_Win window;

    memset(words, 0, sizeof(words));
    MPI_Win_create(words, sizeof(words), sizeof(words[0]), MPI_INFO_NULL, WORLD, &window);
    return window;
}

static MPI_Group group_of(int member)
{
    MPI_Group world, group;

    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &member, &group);
    MPI_Group_free(&world);
    return group;
}

static void post_start_strided(void)
{
    MPI_Group origin = group_of(previous), target = group_of(next);
    MPI_Win window = expose_words();
    MPI_Datatype every_other;
    int64_t values[WORDS / 2];

    MPI_Type_vector(WORDS / 2, 1, 2, MPI_INT64_T, &every_other);
    MPI_Type_commit(&every_other);
    for (int i = 0; i < WORDS / 2; i++)
        values[i] = i * ranks + rank;
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Put(values, WORDS / 2, MPI_INT64_T, next, 0, 1, every_other, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    for (int i = 0; i < WORDS; i++)
        CHECK(words[i] == (i % 2 ? 0 : i / 2 * ranks + previous));
    MPI_Win_free(&window);
    MPI_Type_free(&every_other);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
}

/* An increment by get and put is right only if the lock really excludes. */
static void exclusive_lock(void)
{
    enum {
        ROUNDS = 10
    };
    MPI_Win window = expose_words();

    for (int round = 0; round < ROUNDS; round++) {
        int64_t value;

        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_free(&window);
    CHECK(words[0] == (rank == 0 ? ROUNDS * ranks : 0));
}

static void atomics(void)
{
    enum {
        ROUNDS = 10,
        COUNTER = 0,
        OWNER = 1,
        SUMS = 2
    };
    MPI_Win window = expose_words();
    int64_t one = 1, nobody = 0, me = rank + 1, old, tickets = 0, winners, addends[WORDS - SUMS];
    int64_t total = ROUNDS * ranks;

    for (int i = 0; i < WORDS - SUMS; i++)
        addends[i] = i;
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 0, COUNTER, MPI_SUM, window);
        MPI_Win_flush(0, window);
        tickets += old;
    }
    MPI_Accumulate(addends, WORDS - SUMS, MPI_INT64_T, 0, SUMS, WORDS - SUMS, MPI_INT64_T, MPI_SUM,
                   window);
    MPI_Compare_and_swap(&me, &nobody, &old, MPI_INT64_T, 0, OWNER, window);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);

    /* Each ticket was drawn once, and one rank won the swap. */
    winners = old == nobody;
    MPI_Allreduce(MPI_IN_PLACE, &tickets, 1, MPI_INT64_T, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &winners, 1, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK(tickets == total * (total - 1) / 2 && winners == 1);
    for (int i = 0; rank == 0 && i < WORDS - SUMS; i++)
        CHECK(words[SUMS + i] == i * ranks);
}

static void with_requests(void)
{
    MPI_Win window = expose_words();
    MPI_Request request;
    int64_t data[WORDS];

    fill(data, sizeof(data), rank);
    MPI_Win_lock_all(0, window);
    MPI_Rput(data, WORDS, MPI_INT64_T, next, 0, WORDS, MPI_INT64_T, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    memset(data, 0, sizeof(data));
    MPI_Win_flush_all(window);
    MPI_Rget(data, WORDS, MPI_INT64_T, next, 0, WORDS, MPI_INT64_T, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(is_filled(data, sizeof(data), rank));
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    CHECK(is_filled(words, sizeof(words), previous));
}

const struct test_case rma_cases[] = {
    {"rma/created", created},
    {"rma/allocated", allocated},
    {"rma/dynamic", dynamic},
    {"rma/post_start_strided", post_start_strided},
    {"rma/exclusive_lock", exclusive_lock},
    {"rma/atomics", atomics},
    {"rma/with_requests", with_requests},
    {0},
};
