// What is particular to tcp: system calls, strangers, descriptor limits, and real networks.
#include "common/network.h"
#include "uct/host.h"

#include <csignal>
#include <memory>
#include <netinet/tcp.h>
#include <random>
#include <sys/resource.h>
#include <unistd.h>

namespace
{

const tcp_link_record &counters(const End &end)
{
    return *tcp_link(end.link)->record;
}

void await_failure(End &end)
{
    sleep_until([&] { return end.failure != UCS_OK; }, "the link to fail");
}

std::vector<std::string> candidates(const Host &host, const Address &address)
{
    uct_ip_address found[UCT_IP_CANDIDATES];
    char text[UCT_IP_TEXT];
    std::vector<std::string> names(
        uct_ip_unpack(tcp_ip(host.iface), address.bytes, address.length, found));
    for (size_t i = 0; i < names.size(); i++)
        names[i] = std::string(text, strrchr(uct_ip_format(&found[i], text), ':') - text);
    return names;
}

// A plain socket, connected to the port of one of the test's hosts.
class Stranger
{
public:
    Stranger(const Host &host, const Address &address)
    {
        uct_ip_address found[UCT_IP_CANDIDATES];
        require(uct_ip_unpack(tcp_ip(host.iface), address.bytes, address.length, found) == 1,
                "one address");
        fd = socket(found->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        const int on = 1;
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
        require(connect(fd, &found->any, uct_ip_length(found)) == 0, "a connection");
    }
    Stranger(const Stranger &) = delete;
    ~Stranger()
    {
        close(fd);
    }

    void write(const Bytes &bytes) const
    {
        require(send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL) == ssize_t(bytes.size()),
                "a write");
    }

    End &introduce(Host &host) const
    {
        write(bytes_of(tcp_greeting(TCP_HELLO, UCS_OK, host.uid)));
        return host.next_accepted();
    }

    void await_close() const
    {
        char scrap[256];
        run_until(
            [&] {
                ssize_t result = recv(fd, scrap, sizeof(scrap), MSG_DONTWAIT);
                return result == 0 || (result < 0 && errno != EAGAIN);
            },
            "the connection to be closed");
    }

    int fd;
};

class Tcp : public testing::Test
{
protected:
    void round_trip(size_t n = 0)
    {
        near->send(numbered(n, 8));
        far->expect(numbered(n, 8));
        far->send(numbered(n, 8));
        near->expect(numbered(n, 8));
    }

    ScopedEnv settings{"UCX_TLS=tcp"};
    std::unique_ptr<Host> a = std::make_unique<Host>(), b = std::make_unique<Host>();
    End *near = &a->connect(b->address()), *far = &b->next_accepted();
};

TEST_F(Tcp, ListensOnLoopbackAloneAndRestsWithoutLinks)
{
    uct_ip_address bound;
    socklen_t length = sizeof(bound);
    char text[UCT_IP_TEXT];
    ASSERT_EQ(0, getsockname(tcp_iface(b->iface)->listener.fd, &bound.any, &length));
    EXPECT_STREQ(counters(*near).remote, uct_ip_format(&bound, text));
    EXPECT_EQ(0, strncmp(text, "127.0.0.1:", 10)) << text;
    near->disconnect();
    EXPECT_FALSE(a->iface->active);
}

// The listener hands its choice down. A socket that began with BBR would go on being paced.
TEST_F(Tcp, LoopbackUsesRenoFromTheStart)
{
    for (int fd : {tcp_iface(b->iface)->listener.fd, tcp_link(near->link)->watch.fd,
                   tcp_link(far->link)->watch.fd}) {
        char name[16] = {};
        socklen_t length = sizeof(name) - 1;
        ASSERT_EQ(0, getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &length));
        EXPECT_STREQ("reno", name);
    }
}

TEST_F(Tcp, NeverHoldsAPingPongBack)
{
    for (size_t n = 0; n < 50; n++) {
        uint64_t before = counters(*near).writes;
        ASSERT_TRUE(near->try_send(numbered(n, 8)));
        ASSERT_EQ(before + 1, counters(*near).writes);
        far->expect(numbered(n, 8));
        far->send(numbered(n, 8));
        near->expect(numbered(n, 8));
    }
    EXPECT_EQ(0U, tcp_link(near->link)->watch.events) << "the busy socket is still in epoll";
}

