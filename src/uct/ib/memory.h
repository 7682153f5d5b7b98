/* Registered memory: the users', through a domain, and the transports' own. */
#ifndef UCT_IB_MEMORY_H
#define UCT_IB_MEMORY_H

#include "uct/ib/rcache.h"
#include "uct/uct.h"

#include <infiniband/verbs.h>

struct ib_adapter;

/* A uct_memory's handle. */
struct ib_region {
    struct ib_cached cached;
    struct ibv_mr *mr;
    uint32_t lkey;
    void *shared; /* the domain's `share` may keep something here */
    uint8_t key[UCT_KEY_SIZE];
};

struct ib_domain {
    struct uct_domain base;
    struct ib_adapter *adapter;
    /* Optional: gives a new region a key other than its rkey, and takes that back. */
    bool (*share)(struct ib_domain *domain, struct ib_region *region, unsigned access);
    void (*withdraw)(struct ib_region *region);
    uint16_t function; /* for `share`: which of the adapter's functions we are */
};

static inline uint32_t ib_lkey(const struct uct_memory *memory)
{
    return ((const struct ib_region *)memory->handle)->lkey;
}

void ib_domain_init(struct ib_domain *domain, struct ib_adapter *adapter, uint64_t id);
void ib_domain_cleanup(struct ib_domain *domain);
/* Unpins the cached regions whose pages are gone. Cheap when there are none. */
void ib_memory_collect(void);

/*
 * Maps and registers zeroed pages that the adapter may read and write; they are at mr->addr. Gives
 * NULL with errno, after naming the memlock limit (once in a process) if that is the cause.
 */
struct ibv_mr *ib_buffer_alloc(struct ib_adapter *adapter, size_t length);
/* Ignores NULL. */
void ib_buffer_free(struct ibv_mr *mr);
/* If errno blames the memlock limit for `length` more bytes, says so once. Keeps errno. */
bool ib_explain_memlock(const struct ib_adapter *adapter, size_t length);

#endif
