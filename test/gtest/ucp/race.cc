// The choice between getting and pulling, on a made-up clock.
#include "uct/host.h"

extern "C" {
#include "ucp/race.h"
}

namespace
{

class Race : public testing::TestWithParam<size_t>
{
protected:
    // Keeps a window of transfers open for a second. Returns how long each took on average.
    double run(uint64_t get_time, const std::function<uint64_t(uint64_t n)> &pull_time)
    {
        const uint64_t start = now;
        uint64_t n = 0;
        for (; now < start + UCS_SECOND; n++) {
            while (open.size() < GetParam())
                open.emplace_back(ucp_race_begin(&race, true), now);
            const auto [way, begun] = open.front();
            open.pop_front();
            now += way == UCP_WAY_GET ? get_time : pull_time(n);
            ucp_race_end(&race, way, 1 << 20, begun, now);
        }
        return double(now - start) / double(n);
    }

    double run(uint64_t get_time, uint64_t pull_time)
    {
        return run(get_time, [=](uint64_t) { return pull_time; });
    }

    ucp_race race = {};
    uint64_t now = UCS_SECOND;
    std::deque<std::pair<ucp_way, uint64_t>> open;
};
INSTANTIATE_TEST_SUITE_P(Windows, Race, testing::Values(1, 64));

TEST_P(Race, FollowsTheFasterWayAsItChanges)
{
    for (int i = 0; i < 3; i++) {
        run(30000, 45000);
        EXPECT_LT(run(30000, 45000), 30000 * 1.02);
        run(30000, 20000);
        EXPECT_LT(run(30000, 20000), 20000 * 1.02);
    }
}

TEST_P(Race, NoticesThatGetsHaveBecomeFaster)
{
    run(60000, 30000);
    run(20000, 30000);
    EXPECT_LT(run(20000, 30000), 20000 * 1.02);
}

TEST_P(Race, GivesUpPullsWhenTheSenderStartsToCompute)
{
    run(30000, 20000);
    EXPECT_LT(run(30000, [](uint64_t n) { return n % 20 == 0 ? 1000000 : 20000; }), 30000 * 1.05);
}

TEST_P(Race, TriesNoPullWhilePostponed)
{
    for (int i = 0; i < 10000; i++, now += 30000) {
        ucp_race_postpone(&race, now);
        ASSERT_EQ(UCP_WAY_GET, ucp_race_begin(&race, true));
        ucp_race_end(&race, UCP_WAY_GET, 1 << 20, now, now + 30000);
    }
    EXPECT_LT(run(30000, 20000), 20000 * 1.05);
}

TEST_P(Race, GetsWhatMayNotBePulled)
{
    run(30000, 20000);
    ASSERT_EQ(UCP_WAY_PULL, ucp_race_begin(&race, true));
    EXPECT_EQ(UCP_WAY_GET, ucp_race_begin(&race, false));
}

TEST_P(Race, KeepsToPullsThroughAHiccup)
{
    run(30000, 20000);
    EXPECT_LT(run(30000, [](uint64_t n) { return n % 1000 == 0 ? 1000000 : 20000; }), 21000 * 1.02);
}

} // namespace
