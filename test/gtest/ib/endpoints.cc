// UCP over RDMA: failover, rails, threads and limits. The fabric has two adapters.
#include "common/network.h"
#include "ib/inside.h"
#include "sim/control.h"
#include "ucp/fixture.h"

#include <malloc.h>
#include <random>
#include <sys/resource.h>

namespace
{

constexpr uint32_t PSNS = 1 << 24;

// A worker, with memory that its peer writes and reads.
struct Side {
    Node node;
    Bytes window = blank(64 * KiB);
    Region region{node, window.data(), window.size()};
    Endpoint *ep = nullptr;

    endpoint_view view() const
    {
        return view_endpoint(*ep);
    }

    uint32_t qp_num() const
    {
        return view_queue(view().link).qp_num;
    }
};

// One side's share of a round of traffic, with every kind of operation that RC carries.
class Workload
{
public:
    Workload(Side &from, Side &to, uint64_t seed) : to(to), remote(*from.ep, to.region.describe())
    {
        const ucp_ep_h ep = *from.ep;
        std::mt19937 random(seed);
        std::vector<size_t> sizes = {0, 8, 8, 100, 1016, 1017, 3000, 8192, 12000};
        std::shuffle(sizes.begin(), sizes.end(), random);
        memset(to.window.data(), 0, sizeof(uint64_t));
        fill_pattern(&to.window[READ_AT], 16 * KiB, seed);
        size_t offset = WRITE_AT;
        for (size_t size : sizes) {
            const Bytes &data = sent.emplace_back(pattern(size, random()));
            ops.push_back(&tag_recv(to.node, received.emplace_back(blank(size)), TAG));
            ops.push_back(&tag_send(ep, data, TAG));
            ops.push_back(&put(ep, data, remote.base + offset, remote.key));
            ops.push_back(
                &atomic(ep, UCP_ATOMIC_OP_ADD, &ONE, 8, nullptr, remote.base, remote.key));
            if (size == 8 || size == 3000 || size == 12000)
                ops.push_back(
                    &get(ep, read.emplace_back(blank(size)), remote.base + READ_AT, remote.key));
            offset += size;
        }
        ops.push_back(&flush(ep));
    }

    void check()
    {
        // A flush alone must be enough for the puts and atomics.
        ASSERT_OK(ops.back()->wait());
        const uint8_t *written = &to.window[WRITE_AT];
        for (const Bytes &data : sent) {
            EXPECT_TRUE(holds(written, data)) << "a put of " << data.size();
            written += data.size();
        }
        EXPECT_EQ(sent.size(), *reinterpret_cast<uint64_t *>(to.window.data()));
        expect_all_ok(ops);
        EXPECT_TRUE(sent == received) << "the messages differ, or their order does";
        for (const Bytes &data : read)
            EXPECT_TRUE(holds(&to.window[READ_AT], data));
    }

    static constexpr ucp_tag_t TAG = 7;

private:
    static constexpr uint64_t ONE = 1;
    static constexpr size_t READ_AT = 8, WRITE_AT = 20 * KiB;

    Side &to;
    Remote remote;
    std::list<Bytes> sent, received, read;
    std::vector<Op *> ops;
};

class Paths : public testing::Test
{
protected:
    // `a` leads failovers, and `b` follows.
    void start(const std::string &settings)
    {
        a.reset(), b.reset(), env.reset();
        env = std::make_unique<ScopedEnv>(settings);
        a = std::make_unique<Side>();
        b = std::make_unique<Side>();
        connect();
        if (!leads(*a->ep))
            a.swap(b);
    }

    // `a` is on the first adapter and `b` on the second, with tcp beside them and no link yet. The
    // timeout is longer than a test may take.
    void start_apart(bool a_leads)
    {
        env.reset();
        env = std::make_unique<ScopedEnv>("WEFT_PEER_TIMEOUT=100s UCX_TLS=rc_mlx5,tcp");
        do {
            env->set("UCX_NET_DEVICES", "mlx5_0:1,lo");
            a = std::make_unique<Side>();
            env->set("UCX_NET_DEVICES", "mlx5_1:1,lo");
            b = std::make_unique<Side>();
            create_endpoints();
        } while (leads(*a->ep) != a_leads);
    }

