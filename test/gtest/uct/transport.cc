// The contract of uct.h, on every transport.
#include "uct/host.h"

#include <memory>
#include <random>

namespace
{

class Hosts : public testing::TestWithParam<Transport>
{
protected:
    void open(const std::string &transport = "")
    {
        a = std::make_shared<Host>(transport);
        b = GetParam().traits & OWN_WORKER ? a : std::make_shared<Host>(transport);
    }

    void connect()
    {
        near = &a->connect(b->address());
        far = &b->next_accepted();
    }

    ScopedEnv settings{GetParam().settings};
    std::shared_ptr<Host> a, b;
    End *near = nullptr, *far = nullptr;
};

class Link : public Hosts
{
    void SetUp() override
    {
        open();
        connect();
    }
};

// Tests in which the two hosts must differ.
class LinkBetweenTwo : public Link
{
};

void expect_stream(End &end, size_t count, size_t size)
{
    for (size_t n = 0; n < count; n++)
        end.expect(numbered(n, size));
}

void await_failure(End &end)
{
    sleep_until([&] { return end.failure != UCS_OK; }, "the link to fail");
    if (end.link != nullptr && end.link->transport->send != nullptr) {
        EXPECT_FALSE(end.try_send(numbered(0, 8)));
        EXPECT_FALSE(end.try_send(numbered(0, 8), End::RESERVE));
    }
}

TEST_P(Link, PresentsTheHelloAndAgreesOnTheLimit)
{
    EXPECT_TRUE(same(test_hello(), far->hello));
    EXPECT_TRUE(far->link->ready);
    EXPECT_GE(near->link->max_message, 1024U);
    EXPECT_EQ(near->link->max_message, far->link->max_message);
}

TEST_P(Link, CarriesEverySizeBothWays)
{
    const size_t limit = near->link->max_message;
    std::vector<size_t> sizes = sizes_up_to(limit - 1);
    for (size_t size = 3; size < 140; size++)
        sizes.push_back(size);
    sizes.insert(sizes.end(), {limit - 9, limit - 1, limit});
    for (End::Method method : {End::COPY, End::RESERVE, End::LEND}) {
        for (size_t size : sizes) {
            near->send(numbered(size, size), method);
            far->expect(numbered(size, size));
            far->send(numbered(size + 1, size), method);
            near->expect(numbered(size + 1, size));
        }
    }
}

TEST_P(Link, KeepsTheOrderOfMixedTrafficBothWays)
{
    std::mt19937 random(test_seed());
    std::vector<size_t> sizes;
    for (size_t n = 0; n < 3000; n++) {
        auto method = random() % 8 == 0 ? End::LEND : End::Method(random() % 2);
        bool large = method == End::LEND && near->link->transport->send_zc != nullptr;
        size_t limit = random() % 40 != 0 ? 300 : large ? 3 * MiB : near->link->max_message;
        sizes.push_back(random() % (limit + 1));
        near->send(numbered(n, sizes[n]), method);
        far->send(numbered(~n, sizes[n]), method);
        if (random() % 50 == 0)
            (random() % 2 != 0 ? a : b)->progress();
    }
    for (size_t n = 0; n < sizes.size(); n++) {
        far->expect(numbered(n, sizes[n]));
        near->expect(numbered(~n, sizes[n]));
    }
    for (Completion &done : a->completions) {
        run_until([&] { return done.calls != 0; }, "a completion");
        EXPECT_EQ(UCS_OK, done.status);
    }
}

TEST_P(Link, ForgetsAReservationThatIsNotCommitted)
{
    for (size_t n = 0; n < 100; n++) {
        void *room = nullptr;
        run_until([&] { return (room = near->link->transport->reserve(near->link, 500)); }, "room");
        memset(room, 0xff, 500);
        near->send(numbered(n, n), End::Method(n % 2));
        far->expect(numbered(n, n));
        a->progress();
        b->progress();
        ASSERT_TRUE(far->inbox.empty());
    }
}

TEST_P(Link, SendsFromUpcalls)
{
    std::deque<Message> replies;
    auto send_replies = [&] {
        while (!replies.empty() && far->try_send(replies.front()))
            replies.pop_front();
        return near->inbox.size() == 500;
    };
    far->on_message = [&](const Message &message) {
        replies.push_back(message);
        send_replies();
    };
    for (size_t n = 0; n < 500; n++)
        near->send(numbered(n, 200));
    run_until(send_replies, "the replies");
    expect_stream(*near, 500, 200);
}

TEST_P(Link, SendsWhileAccepting)
{
    bool sent = false;
    b->on_accept = [&](End &end) { sent = end.try_send(numbered(1, 100)); };
    connect();
    if (!sent)
        far->send(numbered(1, 100));
    near->expect(numbered(1, 100));
}

TEST_P(Link, KeepsLinksApart)
{
    std::vector<std::pair<End *, End *>> pairs;
    for (size_t i = 0; i < 12; i++) {
        connect();
        pairs.emplace_back(near, far);
    }
    for (size_t n = 0; n < 20 * pairs.size(); n++)
        pairs[n % pairs.size()].first->send(numbered(n, n * 4));
    for (size_t n = 0; n < 20 * pairs.size(); n++)
        pairs[n % pairs.size()].second->expect(numbered(n, n * 4));
}

TEST_P(Link, ServesAQuietLinkBesideABusyOne)
{
    End *busy = near;
    size_t flood = 0;
    far->on_message = [&](const Message &) { flood++; };
    connect();
    run_until([&] { return busy->try_send(numbered(0, 8)) && flood > 1000; }, "a flood");
    near->send(numbered(1, 8));
    run_until([&] { return busy->try_send(numbered(0, 8)) && !far->inbox.empty(); }, "a turn");
    far->expect(numbered(1, 8));
}

TEST_P(Link, ReportsADisconnectAfterWhatWasFlushed)
{
    for (size_t n = 0; n < 200; n++)
        near->send(numbered(n, 1000));
    near->flush();
    near->disconnect();
    await_failure(*far);
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, far->failure) << far->reason;
    EXPECT_TRUE(far->link->ready);
    expect_stream(*far, 200, 1000);
}

