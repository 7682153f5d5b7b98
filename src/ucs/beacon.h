/*
 * Silence cannot tell a dead peer from a stopped one, or from a broken path. On one host the kernel
 * can: each worker keeps a beacon, which goes out with its process and pulses only while it runs.
 */
#ifndef UCS_BEACON_H
#define UCS_BEACON_H

#include "ucs/config.h"
#include "ucs/poller.h"

enum {
    UCS_PLACE_SIZE = 6
};

struct ucs_beacon {
    uint64_t uid;
    uint64_t place; /* UCS_PLACE_SIZE bytes; beacons of one place see each other */
    const struct ucs_config *config;
    struct ucs_poller *poller;
    int socket;
    bool locked;
    uint32_t pulses;
    struct ucs_timer timer;
};

enum ucs_light {
    UCS_LIGHT_UNKNOWN,
    UCS_LIGHT_ON,
    UCS_LIGHT_OUT /* or in another place */
};

/* If the system refuses, the beacon has a place to itself. It lasts until the poller is closed. */
void ucs_beacon_light(struct ucs_beacon *beacon, uint64_t uid, const struct ucs_config *config,
                      struct ucs_poller *poller);
/* For transports that cannot tell by themselves that a silent peer lives. May be repeated. */
ucs_status_t ucs_beacon_start_pulse(struct ucs_beacon *beacon);
void ucs_beacon_release(struct ucs_beacon *beacon);

enum ucs_light ucs_beacon_look(const struct ucs_beacon *own, uint64_t uid);
/*
 * Whether that worker is here, but has not run for long enough to answer since `*vigil` was 0.
 * One that runs shows it within a quarter of its peer_timeout, or a second if that is longer.
 */
bool ucs_beacon_is_still(const struct ucs_beacon *own, uint64_t uid, uint32_t *vigil);

#endif