    void create_endpoints()
    {
        for (Side *side : {a.get(), b.get()})
            if (side->ep != nullptr)
                require_ok(side->ep->close().wait(), "a close");
        a->ep = &a->node.connect(b->node, HANDLED);
        b->ep = &b->node.connect(a->node, HANDLED);
    }

    void connect()
    {
        create_endpoints();
        exchange(*a->ep, b->node);
        exchange(*b->ep, a->node);
        await([] { return true; }, "one link");
    }

    void await(const std::function<bool()> &done, const char *what)
    {
        progress_until(
            [&] {
                require(a->ep->errors + b->ep->errors == 0, "endpoints that survive");
                return a->view().settled && b->view().settled && done();
            },
            what);
    }

    void await_transport(const std::string &name)
    {
        await([&] { return a->view().transport == name && b->view().transport == name; },
              name.c_str());
    }

    // Traffic in both directions, with `fault` done while it is under way.
    void work(const std::function<void()> &fault = [] {})
    {
        Workload there(*a, *b, random()), back(*b, *a, random());
        fault();
        there.check();
        back.check();
        // A message that came twice would be left over by now.
        for (auto [from, to] : {std::pair(a.get(), b.get()), {b.get(), a.get()}}) {
            ucp_tag_recv_info_t info;
            exchange(*from->ep, to->node);
            EXPECT_EQ(nullptr, ucp_tag_probe_nb(to->node.worker, Workload::TAG, EXACT, 0, &info));
        }
    }

    // Fails a fresh QP at its n-th PSN. False if the traffic did not get that far.
    bool fail_at(Side &victim, uint32_t n, bool loses_acks)
    {
        set_first_psn(first_iface(victim.node.worker), PSNS - 10 - random() % 80);
        connect();
        const queue_view queue = view_queue(victim.view().link);
        const uint32_t psn = (queue.tracked_psn + n) % PSNS;
        if (loses_acks)
            weft_sim("lose-acks qp=%u psn=%u", queue.qp_num,
                     uint32_t(psn - random() % std::min(n + 1, 20U)) % PSNS);
        weft_sim("fail qp=%u psn=%u", queue.qp_num, psn);
        work();
        weft_sim("clear");
        exchange(*victim.ep, (&victim == a.get() ? b : a)->node);
        if (victim.view().failovers == 0)
            return false;
        await([&] { return a->view().failovers > 0 && b->view().failovers > 0; }, "a failover");
        replayed += victim.view().replayed;
        return true;
    }

    void sweep(const std::string &transport, bool loses_acks)
    {
        start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=" + transport);
        weft_sim("ack-timeout us=1000");
        uint32_t n = 0;
        // The side that fails changes with each PSN; another seed starts with the other.
        while (!HasFailure() && fail_at((n + test_seed()) % 2 == 0 ? *a : *b, n, loses_acks))
            n++;
        EXPECT_GT(n, 70U) << "the last PSN tried";
        EXPECT_GT(replayed, n);
    }

    void TearDown() override
    {
        for (const char *command : {"clear", "ack-timeout us=0", "port-up", "port-up adapter=1"})
            weft_sim("%s", command);
    }

    std::mt19937 random{test_seed()};
    std::unique_ptr<ScopedEnv> env;
    std::unique_ptr<Side> a, b;
    uint64_t replayed = 0;
};

using Failover = Paths;
using Rails = Paths;

TEST_F(Failover, DeliversOnceWhicheverPacketFails)
{
    sweep("rc_mlx5", false);
}

TEST_F(Failover, DeliversOnceWhenAcksAreLostToo)
{
    sweep("rc_mlx5", true);
}

TEST_F(Failover, WorksThroughVerbsAsWell)
{
    sweep("rc_verbs", true);
}

TEST_F(Failover, SurvivesFaultsDuringFailover)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    weft_sim("ack-timeout us=1000");
    // The second fault strikes each of the first packets of the new link in turn.
    for (int n = 0; n < 6 && !HasFailure(); n++) {
        for (const char *fault : {"fail count=1", "lose-acks count=8", "fail count=3"}) {
            work([&] {
                weft_sim("pause");
                weft_sim("kill qp=%u", (n % 2 == 0 ? a : b)->qp_num());
                weft_sim("%s type=rc after=%d", fault, n);
                weft_sim("resume");
            });
            weft_sim("clear");
            await([] { return true; }, "calm");
        }
    }
    EXPECT_GE(a->view().failovers, 18U);
}

