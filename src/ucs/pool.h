/* Objects of one size, for one thread at a time. A pool starts empty and shrinks after a peak. */
#ifndef UCS_POOL_H
#define UCS_POOL_H

#include "ucs/base.h"
#include "ucs/list.h"

#include <sanitizer/asan_interface.h>
#ifdef HAVE_VALGRIND
#include <valgrind/memcheck.h>
#endif

/* Aligned to its own size, so that an object's address gives its slab. */
struct ucs_slab {
    void *free;  /* each free object begins with the address of the next */
    size_t used; /* objects handed out */
    char *fresh; /* where the objects that were never handed out begin */
    struct ucs_list list;
};

struct ucs_pool {
    struct ucs_slab *current;
    size_t slab_size, object_size;
    bool in_valgrind;
    struct ucs_list roomy, full, empty;
    size_t empty_bytes, spare_bytes; /* how much in empty slabs it has, and may keep */
    /* Optional. Called once in an object's life, not once per use. Its first word is not kept. */
    void (*construct)(struct ucs_pool *pool, void *object);
    void (*destruct)(struct ucs_pool *pool, void *object);
    size_t private_size; /* this much of an object is out of bounds while it is free */
};

void ucs_pool_init(struct ucs_pool *pool, size_t object_size);
/* Frees every object, in use or not. */
void ucs_pool_cleanup(struct ucs_pool *pool);

bool ucs_pool_refill(struct ucs_pool *pool);
void ucs_pool_reshelve(struct ucs_pool *pool, struct ucs_slab *slab);
void ucs_pool_tell_valgrind(const struct ucs_pool *pool, void *object, bool in_use);

UCS_INLINE void ucs_pool_mark(const struct ucs_pool *pool, void *object, bool in_use,
                              bool in_valgrind)
{
    if (in_use)
        ASAN_UNPOISON_MEMORY_REGION(object, pool->private_size);
    else
        ASAN_POISON_MEMORY_REGION(object, pool->private_size);
    if (ucs_unlikely(in_valgrind))
        ucs_pool_tell_valgrind(pool, object, in_use);
}

/* Returns NULL when memory is short. */
UCS_INLINE void *ucs_pool_get(struct ucs_pool *pool)
{
    if (ucs_unlikely(!pool->current->free) && !ucs_pool_refill(pool))
        return NULL;

    struct ucs_slab *slab = pool->current;
    void *object = slab->free;

    ucs_pool_mark(pool, object, true, pool->in_valgrind);
    memcpy(&slab->free, object, sizeof(slab->free));
    slab->used++;
    return object;
}

/* When these are true, the compiler knows that get or put makes no call. */
UCS_INLINE bool ucs_pool_gets_quickly(const struct ucs_pool *pool)
{
    return pool->current->free && !pool->in_valgrind;
}

UCS_INLINE bool ucs_pool_puts_quickly(const struct ucs_pool *pool, const void *object)
{
    return ((uintptr_t)object & -pool->slab_size) == (uintptr_t)pool->current && !pool->in_valgrind;
}

UCS_INLINE void ucs_pool_put(struct ucs_pool *pool, void *object)
{
    struct ucs_slab *slab = (struct ucs_slab *)((uintptr_t)object & -pool->slab_size);
    const bool is_current = slab == pool->current, in_valgrind = pool->in_valgrind;
    void *next = slab->free;

    memcpy(object, &next, sizeof(next));
    slab->free = object;
    slab->used--;
    ucs_pool_mark(pool, object, false, in_valgrind);
    if (ucs_unlikely(!is_current && (!next || !slab->used)))
        ucs_pool_reshelve(pool, slab);
}

#endif
