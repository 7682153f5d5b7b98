/* Point-to-point messages: sizes, modes, matching order, probes, cancellation, truncation. */
#include "cases.h"

#include <string.h>

enum {
    GUARD = 64
};

static char *filled(size_t length, unsigned seed)
{
    char *buffer = allocate(length);

    fill(buffer, length, seed);
    return buffer;
}

/* Sender and receiver both know these three, and so the data. */
static unsigned seed_of(int source, int tag, int length)
{
    return (unsigned)source * 1000003u + (unsigned)tag * 131u + (unsigned)length;
}

struct message {
    char *data;
    MPI_Request request;
};

typedef int isend_t(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static struct message start_send(isend_t *isend, int length, int destination, int tag)
{
    struct message message = {.data = filled(length, seed_of(rank, tag, length))};

    isend(message.data, length, MPI_BYTE, destination, tag, WORLD, &message.request);
    return message;
}

static void finish_send(struct message *message)
{
    MPI_Wait(&message->request, MPI_STATUS_IGNORE);
    free(message->data);
}

/* Leaves room to spare, which must stay untouched. */
static struct message start_receive(int length, int source, int tag)
{
    struct message message = {.data = allocate(length + GUARD)};

    MPI_Irecv(message.data, length + GUARD, MPI_BYTE, source, tag, WORLD, &message.request);
    return message;
}

static int length_of(const MPI_Status *status)
{
    int length;

    MPI_Get_count(status, MPI_BYTE, &length);
    return length;
}

static MPI_Status finish_receive(struct message *message)
{
    MPI_Status status;

    MPI_Wait(&message->request, &status);

    int length = length_of(&status);

    CHECK(is_filled(message->data, length, seed_of(status.MPI_SOURCE, status.MPI_TAG, length)));
    CHECK(is_zero(message->data + length, GUARD));
    free(message->data);
    return status;
}

static void expect(struct message *message, int length, int source, int tag)
{
    MPI_Status status = finish_receive(message);

    CHECK(length_of(&status) == length && status.MPI_SOURCE == source && status.MPI_TAG == tag);
}

static void receive(int length, int source, int tag)
{
    struct message in = start_receive(length, source, tag);

    expect(&in, length, source, tag);
}

/* Protocols change at or near powers of two. */
static void for_all_lengths(void (*exchange)(int length))
{
    for (int power = 1; power <= 1 << 22; power *= 2)
        for (int length = power - 1; length <= power + 1; length++)
            exchange(length);
}

static void exchange_expected(int length)
{
    struct message in = start_receive(length, previous, 1);

    MPI_Barrier(WORLD);

    struct message out = start_send(MPI_Irsend, length, next, 1);

    expect(&in, length, previous, 1);
    finish_send(&out);
}

static void exchange_unexpected(int length)
{
    struct message out = start_send(MPI_Isend, length, next, 2);

    MPI_Probe(previous, 2, WORLD, MPI_STATUS_IGNORE);
    receive(length, previous, 2);
    finish_send(&out);
}

static void expected(void)
{
    for_all_lengths(exchange_expected);
}

static void unexpected(void)
{
    for_all_lengths(exchange_unexpected);
}

/* A token goes round the ring by the blocking calls, which use other entry points than MPI_Isend.
 */
static void blocking(void)
{
    int (*const sends[])(const void *, int, MPI_Datatype, int, int,
                         MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend};
    int room = LENGTH(lengths) * (LARGE + MPI_BSEND_OVERHEAD);
    void *attached = allocate(room);

    MPI_Buffer_attach(attached, room);
    for (int mode = 0; mode < LENGTH(sends); mode++) {
        for (int i = 0; i < LENGTH(lengths); i++) {
            char *token = rank == 0 ? filled(lengths[i], mode) : allocate(lengths[i]);
            MPI_Status status;

            if (rank == 0) {
                sends[mode](token, lengths[i], MPI_BYTE, next, mode, WORLD);
                memset(token, 0, lengths[i]);
            }
            MPI_Recv(token, lengths[i], MPI_BYTE, previous, mode, WORLD, &status);
            CHECK(length_of(&status) == lengths[i] && is_filled(token, lengths[i], mode));
            if (rank != 0)
                sends[mode](token, lengths[i], MPI_BYTE, next, mode, WORLD);
            free(token);
        }
    }
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

static void synchronous(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        struct message out = start_send(MPI_Issend, lengths[i], next, 3);
        int done;

        MPI_Probe(previous, 3, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Test(&out.request, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        MPI_Barrier(WORLD);
        receive(lengths[i], previous, 3);
        finish_send(&out);
    }
}

static void to_self(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        struct message early = start_receive(lengths[i], rank, 4);
        struct message first = start_send(MPI_Isend, lengths[i], rank, 4);
        struct message second = start_send(MPI_Issend, lengths[i], rank, 5);

        expect(&early, lengths[i], rank, 4);
        receive(lengths[i], rank, 5);
        finish_send(&first);
        finish_send(&second);
    }
}

static void persistent(void)
{
    char *out = allocate(LARGE), *in = allocate(LARGE);

    for (int i = 0; i < LENGTH(lengths); i++) {
        MPI_Request requests[2];
        MPI_Status statuses[2];

        MPI_Recv_init(in, lengths[i], MPI_BYTE, previous, 6, WORLD, &requests[0]);
        MPI_Send_init(out, lengths[i], MPI_BYTE, next, 6, WORLD, &requests[1]);
        for (int round = 0; round < 4; round++) {
            fill(out, lengths[i], rank * 4 + round);
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
            CHECK(is_filled(in, lengths[i], previous * 4 + round));
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
    }
    free(out);
    free(in);
}

/* Short messages must not overtake long ones, whichever wildcards the receives use. */
static void order(void)
{
    enum {
        COUNT = 36
    };
    struct message out[COUNT], in[COUNT];

    for (int i = 0; i < COUNT; i++) {
        /* The first half find their receives posted, the rest arrive before them. */
        if (i == COUNT / 2) {
            MPI_Barrier(WORLD);
            for (int j = 0; j < COUNT; j++)
                out[j] = start_send(MPI_Isend, lengths[2 - j % 3] + j, next, 7);
            MPI_Probe(previous, 7, WORLD, MPI_STATUS_IGNORE);
        }
        in[i] = start_receive(LARGE + COUNT, i & 1 ? MPI_ANY_SOURCE : previous,
                              i & 2 ? MPI_ANY_TAG : 7);
    }
    for (int i = 0; i < COUNT; i++)
        expect(&in[i], lengths[2 - i % 3] + i, previous, 7);
    for (int i = 0; i < COUNT; i++)
        finish_send(&out[i]);
}

static void any_source(void)
{
    enum {
        EACH = 12
    };
    int *seen = allocate(ranks * sizeof(int));
    struct message *out = allocate(ranks * EACH * sizeof(*out));

    for (int i = 0; i < ranks * EACH; i++)
        out[i] = start_send(MPI_Isend, lengths[i / ranks % 3], i % ranks, i / ranks);
    for (int i = 0; i < ranks * EACH; i++) {
        struct message in = start_receive(LARGE, MPI_ANY_SOURCE, MPI_ANY_TAG);
        MPI_Status status = finish_receive(&in);

        CHECK(status.MPI_TAG == seen[status.MPI_SOURCE]++);
        CHECK(length_of(&status) == lengths[status.MPI_TAG % 3]);
    }
    for (int i = 0; i < ranks * EACH; i++)
        finish_send(&out[i]);
    free(out);
    free(seen);
}

/* More messages than any ring or socket holds, asked for last first. */
static void deep_queue(void)
{
    enum {
        COUNT = 3000,
        BYTES = 300
    };
    struct message *out = allocate(COUNT * sizeof(*out));

    for (int tag = 0; tag < COUNT; tag++)
        out[tag] = start_send(MPI_Isend, tag % BYTES, next, tag);
    for (int tag = COUNT - 1; tag >= 0; tag--) {
        struct message in = start_receive(BYTES, tag & 1 ? MPI_ANY_SOURCE : previous, tag);

        expect(&in, tag % BYTES, previous, tag);
    }
    for (int tag = 0; tag < COUNT; tag++)
        finish_send(&out[tag]);
    free(out);
}

static void probe(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        struct message first = start_send(MPI_Isend, lengths[i], next, 8);
        struct message second = start_send(MPI_Isend, lengths[i] + 1, next, 8);
        struct message in = {.data = allocate(lengths[i] + GUARD)};
        MPI_Message claimed;
        MPI_Status status;
        int found;

        do
            MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        while (!found);
        CHECK(status.MPI_SOURCE == previous && length_of(&status) == lengths[i]);
        MPI_Iprobe(MPI_ANY_SOURCE, 9, WORLD, &found, &status);
        CHECK(!found);

        /* Once the first is claimed, an ordinary receive gets the second. */
        MPI_Mprobe(previous, 8, WORLD, &claimed, &status);
        CHECK(length_of(&status) == lengths[i]);
        receive(lengths[i] + 1, previous, 8);
        MPI_Imrecv(in.data, lengths[i], MPI_BYTE, &claimed, &in.request);
        expect(&in, lengths[i], previous, 8);
        finish_send(&first);
        finish_send(&second);
    }
}

static void cancel(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        struct message dropped = start_receive(lengths[i], i ? previous : MPI_ANY_SOURCE, 10);
        struct message kept = start_receive(lengths[i], previous, 10);
        MPI_Status status;
        int canceled;

        MPI_Cancel(&dropped.request);
        MPI_Wait(&dropped.request, &status);
        MPI_Test_cancelled(&status, &canceled);
        CHECK(canceled);
        MPI_Barrier(WORLD);

        struct message out = start_send(MPI_Isend, lengths[i], next, 10);

        expect(&kept, lengths[i], previous, 10);
        CHECK(is_zero(dropped.data, lengths[i]));
        free(dropped.data);
        finish_send(&out);
    }
}

static void freed_request(void)
{
    for (int i = 0; i < LENGTH(lengths); i++) {
        struct message out = start_send(MPI_Isend, lengths[i], next, 11);

        MPI_Request_free(&out.request);
        receive(lengths[i], previous, 11);
        MPI_Barrier(WORLD);
        free(out.data);
    }
}

static void truncation(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; i < LENGTH(lengths); i++) {
        struct message out = start_send(MPI_Isend, lengths[i], next, 12);
        int room = lengths[i] / 2, class;
        char *in = allocate(lengths[i]);

        MPI_Error_class(MPI_Recv(in, room, MPI_BYTE, previous, 12, WORLD, MPI_STATUS_IGNORE),
                        &class);
        CHECK(class == MPI_ERR_TRUNCATE);
        CHECK(is_zero(in + room, lengths[i] - room));
        finish_send(&out);
        free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

const struct test_case p2p_cases[] = {
    {"p2p/expected", expected},     {"p2p/unexpected", unexpected},
    {"p2p/blocking", blocking},     {"p2p/synchronous", synchronous},
    {"p2p/self", to_self},          {"p2p/persistent", persistent},
    {"p2p/order", order},           {"p2p/any_source", any_source},
    {"p2p/deep_queue", deep_queue}, {"p2p/probe", probe},
    {"p2p/cancel", cancel},         {"p2p/freed_request", freed_request},
    {"p2p/truncation", truncation}, {0},
};