TEST_P(Link, EndsWhatIsOutstandingOnDisconnect)
{
    size_t count = 0;
    const size_t size = near->link->transport->send_zc != nullptr ? 16 * MiB : 1000;
    while (count < 8 && near->try_send(numbered(count, size), End::LEND))
        count++;
    if (near->link->transport->flush != nullptr &&
        near->link->transport->flush(near->link, &a->completion()) != UCS_INPROGRESS)
        a->completions.pop_back();
    near->disconnect(UCS_ERR_CANCELED);
    for (const Completion &done : a->completions)
        EXPECT_EQ(UCS_ERR_CANCELED, done.status);
    await_failure(*far);
    EXPECT_LE(far->inbox.size(), count);
    expect_stream(*far, far->inbox.size(), size);
}

TEST_P(Link, PassesARefusalToTheDialler)
{
    b->verdict = UCS_ERR_REJECTED;
    End &refused = a->dial(b->address());
    await_failure(refused);
    EXPECT_EQ(UCS_ERR_REJECTED, refused.failure) << refused.reason;
    near->send(numbered(1, 8));
    far->expect(numbered(1, 8));
}

TEST_P(Link, LeavesNothingBehind)
{
    auto cycle = [&] {
        connect();
        near->send(numbered(1, 8));
        far->expect(numbered(1, 8));
        near->disconnect();
        await_failure(*far);
        far->disconnect();
    };
    cycle();
    size_t before = open_descriptors();
    for (int i = 0; i < 30; i++)
        cycle();
    // A dial that is given up may or may not have been accepted.
    a->dial(b->address()).disconnect();
    wakeups_in(0.02);
    while (!b->accepted.empty()) {
        far = &b->next_accepted();
        await_failure(*far);
        far->disconnect();
    }
    run_until([&] { return open_descriptors() <= before; }, "descriptors to be closed");
}

