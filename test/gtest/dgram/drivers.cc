// The two drivers under faults: udp in network namespaces whose firewalls lose packets, and
// ud_verbs on the software adapter.
#include "common/network.h"
#include "sim/control.h"
#include "uct/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

namespace
{

// A command that drops the arriving packets that match, and counts them.
std::string drop(const std::string &match)
{
    return "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
           "add rule inet t c meta l4proto udp " +
           match + " counter drop'; ";
}

// Trains are cut up before they cross, as on a real wire.
std::string wire(int version, int host, int mtu)
{
    const std::string n = std::to_string(host);
    return "ip link set wire gso_max_segs 1 mtu " + std::to_string(mtu) +
           "; ip address add dev wire " +
           (version == 4 ? "192.0.2." + n + "/24; " : "2001:db8::" + n + "/64 nodad; ");
}

uint64_t number_after(const std::string &text, const std::string &label)
{
    return std::stoull(text.substr(text.find(label) + label.size()));
}

uint64_t described(const End &end, const std::string &name)
{
    return number_after(
        printed_by([&](FILE *stream) { end.link->transport->describe(end.link, stream); }),
        name + ": ");
}

struct Udp : NetworkTest {
    ScopedEnv env{"UCX_TLS=udp"};
};

// Answers each message with its word, until the other host is done.
void echo(const Channel &parent)
{
    Host host;
    parent.tell(bytes_of(host.address()));
    End &end = host.next_accepted();
    run_until(
        [&] {
            if (!end.inbox.empty()) {
                const Message &first = end.inbox.front();
                EXPECT_TRUE(same(numbered(1, first.data.size()).data, first.data));
                end.inbox.pop_front();
                end.send(numbered(2, 0));
            }
            return parent.has_message();
        },
        "the end");
}

void exchange(End &end, size_t size)
{
    end.send(numbered(1, size));
    end.expect(numbered(2, 0));
}

void await_failure(End &end)
{
    sleep_until([&] { return end.failure != UCS_OK; }, "the failure");
}

constexpr unsigned SENDERS = 200, MESSAGES = 12;

size_t size_of(uint64_t n)
{
    return n * 997 % 9000;
}

void send_from_many(const Channel &parent)
{
    const Address address = address_from(parent);
    std::list<Host> hosts(SENDERS);
    std::vector<End *> ends;
    for (Host &host : hosts)
        ends.push_back(&host.dial(address));
    for (uint64_t n = 0; n < MESSAGES; n++)
        for (End *end : ends)
            end->send(numbered(n, size_of(n)), End::Method(n % 3));
    uint64_t resent = 0;
    for (End *end : ends) {
        end->flush();
        resent += described(*end, "retransmissions");
    }
    parent.tell(bytes_of(resent));
}

void receive_from_many(const Channel &far)
{
    Host host;
    far.tell(bytes_of(host.address()));
    run_until([&] { return far.has_message(); }, "the senders to finish");
    uint64_t resent;
    memcpy(&resent, far.listen().data(), sizeof(resent));
    ASSERT_EQ(SENDERS, host.ends.size());
    for (End &end : host.ends) {
        ASSERT_EQ(MESSAGES, end.inbox.size());
        for (uint64_t n = 0; n < MESSAGES; n++)
            end.expect(numbered(n, size_of(n)));
    }
    // A full socket loses packets too.
    const uint64_t lost = number_after(shell("nft list ruleset"), "packets ") +
                          std::stoull(shell("awk 'NR == 2 { print $NF }' /proc/net/udp"));
    EXPECT_GT(resent, SENDERS);
    EXPECT_LE(resent, lost * 5 / 4);
}

TEST_F(Udp, TwoHundredSendersThroughAFirewallThatLosesAFifth)
{
    const std::string lose = drop("numgen random mod 100 < 20");
    const ScopedEnv family("WEFT_IP_FAMILY=ipv4");
    two_hosts({wire(4, 1, 1500) + lose, receive_from_many},
              {wire(4, 2, 1500) + lose, send_from_many});
}

TEST_F(Udp, PacketsFollowTheMtuOfTheRoute)
{
    for (const int version : {4, 6}) {
        auto near = [&](const Channel &far) {
            Host host;
            End &end = host.connect(address_from(far));
            exchange(end, 60000);
            EXPECT_EQ(version == 4 ? 8968U : 8952U, described(end, "mtu"));
            shell("ip link set wire mtu 1500");
            exchange(end, 60000);
            EXPECT_EQ(version == 4 ? 1472U : 1448U, described(end, "mtu"));
            // Told by the kernel, it does not have to learn from a dozen rounds of loss.
            EXPECT_LT(described(end, "retransmissions"), 50U);
        };
        two_hosts({wire(version, 1, 9000), near}, {wire(version, 2, 9000), echo});
    }
}

TEST_F(Udp, PacketsShrinkWhenLargeOnesVanish)
{
    auto near = [](const Channel &far) {
        Host host;
        End &end = host.connect(address_from(far));
        exchange(end, 60000);
        EXPECT_EQ(1472U, described(end, "mtu"));
    };
    two_hosts({wire(4, 1, 9000), near}, {wire(4, 2, 9000) + drop("ip length > 1500"), echo});
}

// A timeout would give another status. The simulation checks how soon the news comes.
void await_the_kill(const Channel &far)
{
    Host host;
    End &end = host.connect(address_from(far));
    exchange(end, 8);
    wakeups_in(0.6);
    EXPECT_EQ(UCS_OK, end.failure);
    far.tell();
    await_failure(end);
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, end.failure);
}

