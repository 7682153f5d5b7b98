// What is particular to shm: its three ways of writing must look like one ordered stream.
#include "uct/host.h"

#include <poll.h>
#include <random>

namespace
{

class Shm : public testing::Test
{
    ScopedEnv settings{"UCX_TLS=shm"};
};

// Overrides the gauge, so that both ways of writing are tested wherever the cores are.
void set_near(const End &end, bool near)
{
    shm_link_of(end.link)->near = near;
    shm_link_of(end.link)->next_gauging = UINT64_MAX;
}

size_t size_of(uint64_t n)
{
    // Runs of one size, so that bursts are long enough to be gathered.
    static const size_t sizes[] = {0, 8, 8, 16, 17, 48, 49, 200, 1000, 4224, 8448, 8449, 20000};
    std::minstd_rand random(test_seed() + n / (n % 3 == 0 ? 1 : 700));
    random.discard(2);
    return sizes[random() % (n % 3 == 0 && n % 999 != 0 ? 8 : std::size(sizes))];
}

TEST_F(Shm, KeepsOrderAgainstAWriterThatRacesAndStopsInMidBurst)
{
    constexpr uint64_t TOTAL = 60000, PAUSE_EVERY = 1777;
    Child writer([](const Channel &reader) {
        Host host;
        End &end = host.connect(address_from(reader));
        for (uint64_t n = 1; n <= TOTAL; n++) {
            set_near(end, n / 1000 % 2 != 0);
            end.send(numbered(n, size_of(n)), End::Method(n % 2));
            // With no poll, so that whatever it has gathered stays where it is.
            if (n % PAUSE_EVERY == 0 || n == TOTAL)
                reader.listen();
        }
    });
    Host host;
    writer.tell(bytes_of(host.address()));
    End &end = host.next_accepted();
    for (uint64_t n = 1; n <= TOTAL && !HasFailure(); n++) {
        end.expect(numbered(n, size_of(n)));
        if (n % 101 == 0)
            end.try_send(numbered(n, 8)); // Hands the shuttle back.
        if (n % PAUSE_EVERY == 0 || n == TOTAL)
            writer.tell();
    }
    EXPECT_TRUE(writer.succeeded());
}

TEST_F(Shm, DeliversTheBurstOfAWriterThatIsKilled)
{
    constexpr uint64_t TOTAL = 1500;
    Child writer([](const Channel &reader) {
        Host host;
        End &end = host.connect(address_from(reader));
        for (uint64_t n = 0; n < TOTAL; n++)
            require(end.try_send(numbered(n, 8)), "room for the burst");
        reader.tell();
        reader.listen();
    });
    Host host;
    writer.tell(bytes_of(host.address()));
    writer.listen();
    writer.kill();
    End &end = host.next_accepted();
    run_until([&] { return end.failure != UCS_OK; }, "the link to end");
    EXPECT_EQ(TOTAL, end.inbox.size());
}

TEST_F(Shm, DoesNotMistakeOldPayloadForAMessage)
{
    constexpr uint64_t RING = 256 * KiB;
    for (uint64_t lap = 1; lap <= 2; lap++) {
        Host a, b;
        End &near = a.connect(b.address());
        End &far = b.next_accepted();
        // The first record's payload, 16 bytes into the ring, forges every header of a later lap.
        Message forgery = numbered(0, 32 * KiB);
        for (uint64_t offset = 32; offset < forgery.data.size(); offset += 32) {
            const uint64_t header = lap * RING + offset + 1;
            memcpy(&forgery.data[offset - 16], &header, sizeof(header));
        }
        near.send(forgery);
        far.expect(forgery);
        for (uint64_t n = 0, position = 32 * KiB; position < 3 * RING && !HasFailure(); n++) {
            // Pairs, which end in mid-line, only once single messages have passed over a lap.
            const unsigned burst = position > 2 * RING ? 2 : 1;
            for (unsigned i = 0; i < burst; i++)
                near.send(numbered(n, 8));
            for (unsigned i = 0; i < burst; i++)
                far.expect(numbered(n, 8));
            a.progress();
            b.progress();
            EXPECT_TRUE(far.inbox.empty());
            position += 64;
        }
    }
}

TEST_F(Shm, SleepersWakeEachOtherToShareACopy)
{
    Host a, b;
    End &near = a.connect(b.address());
    b.next_accepted();
    if (!near.link->rma)
        GTEST_SKIP() << "cross-process copy is off";
    uct_domain *domain = b.iface->device->domain;
    Bytes source = pattern(MiB, 1), copy(MiB);
    uct_memory memory = {};
    ASSERT_EQ(UCS_OK, domain->reg(domain, source.data(), MiB, UCT_REMOTE_READ, &memory));
    Completion &done = a.completion();
    uct_rma get = {};
    get.opcode = UCT_GET;
    get.buffer = copy.data();
    get.length = MiB;
    get.remote_address = uintptr_t(source.data());
    get.key = memory.key;
    get.completion = &done;
    pollfd peers_events = {b.poller->fd, POLLIN, 0};
    run_until([&] { return b.arm() && poll(&peers_events, 1, 0) == 0; }, "the peer to sleep");
    ASSERT_TRUE(near.link->transport->rma(near.link, &get));
    EXPECT_EQ(1, poll(&peers_events, 1, 0));
    EXPECT_FALSE(near.link->rma_by_cpu);
    EXPECT_FALSE(a.arm());

    // As if the peer had claimed both halves and then lost its core.
    uint32_t *claimed = shm_link_of(near.link)->ours->claimed;
    claimed[0] = claimed[1] = 1;
    EXPECT_TRUE(a.arm());
    pollfd events = {a.poller->fd, POLLIN, 0};
    EXPECT_EQ(0, poll(&events, 1, 0));

    claimed[0] = claimed[1] = 0;
    b.wake_types = 0;
    b.progress();
    EXPECT_EQ(1, poll(&events, 1, 0));
    run_until([&] { return done.calls != 0; }, "the get");
    EXPECT_TRUE(same(source, copy));
    domain->dereg(domain, &memory);
}

TEST_F(Shm, BuildsLongMessagesInTheRingForANearReader)
{
    Host a, b;
    End &writer = a.connect(b.address());
    End &reader = b.next_accepted();
    uct_link *link = writer.link;
    set_near(writer, true);
    for (const size_t used : {5000, 1024, 1023, 100, 8, 0}) {
        const Message message = numbered(used, used);
        auto *room = static_cast<uint8_t *>(link->transport->reserve(link, 5000));
        ASSERT_NE(nullptr, room);
        EXPECT_NE(shm_iface_of(a.iface)->bench, room);
        std::copy(message.data.begin(), message.data.end(), room);
        link->transport->commit(link, message.type, message.word, used);
        reader.expect(message);
    }
}

TEST_F(Shm, DoesNotMistakeAnAbandonedReservationForAMessage)
{
    Host a, b;
    End &writer = a.connect(b.address());
    End &reader = b.next_accepted();
    set_near(writer, true);
    // Its payload starts at the ring's second line, and forges the header of each from there on.
    auto *room = static_cast<uint8_t *>(writer.link->transport->reserve(writer.link, 4 * KiB));
    ASSERT_NE(nullptr, room);
    for (uint64_t offset = 0; offset < 4 * KiB; offset += UCS_CACHE_LINE) {
        const uint64_t header = shm_stamp(offset + UCS_CACHE_LINE);
        memcpy(room + offset, &header, sizeof(header));
    }
    for (uint64_t n = 0; n < 8; n++) {
        writer.send(numbered(n, 8));
        reader.expect(numbered(n, 8));
        a.progress();
        b.progress();
        ASSERT_TRUE(reader.inbox.empty());
    }
}

} // namespace
