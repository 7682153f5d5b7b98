/* An MPI program that checks every byte it receives.
 *
 *   mpi_test            all cases but "threads" and "shared", which needs a single host
 *   mpi_test PREFIX     the cases whose names start so; "threads" asks for MPI_THREAD_MULTIPLE */
#include "cases.h"

#include <stdio.h>
#include <string.h>

int rank, ranks, next, previous;
const int lengths[3] = {SMALL, MEDIUM, LARGE};

static int run_cases(const struct test_case *cases, const char *prefix)
{
    int count = 0;

    for (; cases->name; cases++) {
        if (strncmp(cases->name, prefix, strlen(prefix)) != 0)
            continue;

        double start = MPI_Wtime();

        if (rank == 0) {
            printf("%-28s", cases->name);
            fflush(stdout);
        }
        cases->run();
        MPI_Barrier(WORLD);
        if (rank == 0)
            printf("%6.2f s\n", MPI_Wtime() - start);
        count++;
    }
    return count;
}

int main(int argc, char **argv)
{
    const struct test_case *lists[] = {p2p_cases, datatype_cases, collective_cases, rma_cases};
    const char *prefix = argc > 1 ? argv[1] : "";
    bool threads = strncmp(prefix, "threads", strlen("threads")) == 0;
    int wanted = threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    int provided, count = 0;

    MPI_Init_thread(&argc, &argv, wanted, &provided);
    CHECK(provided >= wanted);
    check_library();
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks >= 2);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;

    for (int i = 0; i < LENGTH(lists); i++)
        count += run_cases(lists[i], prefix);
    if (threads)
        count += run_cases(thread_cases, prefix);
    if (strcmp(prefix, "shared") == 0)
        count += run_cases(shared_cases, prefix);
    CHECK(count > 0);
    MPI_Finalize();
    if (rank == 0)
        printf("all %d cases passed\n", count);
    return 0;
}
