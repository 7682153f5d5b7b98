// A silent peer is stopped, dead or cut off, and each has its own outcome.
#include "common/network.h"
#include "ib/inside.h"
#include "sim/control.h"
#include "ucp/fixture.h"

#include <csignal>
#include <unistd.h>

namespace
{

// Each test has a pair of workers for each of its rows, so that their waits overlap.
class Silence : public NetworkTest
{
protected:
    struct Pair {
        explicit Pair(const Bytes &address) : ep(node.connect(address, HANDLED))
        {
        }

        Node node;
        Endpoint &ep;
    };
    using Pairs = std::list<Pair>;
    using Rows = std::vector<std::string>;
    using Signal = std::function<void(int)>;

    static std::string settings(const std::string &row, const char *adapter)
    {
        return "UCX_TLS=" + row + " UCX_NET_DEVICES=wire," + (row == "udp" ? "lo" : adapter);
    }

    // Receives for ever.
    static void peer(const Rows &rows, const Channel &parent)
    {
        std::list<Node> nodes;
        for (const std::string &row : rows) {
            const ScopedEnv env(settings(row, "mlx5_1:1"));
            parent.tell(nodes.emplace_back().address());
        }
        for (;;) {
            progress_all();
            for (Node &node : nodes) {
                ucp_tag_recv_info_t info;
                if (ucp_tag_probe_nb(node.worker, 1, EXACT, 0, &info) != nullptr)
                    recv_pattern(node, 8, 1);
            }
            usleep(1000);
        }
    }

    static void run(Kernel kernel, const char *timeout, const Rows &rows,
                    const std::function<void(Pairs &, const Signal &)> &body)
    {
        auto near = [&](const Channel &far) {
            Pairs pairs;
            for (const std::string &row : rows) {
                const ScopedEnv env(settings(row, "mlx5_0:1"));
                pairs.emplace_back(far.listen());
            }
            body(pairs, [&](int signal) { far.tell({uint8_t(signal)}), far.listen(); });
            far.tell();
            stderr_of([&] { far.listen(), pairs.clear(); });
        };
        auto far = [&](const Channel &other) {
            Child child([&](const Channel &parent) { peer(rows, parent); });
            for (size_t i = 0; i < rows.size(); i++)
                other.tell(child.listen());
            for (Bytes signal; !(signal = other.listen()).empty(); other.tell())
                signal[0] == SIGSTOP   ? child.pause()
                : signal[0] == SIGCONT ? child.resume()
                                       : child.kill();
            child.kill();
            other.tell();
        };
        const ScopedEnv env(std::string("WEFT_IP_FAMILY=ipv4 WEFT_PEER_TIMEOUT=") + timeout);
        // The second host has another address, which the first cannot reach.
        two_hosts({FIRST_ADDRESS, near},
                  {std::string(SECOND_ADDRESS) + "; ip address add 10.9.0.2/32 dev wire", far},
                  kernel);
    }

    std::vector<Op *> send_to_all(Pairs &pairs) const
    {
        std::vector<Op *> ops;
        for (Pair &pair : pairs)
            ops.push_back(&tag_send_sync(pair.ep, message, 1));
        return ops;
    }

    void outlast_a_stop(Kernel kernel, const Rows &rows, bool breaks_a_link)
    {
        run(kernel, "1s", rows, [&](Pairs &pairs, const Signal &signal) {
            if (breaks_a_link)
                expect_all_ok(send_to_all(pairs));
            signal(SIGSTOP);
            if (breaks_a_link)
                weft_sim("kill type=rc");
            const std::vector<Op *> ops = send_to_all(pairs);
            progress_for(2);
            auto row = rows.begin();
            for (const Pair &pair : pairs) {
                EXPECT_EQ(0, pair.ep.errors) << *row;
                EXPECT_EQ(row->substr(0, row->find(',')), pair.ep.transports().at(0));
                ++row;
            }
            signal(SIGCONT);
            stderr_of([&] { expect_all_ok(ops); });
        });
    }

    std::string expect_failure(Pairs &pairs) const
    {
        return stderr_of([&] {
            for (const Op *op : send_to_all(pairs))
                EXPECT_LT(op->wait(), UCS_OK);
        });
    }

    // The second worker's greetings are lost. It makes its own endpoint early, or at the end.
    static void lose_answers(const std::string &row, const std::string &rule, bool early,
                             const std::function<void()> &meanwhile)
    {
        ScopedEnv env("WEFT_PEER_TIMEOUT=8s UCX_NET_DEVICES=lo,mlx5_0:1 UCX_TLS=" + row);
        Node first;
        env.set("UCX_NET_DEVICES", "lo,mlx5_1:1");
        Node second;
        Endpoint &there = first.connect(second, HANDLED);
        Endpoint *back = early ? &second.connect(first, HANDLED) : nullptr;
        weft_sim(("drop adapter=1 type=ud " + rule).c_str());
        const Bytes request = pattern(8, 1);
        EXPECT_EQ("", stderr_of([&] {
                      const Op &send = tag_send(there, request, 1);
                      meanwhile();
                      ASSERT_OK(send.wait());
                      recv_pattern(second, 8, 1);
                  }));
        back = early ? back : &second.connect(first, HANDLED);
        exchange(*back, first);
        EXPECT_EQ(0, there.errors + back->errors);
        weft_sim("clear");
    }

