// What is particular to the RDMA transports. check.sh gives each suite the fabric that it needs.
#include "ib/inside.h"
#include "sim/control.h"
#include "uct/host.h"

#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <memory>
#include <poll.h>
#include <random>
#include <set>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <thread>

namespace
{

constexpr uint32_t PSNS = 1 << 24;
constexpr unsigned ALL_RIGHTS = UCT_LOCAL_WRITE | UCT_REMOTE_READ | UCT_REMOTE_WRITE;
constexpr const char *RC[] = {"rc_mlx5", "rc_verbs"};
constexpr const char *WITH_MESSAGES[] = {"rc_mlx5", "rc_verbs", "dc_mlx5"};

std::unique_ptr<Host> open_host(const std::string &transport, unsigned adapter)
{
    ScopedEnv env("UCX_TLS=rc_mlx5," + transport + " UCX_NET_DEVICES=mlx5_" +
                  std::to_string(adapter) + ":1");
    auto host = std::make_unique<Host>(transport);
    require(transport == uct_transport_names[host->iface->transport->id], transport);
    return host;
}

struct Memory {
    Memory(Host &host, void *start, size_t length, unsigned rights, const void *audience = nullptr)
        : domain(host.iface->device->domain), address(static_cast<uint8_t *>(start))
    {
        registration.audience = audience;
        require(domain->reg(domain, start, length, rights, &registration) == UCS_OK, "a key");
    }
    Memory(Host &host, Bytes &bytes) : Memory(host, bytes.data(), bytes.size(), ALL_RIGHTS)
    {
    }
    Memory(const Memory &) = delete;
    ~Memory()
    {
        domain->dereg(domain, &registration);
    }

    uct_domain *domain;
    uint8_t *address;
    uct_memory registration = {};
};

// Two hosts, a link, and memory at both ends.
struct Pair {
    explicit Pair(const std::string &transport, unsigned first = 0, unsigned second = 0)
        : a(open_host(transport, first)), b(open_host(transport, second))
    {
        connect();
    }

    void connect()
    {
        near = &a->connect(b->address());
        far = &b->next_accepted();
        // The accepting end opens when the dialler's last greeting comes.
        weft_sim("sync");
        b->arm();
        b->progress();
    }

    uct_rma describe(uct_opcode opcode, size_t length, const Memory &target) const
    {
        uct_rma rma = {};
        rma.opcode = opcode;
        rma.buffer = local.address;
        rma.memory = opcode <= UCT_GET ? &local.registration : nullptr;
        rma.length = length;
        rma.remote_address = uintptr_t(target.address);
        rma.key = target.registration.key;
        return rma;
    }

    Completion &post(uct_rma rma) const
    {
        Completion &done = a->completion();
        rma.completion = &done;
        run_until([&] { return near->link->transport->rma(near->link, &rma); }, "room");
        return done;
    }

    ucs_status_t perform(const uct_rma &rma) const
    {
        const Completion &done = post(rma);
        run_until([&] { return done.calls != 0 || near->failure != UCS_OK; }, "a completion");
        return done.calls != 0 ? done.status : near->failure;
    }

