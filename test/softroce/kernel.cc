// What only Soft-RoCE can show: its own count of packet sequence numbers, and its failed reads.
#include "common/network.h"
#include "ucp/fixture.h"

#include <map>
#include <regex>
#include <unistd.h>

namespace
{

using Psns = std::map<unsigned long, unsigned long>; // By queue pair.

// The pattern's groups are a queue pair's number and its PSN, in either order.
Psns read_psns(const std::string &text, const char *pattern, int number, int psn)
{
    const std::regex expression(pattern);
    Psns psns;
    for (std::sregex_iterator at(text.begin(), text.end(), expression), end; at != end; ++at)
        psns[std::stoul((*at)[number], nullptr, 0)] = std::stoul((*at)[psn], nullptr, 0);
    return psns;
}

// We are stopped for the two readings, so that no probe comes between them. That may be in the
// middle of posting one, so they get a few tries.
void expect_agreement(const char *after)
{
    Psns ours, kernels;
    for (int tries = 0; tries < 10 && (ours.empty() || ours != kernels); tries++) {
        progress_for(0.1);
        const std::string text =
            shell("us=" + std::to_string(getpid()) +
                  "; kill -STOP $us; text=$(set +e; $WEFT vfs dump $us;"
                  "rdma resource show qp type RC; kill -CONT $us); echo \"$text\"");
        ours = read_psns(text, R"(next_wqe_psn: (\w+)\s+qp_num: (\w+))", 2, 1);
        kernels = read_psns(text, R"(lqpn (\d+) .* sq-psn (\d+))", 1, 2);
    }
    EXPECT_FALSE(ours.empty());
    EXPECT_EQ(kernels, ours) << "after " << after;
}

using Psn = PairTest;

TEST_P(Psn, AgreesWithTheKernel)
{
    Bytes local = pattern(300 * KiB, 1), target = blank(local.size());
    Region region(*receiver, target.data(), target.size());
    exchange(*ep, *receiver);
    Remote remote(*ep, region.describe());
    const uint64_t one = 1;
    uint64_t old;

    for (size_t size : sizes_up_to(256 * KiB))
        exchange(*ep, *receiver, size);
    // Headers share the packets, so each length near a packet's end gets its turn.
    for (size_t size = KiB - 64; size <= KiB; size++)
        exchange(*ep, *receiver, size);
    expect_agreement("messages");
    for (auto *operation : {put, get}) {
        for (size_t size : sizes_up_to(256 * KiB))
            ASSERT_OK(operation(*ep, {local.data(), size}, remote.base, remote.key, {}).wait());
        ASSERT_OK(flush(*ep).wait());
        expect_agreement(operation == put ? "puts" : "gets");
    }
    ASSERT_OK(atomic(*ep, UCP_ATOMIC_OP_ADD, &one, 8, &old, remote.base, remote.key).wait());
    expect_agreement("an atomic");
}

struct Reads : PairTest {
    void TearDown() override
    {
        shell("for wire in wire0 wire1; do tc qdisc replace dev $wire root noqueue; done;"
              "nft flush ruleset");
        PairTest::TearDown();
    }
};

// The round trip outlasts the adapter's timeout, so the put is repeated, and its second ack comes
// in the middle of the read. If that has lost a packet too, Linux 6.12 abandons it.
TEST_P(Reads, AreWholeOnASlowWireThatLosesPackets)
{
    Bytes source = pattern(40 * KiB, 1), word = slice(source, 0, 8);
    Region region(*receiver, source.data(), source.size());
    exchange(*ep, *receiver);
    Remote remote(*ep, region.describe());

    shell("for wire in wire0 wire1; do tc qdisc replace dev $wire root netem delay 45ms loss 3%;"
          "done");
    for (int round = 0; round < 20; round++) {
        Bytes local = blank(source.size());
        Op &write = put(*ep, {word.data(), word.size()}, remote.base, remote.key);
        ASSERT_OK(get(*ep, {local.data(), local.size()}, remote.base, remote.key).wait());
        ASSERT_OK(write.wait());
        ASSERT_TRUE(same(source, local));
    }
}

// Linux 6.12 refuses to repeat a read if an empty write, such as a flush might use, came after it.
TEST_P(Reads, AreRepeatedAheadOfAFlush)
{
    Bytes source = pattern(512, 1), word = slice(source, 0, 8);
    Region region(*receiver, source.data(), source.size());
    exchange(*ep, *receiver);
    Remote remote(*ep, region.describe());

    // Opcode 16 is the whole answer to a read. Three of every four are lost.
    shell("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; };"
          "add rule ip t c udp dport 4791 @th,64,8 16 numgen inc mod 4 < 3 drop'");
    for (int round = 0; round < 5; round++) {
        Bytes local = blank(source.size());
        Op &read = get(*ep, {local.data(), local.size()}, remote.base, remote.key);
        progress_for(0.001);
        ASSERT_OK(put(*ep, {word.data(), word.size()}, remote.base, remote.key).wait());
        ASSERT_OK(flush(*ep).wait());
        ASSERT_OK(read.wait());
        ASSERT_TRUE(same(source, local));
    }
}

const Transport RC = {"rc_verbs", "rc_verbs",
                      "UCX_TLS=rc_verbs UCX_NET_DEVICES=rxe0:1 UCX_ATOMIC_MODE=device", ONE_SIDED};
INSTANTIATE_TEST_SUITE_P(, Psn, testing::Values(RC), transport_name);
INSTANTIATE_TEST_SUITE_P(, Reads, testing::Values(RC), transport_name);

} // namespace