TEST_F(Tcp, SharesSystemCallsInABurstAndAmongItsReplies)
{
    far->on_message = [&](const Message &message) { EXPECT_TRUE(far->try_send(message)); };
    uint64_t answered = counters(*far).writes;
    for (size_t n = 0; n < 1000; n++)
        ASSERT_TRUE(near->try_send(numbered(n, 8), End::Method(n % 2)));
    EXPECT_EQ(1U, counters(*near).writes);
    EXPECT_TRUE(a->promised);
    for (size_t n = 0; n < 1000; n++)
        near->expect(numbered(n, 8));
    EXPECT_EQ(2U, counters(*near).writes);
    EXPECT_LE(counters(*far).writes - answered, counters(*far).reads + 1000 / 64);
    EXPECT_EQ(counters(*near).sent, counters(*far).received);
}

TEST_F(Tcp, DeliversInBatchesThatSurviveAPauseAndADisconnect)
{
    End &other = a->connect(b->address()), &other_far = b->next_accepted();
    for (size_t n = 0; n < 1000; n++)
        ASSERT_TRUE(near->try_send(numbered(n, 8)));
    a->arm();
    run_until([&] { return far->inbox.size() > 1; }, "a batch");
    const size_t delivered = far->inbox.size();
    EXPECT_LT(delivered, 200U);
    EXPECT_FALSE(b->arm());
    b->paused = true;
    EXPECT_LT(wakeups_in(0.01), 10U);
    EXPECT_EQ(delivered, far->inbox.size());
    b->paused = false;
    far->disconnect();
    other.send(numbered(1, 8));
    other_far.expect(numbered(1, 8));
}

TEST_F(Tcp, FlushesByReceiptOrByTheKernelAlone)
{
    // In a ping-pong, the kernel delays its acknowledgements.
    for (size_t n = 0; n < 30; n++)
        round_trip(n);
    near->send(numbered(1, 8));
    near->flush();
    const tcp_output &out = tcp_link(near->link)->out;
    run_until([&] { return out.confirmed == out.written; }, "the receipt");
    b->paused = true;
    near->send(numbered(2, 8));
    near->flush();
}

TEST_F(Tcp, FlushWaitsWhileThePeerIsFull)
{
    b->paused = true;
    while (counters(*near).stalls == 0)
        near->send(numbered(0, 1000));
    Completion &done = a->completion();
    ASSERT_EQ(UCS_INPROGRESS, near->link->transport->flush(near->link, &done));
    wakeups_in(0.05);
    EXPECT_EQ(0U, done.calls);
    b->paused = false;
    sleep_until([&] { return done.calls != 0; }, "the flush");
    EXPECT_EQ(UCS_OK, done.status);
}

TEST_F(Tcp, DeliversItsBacklogAfterADisconnectWithInputStillComing)
{
    far->send(numbered(0, 8));
    size_t count = near->fill(5000);
    far->send(numbered(0, 8));
    b->arm();
    near->disconnect();
    run_until([&] { return far->try_send(numbered(0, 8)), far->failure != UCS_OK; }, "the end");
    for (size_t n = 0; n < count; n++)
        far->expect(numbered(n, 5000));
    run_until([&] { return ucs_list_empty(&tcp_iface(a->iface)->links); }, "the socket to close");
}

TEST_F(Tcp, DeliversWhatTheKernelHoldsAfterClosingWithUnreadInput)
{
    for (size_t n = 0; counters(*near).stalls == 0; n++)
        ASSERT_TRUE(near->try_send(numbered(n, 100 * KiB)));
    const size_t count = counters(*near).sent / tcp_frame_size(100 * KiB);
    ASSERT_TRUE(far->try_send(numbered(0, 8)));
    a.reset();
    await_failure(*far);
    for (size_t n = 0; n < count; n++)
        far->expect(numbered(n, 100 * KiB));
}

TEST_F(Tcp, KeepsNoBufferForAnIdleLink)
{
    for (size_t n = 0; n < 100; n++) {
        near = &a->connect(b->address());
        far = &b->next_accepted();
        near->send(numbered(n, TCP_MAX_MESSAGE));
        far->expect(numbered(n, TCP_MAX_MESSAGE));
    }
    for (Host *host : {a.get(), b.get()}) {
        for (End &end : host->ends) {
            EXPECT_EQ(nullptr, tcp_link(end.link)->in.buffer.data);
            EXPECT_EQ(nullptr, tcp_link(end.link)->out.buffer.data);
        }
    }
    EXPECT_LE(sizeof(struct tcp_link), 512U);
}