    std::unique_ptr<Host> a, b;
    End *near = nullptr, *far = nullptr;
    Bytes source = pattern(20 * KiB, 1), target = blank(20 * KiB);
    Memory local{*a, source}, remote{*b, target};
};

enum Operation {
    SEND,
    RESERVED_SEND,
    GATHERED_SEND,
    COPIED_PUT,
    PUT,
    COPIED_GET,
    GET,
    FETCH_ADD,
    COMPARE_SWAP,
    OPERATIONS
};

// Posts one operation that puts `bytes` on the wire, or as near to that as it can. Says how many.
size_t post_operation(Pair &pair, Operation operation, size_t bytes)
{
    uct_link *link = pair.near->link;
    if (operation <= GATHERED_SEND) {
        const size_t length = std::min(std::max<size_t>(bytes, 8) - 8, link->max_message);
        const uct_piece pieces[] = {
            {pair.local.address, length / 3, &pair.local.registration},
            {pair.local.address, length - length / 3, &pair.local.registration}};
        pair.far->on_message = [](const Message &) {};
        if (operation != GATHERED_SEND) {
            pair.near->send(numbered(0, length), End::Method(operation));
            return length + 8;
        }
        Completion &done = pair.a->completion();
        run_until([&] { return link->transport->send_pieces(link, 0, 0, pieces, 2, &done); },
                  "room");
        return length + 8;
    }
    const uct_opcode opcodes[] = {UCT_PUT, UCT_PUT,       UCT_GET,
                                  UCT_GET, UCT_FETCH_ADD, UCT_COMPARE_SWAP};
    uct_rma rma =
        pair.describe(opcodes[operation - COPIED_PUT],
                      operation >= FETCH_ADD ? 8 : std::max<size_t>(bytes, 1), pair.remote);
    if (operation == COPIED_PUT || operation == COPIED_GET) {
        rma.memory = nullptr;
        rma.length = std::min(rma.length, link->iface->max_rma_copy);
    }
    if (operation == COPIED_PUT)
        run_until([&] { return link->transport->rma(link, &rma); }, "room");
    else
        pair.post(rma);
    return rma.length;
}

// Our count, the adapter's own and the receiver's must all be the same.
queue_view agreed_view(Pair &pair)
{
    pair.a->arm();
    weft_sim("sync");
    const queue_view view = view_queue(pair.near->link);
    EXPECT_EQ(view.send_psn, view.tracked_psn);
    EXPECT_EQ(view_queue(pair.far->link).receive_psn, view.tracked_psn);
    return view;
}

// The PSNs used between two views, apart from those of credits and probes.
uint32_t psns_used(const queue_view &before, const queue_view &after)
{
    return (after.tracked_psn - before.tracked_psn - (after.own_wqes - before.own_wqes)) % PSNS;
}

void check_every_operation(Pair &pair, size_t mtu)
{
    queue_view before = agreed_view(pair);
    ASSERT_EQ(mtu, before.mtu);
    for (size_t bytes : {size_t(0), size_t(16), size_t(100), mtu - 1, mtu, mtu + 1, 2 * mtu - 1,
                         2 * mtu, 2 * mtu + 1}) {
        for (int operation = 0; operation < (bytes == 0 ? OPERATIONS : FETCH_ADD); operation++) {
            const size_t sent = post_operation(pair, Operation(operation), bytes);
            const queue_view after = agreed_view(pair);
            ASSERT_EQ((sent + mtu - 1) / mtu, psns_used(before, after))
                << "operation " << operation << " of " << sent << " bytes at MTU " << mtu;
            before = after;
        }
    }
}

// Adapter n has an MTU of 256 << n.
TEST(Psn, FollowsThePathMtuOfEveryPairOfPorts)
{
    for (const char *transport : RC) {
        for (unsigned first = 0; first < 5; first++) {
            for (unsigned second = 0; second < 5; second++) {
                Pair pair(transport, first, second);
                check_every_operation(pair, 256U << std::min(first, second));
            }
        }
    }
}

TEST(Psn, HoldsUnderRandomMixesAcrossTheWrap)
{
    std::mt19937 random(test_seed());
    for (const char *transport : RC) {
        Pair pair(transport, 4, 1);
        set_first_psn(pair.a->iface, PSNS - 1 - random() % 1000);
        pair.connect();
        const queue_view start = agreed_view(pair);
        uint32_t expected = 0;
        for (int i = 0; i < 1000; i++) {
            const size_t bytes = random() % (random() % 4 == 0 ? 9000 : 200);
            expected += (post_operation(pair, Operation(random() % OPERATIONS), bytes) + 511) / 512;
            if (random() % 20 == 0) {
                ASSERT_EQ(expected, psns_used(start, agreed_view(pair)));
            }
            if (random() % 10 == 0)
                pair.a->arm(), pair.near->flush();
        }
        const queue_view end = agreed_view(pair);
        EXPECT_LT(end.tracked_psn, start.tracked_psn);
        EXPECT_EQ(transport == RC[0], end.nops > 0);
    }
}

TEST(Psn, IsNotUsedByMmoButIsByAnEmptyWrite)
{
    Pair pair("gga_mlx5", 4, 2);
    const queue_view start = agreed_view(pair);
    std::mt19937 random(test_seed());
    EXPECT_EQ(1024U, start.mtu);
    for (int i = 0; i < 200; i++)
        post_operation(pair, random() % 2 == 0 ? PUT : GET, random() % (20 * KiB));
    sleep_until([&] { return view_queue(pair.near->link).own_wqes > start.own_wqes; }, "a probe");
    const queue_view end = agreed_view(pair);
    EXPECT_EQ(200U, end.mmos);
    EXPECT_EQ(0U, psns_used(start, end));
    EXPECT_NE(start.tracked_psn, end.tracked_psn);
}

TEST(Psn, IsFoundForEveryOutstandingWqe)
{
    Pair pair("rc_mlx5", 1, 1);
    set_first_psn(pair.a->iface, PSNS - 9);
    pair.connect();
    std::vector<queue_view> views;
    weft_sim("pause");
    for (int i = 0; i < 2 * OPERATIONS; i++) {
        views.push_back(view_queue(pair.near->link));
        post_operation(pair, Operation(i % OPERATIONS), i < OPERATIONS ? 150 : 1500);
    }
    for (const queue_view &view : views)
        EXPECT_EQ(view.tracked_psn, psn_at(pair.near->link, view.position));
    weft_sim("resume");
}

// Windows open with use.
void warm_up(Pair &pair)
{
    pair.far->on_message = [](const Message &) {};
    for (int i = 0; i < 1000; i++)
        pair.near->send(numbered(0, 8));
    pair.near->flush();
    for (int i = 0; i < 3; i++)
        weft_sim("sync"), pair.b->progress(), pair.a->progress();
    pair.far->on_message = nullptr;
}

TEST(Doorbell, IsBlueFlameOnlyForALoneSmallMessageOnOurOwnRegister)
{
    const uint64_t flames = getenv("WEFT_TEST_NO_WC") == nullptr ? 1 : 0;
    for (const char *transport : {"rc_mlx5", "dc_mlx5"}) {
        Pair pair(transport);
        warm_up(pair);
        const auto rung = [&](size_t count, size_t size) {
            const queue_view before = view_queue(pair.near->link);
            for (size_t n = 0; n < count; n++)
                EXPECT_TRUE(pair.near->try_send(numbered(n, size)));
            pair.a->arm();
            const queue_view after = view_queue(pair.near->link);
            for (size_t n = 0; n < count; n++)
                pair.far->expect(numbered(n, size));
            pair.a->progress();
            return std::pair(after.blueflames - before.blueflames,
                             after.doorbells - before.doorbells);
        };
        EXPECT_EQ(std::pair(flames, 1 - flames), rung(1, 8));
        EXPECT_EQ(std::pair(flames, 1 - flames), rung(1, 160));
        EXPECT_EQ(std::pair(uint64_t(0), uint64_t(1)), rung(1, 4000));
        // The first goes at once. On RoCE, a DC address makes each WQE two blocks long.
        const auto [burst_flames, burst_doorbells] = rung(17, 8);
        EXPECT_EQ(flames, burst_flames);
        EXPECT_LE(burst_flames + burst_doorbells, 3U);
    }
}

TEST(Traffic, AsksForFewCompletions)
{
    for (const char *transport : WITH_MESSAGES) {
        Pair pair(transport);
        warm_up(pair);
        EXPECT_LT(view_queue(pair.near->link).completions, 1000U / 16) << transport;
    }
}

TEST(Traffic, GathersAMessageFromPieces)
{
    for (const char *transport : WITH_MESSAGES) {
        Pair pair(transport);
        const uct_memory *memory = &pair.local.registration;
        const uct_piece pieces[] = {{pair.local.address + 5000, 3000, memory},
                                    {pair.local.address, 0, memory},
                                    {pair.local.address + 1, 7, memory}};
        Message expected = {3, 99, slice(pair.source, 5000, 3000)};
        expected.data.insert(expected.data.end(), &pair.source[1], &pair.source[8]);
        Completion &done = pair.a->completion();
        ASSERT_TRUE(
            pair.near->link->transport->send_pieces(pair.near->link, 3, 99, pieces, 3, &done));
        pair.far->expect(expected);
        run_until([&] { return done.calls != 0; }, "the completion");
        EXPECT_EQ(UCS_OK, done.status);
    }
}

TEST(Traffic, NeverFindsASlowReceiverWithoutABuffer)
{
    for (const char *transport : WITH_MESSAGES) {
        Pair pair(transport);
        std::vector<End *> senders;
        for (int i = 0; i < 12; i++) {
            warm_up(pair);
            senders.push_back(pair.near);
            pair.connect();
        }
        const int64_t before = weft_sim("count of=rnrs");
        size_t sent = 0;
        for (int round = 0; round < 50; round++) {
            for (End *sender : senders)
                while (sender->try_send(numbered(0, 8)))
                    sent++;
            pair.a->progress();
            weft_sim("sync");
        }
        EXPECT_GT(sent, 500U);
        EXPECT_EQ(before, weft_sim("count of=rnrs")) << transport;
    }
}

TEST(Errors, NameTheirCauseAndEndEveryOperationOnce)
{
    for (const char *transport : {"rc_mlx5", "rc_verbs", "dc_mlx5", "gga_mlx5"}) {
        SCOPED_TRACE(transport);
        Pair pair(transport);
        const uct_rma good = pair.describe(UCT_PUT, 100, pair.remote);
        uct_rma bad = pair.describe(UCT_PUT, 100, pair.remote);
        bad.remote_address += pair.target.size() - 50;
        weft_sim("pause");
        const Completion *done[] = {&pair.post(good), &pair.post(bad), &pair.post(good)};
        const uint32_t qp_num = view_queue(pair.near->link).qp_num;
        weft_sim("resume");
        run_until([&] { return pair.near->failure != UCS_OK; }, "the failure");
        char qp[32];
        snprintf(qp, sizeof(qp), "QP 0x%x to ", qp_num);
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, pair.near->failure);
        EXPECT_EQ(0U, pair.near->reason.find(qp)) << pair.near->reason;
        EXPECT_NE(std::string::npos, pair.near->reason.find("error (syndrome 0x"));
        pair.near->disconnect(UCS_ERR_INVALID_ADDR);
        EXPECT_EQ(UCS_OK, done[0]->status);
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, done[1]->status);
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, done[2]->status);
        EXPECT_TRUE(holds(&pair.target[100], slice(blank(20 * KiB), 100, 20 * KiB - 100)));
    }
}

