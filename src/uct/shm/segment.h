/*
 * The memory that the two ends of a link share. The other end can write anything here at any time,
 * so each value is read once and checked.
 */
#ifndef UCT_SHM_SEGMENT_H
#define UCT_SHM_SEGMENT_H

#include "uct/uct.h"

#include <sys/uio.h>

enum {
    SHM_MAGIC = 0x316d6873, /* with the layout's version */
    SHM_SMALL_RING = 64 << 10,
    SHM_LARGE_RING = 256 << 10,
    SHM_MAX_MESSAGE = SHM_LARGE_RING / 4,
    SHM_TRAY = 17 << 10,
    SHM_TRAY_MESSAGE = 8448, /* the longest that is gathered */
    SHM_LONG_MESSAGE = 1024, /* from here on, the payload starts a line */
    SHM_SHUTTLE_MESSAGE = 48,
    SHM_JOBS = 64,
    SHM_BATCH = 16,  /* jobs in one system call */
    SHM_APART = 128, /* processors fetch cache lines in pairs */
};

/* Types of record besides the host's. */
enum {
    SHM_GATHERING = 0xfe, /* the records from here on are still in the writer's tray */
    SHM_PADDING = 0xff,   /* fills the end of the ring */
};

/*
 * A lone message starts a cache line, so that it and the sign that it is there travel together.
 * Those of a burst are packed to half lines, since there the number of lines sets the rate.
 */
struct shm_record {
    _Atomic uint64_t header;
    uint64_t word;
};

static inline uint64_t shm_header(uint32_t stamp, unsigned type, size_t length, bool packed)
{
    return (uint64_t)length << 41 | (uint64_t)packed << 40 | (uint64_t)type << 32 | stamp;
}

static inline unsigned shm_header_type(uint64_t header)
{
    return (uint8_t)(header >> 32);
}

static inline size_t shm_header_length(uint64_t header)
{
    return header >> 41;
}

static inline bool shm_header_packed(uint64_t header)
{
    return header >> 40 & 1;
}

/* A shuttle's header also tells how far its writer had read, in the bits that its length leaves. */
static inline uint64_t shm_read_mark(uint64_t position)
{
    return position / (UCS_CACHE_LINE / 2) << 48;
}

#define SHM_READ_MARK shm_read_mark(UINT64_MAX)

/* A header is valid only at the position that it is stamped with. */
static inline uint32_t shm_stamp(uint64_t position)
{
    return (uint32_t)position + 1;
}

/* How far the payload is from the start of its record. */
static inline size_t shm_payload_offset(uint64_t position, size_t length)
{
    return length < SHM_LONG_MESSAGE ? sizeof(struct shm_record)
                                     : UCS_CACHE_LINE - position % UCS_CACHE_LINE;
}

/* Where the next record begins. */
static inline uint64_t shm_record_end(uint64_t position, size_t length, bool packed)
{
    return ucs_align_up(position + shm_payload_offset(position, length) + length,
                        UCS_CACHE_LINE >> packed);
}

enum shm_job_state {
    SHM_JOB_OPEN,
    SHM_JOB_DONE,
    SHM_JOB_RETURNED, /* the target claimed it and could not do it */
};

/*
 * A put or get, in two halves. Whichever end claims a half copies it. The origin prefers the first
 * halves and the target the second, so that a buffer in repeated use stays in the same caches.
 */
struct shm_job {
    uint64_t at_origin, at_target;
    uint64_t registration; /* the target's */
    uint32_t length;
    uint16_t opcode;
    _Atomic uint8_t states[2];
};

static inline struct iovec shm_half(uint64_t address, size_t length, unsigned half)
{
    const size_t first = length / 2 & -UCS_CACHE_LINE;

    return (struct iovec){(void *)(uintptr_t)(address + half * first),
                          half ? length - first : first};
}

struct shm_side {
    /* About the ring that this side reads. */
    _Alignas(SHM_APART) _Atomic uint64_t head;
    _Alignas(SHM_APART) _Atomic uint32_t wake_types; /* ring the socket for these */
    _Atomic uint32_t wants_room;                     /* and when there is room in the other ring */
    _Atomic uint32_t closed;

    /* The jobs of which this side is the origin. */
    _Alignas(SHM_APART) _Atomic uint32_t posted, claimed[2];
    _Alignas(SHM_APART) struct shm_job jobs[SHM_JOBS];
    /* Where the target is about to copy. The kernel reads it from here, so we can still cancel. */
    struct iovec lent[SHM_BATCH];
};

struct shm_segment {
    struct shm_side sides[2]; /* the dialler's first */
    /*
     * One line for a small message either way, which comes before the record at its stamp. Whoever
     * read it last may write it, and already has the line: an answer moves it once, not twice.
     */
    _Alignas(SHM_APART) struct shm_record shuttle;
    _Alignas(SHM_APART) char trays[2][SHM_TRAY + SHM_APART];
    _Alignas(4096) char rings[];
};

/* The one message on a new socket. The segment's descriptor comes with it. */
struct shm_request {
    uint32_t magic, ring_size;
    uint32_t may_sleep, unused;
    uint8_t hello[UCT_HELLO_SIZE];
};

struct __attribute__((packed)) shm_address {
    uint64_t host;
    uint8_t may_sleep;
};

struct shm_key {
    uint64_t id;
    uint64_t id_address; /* where its owner keeps `id` while it is valid; 0 for one transfer */
    uint64_t file_start; /* the address that offset 0 of the mapped file would have */
    uint32_t file;       /* the owner's descriptor for it plus 1, or 0 if there is none */
    uint32_t inode;      /* the low bits */
};

#endif