void kill_when_told(const Channel &other)
{
    Child victim(echo);
    other.tell(victim.listen());
    other.listen();
    victim.kill();
}

TEST_F(Udp, NoticesAKilledPeerByIcmp)
{
    for (const int version : {4, 6})
        two_hosts({wire(version, 1, 1500), await_the_kill},
                  {wire(version, 2, 1500), kill_when_told});
}

TEST_F(Udp, NeighbourTimesOutWhenCutOffButNotWhenStopped)
{
    auto near = [](const Channel &) {
        Child peer([](const Channel &parent) {
            const ScopedEnv quick_pulse("WEFT_PEER_TIMEOUT=4s");
            Host host;
            parent.tell(bytes_of(host.address()));
            sleep_until([] { return false; }, "ever");
        });
        Host host;
        End &end = host.connect(address_from(peer));
        host.shorten_peer_timeout(500);
        peer.pause();
        shell(drop(""));
        wakeups_in(2.5);
        EXPECT_EQ(UCS_OK, end.failure);
        peer.resume();
        await_failure(end);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, end.failure);
    };
    two_hosts({"", near}, {"", [](const Channel &) {}});
}

TEST_F(Udp, FullSocketHoldsTheSenderBack)
{
    auto near = [](const Channel &far) {
        Host host;
        End &end = host.connect(address_from(far));
        const int small = 4096;
        // Of all our descriptors, only the transport's socket has a send buffer that matters.
        for (int fd = 3; fd < 64; fd++)
            setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &small, sizeof(small));
        ASSERT_TRUE(end.try_send(numbered(1, 2 * MiB), End::LEND));
        sleep_until([&] { return !end.inbox.empty(); }, "the answer");
        EXPECT_EQ(0U, described(end, "retransmissions"));
    };
    const std::string slow = "tc qdisc add dev wire root tbf rate 200mbit burst 64kb limit 8mb";
    two_hosts({wire(4, 1, 1500) + slow, near}, {wire(4, 2, 1500), echo});
}

struct UdFaults : testing::TestWithParam<Transport> {
    void TearDown() override
    {
        weft_sim("clear");
    }

    static std::vector<Transport> row()
    {
        std::vector<Transport> rows;
        for (const Transport &row : transports(SIMULATED))
            if (strcmp(row.name, "ud_verbs") == 0)
                rows.push_back(row);
        return rows;
    }

    ScopedEnv env{GetParam().settings};
};

TEST_P(UdFaults, ResendsWhatTheAdapterDrops)
{
    Host sender, receiver;
    End &from = sender.connect(receiver.address()), &to = receiver.next_accepted();
    const long before = weft_sim("count of=drops");
    ASSERT_GE(weft_sim("drop type=ud rate=10%%"), 0);
    for (uint64_t n = 0; n < 200; n++)
        from.send(numbered(n, size_of(n) * 4), End::Method(n % 3));
    for (uint64_t n = 0; n < 200; n++)
        to.expect(numbered(n, size_of(n) * 4));
    EXPECT_GT(described(from, "retransmissions"), 0U);
    EXPECT_LE(described(from, "retransmissions"), uint64_t(weft_sim("count of=drops") - before));
}

