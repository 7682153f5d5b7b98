#include "ucs/lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

static long membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0);
}

void ucs_lock_prepare_visits(void)
{
    membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
}

/* Afterwards the usual holder either shows in `depth` or will see that it is diverted. */
static void divert(struct ucs_lock *lock)
{
    if (atomic_exchange(&lock->diverted, true) || membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0)
        return;
    ucs_lock_prepare_visits();
    /* A seccomp filter installed since start-up leaves us only time, which drains stores too. */
    if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0)
        usleep(1000);
}

void ucs_lock_init(struct ucs_lock *lock, bool concurrent, void (*returned)(struct ucs_lock *lock))
{
    const long commands = membarrier(MEMBARRIER_CMD_QUERY);
    const bool shared = commands < 0 || !(commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED);

    *lock = (struct ucs_lock){.diverted = shared,
                              .holder_mask = concurrent ? UINTPTR_MAX : 0,
                              .holder = concurrent ? (uintptr_t)__builtin_thread_pointer() : 0,
                              .shared = shared,
                              .returned = returned,
                              .mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};
}

void ucs_lock_cleanup(struct ucs_lock *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

static bool is_held_without_mutex(struct ucs_lock *lock)
{
    return !lock->shared && atomic_load_explicit(&lock->depth, memory_order_acquire) != 0;
}

void ucs_lock_enter_slowly(struct ucs_lock *lock)
{
    const bool usual = ucs_lock_is_usual_holder(lock);

    if (usual) {
        if (atomic_load_explicit(&lock->depth, memory_order_relaxed) > 1)
            return;
        atomic_store_explicit(&lock->depth, 0, memory_order_release);
    }
    pthread_mutex_lock(&lock->mutex);
    if (!usual && !lock->shared) {
        divert(lock);
        for (unsigned nap = 20; is_held_without_mutex(lock); nap = MIN(2 * nap, 1000))
            usleep(nap);
        lock->shared = true;
    }
    lock->mutex_depth++;
    /* Only here, under the mutex, so that the holder has seen what the visitor did. */
    if (!lock->shared)
        atomic_store_explicit(&lock->diverted, false, memory_order_relaxed);
    if (atomic_load_explicit(&lock->visited, memory_order_relaxed)) {
        lock->visited = false;
        lock->returned(lock);
    }
}

void ucs_lock_leave_slowly(struct ucs_lock *lock)
{
    lock->mutex_depth--;
    pthread_mutex_unlock(&lock->mutex);
}

bool ucs_lock_visit(struct ucs_lock *lock)
{
    if (atomic_load_explicit(&lock->depth, memory_order_relaxed) ||
        pthread_mutex_trylock(&lock->mutex) != 0)
        return false;
    divert(lock);
    if (!lock->mutex_depth && !is_held_without_mutex(lock))
        return true;
    pthread_mutex_unlock(&lock->mutex);
    return false;
}

void ucs_lock_end_visit(struct ucs_lock *lock)
{
    lock->visited = true;
    pthread_mutex_unlock(&lock->mutex);
}