TEST_F(Tcp, ReassemblesFramesCutAtAnyByte)
{
    Stranger peer(*a, b->address());
    End &end = peer.introduce(*b);
    Bytes stream;
    for (size_t n = 0; n < 12; n++) {
        Message message = numbered(n, n * 3);
        Bytes header = bytes_of(tcp_frame{message.word, uint32_t(n * 3), uint16_t(message.type),
                                          uint16_t(n % 2 != 0 ? TCP_PLACED : TCP_MESSAGE)});
        stream.insert(stream.end(), header.begin(), header.end());
        stream.insert(stream.end(), message.data.begin(), message.data.end());
        stream.resize(ucs_align_up(stream.size(), 8));
    }
    for (size_t piece = 1; piece < 50; piece++) {
        for (size_t at = 0; at < stream.size(); at += piece) {
            Bytes bytes = slice(stream, at, std::min(piece, stream.size() - at));
            uint64_t total = counters(end).received + bytes.size();
            peer.write(bytes);
            run_until([&] { return counters(end).received == total; }, "a piece");
        }
        for (size_t n = 0; n < 12; n++)
            end.expect(numbered(n, n * 3));
    }
}

TEST_F(Tcp, DropsStrangersAndNothingElse)
{
    const std::string request = "GET / HTTP/1.1\r\n";
    Stranger browser(*a, b->address()), cut(*a, b->address()), silent(*a, b->address()),
        newer(*a, b->address());
    struct tcp_greeting greeting = tcp_greeting(TCP_HELLO, UCS_OK, b->uid);
    browser.write(Bytes(request.begin(), request.end()));
    cut.write(slice(bytes_of(greeting), 0, 20));
    shutdown(cut.fd, SHUT_WR);
    greeting.version++;
    newer.write(bytes_of(greeting));
    for (const Stranger *stranger : {&browser, &cut, &newer})
        stranger->await_close();
    round_trip();
    EXPECT_LT(wakeups_in(0.05), 10U);
    tcp_callers_check(tcp_iface(b->iface), ucs_now() + 60 * UCS_SECOND);
    silent.await_close();
    EXPECT_EQ(4U, tcp_iface(b->iface)->record->strays);
    EXPECT_TRUE(b->accepted.empty());
}

TEST_F(Tcp, FailsOnlyTheLinkThatCarriesNonsense)
{
    for (tcp_frame frame :
         {tcp_frame{0, TCP_MAX_MESSAGE + 1, 0, TCP_MESSAGE},
          tcp_frame{0, TCP_MAX_PLACED + 1, 0, TCP_PLACED}, tcp_frame{1, 8, 0, TCP_PLACED},
          tcp_frame{0, 8, 0, TCP_FLUSH}, tcp_frame{9999, 0, 0, TCP_RECEIPT},
          tcp_frame{1, 0, 0, TCP_RETURN}, tcp_frame{0, 0, 0, 77}}) {
        Stranger peer(*a, b->address());
        End &end = peer.introduce(*b);
        end.refuses_to_place = frame.word == 1;
        peer.write(bytes_of(frame));
        await_failure(end);
        EXPECT_EQ(UCS_ERR_IO_ERROR, end.failure);
        peer.await_close();
        round_trip();
    }
}

TEST_F(Tcp, DialsAgainIfItWasTooSlowToSayHello)
{
    End &slow = a->dial(b->address());
    spin_until([&] { return b->progress(), !ucs_list_empty(&tcp_iface(b->iface)->callers); },
               "the call");
    tcp_callers_check(tcp_iface(b->iface), ucs_now() + 60 * UCS_SECOND);
    run_until([&] { return slow.link->ready || slow.failure != UCS_OK; }, "the second call");
    EXPECT_EQ(UCS_OK, slow.failure) << slow.reason;
}

TEST_F(Tcp, KeepsItsHelloFromTheWrongWorker)
{
    Address stale = b->address();
    stale.uid++;
    End &end = a->dial(stale);
    await_failure(end);
    EXPECT_NE(std::string::npos, end.reason.find("stale")) << end.reason;
    EXPECT_TRUE(b->accepted.empty());
}

