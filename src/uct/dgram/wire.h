/*
 * What goes on the wire, little-endian. Each direction of a link is a stream of records, cut into
 * packets wherever the path's MTU demands. Offsets count bytes of that stream, so a lost part can
 * be cut again at another size. All lengths and offsets are multiples of 8.
 */
#ifndef UCT_DGRAM_WIRE_H
#define UCT_DGRAM_WIRE_H

#include "uct/uct.h"

enum {
    UCT_DGRAM_MAGIC = 0x02644657, /* the top byte is the version */
    UCT_DGRAM_MIN_PACKET = 512,
    UCT_DGRAM_MAX_TRAIN = 65408, /* bytes in one packet, or in a train: what one GSO call takes */
    UCT_DGRAM_MAX_RANGES = 56,   /* as many as fit in the smallest packet */
    UCT_DGRAM_MAX_MESSAGE = 64 << 10,
    UCT_DGRAM_MAX_PLACED = 1 << 30,
    UCT_DGRAM_SPAN = 4 << 20, /* how far a sender may run ahead of what has been delivered */
};

enum uct_dgram_kind {
    UCT_DGRAM_DATA = 1,
    UCT_DGRAM_ACK,
    UCT_DGRAM_CLOSE,   /* `offset` is where the stream ends */
    UCT_DGRAM_DIAL,    /* to token 0 */
    UCT_DGRAM_OFFER,   /* the answer, which gives a fresh token; a replayed dial gets no further */
    UCT_DGRAM_CONFIRM, /* presents the hello; any of the first three kinds accepts it */
    UCT_DGRAM_REFUSE,
};

enum uct_dgram_flag {
    UCT_DGRAM_ACK_NOW = 1,
    UCT_DGRAM_GAPS = 2,    /* more has arrived than this packet tells, so it proves no loss */
    UCT_DGRAM_HOLD = 4,    /* what is acknowledged may not be delivered yet */
    UCT_DGRAM_SHUFFLED = 8 /* packets have lately come out of order */
};

struct uct_dgram_header {
    uint64_t token;  /* names the receiver's link: a slot, and above it a random epoch */
    uint64_t serial; /* counts packets and never repeats; dates the 32-bit fields, which do wrap */
    uint32_t offset;
    uint32_t ack;    /* everything before this offset has arrived */
    uint32_t echo;   /* the highest serial that has arrived */
    uint16_t length; /* of the whole packet */
    uint8_t kind, flags;
};

/* Bytes that have arrived beyond a gap, counted from `ack`. */
struct uct_dgram_range {
    uint32_t start, end;
};

/* Names an iface. It begins every address. */
struct uct_dgram_identity {
    uint64_t place; /* of its worker's beacon */
    uint32_t instance;
} __attribute__((packed));

struct uct_dgram_greeting {
    uint32_t magic;
    struct uct_dgram_identity identity;
    uint64_t uid;       /* of the worker */
    uint32_t wanted;    /* the instance that the dialler expects to reach */
    uint32_t candidate; /* which of its paths it tried */
    uint32_t mtu;
    uint32_t capacity; /* bytes that the iface can receive between two polls */
};

struct uct_dgram_verdict {
    int32_t status;
    uint32_t candidate;
};

/* Every packet but DATA. */
struct uct_dgram_control {
    struct uct_dgram_header header;
    uint64_t sender; /* its token, so that even a link that is gone can be answered for */
    union {
        struct uct_dgram_range ranges[UCT_DGRAM_MAX_RANGES];
        struct uct_dgram_greeting greeting;
        struct uct_dgram_verdict verdict;
        uint8_t hello[UCT_HELLO_SIZE];
    };
};

/* Precedes each message in the stream. */
struct uct_dgram_record {
    uint64_t word;
    uint32_t length;
    uint16_t type;
    uint16_t placed; /* it came from send_zc */
};

enum {
    UCT_DGRAM_CONTROL_HEAD = offsetof(struct uct_dgram_control, ranges)
};

/* Whether a packet is aligned, whole, and consistent in itself. */
bool uct_dgram_well_formed(const void *packet, size_t length);

static inline unsigned uct_dgram_range_count(const struct uct_dgram_header *header)
{
    return header->kind == UCT_DGRAM_DATA
               ? 0
               : (header->length - UCT_DGRAM_CONTROL_HEAD) / sizeof(struct uct_dgram_range);
}

/* The number nearest to `near` that has these low bits. */
static inline uint64_t uct_dgram_widen(uint64_t near, uint32_t low)
{
    return near + (uint64_t)(int64_t)(int32_t)(low - (uint32_t)near);
}

#endif
