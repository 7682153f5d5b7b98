// Peers in other processes: they compute, pause, leave and die.
#include "ucp/fixture.h"

#include <poll.h>

namespace
{

// What a forked peer starts with.
struct Peer {
    // Stays out of the library until the parent says more, as a process that computes does.
    void compute() const
    {
        parent.tell();
        parent.listen();
    }

    const Channel &parent;
    Node &node;
    Endpoint &ep;
};

class Process : public TransportTest
{
protected:
    // Children are forked before this process has a worker, which they would otherwise inherit.
    Child &spawn(const std::function<void(const Peer &)> &body)
    {
        return children.emplace_back([&](const Channel &parent) {
            Node own;
            parent.tell(own.address());
            body({parent, own, own.connect(parent.listen(), errors)});
        });
    }

    Endpoint &connect(Child &child)
    {
        if (!node)
            node = std::make_unique<Node>(options);
        child.tell(node->address());
        return node->connect(child.listen(), errors);
    }

    static void expect_success(Child &child)
    {
        progress_until([&] { return child.has_ended(); }, "the child to end");
        EXPECT_TRUE(child.succeeded());
    }

    static void echo(const Peer &peer, size_t size = 8)
    {
        recv_pattern(peer.node, size, 1);
        send_pattern(peer.ep, size, 2);
    }

    void ping(const Endpoint &ep, size_t size = 8)
    {
        send_pattern(ep, size, 1);
        recv_pattern(*node, size, 2);
        expect_transport(ep);
    }