TEST_F(Failover, SurvivesAFaultWhileBothSidesDial)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    for (int n = 0; n < 30 && !HasFailure(); n++) {
        create_endpoints();
        std::list<Bytes> messages;
        // Only plain messages leave an endpoint free to move to the other's link.
        weft_sim("fail type=rc after=%d", n);
        for (int i = 0; i < 12; i++) {
            const Bytes &message = messages.emplace_back(pattern(8, i));
            const Op &there = tag_send(*a->ep, message, 1), &back = tag_send(*b->ep, message, 1);
            ASSERT_OK(there.wait());
            ASSERT_OK(back.wait());
            progress_all();
        }
        for (const Bytes &message : messages) {
            for (Side *side : {a.get(), b.get()}) {
                Bytes got = blank(8);
                ASSERT_OK(tag_recv(side->node, got, 1).wait());
                ASSERT_TRUE(same(message, got));
            }
        }
        work();
        weft_sim("clear");
    }
}

TEST_F(Failover, KeepsOrderWhenOnlyTheLinkThatWasGivenUpFails)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    create_endpoints();
    const Bytes first = pattern(8, 1), second = pattern(8, 2);
    weft_sim("pause");
    tag_send(*a->ep, first, 1), tag_send(*b->ep, first, 1);
    const uint32_t old = b->qp_num();
    weft_sim("drop qp=%u", old);
    weft_sim("resume");
    progress_until([&] { return b->qp_num() != old; }, "the move");
    const Op &sent = tag_send(*b->ep, second, 1);
    for (const Bytes &message : {first, second}) {
        Bytes got = blank(8);
        ASSERT_OK(tag_recv(a->node, got, 1).wait());
        EXPECT_TRUE(same(message, got));
    }
    EXPECT_OK(sent.wait());
}

// Only the peer's worker can say that this one failed, so the flush must have asked it.
TEST_F(Failover, FlushAnswersForAReplayedPut)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    Bytes memory = blank(8), out = pattern(8, 1);
    auto region = std::make_unique<Region>(b->node, memory.data(), memory.size());
    const Remote remote(*a->ep, region->describe());
    ASSERT_OK(flush(*a->ep).wait());
    weft_sim("pause");
    weft_sim("fail qp=%u", a->qp_num());
    put(*a->ep, out, remote.base, remote.key);
    region.reset();
    const Op &flushed = flush(*a->ep);
    weft_sim("resume");
    stderr_of([&] { EXPECT_NE(UCS_OK, flushed.wait()); });
    EXPECT_TRUE(same(blank(8), memory));
}

TEST_F(Failover, ShowsInTheVfs)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    EXPECT_EQ(std::string::npos, published_counters().find("failovers: 1"));
    weft_sim("fail qp=%u", a->qp_num());
    work();
    EXPECT_NE(std::string::npos, published_counters().find("failovers: 1"));
}

TEST_F(Failover, GoesToTcpAndComesBack)
{
    start("UCX_NET_DEVICES=mlx5_0:1,lo UCX_TLS=rc_mlx5,tcp");
    for (uint64_t round = 1; round <= 2; round++) {
        const std::string log = stderr_of([&] {
            work([] { weft_sim("port-down"); });
            await_transport("tcp/lo");
        });
        EXPECT_NE(std::string::npos, log.find("goes on over tcp/lo")) << log;
        weft_sim("port-up");
        while (!HasFailure() && a->view().failbacks < round)
            work();
        await_transport("rc_mlx5/mlx5_0:1");
    }
    work();
}

