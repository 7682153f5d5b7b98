#include "uct/ib/ib.h"

#include "ucs/log.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum {
    /* KiB for a worker with one busy peer: queues, and buffers in both directions. */
    WORKER_NEEDS = 2048
};

static _Atomic size_t pinned_bytes;
/* Any thread may destroy any domain's stale regions, so a domain's end waits for those at it. */
static pthread_mutex_t collecting = PTHREAD_MUTEX_INITIALIZER;

/* Another thread may have held it at the fork. */
static void unlock_in_child(void)
{
    collecting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, unlock_in_child);
}

bool ib_explain_memlock(const struct ib_adapter *adapter, size_t length)
{
    static atomic_flag explained = ATOMIC_FLAG_INIT;
    struct rlimit limit;

    if ((errno != ENOMEM && errno != EPERM) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
        limit.rlim_cur == RLIM_INFINITY)
        return false;
    if (!atomic_flag_test_and_set(&explained))
        ucs_warn("%s cannot pin more memory: the memlock limit is %zu KiB, and at least %zu KiB "
                 "are needed. Raise it with 'ulimit -l unlimited'.",
                 adapter->context->device->name, (size_t)limit.rlim_cur / 1024,
                 (pinned_bytes + length) / 1024 + WORKER_NEEDS);
    return true;
}

static void unpin(struct ibv_mr *mr)
{
    pinned_bytes -= mr->length;
    ibv_dereg_mr(mr);
}

static void destroy_region(struct ib_region *region)
{
    const struct ib_domain *domain = region->cached.owner;

    if (region->shared)
        domain->withdraw(region);
    if (region->mr)
        unpin(region->mr);
    free(region);
}

/* Destroys the stale regions and, with `idle`, the unused ones of `owner` (NULL for all). */
static bool collect(bool idle, const struct ib_domain *owner)
{
    pthread_mutex_lock(&collecting);

    struct ib_cached *first = ib_rcache_take(idle, owner);
    const bool any = first != NULL;

    for (struct ib_cached *next, *each = first; each; each = next) {
        next = each->next;
        destroy_region(ucs_container_of(each, struct ib_region, cached));
    }
    pthread_mutex_unlock(&collecting);
    return any;
}

void ib_memory_collect(void)
{
    if (ib_rcache_has_stale())
        collect(false, NULL);
}

static struct ibv_mr *pin(struct ib_adapter *adapter, void *address, size_t length, unsigned flags)
{
    struct ibv_mr *mr = ibv_reg_mr(adapter->pd, address, length, flags);

    if (!mr && errno == ENOMEM && collect(true, NULL))
        mr = ibv_reg_mr(adapter->pd, address, length, flags);
    if (mr)
        pinned_bytes += length;
    else
        ib_explain_memlock(adapter, length);
    return mr;
}

struct ibv_mr *ib_buffer_alloc(struct ib_adapter *adapter, size_t length)
{
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (pages == MAP_FAILED)
        return NULL;

    struct ibv_mr *mr = pin(adapter, pages, length, IBV_ACCESS_LOCAL_WRITE);

    if (!mr)
        munmap(pages, length);
    return mr;
}

void ib_buffer_free(struct ibv_mr *mr)
{
    if (!mr)
        return;

    const struct ibv_mr pages = *mr;

    unpin(mr);
    munmap(pages.addr, pages.length);
}

static unsigned verbs_access(const struct ib_adapter *adapter, unsigned access)
{
    const unsigned atomic = adapter->attr.atomic_cap ? IBV_ACCESS_REMOTE_ATOMIC : 0;

    return (access & (UCT_LOCAL_WRITE | UCT_REMOTE_WRITE) ? IBV_ACCESS_LOCAL_WRITE : 0) |
           (access & UCT_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
           (access & UCT_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE | atomic : 0);
}

static struct ib_region *create_region(struct ib_domain *domain, const struct ib_cached *wanted)
{
    struct ib_region *region = calloc(1, sizeof(*region));

    if (!region)
        return NULL;
    region->cached = *wanted;
    /* Watched before it is pinned, so that no unmapping falls between the two. */
    if (wanted->access & UCT_ONE_TRANSFER)
        ib_rcache_watch(&region->cached);
    region->mr = pin(domain->adapter, (void *)region->cached.start,
                     region->cached.end - region->cached.start,
                     verbs_access(domain->adapter, wanted->access));
    if (region->mr) {
        region->lkey = region->mr->lkey;
        memcpy(region->key, &region->mr->rkey, sizeof(region->mr->rkey));
        if (!domain->share || domain->share(domain, region, wanted->access)) {
            ib_rcache_insert(&region->cached);
            return region;
        }
    }

    const int error = errno;

    destroy_region(region);
    errno = error;
    return NULL;
}

static ucs_status_t reg(struct uct_domain *base, void *address, size_t length, unsigned access,
                        struct uct_memory *memory)
{
    struct ib_domain *domain = ucs_container_of(base, struct ib_domain, base);
    const struct ib_cached wanted = {.start = (uintptr_t)address,
                                     .end = (uintptr_t)address + length,
                                     .owner = domain,
                                     .audience = memory->audience,
                                     .access = access};
    struct ib_cached *found = access & UCT_ONE_TRANSFER ? ib_rcache_find(&wanted) : NULL;

    if (!found)
        ib_memory_collect();

    struct ib_region *region =
        found ? ucs_container_of(found, struct ib_region, cached) : create_region(domain, &wanted);

    if (!region) {
        ucs_debug("cannot register %zu bytes at %p: %m", length, address);
        return ucs_errno_status(errno);
    }
    memory->handle = region;
    memcpy(memory->key, region->key, UCT_KEY_SIZE);
    return UCS_OK;
}

static void dereg(struct uct_domain *domain, struct uct_memory *memory)
{
    struct ib_region *region = memory->handle;

    (void)domain;
    if (ib_rcache_release(&region->cached))
        destroy_region(region);
}

static void revoke_key(struct uct_domain *domain, struct uct_memory *memory)
{
    (void)domain;
    ib_rcache_evict(&((struct ib_region *)memory->handle)->cached);
}

void ib_domain_init(struct ib_domain *domain, struct ib_adapter *adapter, uint64_t id)
{
    *domain = (struct ib_domain){.base = {id, reg, dereg, revoke_key}, .adapter = adapter};
    pthread_mutex_lock(&collecting);
    ib_rcache_join();
    pthread_mutex_unlock(&collecting);
}

void ib_domain_cleanup(struct ib_domain *domain)
{
    collect(true, domain);
    pthread_mutex_lock(&collecting);
    ib_rcache_leave();
    pthread_mutex_unlock(&collecting);
}
