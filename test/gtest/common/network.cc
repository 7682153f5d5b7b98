#include "common/network.h"

#include <fstream>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

std::string shell(const std::string &commands)
{
    std::string script = "set -e; PATH=$PATH:/usr/sbin:/sbin; " + commands;
    FILE *pipe = popen(script.c_str(), "r");
    require(pipe != nullptr, "a shell");
    std::string output;
    for (int c; (c = getc(pipe)) != EOF;)
        output += char(c);
    require(pclose(pipe) == 0, "'" + commands + "'");
    return output;
}

std::string published_counters()
{
    return shell("\"${WEFT:-bin/weft}\" vfs dump " + std::to_string(getpid()));
}

// A user who is not root becomes root in a user namespace first.
static bool leave_network()
{
    uid_t user = geteuid();
    if (unshare(CLONE_NEWNET) == 0)
        return true;
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
        return false;
    std::ofstream map("/proc/self/uid_map");
    return bool(map << "0 " + std::to_string(user) + " 1" << std::flush);
}

// Any other text will do for a boot id.
static bool pretend_another_kernel()
{
    return unshare(CLONE_NEWNS) == 0 &&
           mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
           mount("/proc/version", "/proc/sys/kernel/random/boot_id", nullptr, MS_BIND, nullptr) ==
               0;
}

static void run_host(const NetworkHost &host, const Channel &other)
{
    shell("ip link set lo up; ip link set wire up; " + host.setup);
    other.tell();
    other.listen();
    spin_until(
        [] { return system("PATH=$PATH:/sbin; ip link show wire | grep -q 'state UP'") == 0; },
        "the wire to come up");
    setenv("UCX_NET_DEVICES", "all", 1);
    host.body(other);
    // Neither takes its end of the wire away early.
    other.tell();
    other.listen();
}

void NetworkTest::SetUp()
{
    if (!Child([](const Channel &) {
             _exit(!leave_network() || !pretend_another_kernel());
         }).succeeded())
        GTEST_SKIP() << "this user cannot make network and mount namespaces";
}

void NetworkTest::two_hosts(const NetworkHost &first, const NetworkHost &second, Kernel kernel)
{
    Child outer([&](const Channel &) {
        require(leave_network(), "a network namespace");
        Child inner([&](const Channel &parent) {
            require(leave_network(), "a second network namespace");
            require(kernel == SHARED_KERNEL || pretend_another_kernel(), "another boot id");
            parent.tell();
            parent.listen();
            run_host(second, parent);
        });
        inner.listen();
        shell("ip link add name wire type veth peer name wire netns " + std::to_string(inner.pid));
        inner.tell();
        run_host(first, inner);
        EXPECT_TRUE(inner.succeeded());
    });
    // Each wait of theirs has a deadline, but a Long test may take longer in all.
    while (!outer.has_ended())
        usleep(1000);
    EXPECT_TRUE(outer.succeeded());
}
