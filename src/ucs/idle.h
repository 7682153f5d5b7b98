/*
 * What a thread does when it polls and finds nothing. With more processes than cores, the one that
 * it waits for may need its core; but a process that only computes would keep it for a whole slice.
 */
#ifndef UCS_IDLE_H
#define UCS_IDLE_H

#include "ucs/base.h"

/* For the thread, not the worker: one that is idle must not give away the core of one that is busy.
 */
struct ucs_idle {
    unsigned polls;    /* empty ones, since the last work or yield */
    unsigned patience; /* how many before ucs_idle_rest, less one; a power of two, less one */
    unsigned crowded;  /* counts down the yields since one ran somebody else */
    uint64_t spin, spin_until;
};

extern _Thread_local struct ucs_idle ucs_idle __attribute__((tls_model("initial-exec")));

void ucs_idle_rest(void);

/* Call it with no lock held. */
UCS_INLINE void ucs_idle_note_poll(bool found_work)
{
    if (found_work)
        ucs_idle.polls = 0;
    else if (ucs_unlikely(!(++ucs_idle.polls & ucs_idle.patience)))
        ucs_idle_rest();
}

#endif
