/*
 * The one background thread. It looks at each duty now and then. When the application has stopped
 * polling, the thread takes over until it is back, and sleeps on the duty's descriptor.
 */
#ifndef UCS_BACKGROUND_H
#define UCS_BACKGROUND_H

#include "ucs/list.h"
#include "ucs/lock.h"
#include "ucs/poller.h"

struct ucs_duty {
    struct ucs_lock lock;
    _Atomic uint32_t polls;    /* the application counts them */
    _Atomic uint32_t promises; /* unfinished work that needs polls, however many it has had */
    _Atomic bool look_round;   /* time has passed: the next poll should include descriptors */
    _Atomic bool urgent;       /* output is held until the next poll */
    _Atomic bool alert;        /* the thread is looking often */
    _Atomic bool sleeping;     /* the application waits on the same descriptor */
    _Atomic bool waiting;      /* and does so in our own call, so it is sure to wake */

    /* Both run with the lock held. `serve` returns whether the descriptor can now be waited on. */
    bool (*serve)(struct ucs_duty *duty);
    void (*at_exit)(struct ucs_duty *duty);
    void (*disown)(struct ucs_duty *duty); /* runs in a forked child */
    uint64_t revisit; /* `serve` may ask to run again after these nanoseconds, under a second */

    /* The thread's own. */
    struct ucs_watch tick, events;
    uint32_t polls_seen;
    uint64_t period;
    struct ucs_list list;
};

/* Initialise the lock, and set the callbacks, before starting. */
void ucs_duty_init_lock(struct ucs_duty *duty, bool concurrent);
ucs_status_t ucs_duty_start(struct ucs_duty *duty, int fd);
/* The thread has left the duty when this returns, and ends with the last one. */
void ucs_duty_stop(struct ucs_duty *duty);
/* Runs at_exit of each duty that is not in use. */
void ucs_duties_exit(void);

void ucs_duty_alert(struct ucs_duty *duty);

/* Promises a poll within about a millisecond. */
UCS_INLINE void ucs_duty_urge(struct ucs_duty *duty)
{
    atomic_store_explicit(&duty->urgent, true, memory_order_relaxed);
    if (!atomic_load_explicit(&duty->alert, memory_order_relaxed))
        ucs_duty_alert(duty);
}

/* Counts work that makes that promise again after every poll. Call it with the lock held. */
UCS_INLINE void ucs_duty_promise(struct ucs_duty *duty, int change)
{
    const uint32_t promises = atomic_load_explicit(&duty->promises, memory_order_relaxed);

    atomic_store_explicit(&duty->promises, promises + change, memory_order_relaxed);
}

/* Called as each of the application's polls begins; returns their number. */
UCS_INLINE uint32_t ucs_duty_count_poll(struct ucs_duty *duty)
{
    const uint32_t polls = atomic_load_explicit(&duty->polls, memory_order_relaxed) + 1;

    atomic_store_explicit(&duty->polls, polls, memory_order_relaxed);
    atomic_store_explicit(&duty->urgent, false, memory_order_relaxed);
    return polls;
}

#endif