    Options options;
    Errors errors = UNHANDLED; // UCP wants the same mode on both sides.
    std::list<Child> children;
    std::unique_ptr<Node> node;
};
ON_TRANSPORTS(Process, 0, OWN_WORKER);

TEST_P(Process, MessagesOfEverySize)
{
    Child &child = spawn([](const Peer &peer) {
        for (size_t size : sizes_up_to(2 * MiB))
            echo(peer, size);
        EXPECT_OK(peer.ep.close().wait());
        hear(peer.parent);
    });
    Endpoint &ep = connect(child);
    for (size_t size : sizes_up_to(2 * MiB))
        ping(ep, size);
    child.tell();
    expect_success(child);
    EXPECT_OK(ep.close().wait());
}

TEST_P(Process, PostedSendsArriveWhileTheSenderComputes)
{
    const ucp_tag_t burst = 20;
    // The first burst also has to open the link.
    Child &child = spawn([&](const Peer &peer) {
        for (int round = 0; round < 2; round++) {
            std::list<Bytes> out;
            std::vector<Op *> sends;
            for (ucp_tag_t tag = 0; tag < burst; tag++)
                sends.push_back(&tag_send(peer.ep, out.emplace_back(pattern(100, tag)), tag));
            peer.compute();
            expect_all_ok(sends);
        }
    });
    connect(child);
    for (int round = 0; round < 2; round++) {
        hear(child);
        for (ucp_tag_t tag = 0; tag < burst; tag++)
            recv_pattern(*node, 100, tag);
        child.tell();
    }
    expect_success(child);
}

TEST_P(Process, LongSendsArriveWhileTheSenderComputes)
{
    const size_t sizes[] = {8, 200 * KiB, 3 * MiB};
    Child &child = spawn([&](const Peer &peer) {
        for (size_t size : sizes) {
            Bytes out = pattern(size, 1);
            Op &sent = tag_send(peer.ep, out, 1);
            progress_all();
            peer.compute();
            EXPECT_OK(sent.wait());
        }
    });
    connect(child);
    for (size_t size : sizes) {
        hear(child);
        recv_pattern(*node, size, 1);
        child.tell();
    }
    expect_success(child);
}

TEST_P(Process, CompletedSendsSurviveTheSendersExit)
{
    Child &child = spawn([](const Peer &peer) {
        for (ucp_tag_t tag = 0; tag < 200; tag++)
            send_pattern(peer.ep, 100, tag);
        EXPECT_OK(peer.ep.close().wait());
    });
    Endpoint &ep = connect(child);
    expect_success(child);
    for (ucp_tag_t tag = 0; tag < 200; tag++)
        recv_pattern(*node, 100, tag);
    EXPECT_OK(ep.close().wait());
}

TEST_P(Process, SendsSurviveAKillAfterAFlushOfTheWorker)
{
    Child &child = spawn([](const Peer &peer) {
        const char data[8] = {};
        const ucp_request_param_t plain = {};
        echo(peer);
        // These leave the endpoint with nothing for the next flush to see.
        for (int i = 0; i < 3; i++)
            EXPECT_OK(flush(peer.node).wait());
        for (ucp_tag_t tag = 10; tag < 20; tag++)
            ucp_tag_send_nbx(peer.ep, data, sizeof(data), tag, &plain);
        EXPECT_OK(flush(peer.node).wait());
        raise(SIGKILL);
    });
    send_pattern(connect(child), 8, 1);
    progress_until([&] { return child.has_ended(); }, "the child to end");
    for (ucp_tag_t tag = 10; tag < 20; tag++) {
        ucp_tag_recv_info_t info;
        progress_until([&] { return ucp_tag_probe_nb(node->worker, tag, UINT64_MAX, 0, &info); },
                       "a flushed message");
    }
}

TEST_P(Process, CloseNeedsNoHelpFromAPeerThatComputes)
{
    Child &child = spawn([](const Peer &peer) {
        echo(peer);
        EXPECT_OK(peer.ep.close().wait());
        peer.compute();
    });
    Endpoint &ep = connect(child);
    ping(ep);
    hear(child);
    EXPECT_OK(ep.close().wait());
    child.tell();
    expect_success(child);
}

TEST_P(Process, AtomicsFromSeveralProcessesAddUp)
{
    const uint64_t peers = 2, adds = 300, one = 1;
    auto add = [&](ucp_ep_h ep, const Bytes &description) {
        Remote remote(ep, description);
        for (uint64_t i = 0, old = 0; i < adds; i++)
            ASSERT_OK(atomic(ep, UCP_ATOMIC_OP_ADD, &one, 8, i % 2 ? &old : nullptr, remote.base,
                             remote.key)
                          .wait());
        EXPECT_OK(flush(ep).wait());
    };
    for (uint64_t i = 0; i < peers; i++)
        spawn([&](const Peer &peer) {
            for (int kind = 0; kind < 2; kind++) {
                add(peer.ep, hear(peer.parent));
                peer.parent.tell();
            }
        });
    for (Child &child : children)
        connect(child);
    Endpoint &own = node->connect(*node);
    uint64_t on_stack = 0, total = (peers + 1) * adds;
    for (void *address : {static_cast<void *>(&on_stack), static_cast<void *>(nullptr)}) {
        Region counter(*node, address, 8);
        memset(counter.memory, 0, 8);
        for (Child &child : children)
            child.tell(counter.describe());
        add(own, counter.describe());
        for (Child &child : children)
            hear(child);
        EXPECT_EQ(0, memcmp(&total, counter.memory, 8));
    }
    for (Child &child : children)
        expect_success(child);
}

TEST_P(Process, PausedPeerIsNotDead)
{
    errors = HANDLED;
    const ucp_tag_t count = 1500;
    auto size_of = [](ucp_tag_t tag) { return tag % 500 == 0 ? MiB : 3000; };
    Child &child = spawn([&](const Peer &peer) {
        echo(peer);
        for (ucp_tag_t tag = 0; tag < count; tag++)
            recv_pattern(peer.node, size_of(tag), tag);
        echo(peer);
        hear(peer.parent);
    });
    Endpoint &ep = connect(child);
    ping(ep);
    child.pause();
    std::list<Bytes> out;
    std::vector<Op *> sends;
    for (ucp_tag_t tag = 0; tag < count; tag++)
        sends.push_back(&tag_send(ep, out.emplace_back(pattern(size_of(tag), tag)), tag));
    // Longer than it takes to notice a death.
    progress_for(1.2);
    child.resume();
    expect_all_ok(sends);
    ping(ep);
    EXPECT_EQ(0, ep.errors);
    child.tell();
    expect_success(child);
}

class ComputingTarget : public Process
{
protected:
    void access(bool allocated, bool connected)
    {
        const size_t size = 600 * KiB;
        Child &child = spawn([&](const Peer &peer) {
            Bytes heap(size);
            Region region(peer.node, allocated ? nullptr : heap.data(), size);
            fill_pattern(region.memory, size, 1);
            peer.parent.tell(region.describe());
            if (connected)
                echo(peer);
            peer.compute();
            EXPECT_TRUE(holds(region.memory, pattern(size, 2)));
        });
        Endpoint &ep = connect(child);
        Bytes description = hear(child), in = blank(size), out = pattern(size, 2);
        if (connected)
            ping(ep);
        hear(child);
        Remote remote(ep, description);
        ASSERT_OK(remote.status);
        expect_all_ok({&get(ep, {in.data(), 8}, remote.base, remote.key),
                       &get(ep, {&in[8], size - 8}, remote.base + 8, remote.key)});
        EXPECT_TRUE(same(pattern(size, 1), in));
        expect_all_ok({&put(ep, {out.data(), 8}, remote.base, remote.key), &flush(ep),
                       &put(ep, {&out[8], size - 8}, remote.base + 8, remote.key), &flush(*node)});
        expect_transport(ep);
        child.tell();
        expect_success(child);
    }
};
ON_TRANSPORTS(ComputingTarget, ONE_SIDED);

TEST_P(ComputingTarget, HeapMemory)
{
    access(false, true);
}

TEST_P(ComputingTarget, AllocatedMemory)
{
    access(true, true);
}

TEST_P(ComputingTarget, BeforeAnyMessage)
{
    access(false, false);
}

// A bystander talks to the survivor before and after each death.
class PeerDeath : public Process
{
protected:
    // The victim answers one ping, runs its part, and then computes until it is killed.
    void start(const std::function<void(const Peer &)> &part = {}, Errors mode = HANDLED)
    {
        errors = mode;
        victim = &spawn([&](const Peer &peer) {
            if (pings)
                echo(peer);
            if (part)
                part(peer);
            peer.compute();
        });
        bystander = &spawn([](const Peer &peer) {
            echo(peer);
            echo(peer, 100 * KiB);
            hear(peer.parent);
        });
        other = &connect(*bystander);
        ping(*other);
        ep = &connect(*victim);
        if (pings)
            ping(*ep);
    }

