/* MPI_THREAD_MULTIPLE: several threads in one worker at once. */
#include "cases.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    THREADS = 3,
    ROUNDS = 12
};

static void in_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    int numbers[THREADS];

    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        CHECK(pthread_create(&threads[i], NULL, body, &numbers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

static void *exchange_by_tag(void *number)
{
    int tag = *(int *)number;
    char *out = allocate(LARGE), *in = allocate(LARGE);

    for (int round = 0; round < ROUNDS; round++) {
        int length = lengths[(round + tag) % 3], seed = (round * THREADS + tag) * ranks;

        fill(out, length, seed + rank);
        MPI_Sendrecv(out, length, MPI_BYTE, next, tag, in, length, MPI_BYTE, previous, tag, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(is_filled(in, length, seed + previous));
    }
    free(out);
    free(in);
    return NULL;
}

static void own_tags(void)
{
    in_threads(exchange_by_tag);
}

static atomic_int deliveries[THREADS * ROUNDS];

static void *compete_for_messages(void *number)
{
    char *out = allocate(ROUNDS * MEDIUM), in[MEDIUM];
    MPI_Request requests[ROUNDS];
    MPI_Status statuses[ROUNDS];

    for (int round = 0; round < ROUNDS; round++) {
        int tag = *(int *)number * ROUNDS + round;

        fill(out + round * MEDIUM, MEDIUM, tag);
        MPI_Isend(out + round * MEDIUM, MEDIUM, MPI_BYTE, next, tag, WORLD, &requests[round]);
    }
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Message message;
        MPI_Status status;

        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        MPI_Mrecv(in, MEDIUM, MPI_BYTE, &message, &status);
        CHECK(is_filled(in, MEDIUM, status.MPI_TAG));
        deliveries[status.MPI_TAG]++;
    }
    MPI_Waitall(ROUNDS, requests, statuses);
    free(out);
    return NULL;
}

static void shared_queue(void)
{
    in_threads(compete_for_messages);
    for (int tag = 0; tag < LENGTH(deliveries); tag++)
        CHECK(deliveries[tag] == 1);
}

const struct test_case thread_cases[] = {
    {"threads/own_tags", own_tags},
    {"threads/shared_queue", shared_queue},
    {0},
};
