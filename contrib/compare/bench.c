/* A small MPI benchmark for two ranks. Prints a line "METRIC (UNIT)|VALUE" for each case. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum {
    WINDOW = 64,
    MAX_SIZE = 1 << 20,
};

static const double duration_s = 0.03;
static char out[MAX_SIZE], in[MAX_SIZE];
static int rank;

static void ping_pong(int size)
{
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank)
            MPI_Send(out, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(in, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void window(int size)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];

    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0)
            MPI_Isend(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Irecv(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, statuses);
    if (rank == 0)
        MPI_Recv(in, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(out, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

static void all_reduce(int size)
{
    MPI_Allreduce(out, in, size, MPI_BYTE, MPI_BXOR, MPI_COMM_WORLD);
}

/* Doubles the number of steps until a run is long enough, and returns the seconds per step. */
static double time_step(void (*step)(int), int size)
{
    for (long count = 1;; count *= 2) {
        step(size);

        double elapsed = -MPI_Wtime();

        for (long i = 0; i < count; i++)
            step(size);
        elapsed += MPI_Wtime();
        MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (elapsed >= duration_s)
            return elapsed / (double)count;
    }
}

static void print(const char *metric, double value)
{
    if (rank == 0)
        printf("%s|%g\n", metric, value);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    memset(out, 1, sizeof(out));
    print("8 B latency (us)", time_step(ping_pong, 8) / 2 * 1e6);
    print("8 B rate (M/s)", WINDOW / time_step(window, 8) / 1e6);
    print("4 KiB (GB/s)", WINDOW * 4096 / time_step(window, 4096) / 1e9);
    print("32 KiB (GB/s)", WINDOW * 32768 / time_step(window, 32768) / 1e9);
    print("1 MiB (GB/s)", WINDOW * MAX_SIZE / time_step(window, MAX_SIZE) / 1e9);
    print("8 B allreduce (us)", time_step(all_reduce, 8) * 1e6);
    MPI_Finalize();
    return 0;
}
