#include "uct/ip.h"

#include "ucs/process.h"

#include <errno.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

/*
 * A packed address is the port, the stack, and then entries: a byte that gives the length of an IP
 * address, followed by it, or that length plus LOOPBACK_ENTRY, followed by nothing.
 */
enum {
    PACKED_HEAD = sizeof(uint16_t) + sizeof(uint32_t),
    LOOPBACK_ENTRY = 0x80,
    V4 = sizeof(struct in_addr),
    V6 = sizeof(struct in6_addr),
};

/* How likely an address is to lead here from another host. */
enum rank {
    ORDINARY,
    LONE,   /* a /32, as overlay networks add */
    BRIDGE, /* often only for this host's containers */
    LOOPBACK,
    LEFT_OUT,
    UNUSABLE
};

struct uct_ip_local {
    uint8_t bytes[V6], mask[V6];
    uint8_t length;
    enum rank rank;
    uint32_t megabits; /* 0 if unknown */
    size_t position;   /* in the kernel's list */
    char name[IFNAMSIZ];
};

static const void *bytes_of(const struct sockaddr *address, size_t length)
{
    return (const char *)address + (length == V4 ? offsetof(struct sockaddr_in, sin_addr)
                                                 : offsetof(struct sockaddr_in6, sin6_addr));
}

/* With no `bytes`, it is the loopback address. */
static union uct_ip_address make_address(const uint8_t *bytes, size_t length, uint16_t port)
{
    union uct_ip_address address = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};

    if (length == V4) {
        address.v4.sin_family = AF_INET;
        address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    } else {
        address.v6.sin6_addr = in6addr_loopback;
    }
    if (bytes)
        memcpy((void *)bytes_of(&address.any, length), bytes, length);
    return address;
}

static bool read_local(const struct ifaddrs *entry, struct uct_ip_local *local)
{
    const int family = entry->ifa_addr && entry->ifa_netmask ? entry->ifa_addr->sa_family : 0;

    if (family != AF_INET && family != AF_INET6)
        return false;
    *local = (struct uct_ip_local){.length = family == AF_INET ? V4 : V6, .rank = UNUSABLE};
    memcpy(local->bytes, bytes_of(entry->ifa_addr, local->length), local->length);
    memcpy(local->mask, bytes_of(entry->ifa_netmask, local->length), local->length);
    snprintf(local->name, sizeof(local->name), "%s", entry->ifa_name);
    /* A link-local address means nothing without the peer's own interface number. */
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(bytes_of(entry->ifa_addr, V6));
}

static bool is_usable(const struct ifaddrs *entry, const struct uct_ip_local *local,
                      uint64_t family)
{
    const union uct_ip_address loopback = make_address(NULL, local->length, 0);

    if (family == (local->length == V4 ? UCS_IP_V6 : UCS_IP_V4) || !(entry->ifa_flags & IFF_UP))
        return false;
    if (entry->ifa_flags & IFF_LOOPBACK)
        return memcmp(local->bytes, bytes_of(&loopback.any, local->length), local->length) == 0;
    return true;
}

static enum rank first_rank(const struct ifaddrs *entry, const struct uct_ip_local *local)
{
    if (entry->ifa_flags & IFF_LOOPBACK)
        return LOOPBACK;
    /* One without a carrier may be about to get it, as in a container that has just started. */
    if (!(entry->ifa_flags & IFF_RUNNING))
        return BRIDGE;
    return local->mask[local->length - 1] == UINT8_MAX ? LONE : ORDINARY;
}

/* Not through sysfs, which may show another network namespace. */
static void ask_driver(int fd, struct uct_ip_local *local)
{
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (void *)&driver};

    memcpy(request.ifr_name, local->name, IFNAMSIZ);
    if (ioctl(fd, SIOCETHTOOL, &request) != 0)
        return;
    if (strcmp(driver.driver, "bridge") == 0)
        local->rank = BRIDGE;
    /* These report a speed that they make up. */
    if (ucs_config_allows("bridge,veth,tun", driver.driver))
        return;
    request.ifr_data = (void *)&settings;
    if (ioctl(fd, SIOCETHTOOL, &request) == 0 && (int)ethtool_cmd_speed(&settings) > 0)
        local->megabits = ethtool_cmd_speed(&settings);
}