TEST_F(Failover, ComesBackWhileTcpHoldsPages)
{
    const Bytes out = pattern(512 * KiB, 1);
    start("UCX_NET_DEVICES=mlx5_0:1,lo UCX_TLS=rc_mlx5,tcp");
    stderr_of([&] {
        work([] { weft_sim("port-down"); });
        await_transport("tcp/lo");
    });
    weft_sim("port-up");
    while (!HasFailure() && a->view().failbacks == 0) {
        std::vector<Bytes> in(4, Bytes(out.size()));
        std::vector<Op *> ops;
        for (Bytes &buffer : in) {
            ops.push_back(&tag_recv(b->node, buffer, 1));
            ops.push_back(&tag_send(*a->ep, out, 1));
        }
        expect_all_ok(ops);
        for (const Bytes &buffer : in)
            EXPECT_TRUE(same(out, buffer));
    }
}

TEST_F(Failover, StartsOnTcpDuringAnOutageAndThenSpeedsUp)
{
    start("UCX_NET_DEVICES=mlx5_0:1,lo UCX_TLS=rc_mlx5,tcp");
    for (int round = 0; round < 2; round++, a.swap(b)) {
        stderr_of([&] {
            weft_sim("port-down");
            await_transport("tcp/lo");
            connect();
        });
        await_transport("tcp/lo");
        weft_sim("port-up");
        await_transport("rc_mlx5/mlx5_0:1");
        work();
    }
}

// When only its greetings are lost, the peer accepts each dial on a path that does not work.
TEST_F(Failover, FirstDialGoesRoundAPeersDeadPort)
{
    for (auto [fault, a_leads] : {std::pair("port-down adapter=1", true),
                                  {"drop type=ud adapter=1", true},
                                  {"drop type=ud adapter=1", false}}) {
        start_apart(a_leads);
        weft_sim("%s", fault);
        stderr_of([&] {
            exchange(*a->ep, b->node);
            await_transport("tcp/lo");
            work();
        });
        weft_sim("clear");
        weft_sim("port-up adapter=1");
        await([&] { return a->view().transport == std::string("rc_mlx5/mlx5_0:1"); },
              "the adapter");
        work();
    }
}

TEST_F(Failover, FirstDialWaitsIfNoOtherPathAnswers)
{
    Child peer([](const Channel &other) {
        ScopedEnv env("UCX_NET_DEVICES=mlx5_0,mlx5_1 UCX_TLS=rc_mlx5");
        Node node;
        other.tell(node.address());
        recv_pattern(node, 8, 1);
        hear(other);
    });
    ScopedEnv env("UCX_NET_DEVICES=mlx5_0,mlx5_1 UCX_TLS=rc_mlx5");
    Node node;
    Endpoint &ep = node.connect(peer.listen(), HANDLED);
    const Bytes out = pattern(8, 1);
    weft_sim("drop type=ud adapter=1");
    peer.pause();
    const Op &sent = tag_send_sync(ep, out, 1);
    progress_for(0.8);
    peer.resume();
    EXPECT_OK(sent.wait());
    EXPECT_STREQ("rc_mlx5/mlx5_0:1", view_endpoint(ep).transport);
    EXPECT_EQ(0U, view_endpoint(ep).failovers);
    peer.tell();
    EXPECT_TRUE(peer.succeeded());
}

TEST_F(Failover, IsNotForDcWhoseEndpointEndsCleanly)
{
    start("UCX_NET_DEVICES=mlx5_0:1,lo UCX_TLS=dc_mlx5,tcp");
    const Bytes data = pattern(MiB, 1);
    const std::string log = stderr_of([&] {
        weft_sim("fail type=dc count=1");
        const Op &small = tag_send_sync(*a->ep, NOTHING, 1), &large = tag_send(*a->ep, data, 1);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, a->ep->wait_for_error());
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, b->ep->wait_for_error());
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, small.wait());
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, large.wait());
    });
    EXPECT_NE(std::string::npos, log.find("dc_mlx5/mlx5_0:1: QP 0x")) << log;
    connect();
    work();
}

TEST_F(Failover, MovesToAnotherAdapter)
{
    start("UCX_NET_DEVICES=mlx5_0,mlx5_1 UCX_TLS=rc_mlx5");
    work([] { weft_sim("port-down"); });
    await_transport("rc_mlx5/mlx5_1:1");
    weft_sim("port-up");
    await([&] { return a->view().rail != nullptr && b->view().rail != nullptr; }, "a second rail");
    work([] { weft_sim("port-down adapter=1"); });
    await_transport("rc_mlx5/mlx5_0:1");
}

