/* What workers tell each other. Fields are little-endian, as both supported processors are. */
#ifndef UCP_WIRE_H
#define UCP_WIRE_H

#include "uct/uct.h"

#pragma GCC visibility push(hidden)

enum {
    UCP_WIRE_VERSION = 2,
    UCP_ADDRESS_MAGIC = 0xa7f7,
    UCP_HELLO_MAGIC = 0x48f7,
    UCP_RKEY_MAGIC = 0x4bf7,
    UCP_GREETING_MAGIC = 0x47f7,
    UCP_ADDRESS_MAX = 1024,
    UCP_AM_HEADER_MAX = 8192,
    UCP_KEYS_MAX = 16,
};

/* Each message has a type, a word and a payload. */
enum ucp_message {
    /* These concern the application, and wait in order while it is away. */
    UCP_MSG_TAG,       /* tag; data */
    UCP_MSG_TAG_OFFER, /* tag; ucp_offer */
    UCP_MSG_AM,        /* ucp_am_word; header padded to 8, data */
    UCP_MSG_AM_OFFER,  /* ucp_am_word; header padded to 8, ucp_offer */
    UCP_MSG_STREAM,    /* nothing; data */
    UCP_MSG_LONG,      /* the word of a message too long for the link; ucp_long */
    UCP_MSG_LONG_PART, /* nothing; its next bytes */
    UCP_MSG_BYE,       /* ucp_bye */

    /* These the background thread handles too. */
    UCP_MSG_FIRST_URGENT,
    UCP_MSG_PULL = UCP_MSG_FIRST_URGENT, /* an offer's id; ucp_pull */
    UCP_MSG_DATA,                        /* id; the next bytes */
    UCP_MSG_DONE,                        /* id; a status in one byte, or nothing for UCS_OK */
    UCP_MSG_PUT,                         /* region; address, data */
    UCP_MSG_GET,                         /* region; ucp_get */
    UCP_MSG_ATOMIC,                      /* region; ucp_atomic */
    UCP_MSG_FLUSH,                       /* id; nothing */
    UCP_MSG_INTRO,                       /* nothing; the dialler's address */
    UCP_MSG_MOVE,                        /* asks the peer to give up the link that it dialled */
    UCP_MSG_RETIRED,                     /* the last message on the link given up */
    UCP_MSG_MOVED,                       /* and the first on the other */
    UCP_MSG_END,                         /* nothing; the last on a link that cannot be salvaged */
    UCP_MSG_HELP,                        /* the attempt in force; asks for a failover */
    UCP_MSG_RESUME,                      /* ucp_resume_word; uct_receipts */
    UCP_MESSAGES
};

_Static_assert((int)UCP_MESSAGES <= (int)UCT_TYPES, "transports carry only so many types");

enum ucp_bye {
    UCP_BYE_CLOSED,
    UCP_BYE_LEAVING, /* the whole worker is going */
    UCP_BYE_FORCED
};

struct ucp_packed_key {
    uint64_t domain;
    uint8_t key[UCT_KEY_SIZE];
};

/* In UCP_MSG_DONE for an offer: success, and the receiver would like to pull the next. */
#define UCP_DONE_WOULD_PULL UCS_INPROGRESS

/* The start of a rendezvous. Followed by the keys or, for a short synchronous send, the data. */
struct ucp_offer {
    uint64_t id, length, address;
    uint32_t key_count;
    uint16_t has_data;
    uint16_t is_attended; /* a pull is answered promptly even if the application computes */
};

struct ucp_pull {
    uint64_t id;       /* to send the data to */
    uint64_t in_place; /* its buffer is contiguous, so send_zc may be used */
};

union ucp_am_word {
    uint64_t word;
    struct {
        uint16_t id, wants_reply;
        uint32_t header_length;
    };
};

union ucp_resume_word {
    uint64_t word;
    struct {
        uint32_t attempt; /* counts the links that the leader has proposed */
        uint32_t settled; /* the last attempt that it knows to have succeeded */
    };
};

struct ucp_long {
    uint64_t type, length;
};

struct ucp_get {
    uint64_t address, length, id;
};

struct ucp_atomic {
    uint64_t address, operand, compare;
    uint64_t id; /* 0 if the old value is not wanted */
    uint32_t opcode, size;
};

/* Followed by the host's name, then by one ucp_address_entry and its bytes for each iface. */
struct __attribute__((packed)) ucp_address {
    uint16_t magic;
    uint8_t version, name_length;
    uint16_t length, checksum;
    uint64_t uid, secret;
    uint32_t pid;
};

struct ucp_address_entry {
    uint8_t transport; /* UCP_ENTRY_HAS_DOMAIN: the domain's id comes before the bytes */
    uint8_t length;
};

enum {
    UCP_ENTRY_HAS_DOMAIN = 0x80
};

enum ucp_link_role {
    UCP_LINK_MESSAGES,
    UCP_LINK_BULK,
    UCP_LINK_RESCUE, /* may come to replace the one for messages */
    UCP_LINK_SCOUT,  /* only tries a path, and is refused with UCS_ERR_ALREADY_EXISTS */
    UCP_LINK_RETIRED /* never on the wire */
};

/* Keeps the pairs that a listener makes apart from those that are counted. */
#define UCP_PAIR_OF_LISTENER (1U << 31)

struct ucp_hello {
    uint16_t magic;
    uint8_t version, role;
    uint32_t pair;   /* which of the endpoints between the two workers */
    uint64_t secret; /* from the address that was dialled */
    uint64_t uid;    /* the dialler's */
    uint64_t domain; /* likewise */
};

_Static_assert(sizeof(struct ucp_hello) == UCT_HELLO_SIZE, "transports carry it whole");

/* Followed by its keys. */
struct ucp_packed_rkey {
    uint16_t magic;
    uint8_t version, key_count;
    uint16_t checksum;
    uint8_t access, unused;
    uint32_t context;
    int32_t pid; /* with `host`, `inode` and `fd`, leads to memory that we allocated */
    uint64_t region, address, length;
    uint64_t host, inode;
    int32_t fd, padding;
};

/* What a client and a listener send each other, once, followed by the sender's address. */
struct ucp_greeting {
    uint16_t magic;
    uint8_t version;
    int8_t status;
    uint32_t pair;
    uint64_t client_id;
    uint32_t has_client_id, address_length;
};

/* Tells a damaged address or key from a whole one. `skip` is where the checksum itself ends. */
uint16_t ucp_checksum(const void *bytes, size_t skip, size_t length);

#pragma GCC visibility pop

#endif
