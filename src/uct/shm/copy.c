/*
 * Put and get with process_vm_readv and process_vm_writev. The origin posts jobs in the segment and
 * both ends claim them, so that two cores copy when both are polling and one is enough when not.
 */
#include "uct/shm/shm.h"

#include "ucs/log.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>
#ifdef HAVE_VALGRIND
#include <valgrind/memcheck.h>
#endif

enum {
    WORTH_WAKING = 1 << 20,
    BATCH_BYTES = 2 << 20
};

/* No pid is used again this soon after its process ends. */
#define PID_TRUST (100 * UCS_MILLISECOND)
/* Far longer than one batch takes, even on a crowded host. */
#define CANCEL_WAIT UCS_SECOND

struct registration {
    uint64_t id;
    uint64_t address, length;
    unsigned access;
};

struct shm_own_job {
    char *buffer;
    uint64_t at_target;
    uint32_t length;
    enum uct_opcode opcode;
    struct shm_key key;
    struct uct_completion *completion;
    ucs_status_t statuses[2]; /* UCS_INPROGRESS unless we copied that half ourselves */
};

_Static_assert(sizeof(struct shm_key) <= UCT_KEY_SIZE, "a key must fit");

/* Registrations only let the target check what it is asked to copy: nothing is pinned. */

static ucs_status_t shm_register(struct uct_domain *domain, void *address, size_t length,
                                 unsigned access, struct uct_memory *memory)
{
    struct shm_device *device = ucs_container_of(domain, struct shm_device, domain);
    const struct uct_file *file = memory->file;
    struct registration *registration;

    *memory = (struct uct_memory){0};
    if (!(access & (UCT_REMOTE_READ | UCT_REMOTE_WRITE)) && access & UCT_ONE_TRANSFER)
        return UCS_OK;
    if (!(registration = malloc(sizeof(*registration))))
        return UCS_ERR_NO_MEMORY;
    *registration = (struct registration){0, (uintptr_t)address, length, access};
    pthread_rwlock_wrlock(&device->lock);
    registration->id = ucs_table_add(&device->registrations, registration, ++device->salt);
    pthread_rwlock_unlock(&device->lock);
    if (!registration->id) {
        free(registration);
        return UCS_ERR_NO_MEMORY;
    }

    struct shm_key key = {.id = registration->id,
                          .id_address = access & UCT_ONE_TRANSFER ? 0 : (uintptr_t)registration};

    if (file)
        shm_name_file(&key, file);
    memcpy(memory->key, &key, sizeof(key));
    memory->handle = registration;
    return UCS_OK;
}

static void shm_deregister(struct uct_domain *domain, struct uct_memory *memory)
{
    struct shm_device *device = ucs_container_of(domain, struct shm_device, domain);
    struct registration *registration = memory->handle;

    if (!registration)
        return;
    pthread_rwlock_wrlock(&device->lock);
    ucs_table_remove(&device->registrations, registration->id);
    pthread_rwlock_unlock(&device->lock);
    explicit_bzero(registration, sizeof(*registration));
    free(registration);
}

void shm_domain_init(struct shm_device *device)
{
    device->domain = (struct uct_domain){UCT_SHM, shm_register, shm_deregister, NULL};
    device->device.domain = &device->domain;
    device->lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    device->salt = (uint32_t)ucs_random();
}

static void stop_copying(struct shm_link *link, const char *reason)
{
    link->link.rma = false;
    snprintf(link->record->direct_copy, sizeof(link->record->direct_copy), "off: %s", reason);
}