TEST(Errors, NonsenseFailsOnlyItsOwnLink)
{
    for (const char *transport : RC) {
        Pair pair(transport);
        End *sound = pair.near, *sound_far = pair.far;
        // Too short, for a link that does not exist, and for the sound one, whose id is 0.
        for (auto [length, noise] : {std::pair(7U, 0U), {8U, 0x5555U}, {8U, 3U}}) {
            pair.connect();
            send_nonsense(pair.near->link, length, noise);
            run_until([&] { return pair.far->failure != UCS_OK; }, "the failure");
            EXPECT_EQ(UCS_ERR_IO_ERROR, pair.far->failure);
            EXPECT_TRUE(pair.far->inbox.empty());
        }
        sound->send(numbered(1, 8));
        sound_far->expect(numbered(1, 8));
    }
}

// More than one poll reads, and with the host paused, more than it may deliver.
TEST(Errors, ComeAfterEveryMessageThatArrived)
{
    for (const char *transport : RC) {
        for (bool paused : {false, true}) {
            Pair pair(transport);
            warm_up(pair);
            while (pair.b->progress() != 0)
                continue;
            pair.far->inbox.clear();
            weft_sim("sync"), pair.a->progress();
            size_t sent = 0;
            while (pair.near->try_send(numbered(sent, 8)))
                sent++;
            pair.a->arm();
            weft_sim("sync");
            pair.a->iface->transport->halt(pair.far->link);
            weft_sim("sync");
            pair.b->paused = paused;
            for (int i = 0; i < 20 && pair.far->failure == UCS_OK; i++)
                pair.b->arm(), pair.b->progress();
            pair.b->paused = false;
            run_until([&] { return pair.far->failure != UCS_OK; }, "the failure");
            EXPECT_GE(sent, 64U);
            EXPECT_EQ(sent, pair.far->inbox.size()) << transport;
        }
    }
}

