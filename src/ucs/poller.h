/* A worker's descriptors and timers, behind one descriptor that can be waited on. */
#ifndef UCS_POLLER_H
#define UCS_POLLER_H

#include "ucs/base.h"

#include <sys/epoll.h>

/* Embedded in whatever owns the descriptor. */
struct ucs_watch {
    int fd;
    uint32_t events; /* those being watched; starts as 0 */
    void (*ready)(struct ucs_watch *watch, uint32_t events);
};

struct ucs_poller {
    int fd;
    struct epoll_event *batch; /* the events being handed out */
    int batch_size;
};

ucs_status_t ucs_poller_open(struct ucs_poller *poller);
void ucs_poller_close(struct ucs_poller *poller);
/* Sets the epoll events to watch for. With 0 the watch is removed, and gets no further call. */
ucs_status_t ucs_poller_watch(struct ucs_poller *poller, struct ucs_watch *watch, uint32_t events);
/* Removes the watch and closes its descriptor, unless that is -1, which it then becomes. */
void ucs_poller_drop(struct ucs_poller *poller, struct ucs_watch *watch);
/* Calls the watches that are ready, without waiting, and returns their number. Does not nest. */
unsigned ucs_poller_poll(struct ucs_poller *poller);

struct ucs_timer {
    struct ucs_watch watch;
    uint64_t deadline; /* 0 when it is not running */
    void (*expired)(struct ucs_timer *timer);
};

/* A timer ends with ucs_poller_drop on its watch. */
ucs_status_t ucs_timer_open(struct ucs_timer *timer, struct ucs_poller *poller,
                            void (*expired)(struct ucs_timer *timer));
/* Makes it expire once, no later than `deadline` on ucs_now's clock. Free if it already would. */
void ucs_timer_start(struct ucs_timer *timer, uint64_t deadline);

#endif
