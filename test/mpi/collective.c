/* Collectives, which put traffic between every pair of ranks and on several communicators. */
#include "cases.h"

static void broadcast(void)
{
    for (int root = 0; root < ranks; root++) {
        for (int i = 0; i < LENGTH(lengths); i++) {
            char *data = allocate(lengths[i]);

            if (rank == root)
                fill(data, lengths[i], root);
            MPI_Bcast(data, lengths[i], MPI_BYTE, root, WORLD);
            CHECK(is_filled(data, lengths[i], root));
            free(data);
        }
    }
}

static void reductions(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        int count = lengths[i] / sizeof(long);
        long *mine = allocate(lengths[i]), *sum = allocate(lengths[i]);

        for (int j = 0; j < count; j++)
            mine[j] = (long)j << 8 | rank;
        MPI_Allreduce(mine, sum, count, MPI_LONG, MPI_SUM, WORLD);
        for (int j = 0; j < count; j++)
            CHECK(sum[j] == ((long)j << 8) * ranks + ranks * (ranks - 1) / 2);
        MPI_Scan(mine, sum, count, MPI_LONG, MPI_SUM, WORLD);
        for (int j = 0; j < count; j++)
            CHECK(sum[j] == ((long)j << 8) * (rank + 1) + rank * (rank + 1) / 2);
        free(mine);
        free(sum);
    }
}

static void all_to_all(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        size_t length = lengths[i];
        char *out = allocate(length * ranks), *in = allocate(length * ranks);

        for (int peer = 0; peer < ranks; peer++)
            fill(out + peer * length, length, rank * ranks + peer);
        MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++)
            CHECK(is_filled(in + peer * length, length, peer * ranks + rank));
        MPI_Allgather(out + rank * length, length, MPI_BYTE, in, length, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++)
            CHECK(is_filled(in + peer * length, length, peer * ranks + peer));
        free(out);
        free(in);
    }
}

/* Messages with the same source and tag must stay within their communicators. */
static void communicators(void)
{
    enum {
        COUNT = 4
    };
    MPI_Comm copies[COUNT], half;
    MPI_Request requests[2 * COUNT];
    MPI_Status statuses[2 * COUNT];
    int out[COUNT], in[COUNT], largest;

    for (int i = 0; i < COUNT; i++)
        MPI_Comm_dup(WORLD, &copies[i]);
    for (int i = 0; i < COUNT; i++) {
        int last = COUNT - 1 - i;

        out[i] = rank * COUNT + i;
        MPI_Isend(&out[i], 1, MPI_INT, next, 0, copies[i], &requests[i]);
        MPI_Irecv(&in[last], 1, MPI_INT, MPI_ANY_SOURCE, 0, copies[last], &requests[COUNT + i]);
    }
    MPI_Waitall(2 * COUNT, requests, statuses);
    for (int i = 0; i < COUNT; i++) {
        CHECK(in[i] == previous * COUNT + i);
        MPI_Comm_free(&copies[i]);
    }

    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    MPI_Iallreduce(&rank, &largest, 1, MPI_INT, MPI_MAX, half, &requests[0]);
    MPI_Ibarrier(WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    CHECK(largest == rank + (ranks - 1 - rank) / 2 * 2);
    MPI_Comm_free(&half);
}

/* MPICH builds such a graph with any-source receives of messages that have already arrived. */
static void graph(void)
{
    MPI_Comm ring;
    int heard = -1, one = 1;

    MPI_Dist_graph_create(WORLD, 1, &rank, &one, &next, &one, MPI_INFO_NULL, 0, &ring);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, &heard, 1, MPI_INT, ring);
    CHECK(heard == previous);
    MPI_Comm_free(&ring);
}

/* MPICH 5 must not mistake a rank's own edges for a peer's, which differ from them in number. */
static void graph_with_loops(void)
{
    const int targets[] = {next, rank, next}, weights[] = {1, 1, 1}, degree = LENGTH(targets);

    for (int round = 0; round < 20; round++) {
        int in, out, weighted;
        MPI_Comm graph;

        MPI_Dist_graph_create(WORLD, 1, &rank, &degree, targets, weights, MPI_INFO_NULL, 0, &graph);
        MPI_Dist_graph_neighbors_count(graph, &in, &out, &weighted);
        CHECK(in == degree && out == degree);
        MPI_Comm_free(&graph);
    }
}

const struct test_case collective_cases[] = {
    {"collective/broadcast", broadcast},
    {"collective/reductions", reductions},
    {"collective/all_to_all", all_to_all},
    {"collective/communicators", communicators},
    {"collective/graph", graph},
    {"collective/graph_with_loops", graph_with_loops},
    {0},
};