TEST_F(Failover, WaitsOutAnOutageOfTheOnlyPort)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    work([] { weft_sim("port-down"), weft_sim("port-up at=300"); });
    create_endpoints();
    weft_sim("port-down"), weft_sim("port-up at=300");
    work();
}

TEST_F(Failover, GivesUpAfterThePeerTimeout)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    shorten_peer_timeout(a->node.worker, 300);
    shorten_peer_timeout(b->node.worker, 300);
    const Bytes data = pattern(MiB, 1);
    const Op &sent = tag_send(*a->ep, data, 1);
    const std::string log = stderr_of([&] {
        weft_sim("port-down");
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, sent.wait());
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, a->ep->wait_for_error());
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, b->ep->wait_for_error());
    });
    EXPECT_NE(std::string::npos, log.find("the port went down; failover failed")) << log;
}

TEST_F(Failover, NeverRunsAnAtomicTwice)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5 UCX_ATOMIC_MODE=device");
    const Remote remote(*a->ep, b->region.describe());
    auto *counter = reinterpret_cast<uint64_t *>(b->window.data());
    const uint64_t one = 1;
    uint64_t old = 0;
    const auto add_despite = [&](const char *fault) {
        weft_sim("%s qp=%u", fault, a->qp_num());
        return atomic(*a->ep, UCP_ATOMIC_OP_ADD, &one, 8, &old, remote.base, remote.key).wait();
    };
    weft_sim("ack-timeout us=1000");
    *counter = 10;
    EXPECT_OK(add_despite("fail"));
    EXPECT_EQ(10U, old);
    EXPECT_EQ(UCS_ERR_IO_ERROR, add_despite("lose-acks"));
    EXPECT_EQ(12U, *counter);
    work();
}

TEST_F(Failover, MendsAWorkersLinkToItself)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    Side own;
    own.ep = &own.node.connect(own.node, HANDLED);
    exchange(*own.ep, own.node);
    for (int n = 0; n < 40; n += 13) {
        weft_sim("fail qp=%u after=%d", own.qp_num(), n);
        Workload(own, own, n).check();
    }
    EXPECT_EQ(4U, own.view().failovers);
}

