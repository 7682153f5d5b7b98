/* The datagrams with which links are set up and ended, in band: no IP route is needed. */
#ifndef UCT_IB_GREETER_H
#define UCT_IB_GREETER_H

#include "uct/ib/link.h"

enum {
    IB_GREETING_VERSION = 2
};

struct ib_greeting {
    uint8_t version, kind, transport;
    int8_t status; /* of a goodbye: why a request is refused, or the link broke or is withdrawn */
    uint8_t address_length, reserved[3];
    uint64_t token; /* as the receiver's link has it */
    uint64_t to_uid, from_uid;
    struct ib_terms terms;
    uint8_t address[IB_IFACE_ADDRESS_MAX]; /* the sender's */
    uint8_t hello[UCT_HELLO_SIZE];
};

/* Gives the iface its greeter and its address. Leaves errno. */
bool ib_greeter_open(struct ib_iface *iface);
/* Waits briefly for the last greetings to leave. */
void ib_greeter_close(struct ib_iface *iface);
/* False if the CQ is not the greeter's. */
bool ib_greeter_rearm(const struct ib_iface *iface, struct ibv_cq *cq);
/* Reads completions, and calls `take` with each greeting that has come. */
void ib_greeter_poll(struct ib_iface *iface,
                     void (*take)(struct ib_iface *iface, const struct ib_greeting *greeting));
bool ib_greeter_has_room(const struct ib_iface *iface);
/* False, with errno, if there is no path. */
bool ib_greeter_send(struct ib_iface *iface, const struct ib_peer *peer,
                     const struct ib_greeting *greeting);

bool ib_peer_unpack(struct ib_peer *peer, const uint8_t *address, size_t length);
/* What the peer's beacon shows, if it is in our own `place`. */
bool ib_peer_is_gone(const struct ib_link *link);
bool ib_peer_is_still(struct ib_link *link);

#endif
