// The support layer: settings, pools and the poller.
#include "common/test.h"
#include "uct/internal.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <poll.h>
#include <random>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

namespace
{

class Config : public testing::Test
{
protected:
    void SetUp() override
    {
        ASSERT_EQ(UCS_OK, ucs_config_read(&config, nullptr, nullptr));
    }

    uint64_t value(const char *name, const char *text, const uint64_t &field)
    {
        EXPECT_EQ(UCS_OK, ucs_config_set(&config, name, text)) << name << "=" << text;
        return field;
    }

    ucs_config config = {};
};

TEST_F(Config, ReadsValuesAsPeopleTypeThem)
{
    for (const char *text :
         {"8192", "8k", "8K", "8KB", "8 kb", " 8KiB\n", "'8k'", "0x2000", "intra:8k,inter:64k"})
        EXPECT_EQ(8192U, value("RNDV_THRESH", text, config.rendezvous_threshold)) << text;
    EXPECT_EQ(3 * MiB / 2, value("rndv_thresh", "1.5M", config.rendezvous_threshold));
    EXPECT_EQ(UCS_CONFIG_INFINITE, value("RNDV_THRESH", "INF", config.rendezvous_threshold));
    EXPECT_EQ(UCS_CONFIG_AUTO_VALUE, value("RNDV_THRESH", "", config.rendezvous_threshold));
    for (const char *text : {"90", "90s", "90 sec", "1.5m", "1.5 MIN", "90000ms"})
        EXPECT_EQ(90 * UCS_SECOND, value("PEER_TIMEOUT", text, config.peer_timeout)) << text;
    for (const char *text : {"y", "Yes", "ON", "true", " 1 "})
        EXPECT_EQ(1U, value("STATS", text, config.stats)) << text;
    for (const char *text : {"n", "NO", "off", "False", "0"})
        EXPECT_EQ(0U, value("SHM_CMA", text, config.shm_cma)) << text;
    EXPECT_EQ(uint64_t(UCS_IP_V6), value("IP_FAMILY", "IPv6", config.ip_family));
}

TEST_F(Config, NamesABadValueAndKeepsTheOldOne)
{
    const ucs_config before = config;
    const std::string overlong(300, 'a');
    for (auto [name, text] : {std::pair{"RNDV_THRESH", "8x"},
                              {"RNDV_THRESH", "-1"},
                              {"RNDV_THRESH", "99999999999999999999999"},
                              {"PEER_TIMEOUT", "0"},
                              {"PEER_TIMEOUT", "soon"},
                              {"IB_SL", "16"},
                              {"IB_SL", "1.5"},
                              {"STATS", "maybe\n\033[2J"},
                              {"LOG_LEVEL", "loud"},
                              {"TLS", overlong.c_str()}}) {
        auto assign = [this, name = name, text = text] {
            EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucs_config_set(&config, name, text)) << text;
        };
        EXPECT_TRUE(one_line(stderr_of(assign), name));
    }
    EXPECT_EQ(0, memcmp(&before, &config, sizeof(config)));
    EXPECT_EQ(UCS_ERR_NO_ELEM, ucs_config_set(&config, "ZCOPY_THRESH", "1"));
}

TEST_F(Config, ReadsWhatItPrintsAndLetsTheEnvironmentOverrideIt)
{
    value("RNDV_THRESH", "1536k", config.rendezvous_threshold);
    value("PEER_TIMEOUT", "1.5s", config.peer_timeout);
    value("IB_SL", "1", config.service_level);
    value("IB_GID_INDEX", "1", config.gid_index);
    int fd = memfd_create("settings", MFD_CLOEXEC);
    std::string path = "/proc/self/fd/" + std::to_string(fd);
    std::ofstream(path) << printed_by([&](FILE *out) { ucs_config_print(&config, out, true); });
    ScopedEnv env("UCX_IB_SL=2 UCX_IB_GID_INDEX=2 MPI_UCX_IB_GID_INDEX=3");
    ucs_config again;
    EXPECT_EQ(UCS_OK, ucs_config_read(&again, "MPI", path.c_str()));
    close(fd);
    config.service_level = 2;
    config.gid_index = 3;
    for (size_t i = 0;; i++) {
        char expected[UCS_CONFIG_TEXT], actual[UCS_CONFIG_TEXT];
        const char *name = nullptr;
        if (!ucs_config_describe(&config, i, &name, expected))
            break;
        ucs_config_describe(&again, i, &name, actual);
        EXPECT_STREQ(expected, actual) << name;
    }
    EXPECT_EQ(1536 * KiB, again.rendezvous_threshold);
}

