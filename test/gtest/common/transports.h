// The transports that parameterised suites run on.
#pragma once

#include "common/test.h"

enum Trait : unsigned {
    OWN_WORKER = 1, // Reaches only the worker that it belongs to.
    ONE_SIDED = 2,  // Put, get and flush finish while the target computes.
    MAPS_PEER = 4,  // Gives pointers into memory that the peer's library allocated.
    IPV6 = 8,       // Listeners use ::1.
    SIMULATED = 16, // Needs an RDMA adapter: run.sh starts it under `weft sim`.
};

struct Transport {
    const char *name;     // Ends the name of each test.
    const char *reported; // What an endpoint calls it.
    const char *settings;
    unsigned traits;
};

// The rows that have every trait of `with` and none of `without`. Those that need an adapter
// count only where WEFT_TEST_ADAPTER is set.
std::vector<Transport> transports(unsigned with = 0, unsigned without = 0);
void list_transports();
// Called before a context is made. Where WEFT_TEST_DEVICES lists two adapters, the rows that need
// one take them in turns, so that their traffic crosses the wire between them.
void take_next_device();
std::string transport_name(const testing::TestParamInfo<Transport> &info);
void PrintTo(const Transport &transport, std::ostream *out);

// Names the tests Suite.Test/transport. The other arguments are those of transports().
#define ON_TRANSPORTS(suite, ...)                                                                  \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(transports(__VA_ARGS__)), transport_name)