TEST_P(Link, WakesForEveryMessageAndThenSleeps)
{
    for (size_t n = 0; n < 600; n++) {
        End *from = n % 2 != 0 ? near : far, *to = n % 2 != 0 ? far : near;
        for (size_t i = 0; i <= n % 3; i++)
            from->send(numbered(i, n));
        // Spinning for a while takes a transport into its polled mode.
        if (n % 100 < 50)
            sleep_until([&] { return to->inbox.size() > n % 3; }, "a message");
        expect_stream(*to, n % 3 + 1, n);
    }
    EXPECT_LT(wakeups_in(0.1), 30U);
}

TEST_P(Link, HoldsMessagesBackWhilePaused)
{
    for (size_t n = 0; n < 50; n++) {
        near->send(numbered(n, 8));
        far->expect(numbered(n, 8));
    }
    b->paused = true;
    for (size_t n = 0; n < 5; n++)
        near->send(numbered(n, 100));
    for (int i = 0; i < 100; i++)
        a->progress(), b->progress();
    EXPECT_LT(wakeups_in(0.05), 50U);
    EXPECT_TRUE(far->inbox.empty());
    b->paused = false;
    sleep_until([&] { return far->inbox.size() == 5; }, "the messages that waited");
    expect_stream(*far, 5, 100);
}

TEST_P(LinkBetweenTwo, SendsWhilePaused)
{
    a->paused = true;
    for (size_t n = 0; n < 300; n++)
        near->send(numbered(n, 1000));
    expect_stream(*far, 300, 1000);
}

TEST_P(LinkBetweenTwo, HoldsOutputOnlyAgainstAPromise)
{
    wakeups_in(0.005);
    a->promised = false;
    for (size_t n = 0; n < 4; n++)
        ASSERT_TRUE(near->try_send(numbered(n, 8)));
    if (a->promised)
        a->arm();
    spin_until([&] { return b->progress() == 0 && far->inbox.size() == 4; }, "the whole burst");
    expect_stream(*far, 4, 8);
}

TEST_P(LinkBetweenTwo, PushesBackAndWakesWhenThereIsRoom)
{
    for (size_t size : {size_t(200), near->link->max_message}) {
        size_t count = near->fill(size);
        ASSERT_GT(count, 0U);
        sleep_until([&] { return near->try_send(numbered(count, size)); }, "room");
        sleep_until([&] { return far->inbox.size() > count; }, "the backlog");
        expect_stream(*far, count + 1, size);
    }
}

TEST_P(LinkBetweenTwo, FailsToReachAHostThatHasGone)
{
    Address stale = b->address();
    b.reset();
    await_failure(*near);
    End &late = a->dial(stale);
    await_failure(late);
    EXPECT_FALSE(late.reason.empty());
}

// The other host is in another process.
class Peer : public Hosts
{
protected:
    // The body runs in a child, with a link that it has dialled.
    void start(const std::function<void(End &, const Channel &)> &body)
    {
        child = std::make_unique<Child>([&](const Channel &parent) {
            Host host;
            body(host.connect(address_from(parent)), parent);
        });
        a = std::make_shared<Host>();
        child->tell(bytes_of(a->address()));
        near = &a->next_accepted();
    }

    void start_echo(uint64_t timeout_ms = DEADLINE_SECONDS * 1000UL)
    {
        start([=](End &end, const Channel &) {
            for (;; end.inbox.pop_front()) {
                sleep_until([&] { return !end.inbox.empty(); }, "a request");
                end.host->shorten_peer_timeout(timeout_ms);
                sleep_until([&] { return end.try_send(end.inbox.front()); }, "room");
            }
        });
        near->send(numbered(1, 8));
        near->expect(numbered(1, 8));
        a->shorten_peer_timeout(timeout_ms);
    }

    void kill_and_await_failure()
    {
        child->kill();
        double start = seconds_now();
        await_failure(*near);
        // The promise is a second; this leaves room for a crowded machine.
        EXPECT_LT(seconds_now() - start, 5);
    }

