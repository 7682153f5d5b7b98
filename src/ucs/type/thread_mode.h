/* How many threads may call into one worker. */
#ifndef UCS_TYPE_THREAD_MODE_H
#define UCS_TYPE_THREAD_MODE_H

typedef enum {
    UCS_THREAD_MODE_SINGLE,     /* always the same thread */
    UCS_THREAD_MODE_SERIALIZED, /* any thread, one at a time; the caller sees to that */
    UCS_THREAD_MODE_MULTI,      /* any threads at once; the library locks */
    UCS_THREAD_MODE_LAST
} ucs_thread_mode_t;

#endif
