/* Makes a transport of the engine and a driver: adds the clock, the timer and the polling policy.
 */
#ifndef UCT_DGRAM_IFACE_H
#define UCT_DGRAM_IFACE_H

#include "uct/dgram/engine.h"

struct uct_dgram_iface;

struct uct_dgram_device_ops {
    struct uct_dgram_driver driver;
    /* Passes what has arrived to uct_dgram_input, and returns 0 only if there was nothing. */
    unsigned (*receive)(struct uct_dgram_iface *iface);
    /* Makes the poller wake for a packet, and for room if claim refused. False if there is one. */
    bool (*arm)(struct uct_dgram_iface *iface);
    /* Lists the paths that the driver's part of an address offers. No system calls. */
    unsigned (*unpack)(const struct uct_dgram_iface *iface, const uint8_t *address, size_t length,
                       struct uct_dgram_path paths[UCT_DGRAM_CANDIDATES]);
};

struct uct_dgram_iface {
    struct uct_dgram engine;
    const struct uct_dgram_device_ops *ops;
    struct ucs_timer timer;
    uint32_t round; /* counts polls */
    bool polling;
    bool refused; /* some work, since the last poll */
};

static inline struct uct_dgram_iface *uct_dgram_iface_of(const struct uct_iface *iface)
{
    return ucs_container_of(iface, struct uct_dgram_iface, engine.base);
}

/*
 * engine.base is already set up; the driver appends its part to the address afterwards. Of `setup`
 * it gives only the sizes.
 */
ucs_status_t uct_dgram_iface_open(struct uct_dgram_iface *iface,
                                  const struct uct_dgram_device_ops *ops,
                                  struct uct_dgram_setup setup, const char *transport_name);
void uct_dgram_iface_close(struct uct_dgram_iface *iface);

bool uct_dgram_iface_send(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                          size_t length);
void *uct_dgram_iface_reserve(struct uct_link *base, size_t length);
void uct_dgram_iface_commit(struct uct_link *base, unsigned type, uint64_t word, size_t length);
bool uct_dgram_iface_send_zc(struct uct_link *base, unsigned type, uint64_t word, const void *data,
                             size_t length, struct uct_completion *completion);
ucs_status_t uct_dgram_iface_flush(struct uct_link *base, struct uct_completion *completion);
unsigned uct_dgram_iface_poll(struct uct_iface *base);
bool uct_dgram_iface_arm(struct uct_iface *base);
bool uct_dgram_iface_reaches(const struct uct_iface *base, const uint8_t *address, size_t length);
ucs_status_t uct_dgram_iface_connect(struct uct_iface *base, const struct uct_dial *dial,
                                     struct uct_link **link, char reason[UCT_REASON_MAX]);
void uct_dgram_iface_disconnect(struct uct_link *base, ucs_status_t status);
void uct_dgram_iface_describe(const struct uct_link *base, FILE *stream);

/* All of a struct uct_transport but open, close, release and id. */
#define UCT_DGRAM_OPERATIONS                                                                       \
    .send = uct_dgram_iface_send, .reserve = uct_dgram_iface_reserve,                              \
    .commit = uct_dgram_iface_commit, .send_zc = uct_dgram_iface_send_zc,                          \
    .flush = uct_dgram_iface_flush, .poll = uct_dgram_iface_poll, .arm = uct_dgram_iface_arm,      \
    .reaches = uct_dgram_iface_reaches, .connect = uct_dgram_iface_connect,                        \
    .disconnect = uct_dgram_iface_disconnect, .describe = uct_dgram_iface_describe

#endif