// Returns null if the link has no room.
Completion *try_pages(End &end, const Message &message)
{
    Completion &done = end.host->completion();
    done.buffer = message.data;
    if (end.link->transport->send_pages(end.link, message.type, message.word, done.buffer.data(),
                                        done.buffer.size(), nullptr, &done))
        return &done;
    end.host->completions.pop_back();
    return nullptr;
}

Completion &send_pages(End &end, const Message &message)
{
    Completion *done = nullptr;
    run_until([&] { return (done = try_pages(end, message)) != nullptr; }, "room for pages");
    return *done;
}

void expect_success(const Host &host)
{
    for (const Completion &done : host.completions) {
        sleep_until([&] { return done.calls != 0; }, "a completion");
        EXPECT_EQ(UCS_OK, done.status);
    }
}

TEST_F(Tcp, MixesPagesWithOtherTrafficBothWays)
{
    std::mt19937 random(test_seed());
    std::vector<size_t> sizes;
    for (size_t n = 0; n < 200; n++) {
        const unsigned way = random() % 3;
        sizes.push_back(random() % (way != 0 && random() % 4 == 0 ? MiB : 100));
        for (End *end : {near, far}) {
            if (way == 2)
                send_pages(*end, numbered(n, sizes[n]));
            else
                end->send(numbered(n, sizes[n]), way == 1 ? End::LEND : End::COPY);
        }
    }
    expect_success(*a);
    expect_success(*b);
    for (End *end : {near, far}) {
        for (size_t n = 0; n < sizes.size(); n++)
            end->expect(numbered(n, sizes[n]));
        EXPECT_NE(0U, counters(*end).spliced);
    }
}

TEST_F(Tcp, KeepsPagesUntilTheyAreReadAndThePipeUntilItIsIdle)
{
    const size_t descriptors = open_descriptors();
    b->paused = true;
    const Completion &done = send_pages(*near, numbered(1, 20 * KiB + 1));
    EXPECT_EQ(20 * KiB + 1, counters(*near).spliced);
    near->flush();
    sleep_until([&] { return open_descriptors() == descriptors; }, "the pipe to close");
    EXPECT_EQ(0U, done.calls);
    b->paused = false;
    expect_success(*a);
    far->expect(numbered(1, 20 * KiB + 1));
}

TEST_F(Tcp, FullLinkKeepsItsPagesFromTheOthers)
{
    const tcp_pipe &pipe = tcp_iface(a->iface)->pipe;
    Host third;
    End &other = a->connect(third.address()), &other_far = third.next_accepted();
    for (size_t n = 0; n < 2; n++) {
        near = &a->connect(b->address());
        far = &b->next_accepted();
        b->paused = true;
        const Completion &stuck = send_pages(*near, numbered(n, 16 * MiB));
        ASSERT_NE(0U, pipe.held);
        ASSERT_NE(nullptr, try_pages(other, numbered(2, MiB)));
        other_far.expect(numbered(2, MiB));
        if (n == 1) {
            near->disconnect();
            EXPECT_EQ(UCS_ERR_CANCELED, stuck.status);
        } else {
            sleep_until([&] { return pipe.fds[0] < 0; }, "the pipe to close");
            b->paused = false;
            far->expect(numbered(n, 16 * MiB));
            expect_success(*a);
        }
    }
    const uint64_t spliced = counters(other).spliced;
    send_pages(other, numbered(3, MiB));
    other_far.expect(numbered(3, MiB));
    EXPECT_EQ(spliced + MiB, counters(other).spliced);
}

TEST_F(Tcp, RefusesTheReturnOfPagesThatItHasNotSent)
{
    Stranger peer(*a, b->address());
    End &end = peer.introduce(*b);
    const Completion &done = send_pages(end, numbered(1, 16 * MiB));
    peer.write(bytes_of(tcp_frame{1, 0, 0, TCP_RETURN}));
    await_failure(end);
    EXPECT_EQ(UCS_ERR_IO_ERROR, end.failure);
    EXPECT_EQ(0U, done.calls);
}

