/* Ports, their addresses, and the paths between them. */
#include "uct/ib/ib.h"

#include <arpa/inet.h>
#include <errno.h>

/* The first byte of a packed address, above its MTU. */
enum {
    MTU_BITS = 7,
    ROCE = 8,
    GLOBAL = 16,
    USUAL_PREFIX = 32 /* the GID's prefix is left out */
};

/* IPv4's on RoCE, and the default subnet's on InfiniBand. */
static const struct {
    size_t length;
    uint8_t bytes[12];
} usual_prefixes[] = {{8, {0xfe, 0x80}}, {12, {[10] = 0xff, 0xff}}};

static bool has_usual_prefix(const union ibv_gid *gid, bool roce)
{
    return memcmp(gid->raw, usual_prefixes[roce].bytes, usual_prefixes[roce].length) == 0;
}

/* Routable RoCE v2 first, and IPv4 before IPv6, since that is what sites configure. */
static int merit_of(const struct ibv_gid_entry *entry)
{
    const bool link_local = has_usual_prefix(&entry->gid, false);

    return 1 + 4 * (entry->gid_type == IBV_GID_TYPE_ROCE_V2) +
           2 * has_usual_prefix(&entry->gid, true) + !link_local;
}

static bool choose_gid(struct ib_device *device, unsigned first, unsigned end)
{
    static const union ibv_gid none;
    struct ibv_gid_entry entry;
    int best = 0;

    for (unsigned index = first; index < end; index++) {
        if (ibv_query_gid_ex(device->adapter->context, device->port, index, &entry, 0) != 0 ||
            memcmp(entry.gid.raw, none.raw, sizeof(none.raw)) == 0 || merit_of(&entry) <= best)
            continue;
        best = merit_of(&entry);
        device->gid_index = (uint8_t)index;
        device->address.gid = entry.gid;
    }
    return best != 0;
}

static double bandwidth_of(const struct ibv_port_attr *port)
{
    /* Both fields hold one bit: 1x, 4x, 8x, 12x, 2x; and SDR to NDR, in Gb/s for a lane. */
    static const double lanes[] = {1, 1, 4, 8, 12, 2, 1, 1, 1};
    static const double rates[] = {100, 2, 4, 8, 10, 13.6, 25, 50, 100};

    return lanes[ffs(port->active_width)] * rates[ffs(port->active_speed)] * 1e9 / 8;
}

static uint8_t setting_or(uint64_t setting, uint8_t otherwise)
{
    return setting == UCS_CONFIG_AUTO_VALUE ? otherwise : (uint8_t)setting;
}

const char *ib_port_query(struct ib_device *device, const struct ucs_config *config)
{
    struct ibv_port_attr port;
    const int error = ibv_query_port(device->adapter->context, device->port, &port);

    if (error)
        return strerror(error);
    if (port.state != IBV_PORT_ACTIVE)
        return "the port is not active";

    const bool roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    const bool chosen = config->gid_index != UCS_CONFIG_AUTO_VALUE;
    const unsigned first = setting_or(config->gid_index, 0);

    device->address = (struct ib_address){.lid = port.lid,
                                          .mtu = (uint8_t)port.active_mtu,
                                          .roce = roce,
                                          .global = roce || port.flags & IBV_QPF_GRH_REQUIRED};
    device->service_level = setting_or(config->service_level, 0);
    device->traffic_class = setting_or(config->traffic_class, 0);
    device->max_transfer = MIN(port.max_msg_sz, 1U << 30);
    device->bandwidth = bandwidth_of(&port);
    if (choose_gid(device, first,
                   chosen || !roce ? first + 1 : (unsigned)MIN(port.gid_tbl_len, 256)))
        return NULL;
    return chosen ? "the port has no GID at UCX_IB_GID_INDEX"
                  : "the port has no GID (give its network interface an address)";
}

/* The part of the GID that travels. */
static size_t gid_span(unsigned flags, size_t *first)
{
    *first = flags & USUAL_PREFIX ? usual_prefixes[!!(flags & ROCE)].length : 0;
    return (flags & (GLOBAL | ROCE) ? sizeof(union ibv_gid) : sizeof(uint64_t)) - *first;
}

size_t ib_address_pack(const struct ib_address *address, uint8_t packed[IB_ADDRESS_MAX])
{
    size_t first;

    packed[0] =
        (uint8_t)(address->mtu | (address->roce ? ROCE : 0) | (address->global ? GLOBAL : 0) |
                  (has_usual_prefix(&address->gid, address->roce) ? USUAL_PREFIX : 0));

    const size_t span = gid_span(packed[0], &first), lid = address->roce ? 0 : sizeof(uint16_t);

    memcpy(packed + 1, &address->lid, lid);
    memcpy(packed + 1 + lid, address->gid.raw + first, span);
    return 1 + lid + span;
}

size_t ib_address_unpack(struct ib_address *address, const uint8_t *packed, size_t length)
{
    size_t first;

    if (length == 0)
        return 0;
    *address = (struct ib_address){.mtu = packed[0] & MTU_BITS,
                                   .roce = packed[0] & ROCE,
                                   .global = packed[0] & (GLOBAL | ROCE)};

    const size_t span = gid_span(packed[0], &first), lid = address->roce ? 0 : sizeof(uint16_t);

    if (length < 1 + lid + span || address->mtu < IBV_MTU_256 || address->mtu > IBV_MTU_4096)
        return 0;
    memcpy(&address->lid, packed + 1, lid);
    memcpy(address->gid.raw, usual_prefixes[address->roce].bytes, first);
    memcpy(address->gid.raw + first, packed + 1 + lid, span);
    return 1 + lid + span;
}

bool ib_address_reaches(const struct ib_address *ours, const struct ib_address *theirs)
{
    if (ours->roce != theirs->roce || ours->global != theirs->global)
        return false;
    if (ours->roce)
        return has_usual_prefix(&ours->gid, true) == has_usual_prefix(&theirs->gid, true);
    return ours->gid.global.subnet_prefix == theirs->gid.global.subnet_prefix;
}

const char *ib_address_text(const struct ib_address *address, char text[UCT_NAME_MAX * 2])
{
    if (address->roce)
        return inet_ntop(AF_INET6, address->gid.raw, text, UCT_NAME_MAX * 2);
    snprintf(text, UCT_NAME_MAX * 2, "LID %u", address->lid);
    return text;
}

struct ibv_ah_attr ib_path_to(const struct ib_device *device, const struct ib_address *peer)
{
    struct ibv_ah_attr path = {.dlid = peer->lid,
                               .sl = device->service_level,
                               .is_global = peer->global,
                               .port_num = device->port};

    if (peer->global)
        path.grh = (struct ibv_global_route){.dgid = peer->gid,
                                             .sgid_index = device->gid_index,
                                             .hop_limit = 255,
                                             .traffic_class = device->traffic_class};
    return path;
}

int ib_ud_start(const struct ib_device *device, struct ibv_qp *qp, uint32_t qkey)
{
    static const struct {
        enum ibv_qp_state state;
        int mask;
    } steps[] = {{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
                 {IBV_QPS_RTR, 0},
                 {IBV_QPS_RTS, IBV_QP_SQ_PSN}};

    for (size_t i = 0; i < ucs_count_of(steps); i++) {
        struct ibv_qp_attr attr = {
            .qp_state = steps[i].state, .port_num = device->port, .qkey = qkey};

        if ((errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i].mask)) != 0)
            return -1;
    }
    return 0;
}
