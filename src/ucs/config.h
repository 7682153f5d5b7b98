/* The settings. One table in config.c gives their names, defaults, parsing and help. */
#ifndef UCS_CONFIG_H
#define UCS_CONFIG_H

#include "ucs/base.h"

#include <stdio.h>

#define UCS_CONFIG_AUTO_VALUE (UINT64_MAX - 1)
#define UCS_CONFIG_INFINITE UINT64_MAX

enum {
    UCS_CONFIG_TEXT = 256
};

enum ucs_ip_family {
    UCS_IP_ANY,
    UCS_IP_V4,
    UCS_IP_V6
};

enum ucs_atomic_mode {
    UCS_ATOMIC_CPU,
    UCS_ATOMIC_DEVICE,
    UCS_ATOMIC_GUESS
};

/* Numbers, sizes, times (in nanoseconds), switches and choices are all uint64_t. */
struct ucs_config {
    char transports[UCS_CONFIG_TEXT];
    char devices[UCS_CONFIG_TEXT];
    uint64_t log_level;
    uint64_t stats;
    uint64_t rendezvous_threshold;
    uint64_t peer_timeout;
    uint64_t atomic_mode;
    uint64_t rails;
    uint64_t shm_cma;
    char shm_directory[UCS_CONFIG_TEXT];
    uint64_t ip_family;
    uint64_t gid_index;
    uint64_t service_level;
    uint64_t traffic_class;
};

/*
 * The defaults, then `file` if it is named and exists, then the environment, then the variables
 * with `prefix` (MPI_UCX_TLS), if one is given.
 */
ucs_status_t ucs_config_read(struct ucs_config *config, const char *prefix, const char *file);
/* `name` has no UCX_ or WEFT_ before it. One that is not ours gives UCS_ERR_NO_ELEM, silently. */
ucs_status_t ucs_config_set(struct ucs_config *config, const char *name, const char *value);
/* NAME=value lines, each after its help if `help` is set. */
void ucs_config_print(const struct ucs_config *config, FILE *stream, bool help);
/* Gives the variable and the value of setting number `index`, or false past the last one. */
bool ucs_config_describe(const struct ucs_config *config, size_t index, const char **name,
                         char value[UCS_CONFIG_TEXT]);

/*
 * Lists are "all", "a,b", or "^a,b" for all but these. This steps through the items: it copies the
 * one at *cursor to `item` and returns false at the end.
 */
bool ucs_config_next_item(const char **cursor, char item[UCS_CONFIG_TEXT]);
/* Whether a list of names allows `name`. An item such as mlx5_0 also covers mlx5_0:1. */
bool ucs_config_allows(const char *list, const char *name);

/* Parses 8k, 8 KB, 1.5MiB, inf or auto. */
bool ucs_parse_size(const char *text, uint64_t *size);

#endif
