/*
 * A thread that unmaps watched memory sleeps until the monitor has read the event, and the monitor
 * needs the lock for that. So nothing that might unmap, such as free, is called under the lock.
 */
#include "uct/ib/rcache.h"

#include "ucs/counters.h"
#include "ucs/log.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    CAPACITY = 1024,
    MAPPINGS = 64
};

struct range {
    uintptr_t start, end;
};

struct counts {
    uint64_t num_regions, total_size, max_regions, hits, misses, invalidations;
    char monitor[16];
};

static struct cache {
    pthread_mutex_t lock;
    bool tried;
    int fd;
    void *sentinel; /* a watched page of our own */
    size_t count;
    struct range ranges[CAPACITY]; /* apart from the entries, so that a search reads few lines */
    struct ib_cached *entries[CAPACITY];
    struct ib_cached *_Atomic stale;
    uint64_t clock;
    struct range mappings[MAPPINGS]; /* some that are known to be private and anonymous */
    unsigned next_mapping;
    unsigned owners;
    struct counts counts, *record;
} cache = {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};

static void show_counts(void)
{
    cache.counts.num_regions = cache.count;
    if (cache.record)
        *cache.record = cache.counts;
}

static void replace_record(struct counts *record)
{
    struct counts *old = cache.record;

    pthread_mutex_lock(&cache.lock);
    cache.record = record;
    cache.counts.max_regions = CAPACITY;
    if (cache.fd < 0)
        strcpy(cache.counts.monitor, "none");
    show_counts();
    pthread_mutex_unlock(&cache.lock);
    ucs_unpublish(old);
}

#define FIELD(member, type) UCS_FIELD(struct counts, member, #member, type)

void ib_rcache_join(void)
{
    static const struct ucs_field fields[] = {
        FIELD(num_regions, NUMBER), FIELD(total_size, NUMBER),
        FIELD(max_regions, NUMBER), FIELD(hits, NUMBER),
        FIELD(misses, NUMBER),      FIELD(invalidations, NUMBER),
        FIELD(monitor, TEXT),       {NULL}};
    static const struct ucs_schema schema = {"ucs/rcache", sizeof(struct counts), fields};

    if (cache.owners++ == 0)
        replace_record(ucs_publish(&schema, NULL, "rdma"));
}

/* A forked child starts from no owners, though it may end those that it inherited. */
void ib_rcache_leave(void)
{
    if (cache.owners && --cache.owners == 0)
        replace_record(NULL);
}

static bool covers(struct range outer, struct range inner)
{
    return outer.start <= inner.start && inner.end <= outer.end;
}

static bool overlap(struct range a, struct range b)
{
    return a.start < b.end && b.start < a.end;
}

/* An entry that is in use is left to its last user. */
static void retire(size_t index)
{
    struct ib_cached *entry = cache.entries[index];

    cache.count--;
    cache.ranges[index] = cache.ranges[cache.count];
    cache.entries[index] = cache.entries[cache.count];
    cache.counts.total_size -= entry->end - entry->start;
    show_counts();
    entry->listed = false;
    if (!entry->users) {
        entry->next = cache.stale;
        cache.stale = entry;
    }
}

static void forget(struct range gone, bool unmapped)
{
    for (size_t i = cache.count; i-- > 0;) {
        if (overlap(cache.ranges[i], gone)) {
            cache.counts.invalidations++;
            retire(i);
        }
    }
    for (size_t i = 0; unmapped && i < MAPPINGS; i++)
        if (overlap(cache.mappings[i], gone))
            cache.mappings[i] = (struct range){0};
}

static void *monitor(void *unused)
{
    struct pollfd waiting = {.fd = cache.fd, .events = POLLIN};
    struct uffd_msg event;

    (void)unused;
    while (poll(&waiting, 1, -1) < 0 || !(waiting.revents & POLLNVAL)) {
        pthread_mutex_lock(&cache.lock);
        while (read(waiting.fd, &event, sizeof(event)) == sizeof(event)) {
            if (event.event == UFFD_EVENT_REMAP)
                forget((struct range){event.arg.remap.from,
                                      event.arg.remap.from + event.arg.remap.len},
                       true);
            else
                forget((struct range){event.arg.remove.start, event.arg.remove.end},
                       event.event == UFFD_EVENT_UNMAP);
        }
        pthread_mutex_unlock(&cache.lock);
    }
    return NULL;
}

/* Write-protect mode brings the events and, as nothing is ever protected, no faults. */
static bool subscribe(int fd, struct range range)
{
    struct uffdio_register request = {.range = {range.start, range.end - range.start},
                                      .mode = UFFDIO_REGISTER_MODE_WP};

    return ioctl(fd, UFFDIO_REGISTER, &request) == 0;
}

/*
 * An unmapping is reported after the fact, and by then another thread may have mapped the same
 * address. The kernel refuses this request from the change until its event has been read.
 */
static bool is_up_to_date(void)
{
    struct uffdio_writeprotect request = {.range = {(uintptr_t)cache.sentinel, getpagesize()},
                                          .mode = UFFDIO_WRITEPROTECT_MODE_DONTWAKE};

    return ioctl(cache.fd, UFFDIO_WRITEPROTECT, &request) == 0;
}

static bool start_thread(void)
{
    sigset_t all, previous;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);

    const bool started = pthread_create(&thread, NULL, monitor, NULL) == 0;

    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) {
        pthread_setname_np(thread, "weft-unmaps");
        pthread_detach(thread);
    }
    return started;
}

static void start_afresh(void)
{
    cache = (struct cache){.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh);
}