static int compare_locals(const void *left, const void *right)
{
    const struct uct_ip_local *a = left, *b = right;

    if (a->rank != b->rank)
        return (int)a->rank - (int)b->rank;
    if (a->megabits != b->megabits)
        return a->megabits > b->megabits ? -1 : 1;
    if (a->length != b->length)
        return a->length - b->length;
    return a->position < b->position ? -1 : 1;
}

static void rank_locals(struct uct_ip *ip)
{
    const char *first = NULL;
    bool choice = false;

    for (const struct uct_ip_local *local = ip->locals; local < ip->locals + ip->count; local++) {
        if (local->rank >= LOOPBACK)
            continue;
        first = first ? first : local->name;
        choice |= strcmp(first, local->name) != 0;
    }

    /* Some drivers take milliseconds to answer, so ask only if it matters. */
    const int fd = choice ? ucs_own_fd(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)) : -1;

    for (size_t i = 0; fd >= 0 && i < ip->count; i++)
        if (ip->locals[i].rank < BRIDGE)
            ask_driver(fd, &ip->locals[i]);
    ucs_close_fd(fd);
    qsort(ip->locals, ip->count, sizeof(*ip->locals), compare_locals);
}

static uint32_t stack_id(void)
{
    struct stat network = {0};

    stat("/proc/thread-self/ns/net", &network);
    return (uint32_t)(ucs_host_id() ^ network.st_ino);
}

/* Each interface is put to the probe only once, since the probe writes a note about it. */
static bool is_allowed(const struct uct_ip *ip, const struct uct_ip_local *local,
                       struct uct_probe *probe, enum uct_transport_id id)
{
    for (const struct uct_ip_local *twin = ip->locals; twin < local; twin++)
        if (twin->rank != UNUSABLE && strcmp(twin->name, local->name) == 0)
            return twin->rank != LEFT_OUT;
    return probe->allows(probe, id, local->name);
}

/* Returns whether any interface was usable, allowed or not. */
static bool collect(struct uct_ip *ip, const struct ifaddrs *list, struct uct_probe *probe,
                    enum uct_transport_id id)
{
    bool any = false;

    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
        struct uct_ip_local *local = &ip->locals[ip->count];

        if (!read_local(entry, local))
            continue;
        local->position = ip->count++;
        if (!is_usable(entry, local, probe->config->ip_family))
            continue;
        any = true;
        local->rank = is_allowed(ip, local, probe, id) ? first_rank(entry, local) : LEFT_OUT;
        ip->allowed += local->rank != LEFT_OUT;
    }
    return any;
}

bool uct_ip_discover(struct uct_ip *ip, struct uct_probe *probe, enum uct_transport_id id)
{
    struct ifaddrs *list = NULL;
    size_t entries = 1;

    *ip = (struct uct_ip){0};
    if (getifaddrs(&list) == 0) {
        for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
            entries++;
        ip->locals = malloc(entries * sizeof(*ip->locals));
    }
    if (!ip->locals)
        probe->unusable(probe, id, NULL, strerror(errno));
    else if (!collect(ip, list, probe, id))
        probe->unusable(probe, id, NULL,
                        "no interface is up and has an address that WEFT_IP_FAMILY allows");
    freeifaddrs(list);
    if (!ip->allowed) {
        uct_ip_release(ip);
        return false;
    }
    rank_locals(ip);
    memcpy(ip->name, ip->locals->name, IFNAMSIZ);
    ip->bandwidth = (ip->locals->megabits ? ip->locals->megabits : 10000) * 1e6 / 8;
    ip->loopback_only = ip->locals->rank == LOOPBACK;
    ip->stack = stack_id();
    return true;
}

void uct_ip_release(struct uct_ip *ip)
{
    free(ip->locals);
    ip->locals = NULL;
}

static bool has_family(const struct uct_ip *ip, size_t length)
{
    for (size_t i = 0; i < ip->allowed; i++)
        if (ip->locals[i].length == length)
            return true;
    return false;
}