void shm_copy_init(struct shm_link *link)
{
    struct ucred peer = {0};

    /* The kernel gives the pid as our namespace knows it. */
    getsockopt(link->watch.fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    link->pid = peer.pid;
    link->is_same_user = peer.uid == geteuid();
    if (!link->link.iface->device->domain)
        return stop_copying(link, "WEFT_SHM_CMA=n");
    if (!link->pid)
        return stop_copying(link, "the peer is in another pid namespace");
    link->link.rma = link->link.rma_by_cpu = true;
    snprintf(link->record->direct_copy, sizeof(link->record->direct_copy), "on");
}

static bool has_hung_up(const struct shm_link *link, int milliseconds)
{
    return poll(&(struct pollfd){link->watch.fd, 0, 0}, 1, milliseconds) > 0;
}

/* Gives UCS_ERR_NO_PROGRESS if the kernel forbids it. */
static ucs_status_t copy(struct shm_link *link, bool writes, const struct iovec *here,
                         const struct iovec *there, unsigned count, size_t bytes)
{
    const uint64_t now = ucs_now();

    if (!link->link.rma)
        return UCS_ERR_NO_PROGRESS;
    if (now - link->pid_checked > PID_TRUST) {
        if (has_hung_up(link, 0))
            return UCS_ERR_CONNECTION_RESET;
        link->pid_checked = now;
    }

    const ssize_t copied = writes ? process_vm_writev(link->pid, here, count, there, count, 0)
                                  : process_vm_readv(link->pid, here, count, there, count, 0);

    /* A peer that has disconnected may have reused its buffers meanwhile. */
    if (link->theirs->closed || (copied < 0 && errno == ESRCH))
        return UCS_ERR_CONNECTION_RESET;
    if ((size_t)copied == bytes)
        return UCS_OK;
    /* Memory that cannot be pinned, a device's for instance, can still go through the ring. */
    stop_copying(link, copied < 0 ? strerrordesc_np(errno) : "a buffer could not be copied");
    return UCS_ERR_NO_PROGRESS;
}

/* Takes from the preferred halves, or else some of the others, leaving the rest to their end. */
static unsigned claim(struct shm_side *origin, uint32_t posted, unsigned *half, uint32_t *first)
{
    for (unsigned share = 1; share <= 2; share++, *half ^= 1) {
        uint32_t claimed = atomic_load_explicit(&origin->claimed[*half], memory_order_relaxed);
        const uint32_t open = posted - claimed;
        unsigned count = 0;

        if (!open || open > SHM_JOBS)
            continue;
        for (size_t bytes = 0;
             bytes < BATCH_BYTES && count < MIN((open + share - 1) / share, SHM_BATCH); count++)
            bytes += origin->jobs[(claimed + count) % SHM_JOBS].length / 2;
        *first = claimed;
        if (atomic_compare_exchange_strong(&origin->claimed[*half], &claimed, claimed + count))
            return count;
    }
    return 0;
}

/* The origin */

/* A sleeper would have to be woken for each lap of the ring, but once is enough for a long copy. */
static void see_if_peer_sleeps(struct shm_link *link, size_t length)
{
    if (atomic_load_explicit(&link->theirs->wake_types, memory_order_relaxed) != UINT32_MAX)
        return;
    link->link.rma_by_cpu = false;
    if (length >= WORTH_WAKING)
        shm_ring_socket(link, &link->theirs->wake_types);
}

bool shm_rma(struct uct_link *base, const struct uct_rma *rma)
{
    struct shm_link *link = shm_link_of(base);

    if (!base->rma || link->posted - link->completed == SHM_JOBS)
        return false;
    if (!link->jobs && !(link->jobs = malloc(SHM_JOBS * sizeof(*link->jobs)))) {
        stop_copying(link, "out of memory");
        return false;
    }

    struct shm_own_job *own = &link->jobs[link->posted % SHM_JOBS];

    *own = (struct shm_own_job){.buffer = rma->buffer,
                                .at_target = rma->remote_address,
                                .length = (uint32_t)rma->length,
                                .opcode = rma->opcode,
                                .completion = rma->completion,
                                .statuses = {UCS_INPROGRESS, UCS_INPROGRESS}};
    memcpy(&own->key, rma->key, sizeof(own->key));
    link->ours->jobs[link->posted++ % SHM_JOBS] = (struct shm_job){(uintptr_t)own->buffer,
                                                                   own->at_target,
                                                                   own->key.id,
                                                                   own->length,
                                                                   (uint16_t)own->opcode,
                                                                   {SHM_JOB_OPEN, SHM_JOB_OPEN}};
    /* Release: whoever claims a job sees all of it. */
    atomic_store_explicit(&link->ours->posted, link->posted, memory_order_release);
    link->record->outstanding = link->posted - link->completed;
    shm_warm(link);
    if (ucs_unlikely(link->peer_may_sleep))
        see_if_peer_sleeps(link, rma->length);
    return true;
}

/* A stale key must fail, and not touch whatever its owner now keeps at that address. */
static ucs_status_t check_key(struct shm_link *link, const struct shm_key *key)
{
    uint64_t id = 0;

    if (!key->id_address)
        return UCS_OK;

    const ucs_status_t status =
        copy(link, false, &(struct iovec){&id, sizeof(id)},
             &(struct iovec){(void *)(uintptr_t)key->id_address, sizeof(id)}, 1, sizeof(id));

    if (status != UCS_OK || id == key->id)
        return status;
    return ucs_fail(UCS_ERR_INVALID_ADDR, "a key is stale: its owner has unmapped the memory");
}

/* Copies parts of jobs that go together with `job`. */
static ucs_status_t copy_own(struct shm_link *link, const struct shm_own_job *job,
                             const struct iovec *here, const struct iovec *there, unsigned count,
                             size_t bytes)
{
    ucs_status_t status = UCS_ERR_NO_PROGRESS;

    if (job->key.file && job->key.id && job->opcode == UCT_GET && link->is_same_user)
        status = shm_read_file(link, &job->key, *here, (uintptr_t)there->iov_base);
    if (status != UCS_ERR_NO_PROGRESS || (status = check_key(link, &job->key)) != UCS_OK)
        return status;
    return copy(link, job->opcode == UCT_PUT, here, there, count, bytes);
}

static bool go_together(const struct shm_own_job *a, const struct shm_own_job *b)
{
    return a == b ||
           (a->opcode == b->opcode && a->key.id_address == b->key.id_address &&
            (!a->key.id_address || a->key.id == b->key.id) && !a->key.file && !b->key.file);
}

static void do_own_jobs(struct shm_link *link, unsigned half, uint32_t first, unsigned count)
{
    struct iovec here[SHM_BATCH], there[SHM_BATCH];

    while (count) {
        const struct shm_own_job *leader = &link->jobs[first % SHM_JOBS];
        unsigned run = 0;
        size_t bytes = 0;

        for (; run < count && go_together(leader, &link->jobs[(first + run) % SHM_JOBS]); run++) {
            const struct shm_own_job *job = &link->jobs[(first + run) % SHM_JOBS];

            here[run] = shm_half((uintptr_t)job->buffer, job->length, half);
            there[run] = shm_half(job->at_target, job->length, half);
            bytes += here[run].iov_len;
        }

        const ucs_status_t status = copy_own(link, leader, here, there, run, bytes);

        link->record->copies++;
        link->record->copied_bytes += status == UCS_OK ? bytes : 0;
        for (count -= run; run; run--)
            link->jobs[first++ % SHM_JOBS].statuses[half] = status;
    }
}

static void complete_first(struct shm_link *link, ucs_status_t status)
{
    struct uct_completion *completion = link->jobs[link->completed++ % SHM_JOBS].completion;

    link->record->outstanding = link->posted - link->completed;
    if (link->completed == link->posted)
        shm_close_file(link);
    completion->done(completion, status);
}

/* How a half of the oldest job stands. One that the target gave back is copied now. */
static ucs_status_t settle_half(struct shm_link *link, unsigned half)
{
    struct shm_own_job *job = &link->jobs[link->completed % SHM_JOBS];

    if (job->statuses[half] != UCS_INPROGRESS)
        return job->statuses[half];

    const unsigned state = link->ours->jobs[link->completed % SHM_JOBS].states[half];

    if (state == SHM_JOB_DONE) {
        job->statuses[half] = UCS_OK;
#ifdef HAVE_VALGRIND
        if (job->opcode == UCT_GET)
            VALGRIND_MAKE_MEM_DEFINED(job->buffer, job->length);
#endif
    } else if (state != SHM_JOB_OPEN) {
        do_own_jobs(link, half, link->completed, 1);
    }
    return job->statuses[half];
}

static unsigned complete_jobs(struct shm_link *link)
{
    unsigned count = 0;

    for (; link->completed != link->posted; count++) {
        const ucs_status_t first = settle_half(link, 0), second = settle_half(link, 1);

        if (first == UCS_INPROGRESS || second == UCS_INPROGRESS)
            break;
        complete_first(link, first == UCS_OK ? second : first);
    }
    return count;
}

/* The target */

static bool is_allowed(const struct shm_device *device, const struct shm_job *job)
{
    const struct registration *registration =
        ucs_table_find(&device->registrations, job->registration);

    return registration && job->opcode <= UCT_GET &&
           registration->access & (job->opcode == UCT_GET ? UCT_REMOTE_READ : UCT_REMOTE_WRITE) &&
           ucs_range_within(job->at_target, job->length, registration->address,
                            registration->length);
}

static unsigned help(struct shm_link *link)
{
    struct shm_device *device =
        ucs_container_of(link->link.iface->device, struct shm_device, device);
    struct shm_side *origin = link->theirs;
    struct iovec here[SHM_BATCH];
    const uint32_t posted = atomic_load_explicit(&origin->posted, memory_order_acquire);
    unsigned opcode = 0, run = 0, half = 1;
    size_t bytes = 0;
    uint32_t first;
    /* The background thread would only take the core from the application. */
    const bool willing = link->link.rma && !link->link.iface->host->wake_types;
    const unsigned count = willing ? claim(origin, posted, &half, &first) : 0;

    if (!count) {
        link->helped_until = posted;
        return 0;
    }
    pthread_rwlock_rdlock(&device->lock);
    for (; run < count; run++) {
        struct shm_job job;

        memcpy(&job, &origin->jobs[(first + run) % SHM_JOBS], offsetof(struct shm_job, states));
        atomic_signal_fence(memory_order_seq_cst);
        if (!is_allowed(device, &job) || (run && job.opcode != opcode))
            break;
        opcode = job.opcode;
        here[run] = shm_half(job.at_target, job.length, half);
        origin->lent[run] = shm_half(job.at_origin, job.length, half);
        bytes += here[run].iov_len;
    }
    /* Pairs with shm_copy_abort: either we see that it has closed, or it empties `lent`. */
    atomic_thread_fence(memory_order_seq_cst);
    if (!run || origin->closed ||
        copy(link, opcode == UCT_GET, here, origin->lent, run, bytes) != UCS_OK)
        run = 0;
    pthread_rwlock_unlock(&device->lock);
    link->record->copies_for_peer += !!run;
    link->record->copied_bytes_for_peer += run ? bytes : 0;
    for (unsigned i = 0; i < count; i++)
        atomic_store_explicit(&origin->jobs[(first + i) % SHM_JOBS].states[half],
                              i < run ? SHM_JOB_DONE : SHM_JOB_RETURNED, memory_order_release);
    if (link->peer_may_sleep) {
        /* Pairs with the fence in shm_arm. */
        atomic_thread_fence(memory_order_seq_cst);
        if (atomic_load_explicit(&origin->wake_types, memory_order_relaxed))
            shm_ring_socket(link, &origin->wake_types);
    }
    return 1;
}

unsigned shm_copy_progress(struct shm_link *link)
{
    const uint32_t unfinished = link->posted - link->completed;
    uint32_t first = 0;
    unsigned half = 0;
    unsigned count = unfinished ? claim(link->ours, link->posted, &half, &first) : 0;

    if (!count)
        count = help(link);
    else if (first - link->completed < unfinished)
        do_own_jobs(link, half, first, count);
    else
        return shm_fail(link, UCS_ERR_IO_ERROR, "it corrupted the list of copies");
    return count + complete_jobs(link);
}

bool shm_copy_awaits_peer(const struct shm_link *link)
{
    const unsigned oldest = link->completed % SHM_JOBS;
    bool awaits = false;

    for (unsigned half = 0; half < 2; half++) {
        if (link->ours->claimed[half] != link->posted)
            return false;
        awaits |= link->jobs[oldest].statuses[half] == UCS_INPROGRESS &&
                  link->ours->jobs[oldest].states[half] == SHM_JOB_OPEN;
    }
    return awaits;
}

/* Takes the halves that are open, and waits for those that the target is copying. */
static void recall_halves(struct shm_link *link, unsigned half, uint64_t deadline)
{
    const uint32_t claimed = atomic_exchange(&link->ours->claimed[half], link->posted);
    const uint32_t taken = MIN(claimed - link->completed, link->posted - link->completed);

    for (uint32_t i = link->completed; i != link->completed + taken; i++)
        while (link->jobs[i % SHM_JOBS].statuses[half] == UCS_INPROGRESS &&
               link->ours->jobs[i % SHM_JOBS].states[half] == SHM_JOB_OPEN &&
               ucs_now() < deadline && !has_hung_up(link, 1))
            continue;
}

void shm_copy_abort(struct shm_link *link, ucs_status_t status)
{
    if (link->posted != link->completed) {
        const uint64_t deadline = ucs_now() + CANCEL_WAIT;

        /* Pairs with the fence in help: `closed` must show before `lent` is emptied. */
        atomic_thread_fence(memory_order_seq_cst);
        /* A peer that is stopped short of its system call now copies nothing; one inside it ends.
         */
        memset(link->ours->lent, 0, sizeof(link->ours->lent));
        recall_halves(link, 0, deadline);
        recall_halves(link, 1, deadline);
    }
    while (link->completed != link->posted)
        complete_first(link, status);
    free(link->jobs);
}
