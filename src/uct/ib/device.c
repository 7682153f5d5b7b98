/* Finds the adapters, and offers each transport on each port that can serve it. */
#include "uct/ib/ib.h"

#include "ucs/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

static const struct ib_offer *const offers[] = {
#ifdef HAVE_GGA
    &ib_gga_mlx5_offer,
#endif
#ifdef HAVE_MLX5
    &ib_rc_mlx5_offer,  &ib_dc_mlx5_offer,
#endif
    &ib_rc_verbs_offer, &ib_ud_verbs_offer, NULL,
};

static void release_adapter(struct ib_adapter *adapter)
{
    if (--adapter->references)
        return;
    ib_domain_cleanup(&adapter->domain);
    ib_domain_cleanup(&adapter->exports);
    if (adapter->pd)
        ibv_dealloc_pd(adapter->pd);
    if (adapter->context)
        ibv_close_device(adapter->context);
    free(adapter);
}

void ib_device_release(struct uct_device *device)
{
    release_adapter(ib_device_of(device)->adapter);
    free(ib_device_of(device));
}

ucs_status_t ib_device_error(const struct ib_device *device, const char *action)
{
    const ucs_status_t status = ucs_errno_status(errno);

    if (!ib_explain_memlock(device->adapter, 0))
        ucs_error("cannot %s on %s: %m.%s", action, device->base.name,
                  errno == EMFILE ? " Raise ulimit -n." : "");
    return status;
}

static bool open_adapter(struct ib_adapter *adapter, struct ibv_device *hardware)
{
    const uint64_t guid = ibv_get_device_guid(hardware);

    *adapter = (struct ib_adapter){.references = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    ucs_list_init(&adapter->listeners);
    ib_domain_init(&adapter->domain, adapter, guid);
    ib_domain_init(&adapter->exports, adapter, ~guid);
    adapter->context = ibv_open_device(hardware);
    if (!adapter->context || (errno = ibv_query_device(adapter->context, &adapter->attr)) != 0 ||
        fcntl(adapter->context->async_fd, F_SETFL, O_NONBLOCK) != 0)
        return false;
    adapter->pd = ibv_alloc_pd(adapter->context);
    return adapter->pd != NULL;
}

static void all_unusable(struct uct_probe *probe, const char *name, const char *reason)
{
    for (const struct ib_offer *const *offer = offers; *offer; offer++)
        probe->unusable(probe, (*offer)->transport->id, name, reason);
}

static const char *offer_device(struct uct_probe *probe, const struct ib_offer *offer,
                                const struct ib_device *port)
{
    struct ib_device *device = malloc(sizeof(*device));

    if (!device)
        return strerror(errno);
    *device = *port;
    device->base.transport = offer->transport;

    const char *reason = offer->check ? offer->check(device) : NULL;

    if (reason) {
        free(device);
        return reason;
    }
    device->adapter->references++;
    probe->found(probe, &device->base);
    return NULL;
}

static void probe_port(struct uct_probe *probe, struct ib_adapter *adapter, uint8_t number)
{
    struct ib_device port = {.adapter = adapter, .port = number};

    snprintf(port.base.name, sizeof(port.base.name), "%.27s:%u", adapter->context->device->name,
             number);

    const char *fault = ib_port_query(&port, probe->config);

    for (const struct ib_offer *const *offer = offers; *offer; offer++) {
        const enum uct_transport_id id = (*offer)->transport->id;

        if (!probe->allows(probe, id, port.base.name))
            continue;

        const char *reason = fault ? fault : offer_device(probe, *offer, &port);

        if (reason)
            probe->unusable(probe, id, port.base.name, reason);
    }
}

static void probe_adapter(struct uct_probe *probe, struct ibv_device *hardware)
{
    if (hardware->transport_type != IBV_TRANSPORT_IB)
        return all_unusable(probe, hardware->name, "it is neither InfiniBand nor RoCE");

    struct ib_adapter *adapter = malloc(sizeof(*adapter));

    if (adapter && open_adapter(adapter, hardware))
        for (unsigned port = 1; port <= adapter->attr.phys_port_cnt; port++)
            probe_port(probe, adapter, (uint8_t)port);
    else
        all_unusable(probe, hardware->name, strerror(errno));
    if (adapter)
        release_adapter(adapter);
}

static int by_name(const void *a, const void *b)
{
    return strverscmp((*(struct ibv_device *const *)a)->name,
                      (*(struct ibv_device *const *)b)->name);
}

void weft_ib_probe(struct ucs_process *process, struct uct_probe *probe)
{
    static pthread_mutex_t adopting = PTHREAD_MUTEX_INITIALIZER;
    int count = 0;
    struct ibv_device **list = ibv_get_device_list(&count);

    pthread_mutex_lock(&adopting);
    if (ucs_process != process)
        ucs_process = process;
    pthread_mutex_unlock(&adopting);
    if (count == 0)
        all_unusable(probe, NULL, "libibverbs finds no adapter (install ibverbs-providers)");
    if (!list)
        return;
    /* Hosts that are alike then pair their adapters alike. */
    qsort(list, (size_t)count, sizeof(*list), by_name);
    for (int i = 0; i < count; i++)
        probe_adapter(probe, list[i]);
    ibv_free_device_list(list);
}
