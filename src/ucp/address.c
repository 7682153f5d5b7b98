/* A worker's address, and the choice of a transport from it. */
#include "ucp/core.h"

#include <stdlib.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    HOST_NAME_KEPT = 20,
    READABLE_BYTES = 4096, /* MPICH 5 copies this much, whatever the length */
    CHECKED_FROM = offsetof(struct ucp_address, uid),
};

uint16_t ucp_checksum(const void *bytes, size_t skip, size_t length)
{
    const uint8_t *start = bytes;

    return (uint16_t)XXH64(start + skip, length - skip, XXH64(start, skip - sizeof(uint16_t), 0));
}

struct ucp_address *ucp_address_pack(const struct ucp_worker *worker, bool network_only)
{
    struct ucp_address *address = calloc(1, READABLE_BYTES);
    uint8_t *bytes = (uint8_t *)address;
    char host[HOST_NAME_MAX + 1] = "";

    if (!address)
        return NULL;
    gethostname(host, sizeof(host) - 1);

    const size_t name_length = MIN(strcspn(host, "."), HOST_NAME_KEPT);
    size_t length = sizeof(*address) + name_length;

    memcpy(address + 1, host, name_length);
    for (unsigned i = 0; i < worker->iface_count; i++) {
        const struct uct_iface *iface = worker->ifaces[i];
        const struct uct_domain *domain = iface->device->domain;
        const struct ucp_address_entry entry = {
            iface->transport->id | (domain ? UCP_ENTRY_HAS_DOMAIN : 0),
            iface->address_length + (domain ? sizeof(domain->id) : 0)};

        if ((network_only && uct_is_local(iface->transport->id)) ||
            length + sizeof(entry) + entry.length > UCP_ADDRESS_MAX)
            continue;

        uint8_t *next = mempcpy(bytes + length, &entry, sizeof(entry));

        if (domain)
            next = mempcpy(next, &domain->id, sizeof(domain->id));
        memcpy(next, iface->address, iface->address_length);
        length += sizeof(entry) + entry.length;
    }
    *address = (struct ucp_address){.magic = UCP_ADDRESS_MAGIC,
                                    .version = UCP_WIRE_VERSION,
                                    .name_length = (uint8_t)name_length,
                                    .length = (uint16_t)length,
                                    .uid = worker->host.uid,
                                    .secret = worker->secret,
                                    .pid = (uint32_t)getpid()};
    address->checksum = ucp_checksum(address, CHECKED_FROM, length);
    return address;
}

bool ucp_address_next(const struct ucp_address *address, size_t *cursor,
                      struct ucp_remote_iface *remote)
{
    const size_t start = *cursor ? *cursor : sizeof(*address) + address->name_length;
    const struct ucp_address_entry *entry = (const void *)((const uint8_t *)address + start);

    *cursor = start;
    if (start + sizeof(*entry) > address->length)
        return false;

    const size_t domain_size = entry->transport & UCP_ENTRY_HAS_DOMAIN ? sizeof(remote->domain) : 0;
    const unsigned transport = entry->transport & ~UCP_ENTRY_HAS_DOMAIN;

    if (transport >= UCT_TRANSPORTS || entry->length < domain_size ||
        start + sizeof(*entry) + entry->length > address->length)
        return false;
    *remote = (struct ucp_remote_iface){.transport = transport,
                                        .address = (const uint8_t *)(entry + 1) + domain_size,
                                        .length = entry->length - domain_size};
    memcpy(&remote->domain, entry + 1, domain_size);
    *cursor += sizeof(*entry) + entry->length;
    return true;
}

