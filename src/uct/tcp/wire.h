/* What tcp puts on the wire. Both supported processors are little-endian. */
#ifndef UCT_TCP_WIRE_H
#define UCT_TCP_WIRE_H

#include "uct/uct.h"

#define TCP_MAGIC "Weft"

enum {
    TCP_VERSION = 2,
    TCP_MAX_MESSAGE = 256 << 10,
    TCP_MAX_PLACED = 1 << 30,
};

/*
 * The listener speaks first. A dialler can then try several addresses at once, and still present
 * its hello only once, and only to the right worker.
 */
enum tcp_step {
    TCP_BANNER, /* the listener's uid, and whether it has room */
    TCP_HELLO,
    TCP_ANSWER, /* the host's verdict; frames follow */
    TCP_REDIAL, /* instead of an answer: the hello was too long in coming */
};

struct tcp_greeting {
    char magic[4];
    uint8_t version;
    uint8_t step;
    int16_t status;
    uint64_t uid;
    uint8_t hello[UCT_HELLO_SIZE];
};

enum tcp_kind {
    TCP_MESSAGE,
    TCP_PLACED,  /* from send_zc */
    TCP_PAGES,   /* from send_pages */
    TCP_FLUSH,   /* asks for a receipt, since the kernel may delay its own for 40 ms */
    TCP_RECEIPT, /* repeats the word of a TCP_FLUSH */
    TCP_RETURN,  /* the word counts further TCP_PAGES that have been read to their end */
};

/* The payload follows, padded to 8 bytes. */
struct tcp_frame {
    uint64_t word;
    uint32_t length;
    uint16_t type;
    uint16_t kind;
};

static inline size_t tcp_padding(size_t length)
{
    return -length % 8;
}

static inline size_t tcp_frame_size(size_t length)
{
    return sizeof(struct tcp_frame) + ucs_align_up(length, 8);
}

#endif
