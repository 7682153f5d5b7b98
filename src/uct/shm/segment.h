/*
 * The memory that the two ends of a link share: a struct shm_side for each, then a ring that each
 * reads. The other end can write anything here at any time, so each value is read once and checked.
 */
#ifndef UCT_SHM_SEGMENT_H
#define UCT_SHM_SEGMENT_H

#include "uct/uct.h"

#include <sys/uio.h>

enum {
    SHM_MAGIC = 0x316d6873, /* with the layout's version */
    SHM_MAX_MESSAGE = 16384,
    SHM_SMALL_RING = 64 << 10,
    SHM_LARGE_RING = 256 << 10,
    SHM_PADDING = 0xff, /* the type of a record that fills the end of the ring */
    SHM_JOBS = 64,
    SHM_BATCH = 16,  /* jobs in one system call */
    SHM_APART = 128, /* processors fetch cache lines in pairs */
    SHM_CONTROL_SIZE = 12 << 10,
};

/* Starts a cache line, so that a small message and the sign that it is there travel together. */
struct shm_record {
    _Atomic uint64_t header; /* length << 40 | type << 32 | the stamp of its position */
    uint64_t word;
};

static inline uint32_t shm_stamp(uint64_t position)
{
    return (uint32_t)position + 1;
}

static inline size_t shm_record_size(size_t length)
{
    return ucs_align_up(sizeof(struct shm_record) + length, UCS_CACHE_LINE);
}

enum shm_job_state {
    SHM_JOB_OPEN,
    SHM_JOB_DONE,
    SHM_JOB_RETURNED, /* the target claimed it and could not do it */
};

/* A piece of a put or get. Whichever end claims it copies it. */
struct shm_job {
    uint64_t at_origin, at_target;
    uint64_t registration; /* the target's */
    uint32_t length;
    uint16_t opcode;
    _Atomic uint16_t state;
};

struct shm_side {
    /* About the ring that this side reads. */
    _Alignas(SHM_APART) _Atomic uint64_t head;
    _Alignas(SHM_APART) _Atomic uint32_t wake_types; /* ring the socket for these */
    _Atomic uint32_t wants_room;                     /* and when there is room in the other ring */
    _Atomic uint32_t closed;

    /* The jobs of which this side is the origin. */
    _Alignas(SHM_APART) _Atomic uint32_t posted, claimed;
    _Alignas(SHM_APART) struct shm_job jobs[SHM_JOBS];
    /* Where the target is about to copy. The kernel reads it from here, so we can still cancel. */
    struct iovec lent[SHM_BATCH];
};

_Static_assert(2 * sizeof(struct shm_side) <= SHM_CONTROL_SIZE, "the rings come after the sides");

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
};

#endif