    void kill_and_notice()
    {
        const double killed = seconds_now();
        victim->kill();
        ep->wait_for_error();
        // A crowded machine may be later than the promise, so only check-deaths holds us to it.
        if (getenv("WEFT_TEST_TIMED") != nullptr) {
            const double taken = seconds_now() - killed;
            printf("%4.0f ms %s\n", taken * 1e3,
                   testing::UnitTest::GetInstance()->current_test_info()->name());
            EXPECT_LT(taken, 1);
        }
    }

    static void expect_all_to_fail(const std::vector<Op *> &ops)
    {
        for (Op *op : ops)
            EXPECT_LT(op->wait(), UCS_OK);
    }

    void TearDown() override
    {
        if (HasFailure())
            return;
        if (ep->handle != nullptr) {
            expect_all_to_fail({&tag_send(*ep, NOTHING, 1), &tag_send_sync(*ep, NOTHING, 1)});
            ep->close(ep->errors > 0 ? UCP_EP_CLOSE_FLAG_FORCE : 0).wait();
        }
        EXPECT_OK(flush(*node).wait());
        ping(*other, 100 * KiB);
        EXPECT_EQ(0, other->errors);
        bystander->tell();
        expect_success(*bystander);
    }

    bool pings = true;
    Child *victim = nullptr, *bystander = nullptr;
    Endpoint *ep = nullptr, *other = nullptr;
};
ON_TRANSPORTS(PeerDeath, 0, OWN_WORKER);

TEST_P(PeerDeath, WhenIdle)
{
    start();
    hear(*victim);
    kill_and_notice();
}

TEST_P(PeerDeath, BeforeFirstUse)
{
    pings = false;
    start();
    hear(*victim);
    kill_and_notice();
}

TEST_P(PeerDeath, WithAFullQueue)
{
    start();
    hear(*victim);
    victim->pause();
    Bytes out = pattern(4 * KiB, 1), in = blank(8);
    const Bytes no_header;
    std::vector<Op *> sends;
    for (int i = 0; i < 3000; i++)
        sends.push_back(i % 2 ? &tag_send(*ep, out, 1) : &am_send(*ep, 1, no_header, out));
    std::vector<Op *> doomed = {&tag_send_sync(*ep, out, 1), &stream_recv(*ep, in)};
    sends.push_back(&flush(*ep));
    sends.push_back(&flush(*node));
    settle();
    kill_and_notice();
    for (Op *sent : sends)
        sent->wait();
    expect_all_to_fail(doomed);
}

TEST_P(PeerDeath, BeforeItFetchesARendezvous)
{
    env.set("UCX_RNDV_THRESH", "64k");
    start([](const Peer &peer) { arrival(peer.node, 5); });
    Bytes out = pattern(MiB, 1);
    Op &sent = tag_send(*ep, out, 5);
    hear(*victim);
    kill_and_notice();
    expect_all_to_fail({&sent});
}

TEST_P(PeerDeath, AfterItOffersARendezvous)
{
    env.set("UCX_RNDV_THRESH", "64k");
    const Bytes out = pattern(MiB, 1);
    start([&](const Peer &peer) {
        tag_send(peer.ep, out, 5);
        hear(peer.parent);
    });
    arrival(*node, 5);
    kill_and_notice();
    // The offer may have been withdrawn, or else fails when it is taken up.
    Bytes in = blank(MiB);
    Op &received = tag_recv(*node, in, 5);
    settle();
    if (!received.done())
        ucp_request_cancel(node->worker, received.request);
    expect_all_to_fail({&received});
}

class DeathInMidWrite : public PeerDeath
{
protected:
    // The receive has been matched, so it must end: with all the data, or with an error.
    void interrupt_message(const char *threshold)
    {
        env.set("UCX_RNDV_THRESH", threshold);
        const Bytes out = pattern(24 * MiB, 1);
        start([&](const Peer &peer) { tag_send(peer.ep, out, 5).wait(); });
        arrival(*node, 5);
        victim->pause();
        Bytes in = blank(out.size());
        Op &received = tag_recv(*node, in, 5);
        progress_all();
        kill_and_notice();
        EXPECT_TRUE(received.wait() != UCS_OK || same(out, in));
    }
};
ON_TRANSPORTS(DeathInMidWrite, 0, OWN_WORKER);

TEST_P(DeathInMidWrite, OfAnEagerMessage)
{
    interrupt_message("inf");
}

TEST_P(DeathInMidWrite, OfARendezvous)
{
    interrupt_message("64k");
}

TEST_P(PeerDeath, DuringRemoteAccess)
{
    const size_t size = 4 * MiB;
    start([&](const Peer &peer) {
        Bytes heap = pattern(size, 1);
        Region region(peer.node, heap.data(), size);
        peer.parent.tell(region.describe());
        hear(peer.parent);
    });
    Remote remote(*ep, hear(*victim));
    Bytes out = pattern(size, 1), in = blank(size);
    uint64_t zero = 0, old = 0;
    auto post = [&]() -> std::vector<Op *> {
        return {&get(*ep, in, remote.base, remote.key), &put(*ep, out, remote.base, remote.key),
                &atomic(*ep, UCP_ATOMIC_OP_ADD, &zero, 8, &old, remote.base, remote.key),
                &flush(*ep)};
    };
    victim->pause();
    std::vector<Op *> ops = post();
    kill_and_notice();
    for (Op *op : ops)
        op->wait();
    EXPECT_TRUE(ops[0]->status != UCS_OK || same(out, in));
    expect_all_to_fail(post());
}

TEST_P(PeerDeath, DuringAFlushingClose)
{
    start();
    hear(*victim);
    victim->pause();
    Bytes out = pattern(4 * KiB, 1);
    std::vector<Op *> ops;
    for (int i = 0; i < 3000; i++)
        ops.push_back(&tag_send(*ep, out, 1));
    ops.push_back(&tag_send_sync(*ep, out, 1));
    ops.push_back(&ep->close());
    settle();
    victim->kill();
    for (Op *op : ops)
        op->wait();
}

TEST_P(PeerDeath, WakesASleepingWorker)
{
    options.wakeup();
    start();
    hear(*victim);
    pollfd event = {-1, POLLIN, 0};
    ASSERT_OK(ucp_worker_get_efd(node->worker, &event.fd));
    progress_until([&] { return ucp_worker_arm(node->worker) == UCS_OK; }, "a quiet worker");
    victim->kill();
    while (ep->errors == 0) {
        ASSERT_EQ(1, poll(&event, 1, DEADLINE_SECONDS * 1000));
        progress_until([&] { return ucp_worker_arm(node->worker) == UCS_OK; }, "a quiet worker");
    }
}

TEST_P(PeerDeath, WithoutAHandlerIsLogged)
{
    start({}, UNHANDLED);
    hear(*victim);
    Bytes out = pattern(MiB, 1);
    std::vector<Op *> doomed = {&tag_send_sync(*ep, NOTHING, 1), &tag_send_sync(*ep, out, 1)};
    EXPECT_TRUE(one_line(stderr_of([&] {
        victim->kill();
        expect_all_to_fail(doomed);
        settle();
    })));
}

} // namespace
