// Sleeping and waking, and threads. Every suite here is also run under ThreadSanitizer.
#include "ucp/fixture.h"

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

namespace
{

const ucp_request_param_t PLAIN = {};

void in_threads(unsigned count, const std::function<void(unsigned)> &body)
{
    std::vector<std::thread> threads;
    for (unsigned i = 0; i < count; i++) {
        threads.emplace_back([&body, i] {
            try {
                body(i);
            } catch (const std::exception &error) {
                ADD_FAILURE() << "thread " << i << ": " << error.what();
            }
        });
    }
    for (std::thread &thread : threads)
        thread.join();
}

int event_fd(const Node &node)
{
    int fd = -1;
    require_ok(ucp_worker_get_efd(node.worker, &fd), "ucp_worker_get_efd");
    return fd;
}

bool readable(int fd, int milliseconds = DEADLINE_SECONDS * 1000)
{
    pollfd event = {fd, POLLIN, 0};
    return poll(&event, 1, milliseconds) == 1;
}

// Progresses one worker alone, and sleeps whenever the library says that it may.
void sleep_until(const Node &node, const std::function<bool()> &done)
{
    while (!done()) {
        if (ucp_worker_progress(node.worker) != 0 || done())
            continue;
        ucs_status_t status = ucp_worker_arm(node.worker);
        if (status == UCS_ERR_BUSY)
            continue;
        require_ok(status, "ucp_worker_arm");
        require(readable(event_fd(node)), "a wake-up");
    }
}

enum Waiting {
    SPIN,
    SLEEP
};

// Unlike the fixture's waits, this touches no worker but the caller's own.
void complete(const Node &node, ucs_status_ptr_t request, Waiting waiting = SPIN)
{
    if (!UCS_PTR_IS_PTR(request))
        return require_ok(UCS_PTR_RAW_STATUS(request), "posting");
    auto done = [=] { return ucp_request_check_status(request) != UCS_INPROGRESS; };
    if (waiting == SLEEP)
        sleep_until(node, done);
    else
        spin_until([&] { return done() || (ucp_worker_progress(node.worker), false); },
                   "a request");
    EXPECT_OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

// One side of a conversation in which both send a burst and then check what they were sent.
void converse(const Node &node, ucp_ep_h ep, ucp_tag_t mine, ucp_tag_t theirs, size_t size,
              size_t burst, Waiting waiting)
{
    Bytes out = pattern(size, mine), expected = pattern(size, theirs);
    std::vector<void *> sends;
    for (size_t i = 0; i < burst; i++)
        sends.push_back(ucp_tag_send_nbx(ep, out.data(), size, mine, &PLAIN));
    for (size_t i = 0; i < burst; i++) {
        Bytes in = blank(size);
        complete(node, ucp_tag_recv_nbx(node.worker, in.data(), size, theirs, EXACT, &PLAIN),
                 waiting);
        EXPECT_TRUE(same(expected, in));
    }
    for (void *request : sends)
        complete(node, request, waiting);
}

// A thread that has finished goes on serving its peers until they have too.
void linger(const Node &node, std::atomic<unsigned> &busy)
{
    busy--;
    spin_until([&] { return ucp_worker_progress(node.worker), busy == 0; }, "the other threads");
}

double processor_seconds()
{
    return double(clock()) / CLOCKS_PER_SEC;
}

class WakeupThread : public PairTest
{
protected:
    void SetUp() override
    {
        restart(Options().wakeup().threads(UCS_THREAD_MODE_SERIALIZED));
    }

    // Leaves the receiver armed, with nothing on its way.
    void arm_quietly(int fd)
    {
        progress_until(
            [&] {
                return settle(), ucp_worker_arm(receiver->worker) == UCS_OK && !readable(fd, 0);
            },
            "a quiet worker");
    }
};
ON_TRANSPORTS(WakeupThread);

TEST_P(WakeupThread, SignalWakesAndIsConsumed)
{
    int fd = event_fd(*receiver);
    for (int round = 0; round < 3; round++) {
        arm_quietly(fd);
        in_threads(1, [&](unsigned) { EXPECT_OK(ucp_worker_signal(receiver->worker)); });
        EXPECT_TRUE(readable(fd));
    }
}

TEST_P(WakeupThread, SignalBeforeArmIsNotLost)
{
    int fd = event_fd(*receiver);
    EXPECT_OK(ucp_worker_signal(receiver->worker));
    ucp_worker_progress(receiver->worker);
    EXPECT_TRUE(ucp_worker_arm(receiver->worker) == UCS_ERR_BUSY || readable(fd, 0));
}

TEST_P(WakeupThread, SignalEndsAWait)
{
    std::atomic<bool> signalled{false};
    std::thread signaller([&] {
        usleep(30000);
        signalled = true;
        EXPECT_OK(ucp_worker_signal(receiver->worker));
    });
    int returns = 0;
    for (; !signalled; returns++) {
        while (ucp_worker_progress(receiver->worker) != 0)
            ;
        EXPECT_OK(ucp_worker_wait(receiver->worker));
    }
    signaller.join();
    EXPECT_LT(returns, 100) << "the wait does not sleep";
}

// The callback of this receive is due, though no transport has anything to report.
TEST_P(WakeupThread, PendingCallbackForbidsSleep)
{
    Op &sent = tag_send(*ep, NOTHING, 1);
    arrival(*receiver, 1);
    EXPECT_OK(sent.wait());
    arm_quietly(event_fd(*receiver));
    Op &received = tag_recv(*receiver, NOTHING, 1, EXACT, AS_REQUEST);
    sleep_until(*receiver, [&] { return received.done(); });
    Op &again = tag_send(*ep, NOTHING, 2, AS_REQUEST);
    EXPECT_TRUE(ucp_worker_arm(sender->worker) == UCS_ERR_BUSY || readable(event_fd(*sender)));
    expect_all_ok({&again, &tag_recv(*receiver, NOTHING, 2)});
}

TEST_P(WakeupThread, CallersEpollSetReportsTheUserData)
{
    int set = epoll_create1(0);
    Options options = Options().wakeup();
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA;
    options.worker.event_fd = set;
    options.worker.user_data = &options;
    {
        Node node(options);
        progress_until([&] { return ucp_worker_arm(node.worker) == UCS_OK; }, "a quiet worker");
        EXPECT_OK(ucp_worker_signal(node.worker));
        epoll_event event = {};
        EXPECT_EQ(1, epoll_wait(set, &event, 1, DEADLINE_SECONDS * 1000));
        EXPECT_EQ(&options, event.data.ptr);
    }
    EXPECT_EQ(0, close(set));
}

class SleepingThreads : public WakeupThread
{
protected:
    void ping_pong(unsigned rounds)
    {
        Node *nodes[] = {sender, receiver};
        ucp_ep_h eps[] = {*ep, back()};
        const Bytes addresses[] = {receiver->address(), sender->address()};
        std::atomic<unsigned> busy{2};
        in_threads(2, [&](unsigned side) {
            for (unsigned round = 0; round < rounds; round++) {
                if (round % 200 == 100) {
                    ucp_ep_h brief = nodes[side]->connect(addresses[side]);
                    converse(*nodes[side], brief, 2 + side, 2 + !side, 8, 1, SLEEP);
                    complete(*nodes[side], ucp_ep_close_nbx(brief, &PLAIN), SLEEP);
                }
                // Now and then, large messages or enough small ones to fill the queues.
                bool flood = round % 500 == 250;
                size_t size = flood ? 3000 : round % 50 < 5 ? TYPICAL_SIZES[round % 5] : 8;
                converse(*nodes[side], eps[side], side, !side, size, flood ? 1000 : 1, SLEEP);
            }
            complete(*nodes[side], ucp_ep_flush_nbx(eps[side], &PLAIN), SLEEP);
            linger(*nodes[side], busy);
        });
    }

    // Returns how often the two idle workers woke up.
    int idle_for(double seconds)
    {
        pollfd events[] = {{event_fd(*sender), POLLIN, 0}, {event_fd(*receiver), POLLIN, 0}};
        int wakeups = 0;
        for (double end = seconds_now() + seconds; seconds_now() < end; wakeups++) {
            progress_all();
            if (ucp_worker_arm(sender->worker) == UCS_OK &&
                ucp_worker_arm(receiver->worker) == UCS_OK)
                poll(events, 2, std::max(0, int((end - seconds_now()) * 1000)) + 1);
        }
        return wakeups;
    }
};
ON_TRANSPORTS(SleepingThreads, 0, OWN_WORKER);

TEST_P(SleepingThreads, MissNoWakeup)
{
    ping_pong(600);
}

TEST_P(SleepingThreads, MessageWakesAnArmedWorker)
{
    int fd = event_fd(*receiver);
    // The first message also has to open the link.
    for (size_t size : TYPICAL_SIZES) {
        arm_quietly(fd);
        receiver->paused = true;
        Bytes out = pattern(size, 1);
        Op &sent = tag_send(*ep, out, 1);
        progress_until([&] { return readable(fd, 0); }, "the wake-up");
        receiver->paused = false;
        recv_pattern(*receiver, size, 1);
        EXPECT_OK(sent.wait());
    }
}

// An event loop waits for the descriptor while its other tasks call progress.
TEST_P(SleepingThreads, ProgressAfterArmingLosesNoWakeup)
{
    int fd = event_fd(*receiver);
    exchange(*ep, *receiver);
    arm_quietly(fd);
    ucp_worker_progress(receiver->worker);
    receiver->paused = true;
    send_pattern(*ep, 8, 1);
    progress_until([&] { return readable(fd, 0); }, "the wake-up");
    receiver->paused = false;
    recv_pattern(*receiver, 8, 1);
}

// It may have completed the very request that the sleeper waits for.
TEST_P(WakeupThread, ProgressByAnotherThreadWakesTheSleeper)
{
    int fd = event_fd(*receiver);
    arm_quietly(fd);
    in_threads(1, [&](unsigned) { ucp_worker_progress(receiver->worker); });
    EXPECT_TRUE(readable(fd, 0));
}

TEST_P(SleepingThreads, SleepingTargetServesRemoteAccessAndClose)
{
    Bytes memory(MiB), out = pattern(MiB, 1), in = blank(MiB);
    Region region(*receiver, memory.data(), MiB);
    Remote remote(*ep, region.describe());
    std::atomic<bool> finished{false};
    std::thread target([&] {
        while (!finished)
            EXPECT_TRUE(ucp_worker_progress(receiver->worker) != 0 ||
                        ucp_worker_wait(receiver->worker) == UCS_OK);
    });
    in_threads(1, [&](unsigned) {
        complete(*sender, ucp_put_nbx(*ep, out.data(), MiB, remote.base, remote.key, &PLAIN),
                 SLEEP);
        complete(*sender, ucp_ep_flush_nbx(*ep, &PLAIN), SLEEP);
        complete(*sender, ucp_get_nbx(*ep, in.data(), MiB, remote.base, remote.key, &PLAIN), SLEEP);
        complete(*sender, ucp_ep_close_nbx(*ep, &PLAIN), SLEEP);
    });
    ep = nullptr;
    finished = true;
    ucp_worker_signal(receiver->worker);
    target.join();
    EXPECT_TRUE(same(out, in));
}

TEST_P(SleepingThreads, WaitMemSeesARemoteWrite)
{
    Region region(*receiver, nullptr, 8);
    Remote remote(*ep, region.describe());
    auto *flag = reinterpret_cast<uint64_t *>(region.memory);
    const uint64_t one = 1;
    std::atomic<unsigned> busy{2};
    in_threads(2, [&](unsigned side) {
        if (side == 0) {
            ASSERT_OK(
                ucp_atomic_post(*ep, UCP_ATOMIC_POST_OP_ADD, one, 8, remote.base, remote.key));
            complete(*sender, ucp_ep_flush_nbx(*ep, &PLAIN));
        }
        while (side == 1 && (ucp_worker_progress(receiver->worker),
                             __atomic_load_n(flag, __ATOMIC_ACQUIRE) != one))
            ucp_worker_wait_mem(receiver->worker, flag);
        linger(side ? *receiver : *sender, busy);
    });
}

TEST_P(SleepingThreads, IdleWorkersStayAsleep)
{
    ping_pong(5);
    settle();
    EXPECT_LT(idle_for(0.1), 30);
}

using LongSleep = SleepingThreads;
ON_TRANSPORTS(LongSleep, 0, OWN_WORKER);

TEST_P(LongSleep, MissesNoWakeupInAMillionExchanges)
{
    ping_pong(1000000);
}

TEST_P(LongSleep, IdleCostsUnderOnePercent)
{
    ping_pong(5);
    idle_for(0.5);
    double before = processor_seconds();
    idle_for(3);
    EXPECT_LT(processor_seconds() - before, 0.03);
}

class Threads : public PairTest
{
protected:
    static constexpr unsigned COUNT = 4;

    void SetUp() override
    {
        restart(Options().threads(UCS_THREAD_MODE_MULTI));
    }

    // The waiting thread serves both workers.
    void wait_on_both(ucs_status_ptr_t request)
    {
        spin_until(
            [&] {
                ucp_worker_progress(sender->worker);
                ucp_worker_progress(receiver->worker);
                return !UCS_PTR_IS_PTR(request) || ucp_request_is_completed(request);
            },
            "a request");
        complete(*sender, request);
    }

    ucp_ep_h open_endpoint(const Node &from, const Bytes &address)
    {
        ucp_ep_params_t params = {};
        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = reinterpret_cast<const ucp_address_t *>(address.data());
        ucp_ep_h handle = nullptr;
        require_ok(ucp_ep_create(from.worker, &params, &handle), "ucp_ep_create");
        return handle;
    }
};
ON_TRANSPORTS(Threads);

TEST_P(Threads, ShareOneEndpoint)
{
    ucp_ep_h eps[] = {*ep, back()};
    std::atomic<unsigned> busy{COUNT};
    in_threads(COUNT, [&](unsigned i) {
        const Node &node = i % 2 ? *receiver : *sender;
        for (unsigned round = 0; round < 30; round++)
            converse(node, eps[i % 2], i, i ^ 1, TYPICAL_SIZES[round % 5], round % 5 < 3 ? 20 : 1,
                     SPIN);
        linger(node, busy);
    });
}

// As in JUCX: one thread progresses and sleeps, and the others only post.
TEST_P(Threads, PostingWakesTheThreadThatProgresses)
{
    restart(Options().wakeup().threads(UCS_THREAD_MODE_MULTI));
    std::atomic<unsigned> busy{2};
    in_threads(4, [&](unsigned i) {
        ucp_worker_h worker = (i % 2 ? receiver : sender)->worker;
        if (i >= 2) {
            while (busy != 0 && (i == 2 || !has(OWN_WORKER)))
                if (ucp_worker_progress(worker) == 0 && busy != 0)
                    require_ok(ucp_worker_wait(worker), "ucp_worker_wait");
            return;
        }
        for (size_t round = 0; round < 50; round++) {
            size_t size = TYPICAL_SIZES[round % 5];
            Bytes data = i ? blank(size) : pattern(size, round);
            void *request = i ? ucp_tag_recv_nbx(worker, data.data(), size, 1, EXACT, &PLAIN)
                              : ucp_tag_send_nbx(*ep, data.data(), size, 1, &PLAIN);
            EXPECT_OK(ucp_worker_signal(worker));
            spin_until(
                [=] { return !UCS_PTR_IS_PTR(request) || ucp_request_is_completed(request); },
                "the other thread's progress");
            complete(*sender, request);
            EXPECT_TRUE(same(pattern(size, round), data));
        }
        busy--;
        ucp_worker_signal(sender->worker);
        ucp_worker_signal(receiver->worker);
    });
}

TEST_P(Threads, CallbacksReenterTheWorker)
{
    struct Chain {
        ucp_ep_h ep;
        ucp_worker_h worker;
        ucp_tag_t tag;
        std::atomic<int> left;

        void post()
        {
            ucp_request_param_t param = {};
            param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            param.user_data = this;
            param.cb.recv = [](void *request, ucs_status_t status, const ucp_tag_recv_info_t *,
                               void *arg) {
                auto *self = static_cast<Chain *>(arg);
                EXPECT_OK(status);
                ucp_request_free(request);
                if (self->left > 1)
                    self->post();
                self->left--;
            };
            void *sent = ucp_tag_send_nbx(ep, nullptr, 0, tag, &PLAIN);
            if (UCS_PTR_IS_PTR(sent))
                ucp_request_free(sent);
            EXPECT_TRUE(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, nullptr, 0, tag, EXACT, &param)));
        }
    };
    ucp_ep_h own = sender->connect(*sender);
    in_threads(COUNT, [&](unsigned i) {
        Chain chain{own, sender->worker, i, {200}};
        chain.post();
        spin_until([&] { return ucp_worker_progress(sender->worker), chain.left == 0; },
                   "the chain");
    });
}