TEST(TcpSignals, PagesForADeadSocketLeaveSigpipeAsItWas)
{
    ScopedEnv settings("UCX_TLS=tcp");
    auto body = [](const Channel &) {
        sigset_t broken, now;
        sigemptyset(&broken);
        sigaddset(&broken, SIGPIPE);
        require(signal(SIGPIPE, SIG_DFL) != SIG_ERR, "the default action");
        Host a, b;
        for (const auto &[blocked, pending] : {std::pair(0, 0), {1, 0}, {1, 1}}) {
            End &near = a.connect(b.address());
            b.next_accepted();
            pthread_sigmask(blocked != 0 ? SIG_BLOCK : SIG_UNBLOCK, &broken, nullptr);
            require(pending == 0 || raise(SIGPIPE) == 0, "a signal");
            // The header has gone, so it is the next pages that meet the end of the socket.
            b.paused = true;
            send_pages(near, numbered(1, 16 * MiB));
            shutdown(tcp_link(near.link)->watch.fd, SHUT_WR);
            await_failure(near);
            b.paused = false;
            EXPECT_EQ(pending == 0, counters(near).spliced != 0);
            sigpending(&now);
            EXPECT_EQ(pending, sigismember(&now, SIGPIPE));
            pthread_sigmask(SIG_BLOCK, nullptr, &now);
            EXPECT_EQ(blocked, sigismember(&now, SIGPIPE));
        }
    };
    EXPECT_TRUE(Child(body).succeeded());
}

TEST(TcpLimits, TurnsCallersAwayWhenOutOfDescriptors)
{
    ScopedEnv settings("UCX_TLS=tcp");
    Child server([](const Channel &parent) {
        const rlimit limit = {64, 64};
        Host host;
        require(setrlimit(RLIMIT_NOFILE, &limit) == 0, "a lower limit");
        *ucs_process->log_level = UCS_LOG_LEVEL_ERROR;
        parent.tell(bytes_of(host.address()));
        unsigned wakeups = 0;
        while (!parent.has_message())
            wakeups += wakeups_in(0.05) - 1;
        EXPECT_LT(wakeups, 2000U) << "accept spins";
    });
    Host client;
    Address address = address_from(server);
    // Silent strangers take every descriptor, but not for long.
    std::list<Stranger> strangers;
    for (int i = 0; i < 70; i++)
        strangers.emplace_back(client, address);
    End &first = client.connect(address);
    strangers.clear();
    End *last = nullptr;
    do {
        last = &client.dial(address);
        sleep_until([&] { return last->failure != UCS_OK || last->link->ready; }, "an answer");
    } while (last->failure == UCS_OK);
    EXPECT_EQ(UCS_ERR_EXCEEDS_LIMIT, last->failure);
    EXPECT_NE(std::string::npos, last->reason.find("ulimit -n")) << last->reason;
    EXPECT_GT(client.ends.size(), 30U);
    first.send(numbered(0, 8));
    first.flush();
    server.tell();
    EXPECT_TRUE(server.succeeded());
}

class TcpNetwork : public NetworkTest
{
protected:
    // The first host dials the second.
    static void expect_route(const std::string &first_setup, const std::string &second_setup,
                             const std::vector<std::string> &order, const std::string &winner)
    {
        two_hosts({first_setup,
                   [&](const Channel &other) {
                       Host host;
                       Address address = address_from(other);
                       EXPECT_EQ(order, candidates(host, address));
                       End &end = host.connect(address);
                       EXPECT_EQ(0U, std::string(counters(end).remote).find(winner));
                       end.expect(numbered(1, 100 * KiB));
                   }},
                  {second_setup, [&](const Channel &other) {
                       Host host;
                       other.tell(bytes_of(host.address()));
                       End &end = host.next_accepted();
                       end.send(numbered(1, 100 * KiB));
                       await_failure(end);
                   }});
    }

    ScopedEnv settings{"UCX_TLS=tcp"};
};

TEST_F(TcpNetwork, PassesOverBridgesAndOverlays)
{
    auto clutter = [](const std::string &overlay) {
        return "ip link add name docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0;"
               "ip link add name overlay up type veth peer name guest;"
               "ip link add name port up master docker0 type veth peer name inside;"
               "ip link set guest up; ip link set inside up; ip address add " +
               overlay + "/32 dev overlay;";
    };
    expect_route(clutter("10.9.0.1") + FIRST_ADDRESS, clutter("10.9.0.2") + SECOND_ADDRESS,
                 {"10.0.0.2", "10.9.0.2"}, "10.0.0.2:");
}

