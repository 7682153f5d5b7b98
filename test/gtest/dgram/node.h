/* The engine with a driver and a host that only call back: for the simulation and the fuzzer. */
#ifndef TEST_DGRAM_NODE_H
#define TEST_DGRAM_NODE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct node;
struct uct_link;

/* A link's `owner` is what node_dial or `accept` gave. */
struct node_calls {
    void (*emit)(void *context, uint32_t to, const void *packet, size_t length);
    /* NULL refuses it. */
    void *(*accept)(void *context, struct uct_link *link, uint64_t hello);
    void (*deliver)(void *owner, unsigned type, uint64_t word, const void *data, size_t length);
    void *(*place)(void *owner, size_t length);
    void (*complete)(void *owner, int status);
    void (*failed)(void *owner, int status, const char *reason);
    /* If set, all nodes are on one host, each in a network namespace of its own. */
    bool (*exists)(void *context, uint32_t instance);
};

struct node_counts {
    uint64_t malformed, foreign, replayed, unstored, links, stored;
};

struct link_counts {
    uint64_t packets_sent, retransmissions, probes, window, mtu, rtt, unacked;
};

/* Its path is any number that `emit` understands. */
struct node *node_open(const struct node_calls *calls, void *context, uint32_t instance,
                       uint32_t mtu, uint32_t capacity);
void node_close(struct node *node);
void node_set_mtu(struct node *node, uint32_t mtu);
/* The device then takes that many more packets. */
void node_set_room(struct node *node, unsigned packets);
void node_pause(struct node *node, bool paused);
struct node_counts node_count(const struct node *node);

void node_input(struct node *node, uint32_t from, const void *packet, size_t length, uint64_t now);
void node_bounce(struct node *node, const void *packet, size_t length, uint64_t now);
/* Runs the timers and sends. Returns when it wants to run again. */
uint64_t node_run(struct node *node, uint64_t now);

struct uct_link *node_dial(struct node *node, const uint32_t *paths, unsigned count,
                           uint32_t instance, uint64_t hello, void *owner, uint64_t now);
bool link_send(struct uct_link *link, unsigned type, uint64_t word, const void *data,
               size_t length);
bool link_lend(struct uct_link *link, unsigned type, uint64_t word, const void *data,
               size_t length);
/* Returns whether `complete` will be called. */
bool link_flush(struct uct_link *link);
void link_close(struct uct_link *link, uint64_t now);
struct link_counts link_count(const struct uct_link *link);
/* Moves both streams of a link that has carried nothing, as if they had run for long. */
void link_age(struct uct_link *link, uint64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