TEST(Errors, LostGreetingsAreRepeated)
{
    for (const char *transport : {"rc_mlx5", "dc_mlx5"}) {
        Pair pair(transport);
        for (int lost = 0; lost < 5; lost++) {
            weft_sim("drop type=ud after=%d count=1", lost);
            pair.connect();
            pair.far->send(numbered(1, 8));
            pair.near->expect(numbered(1, 8));
            pair.near->disconnect();
            sleep_until([&] { return pair.far->failure != UCS_OK; }, "the goodbye");
            EXPECT_TRUE(pair.b->accepted.empty());
            weft_sim("clear");
        }
    }
}

TEST(Errors, AStaleAddressIsRefusedByItsNewOwner)
{
    Pair pair("rc_mlx5");
    Address stale = pair.b->address();
    stale.uid++;
    const End &end = pair.a->dial(stale);
    run_until([&] { return end.failure != UCS_OK; }, "the refusal");
    EXPECT_EQ(UCS_ERR_UNREACHABLE, end.failure);
    EXPECT_TRUE(pair.b->accepted.empty());
}

struct Salvaged : uct_salvage {
    Salvaged() : uct_salvage()
    {
        message = [](uct_salvage *self, unsigned, uint64_t word, const void *, size_t) {
            static_cast<Salvaged *>(self)->words.push_back(word);
        };
    }

