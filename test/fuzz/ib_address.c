/* The address of a peer's RDMA interface, as it comes in worker addresses and in greetings. */
#include "fuzz.h"

#include "uct/ib/greeter.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t packed[IB_ADDRESS_MAX];
    char text[2 * UCT_NAME_MAX];
    struct ib_address again;
    struct ib_peer peer;

    if (!ib_peer_unpack(&peer, data, size))
        return 0;

    const size_t length = ib_address_pack(&peer.port, packed);

    fuzz_check(size <= IB_IFACE_ADDRESS_MAX, "an address that a link has room for");
    fuzz_check(ib_address_unpack(&again, packed, length) == length && again.lid == peer.port.lid &&
                   again.mtu == peer.port.mtu && ib_address_reaches(&again, &peer.port) &&
                   memcmp(again.gid.raw, peer.port.gid.raw, sizeof(again.gid.raw)) == 0,
               "the same port after packing it again");
    fuzz_check(*ib_address_text(&peer.port, text), "a name for the port");
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    static const struct ib_address ports[] = {
        {.gid.raw = {0xfe, 0x80}, .lid = 7, .mtu = IBV_MTU_4096},
        {.gid.raw = {0xfe, 0xc0, [15] = 1}, .lid = 7, .mtu = IBV_MTU_2048, .global = true},
        {.gid.raw = {[10] = 0xff, 0xff, 192, 0, 2, 1}, .mtu = IBV_MTU_1024, .roce = true}};
    const size_t rest = 7; /* a QP number and a place */

    if (index >= ucs_count_of(ports))
        return 0;

    const size_t length = ib_address_pack(&ports[index], seed);

    memset(seed + length, 1, rest);
    return length + rest;
}
