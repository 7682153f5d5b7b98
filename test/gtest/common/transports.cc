#include "common/transports.h"

// A row here is all that it takes to run every suite on another transport.
static const Transport TABLE[] = {
    {"self", "self", "UCX_TLS=self", OWN_WORKER},
    {"shm", "shm", "UCX_TLS=shm", ONE_SIDED | MAPS_PEER},
    {"shm_nocma", "shm", "UCX_TLS=shm WEFT_SHM_CMA=n", ONE_SIDED | MAPS_PEER},
    {"tcp", "tcp", "UCX_TLS=tcp", 0},
    {"tcp_ipv6", "tcp", "UCX_TLS=tcp WEFT_IP_FAMILY=ipv6", IPV6},
};

std::vector<Transport> transports(unsigned with, unsigned without)
{
    if (getenv("WEFT_TEST_ADAPTER") == nullptr)
        without |= SIMULATED;
    std::vector<Transport> rows;
    for (const Transport &row : TABLE)
        if ((row.traits & with) == with && (row.traits & without) == 0)
            rows.push_back(row);
    return rows;
}

void list_transports()
{
    for (const Transport &row : TABLE)
        printf("%s %s\n", row.name, row.traits & SIMULATED ? "simulated" : "native");
}

std::string transport_name(const testing::TestParamInfo<Transport> &info)
{
    return info.param.name;
}

void PrintTo(const Transport &transport, std::ostream *out)
{
    *out << transport.settings;
}
