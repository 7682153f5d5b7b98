#include "ucs/pool.h"

#include <sys/mman.h>

enum {
    SMALLEST_SLAB = 64 << 10,
    OBJECTS_PER_SLAB = 8, /* at least */
    /* Empty slabs are kept up to this, so that a queue that fills and drains makes no faults. */
    SPARE_BYTES = 2 << 20,
};

/* Stands for the current slab of a new pool, which saves a test in ucs_pool_get. */
static struct ucs_slab no_slab;

void ucs_pool_init(struct ucs_pool *pool, size_t object_size)
{
    *pool = (struct ucs_pool){.current = &no_slab,
                              .slab_size = SMALLEST_SLAB,
                              .spare_bytes = SPARE_BYTES,
                              .object_size = ucs_align_up(object_size, _Alignof(max_align_t)),
                              .private_size = object_size};
    while (pool->slab_size < OBJECTS_PER_SLAB * pool->object_size)
        pool->slab_size *= 2;
    ucs_list_init(&pool->roomy);
    ucs_list_init(&pool->full);
    ucs_list_init(&pool->empty);
#ifdef HAVE_VALGRIND
    /* Only memcheck answers this, so that callgrind counts the ordinary path. */
    char bits;

    pool->in_valgrind = VALGRIND_GET_VBITS(&pool->in_valgrind, &bits, 1) == 1;
    VALGRIND_CREATE_MEMPOOL(pool, 0, 0);
#endif
}

void ucs_pool_tell_valgrind(const struct ucs_pool *pool, void *object, bool in_use)
{
#ifdef HAVE_VALGRIND
    if (in_use) {
        VALGRIND_MEMPOOL_ALLOC(pool, object, pool->private_size);
        VALGRIND_MAKE_MEM_DEFINED(object, sizeof(void *));
    } else {
        VALGRIND_MEMPOOL_FREE(pool, object);
    }
#else
    (void)pool, (void)object, (void)in_use;
#endif
}

static char *first_object(struct ucs_slab *slab)
{
    return (char *)slab + ucs_align_up(sizeof(*slab), UCS_CACHE_LINE);
}

/* From mmap, since a freed block in the middle of the heap is never given back. */
static struct ucs_slab *map_slab(size_t size)
{
    char *area = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (area == MAP_FAILED)
        return NULL;

    char *start = (char *)(((uintptr_t)area + size) & -size);
    struct ucs_slab *slab = (struct ucs_slab *)start;

    munmap(area, (size_t)(start - area));
    if (start != area + size)
        munmap(start + size, (size_t)(area + size - start));
    slab->fresh = first_object(slab);
    ucs_list_init(&slab->list);
    return slab;
}

static void unmap_slab(struct ucs_pool *pool, struct ucs_slab *slab)
{
    ASAN_UNPOISON_MEMORY_REGION(slab, pool->slab_size);
    if (pool->destruct)
        for (char *object = first_object(slab); object < slab->fresh; object += pool->object_size)
            pool->destruct(pool, object);
    munmap(slab, pool->slab_size);
}

static bool has_fresh_object(const struct ucs_pool *pool, const struct ucs_slab *slab)
{
    return slab != &no_slab &&
           slab->fresh + pool->object_size <= (const char *)slab + pool->slab_size;
}

static struct ucs_slab *next_slab(struct ucs_pool *pool)
{
    struct ucs_list *shelf = ucs_list_empty(&pool->roomy) ? &pool->empty : &pool->roomy;

    if (ucs_list_empty(shelf))
        return map_slab(pool->slab_size);
    if (shelf == &pool->empty)
        pool->empty_bytes -= pool->slab_size;
    return ucs_container_of(shelf->next, struct ucs_slab, list);
}

bool ucs_pool_refill(struct ucs_pool *pool)
{
    struct ucs_slab *slab = pool->current;

    if (!has_fresh_object(pool, slab)) {
        slab = next_slab(pool);
        if (!slab)
            return false;
        ucs_list_detach(&slab->list);
        if (pool->current != &no_slab)
            ucs_list_append(&pool->full, &pool->current->list);
        pool->current = slab;
    }
    if (!slab->free) {
        slab->free = slab->fresh;
        slab->fresh += pool->object_size;
        if (pool->construct)
            pool->construct(pool, slab->free);
    }
    return true;
}

void ucs_pool_reshelve(struct ucs_pool *pool, struct ucs_slab *slab)
{
    ucs_list_remove(&slab->list);
    if (slab->used) {
        ucs_list_append(&pool->roomy, &slab->list);
    } else if (pool->empty_bytes < pool->spare_bytes) {
        ucs_list_prepend(&pool->empty, &slab->list);
        pool->empty_bytes += pool->slab_size;
    } else {
        unmap_slab(pool, slab);
    }
}

void ucs_pool_cleanup(struct ucs_pool *pool)
{
#ifdef HAVE_VALGRIND
    VALGRIND_DESTROY_MEMPOOL(pool);
#endif
    if (pool->current != &no_slab)
        unmap_slab(pool, pool->current);
    ucs_list_splice(&pool->full, &pool->roomy);
    ucs_list_splice(&pool->full, &pool->empty);
    ucs_list_for_each (node, &pool->full)
        unmap_slab(pool, ucs_container_of(node, struct ucs_slab, list));
}
