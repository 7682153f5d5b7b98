/*
 * Silence cannot tell a dead peer from a stopped one. A socket's name can, since it vanishes with
 * its process. Names are seen throughout one network namespace, and nothing is sent through them.
 */
#ifndef UCS_BEACON_H
#define UCS_BEACON_H

#include "ucs/base.h"

enum ucs_beacon {
    UCS_BEACON_UNKNOWN,
    UCS_BEACON_LIT,
    UCS_BEACON_OUT
};

/* The name is a worker's uid and up to 64 more bytes. Gives an owned descriptor, or -1. */
int ucs_beacon_light(uint64_t uid, const void *more, size_t length);
/* `own` is any beacon of this process. */
enum ucs_beacon ucs_beacon_look(int own, uint64_t uid, const void *more, size_t length);

#endif
