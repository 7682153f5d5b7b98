/* Plain types that appear in UCP's calls. */
#ifndef UCS_CONFIG_TYPES_H
#define UCS_CONFIG_TYPES_H

#include <ucs/sys/compiler_def.h>

#include <sys/socket.h>

/* What ucp_config_print writes. */
typedef enum {
    UCS_CONFIG_PRINT_CONFIG = 0x01, /* NAME=value lines */
    UCS_CONFIG_PRINT_HEADER = 0x02, /* the title */
    UCS_CONFIG_PRINT_DOC = 0x04,    /* what each setting means */
    UCS_CONFIG_PRINT_HIDDEN = 0x08,
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 0x10
} ucs_config_print_flags_t;

/* An IPv4 or IPv6 address with its port. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

#endif
