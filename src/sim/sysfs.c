/* The sysfs tree that libibverbs and UCX read, made in the current directory. */
#include "sim/sim.h"

#include <error.h>
#include <limits.h>
#include <sys/stat.h>

/* Joins the parts, and makes the directories that lead to the result. */
static const char *prepare(const char *directory, const char *name)
{
    static char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", directory, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0755);
    }
    return path;
}

__attribute__((format(printf, 3, 4))) static void put(const char *directory, const char *name,
                                                      const char *format, ...)
{
    FILE *file = fopen(prepare(directory, name), "we");
    va_list arguments;

    if (file) {
        va_start(arguments, format);
        vfprintf(file, format, arguments);
        va_end(arguments);
        fputc('\n', file);
    }
    if (!file || fclose(file) != 0)
        error(SIM_EXIT_FAILURE, errno, "cannot write %s/%s", directory, name);
}

static void put_link(const char *directory, const char *name, const char *target)
{
    if (symlink(target, prepare(directory, name)) != 0)
        error(SIM_EXIT_FAILURE, errno, "cannot create %s/%s", directory, name);
}

/* GUIDs and GIDs are written as groups of four hex digits. */
static void put_groups(const char *directory, const char *name, const void *bytes, size_t length)
{
    const uint8_t *byte = bytes;
    char text[48] = "";

    for (size_t i = 0; i < length; i += 2)
        snprintf(text + i / 2 * 5, 6, ":%02x%02x", byte[i], byte[i + 1]);
    put(directory, name, "%s", text + 1);
}

static void create_port(const char *device, unsigned adapter)
{
    char name[48];

    put(device, "ports/1/pkeys/0", "0xffff");
    put(device, "ports/1/link_layer", "%s", sim_options.roce ? "Ethernet" : "InfiniBand");
    for (unsigned index = 0; index < adapter_gid_count(); index++) {
        union ibv_gid gid = adapter_gid(adapter, index);

        snprintf(name, sizeof(name), "ports/1/gids/%u", index);
        put_groups(device, name, &gid, sizeof(gid));
        snprintf(name, sizeof(name), "ports/1/gid_attrs/types/%u", index);
        put(device, name, "%s", index % 2 ? "RoCE v2" : "IB/RoCE v1");
        snprintf(name, sizeof(name), "ports/1/gid_attrs/ndevs/%u", index);
        if (sim_options.roce)
            put(device, name, "lo");
    }
}

static void create_adapter(unsigned adapter)
{
    char name[16], pci[48], device[96], verbs[64], target[128];
    __be64 guid = htobe64(adapter_guid(adapter)), image = htobe64(adapter_image_guid(adapter));

    snprintf(name, sizeof(name), "mlx5_%u", adapter);
    snprintf(pci, sizeof(pci), "sys/devices/pci0000:00/0000:00:%02x.0", 0x10 + adapter);
    put(pci, "modalias", "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00");
    put(pci, "vendor", "0x15b3");
    put(pci, "device", "0x101b");
    put(pci, "numa_node", "-1");

    snprintf(device, sizeof(device), "%s/infiniband/%s", pci, name);
    put(device, "node_type", "1: CA");
    put(device, "board_id", "WEFT_SIM");
    put_groups(device, "node_guid", &guid, sizeof(guid));
    put_groups(device, "sys_image_guid", &image, sizeof(image));
    put_link(device, "device", "../..");
    create_port(device, adapter);
    snprintf(target, sizeof(target), "../../../%s", device);
    put_link("sys/class/infiniband", name, target);

    snprintf(verbs, sizeof(verbs), "sys/class/infiniband_verbs/uverbs%u", adapter);
    put(verbs, "ibdev", "%s", name);
    put(verbs, "dev", "%d:%u", SIM_DEVICE_MAJOR, SIM_DEVICE_MINOR + adapter);
    put(verbs, "abi_version", "%d", MLX5_IB_UVERBS_ABI_VERSION);
    snprintf(target, sizeof(target), "../../../../%s", pci);
    put_link(verbs, "device", target);
}

void sysfs_create(void)
{
    prepare("dev", "infiniband/");
    put("sys/class/infiniband_verbs", "abi_version", "%d", IB_USER_VERBS_ABI_VERSION);
    for (unsigned adapter = 0; adapter < sim_options.adapters; adapter++)
        create_adapter(adapter);
}