/* Nothing is watched yet, so this may allocate under the lock. */
static void start_monitor(void)
{
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP};
    const size_t page = (size_t)getpagesize();

    cache.tried = true;
    cache.fd =
        ucs_own_fd((int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
    cache.sentinel = mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    const struct range sentinel = {(uintptr_t)cache.sentinel, (uintptr_t)cache.sentinel + page};

    if (cache.fd >= 0 && cache.sentinel != MAP_FAILED && ioctl(cache.fd, UFFDIO_API, &api) == 0 &&
        subscribe(cache.fd, sentinel) && start_thread()) {
        strcpy(cache.counts.monitor, "userfaultfd");
        return;
    }
    ucs_info("userfaultfd is not available (%m), so every transfer registers its memory anew");
    ucs_close_fd(cache.fd);
    if (cache.sentinel != MAP_FAILED)
        munmap(cache.sentinel, page);
    cache.fd = -1;
}

/*
 * Finds the mappings around `pages`, if all are private and anonymous: a file can lose its pages
 * with no event. They are watched whole, since splitting one would break the user's mremap.
 */
static bool find_mappings(struct range pages, struct range *whole)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL, inode[2];
    size_t size = 0;

    *whole = (struct range){pages.start, pages.start};
    while (maps && whole->end < pages.end && getline(&line, &size, maps) > 0) {
        char *rest;
        const uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);

        if (end <= whole->end)
            continue;
        if (start > whole->end || sscanf(rest, " rw%*cp %*s %*s %1s", inode) != 1 || *inode != '0')
            break;
        *whole = (struct range){MIN(start, whole->start), end};
    }
    free(line);
    if (maps)
        fclose(maps);
    return whole->end >= pages.end;
}

void ib_rcache_watch(struct ib_cached *entry)
{
    const size_t page = (size_t)getpagesize();
    const struct range pages = {entry->start & -page, ucs_align_up(entry->end, page)};
    struct range whole = pages;
    bool known = false;

    pthread_mutex_lock(&cache.lock);
    if (!cache.tried)
        start_monitor();

    const int fd = cache.fd;

    for (size_t i = 0; i < MAPPINGS; i++)
        known |= covers(cache.mappings[i], pages);
    known = known && is_up_to_date();
    pthread_mutex_unlock(&cache.lock);

    if (fd < 0 || (!known && !find_mappings(pages, &whole)) || !subscribe(fd, whole))
        return;
    entry->start = pages.start;
    entry->end = pages.end;
    entry->watched = true;
    if (!known) {
        pthread_mutex_lock(&cache.lock);
        cache.mappings[cache.next_mapping++ % MAPPINGS] = whole;
        pthread_mutex_unlock(&cache.lock);
    }
}

static bool serves(const struct ib_cached *entry, const struct ib_cached *wanted)
{
    return entry->owner == wanted->owner && entry->access == wanted->access &&
           (!entry->users || entry->audience == wanted->audience);
}

struct ib_cached *ib_rcache_find(const struct ib_cached *wanted)
{
    const struct range range = {wanted->start, wanted->end};
    struct ib_cached *found = NULL;

    pthread_mutex_lock(&cache.lock);
    for (size_t i = cache.count; !found && i-- > 0;)
        if (covers(cache.ranges[i], range) && serves(cache.entries[i], wanted))
            found = cache.entries[i];
    if (found && is_up_to_date()) {
        found->users++;
        found->audience = wanted->audience;
        found->last_use = ++cache.clock;
        cache.counts.hits++;
    } else {
        found = NULL;
        cache.counts.misses++;
    }
    show_counts();
    pthread_mutex_unlock(&cache.lock);
    return found;
}

static size_t least_recently_used(void)
{
    size_t oldest = 0;

    for (size_t i = 1; i < cache.count; i++)
        if (cache.entries[i]->last_use < cache.entries[oldest]->last_use)
            oldest = i;
    return oldest;
}

void ib_rcache_insert(struct ib_cached *entry)
{
    if (!entry->watched)
        return;
    pthread_mutex_lock(&cache.lock);
    if (cache.count == CAPACITY)
        retire(least_recently_used());
    entry->listed = true;
    entry->users = 1;
    entry->last_use = ++cache.clock;
    cache.ranges[cache.count] = (struct range){entry->start, entry->end};
    cache.entries[cache.count++] = entry;
    cache.counts.total_size += entry->end - entry->start;
    show_counts();
    pthread_mutex_unlock(&cache.lock);
}

bool ib_rcache_release(struct ib_cached *entry)
{
    if (!entry->watched)
        return true;
    pthread_mutex_lock(&cache.lock);

    const bool last = --entry->users == 0 && !entry->listed;

    pthread_mutex_unlock(&cache.lock);
    return last;
}

void ib_rcache_evict(struct ib_cached *entry)
{
    pthread_mutex_lock(&cache.lock);
    for (size_t i = 0; entry->listed && i < cache.count; i++)
        if (cache.entries[i] == entry)
            retire(i);
    pthread_mutex_unlock(&cache.lock);
}

bool ib_rcache_has_stale(void)
{
    return cache.stale != NULL;
}

struct ib_cached *ib_rcache_take(bool idle, const void *owner)
{
    pthread_mutex_lock(&cache.lock);
    for (size_t i = cache.count; idle && i-- > 0;)
        if (!cache.entries[i]->users && (!owner || cache.entries[i]->owner == owner))
            retire(i);

    struct ib_cached *stale = atomic_exchange(&cache.stale, NULL);

    pthread_mutex_unlock(&cache.lock);
    return stale;
}
