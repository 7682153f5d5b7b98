/*
 * Published counters. An object keeps its counters in a record, a plain struct that it updates with
 * plain stores, and that other processes of the same user can read. Records form a tree, which is
 * the tree of directories in the filesystem.
 */
#ifndef UCS_COUNTERS_H
#define UCS_COUNTERS_H

#include "ucs/base.h"

enum ucs_field_type {
    UCS_FIELD_NUMBER, /* an unsigned integer of 1, 2, 4 or 8 bytes */
    UCS_FIELD_SIGNED,
    UCS_FIELD_HEX,
    UCS_FIELD_PSN,     /* a free-running uint32_t, shown masked to 24 bits */
    UCS_FIELD_TEXT,    /* a char array, not always terminated */
    UCS_FIELD_HEX_LIST /* an array of uint64_t: how many follow, and then those */
};

struct ucs_field {
    const char *name; /* the file's; "wqes/send" puts it in a subdirectory */
    enum ucs_field_type type;
    uint16_t offset, size;
};

#define UCS_FIELD(record, member, name, type)                                                      \
    {                                                                                              \
        name, UCS_FIELD_##type, offsetof(record, member), sizeof(((record *)0)->member)            \
    }

/* Static and constant: its address identifies it. */
struct ucs_schema {
    const char *kind; /* records appear as PARENT/kind/NAME */
    size_t size;
    const struct ucs_field *fields; /* ends with a NULL name */
};

/*
 * Returns a zeroed record, aligned to a cache line, under `parent` (another record, or NULL for the
 * process), or NULL when memory is short. Callable from any thread.
 */
void *ucs_publish(const struct ucs_schema *schema, const void *parent, const char *name_format, ...)
    UCS_PRINTF(3, 4);
/* Ignores NULL. Children that outlive their parent are no longer shown. */
void ucs_unpublish(void *record);

#endif