int uct_ip_bind(const struct uct_ip *ip, int type, uint16_t *port)
{
    static const uint8_t wildcard[V6];
    const int v6_only = !has_family(ip, V4);
    union uct_ip_address address = ip->loopback_only
                                       ? make_address(NULL, ip->locals->length, 0)
                                       : make_address(wildcard, has_family(ip, V6) ? V6 : V4, 0);
    socklen_t length = uct_ip_length(&address);
    const int fd =
        ucs_own_fd(socket(address.any.sa_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

    if (fd < 0)
        return -1;
    if (address.any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, sizeof(v6_only));
    if (bind(fd, &address.any, length) != 0 || getsockname(fd, &address.any, &length) != 0) {
        ucs_close_fd(fd);
        return -1;
    }
    *port = ntohs(address.v4.sin_port);
    return fd;
}

size_t uct_ip_pack(const struct uct_ip *ip, uint16_t port, uint8_t packed[UCT_IP_PACKED_MAX])
{
    size_t length = PACKED_HEAD;

    memcpy(packed, &port, sizeof(port));
    memcpy(packed + sizeof(port), &ip->stack, sizeof(ip->stack));
    for (const struct uct_ip_local *local = ip->locals; local < ip->locals + ip->allowed; local++) {
        if (local->rank == LOOPBACK) {
            packed[length++] = LOOPBACK_ENTRY | local->length;
            break;
        }
        /* The last byte is kept for loopback. */
        if (length + 1 + local->length < UCT_IP_PACKED_MAX) {
            packed[length] = local->length;
            memcpy(packed + length + 1, local->bytes, local->length);
            length += 1 + local->length;
        }
    }
    return length;
}

enum prospect {
    CERTAIN,
    NEIGHBOUR,
    ROUTED,
    HOPELESS
};

static bool shares_subnet(const struct uct_ip_local *local, const uint8_t *bytes)
{
    for (size_t i = 0; i < local->length; i++)
        if ((local->bytes[i] ^ bytes[i]) & local->mask[i])
            return false;
    return true;
}

/* `bytes` is NULL for loopback. */
static enum prospect judge(const struct uct_ip *ip, const uint8_t *bytes, size_t length,
                           bool same_stack)
{
    enum prospect prospect = ROUTED;

    if (!has_family(ip, length) || (bytes ? ip->loopback_only : !same_stack))
        return HOPELESS;
    if (!bytes)
        return CERTAIN;
    for (const struct uct_ip_local *local = ip->locals; local < ip->locals + ip->count; local++) {
        if (local->length != length)
            continue;
        if (!same_stack && memcmp(local->bytes, bytes, length) == 0)
            return HOPELESS;
        if (local->rank == ORDINARY && shares_subnet(local, bytes))
            prospect = NEIGHBOUR;
    }
    return prospect;
}

unsigned uct_ip_unpack(const struct uct_ip *ip, const uint8_t *packed, size_t length,
                       union uct_ip_address candidates[UCT_IP_CANDIDATES])
{
    unsigned count = 0;
    uint32_t stack;
    uint16_t port;

    if (length < PACKED_HEAD || length > UCT_IP_PACKED_MAX)
        return 0;
    memcpy(&port, packed, sizeof(port));
    memcpy(&stack, packed + sizeof(port), sizeof(stack));
    for (enum prospect wanted = CERTAIN; wanted < HOPELESS; wanted++) {
        for (size_t at = PACKED_HEAD; at < length;) {
            const size_t size = packed[at] & ~LOOPBACK_ENTRY;
            const uint8_t *bytes = packed[at] & LOOPBACK_ENTRY ? NULL : packed + at + 1;

            at += 1 + (bytes ? size : 0);
            if ((size != V4 && size != V6) || at > length)
                return 0;
            if (count < UCT_IP_CANDIDATES && judge(ip, bytes, size, stack == ip->stack) == wanted)
                candidates[count++] = make_address(bytes, size, port);
        }
    }
    return count;
}

const char *uct_ip_format(const union uct_ip_address *address, char text[UCT_IP_TEXT])
{
    char host[INET6_ADDRSTRLEN] = "?";

    getnameinfo(&address->any, uct_ip_length(address), host, sizeof(host), NULL, 0, NI_NUMERICHOST);

    /* A socket that serves both families shows IPv4 addresses as ::ffff:a.b.c.d. */
    const char *shown = strncmp(host, "::ffff:", 7) == 0 && strchr(host, '.') ? host + 7 : host;

    snprintf(text, UCT_IP_TEXT, strchr(shown, ':') ? "[%s]:%u" : "%s:%u", shown,
             ntohs(address->v4.sin_port));
    return text;
}
