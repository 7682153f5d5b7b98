/* Frames on the control socket, the clock and quantiles. */
#include "tools/perf/perf.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define HEADER_SIZE offsetof(struct perf_frame, data)

bool perf_frame_send(int fd, enum perf_frame_type type, const void *data, size_t length)
{
    struct perf_frame frame = {.type = type, .length = length};

    if (length >= sizeof(frame.data))
        return false;
    if (length)
        memcpy(frame.data, data, length);
    return send(fd, &frame, HEADER_SIZE + length, MSG_NOSIGNAL) == (ssize_t)(HEADER_SIZE + length);
}

bool perf_frame_receive(int fd, struct perf_frame *frame)
{
    if (recv(fd, frame, HEADER_SIZE, MSG_WAITALL) != HEADER_SIZE ||
        frame->type > PERF_FRAME_ERROR || frame->length >= sizeof(frame->data))
        return false;
    frame->data[frame->length] = '\0';
    return frame->length == 0 || recv(fd, frame->data, frame->length, MSG_WAITALL) == frame->length;
}

uint64_t perf_now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static int compare(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

double perf_quantile(double *values, size_t count, double fraction)
{
    if (count == 0)
        return 0;

    double position = fraction * (double)(count - 1);
    size_t below = (size_t)position, above = below + 1 < count ? below + 1 : below;

    qsort(values, count, sizeof(*values), compare);
    return values[below] + (position - (double)below) * (values[above] - values[below]);
}
