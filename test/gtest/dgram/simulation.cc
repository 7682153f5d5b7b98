// The reliability engine, without sockets or a clock.
#include "dgram/network.h"

namespace
{

Weather stormy(double rate)
{
    Weather weather;
    weather.loss = weather.duplication = weather.reordering = rate;
    return weather;
}

// The share of the receiver's speed that one flow gets.
double utilisation(Network &network, uint64_t messages)
{
    const Flow &flow = network.connect(0, 1, messages, 0, 64 * KiB);
    const uint64_t start = network.now;
    EXPECT_TRUE(network.delivers());
    return double(flow.acceptor.bytes_received) / 1440 * double(network.weather.packet_time) /
           double(network.now - start);
}

TEST(Dgram, ClearPathNeedsNoResendsAndFewAcks)
{
    Network network(2, {});
    EXPECT_GT(utilisation(network, 1000), 0.9);
    EXPECT_EQ(network.retransmissions(), 0U);
    EXPECT_LT(network.packets - network.data_packets, network.data_packets / 20);
}

TEST(Dgram, WindowOpensToFillALongPath)
{
    Weather weather;
    weather.delay = 500 * US;
    weather.packet_time = 1200;
    Network network(2, weather);
    EXPECT_GT(utilisation(network, 2000), 0.8);
    EXPECT_GT(network.flows[0].dialler.counts().window, MiB);
    EXPECT_GE(network.flows[0].dialler.counts().rtt, MS);
}

TEST(Dgram, OnePercentOfLossKeepsMostOfTheRate)
{
    Weather weather;
    weather.loss = 0.01;
    Network network(2, weather);
    EXPECT_GT(utilisation(network, 1000), 0.6);
}

TEST(Dgram, RepliesCarryTheAcks)
{
    Network network(2, {});
    Flow &flow = network.connect(0, 1, 1, 1, 8);
    ASSERT_TRUE(network.delivers());
    const uint64_t before = network.packets - network.data_packets;
    for (int i = 0; i < 40; i++)
        for (auto [from, to] :
             {std::pair{&flow.dialler, &flow.acceptor}, {&flow.acceptor, &flow.dialler}}) {
            from->to_send++;
            ASSERT_TRUE(network.run_until(
                [&, from = from, to = to] { return to->received == from->to_send; }, MS));
        }
    // Only those that were lent ask for one.
    EXPECT_LT(network.packets - network.data_packets - before, 25U);
}

TEST(Dgram, FlushTakesOneRoundTrip)
{
    Network network(2, {});
    Flow &flow = network.connect(0, 1, 1, 0, 8);
    ASSERT_TRUE(network.delivers());
    for (int i = 0; i < 10; i++) {
        flow.dialler.to_send++;
        network.run_for(0);
        flow.dialler.pending += link_flush(flow.dialler.link);
        EXPECT_TRUE(network.delivers(2 * network.weather.delay + US));
    }
}

TEST(Dgram, AnyWeatherDeliversOnceAndInOrder)
{
    for (unsigned seed = 0; seed < 40; seed++) {
        SCOPED_TRACE(seed);
        const uint32_t mtus[] = {512, 1024, 1472, 4096, 65508};
        const size_t sizes[] = {100, 3000, 64 * KiB, 300 * KiB};
        Network network(2, stormy(0.2 * (seed % 8 + 1) / 8), seed, mtus[seed % 5]);
        const size_t largest = sizes[seed / 10];
        const uint64_t count = std::min<size_t>(500, MiB / largest + 2);
        network.connect(0, 1, count, count, largest);
        ASSERT_TRUE(network.delivers());
    }
}

TEST(Dgram, NoRunOfMishapsWedgesALink)
{
    for (unsigned seed = 0; seed < 40; seed++) {
        SCOPED_TRACE(seed);
        std::mt19937 random(test_seed() + seed);
        const auto one_of = [&](std::initializer_list<uint64_t> choices) {
            return choices.begin()[random() % choices.size()];
        };
        Network network(2, {}, seed, 8972);
        network.age = (UINT64_C(1) << 32) - 100 * KiB;
        Flow &flow = network.connect(0, 1, 0, 0, one_of({100, 3000, 100 * KiB}));
        for (int step = 0; step < 40; step++) {
            node *engine = network.hosts[random() % 2].engine;
            network.weather = stormy(double(one_of({0, 5, 20, 50, 100})) / 100);
            network.weather.delay = one_of({US, 30 * US, 3 * MS});
            network.weather.largest = one_of({600, 1472, 9000, 9000});
            node_set_mtu(engine, one_of({512, 1472, 8972}));
            node_set_room(engine, one_of({0, 3, 50, UINT32_MAX, UINT32_MAX}));
            node_pause(engine, random() % 3 == 0);
            (random() % 2 ? flow.dialler : flow.acceptor).to_send += one_of({0, 1, 10});
            network.run_for(one_of({10 * US, MS, 300 * MS}));
        }
        network.weather = {};
        for (const Network::Host &host : network.hosts) {
            node_set_room(host.engine, UINT32_MAX);
            node_pause(host.engine, false);
        }
        ASSERT_TRUE(network.delivers());
        EXPECT_EQ(network.counts(0).malformed + network.counts(1).malformed, 0U);
        EXPECT_EQ(network.counts(0).stored + network.counts(1).stored, 0U);
    }
}

TEST(Dgram, ResendsOnlyWhatWasLost)
{
    for (const double loss : {0.01, 0.05, 0.2}) {
        Weather weather;
        weather.loss = loss;
        Network network(2, weather);
        network.connect(0, 1, 200, 200, 16 * KiB);
        ASSERT_TRUE(network.delivers());
        EXPECT_GT(network.data_dropped, 0U);
        // A short lost packet is never merged with another, and none is sent twice in vain.
        EXPECT_EQ(network.retransmissions(),
                  network.data_dropped + network.counts(0).unstored + network.counts(1).unstored);
    }
}

TEST(Dgram, TwoHundredSendersToOneReceiver)
{
    for (const double rate : {0.0, 0.01, 0.1, 0.2}) {
        SCOPED_TRACE(rate);
        Weather weather = stormy(rate);
        weather.queue = 4096;
        Network network(201, weather);
        for (uint32_t sender = 1; sender <= 200; sender++)
            network.connect(sender, 0, 40, 2, 8 * KiB);
        ASSERT_TRUE(network.delivers());
        EXPECT_LE(network.retransmissions(), network.data_dropped * 5 / 4);
        EXPECT_EQ(network.counts(0).stored, 0U);
    }
}

TEST(Dgram, SendersShareAShallowBottleneck)
{
    Weather weather;
    weather.queue = 64;
    weather.packet_time = 1200;
    Network network(9, weather);
    for (uint32_t sender = 1; sender <= 8; sender++)
        network.connect(sender, 0, 10000, 0, 32 * KiB);
    network.run_for(5 * MS);
    network.data_packets = network.data_dropped = 0;
    network.run_for(30 * MS);
    EXPECT_LT(network.data_dropped, network.data_packets / 10);
    EXPECT_GT(network.data_packets - network.data_dropped, 30 * MS / weather.packet_time * 8 / 10);
    for (const Flow &flow : network.flows)
        EXPECT_GT(flow.acceptor.bytes_received, MiB);
}

TEST(Dgram, SendersKeepADeepQueueFromOverflowing)
{
    Weather weather;
    weather.queue = 1000;
    weather.packet_time = 1200;
    Network network(9, weather);
    for (uint32_t sender = 1; sender <= 8; sender++)
        network.connect(sender, 0, 10000, 0, 32 * KiB);
    network.run_for(20 * MS);
    network.data_packets = network.data_dropped = 0;
    network.run_for(100 * MS);
    EXPECT_LT(network.data_dropped, network.data_packets / 300);
    EXPECT_GT(network.data_packets, 100 * MS / weather.packet_time * 9 / 10);
}

TEST(Dgram, PeersAreNotCapped)
{
    Network network(2, {});
    for (int i = 0; i < 20000; i++)
        network.connect(0, 1, 0, 0, 0);
    network.hosts[0].ends.resize(1);
    network.filter = [&](const Packet &) { return network.hosts[1].ends.clear(), true; };
    ASSERT_TRUE(
        network.run_until([&] { return network.flows.back().dialler.counts().mtu; }, SECOND));
    network.run_for(5 * SECOND);
    EXPECT_EQ(network.counts(1).links, 20000U);
}

TEST(Dgram, OffsetsAndSerialsWrap)
{
    Network network(2, stormy(0.05));
    network.age = (UINT64_C(1) << 32) - 300 * KiB;
    network.connect(0, 1, 100, 100, 16 * KiB);
    EXPECT_TRUE(network.delivers());
}

TEST(Dgram, UnequalEndsUseTheSmallerMtu)
{
    Network network(2, {}, 0, 4096);
    network.restart(1, 1024);
    network.weather.largest = 1024;
    const Flow &flow = network.connect(0, 1, 20, 20, 16 * KiB);
    ASSERT_TRUE(network.delivers());
    EXPECT_EQ(flow.dialler.counts().mtu, 1024U);
    EXPECT_EQ(network.dropped, 0U);
}

TEST(Dgram, PacketsShrinkToASilentLimitAndGrowBack)
{
    Network network(2, {}, 0, 8972);
    Flow &flow = network.connect(0, 1, 20, 0, 64 * KiB);
    ASSERT_TRUE(network.delivers());
    EXPECT_EQ(flow.dialler.counts().mtu, 8968U);
    network.weather.largest = 1472;
    flow.dialler.to_send += 20;
    ASSERT_TRUE(network.delivers(100 * MS));
    EXPECT_EQ(flow.dialler.counts().mtu, 1472U);
    network.run_for(40 * SECOND);
    EXPECT_EQ(flow.dialler.counts().mtu, 8968U);
}

TEST(Dgram, PacketsGrowBackWhenTheRouteDoes)
{
    Network network(2, {}, 0, 8972);
    Flow &flow = network.connect(0, 1, 20, 0, 64 * KiB);
    ASSERT_TRUE(network.delivers());
    node_set_mtu(network.hosts[0].engine, 1472);
    flow.dialler.to_send += 20;
    ASSERT_TRUE(network.delivers(10 * MS));
    network.run_for(100 * SECOND);
    EXPECT_EQ(flow.dialler.counts().mtu, 1472U);
    node_set_mtu(network.hosts[0].engine, 8972);
    network.run_for(31 * SECOND);
    EXPECT_EQ(flow.dialler.counts().mtu, 8968U);
}

TEST(Dgram, PathThatCarriesOnlyProbesFailsAfterTheTimeout)
{
    Weather weather;
    weather.delay = 5 * MS;
    weather.largest = 504; // Every ack fits.
    Network network(2, weather);
    const Flow &flow = network.connect(0, 1, 100, 0, 8 * KiB);
    network.run_for(29 * SECOND);
    EXPECT_EQ(flow.dialler.failures, 0);
    network.run_for(3 * SECOND);
    EXPECT_EQ(flow.dialler.status, UCS_ERR_ENDPOINT_TIMEOUT);
    EXPECT_NE(flow.dialler.reason.find("MTU"), std::string::npos);
}

TEST(Dgram, LongRunOfHeavyLossIsNoFailure)
{
    Weather weather = stormy(0.2);
    weather.delay = 20 * MS;
    Network network(2, weather);
    const Flow &flow = network.connect(0, 1, UINT64_MAX, 0, 8 * KiB);
    network.run_for(100 * SECOND);
    EXPECT_GT(flow.acceptor.received, 100U);
    EXPECT_EQ(flow.dialler.failures + flow.acceptor.wrong, 0U);
}

TEST(Dgram, LatePacketOverlapsOneThatWasCutSmaller)
{
    Network network(2, {}, 0, 8972);
    std::vector<Packet> late;
    int passed = 0;
    network.filter = [&](const Packet &packet) {
        if (packet.bytes.size() > 4096)
            late.push_back(packet);
        // Only the piece that begins the stream.
        else if (packet.bytes[Network::KIND_AT] == Network::DATA)
            return holds(&packet.bytes[Network::OFFSET_AT], Bytes(4)) && ++passed;
        return packet.bytes.size() <= 4096;
    };
    network.connect(0, 1, 5, 0, 64 * KiB);
    ASSERT_TRUE(network.run_until([&] { return passed; }, SECOND));
    network.run_for(2 * network.weather.delay);
    network.inject(late.at(0));
    network.filter = nullptr;
    EXPECT_TRUE(network.delivers());
}

TEST(Dgram, PausedReceiverLivesOnAndHoldsBackItsSenders)
{
    Network network(21, {}, 0, 65508);
    node_pause(network.hosts[0].engine, true);
    for (uint32_t sender = 1; sender <= 20; sender++)
        network.connect(sender, 0, 40, 0, 400 * KiB);
    network.run_for(60 * SECOND);
    for (const Flow &flow : network.flows)
        EXPECT_EQ(flow.acceptor.received + flow.dialler.failures + flow.acceptor.failures, 0U);
    EXPECT_EQ(network.counts(0).stored, 64 * MiB);
    EXPECT_LT(network.packets, 60 * 20 * 40U);
    node_pause(network.hosts[0].engine, false);
    EXPECT_TRUE(network.delivers(100 * MS));
    EXPECT_EQ(network.counts(0).stored, 0U);
}

TEST(Dgram, LostNewsOfRoomDoesNotWedge)
{
    Network network(2, {}, 0, 65508);
    node_pause(network.hosts[1].engine, true);
    network.connect(0, 1, 100, 0, 200 * KiB);
    network.run_for(SECOND);
    network.weather.loss = 1;
    node_pause(network.hosts[1].engine, false);
    network.run_for(SECOND);
    network.weather.loss = 0;
    EXPECT_TRUE(network.delivers(SECOND));
}

TEST(Dgram, NewsOfRoomMayRideOnData)
{
    Network network(2, {}, 0, 65508);
    node_pause(network.hosts[1].engine, true);
    Flow &flow = network.connect(0, 1, 100, 0, 200 * KiB);
    network.run_for(SECOND);
    node_pause(network.hosts[1].engine, false);
    flow.acceptor.to_send = 1;
    EXPECT_TRUE(network.delivers(5 * MS));
}

TEST(Dgram, KilledPeerOnTheSameHostIsReportedWithinASecond)
{
    Weather weather;
    weather.one_machine = true;
    for (uint64_t phase = 0; phase < SECOND; phase += 70 * MS) {
        Network network(3, weather);
        const Flow &out = network.connect(0, 1, 1, 0, 8), &in = network.connect(1, 2, 1, 0, 8);
        network.run_for(5 * SECOND + phase);
        ASSERT_TRUE(network.delivers());
        network.hosts[1].up = false;
        network.run_for(600 * MS);
        EXPECT_EQ(out.dialler.status, UCS_ERR_CONNECTION_RESET);
        EXPECT_EQ(in.acceptor.status, UCS_ERR_CONNECTION_RESET);
    }
}

TEST(Dgram, SilentPeerFailsAfterTheTimeoutEvenIfIdle)
{
    Network network(2, {});
    const Flow &flow = network.connect(0, 1, 1, 0, 8);
    ASSERT_TRUE(network.delivers());
    network.run_for(120 * SECOND);
    network.hosts[1].up = false;
    network.run_for(27 * SECOND);
    EXPECT_EQ(flow.dialler.failures, 0);
    network.run_for(4 * SECOND);
    EXPECT_EQ(flow.dialler.failures, 1);
    EXPECT_EQ(flow.dialler.status, UCS_ERR_ENDPOINT_TIMEOUT);
}

TEST(Dgram, SlowPeerCausesProbesButNoResends)
{
    Network network(2, {});
    Flow &flow = network.connect(0, 1, 10, 0, 8 * KiB);
    ASSERT_TRUE(network.delivers());
    network.hosts[1].busy_until = network.now + 10 * MS;
    flow.dialler.to_send += 10;
    ASSERT_TRUE(network.delivers());
    EXPECT_GT(flow.dialler.counts().probes, 0U);
    EXPECT_EQ(network.retransmissions(), 0U);
}

TEST(Dgram, CloseComesAfterTheMessagesEvenWhenPaused)
{
    Weather weather;
    weather.reordering = 0.5;
    Network network(2, weather);
    Flow &flow = network.connect(0, 1, 1, 0, 8 * KiB);
    ASSERT_TRUE(network.delivers());
    node_pause(network.hosts[1].engine, true);
    flow.dialler.to_send += 50;
    network.run_for(0);
    network.close(flow.dialler);
    EXPECT_EQ(flow.dialler.pending, 0);
    network.run_for(SECOND);
    EXPECT_EQ(flow.acceptor.failures, 0);
    node_pause(network.hosts[1].engine, false);
    network.run_for(SECOND);
    EXPECT_EQ(flow.acceptor.received, 51U);
    EXPECT_EQ(flow.acceptor.wrong, 0U);
    EXPECT_EQ(flow.acceptor.failures, 1);
    EXPECT_EQ(flow.acceptor.status, UCS_ERR_CONNECTION_RESET);
}

TEST(Dgram, DiallerPassesOverSilentAndWrongPaths)
{
    Network network(4, {});
    network.hosts[1].up = false;
    const Flow &found = network.dial(0, {1, 2, 3}, network.hosts[3].instance);
    const Flow &stale = network.dial(0, {2, 3}, 99);
    network.run_for(100 * MS);
    EXPECT_EQ(found.accepts, 1);
    EXPECT_EQ(found.acceptor.host, 3U);
    EXPECT_EQ(stale.dialler.status, UCS_ERR_UNREACHABLE);
    EXPECT_NE(stale.dialler.reason.find("stale"), std::string::npos);
}

TEST(Dgram, RefusalReachesTheDiallerThroughLoss)
{
    Network network(2, stormy(0.2));
    network.hosts[1].refuses = true;
    for (int i = 0; i < 50; i++)
        network.connect(0, 1, 0, 0, 0);
    network.run_for(20 * SECOND);
    for (const Flow &flow : network.flows)
        EXPECT_EQ(flow.dialler.status, UCS_ERR_REJECTED);
    EXPECT_EQ(network.counts(1).links, 0U);
}

TEST(Dgram, SecondAttemptTakesNoPacketOfTheFirst)
{
    Network network(2, {});
    std::vector<Packet> late;
    bool second = false;
    // The first link is accepted, sends and is closed, and the dialler hears only that it is gone.
    network.filter = [&](const Packet &packet) {
        const uint8_t kind = packet.bytes[Network::KIND_AT];
        second |= kind == Network::REFUSE;
        if (kind == Network::DATA)
            late.push_back(packet);
        return second ? kind != Network::CONFIRM : packet.to == 1 || kind > Network::CLOSE;
    };
    Flow &flow = network.connect(0, 1, 0, 1, 8);
    ASSERT_TRUE(network.run_until([&] { return !late.empty(); }, SECOND));
    network.close(flow.acceptor);
    network.run_for(100 * MS);
    ASSERT_TRUE(second);
    network.inject(late[0]);
    EXPECT_EQ(flow.dialler.received, 0U);
    network.filter = nullptr;
    flow.acceptor.sent = 0;
    EXPECT_TRUE(network.run_until([&] { return flow.dialler.received == 1; }, SECOND));
}

// Records all that host 0 sends to host 1 in one finished flow.
struct DgramReplay : testing::Test {
    void SetUp() override
    {
        network.filter = [&](const Packet &packet) {
            if (packet.to == 1)
                recorded.push_back(packet);
            return true;
        };
        network.connect(0, 1, 30, 30, 4 * KiB);
        ASSERT_TRUE(network.delivers());
        network.filter = nullptr;
    }

