/*
 * The layout of the pages in which a process publishes its records. They are a memfd, which readers
 * find by name in /proc/PID/fd and which cannot shrink. It is cut into blocks. Each block is a run
 * of slots that ends at one of no length; the first block has the header before them.
 */
#ifndef UCS_PAGES_H
#define UCS_PAGES_H

#include "ucs/base.h"

#define UCS_PAGES_NAME "weft-counters"
#define UCS_PAGES_MAGIC                                                                            \
    UINT64_C(0x3130534654464557) /* "WEFTFS01"; another layout, another number */

enum {
    UCS_PAGES_BLOCK = 128 << 10,
    UCS_PAGES_MAX_BLOCKS = 16 << 10,
    UCS_PAGES_MAX_SCHEMAS = 128,
    UCS_PAGES_NAME_MAX = 40
};

/* Parents that have no slot. */
enum {
    UCS_PAGES_SCHEMA = 1, /* of a slot that describes its schema, rather than following it */
    UCS_PAGES_PROCESS = 2
};

struct ucs_pages_header {
    _Atomic uint64_t magic;     /* set last */
    _Atomic uint32_t log_level; /* the one thing that a reader may write */
    int32_t pid;                /* in the process's own namespace */
    int32_t mpi_rank;
    char command[44];
    /* Apart from log_level, which every thread reads. */
    _Alignas(UCS_CACHE_LINE) _Atomic uint64_t changes; /* records published or withdrawn */
};

/*
 * One cache line, followed by the contents. `serial` is set last and cleared first, so a reader
 * that sees the same one before and after its reads has read one record.
 */
struct ucs_slot {
    _Atomic uint64_t serial; /* 0 if free; never reused, and higher than the parent's */
    uint64_t parent;         /* its serial number */
    uint32_t block;
    _Atomic uint16_t lines; /* cache lines, this one included */
    uint16_t schema;
    char name[UCS_PAGES_NAME_MAX]; /* a schema's is its kind */
};

/* A schema's slot holds one of these per field, each followed by its name, until one of no size. */
struct ucs_slot_field {
    uint16_t offset, size;
    uint8_t type; /* enum ucs_field_type */
    uint8_t name_length;
};

_Static_assert(sizeof(struct ucs_slot) == UCS_CACHE_LINE, "records are aligned to cache lines");

#endif
