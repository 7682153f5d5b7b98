#include "ucp/core.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    REQUEST_SIZE_MAX = 1 << 24
};

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr)
{
    if (attr->field_mask & UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL)
        attr->max_thread_level = UCS_THREAD_MODE_MULTI;
    return UCS_OK;
}

ucs_status_t ucp_config_read(const char *prefix, const char *file, ucp_config_t **result)
{
    struct ucp_config *config = malloc(sizeof(*config));
    const ucs_status_t status =
        config ? ucs_config_read(&config->settings, prefix, file) : UCS_ERR_NO_MEMORY;

    if (status == UCS_OK)
        *result = config;
    else
        free(config);
    return status;
}

void ucp_config_release(ucp_config_t *config)
{
    free(config);
}

/* Clients set names of UCX's that we have no use for, and some give up if that fails. */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    const ucs_status_t status = ucs_config_set(&config->settings, name, value);

    return status == UCS_ERR_NO_ELEM ? UCS_OK : status;
}

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags)
{
    if (flags & UCS_CONFIG_PRINT_HEADER)
        fprintf(stream, "#\n# %s\n#\n", title ? title : "Weft settings");
    if (flags & UCS_CONFIG_PRINT_CONFIG)
        ucs_config_print(&config->settings, stream, flags & UCS_CONFIG_PRINT_DOC);
}

static ucs_status_t read_params(struct ucp_context *context, const ucp_params_t *params)
{
    const char *name = UCP_FIELD(params, UCP_PARAM_FIELD_NAME, name, NULL);

    if (!(params->field_mask & UCP_PARAM_FIELD_FEATURES))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_init needs UCP_PARAM_FIELD_FEATURES");
    if (params->features & UCP_FEATURE_DEVICE)
        return ucs_fail(UCS_ERR_UNSUPPORTED, "UCP_FEATURE_DEVICE is not supported. Leave it out.");
    context->features = params->features;
    context->request_size = UCP_FIELD(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size, 0);
    context->request_init = UCP_FIELD(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init, NULL);
    context->request_cleanup =
        UCP_FIELD(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup, NULL);
    context->shared = UCP_FIELD(params, UCP_PARAM_FIELD_MT_WORKERS_SHARED, mt_workers_shared, 0);
    if (context->request_size > REQUEST_SIZE_MAX)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "request_size is %zu; the limit is %d",
                        context->request_size, REQUEST_SIZE_MAX);
    if (name)
        snprintf(context->name, sizeof(context->name), "%s", name);
    else
        snprintf(context->name, sizeof(context->name), "%08x", context->id);
    return UCS_OK;
}

static ucs_status_t start(struct ucp_context *context, const ucp_params_t *params,
                          const ucp_config_t *config)
{
    ucs_status_t status = read_params(context, params);

    if (config)
        context->config = config->settings;
    else if (status == UCS_OK)
        status = ucs_config_read(&context->config, NULL, NULL);
    if (status != UCS_OK || (status = ucs_check_descriptors()) != UCS_OK)
        return status;
    if (!ucp_context_publish(context))
        return UCS_ERR_NO_MEMORY;
    *ucs_process->log_level = (uint32_t)context->config.log_level;
    status =
        uct_devices_find(&context->config,
                         UCP_FIELD(params, UCP_PARAM_FIELD_ESTIMATED_NUM_EPS, estimated_num_eps, 1),
                         NULL, &context->devices);
    ucs_list_for_each (node, &context->devices)
        context->shares_memory |= uct_device_of(node)->transport->id == UCT_SHM;
    return status;
}

ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *result)
{
    struct ucp_context *context = malloc(sizeof(*context));
    const uint64_t random = ucs_random();

    /* Field masks already say what a caller of any version has filled in. */
    (void)major, (void)minor;
    if (!context)
        return UCS_ERR_NO_MEMORY;
    *context =
        (struct ucp_context){.id = (uint32_t)random | 1,
                             .next_worker = (uint32_t)(random >> 32),
                             .host = ucs_host_id(),
                             .pid = getpid(),
                             .regions_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    ucs_list_init(&context->devices);

    const ucs_status_t status = start(context, params, config);

    if (status == UCS_OK)
        *result = context;
    else
        ucp_cleanup(context);
    return status;
}

bool ucp_context_is_inherited(const struct ucp_context *context)
{
    return context->pid != getpid();
}

void ucp_cleanup(ucp_context_h context)
{
    if (ucp_context_is_inherited(context))
        return;
    for (uint32_t i = 0; i < context->regions.size; i++)
        if (context->regions.slots[i].object)
            ucp_mem_unmap(context, context->regions.slots[i].object);
    ucs_table_cleanup(&context->regions);
    uct_devices_release(&context->devices);
    ucs_unpublish(context->record);
    pthread_rwlock_destroy(&context->regions_lock);
    free(context);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr)
{
    if (attr->field_mask & UCP_ATTR_FIELD_REQUEST_SIZE)
        attr->request_size = sizeof(struct ucp_request);
    if (attr->field_mask & UCP_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = context->shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE;
    if (attr->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES)
        attr->memory_types = 1U << UCS_MEMORY_TYPE_HOST;
    if (attr->field_mask & UCP_ATTR_FIELD_NAME)
        memcpy(attr->name, context->name, sizeof(attr->name));
    if (attr->field_mask & UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE)
        attr->device_counter_size = 0;
    return UCS_OK;
}

/* Open MPI parses the resource lines to decide whether to use us. */
void ucp_context_print_info(ucp_context_h context, FILE *stream)
{
    unsigned index = 0;

    fprintf(stream, "#\n# UCP context %s, Weft " PACKAGE_VERSION "\n#\n", context->name);
    ucs_list_for_each (node, &context->devices) {
        fprintf(stream, "#   resource %u : md %u dev %u flags -- %s/%s\n", index, index, index,
                uct_transport_names[uct_device_of(node)->transport->id], uct_device_of(node)->name);
        index++;
    }
    fputs("#\n", stream);
}