    std::vector<uint64_t> words;
};

TEST(Errors, AReceiptThatCannotBeTrueIsRefused)
{
    for (const char *transport : RC) {
        Pair pair(transport);
        const uct_transport *operations = pair.a->iface->transport;
        pair.near->send(numbered(0, 8));
        pair.near->flush();
        weft_sim("fail qp=%u after=1", view_queue(pair.near->link).qp_num);
        weft_sim("pause");
        for (int n = 1; n < 4; n++)
            ASSERT_TRUE(pair.near->try_send(numbered(n, 8)));
        weft_sim("resume");
        run_until([&] { return pair.near->failure != UCS_OK && pair.far->failure != UCS_OK; },
                  "both ends to fail");
        uct_receipt truth;
        ASSERT_EQ(UCS_OK, operations->receipt(pair.far->link, &truth));
        Salvaged salvaged;
        for (auto [psns, messages] : {std::pair(3, 2), {-2, -1}, {1 << 23, 0}, {1, 0}, {0, 1}}) {
            const uct_receipt lie = {truth.link, truth.position + psns, truth.messages + messages};
            EXPECT_EQ(UCS_ERR_OUT_OF_RANGE,
                      operations->salvage(pair.near->link, &lie, 1, &salvaged));
        }
        EXPECT_EQ(UCS_ERR_NO_ELEM, operations->salvage(pair.near->link, &truth, 0, &salvaged));
        EXPECT_EQ(UCS_OK, operations->salvage(pair.near->link, &truth, 1, &salvaged));
        EXPECT_EQ(std::vector({numbered(2, 0).word, numbered(3, 0).word}), salvaged.words);
        EXPECT_EQ(2U, pair.far->inbox.size());
    }
}

// More links than there are DCIs, or than the send budget would give a full queue each.
struct Crowd : Pair {
    Crowd(const char *transport, size_t count) : Pair(transport), sent(count), received(count)
    {
        for (size_t i = 0; i < count; i++, connect()) {
            senders.push_back(near);
            far->on_message = [this, i](const Message &message) {
                EXPECT_EQ(numbered(received[i]++, 0).word, message.word);
            };
        }
    }

    // Every link sends all that it can, and the first always has first pick.
    void flood_until(const std::function<bool()> &done)
    {
        run_until(
            [&] {
                for (size_t i = 0; i < senders.size(); i++)
                    while (senders[i]->try_send(numbered(sent[i], 8)))
                        sent[i]++;
                return done();
            },
            "the flood");
    }

