#include "uct/devices.h"

#include "ucs/log.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>

#define ONLY(id) (1U << UCT_##id)
#define RC (ONLY(RC_MLX5) | ONLY(RC_VERBS))
#define RDMA (RC | ONLY(DC_MLX5) | ONLY(UD_VERBS) | ONLY(GGA_MLX5))
#define ALL ((1U << UCT_TRANSPORTS) - 1)

enum {
    /* From this many peers on, one RC queue pair for each no longer fits the adapter's cache. */
    LARGE_JOB = 256
};

const char *const uct_transport_names[UCT_TRANSPORTS] = {
    [UCT_SELF] = "self",         [UCT_SHM] = "shm",         [UCT_GGA_MLX5] = "gga_mlx5",
    [UCT_RC_MLX5] = "rc_mlx5",   [UCT_DC_MLX5] = "dc_mlx5", [UCT_RC_VERBS] = "rc_verbs",
    [UCT_UD_VERBS] = "ud_verbs", [UCT_TCP] = "tcp",         [UCT_UDP] = "udp"};

/* UCX's other names. Those of hardware that we do not drive are valid and select nothing. */
static const struct {
    const char *names;
    unsigned transports;
} aliases[] = {
    {"sm,mm,posix,sysv", ONLY(SHM)},
    {"ib", RDMA},
    {"rc", RC},
    {"rc_x", ONLY(RC_MLX5)},
    {"rc_v", ONLY(RC_VERBS)},
    {"dc,dc_x", ONLY(DC_MLX5)},
    {"ud,ud_v,ud_x,ud_mlx5", ONLY(UD_VERBS)},
    {"gga", ONLY(GGA_MLX5)},
    {"cma,knem,xpmem,cuda,cuda_copy,cuda_ipc,gdr_copy,rc_gda,rocm,rocm_copy,rocm_ipc,rocm_gdr,ze,"
     "ze_copy,ze_ipc,gaudi,ugni,ugni_smsg,ugni_udt,ugni_rdma,srd,rdmacm,sockcm",
     0},
};

/* These would never be chosen beside the others, so they are opened only if UCX_TLS names them. */
static const unsigned outdone_by[UCT_TRANSPORTS] = {
    [UCT_RC_VERBS] = ONLY(RC_MLX5), [UCT_UD_VERBS] = RC | ONLY(DC_MLX5), [UCT_UDP] = ONLY(TCP)};

struct search {
    struct uct_probe probe;
    unsigned allowed, named; /* sets of transports */
    struct ucs_list found;
    FILE *notes;
    char seen[1024]; /* the network devices that exist, as a list */
    char first_reason[2 * UCT_REASON_MAX];
};

static bool select_transports(struct search *search, char *item)
{
    char *name = item + (*item == '\\');

    /* UCX's "rc:aux" allows a transport for setting up others, which we never need. */
    if (strchr(name, ':'))
        return true;
    for (unsigned id = 0; id < UCT_TRANSPORTS; id++) {
        if (strcasecmp(name, uct_transport_names[id]) == 0) {
            search->named |= 1U << id;
            search->allowed |= 1U << id;
            return true;
        }
    }
    for (size_t i = 0; i < ucs_count_of(aliases); i++) {
        if (ucs_config_allows(aliases[i].names, name)) {
            search->allowed |= aliases[i].transports;
            return true;
        }
    }
    search->allowed = ALL;
    return strcasecmp(name, "all") == 0;
}

static ucs_status_t read_transports(struct search *search, const char *list)
{
    char item[UCS_CONFIG_TEXT];

    for (const char *cursor = list; ucs_config_next_item(&cursor, item);)
        if (!select_transports(search, item))
            return ucs_fail(UCS_ERR_INVALID_PARAM,
                            "UCX_TLS=%s: there is no transport '%s'. Choose from self, shm, tcp, "
                            "udp, ud_verbs, rc_verbs, rc_mlx5, dc_mlx5 and gga_mlx5.",
                            list, item);
    if (*list == '^') {
        search->allowed ^= ALL;
        search->named = 0;
    }
    return UCS_OK;
}

