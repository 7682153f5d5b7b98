/* weft info: what this host offers, the settings in force, and a check that data gets through. */
#include "tools/tools.h"

#include "ucp/api/ucp.h"
#include "ucs/log.h"
#include "uct/devices.h"

#include <argp.h>
#include <errno.h>
#include <error.h>
#include <stdlib.h>

enum {
    LARGEST = (4 << 20) + 3
};

#define CHECK_TIME (20 * UCS_SECOND)

struct options {
    bool check, settings_only;
};

/* Two workers of this process, or for self just one. */
struct pair {
    ucp_context_h context;
    ucp_worker_h workers[2];
    unsigned count;
    ucp_ep_h ep;
    uint64_t deadline;
};

static ucs_status_t open_pair(struct pair *pair, const struct uct_device *device)
{
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                   .features = UCP_FEATURE_TAG};
    const enum uct_transport_id id = device->transport->id;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    ucp_config_t *config;
    char transports[64];
    size_t length;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);

    if (status != UCS_OK)
        return status;
    /* A bulk transport needs another to carry the messages. */
    snprintf(transports, sizeof(transports), "%s%s", uct_transport_names[id],
             device->transport->send ? "" : ",rc");
    ucp_config_modify(config, "TLS", transports);
    if (!uct_is_local(id))
        ucp_config_modify(config, "NET_DEVICES", device->name);
    status = ucp_init(&features, config, &pair->context);
    ucp_config_release(config);
    while (status == UCS_OK && pair->count < (id == UCT_SELF ? 1 : 2)) {
        status = ucp_worker_create(pair->context, &(ucp_worker_params_t){0},
                                   &pair->workers[pair->count]);
        pair->count += status == UCS_OK;
    }
    if (status != UCS_OK || (status = ucp_worker_get_address(pair->workers[pair->count - 1],
                                                             &address, &length)) != UCS_OK)
        return status;
    params.address = address;
    status = ucp_ep_create(pair->workers[0], &params, &pair->ep);
    ucp_worker_release_address(pair->workers[pair->count - 1], address);
    return status;
}

static ucs_status_t finish(const struct pair *pair, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    while (status == UCS_INPROGRESS && ucs_now() < pair->deadline) {
        for (unsigned i = 0; i < pair->count; i++)
            ucp_worker_progress(pair->workers[i]);
        status = ucp_request_check_status(request);
    }
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    return status == UCS_INPROGRESS ? UCS_ERR_TIMED_OUT : status;
}

/* What went wrong, or NULL. */
static const char *check(const struct uct_device *device)
{
    static uint8_t sent[LARGEST], received[LARGEST];
    const ucp_request_param_t plain = {0};
    struct pair pair = {.deadline = ucs_now() + CHECK_TIME};
    ucs_status_t status = open_pair(&pair, device);
    bool same = true;

    for (size_t power = 1; status == UCS_OK && same && power < LARGEST; power *= 4) {
        const size_t length = power + 3;

        for (size_t i = 0; i < length; i++)
            received[i] = ~(sent[i] = (uint8_t)random());

        ucs_status_ptr_t receive = ucp_tag_recv_nbx(pair.workers[pair.count - 1], received, length,
                                                    power, UINT64_MAX, &plain);

        status = finish(&pair, ucp_tag_send_nbx(pair.ep, sent, length, power, &plain));
        if (status == UCS_OK)
            status = finish(&pair, receive);
        same = memcmp(sent, received, length) == 0;
    }
    while (pair.count)
        ucp_worker_destroy(pair.workers[--pair.count]);
    if (pair.context)
        ucp_cleanup(pair.context);
    return status != UCS_OK ? ucs_status_string(status) : same ? NULL : "the data arrived changed";
}

static bool print_transports(const struct ucs_config *config, bool checks)
{
    char *notes = NULL;
    size_t size;
    FILE *stream = open_memstream(&notes, &size);
    struct ucs_list devices;

    if (!stream)
        error(EXIT_FAILURE, errno, "cannot list the transports");
    ucs_list_init(&devices);

    bool good = uct_devices_find(config, 1, stream, &devices) == UCS_OK;

    fclose(stream);
    printf("\n%-9s %-12s %s\n", "TRANSPORT", "DEVICE", "STATE");
    ucs_list_for_each (node, &devices) {
        const struct uct_device *device = uct_device_of(node);
        const char *fault = checks ? check(device) : NULL;

        printf("%-9s %-12s %s%s\n", uct_transport_names[device->transport->id], device->name,
               fault ? "FAILED: " : "usable",
               fault    ? fault
               : checks ? ", data verified"
                        : "");
        good &= !fault;
    }
    fputs(notes, stdout);
    free(notes);
    uct_devices_release(&devices);
    return good;
}

static error_t parse_option(int key, char *argument, struct argp_state *state)
{
    struct options *options = state->input;

    (void)argument;
    options->check |= key == 'c';
    options->settings_only |= key == 's';
    return key == 'c' || key == 's' ? 0 : ARGP_ERR_UNKNOWN;
}

int weft_info_main(int argc, char **argv)
{
    static const struct argp_option choices[] = {
        {"check", 'c', NULL, 0, "Send data over each usable transport and verify it", 0},
        {"settings", 's', NULL, 0, "Show only the settings, each with its help", 0},
        {0}};
    static const struct argp argp = {
        .options = choices,
        .parser = parse_option,
        .doc = "Show Weft's version, the transports of this host, and the settings in force."};
    struct options options = {0};
    struct ucs_config config;

    argp_parse(&argp, argc, argv, 0, NULL, &options);
    if (ucs_config_read(&config, NULL, NULL) != UCS_OK)
        return EXIT_FAILURE;
    if (options.settings_only) {
        ucs_config_print(&config, stdout, true);
        return EXIT_SUCCESS;
    }

    char *library = weft_library_path("libucp.so.0"), *modules = weft_library_path("weft");

    *ucs_process->log_level = (uint32_t)config.log_level;
    setenv("WEFT_MODULE_DIR", modules, false);
    printf("Weft " PACKAGE_VERSION ", with the UCP interface of UCX %s\n%s\n",
           ucp_get_version_string(), library);
    free(library);
    free(modules);

    const bool good = print_transports(&config, options.check);

    putchar('\n');
    ucs_config_print(&config, stdout, false);
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}