TEST_F(TcpNetwork, GetsPastAnAddressThatSwallowsPackets)
{
    // Waiting for the first address to fail would pass the deadline.
    settings.set("WEFT_PEER_TIMEOUT", "10m");
    expect_route("ip address add 10.1.0.1/24 dev wire; ip address add fd01::1/64 dev wire nodad;"
                 "ip neighbour add 10.1.0.2 lladdr 02:00:00:00:00:99 dev wire",
                 "ip address add 10.1.0.2/24 dev wire; ip address add fd01::2/64 dev wire nodad",
                 {"10.1.0.2", "[fd01::2]"}, "[fd01::2]:");
}

TEST_F(TcpNetwork, MakesOneLinkWhenManyAddressesWork)
{
    auto many = [](const std::string &host) {
        return "for net in 1 2 3 4 5 6 7 8 9; do ip address add 10.$net.0." + host +
               "/24 dev wire; done";
    };
    two_hosts({many("1"),
               [](const Channel &other) {
                   Host host;
                   End &end = host.dial(address_from(other));
                   wakeups_in(0.2);
                   other.tell();
                   end.expect(numbered(1, 8));
                   other.listen();
               }},
              {many("2"), [](const Channel &other) {
                   Host host;
                   EXPECT_LE(host.address().length, size_t(UCT_IP_PACKED_MAX));
                   other.tell(bytes_of(host.address()));
                   other.listen();
                   host.next_accepted().send(numbered(1, 8));
                   wakeups_in(0.05);
                   EXPECT_EQ(1U, host.ends.size());
                   other.tell();
               }});
}

TEST_F(TcpNetwork, BurstsInWholePacketsLoseNoByte)
{
    auto each = [](const std::function<void(const Message &, End::Method)> &action) {
        std::mt19937 random(test_seed());
        for (size_t n = 0; n < 150; n++) {
            const auto method = End::Method(random() % 3);
            const size_t size = random() % (method == End::LEND ? 600 * KiB : 256 * KiB);
            action(numbered(n, size), method);
        }
    };
    two_hosts({FIRST_ADDRESS,
               [&](const Channel &other) {
                   Host host;
                   End &end = host.connect(address_from(other));
                   each([&](const Message &message, auto method) { end.send(message, method); });
                   expect_success(host);
                   end.flush();
                   EXPECT_NE(0U, tcp_link(end.link)->out.packet);
               }},
              {SECOND_ADDRESS, [&](const Channel &other) {
                   Host host;
                   other.tell(bytes_of(host.address()));
                   End &end = host.next_accepted();
                   each([&](const Message &message, auto) { end.expect(message); });
                   await_failure(end);
               }});
}

// One wait covers a link that is idle, one that is full, one that is sending, and a new dial.
TEST_F(TcpNetwork, OutlastsAStoppedPeerButNotACutWire)
{
    settings.set("WEFT_PEER_TIMEOUT", "1s");
    auto expect_timeouts = [](Host &host) {
        double start = seconds_now();
        for (End &end : host.ends) {
            await_failure(end);
            if (end.link != nullptr && *counters(end).remote != '\0') {
                EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, end.failure) << end.reason;
            }
        }
        // The kernel alone would take minutes.
        EXPECT_LT(seconds_now() - start, 10);
    };
    two_hosts({FIRST_ADDRESS,
               [&](const Channel &other) {
                   Host host;
                   Address address = address_from(other);
                   host.connect(address);
                   End &full = host.connect(address), &sending = host.connect(address);
                   other.listen();
                   full.fill(10 * KiB);
                   End &waiting = host.dial(address);
                   wakeups_in(2);
                   for (const End &end : host.ends)
                       ASSERT_EQ(UCS_OK, end.failure) << end.reason;
                   EXPECT_FALSE(waiting.link->ready);
                   other.tell();
                   other.listen();
                   sending.send(numbered(0, 8));
                   host.dial(address);
                   expect_timeouts(host);
               }},
              {SECOND_ADDRESS, [&](const Channel &other) {
                   Host host;
                   other.tell(bytes_of(host.address()));
                   End &sending = host.next_accepted();
                   host.next_accepted();
                   host.next_accepted();
                   other.tell();
                   other.listen();
                   shell("ip address flush dev wire");
                   other.tell();
                   sending.send(numbered(0, 8));
                   expect_timeouts(host);
               }});
}

} // namespace
