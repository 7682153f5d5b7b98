/* A file of settings. Whatever is accepted must print, and read back the same. */
#include "fuzz.h"

#include "ucs/config.h"
#include "ucs/log.h"

#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const int fd = memfd_create("settings", 0);
    char path[32], value[UCS_CONFIG_TEXT], again[UCS_CONFIG_TEXT];
    struct ucs_config config, copy;
    const char *name;

    *ucs_process->log_level = UCS_LOG_LEVEL_FATAL;
    unsetenv("UCX_NET_DEVICES");
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    fuzz_check(write(fd, data, size) == (ssize_t)size, "a file");
    ucs_config_read(&config, NULL, path);
    close(fd);
    ucs_config_allows(config.transports, "shm");
    ucs_config_allows(config.devices, "mlx5_0:1");
    copy = config;
    for (size_t i = 0; ucs_config_describe(&config, i, &name, value); i++)
        fuzz_check(ucs_config_set(&copy, name, value) == UCS_OK &&
                       ucs_config_describe(&copy, i, &name, again) && !strcmp(value, again),
                   "a printed value to read back the same");
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    static const char text[] = "UCX_TLS = '^rc, tcp' # a comment\n"
                               "UCX_NET_DEVICES=mlx5_0:1,lo\n"
                               "UCX_RNDV_THRESH=intra:1.5 KiB,inter:inf\n"
                               "WEFT_PEER_TIMEOUT=2.5min\n"
                               "UCX_IB_TRAFFIC_CLASS=0x6a\n"
                               "WEFT_SHM_CMA=Off\n"
                               "log_level=WARNING\n";

    memcpy(seed, text, sizeof(text));
    return index ? 0 : sizeof(text) - 1;
}