TEST_F(Config, MatchesLists)
{
    for (const char *list : {"all", "mlx5_0", "MLX5_0:1", "eth0, mlx5_0:1", "^eth0", "^mlx5_0:2"})
        EXPECT_TRUE(ucs_config_allows(list, "mlx5_0:1")) << list;
    for (const char *list : {"mlx5", "mlx5_0:10", "eth0", "^eth0,mlx5_0", "^all"})
        EXPECT_FALSE(ucs_config_allows(list, "mlx5_0:1")) << list;
}

bool is_mapped(void *address)
{
    unsigned char resident = 0;
    return mincore(static_cast<char *>(address) - uintptr_t(address) % getpagesize(), 1,
                   &resident) == 0;
}

TEST(Pool, KeepsObjectsApartThroughRandomUse)
{
    std::mt19937 random(test_seed());
    for (size_t size : {8, 100, 20000}) {
        ucs_pool pool;
        std::vector<std::pair<void *, uint64_t>> live;
        ucs_pool_init(&pool, size);
        for (uint64_t step = 0; step < 8000; step++) {
            // The number in use rises and falls.
            if (live.empty() || random() % 10 < (step / 2000 % 2 != 0 ? 3U : 7U)) {
                live.emplace_back(ucs_pool_get(&pool), step);
                ASSERT_EQ(0U, uintptr_t(live.back().first) % alignof(max_align_t));
                fill_pattern(live.back().first, size, step);
                continue;
            }
            std::swap(live[random() % live.size()], live.back());
            ASSERT_TRUE(holds(live.back().first, pattern(size, live.back().second)));
            ucs_pool_put(&pool, live.back().first);
            live.pop_back();
        }
        ucs_pool_cleanup(&pool);
    }
}

TEST(Pool, GivesMemoryBackAfterAPeakAndDestroysWhatItBuilt)
{
    static size_t built;
    ucs_pool pool;
    ucs_pool_init(&pool, 4000);
    pool.construct = [](ucs_pool *, void *) { built++; };
    pool.destruct = [](ucs_pool *, void *) { built--; };
    std::vector<void *> objects(10000);
    std::generate(objects.begin(), objects.end(), [&] { return ucs_pool_get(&pool); });
    EXPECT_EQ(objects.size(), built);
    for (void *object : objects)
        ucs_pool_put(&pool, object);
    EXPECT_LT(std::count_if(objects.begin(), objects.end(), is_mapped), 1000);
    ucs_pool_cleanup(&pool);
    EXPECT_EQ(0U, built);
}

class Poller : public testing::Test
{
protected:
    struct Watch : ucs_watch {
        std::function<void()> action;
    };

    void SetUp() override
    {
        ASSERT_EQ(UCS_OK, ucs_poller_open(&poller));
    }

    void TearDown() override
    {
        ucs_poller_close(&poller);
    }

    void watch_readable(Watch &watch)
    {
        watch.fd = ucs_own_fd(eventfd(1, EFD_CLOEXEC));
        watch.events = 0;
        watch.ready = [](ucs_watch *base, uint32_t) { static_cast<Watch *>(base)->action(); };
        ASSERT_EQ(UCS_OK, ucs_poller_watch(&poller, &watch, EPOLLIN));
    }

    bool is_readable(int milliseconds = 0)
    {
        pollfd event = {poller.fd, POLLIN, 0};
        return poll(&event, 1, milliseconds) == 1;
    }

    ucs_poller poller = {};
};

