// The life of a job: its size, its forks and signals, its crowding and its end.
#include "scenarios/scenario.h"

#include <csignal>
#include <fstream>
#include <ifaddrs.h>
#include <malloc.h>
#include <net/if.h>
#include <poll.h>
#include <random>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

namespace
{

const ucp_request_param_t PLAIN = {};
constexpr ucp_tag_t ANY_SOURCE = ~(ucp_tag_t(0xfffff) << 20);

class Job : public TransportTest
{
};
ON_TRANSPORTS(Job, 0, OWN_WORKER);
using LongJob = Job;
ON_TRANSPORTS(LongJob, 0, OWN_WORKER | SIMULATED);

enum Fate {
    VANISHES,
    CLEANS_UP,
    BLOCKS,
    FATES
};

// A sends and closes, and is then of no more help. B receives late, and closes with a flush.
void finalize_once(unsigned seed, Fate fate)
{
    std::minstd_rand dice(seed);
    dice.discard(4);
    const unsigned sends = dice() % 3, answers = dice() % 2;
    const size_t size = dice() % 2 ? 8 : 900;
    auto dawdle = [&] { usleep(dice() % 4 ? dice() % 200 : dice() % 3000); };
    Child a([&](const Channel &b) {
        auto node = std::make_unique<Node>();
        Endpoint &ep = meet(*node, b);
        dice.discard(8);
        dawdle();
        if (answers)
            recv_pattern(*node, size, 9);
        for (unsigned tag = 0; tag < sends; tag++)
            send_pattern(ep, size, tag);
        EXPECT_OK(ep.close().wait());
        if (fate == VANISHES)
            _exit(testing::Test::HasFailure());
        if (fate == CLEANS_UP)
            node.reset();
        b.tell();
        b.listen();
    });
    Node node;
    Endpoint &ep = meet(node, a);
    dawdle();
    if (answers)
        send_pattern(ep, size, 9);
    dawdle();
    for (unsigned tag = 0; tag < sends; tag++)
        recv_pattern(node, size, tag);
    EXPECT_OK(ep.close().wait());
    // From here on it is B that does not help.
    if (fate != VANISHES) {
        a.listen();
        a.tell();
    }
    EXPECT_TRUE(a.succeeded());
}

void finalize(unsigned rounds)
{
    for (unsigned round = 0; round < rounds && !testing::Test::HasFailure(); round++) {
        const unsigned seed = test_seed() + round;
        SCOPED_TRACE(seed);
        const std::string log = stderr_of([=] { finalize_once(seed, Fate(seed % FATES)); });
        EXPECT_TRUE(log.empty() || (seed % FATES == VANISHES && one_line(log))) << log;
    }
}

TEST_P(Job, FinalizeNeedsNoHelp)
{
    finalize(has(SIMULATED) ? 6 : 40);
}

TEST_P(LongJob, FinalizeNeedsNoHelp)
{
    finalize(10000);
}

TEST_P(Job, ForkedChildDoesNotHideItsParentsDeath)
{
    Child peer([](const Channel &other) {
        Node node;
        swap_messages(node, meet(node, other, HANDLED), 8);
        barrier(other);
        if (fork() == 0)
            other.tell();
        pollfd end = {other.fd, POLLIN, 0};
        poll(&end, 1, 2000 * DEADLINE_SECONDS);
        _exit(0);
    });
    Node node;
    Endpoint &ep = meet(node, peer, HANDLED);
    swap_messages(node, ep, 8);
    barrier(peer);
    hear(peer);
    peer.kill();
    EXPECT_NE(UCS_OK, ep.wait_for_error());
}

TEST_P(Job, ForkedChildrenLeaveTheirParentsTrafficAlone)
{
    auto sender = std::make_unique<Node>(), receiver = std::make_unique<Node>();
    Endpoint &ep = sender->connect(*receiver, HANDLED);
    const std::function<void()> children[] = {[] { execlp("true", "true", nullptr); },
                                              [&] {
                                                  EXPECT_OK(ep.close().wait());
                                                  sender.reset();
                                                  receiver.reset();
                                              },
                                              [&] {
                                                  for (int i = 0; i < 1000; i++)
                                                      progress_all();
                                              },
                                              [&] {
                                                  sender->paused = receiver->paused = true;
                                                  Node own, another;
                                                  exchange(own.connect(another), another, MiB);
                                              }};
    for (const auto &child : children) {
        const Bytes small = pattern(8, 1), large = pattern(MiB, 2);
        exchange(ep, *receiver);
        std::vector<Op *> sends = {&tag_send(ep, small, 1), &tag_send(ep, large, 2)};
        usleep(1000);
        EXPECT_EQ("", stderr_of([&] { in_child(child); }));
        recv_pattern(*receiver, 8, 1);
        recv_pattern(*receiver, MiB, 2);
        expect_all_ok(sends);
    }
    EXPECT_EQ(0, ep.errors);
}

// A runtime such as the JVM takes its own faults, and a profiler interrupts every system call.
TEST_P(Job, SignalsStayTheApplications)
{
    static void *guard;
    static std::atomic<unsigned> faults, ticks, strays;
    static pid_t application;
    auto side = [](const Channel &other) {
        struct sigaction action = {};
        application = gettid();
        guard = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        action.sa_handler = [](int) { faults += mprotect(guard, 1, PROT_WRITE) == 0; };
        sigaction(SIGSEGV, &action, nullptr);
        action.sa_handler = [](int) { (gettid() == application ? ticks : strays)++; };
        // The software adapter's watch on unmaps lets a signal interrupt them, as nothing else
        // does.
        action.sa_flags = getenv("WEFT_TEST_ADAPTER") != nullptr ? SA_RESTART : 0;
        sigaction(SIGPROF, &action, nullptr);
        sigevent event = {};
        event.sigev_signo = SIGPROF;
        timer_t timer;
        const itimerspec often = {{0, 100000}, {0, 100000}};
        require(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 &&
                    timer_settime(timer, 0, &often, nullptr) == 0,
                "a timer");
        Node node(Options().wakeup());
        Endpoint &ep = meet(node, other);
        for (int round = 0; round < 4; round++) {
            for (size_t size : TYPICAL_SIZES) {
                Bytes out = pattern(size, 1), in = blank(size);
                for (Op *op : {&tag_send(ep, out, 1), &tag_recv(node, in, 1)}) {
                    while (!op->done())
                        if (ucp_worker_progress(node.worker) == 0 && !op->done())
                            require_ok(ucp_worker_wait(node.worker), "ucp_worker_wait");
                    EXPECT_OK(op->status);
                }
                EXPECT_TRUE(same(out, in));
            }
            mprotect(guard, 1, PROT_NONE);
            *static_cast<volatile char *>(guard) = 1;
        }
        barrier(other);
        // Now any thread that does not block the signal gets it.
        sigaddset(&action.sa_mask, SIGPROF);
        pthread_sigmask(SIG_BLOCK, &action.sa_mask, nullptr);
        usleep(10000);
        EXPECT_EQ(4U, faults);
        EXPECT_GT(ticks, 0U);
        EXPECT_EQ(0U, strays);
    };
    in_child([&] {
        Child other(side);
        side(other);
        EXPECT_TRUE(other.succeeded());
    });
}

// A waiter that kept its core would use up a time slice, which is at least 700 us, at each hop.
TEST(Crowd, EightProcessesOnOneCoreTakeTurns)
{
    const int members = 8, laps = 30, core = sched_getcpu();
    std::list<Child> ring;
    std::vector<Bytes> addresses;
    for (int rank = 0; rank < members; rank++) {
        ring.emplace_back([&](const Channel &parent) {
            cpu_set_t cores = {};
            CPU_SET(core, &cores);
            require(sched_setaffinity(0, sizeof(cores), &cores) == 0, "one core");
            Node node;
            Endpoint &ep = meet(node, parent);
            swap_messages(node, ep, 8);
            const double start = cpu_seconds();
            for (int lap = 0; lap < laps; lap++) {
                if (rank == 0)
                    tag_send(ep, NOTHING, 1);
                for (Op &token = tag_recv(node, NOTHING, 1); !token.done();)
                    ucp_worker_progress(node.worker);
                if (rank != 0)
                    tag_send(ep, NOTHING, 1);
            }
            EXPECT_LT((cpu_seconds() - start) / laps, 500e-6);
            parent.tell();
            parent.listen();
        });
        addresses.push_back(ring.back().listen());
    }
    size_t next = 0;
    for (Child &child : ring)
        child.tell(addresses[++next % members]);
    for (Child &child : ring)
        child.listen();
    for (Child &child : ring) {
        child.tell();
        EXPECT_TRUE(child.succeeded());
    }
}

TEST(Crowd, ThreadsSleepWhileAnotherHasTheWorker)
{
    Node node(Options().threads(UCS_THREAD_MODE_MULTI));
    std::vector<std::thread> waiters;
    Op &held = tag_recv(node, NOTHING, 1);
    held.then([&] {
        for (int i = 0; i < 7; i++)
            waiters.emplace_back([&] {
                ucp_worker_progress(node.worker);
                EXPECT_LT(cpu_seconds(CLOCK_THREAD_CPUTIME_ID), 0.02);
            });
        usleep(300000);
    });
    tag_send(node.connect(node), NOTHING, 1);
    EXPECT_OK(held.wait());
    for (std::thread &waiter : waiters)
        waiter.join();
}

// Each test has a process of its own, so that it cannot reuse what another has freed.
class Scale : public testing::Test
{
protected:
    void SetUp() override
    {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
        GTEST_SKIP() << "a sanitizer changes what everything costs";
#endif
        // Huge pages would round every figure up.
        prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    }

