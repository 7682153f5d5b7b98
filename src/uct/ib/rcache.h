/*
 * The process's cache of registrations. It holds only private anonymous memory, whose every
 * unmapping the kernel reports through a userfaultfd; without one it holds nothing.
 */
#ifndef UCT_IB_RCACHE_H
#define UCT_IB_RCACHE_H

#include "ucs/base.h"

struct ib_cached {
    uintptr_t start, end;
    const void *owner;
    const void *audience; /* of its present users */
    unsigned access;

    bool watched; /* its pages are, so it may be kept */
    bool listed;
    unsigned users;
    uint64_t last_use;
    struct ib_cached *next; /* in the chains that the caller is given to destroy */
};

/* Count the cache's owners; its counters are published while there are any. One at a time. */
void ib_rcache_join(void);
void ib_rcache_leave(void);

/* Gives an entry like `wanted` that covers its range, and counts a user. */
struct ib_cached *ib_rcache_find(const struct ib_cached *wanted);
/* Tries to watch the range. If that works, the range is widened to whole pages. */
void ib_rcache_watch(struct ib_cached *entry);
/* Keeps an entry, with one user, if it is watched. */
void ib_rcache_insert(struct ib_cached *entry);
/* Ends a use. True if the entry is now the caller's to destroy. */
bool ib_rcache_release(struct ib_cached *entry);
/* Takes an entry that is in use out of the cache. */
void ib_rcache_evict(struct ib_cached *entry);
bool ib_rcache_has_stale(void);
/* Gives the stale entries and, with `idle`, the unused ones of `owner` (NULL for all). */
struct ib_cached *ib_rcache_take(bool idle, const void *owner);

#endif