TEST_F(Poller, DoesNotCallAWatchThatAnotherHasJustRemoved)
{
    Watch watches[2];
    int calls = 0;
    for (Watch &watch : watches) {
        watch_readable(watch);
        watch.action = [&] {
            calls++;
            for (Watch &each : watches)
                ucs_poller_drop(&poller, &each);
        };
    }
    EXPECT_TRUE(is_readable());
    ucs_poller_poll(&poller);
    EXPECT_EQ(1, calls);
    EXPECT_FALSE(is_readable());
}

TEST_F(Poller, ServesEveryWatchWhenMoreAreReadyThanOnePollTakes)
{
    std::vector<Watch> watches(200);
    std::map<Watch *, int> calls;
    for (Watch &watch : watches) {
        watch_readable(watch);
        watch.action = [&calls, &watch] { calls[&watch]++; };
    }
    for (int i = 0; i < 10; i++)
        ucs_poller_poll(&poller);
    EXPECT_EQ(watches.size(), calls.size());
    for (Watch &watch : watches)
        ucs_poller_drop(&poller, &watch);
}

TEST_F(Poller, ExpiresATimerOnceAtItsEarliestDeadline)
{
    static uint64_t expired_at;
    ucs_timer timer;
    ASSERT_EQ(UCS_OK, ucs_timer_open(&timer, &poller, [](ucs_timer *) { expired_at = ucs_now(); }));
    const uint64_t soon = ucs_now() + 5 * UCS_MILLISECOND, late = soon + 1000 * UCS_SECOND;
    for (uint64_t deadline : {late, soon, late})
        ucs_timer_start(&timer, deadline);
    ASSERT_TRUE(is_readable(DEADLINE_SECONDS * 1000));
    EXPECT_EQ(1U, ucs_poller_poll(&poller));
    EXPECT_GE(expired_at, soon);
    EXPECT_FALSE(is_readable());
    ucs_poller_drop(&poller, &timer.watch);
}

TEST(Process, KeepsAForkedChildFromHoldingADescriptorOpen)
{
    int ends[2];
    ASSERT_EQ(0, pipe(ends));
    ucs_own_fd(ends[1]);
    Child child([](const Channel &parent) {
        parent.tell();
        parent.listen();
    });
    child.listen();
    ucs_close_fd(ends[1]);
    pollfd event = {ends[0], POLLIN, 0};
    EXPECT_EQ(1, poll(&event, 1, 0));
    close(ends[0]);
}

struct Beacon : ucs_beacon {
    explicit Beacon(uint64_t uid) : ucs_beacon()
    {
        require(ucs_poller_open(&events) == UCS_OK, "a poller");
        ucs_beacon_light(this, uid, &settings, &events);
        require(ucs_beacon_start_pulse(this) == UCS_OK, "a pulse");
    }

    ~Beacon()
    {
        ucs_beacon_release(this);
        ucs_poller_close(&events);
    }

    ucs_config settings = {};
    ucs_poller events = {};
};

TEST(Beacon, IsSeenByItsLockAloneUntilItGoesOut)
{
    const uint64_t uid = ucs_random();
    const Beacon own(uid + 1);
    {
        Beacon peer(uid);
        ucs_close_fd(std::exchange(peer.socket, -1));
        EXPECT_EQ(own.place, peer.place);
        EXPECT_EQ(UCS_LIGHT_ON, ucs_beacon_look(&own, uid));
        EXPECT_EQ(UCS_LIGHT_OUT, ucs_beacon_look(&own, uid + 2));
    }
    uint32_t vigil = 0;
    EXPECT_EQ(UCS_LIGHT_OUT, ucs_beacon_look(&own, uid));
    EXPECT_FALSE(ucs_beacon_is_still(&own, uid, &vigil));
}

TEST(Beacon, IsStillUntilItsFourthPulseEvenAcrossTheWrap)
{
    const Beacon own(ucs_random());
    Beacon peer(ucs_random());
    for (int round = 0; round < 2100; round++) {
        uint32_t vigil = 0;
        for (int pulse = 0; pulse < 4; pulse++, peer.timer.expired(&peer.timer))
            ASSERT_TRUE(ucs_beacon_is_still(&own, peer.uid, &vigil)) << round;
        ASSERT_FALSE(ucs_beacon_is_still(&own, peer.uid, &vigil)) << round;
    }
}

} // namespace