    Network network{2, {}};
    std::vector<Packet> recorded;
};

TEST_F(DgramReplay, DeliversNothingTwice)
{
    for (const Packet &packet : recorded)
        network.inject(packet);
    network.run_for(5 * SECOND);
    EXPECT_EQ(network.counts(1).replayed, recorded.size());
    EXPECT_EQ(network.counts(1).links, 1U);
    EXPECT_TRUE(network.delivers());
}

TEST_F(DgramReplay, RestartedPeerTakesNoOldPacket)
{
    network.restart(1, 1472);
    const Flow &old = network.flows[0], &fresh = network.connect(0, 1, 0, 0, 0);
    network.run_for(MS);
    for (const Packet &packet : recorded)
        network.inject(packet);
    EXPECT_EQ(network.counts(1).foreign, recorded.size());
    network.run_for(3 * SECOND);
    EXPECT_EQ(fresh.acceptor.received + fresh.acceptor.failures + fresh.dialler.failures, 0U);
    EXPECT_EQ(old.accepts, 1);
    EXPECT_EQ(old.dialler.status, UCS_ERR_CONNECTION_RESET);
}

TEST_F(DgramReplay, TruncatedPacketsAreCountedAndDropped)
{
    uint64_t count = 0;
    for (const Packet &packet : recorded)
        for (size_t length = 0; length < packet.bytes.size(); length += 1 + length / 16, count++)
            network.inject({0, 1, slice(packet.bytes, 0, length)});
    EXPECT_EQ(network.counts(1).malformed, count);
    network.flows[0].dialler.to_send += 10;
    EXPECT_TRUE(network.delivers());
}

TEST(Dgram, AncientAndImpossiblePacketsAreDropped)
{
    Network network(2, {});
    network.age = 8;
    const Flow &flow = network.connect(0, 1, 1, 0, 8);
    network.filter = [&](const Packet &packet) {
        if (packet.bytes[Network::KIND_AT] != Network::DATA)
            return true;
        // One from when the offsets last wrapped, then an ack and data from far ahead.
        Packet ancient = packet, ack = packet, data = packet;
        ancient.bytes[Network::SERIAL_AT + 3] = 0;
        ack.bytes[Network::ACK_AT + 1] = 1;
        data.bytes[Network::OFFSET_AT + 3] = 1;
        for (const Packet &each : {ancient, ack, data})
            network.inject(each);
        EXPECT_EQ(flow.acceptor.received, 0U);
        return true;
    };
    EXPECT_TRUE(network.delivers());
    EXPECT_EQ(network.counts(1).replayed, 1U);
    EXPECT_EQ(network.counts(1).malformed, 2U);
}

TEST(Dgram, NonsenseInAStreamFailsOnlyThatLink)
{
    Network network(3, {});
    const Flow &bad = network.connect(0, 1, 1, 0, 8), &good = network.connect(2, 1, 50, 0, KiB);
    network.filter = [&](const Packet &packet) {
        if (packet.from != 0 || packet.bytes[Network::KIND_AT] != Network::DATA)
            return true;
        Packet changed = packet;
        changed.bytes[43] = 0x7f; // The top of the first message's length.
        network.inject(changed);
        return false;
    };
    network.run_for(SECOND);
    EXPECT_EQ(bad.acceptor.received, 0U);
    EXPECT_EQ(bad.acceptor.status, UCS_ERR_IO_ERROR);
    EXPECT_EQ(good.acceptor.received, 50U);
    EXPECT_EQ(good.acceptor.failures, 0);
}

} // namespace
