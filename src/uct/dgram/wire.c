#include "uct/dgram/wire.h"

_Static_assert(sizeof(struct uct_dgram_control) <= UCT_DGRAM_MIN_PACKET, "fits every path");
_Static_assert(sizeof(struct uct_dgram_header) == 32 && sizeof(struct uct_dgram_greeting) == 40 &&
                   sizeof(struct uct_dgram_record) == 16,
               "no padding goes on the wire");

static bool ranges_ascend(const struct uct_dgram_control *ack)
{
    const unsigned count = uct_dgram_range_count(&ack->header);
    uint32_t previous = 0;

    if (count > UCT_DGRAM_MAX_RANGES)
        return false;
    for (unsigned i = 0; i < count; i++) {
        if (ack->ranges[i].start <= previous || ack->ranges[i].end <= ack->ranges[i].start)
            return false;
        previous = ack->ranges[i].end;
    }
    return previous <= UCT_DGRAM_SPAN;
}

bool uct_dgram_well_formed(const void *packet, size_t length)
{
    const struct uct_dgram_header *header = packet;
    const struct uct_dgram_control *control = packet;
    const size_t body = length - UCT_DGRAM_CONTROL_HEAD;

    if (length < UCT_DGRAM_CONTROL_HEAD || ((uintptr_t)packet | length) % 8 != 0 ||
        header->length != length || (header->offset | header->ack) % 8 != 0)
        return false;
    switch (header->kind) {
    case UCT_DGRAM_DATA:
        return true;
    case UCT_DGRAM_ACK:
    case UCT_DGRAM_CLOSE:
        return ranges_ascend(control);
    case UCT_DGRAM_DIAL:
    case UCT_DGRAM_OFFER:
        return body == sizeof(control->greeting) && control->greeting.magic == UCT_DGRAM_MAGIC &&
               control->greeting.mtu >= UCT_DGRAM_MIN_PACKET;
    case UCT_DGRAM_CONFIRM:
        return body == sizeof(control->hello);
    case UCT_DGRAM_REFUSE:
        return body == sizeof(control->verdict) && control->verdict.status < UCS_OK &&
               control->verdict.status > UCS_ERR_LAST;
    default:
        return false;
    }
}
