/*
 * Prints the Gb/s of a bare GSO loop: bursts of 32 KiB in packets for MTU 1500, 32 in flight. It
 * has no headers, no replies and no copy of its own; its window is a counter in shared memory.
 */
#include "pair.h"

#include <netinet/in.h>
#include <netinet/udp.h>
#include <stdatomic.h>

enum {
    BURST = 32 << 10,
    WINDOW = 32
};

static char buffer[2 * BURST];
static _Atomic size_t *received;
static size_t sent;
static int out;

static void send_burst(void)
{
    while (sent - atomic_load(received) >= WINDOW * BURST)
        continue;
    if (send(out, buffer, BURST, 0) != BURST)
        err(1, "send");
    sent += BURST;
}

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof(address);
    const int in = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), room = 4 << 20, size = 1472;

    out = socket(AF_INET, SOCK_DGRAM, 0);
    received = shared_memory(sizeof(*received));
    if (setsockopt(in, SOL_SOCKET, SO_RCVBUF, &room, sizeof(room)) ||
        setsockopt(in, SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)) ||
        setsockopt(out, SOL_UDP, UDP_SEGMENT, &size, sizeof(size)) ||
        bind(in, (struct sockaddr *)&address, length) ||
        getsockname(in, (struct sockaddr *)&address, &length) ||
        connect(out, (struct sockaddr *)&address, length))
        err(1, "socket");
    if (split())
        return printf("%.2f\n", BURST * 8 / time_steps(send_burst) / 1e9) < 0;
    for (size_t total = 0;;) {
        const ssize_t count = recv(in, buffer, sizeof(buffer), 0);

        if (count > 0)
            atomic_store_explicit(received, total += count, memory_order_release);
    }
}
