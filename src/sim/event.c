/* Completion events and asynchronous events. Both travel through pipes. */
#include "sim/sim.h"

#include <fcntl.h>

/* Returns the engine's end, which never blocks, or -1. */
int event_pipe(int *read_end)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    fcntl(ends[1], F_SETFL, O_NONBLOCK);
    *read_end = ends[0];
    return ends[1];
}

static bool post(const struct context *context, uint64_t element, enum ibv_event_type type)
{
    struct ib_uverbs_async_event_desc event = {.element = element, .event_type = type};

    return write(context->async_pipe, &event, sizeof(event)) > 0;
}

void event_raise(struct object *object, enum ibv_event_type type)
{
    trace(object, "asynchronous event %d", type);
    object->async_events += post(object->context, object->user_handle, type);
}

void event_raise_port(unsigned adapter, enum ibv_event_type type)
{
    struct context *context;

    LIST_FOREACH (context, &fabric.contexts, link)
        if (context->adapter == adapter)
            post(context, 1, type);
}

/* Takes a dying object's unread events back and returns their number: libibverbs waits until the
 * program has acknowledged all the others. Either kind of event starts with the user handle. */
uint32_t event_retract(int pipe, size_t event_size, uint64_t user_handle)
{
    char path[32];
    uint32_t retracted = 0;

    /* A read end of our own: the program's may be in blocking mode. */
    snprintf(path, sizeof(path), "/proc/self/fd/%d", pipe);

    int read_end = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    size_t capacity = MAX(fcntl(pipe, F_GETPIPE_SZ), 1);
    uint8_t *events = sim_allocate(capacity);
    ssize_t length = read(read_end, events, capacity);

    for (ssize_t at = 0; at < length; at += event_size)
        if (memcmp(events + at, &user_handle, sizeof(user_handle)) == 0)
            retracted++;
        else if (write(pipe, events + at, event_size) < 0)
            break;
    free(events);
    close(read_end);
    return retracted;
}