static void note(const struct search *search, enum uct_transport_id id, const char *device,
                 const char *reason)
{
    if (search->notes)
        fprintf(search->notes, "%-9s %-12s %s\n", uct_transport_names[id], device ? device : "-",
                reason);
}

static void unusable(struct uct_probe *probe, enum uct_transport_id id, const char *device,
                     const char *reason)
{
    struct search *search = ucs_container_of(probe, struct search, probe);

    note(search, id, device, reason);
    if (!*search->first_reason && (search->allowed & 1U << id))
        snprintf(search->first_reason, sizeof(search->first_reason), " %s: %s.",
                 uct_transport_names[id], reason);
}

static bool allows(struct uct_probe *probe, enum uct_transport_id id, const char *device)
{
    struct search *search = ucs_container_of(probe, struct search, probe);
    const size_t length = strlen(search->seen);

    if (!uct_is_local(id) && !ucs_config_allows(search->seen, device))
        snprintf(search->seen + length, sizeof(search->seen) - length, "%s%s", length ? ", " : "",
                 device);
    if (!(search->allowed & 1U << id))
        note(search, id, device, "left out by UCX_TLS");
    else if (!uct_is_local(id) && !ucs_config_allows(probe->config->devices, device))
        note(search, id, device, "left out by UCX_NET_DEVICES");
    else
        return true;
    return false;
}

static void found(struct uct_probe *probe, struct uct_device *device)
{
    ucs_list_append(&ucs_container_of(probe, struct search, probe)->found, &device->list);
}

static void rdma_unusable(struct uct_probe *probe, const char *reason)
{
    for (unsigned id = 0; id < UCT_TRANSPORTS; id++)
        if (RDMA & 1U << id)
            unusable(probe, id, NULL, reason);
}

/* rdma-core's libraries work only with their own release, and a program may bring its own. */
static void load_matching_provider(void)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char directory[PATH_MAX], path[PATH_MAX + 16];

    if (!verbs)
        return;
    if (dlinfo(verbs, RTLD_DI_ORIGIN, directory) == 0) {
        snprintf(path, sizeof(path), "%s/libmlx5.so.1", directory);
        dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    }
    dlclose(verbs);
}

/* The module is opened only where there is an adapter, since it brings libibverbs with it. */
static void probe_rdma(struct uct_probe *probe)
{
    const char *sysfs = secure_getenv("SYSFS_PATH"); /* as libibverbs reads it */
    char path[PATH_MAX];
    glob_t adapters;
    Dl_info self;

    if (!(ucs_container_of(probe, struct search, probe)->allowed & RDMA))
        return rdma_unusable(probe, "left out by UCX_TLS");
    snprintf(path, sizeof(path), "%s/class/infiniband_verbs/uverbs*", sysfs ? sysfs : "/sys");
    if (glob(path, GLOB_NOSORT, NULL, &adapters) != 0)
        return rdma_unusable(probe, "this host has no RDMA adapter (weft sim provides one)");
    globfree(&adapters);
    load_matching_provider();

    /* Beside the library; programs that link this code in say where instead. */
    const char *directory = secure_getenv("WEFT_MODULE_DIR");

    if (directory)
        snprintf(path, sizeof(path), "%s/ib.so", directory);
    else if (dladdr((void *)uct_transport_names, &self))
        snprintf(path, sizeof(path), "%.*s/weft/ib.so",
                 (int)(basename(self.dli_fname) - self.dli_fname), self.dli_fname);

    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    __typeof__(weft_ib_probe) *entry = module ? dlsym(module, "weft_ib_probe") : NULL;

    if (entry)
        entry(ucs_process, probe);
    else
        rdma_unusable(probe, dlerror());
}

