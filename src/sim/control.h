/* Controls the software adapter from a program that runs under `weft sim`. This header is all that
 * a test needs, in C or C++. The commands are those of --fault; weft-sim(1) lists them.
 *
 *     weft_sim("fail qp=%u psn=%u", qp->qp_num, psn);
 *     assert(weft_sim("take-violations") == 0);
 */
#ifndef WEFT_SIM_CONTROL_H
#define WEFT_SIM_CONTROL_H

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Names the fabric's directory. Set only under `weft sim`. */
#define WEFT_SIM_VARIABLE "WEFT_SIM"

enum {
    WEFT_SIM_TEXT_MAX = 256
};

struct weft_sim_answer {
    int64_t value;                /* -1 if the command failed */
    char text[WEFT_SIM_TEXT_MAX]; /* why it failed, or the violation that it took */
};

/* Connects to a socket in the fabric's directory. Returns -1 and sets errno if it cannot. */
static inline int weft_sim_connect(const char *name)
{
    const char *directory = getenv(WEFT_SIM_VARIABLE);
    struct sockaddr_un address;

    if (!directory) {
        errno = ENODEV;
        return -1;
    }
    memset(&address, 0, sizeof(address));
    address.sun_family = AF_UNIX;
    snprintf(address.sun_path, sizeof(address.sun_path), "%s%s", directory, name);

    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

    while (fd >= 0 && connect(fd, (const struct sockaddr *)&address, sizeof(address)) != 0)
        if (errno != EINTR) {
            close(fd);
            return -1;
        }
    return fd;
}

/* Runs one command, after the adapter has seen every doorbell rung before the call. */
static inline struct weft_sim_answer weft_sim_ask(const char *command)
{
    struct weft_sim_answer answer = {-1, "cannot reach the adapter: run this under 'weft sim'"};
    int fd = weft_sim_connect("/control");

    if (fd < 0)
        return answer;
    if (send(fd, command, strlen(command) + 1, MSG_NOSIGNAL) > 0)
        while (recv(fd, &answer, sizeof(answer), 0) < 0 && errno == EINTR)
            ;
    close(fd);
    return answer;
}

/* The same with a format. Returns the command's value, or prints the cause and returns -1. */
__attribute__((format(printf, 1, 2))) static inline int64_t weft_sim(const char *format, ...)
{
    char command[WEFT_SIM_TEXT_MAX + 1];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(command, sizeof(command), format, arguments);
    va_end(arguments);

    struct weft_sim_answer answer = weft_sim_ask(command);

    if (answer.value < 0)
        fprintf(stderr, "weft sim: %s\n", answer.text);
    return answer.value;
}

#endif
