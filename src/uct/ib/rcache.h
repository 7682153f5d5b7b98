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
    unsigned access;

    bool watched; /* its pages are, so it may be kept */
    bool listed;
    unsigned users;
    uint64_t last_use;
    struct ib_cached *next; /* in the chains that the caller is given to destroy */
};

/* Gives an entry of the same owner that covers this range and access, and counts a user. */
struct ib_cached *ib_rcache_find(const struct ib_cached *wanted);
/* Tries to watch the range. If that works, the range is widened to whole pages. */
void ib_rcache_watch(struct ib_cached *entry);
/* Keeps an entry, with one user, if it is watched. */
void ib_rcache_insert(struct ib_cached *entry);
/* Ends a use. True if the entry is now the caller's to destroy. */
bool ib_rcache_release(struct ib_cached *entry);
bool ib_rcache_has_stale(void);
/* Gives the stale entries and, with `idle`, the unused ones of `owner` (NULL for all). */
struct ib_cached *ib_rcache_take(bool idle, const void *owner);

#endif
