#include "ucs/idle.h"

#include <sched.h>

enum {
    PATIENCE = 2048, /* some ten microseconds */
    PATIENCE_IN_A_CROWD = 2,
    CROWD_MEMORY = 32,
};

/* A yield that returns sooner did not run anybody else. */
#define SWITCH_TIME (2 * UCS_MICROSECOND)
/* One that takes longer ran somebody who does not yield in turn. */
#define SLICE_TIME (700 * UCS_MICROSECOND)
#define FIRST_SPIN (15 * UCS_MICROSECOND)
#define LONGEST_SPIN (250 * UCS_MICROSECOND)

_Thread_local struct ucs_idle ucs_idle = {.patience = PATIENCE - 1};

void ucs_idle_rest(void)
{
    const uint64_t start = ucs_now();

    if (ucs_idle.polls == ucs_idle.patience + 1) {
        /* The last wait ended with work and no yield, so spinning pays. */
        if (ucs_idle.spin_until)
            ucs_idle.spin = MIN(2 * ucs_idle.spin, LONGEST_SPIN);
        ucs_idle.spin_until = start + ucs_idle.spin;
    }
    if (start < ucs_idle.spin_until)
        return;
    sched_yield();

    const uint64_t lost = ucs_now() - start;

    /* That spin was in vain, but after a slice lost another is worth a try. */
    ucs_idle.spin = lost > SLICE_TIME ? MAX(ucs_idle.spin / 2, FIRST_SPIN) : ucs_idle.spin / 16;
    ucs_idle.spin_until = 0;
    ucs_idle.crowded = lost > SWITCH_TIME ? CROWD_MEMORY : ucs_idle.crowded - !!ucs_idle.crowded;
    ucs_idle.patience = (ucs_idle.crowded ? PATIENCE_IN_A_CROWD : PATIENCE) - 1;
    ucs_idle.polls = 0;
}