    std::vector<End *> senders;
    std::vector<size_t> sent, received;
};

TEST(Dc, SharesAFewInitiatorsFairlyAndInOrder)
{
    Crowd crowd("dc_mlx5", 24);
    std::set<uint32_t> initiators;
    crowd.flood_until([&] {
        initiators.insert(view_queue(crowd.senders[random() % 24]->link).qp_num);
        return *std::max_element(crowd.received.begin(), crowd.received.end()) > 1000;
    });
    initiators.erase(0);
    EXPECT_LE(initiators.size(), 8U);
    EXPECT_GT(*std::min_element(crowd.received.begin(), crowd.received.end()), 300U);
}

TEST(Dc, AFailedInitiatorHarmsOneLinkAndServesAgain)
{
    Crowd crowd("dc_mlx5", 20);
    const auto failures = [&] {
        return std::count_if(crowd.senders.begin(), crowd.senders.end(),
                             [](const End *end) { return end->failure != UCS_OK; });
    };
    // More failures than there are DCIs.
    for (int round = 1; round <= 10; round++) {
        uint32_t victim = 0;
        crowd.flood_until(
            [&] { return (victim = view_queue(crowd.senders[random() % 20]->link).qp_num) != 0; });
        weft_sim("fail qp=%u", victim);
        crowd.flood_until([&] { return failures() == round; });
    }
    const std::vector<size_t> before = crowd.received;
    for (size_t i = 0; i < crowd.senders.size(); i++)
        if (crowd.senders[i]->failure == UCS_OK)
            crowd.flood_until([&] { return crowd.received[i] > before[i] + 100; });
    EXPECT_EQ(10, failures());
}

TEST(Dc, GoodbyeOutlastsAnOutageBecauseNothingElseTellsThePeer)
{
    Pair pair("dc_mlx5");
    weft_sim("drop type=ud");
    pair.near->disconnect();
    wakeups_in(2.8);
    weft_sim("clear");
    sleep_until([&] { return pair.far->failure != UCS_OK; }, "the goodbye");
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, pair.far->failure);
}

TEST(Dc, IsPreferredInALargeJob)
{
    ScopedEnv env("UCX_TLS=rc_mlx5,dc_mlx5 UCX_NET_DEVICES=mlx5_0:1");
    ucs_config config;
    ASSERT_EQ(UCS_OK, ucs_config_read(&config, nullptr, nullptr));
    for (auto [peers, best] : {std::pair(16, UCT_RC_MLX5), {1000, UCT_DC_MLX5}}) {
        ucs_list devices;
        ucs_list_init(&devices);
        ASSERT_EQ(UCS_OK, uct_devices_find(&config, peers, nullptr, &devices));
        EXPECT_EQ(best, ucs_container_of(devices.next, uct_device, list)->transport->id);
        uct_devices_release(&devices);
    }
}

TEST(Traffic, ManyQueuesShareOneCompletionQueueEvenWhenAllFail)
{
    Crowd crowd("rc_mlx5", 150);
    crowd.flood_until(
        [&] { return *std::min_element(crowd.received.begin(), crowd.received.end()) > 300; });
    weft_sim("pause");
    crowd.flood_until([] { return true; });
    weft_sim("port-down");
    weft_sim("resume");
    for (const End *sender : crowd.senders)
        run_until([&] { return sender->failure != UCS_OK; }, "every link to fail");
    weft_sim("port-up");
}

// The adapters are functions of one card.
TEST(Gga, CopiesBetweenFunctionsWithAnyNumberOfKeys)
{
    Pair pair("gga_mlx5", 0, 1);
    EXPECT_EQ(2 * MiB, pair.a->iface->max_rma);
    const int64_t before = weft_sim("count of=mmos");
    std::list<Memory> pieces;
    for (size_t i = 0; i < 300; i++) {
        uct_rma rma = pair.describe(
            UCT_PUT, 64, pieces.emplace_back(*pair.b, &pair.target[64 * i], 64, ALL_RIGHTS));
        rma.buffer = &pair.source[64 * i];
        pair.post(rma);
    }
    pair.near->flush();
    EXPECT_TRUE(holds(pair.target.data(), slice(pair.source, 0, 300 * 64)));
    EXPECT_EQ(before + 300, weft_sim("count of=mmos"));
}

