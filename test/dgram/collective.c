/*
 * Times collectives on the software adapter. For each case it prints the milliseconds that
 * one call takes, and the packets that found no receive buffer in all the calls.
 *
 *   collective alltoall   64 KiB, 512 KiB and 4 MiB per peer
 *   collective gather     64 KiB and 512 KiB per peer, as they are and with their bytes interleaved
 */
#include "sim/control.h"

#include <mpi.h>
#include <stdbool.h>

enum {
    LARGEST = 4 << 20
};

static int rank, ranks;
static char *out, *in;

static void alltoall(int size)
{
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
}

static void gather(int size)
{
    MPI_Gather(out, size, MPI_BYTE, in, size, MPI_BYTE, 0, MPI_COMM_WORLD);
}

/* The MPI unpacks such a type while its packets are being handled, and is slow at it. */
static void interleave(int size)
{
    MPI_Datatype strided, column;

    MPI_Type_vector(size, 1, ranks, MPI_BYTE, &strided);
    MPI_Type_create_resized(strided, 0, 1, &column);
    MPI_Type_commit(&column);
    MPI_Gather(rank == 0 ? MPI_IN_PLACE : out, size, MPI_BYTE, in, 1, column, 0, MPI_COMM_WORLD);
    MPI_Type_free(&column);
    MPI_Type_free(&strided);
}

static void measure(const char *name, void (*call)(int size), int size, int calls)
{
    call(size);
    MPI_Barrier(MPI_COMM_WORLD);

    const int64_t drops = weft_sim("count of=drops");
    const double start = MPI_Wtime();

    for (int i = 0; i < calls; i++)
        call(size);
    MPI_Barrier(MPI_COMM_WORLD);

    const double milliseconds = (MPI_Wtime() - start) / calls * 1e3;

    if (rank == 0)
        printf("%s, %d KiB: ms\t%.3f\n%s, %d KiB: drops\t%ld\n", name, size >> 10, milliseconds,
               name, size >> 10, (long)(weft_sim("count of=drops") - drops));
}

int main(int argc, char **argv)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    out = calloc(ranks, LARGEST);
    in = calloc(ranks, LARGEST);
    for (int size = 64 << 10; size <= LARGEST; size *= 8)
        if (argc < 2 || strcmp(argv[1], "gather") != 0) {
            measure("all-to-all", alltoall, size, 2 * LARGEST / size);
        } else if (size < LARGEST) {
            measure("gather", gather, size, LARGEST / size);
            measure("interleaving gather", interleave, size, LARGEST / size);
        }
    free(out);
    free(in);
    return MPI_Finalize();
}
