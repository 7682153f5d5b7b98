/* A peer's packed IP addresses. They are only unpacked, never dialled. */
#include "fuzz.h"

#include "uct/ip.h"

static bool allow_loopback(struct uct_probe *probe, enum uct_transport_id id, const char *device)
{
    (void)probe, (void)id;
    return strcmp(device, "lo") == 0;
}

static void unusable(struct uct_probe *probe, enum uct_transport_id id, const char *device,
                     const char *reason)
{
    (void)probe, (void)id, (void)device, (void)reason;
    fuzz_check(false, "a loopback interface");
}

static const struct uct_ip *this_host(void)
{
    static const struct ucs_config config;
    static struct uct_ip ip;
    struct uct_probe probe = {.config = &config, .allows = allow_loopback, .unusable = unusable};

    if (!ip.locals && uct_ip_discover(&ip, &probe, UCT_TCP))
        ip.loopback_only = false; /* so that other hosts' addresses are not all dropped */
    return &ip;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    union uct_ip_address candidates[UCT_IP_CANDIDATES];
    const unsigned count = uct_ip_unpack(this_host(), data, size, candidates);
    char text[UCT_IP_TEXT];

    fuzz_check(count <= UCT_IP_CANDIDATES, "no more candidates than fit");
    for (unsigned i = 0; i < count; i++)
        fuzz_check(*uct_ip_format(&candidates[i], text) != '?', "an IPv4 or IPv6 address");
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    static const uint8_t more[] = {4, 198, 51, 100, 7, 16, 0x20, 1, 0xd, 0xb8, [21] = 1};
    size_t size = uct_ip_pack(this_host(), 4000, seed);

    if (index > 1)
        return 0;
    memcpy(seed + size, more, sizeof(more));
    return size + index * sizeof(more);
}