TEST(Gga, HonoursAKeysRightsAndToken)
{
    Pair pair("gga_mlx5", 0, 1);
    Memory readable(*pair.b, pair.target.data(), 64, UCT_LOCAL_WRITE | UCT_REMOTE_READ);
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, pair.perform(pair.describe(UCT_PUT, 64, readable)));
    pair.connect();
    pair.remote.registration.key[0] ^= 1;
    const uct_rma forged = pair.describe(UCT_PUT, 64, pair.remote);
    EXPECT_FALSE(pair.near->link->transport->rma(pair.near->link, &forged));
    run_until([&] { return pair.near->failure != UCS_OK; }, "the refusal");
    EXPECT_TRUE(same(blank(20 * KiB), pair.target));
}

TEST(Cards, DoNotShareADmaEngine)
{
    const auto first = open_host("gga_mlx5", 0), second = open_host("gga_mlx5", 1);
    const Address same_card = first->address(), other = second->address();
    const auto reaches = first->iface->transport->reaches;
    EXPECT_TRUE(reaches(first->iface, same_card.bytes, same_card.length));
    EXPECT_FALSE(reaches(first->iface, other.bytes, other.length));
}

class Cache : public testing::Test
{
protected:
    static constexpr size_t SIZE = 16 * KiB;

    static uint8_t *map(void *address = nullptr, size_t size = SIZE, int flags = MAP_PRIVATE)
    {
        void *pages = mmap(address, size, PROT_READ | PROT_WRITE,
                           flags | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED : 0), -1, 0);
        require(pages != MAP_FAILED, "memory");
        return static_cast<uint8_t *>(pages);
    }

    // Offers fresh contents as a rendezvous would. Returns the registrations that it took.
    static int64_t transfer(Pair &pair, uint8_t *buffer)
    {
        static uint64_t seed;
        const int64_t before = weft_sim("count of=registrations");
        fill_pattern(buffer, SIZE, ++seed);
        const Memory offered(*pair.b, buffer, SIZE, UCT_REMOTE_READ | UCT_ONE_TRANSFER);
        const int64_t after = weft_sim("count of=registrations");
        EXPECT_EQ(UCS_OK, pair.perform(pair.describe(UCT_GET, SIZE, offered)));
        EXPECT_TRUE(holds(pair.source.data(), pattern(SIZE, seed)));
        return after - before;
    }

    static void deny_userfaultfd()
    {
        sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
                                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
        const sock_fprog program = {std::size(filter), filter};
        require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
                "a seccomp filter");
    }

    void SetUp() override
    {
        const int user_mode_only = 1,
                  fd = int(syscall(SYS_userfaultfd, O_CLOEXEC | user_mode_only));
        if (fd < 0)
            GTEST_SKIP() << "userfaultfd is not allowed here";
        close(fd);
    }
};

TEST_F(Cache, ServesABufferUntilItsPagesChange)
{
    Pair pair("rc_mlx5");
    uint8_t *buffer = map(), *elsewhere = map();
    const std::function<void()> changes[] = {
        [&] { syscall(SYS_munmap, buffer, SIZE), map(buffer); },
        [&] { syscall(SYS_munmap, buffer + SIZE / 2, SIZE / 2), map(buffer + SIZE / 2, SIZE / 2); },
        [&] { map(buffer); },
        [&] { syscall(SYS_madvise, buffer, SIZE, MADV_DONTNEED); },
        [&] { mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere), map(buffer); },
        [&] { mremap(elsewhere, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer); }};
    EXPECT_EQ(1, transfer(pair, buffer));
    for (const auto &change : changes) {
        EXPECT_EQ(0, transfer(pair, buffer));
        change();
        EXPECT_EQ(1, transfer(pair, buffer)) << "change " << &change - changes;
    }
    munmap(buffer, SIZE);
}

