/* The cases of the MPI test program. Every rank runs each one, on any number of ranks from two. */
#ifndef TEST_MPI_CASES_H
#define TEST_MPI_CASES_H

#include "check.h"

#include <mpi.h>
#include <stdlib.h>

#define WORLD MPI_COMM_WORLD

/* Most cases send to the next rank of a ring and receive from the previous one. */
extern int rank, ranks, next, previous;

/* One length each for the short, the buffered and the rendezvous protocols. */
enum {
    SMALL = 8,
    MEDIUM = 5000,
    LARGE = 700001
};
extern const int lengths[3];

struct test_case {
    const char *name;
    void (*run)(void);
};

/* Each list ends with an empty case. */
extern const struct test_case p2p_cases[], datatype_cases[], collective_cases[], rma_cases[],
    shared_cases[], thread_cases[];

#endif