TEST_P(Threads, CancelRacesWithArrival)
{
    in_threads(COUNT, [&](unsigned i) {
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        for (uint64_t round = 0; round < 200; round++) {
            uint64_t in = ~round;
            void *request = ucp_tag_recv_nbx(receiver->worker, &in, 8, i, EXACT, &param);
            void *sent = ucp_tag_send_nbx(*ep, &round, 8, i, &PLAIN);
            ucp_request_cancel(receiver->worker, request);
            if (ucp_request_check_status(request) == UCS_ERR_CANCELED) {
                ucp_request_free(request);
                request = ucp_tag_recv_nbx(receiver->worker, &in, 8, i, EXACT, &param);
            }
            wait_on_both(request);
            wait_on_both(sent);
            ASSERT_EQ(round, in);
        }
    });
}

TEST_P(Threads, MapConnectAndCountTogether)
{
    const uint64_t rounds = 8, adds = 20;
    Region counter(*receiver, nullptr, 8);
    memset(counter.memory, 0, 8);
    const Bytes address = receiver->address();
    in_threads(COUNT, [&](unsigned i) {
        for (uint64_t round = 0; round < rounds; round++) {
            ucp_ep_h link = open_endpoint(*sender, address);
            Bytes out = pattern(20 * KiB, i + round), in = blank(out.size());
            {
                Region region(*receiver, nullptr, out.size());
                Remote own(link, region.describe()), shared(link, counter.describe());
                for (uint64_t n = 0; n < adds; n++)
                    EXPECT_OK(ucp_atomic_post(link, UCP_ATOMIC_POST_OP_ADD, 1, 8, shared.base,
                                              shared.key));
                wait_on_both(ucp_put_nbx(link, out.data(), out.size(), own.base, own.key, &PLAIN));
                wait_on_both(ucp_worker_flush_nbx(sender->worker, &PLAIN));
                wait_on_both(ucp_get_nbx(link, in.data(), in.size(), own.base, own.key, &PLAIN));
            }
            EXPECT_TRUE(same(out, in));
            wait_on_both(ucp_ep_close_nbx(link, &PLAIN));
        }
    });
    const uint64_t total = COUNT * rounds * adds;
    EXPECT_EQ(0, memcmp(&total, counter.memory, 8));
}

TEST_P(Threads, EachHasAWorkerOnOneContext)
{
    std::vector<Bytes> addresses(COUNT);
    std::atomic<unsigned> starting{COUNT}, busy{COUNT};
    in_threads(COUNT, [&](unsigned i) {
        Node node(*sender, Options().threads(UCS_THREAD_MODE_SINGLE));
        addresses[i] = node.address();
        linger(node, starting);
        unsigned peer = has(OWN_WORKER) ? i : i ^ 1;
        ucp_ep_h link = open_endpoint(node, addresses[peer]);
        for (unsigned round = 0; round < 20; round++) {
            Region region(node, nullptr, KiB);
            converse(node, link, i, peer, TYPICAL_SIZES[round % 5], 1, SPIN);
        }
        complete(node, ucp_ep_close_nbx(link, &PLAIN));
        linger(node, busy);
    });
}

TEST_P(Threads, EachStartsItsOwnContext)
{
    in_threads(COUNT, [&](unsigned i) {
        for (int round = 0; round < 3; round++) {
            Node node;
            converse(node, open_endpoint(node, node.address()), i, i, 100, 1, SPIN);
        }
    });
}

} // namespace
