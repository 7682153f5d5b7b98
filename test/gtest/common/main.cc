#include "common/transports.h"

#include <csignal>
#include <unistd.h>

namespace
{

// A call that blocks for ever is out of reach of the deadlines in the tests.
class Watchdog : public testing::EmptyTestEventListener
{
    void OnTestStart(const testing::TestInfo &test) override
    {
        bool is_long = strncmp(test.test_suite_name(), "Long", 4) == 0;
        snprintf(message, sizeof(message), "[  FAILED  ] %s.%s hangs\n", test.test_suite_name(),
                 test.name());
        signal(SIGALRM, [](int) {
            [[maybe_unused]] ssize_t written = write(STDOUT_FILENO, message, strlen(message));
            _exit(1);
        });
        alarm(DEADLINE_SECONDS * (is_long ? 60 : 4));
    }

    void OnTestEnd(const testing::TestInfo &) override
    {
        alarm(0);
    }

    static inline char message[256];
};

} // namespace

int main(int argc, char **argv)
{
    // Test traffic stays on this host.
    setenv("UCX_NET_DEVICES", "lo", 1);
    testing::InitGoogleTest(&argc, argv);
    if (argc == 2 && strcmp(argv[1], "--transports") == 0) {
        list_transports();
        return 0;
    }
    if (GTEST_FLAG_GET(filter) == "*")
        GTEST_FLAG_SET(filter, "-Long*");
    testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
    return RUN_ALL_TESTS();
}
