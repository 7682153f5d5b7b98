/*
 * Tells a dead peer on this host from one that is stopped, which silence cannot. Each iface holds a
 * name in the abstract socket namespace, and the kernel takes it away when the process ends.
 */
#ifndef UCT_DGRAM_PRESENCE_H
#define UCT_DGRAM_PRESENCE_H

#include "uct/dgram/engine.h"

/* Chooses the identity. If the system refuses the socket, its place is 0 and the descriptor -1. */
void uct_dgram_presence_open(struct ucs_watch *watch, struct ucs_poller *poller,
                             struct uct_dgram_identity *identity);
/* May leave a descriptor in link->knock_fd. */
enum uct_dgram_presence uct_dgram_presence_check(struct uct_dgram_link *link, bool suspect);

#endif