    void TearDown() override
    {
        weft_sim("clear");
        weft_sim("port-up adapter=1");
    }

    const Bytes message = pattern(8, 1);
    const Rows alone = {"rc_mlx5", "rc_verbs", "dc_mlx5", "ud_verbs", "udp"};
    const Rows with_tcp = {"rc_mlx5,tcp", "dc_mlx5,tcp", "ud_verbs,tcp"};
};

TEST_F(Silence, FirstDialWaitsForAStoppedContainer)
{
    outlast_a_stop(SHARED_KERNEL, alone, false);
}

TEST_F(Silence, FirstDialWaitsForAStoppedPeerWhoseKernelAnswers)
{
    outlast_a_stop(OWN_KERNEL, with_tcp, false);
}

TEST_F(Silence, FailoverWaitsForAStoppedContainer)
{
    outlast_a_stop(SHARED_KERNEL, {"rc_mlx5", "rc_verbs"}, true);
}

TEST_F(Silence, FailoverWaitsForAStoppedPeerWhoseKernelAnswers)
{
    outlast_a_stop(OWN_KERNEL, {"rc_mlx5,tcp"}, true);
}

// The timeout is longer than a test may take.
TEST_F(Silence, KilledContainerIsNoticedAtOnce)
{
    for (const bool connected : {false, true})
        run(SHARED_KERNEL, "1000s", alone, [&](Pairs &pairs, const Signal &signal) {
            if (connected)
                expect_all_ok(send_to_all(pairs));
            signal(SIGKILL);
            expect_failure(pairs);
        });
}

TEST_F(Silence, ContainerThatRunsButCannotBeReachedIsGivenUp)
{
    for (const bool connected : {false, true}) {
        run(SHARED_KERNEL, "1s", {"rc_mlx5", "dc_mlx5", "ud_verbs"},
            [&](Pairs &pairs, const Signal &) {
                if (connected)
                    expect_all_ok(send_to_all(pairs));
                weft_sim("port-down adapter=1");
                expect_failure(pairs);
            });
        weft_sim("port-up adapter=1");
    }
}

TEST_F(Silence, HostThatIsDownCostsOneTimeoutAndNotOneForEachPath)
{
    run(OWN_KERNEL, "2s", with_tcp, [&](Pairs &pairs, const Signal &) {
        weft_sim("port-down adapter=1");
        shell("tc qdisc add dev wire root tbf rate 8bit burst 1 limit 1");
        const std::string log = expect_failure(pairs);
        EXPECT_EQ(std::string::npos, log.find("tcp/")) << log;
        EXPECT_NE(std::string::npos, log.find("rc_mlx5/")) << log;
    });
}

TEST_F(Silence, FirstDialThatCannotFailOverStillGoesRoundADeadPort)
{
    run(OWN_KERNEL, "32s", {"dc_mlx5,tcp", "ud_verbs,tcp"}, [&](Pairs &pairs, const Signal &) {
        weft_sim("port-down adapter=1");
        expect_all_ok(send_to_all(pairs));
        for (const Pair &pair : pairs)
            EXPECT_EQ("tcp", pair.ep.transports().at(0));
    });
}

TEST_F(Silence, FirstDialThatIsWithdrawnDoesNotFailThePeer)
{
    for (const bool early : {true, false})
        lose_answers("dc_mlx5,tcp", "", early, [] {});
}

TEST_F(Silence, FirstDialThatThePeerMayBeUsingIsNotWithdrawn)
{
    lose_answers("ud_verbs,tcp", "after=1", true, [] {
        progress_for(1.5);
        weft_sim("clear");
    });
}

TEST_F(Silence, UnusedEndpointKeepsNoQueuePair)
{
    const auto packets = weft_sim("count of=packets");
    run(OWN_KERNEL, "1000s", {"rc_mlx5"}, [&](Pairs &pairs, const Signal &) {
        progress_until([&] { return weft_sim("count of=packets") > packets; }, "a call");
        progress_until([] { return weft_sim("count of=qps") == 2; }, "only the greeters' QPs");
        EXPECT_EQ(0, pairs.front().ep.errors);
    });
}

TEST_F(Silence, UnusedEndpointHearsOfADeath)
{
    run(OWN_KERNEL, "1s", {"rc_mlx5"}, [&](Pairs &pairs, const Signal &signal) {
        progress_for(0.5);
        signal(SIGKILL);
        stderr_of([&] { pairs.front().ep.wait_for_error(); });
    });
}

} // namespace