// The kernel frees an address before it reports that. Here the report is held up by a tracer.
TEST_F(Cache, IsNotUsedWhileAnUnmappingIsUnread)
{
    Child child([](const Channel &parent) {
        Pair pair("rc_mlx5");
        uint8_t *buffer = map();
        EXPECT_EQ(1, transfer(pair, buffer) + transfer(pair, buffer));
        parent.tell();
        parent.listen();
        std::thread unmapper([=] { munmap(buffer, SIZE); });
        spin_until([=] { return msync(buffer, SIZE, MS_ASYNC) != 0; }, "the unmapping");
        EXPECT_EQ(1, transfer(pair, map(buffer)));
        parent.tell();
        unmapper.join();
    });
    child.listen();
    pid_t monitor = 0;
    for (const auto &task :
         std::filesystem::directory_iterator("/proc/" + std::to_string(child.pid) + "/task"))
        if (std::string name; std::ifstream(task.path() / "comm") >> name && name == "weft-unmaps")
            monitor = std::stoi(task.path().filename());
    ASSERT_NE(0, monitor);
    if (ptrace(PTRACE_SEIZE, monitor, nullptr, nullptr) != 0)
        GTEST_SKIP() << "ptrace is not allowed here";
    ptrace(PTRACE_INTERRUPT, monitor, nullptr, nullptr);
    EXPECT_EQ(monitor, waitpid(monitor, nullptr, __WALL));
    child.tell();
    pollfd done = {child.fd, POLLIN, 0};
    EXPECT_EQ(1, poll(&done, 1, DEADLINE_SECONDS * 1000));
    ptrace(PTRACE_DETACH, monitor, nullptr, nullptr);
    EXPECT_TRUE(child.succeeded());
}

TEST_F(Cache, SeesTheHeapShrink)
{
    Pair pair("rc_mlx5");
    const intptr_t size = 4 * SIZE;
    auto *top = static_cast<uint8_t *>(sbrk(size));
    EXPECT_EQ(1, transfer(pair, top + 2 * SIZE));
    EXPECT_EQ(0, transfer(pair, top + 2 * SIZE));
    ASSERT_EQ(top + size, sbrk(-size));
    sbrk(size);
    EXPECT_EQ(1, transfer(pair, top + 2 * SIZE));
}

TEST_F(Cache, LeavesAMappingWholeForMremap)
{
    Pair pair("rc_mlx5");
    uint8_t *buffer = map(nullptr, 4 * SIZE);
    transfer(pair, buffer + SIZE);
    void *grown = mremap(buffer, 4 * SIZE, 64 * SIZE, MREMAP_MAYMOVE);
    ASSERT_NE(MAP_FAILED, grown);
    munmap(grown, 64 * SIZE);
}

TEST_F(Cache, HoldsNothingWhoseUnmappingItCannotSee)
{
    Child child([](const Channel &) {
        deny_userfaultfd();
        Pair pair("rc_mlx5");
        uint8_t *buffer = map();
        EXPECT_EQ(2, transfer(pair, buffer) + transfer(pair, buffer));
    });
    EXPECT_TRUE(child.succeeded());
    Pair pair("rc_mlx5");
    uint8_t *shared = map(nullptr, SIZE, MAP_SHARED);
    EXPECT_EQ(2, transfer(pair, shared) + transfer(pair, shared));
    munmap(shared, SIZE);
}

TEST_F(Cache, RevokesAKeyFromOneAudienceAlone)
{
    Pair pair("dc_mlx5");
    const unsigned rights = UCT_REMOTE_READ | UCT_ONE_TRANSFER;
    const Memory kept(*pair.b, pair.target.data(), SIZE, rights, "one");
    auto withdrawn = std::make_unique<Memory>(*pair.b, pair.target.data(), SIZE, rights, "other");
    const uct_memory stale = withdrawn->registration;
    uct_rma rma = pair.describe(UCT_GET, SIZE, kept);
    withdrawn->domain->revoke(withdrawn->domain, &withdrawn->registration);
    withdrawn.reset();
    EXPECT_EQ(UCS_OK, pair.perform(rma));
    rma.key = stale.key;
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, pair.perform(rma));
}

} // namespace
