/* Derived datatypes, which the MPI libraries hand down as generic or IOV types. */
#include "cases.h"

#include <stddef.h>

/* `count` ints in blocks of `block`, with a gap of `gap` ints after each block. */
struct layout {
    int block;
    int gap;
};

static const struct layout layouts[] = {{1, 0}, {1, 1}, {3, 2}, {3000, 7}};

static int position(struct layout layout, int index)
{
    return index + index / layout.block * layout.gap;
}

static MPI_Datatype make_type(struct layout layout, int count)
{
    MPI_Datatype type;

    MPI_Type_vector(count / layout.block, layout.block, layout.block + layout.gap, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

/* Sends `sent` ints into a receive that has room for `room`. */
static void exchange(struct layout from, int sent, struct layout to, int room)
{
    int *out = allocate(position(from, sent) * sizeof(int));
    int *in = allocate(position(to, room) * sizeof(int));
    MPI_Datatype out_type = make_type(from, sent), in_type = make_type(to, room);
    MPI_Request requests[2];
    MPI_Status statuses[2];

    for (int i = 0; i < sent; i++)
        out[position(from, i)] = i * ranks + rank + 1;
    MPI_Irecv(in, 1, in_type, previous, 0, WORLD, &requests[0]);
    MPI_Isend(out, 1, out_type, next, 0, WORLD, &requests[1]);

    /* The operations have to keep their types alive. */
    MPI_Type_free(&out_type);
    MPI_Type_free(&in_type);
    MPI_Waitall(2, requests, statuses);
    for (int i = 0; i < sent; i++) {
        CHECK(in[position(to, i)] == i * ranks + previous + 1);
        in[position(to, i)] = 0;
    }
    CHECK(is_zero(in, position(to, room) * sizeof(int)));
    free(out);
    free(in);
}

static void vectors(void)
{
    static const int counts[] = {3, 3000, 150000};

    for (int i = 0; i < LENGTH(counts); i++)
        for (int from = 0; from < LENGTH(layouts); from++)
            for (int to = 0; to < LENGTH(layouts); to++)
                if (counts[i] % layouts[from].block == 0 && counts[i] % layouts[to].block == 0)
                    exchange(layouts[from], counts[i], layouts[to], counts[i]);
}

static void short_message(void)
{
    for (int to = 0; to < LENGTH(layouts); to++) {
        exchange(layouts[0], 10, layouts[to], 6000);
        exchange(layouts[1], 70001, layouts[to], 150000);
    }
}

/* Elements of 13 bytes, so that fragments end in the middle of one. */
static void structures(void)
{
    enum {
        COUNT = 30000
    };
    struct record {
        char kind;
        double weight;
        int id;
    } *out = allocate(COUNT * sizeof(*out)), *in = allocate(COUNT * sizeof(*in));
    MPI_Aint offsets[] = {offsetof(struct record, kind), offsetof(struct record, weight),
                          offsetof(struct record, id)};
    MPI_Datatype type;

    MPI_Type_create_struct(3, (int[]){1, 1, 1}, offsets,
                           (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_INT}, &type);
    MPI_Type_commit(&type);
    for (int i = 0; i < COUNT; i++)
        out[i] = (struct record){(char)(i % 100), i + rank / 2.0, i - rank};
    MPI_Sendrecv(out, COUNT, type, next, 0, in, COUNT, type, previous, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++) {
        CHECK(in[i].kind == i % 100 && in[i].id == i - previous);
        CHECK(in[i].weight == i + previous / 2.0);
    }
    MPI_Type_free(&type);
    free(out);
    free(in);
}

const struct test_case datatype_cases[] = {
    {"datatype/vectors", vectors},
    {"datatype/short_message", short_message},
    {"datatype/structures", structures},
    {0},
};