    static double resident_bytes()
    {
        std::ifstream file("/proc/self/smaps_rollup");
        double total = 0, kib;
        for (std::string word; file >> word;)
            if ((word == "Pss_Shmem:" || word == "Anonymous:") && file >> kib)
                total += kib * KiB;
        return total;
    }

    static void expect_cheap_endpoints(size_t peers)
    {
        const size_t count = 10000;
        std::vector<Bytes> addresses;
        Child maker([&](const Channel &parent) {
            Node first;
            for (size_t i = 0; i < peers; i++)
                parent.tell(Node(first, {}).address());
        });
        while (addresses.size() < peers)
            addresses.push_back(maker.listen());
        std::vector<ucp_ep_h> eps(count);
        Node node;
        ucp_ep_params_t params = {};
        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        malloc_trim(0);
        const size_t descriptors = open_descriptors();
        const double before = resident_bytes();
        for (size_t i = 0; i < count; i++) {
            params.address = reinterpret_cast<ucp_address_t *>(addresses[i % peers].data());
            ASSERT_OK(ucp_ep_create(node.worker, &params, &eps[i]));
        }
        const double each = (resident_bytes() - before) / count;
        printf("%.0f bytes for each endpoint to %zu peers with addresses of %zu bytes\n", each,
               peers, addresses[0].size());
        EXPECT_LT(each, 512);
        EXPECT_EQ(descriptors, open_descriptors());
    }

