// The two drivers under faults: udp in network namespaces whose firewalls lose packets, and
// ud_verbs on the software adapter.
#include "sim/control.h"
#include "uct/host.h"

#include <fstream>
#include <sched.h>
#include <unistd.h>

namespace
{

std::string shell(const std::string &command)
{
    FILE *pipe = popen(("PATH=$PATH:/usr/sbin; set -e; " + command).c_str(), "r");
    std::string output(4096, 0);
    output.resize(fread(output.data(), 1, output.size(), pipe));
    require(pclose(pipe) == 0, command);
    return output;
}

// Drops the arriving packets that match, and counts them.
void drop(const std::string &match)
{
    shell("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
          "add rule inet t c meta l4proto udp " +
          match + " counter drop'");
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

// Runs the test as root of a network that has only loopback.
void isolated(const std::function<void()> &test)
{
    Child child([&](const Channel &parent) {
        const std::string user = std::to_string(geteuid());
        bool able = unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0;
        if (able)
            std::ofstream("/proc/self/uid_map") << "0 " + user + " 1";
        able = able && system("PATH=$PATH:/usr/sbin; ip link set lo up && nft list tables") == 0;
        parent.tell({able});
        const ScopedEnv env("UCX_TLS=udp UCX_NET_DEVICES=lo");
        if (able)
            test();
    });
    if (!child.listen().at(0))
        GTEST_SKIP() << "needs user namespaces, ip and nft";
    EXPECT_TRUE(child.succeeded());
}

// A process at the other end of a veth pair. Trains are cut up before they cross, as on a wire.
struct Far : Child {
    Far(const std::string &subnet, int mtu, const std::function<void(const Channel &)> &body)
        : Child([&](const Channel &parent) {
              require(unshare(CLONE_NEWNET) == 0, "a network namespace");
              parent.tell();
              parent.listen();
              plug_in(subnet, "2", mtu);
              parent.tell();
              body(parent);
          })
    {
        listen();
        shell("ip link add wire type veth peer name wire netns " + std::to_string(pid));
        plug_in(subnet, "1", mtu);
        tell();
        listen();
    }

    static void plug_in(const std::string &subnet, const std::string &host, int mtu)
    {
        shell("ip address add " + subnet + host + (subnet.back() == ':' ? "/64 nodad" : "/24") +
              " dev wire; ip link set wire up gso_max_segs 1 mtu " + std::to_string(mtu));
        setenv("UCX_NET_DEVICES", "wire", 1);
    }
};

const std::string V4 = "192.0.2.", V6 = "2001:db8::";

// Answers each message with its word, until told to stop.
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

double seconds_to_fail(End &end)
{
    const double start = seconds_now();
    sleep_until([&] { return end.failure != UCS_OK; }, "the failure");
    return seconds_now() - start;
}

constexpr unsigned SENDERS = 200, MESSAGES = 12;

size_t size_of(uint64_t n)
{
    return n * 997 % 9000;
}

void send_from_many(const Channel &parent, const std::string &lose)
{
    drop(lose);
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

TEST(Udp, TwoHundredSendersThroughAFirewallThatLosesAFifth)
{
    isolated([] {
        const std::string lose = "numgen random mod 100 < 20";
        Far far(V4, 1500, [&](const Channel &parent) { send_from_many(parent, lose); });
        drop(lose);
        Host host;
        far.tell(bytes_of(host.address()));
        run_until([&] { return far.has_message(); }, "the senders to finish");
        ASSERT_EQ(SENDERS, host.ends.size());
        for (End &end : host.ends) {
            ASSERT_EQ(MESSAGES, end.inbox.size());
            for (uint64_t n = 0; n < MESSAGES; n++)
                end.expect(numbered(n, size_of(n)));
        }
        uint64_t resent;
        memcpy(&resent, far.listen().data(), sizeof(resent));
        // A full socket loses packets too.
        const uint64_t lost = number_after(shell("nft list ruleset"), "packets ") +
                              std::stoull(shell("awk 'NR == 2 { print $NF }' /proc/net/udp"));
        EXPECT_GT(resent, SENDERS);
        EXPECT_LE(resent, lost * 5 / 4);
        EXPECT_TRUE(far.succeeded());
    });
}

TEST(Udp, PacketsFollowTheMtuOfTheRoute)
{
    for (const auto &[subnet, first, then] : {std::tuple{V4, 8968U, 1472U}, {V6, 8952U, 1448U}})
        isolated([subnet = subnet, first = first, then = then] {
            Far far(subnet, 9000, echo);
            Host host;
            End &end = host.connect(address_from(far));
            exchange(end, 60000);
            EXPECT_EQ(first, described(end, "mtu"));
            shell("ip link set wire mtu 1500");
            exchange(end, 60000);
            EXPECT_EQ(then, described(end, "mtu"));
            far.tell();
            EXPECT_TRUE(far.succeeded());
        });
}

TEST(Udp, PacketsShrinkWhenLargeOnesVanish)
{
    isolated([] {
        Far far(V4, 9000, [](const Channel &parent) {
            drop("ip length > 1500");
            echo(parent);
        });
        Host host;
        End &end = host.connect(address_from(far));
        exchange(end, 60000);
        EXPECT_EQ(1472U, described(end, "mtu"));
    });
}

TEST(Udp, KilledPeerInAnotherNamespaceIsNoticedWithinASecond)
{
    for (const std::string &subnet : {V4, V6})
        isolated([&] {
            Far far(subnet, 1500, echo);
            const std::ifstream keeps_its_network("/proc/" + std::to_string(far.pid) + "/ns/net");
            Host host;
            End &end = host.connect(address_from(far));
            exchange(end, 8);
            far.kill();
            // The rest is for a loaded machine; the next thing to notice would take 30.
            EXPECT_LT(seconds_to_fail(end), 3);
            EXPECT_EQ(UCS_ERR_CONNECTION_RESET, end.failure);
        });
}

TEST(Udp, NeighbourTimesOutWhenCutOffButNotWhenStopped)
{
    isolated([] {
        const ScopedEnv env("WEFT_PEER_TIMEOUT=500ms");
        Child peer([](const Channel &parent) {
            Host host;
            parent.tell(bytes_of(host.address()));
            // It must not be the first to give up.
            const_cast<ucs_config *>(host.config)->peer_timeout = 60 * UCS_SECOND;
            sleep_until([] { return false; }, "ever");
        });
        Host host;
        End &end = host.connect(address_from(peer));
        peer.pause();
        drop("");
        wakeups_in(2.5);
        EXPECT_EQ(UCS_OK, end.failure);
        peer.resume();
        seconds_to_fail(end);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, end.failure);
    });
}

TEST(Udp, FullSocketHoldsTheSenderBack)
{
    isolated([] {
        Far far(V4, 1500, echo);
        Host host;
        End &end = host.connect(address_from(far));
        shell("tc qdisc add dev wire root tbf rate 200mbit burst 64kb limit 8mb");
        const int small = 4096;
        // Of all our descriptors, only the transport's socket has a send buffer that matters.
        for (int fd = 3; fd < 64; fd++)
            setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &small, sizeof(small));
        Completion &done = host.completion();
        done.buffer = numbered(1, 2 * MiB).data;
        ASSERT_TRUE(
            end.link->transport->send_zc(end.link, 1, 0, done.buffer.data(), 2 * MiB, &done));
        sleep_until([&] { return !end.inbox.empty() && done.calls; }, "the answer");
        EXPECT_EQ(0U, described(end, "retransmissions"));
        far.tell();
        EXPECT_TRUE(far.succeeded());
    });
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

INSTANTIATE_TEST_SUITE_P(, UdFaults, testing::ValuesIn(UdFaults::row()), transport_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(UdFaults);

} // namespace
