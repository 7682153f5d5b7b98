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

/*
 * Such names cannot be seen from another network namespace. So each iface also locks a byte of the
 * time namespace's file, which containers share when they share no other. Returns an owned
 * descriptor that holds the lock, or -1.
 */
int uct_dgram_enrol(uint32_t instance);
bool uct_dgram_on_roll(int roll, uint32_t instance);

#endif