TEST_P(UdFaults, LinksOutliveTheirQueuePairs)
{
    Host sender, receiver;
    End &from = sender.connect(receiver.address()), &to = receiver.next_accepted();
    for (uint64_t n = 0; n < 5; n++) {
        from.send(numbered(n, 60000));
        ASSERT_GE(weft_sim("kill type=ud"), 0);
        sleep_until([&] { return !to.inbox.empty(); }, "the message");
        to.expect(numbered(n, 60000));
    }
}

TEST_P(UdFaults, LinksOutliveAFailedSend)
{
    // It has to be noticed before probes have filled the send queue, which takes 30 s.
    const ScopedEnv timeout("WEFT_PEER_TIMEOUT=15s");
    Host sender, receiver;
    End &from = sender.connect(receiver.address()), &to = receiver.next_accepted();
    const long before = weft_sim("count of=faults");
    ASSERT_GE(weft_sim("fail type=ud count=1"), 0);
    from.send(numbered(1, 8));
    to.expect(numbered(1, 8));
    EXPECT_EQ(before + 1, weft_sim("count of=faults"));
}

// Senders that never poll, and so send no probes: each packet arrives when the test says.
struct RepostFaults : UdFaults {
    static constexpr unsigned PEERS = 24; // Each may send its first window, of 24 packets.

    void SetUp() override
    {
        // The usual limit gives a depth of 128.
        getrlimit(RLIMIT_MEMLOCK, &memlock);
        const rlimit usual = {std::min<rlim_t>(8 * MiB, memlock.rlim_max), memlock.rlim_max};
        setrlimit(RLIMIT_MEMLOCK, &usual);
        receiver = &hosts.emplace_back();
        for (unsigned i = 0; i < PEERS; i++) {
            senders.push_back(&hosts.emplace_back().connect(receiver->address()));
            receiver->next_accepted().on_message = [this](const Message &) { handler(); };
        }
        wait();
    }

    void TearDown() override
    {
        setrlimit(RLIMIT_MEMLOCK, &memlock);
    }

    void arrive()
    {
        End *sender = senders[arrived++ % PEERS];
        EXPECT_TRUE(sender->try_send(numbered(0, 8)));
        sender->host->arm();
        weft_sim("sync");
    }

    void wait()
    {
        weft_sim("sync");
        while (receiver->progress())
            continue;
    }

    const uct_dgram_counters &counters() const
    {
        return *reinterpret_cast<const uct_dgram *>(receiver->iface)->counters;
    }

    rlimit memlock;
    std::list<Host> hosts;
    Host *receiver = nullptr;
    std::vector<End *> senders;
    std::function<void()> handler;
    unsigned arrived = 0;
};

// `make compare-reposting` reads what this prints.
TEST_P(RepostFaults, BuffersGoBackBeforeABurstIsHandled)
{
    const long drops = weft_sim("count of=drops");
    unsigned handled = 0, backlog = 0;
    uint64_t batches = 0;
    handler = [&] {
        batches = counters().repost_batches;
        handled++;
        for (int i = 0; i < 2 && !backlog; i++) {
            arrive();
            backlog = weft_sim("count of=drops") == drops ? 0 : arrived - handled;
        }
    };
    arrive();
    while (!backlog) {
        const uint64_t before = counters().repost_batches;
        ASSERT_GT(receiver->progress(), 0U);
        EXPECT_LE(batches, before + 1);
        EXPECT_EQ(batches, counters().repost_batches) << "buffers went back after handling";
    }
    printf("packets before the first drop: %u\n", arrived - 1);
    EXPECT_GT(backlog, counters().capacity / 4096);
}

TEST_P(RepostFaults, ALonePacketRingsNoDoorbell)
{
    const uct_dgram_counters first = counters();
    unsigned handled = 0;
    handler = [&] { handled++; };
    while (arrived < 200) {
        const uint64_t batches = counters().repost_batches;
        arrive();
        receiver->progress();
        ASSERT_EQ(arrived, handled);
        ASSERT_EQ(batches, counters().repost_batches);
        wait();
    }
    EXPECT_LE(counters().repost_batches - first.repost_batches, arrived / 8);
}

INSTANTIATE_TEST_SUITE_P(, RepostFaults, testing::ValuesIn(UdFaults::row()), transport_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RepostFaults);
INSTANTIATE_TEST_SUITE_P(, UdFaults, testing::ValuesIn(UdFaults::row()), transport_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(UdFaults);

} // namespace