TEST_F(Failover, DeliversTheLastMessageOfAWorkerThatEnds)
{
    start("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    weft_sim("fail qp=%u", a->qp_num());
    send_pattern(*a->ep, 100, 1);
    a.reset();
    recv_pattern(b->node, 100, 1);
}

TEST_F(Rails, ShareALargeTransferAndOutliveEachOther)
{
    start("UCX_NET_DEVICES=mlx5_0,mlx5_1 UCX_TLS=rc_mlx5");
    const auto has_rail = [&] { return a->view().rail != nullptr && b->view().rail != nullptr; };
    const auto expect_both_used = [&] {
        await(has_rail, "a second rail");
        const uint64_t first = view_queue(b->view().link).bytes;
        const uint64_t second = view_queue(b->view().rail).bytes;
        exchange(*a->ep, b->node, 4 * MiB);
        EXPECT_GT(view_queue(b->view().link).bytes - first, MiB);
        EXPECT_GT(view_queue(b->view().rail).bytes - second, MiB);
    };
    expect_both_used();
    weft_sim("fail qp=%u after=100", view_queue(b->view().rail).qp_num);
    exchange(*a->ep, b->node, 4 * MiB);
    EXPECT_EQ(1U, b->view().rail_failures);
    EXPECT_EQ(0U, b->view().failovers);
    expect_both_used();
    weft_sim("fail qp=%u after=100", b->qp_num());
    exchange(*a->ep, b->node, 4 * MiB);
    EXPECT_EQ(1U, b->view().failovers);
    expect_both_used();
    weft_sim("port-down adapter=%d at=1", a->view().transport == std::string("rc_mlx5/mlx5_0:1"));
    for (int i = 0; i < 3; i++)
        exchange(*a->ep, b->node, 4 * MiB);
}

// What malloc hands out, which is all that an unused endpoint takes.
TEST(Footprint, UnusedEndpointToAPeerWithEveryTransportCostsUnder512Bytes)
{
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "a sanitizer changes what everything costs";
#endif
    const size_t count = 2000;
    ScopedEnv env("UCX_NET_DEVICES=mlx5_0,mlx5_1,lo UCX_TLS=all");
    Node node;
    Bytes address = node.address();
    ucp_ep_params_t params = {};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = reinterpret_cast<ucp_address_t *>(address.data());
    const auto held = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    const size_t descriptors = open_descriptors(), before = held();
    const int64_t qps = weft_sim("count of=qps");
    for (size_t i = 1; i <= count; i++) {
        ucp_ep_h ep;
        set_address_uid(address.data(), i);
        ASSERT_OK(ucp_ep_create(node.worker, &params, &ep));
    }
    const size_t each = (held() - before) / count;
    printf("%zu bytes for each endpoint to its own peer with an address of %zu bytes\n", each,
           address.size());
    EXPECT_GT(address.size(), 170U);
    EXPECT_LT(each, 512U);
    EXPECT_EQ(descriptors, open_descriptors());
    EXPECT_EQ(qps, weft_sim("count of=qps"));
}

// All share one context, and so one set of doorbell registers.
TEST(Doorbell, Serves64QueuePairsOnEightThreads)
{
    constexpr size_t THREADS = 8, ROUNDS = 100;
    ScopedEnv env("UCX_NET_DEVICES=mlx5_0:1 UCX_TLS=rc_mlx5");
    Options options;
    options.context.field_mask |= UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    options.context.mt_workers_shared = 1;
    options.threads(UCS_THREAD_MODE_SERIALIZED);
    Node first(options);
    std::list<Node> nodes;
    std::vector<std::vector<ucp_ep_h>> eps(THREADS);
    for (size_t i = 0; i < THREADS; i++)
        nodes.emplace_back(first, options);
    auto from = nodes.begin();
    for (size_t i = 0; i < THREADS; i++, from++)
        for (const Node &to : nodes)
            eps[i].push_back(from->connect(to));

    const auto run = [&](ucp_worker_h worker, size_t self) {
        const ucp_request_param_t none = {};
        const auto wait = [&](ucs_status_ptr_t request) {
            if (!UCS_PTR_IS_PTR(request))
                return require_ok(UCS_PTR_STATUS(request), "an operation");
            spin_until(
                [&] {
                    ucp_worker_progress(worker);
                    return ucp_request_check_status(request) != UCS_INPROGRESS;
                },
                "a request");
            ucp_request_free(request);
        };
        for (size_t round = 0; round < ROUNDS; round++) {
            const size_t size = 8 + round * 13 % 160;
            const Bytes out = pattern(size, round * THREADS + self);
            for (ucp_ep_h ep : eps[self])
                wait(ucp_tag_send_nbx(ep, out.data(), size, self, &none));
            for (size_t peer = 0; peer < THREADS; peer++) {
                Bytes in = blank(size);
                wait(ucp_tag_recv_nbx(worker, in.data(), size, peer, EXACT, &none));
                EXPECT_TRUE(same(pattern(size, round * THREADS + peer), in));
            }
        }
    };
    const int64_t qps = weft_sim("count of=qps"), flames = weft_sim("count of=blueflames");
    std::vector<std::thread> threads;
    for (Node &node : nodes)
        threads.emplace_back(run, node.worker, threads.size());
    for (std::thread &thread : threads)
        thread.join();
    EXPECT_GE(weft_sim("count of=qps"), qps + 64);
    EXPECT_EQ(getenv("WEFT_TEST_NO_WC") == nullptr, weft_sim("count of=blueflames") > flames);
    EXPECT_EQ(0, weft_sim("take-violations"));
}

// The limit is 64 KiB.
TEST(Memlock, IsNamedOnceAndOtherTransportsServe)
{
    ScopedEnv env("UCX_NET_DEVICES=mlx5_0:1,lo UCX_TLS=ib,tcp");
    const std::string log = stderr_of([] {
        Node sender, receiver;
        Endpoint &ep = sender.connect(receiver);
        exchange(ep, receiver, MiB);
        EXPECT_EQ(std::vector<std::string>{"tcp"}, ep.transports());
    });
    EXPECT_TRUE(one_line(log, "the memlock limit is 64 KiB, and at least"));
}

} // namespace
