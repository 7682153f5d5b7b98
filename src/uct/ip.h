/* IP interfaces and addresses, for the transports that use sockets. */
#ifndef UCT_IP_H
#define UCT_IP_H

#include "uct/uct.h"

#include <netinet/in.h>

enum {
    UCT_IP_PACKED_MAX = 45,
    UCT_IP_CANDIDATES = 8,
    UCT_IP_TEXT = 56, /* [address]:port */
};

union uct_ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* This process's view of the network. Constant once discovered. */
struct uct_ip {
    char name[UCT_NAME_MAX]; /* of the best allowed interface */
    double bandwidth;        /* its rough bytes per second */
    bool loopback_only;
    uint32_t stack;              /* equal for processes that share a loopback interface */
    struct uct_ip_local *locals; /* every address here, the best first */
    size_t count, allowed;       /* the allowed ones come first */
};

/* If no interface is usable for transport `id`, tells the probe why and returns false. */
bool uct_ip_discover(struct uct_ip *ip, struct uct_probe *probe, enum uct_transport_id id);
void uct_ip_release(struct uct_ip *ip);

/*
 * Returns an owned, non-blocking socket of `type` that receives on every address that we offer, or
 * -1 with errno. It is an IPv6 socket, which serves IPv4 too, if one of those is IPv6.
 */
int uct_ip_bind(const struct uct_ip *ip, int type, uint16_t *port);
/* Writes the port and as many addresses as fit, and returns the length. */
size_t uct_ip_pack(const struct uct_ip *ip, uint16_t port, uint8_t packed[UCT_IP_PACKED_MAX]);
/*
 * Lists those of a peer's addresses that might lead to it, the likeliest first, and returns their
 * number, which is 0 for malformed input. No system calls.
 */
unsigned uct_ip_unpack(const struct uct_ip *ip, const uint8_t *packed, size_t length,
                       union uct_ip_address candidates[UCT_IP_CANDIDATES]);

/* Returns `text`. */
const char *uct_ip_format(const union uct_ip_address *address, char text[UCT_IP_TEXT]);

static inline socklen_t uct_ip_length(const union uct_ip_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
}

#endif
