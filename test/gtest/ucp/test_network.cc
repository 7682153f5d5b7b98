// Two hosts with default settings, and a wire between them that fails.
#include "common/network.h"
#include "ucp/fixture.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

namespace
{

constexpr size_t TRANSFER = 64 * MiB;

// It becomes inaccessible when its operation ends, so that any later use is a crash.
class Guarded
{
public:
    Guarded()
        : memory(mmap(nullptr, TRANSFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0))
    {
        require(memory != MAP_FAILED, "memory");
    }

    Op &seal_after(Op &op) const
    {
        op.then([memory = memory] { mprotect(memory, TRANSFER, PROT_NONE); });
        return op;
    }

    bool has_begun_to_fill() const
    {
        unsigned char resident = 0;
        return mincore(memory, 1, &resident) == 0 && resident != 0;
    }

    void *memory;
};

// Resets this process's own connections to the first host.
void reset_connections()
{
    for (int fd = 0; fd < 256; fd++) {
        sockaddr_in peer = {};
        socklen_t length = sizeof(peer);
        const sockaddr nowhere = {AF_UNSPEC, {}};
        if (getpeername(fd, reinterpret_cast<sockaddr *>(&peer), &length) == 0 &&
            peer.sin_family == AF_INET && peer.sin_addr.s_addr == inet_addr("10.0.0.1"))
            require(connect(fd, &nowhere, sizeof(nowhere)) == 0, "a reset");
    }
}

class Network : public NetworkTest
{
protected:
    // Each host sends to the other. Only the second receives, and calls `fault` in mid-transfer.
    static void survive(const std::function<void()> &fault)
    {
        auto host = [](const std::function<void()> &action) {
            return [action](const Channel &other) {
                Node node, neighbour;
                other.tell(node.address());
                Endpoint &ep = node.connect(other.listen(), HANDLED);
                Endpoint &local = neighbour.connect(node, HANDLED);
                send_pattern(ep, 8, 1);
                recv_pattern(node, 8, 1);
                EXPECT_EQ(std::vector<std::string>{"tcp"}, ep.transports());

                Guarded out, in;
                Op &send = out.seal_after(tag_send(ep, {out.memory, TRANSFER}, 2));
                if (action) {
                    Op &receive = in.seal_after(tag_recv(node, {in.memory, TRANSFER}, 2));
                    progress_until([&] { return in.has_begun_to_fill(); }, "the transfer");
                    action();
                    EXPECT_NE(UCS_OK, receive.wait());
                }
                EXPECT_NE(UCS_OK, ep.wait_for_error());
                EXPECT_NE(UCS_OK, send.wait());
                exchange(local, node, MiB);
                settle();
                EXPECT_EQ(1, ep.errors);
                EXPECT_EQ(0, local.errors);
            };
        };
        // So slow that the transfers cannot finish first. Both hosts also have one bridge address.
        const std::string common = "tc qdisc add dev wire root tbf rate 10mbit burst 32k limit 64k;"
                                   "ip link add name docker0 up type bridge;"
                                   "ip address add 172.17.0.1/16 dev docker0;";
        ScopedEnv settings("WEFT_PEER_TIMEOUT=1s WEFT_IP_FAMILY=ipv4");
        two_hosts({common + FIRST_ADDRESS, host(nullptr)}, {common + SECOND_ADDRESS, host(fault)});
    }
};

TEST_F(Network, CutWireEndsOnlyItsOwnTransfers)
{
    survive([] { shell("ip link set wire down"); });
}

TEST_F(Network, ResetEndsOnlyItsOwnTransfers)
{
    survive(reset_connections);
}

class UnusedEndpoints : public NetworkTest
{
protected:
    // Several endpoints to one peer, which is stopped for a while before `fault` is done.
    static void notice(Kernel kernel, const char *timeout,
                       const std::function<void(Child &)> &fault)
    {
        auto near = [](const Channel &far) {
            Node node;
            const Bytes address = far.listen();
            const size_t descriptors = open_descriptors();
            std::vector<Endpoint *> eps(20);
            for (Endpoint *&ep : eps)
                ep = &node.connect(address, HANDLED);
            hear(far);
            progress_until([&] { return open_descriptors() == descriptors; }, "no socket");
            EXPECT_EQ(std::string::npos, published_counters().find("last_error"));
            stderr_of([&] {
                for (const Endpoint *ep : eps)
                    EXPECT_EQ(0, ep->errors);
                far.tell();
                for (const Endpoint *ep : eps)
                    ep->wait_for_error();
            });
            far.tell();
        };
        auto far = [&](const Channel &other) {
            Child peer([](const Channel &parent) {
                const Node node;
                parent.tell(node.address());
                parent.listen();
            });
            other.tell(peer.listen());
            peer.pause();
            usleep(1200000);
            peer.resume();
            other.tell();
            other.listen();
            fault(peer);
            other.listen();
        };
        const ScopedEnv env(std::string("WEFT_PEER_TIMEOUT=") + timeout);
        two_hosts({FIRST_ADDRESS, near}, {SECOND_ADDRESS, far}, kernel);
    }
};

TEST_F(UnusedEndpoints, NoticeADeathOnAnotherHost)
{
    notice(OWN_KERNEL, "2s", [](Child &peer) { peer.kill(); });
}

TEST_F(UnusedEndpoints, NoticeACutWire)
{
    notice(OWN_KERNEL, "2s", [](Child &) { shell("ip link set wire down"); });
}

TEST_F(UnusedEndpoints, NoticeADeathInAnotherContainerWithoutCalling)
{
    notice(SHARED_KERNEL, "1000s", [](Child &peer) { peer.kill(); });
}

void run_out_of_descriptors_for_a_second()
{
    rlimit limit;
    require(getrlimit(RLIMIT_NOFILE, &limit) == 0, "the limit");
    const rlimit lower = {128, limit.rlim_max};
    stderr_of([&] {
        std::vector<int> hoard;
        require(setrlimit(RLIMIT_NOFILE, &lower) == 0, "a lower limit");
        for (int fd; (fd = dup(STDERR_FILENO)) >= 0;)
            hoard.push_back(fd);
        progress_for(1);
        for (const int fd : hoard)
            close(fd);
    });
}

TEST_F(UnusedEndpoints, OutlastALackOfDescriptorsOnEitherSide)
{
    auto host = [](bool runs_out) {
        return [=](const Channel &other) {
            Node node;
            other.tell(node.address());
            Endpoint &ep = node.connect(other.listen(), HANDLED);
            if (runs_out)
                run_out_of_descriptors_for_a_second();
            other.tell();
            hear(other);
            EXPECT_EQ(0, ep.errors);
            send_pattern(ep, 8, 1);
            recv_pattern(node, 8, 1);
            other.tell();
            hear(other);
        };
    };
    two_hosts({FIRST_ADDRESS, host(true)}, {SECOND_ADDRESS, host(false)});
}

class StaleAddress : public NetworkTest
{
};

// Such a server takes the call and says nothing, as the kernel of a stopped peer does.
TEST_F(StaleAddress, FailsThoughAnotherServerHasItsPort)
{
    auto host = [](const Channel &) {
        const ScopedEnv env("UCX_NET_DEVICES=lo WEFT_IP_FAMILY=ipv4");
        Node node;
        shell("echo 61000 61000 >/proc/sys/net/ipv4/ip_local_port_range");
        const Bytes stale = Node().address();
        shell("echo 62000 63000 >/proc/sys/net/ipv4/ip_local_port_range");
        const sockaddr_in port = {AF_INET, htons(61000), {htonl(INADDR_LOOPBACK)}, {}};
        const int server = socket(AF_INET, SOCK_STREAM, 0);
        require(bind(server, reinterpret_cast<const sockaddr *>(&port), sizeof(port)) == 0 &&
                    listen(server, 1) == 0,
                "a server");
        const std::string log = stderr_of(
            [&] { EXPECT_LT(tag_send_sync(node.connect(stale), NOTHING, 1).wait(), UCS_OK); });
        EXPECT_TRUE(one_line(log, "another program"));
        close(server);
    };
    two_hosts({FIRST_ADDRESS, host}, {SECOND_ADDRESS, [](const Channel &) {}});
}

// Over udp no kernel answers for the peer, so its background thread has to.
class UdpNetwork : public NetworkTest
{
protected:
    static void outlast_computing(unsigned seconds, const std::string &settings)
    {
        auto host = [seconds](bool computes) {
            return [=](const Channel &other) {
                Node node;
                other.tell(node.address());
                Endpoint &ep = node.connect(other.listen(), HANDLED);
                for (unsigned round = 0; round < 2; round++) {
                    send_pattern(ep, 100, round);
                    if (computes && round == 1)
                        sleep(seconds);
                    for (unsigned i = 0; !computes && round == 1 && i < seconds; i++)
                        progress_for(1);
                    recv_pattern(node, 100, round);
                }
                EXPECT_EQ(0, ep.errors);
                other.tell();
                hear(other);
            };
        };
        ScopedEnv env(settings);
        two_hosts({FIRST_ADDRESS, host(false)}, {SECOND_ADDRESS, host(true)});
    }
};

TEST_F(UdpNetwork, PeerThatComputesPastTheTimeoutIsNotDead)
{
    outlast_computing(2, "UCX_TLS=udp WEFT_PEER_TIMEOUT=1s");
}

struct LongUdpNetwork : UdpNetwork, testing::WithParamInterface<Transport> {
    static std::vector<Transport> rows()
    {
        std::vector<Transport> datagrams;
        for (const Transport &row : transports())
            if (strcmp(row.name, "udp") == 0 || strcmp(row.name, "ud_verbs") == 0)
                datagrams.push_back(row);
        return datagrams;
    }
};
INSTANTIATE_TEST_SUITE_P(, LongUdpNetwork, testing::ValuesIn(LongUdpNetwork::rows()),
                         transport_name);

TEST_P(LongUdpNetwork, PeerThatComputesForAMinuteIsNotDead)
{
    outlast_computing(60, GetParam().settings);
}

} // namespace
