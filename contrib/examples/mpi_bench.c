/* A plain MPI program for two ranks, which contrib/demo.sh runs on UCX and on Weft. It prints the
 * libucp that it finds loaded, then one line per figure: name, value, which direction is better. */
#define _GNU_SOURCE 1
#include <link.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    WINDOW = 64,
    DEPTH = 2048,
    MIB = 1 << 20
};

static int rank;
static char buffer[MIB];
static MPI_Request requests[DEPTH];

static void require(int condition, const char *complaint)
{
    if (!condition) {
        fprintf(stderr, "mpi_bench: %s\n", complaint);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void pass(int from, int length)
{
    if (rank == from)
        MPI_Send(buffer, length, MPI_BYTE, !from, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(buffer, length, MPI_BYTE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void ping_pong(int length)
{
    pass(0, length);
    pass(1, length);
}

static void stream(int length)
{
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0)
            MPI_Isend(buffer, length, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Irecv(buffer, length, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    pass(1, 0);
}

/* Many receives wait for any sender, and their messages come last first. */
static void deep_queue(int length)
{
    for (int i = 0; rank == 1 && i < DEPTH; i++)
        MPI_Irecv(buffer + i * length, length, MPI_BYTE, MPI_ANY_SOURCE, i + 1, MPI_COMM_WORLD,
                  &requests[i]);
    pass(1, 0);
    for (int i = DEPTH - 1; rank == 0 && i >= 0; i--)
        MPI_Send(buffer + i * length, length, MPI_BYTE, 1, i + 1, MPI_COMM_WORLD);
    if (rank == 1)
        MPI_Waitall(DEPTH, requests, MPI_STATUSES_IGNORE);
}

/* Seconds per call, after a warm-up. Rank 1 must end up with rank 0's data. */
static double measure(void (*pattern)(int), int length, int calls)
{
    for (int i = 0; i < length; i++)
        buffer[i] = (char)(rank == 0 ? i % 101 + 1 : 0);
    for (int i = 0; i <= calls / 10; i++)
        pattern(length);

    double start = MPI_Wtime();

    for (int i = 0; i < calls; i++)
        pattern(length);

    double seconds = (MPI_Wtime() - start) / calls;

    for (int i = 0; i < length; i++)
        require(buffer[i] == i % 101 + 1, "wrong data");
    return seconds;
}

static int print_libucp(struct dl_phdr_info *object, size_t size, void *unused)
{
    (void)size, (void)unused;
    return strstr(object->dlpi_name, "/libucp.so") && puts(object->dlpi_name) >= 0;
}

int main(int argc, char **argv)
{
    int ranks;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(ranks == 2, "run me with two ranks");

    double latency = measure(ping_pong, 8, 100000) / 2;
    double small = measure(stream, 8, 10000) / WINDOW;
    double medium = measure(stream, MIB / 32, 300) / WINDOW;
    double large = measure(stream, MIB, 20) / WINDOW;
    double match = measure(deep_queue, 8, 10) / DEPTH;

    if (rank == 0) {
        require(dl_iterate_phdr(print_libucp, NULL), "this MPI does not use UCP");
        printf("Latency, 8 bytes (us)\t%g\tlower\n", latency * 1e6);
        printf("Message rate, 8 bytes (M/s)\t%g\thigher\n", 1e-6 / small);
        printf("Bandwidth, 32 KiB (GB/s)\t%g\thigher\n", MIB / 32e9 / medium);
        printf("Bandwidth, 1 MiB (GB/s)\t%g\thigher\n", MIB / 1e9 / large);
        printf("%d any-source receives, last first (M/s)\t%g\thigher\n", DEPTH, 1e-6 / match);
    }
    MPI_Finalize();
    return 0;
}
