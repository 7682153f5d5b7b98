/*
 * A recursive lock that costs its usual holder two plain stores. Anyone else pays for both sides,
 * with membarrier(2). The background thread only visits; a second application thread ends the
 * arrangement for good, and from then on everybody uses the mutex.
 */
#ifndef UCS_LOCK_H
#define UCS_LOCK_H

#include "ucs/base.h"

#include <pthread.h>

struct ucs_lock {
    _Atomic uint32_t depth; /* of the usual holder, without the mutex */
    _Atomic bool diverted;  /* the usual holder must take the mutex too */
    uint32_t mutex_depth;
    uintptr_t holder_mask, holder; /* a mask of 0 lets every thread count as the usual holder */
    bool shared;                   /* diverted for good */
    _Atomic bool visited;          /* and the application has not been back since */
    void (*returned)(struct ucs_lock *lock);
    pthread_mutex_t mutex;
};

/* `returned` is called, with the lock held, at the application's first entry after a visit. */
void ucs_lock_init(struct ucs_lock *lock, bool concurrent, void (*returned)(struct ucs_lock *lock));
void ucs_lock_cleanup(struct ucs_lock *lock);
/* Makes visits possible. Takes milliseconds once the process has several threads. */
void ucs_lock_prepare_visits(void);
/* Takes the lock if nobody holds it. A visitor must not call ucs_lock_enter. */
bool ucs_lock_visit(struct ucs_lock *lock);
void ucs_lock_end_visit(struct ucs_lock *lock);

void ucs_lock_enter_slowly(struct ucs_lock *lock);
void ucs_lock_leave_slowly(struct ucs_lock *lock);

UCS_INLINE bool ucs_lock_is_usual_holder(const struct ucs_lock *lock)
{
    return ((uintptr_t)__builtin_thread_pointer() & lock->holder_mask) == lock->holder;
}

UCS_INLINE void ucs_lock_enter(struct ucs_lock *lock)
{
    if (ucs_likely(ucs_lock_is_usual_holder(lock))) {
        const uint32_t depth = atomic_load_explicit(&lock->depth, memory_order_relaxed);

        atomic_store_explicit(&lock->depth, depth + 1, memory_order_relaxed);
        /* The other side's membarrier turns this into a full fence. */
        atomic_signal_fence(memory_order_seq_cst);
        if (ucs_likely(!atomic_load_explicit(&lock->diverted, memory_order_relaxed)))
            return;
    }
    ucs_lock_enter_slowly(lock);
}

/*
 * Enters if that takes no call, so that the caller need save no register. Nothing may enter again
 * before ucs_lock_leave_briefly.
 */
UCS_INLINE bool ucs_lock_enter_briefly(struct ucs_lock *lock)
{
    if (ucs_unlikely(!ucs_lock_is_usual_holder(lock) ||
                     atomic_load_explicit(&lock->depth, memory_order_relaxed)))
        return false;
    atomic_store_explicit(&lock->depth, 1, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (ucs_likely(!atomic_load_explicit(&lock->diverted, memory_order_relaxed)))
        return true;
    atomic_store_explicit(&lock->depth, 0, memory_order_release);
    return false;
}

/* May be false although the caller holds it, by the mutex. */
UCS_INLINE bool ucs_lock_is_mine(const struct ucs_lock *lock)
{
    return ucs_lock_is_usual_holder(lock) &&
           atomic_load_explicit(&lock->depth, memory_order_relaxed);
}

UCS_INLINE void ucs_lock_leave_briefly(struct ucs_lock *lock)
{
    atomic_store_explicit(&lock->depth, 0, memory_order_release);
}

UCS_INLINE void ucs_lock_leave(struct ucs_lock *lock)
{
    if (ucs_unlikely(lock->mutex_depth))
        return ucs_lock_leave_slowly(lock);

    const uint32_t depth = atomic_load_explicit(&lock->depth, memory_order_relaxed);

    /* Release: whoever then reads 0 sees all that we did. */
    atomic_store_explicit(&lock->depth, depth - 1, memory_order_release);
}

#endif