    static void flood(Node &sender, ucp_ep_h ep, ucp_tag_t count, size_t size,
                      const std::function<ucp_tag_t(ucp_tag_t)> &tag_of)
    {
        Bytes out(size);
        for (ucp_tag_t i = 0; i < count; i++) {
            memcpy(out.data(), &i, sizeof(i));
            ASSERT_OK(finish(ucp_tag_send_nbx(ep, out.data(), size, tag_of(i), &PLAIN)));
        }
        ASSERT_OK(finish(ucp_worker_flush_nbx(sender.worker, &PLAIN)));
    }

    static ucp_tag_t take(Node &node, ucp_tag_t tag, ucp_tag_t mask)
    {
        ucp_tag_t in[8] = {};
        require_ok(finish(ucp_tag_recv_nbx(node.worker, in, sizeof(in), tag, mask, &PLAIN)),
                   "a receive");
        return in[0];
    }
};

TEST_F(Scale, UnusedEndpointsToAFewPeers)
{
    in_child([] { expect_cheap_endpoints(4); });
}

TEST_F(Scale, UnusedEndpointsToAsManyPeers)
{
    in_child([] { expect_cheap_endpoints(10000); });
}

TEST_F(Scale, OnlyEndpointsInUseHoldDescriptorsAndNoneWaitsForItsPeer)
{
    Child peer([](const Channel &other) {
        Node node;
        other.tell(node.address());
        for (ucp_tag_t tag = 0; tag < 10000; tag += 100)
            recv_pattern(node, 8, tag);
    });
    const Bytes address = peer.listen();
    peer.pause();
    Node node;
    const size_t descriptors = open_descriptors();
    const Endpoint &unused = node.connect(address, HANDLED);
    std::list<Bytes> out;
    for (ucp_tag_t tag = 0; tag < 10000; tag++) {
        Endpoint &ep = node.connect(address, HANDLED);
        if (tag % 100 == 0)
            tag_send(ep, out.emplace_back(pattern(8, tag)), tag);
    }
    // Long enough for the others to be watched, and given up if a stopped peer looked dead.
    progress_for(0.5);
    EXPECT_EQ(descriptors + 100, open_descriptors());
    EXPECT_EQ(0, unused.errors);
    peer.resume();
    progress_until([&] { return peer.has_ended(); }, "the peer");
    EXPECT_TRUE(peer.succeeded());
}

TEST_F(Scale, UnexpectedMessagesAreCheapAndGivenBack)
{
    for (const auto &limits : {std::pair(8, 80), {32, 96}, {64, 128}}) {
        in_child([=] {
            const auto [size, bound] = limits;
            const ucp_tag_t count = 1000000;
            Node sender, receiver;
            Endpoint &ep = sender.connect(receiver);
            exchange(ep, receiver);
            const double before = resident_bytes();
            auto each = [&] { return (resident_bytes() - before) / count; };
            flood(sender, ep, count, size, [](ucp_tag_t i) { return i; });
            // The application allocates too, which keeps the heap from simply shrinking again.
            const Bytes later(100 * KiB);
            const double queued = each();
            EXPECT_EQ(count - 1, take(receiver, count - 1, EXACT));
            const double one_mask = each();
            EXPECT_EQ(count - 2, take(receiver, count - 2, ANY_SOURCE));
            const double two_masks = each();
            for (ucp_tag_t i = 0; i < count - 2; i++)
                ASSERT_EQ(i, take(receiver, i, EXACT));
            const double left = resident_bytes() - before;
            printf("%d-byte messages: %.0f bytes each, %.0f with one mask, %.0f with two; "
                   "%.1f MiB left\n",
                   size, queued, one_mask, two_masks, left / MiB);
            EXPECT_LT(two_masks, bound);
            EXPECT_LT(left, 8.0 * MiB);
        });
    }
}

// Its indexes are at their largest just before they are made anew. One message is never received.
TEST_F(Scale, DeepQueueStaysCheapWhileMessagesComeAndGo)
{
    in_child([] {
        const ucp_tag_t depth = 360000, step = 10000;
        Node node;
        Endpoint &ep = node.connect(node);
        exchange(ep, node);
        const double before = resident_bytes();
        double most = 0;
        flood(node, ep, depth - step, 32, [](ucp_tag_t i) { return i << 40; });
        for (ucp_tag_t first = depth; first < 3 * depth; first += step) {
            flood(node, ep, step, 32, [=](ucp_tag_t i) { return (first + i) << 40; });
            for (ucp_tag_t i = step; i-- > 0;)
                ASSERT_EQ(i, take(node, (first + i) << 40, i % 2 != 0 ? EXACT : ANY_SOURCE));
            most = std::max(most, (resident_bytes() - before) / depth);
        }
        for (ucp_tag_t i = depth - step; i-- > 1;)
            ASSERT_EQ(i, take(node, i << 40, ANY_SOURCE));
        const double left = resident_bytes() - before;
        printf("32-byte messages: at most %.0f bytes each; %.1f MiB left\n", most, left / MiB);
        EXPECT_LT(most, 112);
        EXPECT_LT(left, 5.0 * MiB);
    });
}

// Scanning a hundred times as many entries would cost a hundred times as much for each match.
TEST_F(Scale, MatchingCostsAboutTheSameAtAnyDepth)
{
    Node node;
    Endpoint &ep = node.connect(node);
    auto tag_of = [](ucp_tag_t i) { return i / 2 << 40 | i / 2 % 7 << 20; };
    // Two messages share each tag, and must keep their order.
    auto unexpected = [&](ucp_tag_t depth, ucp_tag_t mask) {
        flood(node, ep, depth, 8, tag_of);
        for (ucp_tag_t i = depth; i-- > 0;)
            ASSERT_EQ(i ^ 1, take(node, tag_of(i), mask));
    };
    auto posted = [&](ucp_tag_t depth, ucp_tag_t mask) {
        std::vector<ucp_tag_t> in(depth);
        std::vector<void *> requests(depth);
        for (ucp_tag_t i = 0; i < depth; i++)
            requests[i] =
                ucp_tag_recv_nbx(node.worker, &in[i], 8, tag_of(depth - 1 - i), mask, &PLAIN);
        flood(node, ep, depth, 8, tag_of);
        for (ucp_tag_t i = 0; i < depth; i++) {
            ASSERT_OK(finish(requests[i]));
            ASSERT_EQ((depth - 1 - i) ^ 1, in[i]);
        }
    };
    for (const auto &match : {std::function(unexpected), std::function(posted)}) {
        for (ucp_tag_t mask : {EXACT, ANY_SOURCE}) {
            const double start = cpu_seconds();
            for (int i = 0; i < 100; i++)
                match(1000, mask);
            const double middle = cpu_seconds();
            match(100000, mask);
            EXPECT_LT(cpu_seconds() - middle, 25 * (middle - start));
        }
    }
}

// scenarios.tap runs this in a network of its own, which has 200 devices.
TEST(LongScale, StartUpAmongManyDevices)
{
    if (if_nametoindex("far100") == 0)
        GTEST_SKIP() << "it needs the network that scenarios.tap makes";
    ScopedEnv env("UCX_NET_DEVICES=all");
    double least = 1, listing = 1;
    for (int i = 0; i < 5; i++) {
        const double start = cpu_seconds();
        ifaddrs *devices;
        ASSERT_EQ(0, getifaddrs(&devices));
        freeifaddrs(devices);
        const double middle = cpu_seconds();
        Node sender;
        least = std::min(least, cpu_seconds() - middle);
        listing = std::min(listing, middle - start);
        Node receiver;
        exchange(sender.connect(receiver.address(UCP_WORKER_ADDRESS_FLAG_NET_ONLY)), receiver);
    }
    printf("a context and a worker take %.1f ms of processor time; listing the devices, %.1f ms\n",
           least * 1e3, listing * 1e3);
    // A ratio holds on a machine of any speed. A listing for each device would make it 200.
    EXPECT_LT(least, 20 * listing);
}

TEST(Log, ManyFailuresTakeFewLinesAndHideNothingElse)
{
    in_child([] {
        const Bytes stale = Node().address();
        Node node;
        const std::string log = stderr_of([&] {
            for (int i = 0; i < 1000; i++)
                EXPECT_NE(UCS_OK, tag_send(node.connect(stale), NOTHING, 1).wait());
            node.try_connect(Bytes(64), UNHANDLED);
        });
        EXPECT_LE(lines_in(log), 105U);
        EXPECT_TRUE(has_text(log, "cannot reach"));
        EXPECT_TRUE(has_text(log, "leaving out"));
        EXPECT_TRUE(has_text(log, "is not one of Weft's"));
    });
}

} // namespace
