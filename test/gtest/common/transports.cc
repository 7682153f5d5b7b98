#include "common/transports.h"

#include <unistd.h>

// A row here is all that it takes to run every suite on another transport.
static const Transport TABLE[] = {
    {"self", "self", "UCX_TLS=self", OWN_WORKER},
    {"shm", "shm", "UCX_TLS=shm", ONE_SIDED | MAPS_PEER},
    {"shm_nocma", "shm", "UCX_TLS=shm WEFT_SHM_CMA=n", ONE_SIDED | MAPS_PEER},
    {"tcp", "tcp", "UCX_TLS=tcp", 0},
    {"tcp_ipv6", "tcp", "UCX_TLS=tcp WEFT_IP_FAMILY=ipv6", IPV6},
    {"udp", "udp", "UCX_TLS=udp", 0},
    {"ud_verbs", "ud_verbs", "UCX_TLS=ud_verbs UCX_NET_DEVICES=mlx5_0:1", SIMULATED},
    {"rc_verbs", "rc_verbs", "UCX_TLS=rc_verbs UCX_NET_DEVICES=mlx5_0:1", SIMULATED | ONE_SIDED},
    {"rc_mlx5", "rc_mlx5", "UCX_TLS=rc_mlx5 UCX_NET_DEVICES=mlx5_0:1", SIMULATED | ONE_SIDED},
    {"dc_mlx5", "dc_mlx5", "UCX_TLS=dc_mlx5 UCX_NET_DEVICES=mlx5_0:1", SIMULATED | ONE_SIDED},
    {"gga_mlx5", "rc_mlx5", "UCX_TLS=rc_mlx5,gga_mlx5 UCX_NET_DEVICES=mlx5_0:1",
     SIMULATED | ONE_SIDED},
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

static const pid_t first_process = getpid();

void take_next_device()
{
    static unsigned turn;
    const char *devices = getenv("WEFT_TEST_DEVICES"), *current = getenv("UCX_NET_DEVICES");
    std::string names[2];
    if (devices == nullptr || current == nullptr || strcmp(current, "lo") == 0)
        return;
    std::istringstream(devices) >> names[0] >> names[1];
    setenv("UCX_NET_DEVICES", names[(turn++ + (getpid() != first_process)) % 2].c_str(), 1);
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
