/* Finds the devices that a context may use. */
#ifndef UCT_DEVICES_H
#define UCT_DEVICES_H

#include "uct/uct.h"

extern const char *const uct_transport_names[UCT_TRANSPORTS];

/* Whether a transport reaches only this host. */
static inline bool uct_is_local(enum uct_transport_id id)
{
    return id == UCT_SELF || id == UCT_SHM;
}

static inline struct uct_device *uct_device_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct uct_device, list);
}

/*
 * Appends the usable devices to `devices`, the preferred one first, and writes a line to `notes`,
 * if given, for each that is left out. Having none is an error, and is logged.
 */
ucs_status_t uct_devices_find(const struct ucs_config *config, size_t expected_peers, FILE *notes,
                              struct ucs_list *devices);
void uct_devices_release(struct ucs_list *devices);

#endif