static void (*const probes[])(struct uct_probe *probe) = {
    uct_self_probe, uct_shm_probe, probe_rdma, uct_tcp_probe, uct_udp_probe,
};

static bool is_outdone(const struct search *search, const struct ucs_list *better,
                       const struct uct_device *device)
{
    const enum uct_transport_id id = device->transport->id;

    if (search->named & 1U << id || search->allowed == 1U << id)
        return false;
    ucs_list_for_each (node, better)
        if (outdone_by[id] & 1U << uct_device_of(node)->transport->id &&
            strcmp(uct_device_of(node)->name, device->name) == 0)
            return true;
    return false;
}

static void rank_devices(struct search *search, struct ucs_list *devices)
{
    const bool large = search->probe.expected_peers >= LARGE_JOB;

    for (unsigned rank = 0; rank < UCT_TRANSPORTS; rank++) {
        const bool swapped = large && (rank == UCT_RC_MLX5 || rank == UCT_DC_MLX5);
        const unsigned id = swapped ? UCT_RC_MLX5 + UCT_DC_MLX5 - rank : rank;

        ucs_list_for_each (node, &search->found) {
            struct uct_device *device = uct_device_of(node);

            if (device->transport->id != id)
                continue;
            ucs_list_remove(node);
            if (is_outdone(search, devices, device)) {
                note(search, id, device->name,
                     "usable if UCX_TLS names it; a faster one is in use");
                device->transport->release(device);
            } else {
                ucs_list_append(devices, node);
            }
        }
    }
}

/* Gives the first item of UCX_NET_DEVICES that matches no device here. */
static bool find_missing_device(const struct search *search, char item[UCS_CONFIG_TEXT])
{
    const char *cursor = search->probe.config->devices;
    char name[UCS_CONFIG_TEXT];

    if (*cursor == '^' || !*search->seen)
        return false;
    while (ucs_config_next_item(&cursor, item)) {
        bool exists = false;

        for (const char *seen = search->seen; !exists && ucs_config_next_item(&seen, name);)
            exists = ucs_config_allows(item, name);
        if (!exists)
            return true;
    }
    return false;
}

ucs_status_t uct_devices_find(const struct ucs_config *config, size_t expected_peers, FILE *notes,
                              struct ucs_list *devices)
{
    struct search search = {.probe = {config, expected_peers, allows, found, unusable},
                            .notes = notes};
    const ucs_status_t status = read_transports(&search, config->transports);
    char missing[UCS_CONFIG_TEXT];
    bool has_network = false;

    if (status != UCS_OK)
        return status;
    ucs_list_init(&search.found);
    for (size_t i = 0; i < ucs_count_of(probes); i++)
        probes[i](&search.probe);
    rank_devices(&search, devices);
    ucs_list_for_each (node, devices)
        has_network |= !uct_is_local(uct_device_of(node)->transport->id);

    if (search.allowed & ~(ONLY(SELF) | ONLY(SHM)) && find_missing_device(&search, missing)) {
        /* One list often serves hosts that differ, so a partial match is enough to go on. */
        ucs_log(has_network ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_ERROR,
                "UCX_NET_DEVICES=%s: there is no usable device '%s'. Choose from %s.",
                config->devices, missing, search.seen);
        if (has_network)
            return UCS_OK;
        uct_devices_release(devices);
        return UCS_ERR_NO_DEVICE;
    }
    if (ucs_list_empty(devices))
        return ucs_fail(UCS_ERR_NO_DEVICE,
                        "no transport is usable with UCX_TLS=%s and UCX_NET_DEVICES=%s.%s Change "
                        "them; 'weft info' lists what this host has.",
                        config->transports, config->devices, search.first_reason);
    return UCS_OK;
}

void uct_devices_release(struct ucs_list *devices)
{
    ucs_list_for_each (node, devices)
        uct_device_of(node)->transport->release(uct_device_of(node));
    ucs_list_init(devices);
}