const char *ucp_address_fault(const struct ucp_address *address, size_t limit)
{
    struct ucp_remote_iface remote;
    size_t cursor = 0;

    if (!address || limit < sizeof(*address) || address->magic != UCP_ADDRESS_MAGIC)
        return "is not one of Weft's. Run every process of the job on Weft";
    if (address->version != UCP_WIRE_VERSION)
        return "comes from another release of Weft. Run one release throughout the job";
    if (address->length >= sizeof(*address) && address->length <= MIN(limit, UCP_ADDRESS_MAX) &&
        address->name_length <= HOST_NAME_KEPT &&
        address->checksum == ucp_checksum(address, CHECKED_FROM, address->length)) {
        while (ucp_address_next(address, &cursor, &remote))
            continue;
        if (cursor == address->length && address->uid)
            return NULL;
    }
    return "is damaged. Pass on all its bytes, unchanged";
}

ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr)
{
    const char *fault = ucp_address_fault(address, SIZE_MAX);

    if (fault)
        return ucs_fail(UCS_ERR_INVALID_ADDR, "a worker's address %s.", fault);
    if (attr->field_mask & UCP_WORKER_ADDRESS_ATTR_FIELD_UID)
        attr->worker_uid = address->uid;
    return UCS_OK;
}

const char *ucp_address_name(const struct ucp_address *address, char name[UCP_PEER_NAME_MAX])
{
    snprintf(name, UCP_PEER_NAME_MAX, "%.*s:%u", MIN(address->name_length, HOST_NAME_KEPT),
             (const char *)(address + 1), address->pid);
    return name;
}

/* Our second adapter prefers the peer's second, so that rails do not share a port. */
bool ucp_address_match(const struct ucp_worker *worker, const struct uct_iface *iface,
                       const struct ucp_address *address, struct ucp_remote_iface *remote)
{
    struct ucp_remote_iface candidate;
    unsigned rank = 0, their_rank = 0;
    bool found = false;

    for (unsigned i = 0; worker->ifaces[i] != iface; i++)
        rank += worker->ifaces[i]->transport == iface->transport;
    for (size_t cursor = 0; ucp_address_next(address, &cursor, &candidate);) {
        if (candidate.transport != iface->transport->id)
            continue;
        if ((their_rank++ == rank || !found) &&
            iface->transport->reaches(iface, candidate.address, candidate.length)) {
            *remote = candidate;
            found = true;
        }
    }
    return found;
}

unsigned ucp_address_choose(const struct ucp_worker *worker, const struct ucp_address *address,
                            unsigned first, struct ucp_remote_iface *remote)
{
    for (unsigned i = first; i < worker->iface_count; i++) {
        const struct uct_iface *iface = worker->ifaces[i];

        /* Our own address may be one for other hosts, which leaves self out. */
        if (iface->transport->id == UCT_SELF) {
            *remote = (struct ucp_remote_iface){.transport = UCT_SELF};
            if (address->uid == worker->host.uid)
                return i;
        } else if (iface->transport->send && ucp_address_match(worker, iface, address, remote)) {
            return i;
        }
    }
    return worker->iface_count;
}

const char *ucp_address_transports(const struct ucp_address *address, char *text, size_t size)
{
    struct ucp_remote_iface remote;
    unsigned listed = 1U << UCT_SELF;
    size_t length = 0;

    for (size_t cursor = 0; length < size && ucp_address_next(address, &cursor, &remote);) {
        if (!(listed & 1U << remote.transport))
            length += (size_t)snprintf(text + length, size - length, "%s%s", length ? ", " : "",
                                       uct_transport_names[remote.transport]);
        listed |= 1U << remote.transport;
    }
    return length ? text : "nothing that reaches another worker";
}

ucs_status_t ucp_address_check_reach(const struct ucp_worker *worker,
                                     const struct ucp_address *address)
{
    const struct ucs_config *config = &worker->context->config;
    char name[UCP_PEER_NAME_MAX], theirs[128], ours[128];
    struct ucp_remote_iface remote;

    if (ucp_address_choose(worker, address, 0, &remote) < worker->iface_count)
        return UCS_OK;
    return ucs_fail(UCS_ERR_UNREACHABLE,
                    "cannot reach %s: it offers %s, we offer %s (UCX_TLS=%s, UCX_NET_DEVICES=%s). "
                    "Add a shared transport to UCX_TLS, or a shared network to UCX_NET_DEVICES.",
                    ucp_address_name(address, name),
                    ucp_address_transports(address, theirs, sizeof(theirs)),
                    ucp_address_transports(worker->address, ours, sizeof(ours)), config->transports,
                    config->devices);
}