    std::unique_ptr<Child> child;
};

TEST_P(Peer, MissesNoWakeUpInARace)
{
    start_echo();
    for (size_t n = 0; n < 2000; n++) {
        near->send(numbered(n, n % 100));
        sleep_until([&] { return !near->inbox.empty(); }, "a reply");
        near->expect(numbered(n, n % 100));
    }
}

TEST_P(Peer, DiesWhileIdle)
{
    start_echo();
    wakeups_in(0.02);
    kill_and_await_failure();
}

TEST_P(Peer, DiesWithItsQueueFull)
{
    start_echo();
    child->pause();
    near->fill(near->link->max_message);
    kill_and_await_failure();
}

TEST_P(Peer, DiesInMidStream)
{
    start([](End &end, const Channel &) {
        for (size_t n = 0;; n++)
            end.send(numbered(n, end.link->max_message - 3), End::Method(n % 3));
    });
    const size_t size = near->link->max_message - 3;
    run_until([&] { return near->inbox.size() > 20; }, "the stream");
    kill_and_await_failure();
    expect_stream(*near, near->inbox.size(), size);
}

TEST_P(Peer, IsNotDeadWhileStopped)
{
    start_echo(300);
    child->pause();
    const size_t size = near->link->max_message, count = near->fill(size);
    wakeups_in(0.7);
    child->resume();
    expect_stream(*near, count, size);
}

TEST_P(Peer, MayExitOnceItHasFlushed)
{
    start([](End &end, const Channel &) {
        for (size_t n = 0; n < 2000; n++)
            end.send(numbered(n, 1000));
        end.flush();
        _exit(HasFailure());
    });
    // Input that it may never read must not cost it its output.
    run_until([&] { return near->try_send(numbered(0, 8)), near->failure != UCS_OK; }, "its exit");
    expect_stream(*near, 2000, 1000);
    EXPECT_TRUE(child->succeeded());
}

class Rma : public Hosts
{
protected:
    struct Region {
        Region(Host &host, Bytes contents) : domain(host.iface->device->domain), bytes(contents)
        {
            require(domain->reg(domain, bytes.data(), bytes.size(),
                                UCT_LOCAL_WRITE | UCT_REMOTE_READ | UCT_REMOTE_WRITE,
                                &memory) == UCS_OK,
                    "a registration");
        }
        Region(const Region &) = delete;
        ~Region()
        {
            domain->dereg(domain, &memory);
        }

        uct_domain *domain;
        Bytes bytes;
        uct_memory memory = {};
    };

    void SetUp() override
    {
        // The row of a bulk transport is named after it, and its settings allow another too.
        open(GetParam().name);
        ASSERT_NE(nullptr, a->iface->transport->rma);
        connect();
        run_until([this] { return near->link->rma; }, "rma to work");
    }

    static uct_rma describe(uct_opcode opcode, Region &local, Region &remote, size_t offset,
                            size_t length)
    {
        uct_rma rma = {};
        rma.opcode = opcode;
        rma.buffer = &local.bytes[offset];
        rma.memory = &local.memory;
        rma.length = length;
        rma.remote_address = uintptr_t(&remote.bytes[offset]);
        rma.key = remote.memory.key;
        return rma;
    }

    void post(const uct_rma &rma)
    {
        run_until([&] { return near->link->transport->rma(near->link, &rma); }, "room for rma");
    }

    void perform(uct_rma rma)
    {
        Completion &done = a->completion();
        rma.completion = &done;
        post(rma);
        sleep_until([&] { return done.calls != 0; }, "the rma");
        ASSERT_EQ(UCS_OK, done.status);
    }

