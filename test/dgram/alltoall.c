/* Prints the milliseconds that MPI_Alltoall takes for 64 KiB, 512 KiB and 4 MiB per peer. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    LARGEST = 4 << 20
};

int main(void)
{
    int rank, ranks;

    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    char *out = calloc(ranks, LARGEST), *in = calloc(ranks, LARGEST);

    MPI_Alltoall(out, LARGEST, MPI_BYTE, in, LARGEST, MPI_BYTE, MPI_COMM_WORLD);
    for (int size = 64 << 10; size <= LARGEST; size *= 8) {
        const int rounds = 2 * LARGEST / size;
        const double start = MPI_Wtime();

        for (int round = 0; round < rounds; round++)
            MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
        if (rank == 0)
            printf("%.3f ", (MPI_Wtime() - start) / rounds * 1e3);
    }
    free(out);
    free(in);
    return MPI_Finalize();
}
