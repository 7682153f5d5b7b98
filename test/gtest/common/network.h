// Private networks for tests, made of network namespaces. Nothing in them can reach the real one.
#pragma once

#include "common/test.h"

// One of two processes, each on a host of its own. Both have lo, and one end of a veth: "wire".
struct NetworkHost {
    std::string setup; // Shell commands, which give the wire its addresses.
    std::function<void(const Channel &other)> body;
};

// Two containers on one host share a kernel. Otherwise the second has another boot id.
enum Kernel {
    OWN_KERNEL,
    SHARED_KERNEL
};

class NetworkTest : public testing::Test
{
protected:
    // Skips the test where namespaces are forbidden.
    void SetUp() override;
    // Runs both to their ends. Inside, UCX_NET_DEVICES allows every interface.
    static void two_hosts(const NetworkHost &first, const NetworkHost &second,
                          Kernel kernel = OWN_KERNEL);
};

// The setups of two hosts that need nothing special.
constexpr const char *FIRST_ADDRESS = "ip address add 10.0.0.1/24 dev wire";
constexpr const char *SECOND_ADDRESS = "ip address add 10.0.0.2/24 dev wire";

// Returns what they print. Throws unless every command succeeds.
std::string shell(const std::string &commands);
// What `weft vfs dump` shows of this process.
std::string published_counters();