    void add_and_swap(Region &target)
    {
        Region result(*a, blank(8));
        uct_rma rma = describe(UCT_FETCH_ADD, result, target, 0, 8);
        auto old_value = [&](uct_opcode opcode, uint64_t operand, uint64_t compare) {
            rma.opcode = opcode;
            rma.memory = nullptr;
            rma.operand = operand;
            rma.compare = compare;
            perform(rma);
            return result.bytes;
        };
        const uint64_t first = 0x01020304fffffffe, second = first + 3, third = 9;
        memcpy(target.bytes.data(), &first, 8);
        EXPECT_EQ(bytes_of(first), old_value(UCT_FETCH_ADD, 3, 0));
        EXPECT_EQ(bytes_of(second), old_value(UCT_COMPARE_SWAP, 7, first));
        EXPECT_EQ(bytes_of(second), old_value(UCT_COMPARE_SWAP, third, second));
        EXPECT_TRUE(holds(target.bytes.data(), bytes_of(third)));
    }
};

TEST_P(Rma, TouchesExactlyItsRange)
{
    const size_t limit = std::min(a->iface->max_rma, 2 * MiB), total = limit + 16;
    Region source(*a, pattern(total, 1)), target(*b, blank(total)), copy(*a, blank(total));
    for (size_t size : sizes_up_to(limit)) {
        if (size == 0 || size > limit)
            continue;
        Bytes expected = blank(size + 8);
        std::copy_n(&source.bytes[3], size, &expected[3]);
        perform(describe(UCT_PUT, source, target, 3, size));
        ASSERT_TRUE(holds(target.bytes.data(), expected)) << "put of " << size;
        perform(describe(UCT_GET, copy, target, 3, size));
        ASSERT_TRUE(holds(copy.bytes.data(), expected)) << "get of " << size;
    }
    if (a->iface->atomics)
        add_and_swap(target);
}

TEST_P(Rma, FlushCoversThePutsWithNoCompletion)
{
    const size_t size = 24, count = 3000;
    Region source(*a, pattern(size * count, 1)), target(*b, blank(size * count));
    for (size_t n = 0; n < count; n++) {
        uct_rma rma = describe(UCT_PUT, source, target, n * size, size);
        if (n % 2 != 0 && size <= a->iface->max_rma_copy)
            rma.memory = nullptr;
        else
            rma.completion = &a->completion();
        post(rma);
    }
    near->flush();
    for (size_t n = 1; n < count && size <= a->iface->max_rma_copy; n += 2)
        ASSERT_TRUE(holds(&target.bytes[n * size], slice(source.bytes, n * size, size))) << n;
    for (Completion &done : a->completions) {
        run_until([&] { return done.calls != 0; }, "a completion");
        EXPECT_EQ(UCS_OK, done.status);
    }
    EXPECT_TRUE(same(source.bytes, target.bytes));
}

TEST_P(Rma, EndsOnDisconnectAndTouchesNothingAfterwards)
{
    const size_t size = std::min(a->iface->max_rma, MiB);
    Region local(*a, blank(size)), remote(*b, pattern(size, 1));
    uct_rma rma = describe(UCT_GET, local, remote, 0, size);
    do
        rma.completion = &a->completion();
    while (a->completions.size() <= 16 && near->link->transport->rma(near->link, &rma));
    a->completions.pop_back();
    near->disconnect();
    for (const Completion &done : a->completions)
        EXPECT_EQ(1U, done.calls);
    std::fill(local.bytes.begin(), local.bytes.end(), 0);
    wakeups_in(0.05);
    EXPECT_TRUE(same(Bytes(size), local.bytes));
}

// Without cross-process copy, shm has no rma.
std::vector<Transport> with_rma()
{
    std::vector<Transport> rows;
    for (const Transport &row : transports(ONE_SIDED))
        if (strstr(row.settings, "WEFT_SHM_CMA=n") == nullptr)
            rows.push_back(row);
    return rows;
}

ON_TRANSPORTS(Link);
ON_TRANSPORTS(LinkBetweenTwo, 0, OWN_WORKER);
ON_TRANSPORTS(Peer, 0, OWN_WORKER);
INSTANTIATE_TEST_SUITE_P(, Rma, testing::ValuesIn(with_rma()), transport_name);

} // namespace
