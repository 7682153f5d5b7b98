#include "uct/shm/shm.h"

#include "ucs/process.h"

#include <stdlib.h>

enum {
    MAX_RMA = 2 << 20
};

static bool shm_reaches(const struct uct_iface *iface, const uint8_t *address, size_t length)
{
    return length == sizeof(struct shm_address) &&
           memcmp(address, iface->address, offsetof(struct shm_address, may_sleep)) == 0;
}

static void shm_describe(const struct uct_link *link, FILE *stream)
{
    fprintf(stream, "#   cross-process copy: %s\n", shm_link_of(link)->record->direct_copy);
}

static void shm_close(struct uct_iface *iface)
{
    shm_stop_listening(shm_iface_of(iface));
    free(shm_iface_of(iface)->bench);
    free(shm_iface_of(iface));
}

static ucs_status_t shm_open_iface(struct uct_device *device, struct uct_host *host,
                                   struct uct_iface **result)
{
    const struct shm_address address = {ucs_container_of(device, struct shm_device, device)->host,
                                        host->may_sleep};
    struct shm_iface *shm = calloc(1, sizeof(*shm));
    void *bench = aligned_alloc(UCS_CACHE_LINE, SHM_MAX_MESSAGE);

    if (!shm || !bench) {
        free(shm);
        free(bench);
        return UCS_ERR_NO_MEMORY;
    }
    shm->bench = bench;
    uct_iface_init(&shm->iface, device, host);
    ucs_list_init(&shm->hot);
    shm->iface.min_rma = SHM_MAX_MESSAGE + 1;
    shm->iface.max_rma = MAX_RMA;
    shm->iface.latency = 100e-9;
    shm->iface.bandwidth = 15e9;
    shm->iface.address_length = sizeof(address);
    memcpy(shm->iface.address, &address, sizeof(address));

    const ucs_status_t status = shm_listen(shm);

    if (status == UCS_OK)
        *result = &shm->iface;
    else
        shm_close(&shm->iface);
    return status;
}

static void shm_release(struct uct_device *base)
{
    struct shm_device *device = ucs_container_of(base, struct shm_device, device);

    ucs_table_cleanup(&device->registrations);
    free(device);
}

const struct uct_transport shm_transport = {
    .send = shm_send,
    .reserve = shm_reserve,
    .commit = shm_commit,
    .rma = shm_rma,
    .poll = shm_poll,
    .arm = shm_arm,
    .reaches = shm_reaches,
    .connect = shm_connect,
    .disconnect = shm_disconnect,
    .describe = shm_describe,
    .open = shm_open_iface,
    .close = shm_close,
    .release = shm_release,
    .id = UCT_SHM,
};

void uct_shm_probe(struct uct_probe *probe)
{
    if (!probe->allows(probe, UCT_SHM, "memory"))
        return;

    struct shm_device *device = malloc(sizeof(*device));

    if (!device)
        return probe->unusable(probe, UCT_SHM, "memory", "out of memory");
    *device = (struct shm_device){.device = {.transport = &shm_transport, .name = "memory"},
                                  .host = ucs_host_id()};
    if (probe->config->shm_cma)
        shm_domain_init(device);
    probe->found(probe, &device->device);
}
