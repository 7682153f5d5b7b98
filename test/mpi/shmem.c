/* An OpenSHMEM program that checks puts, gets, atomics, ordering and locks. */
#include "check.h"

#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LARGEST = 1 << 20,
    ROUNDS = 20
};

static int me, count, next, previous;

/* Static data is mapped where it is, while the heap is allocated by the library. */
static char static_area[LARGEST];

static void put_and_get(char *symmetric)
{
    char *local = allocate(LARGEST);

    for (size_t length = 1; length <= LARGEST; length = length * 5 + 2) {
        fill(local, length, me + length);
        shmem_putmem(symmetric, local, length, next);
        memset(local, 0, length);
        shmem_barrier_all();
        CHECK(is_filled(symmetric, length, previous + length));
        shmem_getmem_nbi(local, symmetric, length, next);
        shmem_quiet();
        CHECK(is_filled(local, length, me + length));
        shmem_barrier_all();
    }
    free(local);
}

/* Whoever sees the flag must see the data that was fenced before it. */
static void fenced_flag(char *symmetric, long *flag)
{
    char *local = allocate(LARGEST);

    fill(local, LARGEST, me);
    shmem_putmem_nbi(symmetric, local, LARGEST, next);
    shmem_fence();
    shmem_long_p(flag, 1, next);
    shmem_long_wait_until(flag, SHMEM_CMP_EQ, 1);
    CHECK(is_filled(symmetric, LARGEST, previous));
    shmem_barrier_all();
    free(local);
}

struct words {
    long flag, lock, guarded, sum, swapped;
    unsigned long bits;
    int narrow;
};

static void atomics(struct words *words)
{
    int last = -1;

    for (int round = 0; round < ROUNDS; round++) {
        int ticket = shmem_int_atomic_fetch_inc(&words->narrow, 0);

        CHECK(ticket > last);
        last = ticket;
        shmem_long_atomic_add(&words->sum, 1L << 33, 0);
    }
    shmem_ulong_atomic_or(&words->bits, 3ul << 2 * me, 0);
    shmem_quiet();
    CHECK((shmem_ulong_atomic_fetch_xor(&words->bits, 2ul << 2 * me, 0) >> 2 * me & 3) == 3);
    CHECK(shmem_long_atomic_swap(&words->swapped, 5, next) == 0);
    CHECK(shmem_long_atomic_compare_swap(&words->swapped, 4, 6, next) == 5);
    CHECK(shmem_long_atomic_compare_swap(&words->swapped, 5, 7, next) == 5);
    shmem_barrier_all();
    CHECK(words->swapped == 7);
    if (me == 0) {
        CHECK(words->narrow == ROUNDS * count && words->sum == (long)ROUNDS * count << 33);
        CHECK(words->bits == ((1ul << 2 * count) - 1) / 3);
    }
}

static void lock(struct words *words)
{
    for (int round = 0; round < 3; round++) {
        shmem_set_lock(&words->lock);
        shmem_long_p(&words->guarded, shmem_long_g(&words->guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&words->lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&words->guarded, 0) == 3 * count);
}

int main(void)
{
    static struct words static_words;

    shmem_init();
    check_library();
    me = shmem_my_pe();
    count = shmem_n_pes();
    next = (me + 1) % count;
    previous = (me + count - 1) % count;

    char *heap_area = shmem_malloc(LARGEST);
    struct words *heap_words = shmem_calloc(1, sizeof(*heap_words));

    CHECK(heap_area && heap_words);
    shmem_barrier_all();
    put_and_get(heap_area);
    put_and_get(static_area);
    fenced_flag(heap_area, &static_words.flag);
    fenced_flag(static_area, &heap_words->flag);
    atomics(heap_words);
    atomics(&static_words);
    lock(heap_words);

    /* No pointer is a valid answer, but a pointer must show the peer's memory. */
    const char *direct = shmem_ptr(heap_area, next);

    CHECK(!direct || is_filled(direct, LARGEST, me));
    shmem_free(heap_words);
    shmem_free(heap_area);
    shmem_finalize();
    if (me == 0)
        puts("all cases passed");
    return 0;
}
