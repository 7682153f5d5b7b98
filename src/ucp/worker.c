#include "ucp/core.h"

#include "ucs/process.h"

#include <stdlib.h>
#include <unistd.h>

static const char *const thread_modes[] = {"single", "serialized", "multi"};

static ucs_status_t read_params(struct ucp_worker *worker, const ucp_worker_params_t *params)
{
    const char *name = UCP_FIELD(params, UCP_WORKER_PARAM_FIELD_NAME, name, NULL);
    const size_t alignment =
        UCP_FIELD(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment, 1);

    worker->client_id = UCP_FIELD(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0);
    worker->am_alignment = MAX(alignment, 1);
    if (name)
        snprintf(worker->name, sizeof(worker->name), "%s", name);
    else
        snprintf(worker->name, sizeof(worker->name), "%08x", (uint32_t)worker->host.uid);
    if ((unsigned)worker->thread_mode >= ucs_count_of(thread_modes))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "there is no thread mode %d", worker->thread_mode);
    if (!powerof2(worker->am_alignment))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "am_alignment is %zu. Give a power of two.",
                        alignment);
    return UCS_OK;
}

/* A device that fails has said why. The others carry on, provided that one can reach a peer. */
static ucs_status_t open_ifaces(struct ucp_worker *worker)
{
    ucs_status_t failure = UCS_OK;
    bool has_reach = false;

    ucs_list_for_each (node, &worker->context->devices) {
        struct uct_device *device = uct_device_of(node);
        const struct uct_transport *transport = device->transport;

        if (worker->iface_count == UCP_IFACES_MAX)
            break;

        const ucs_status_t status =
            transport->open(device, &worker->host, &worker->ifaces[worker->iface_count]);

        if (status != UCS_OK) {
            failure = status;
            continue;
        }
        worker->iface_count++;
        has_reach |= transport->id != UCT_SELF && transport->send;
    }
    return has_reach ? UCS_OK : failure;
}

static void poll_soon(struct uct_host *host)
{
    ucs_duty_urge(&ucs_container_of(host, struct ucp_worker, host)->duty);
}

static void timer_expired(struct ucs_timer *timer)
{
    struct ucp_worker *worker = ucs_container_of(timer, struct ucp_worker, timer);

    ucs_list_splice(&worker->attention, &worker->waiting);
    worker->has_chores = true;
}

static void at_exit(struct ucs_duty *duty)
{
    struct ucp_worker *worker = ucs_container_of(duty, struct ucp_worker, duty);

    ucp_worker_take_leave(worker);
    ucp_worker_each_ep(worker, ucp_ep_add_to_totals);
}

/* Makes progress do nothing, or the child would take its parent's messages. */
static void disown(struct ucs_duty *duty)
{
    ucs_container_of(duty, struct ucp_worker, duty)->polling = true;
}

static ucs_status_t start(struct ucp_worker *worker, const ucp_worker_params_t *params)
{
    ucs_status_t status = read_params(worker, params);

    if (status != UCS_OK || (status = ucs_secret(&worker->secret)) != UCS_OK)
        return status;
    worker->record = ucs_publish(&ucp_worker_schema, worker->context->record, "%s", worker->name);
    if (!worker->record)
        return UCS_ERR_NO_MEMORY;
    worker->host.record = worker->record;
    snprintf(worker->record->thread_mode, sizeof(worker->record->thread_mode), "%s",
             thread_modes[worker->thread_mode]);
    if ((status = ucs_poller_open(&worker->poller)) != UCS_OK)
        return status;
    ucs_beacon_light(&worker->beacon, worker->host.uid, worker->host.config, &worker->poller);
    if ((status = ucs_timer_open(&worker->timer, &worker->poller, timer_expired)) != UCS_OK ||
        (status = ucp_wakeup_open(worker, params)) != UCS_OK ||
        (status = open_ifaces(worker)) != UCS_OK)
        return status;
    worker->address = ucp_address_pack(worker, false);
    if (!worker->address)
        return UCS_ERR_NO_MEMORY;
    ucp_address_name(worker->address, worker->record->address_name);
    ucp_address_transports(worker->address, worker->record->transports,
                           sizeof(worker->record->transports));
    return ucs_duty_start(&worker->duty, worker->poller.fd);
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *result)
{
    struct ucp_worker *worker =
        aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(*worker), UCS_CACHE_LINE));

    if (!worker)
        return UCS_ERR_NO_MEMORY;
    *worker = (struct ucp_worker){
        .duty = {.serve = ucp_worker_serve, .at_exit = at_exit, .disown = disown},
        .host = {.handlers = ucp_handlers,
                 .config = &context->config,
                 .poller = &worker->poller,
                 .beacon = &worker->beacon,
                 .uid = (uint64_t)context->id << 32 | context->next_worker++,
                 .may_sleep = context->features & UCP_FEATURE_WAKEUP,
                 .place = ucp_place_data,
                 .poll_soon = poll_soon},
        .poller.fd = -1,
        .timer.watch.fd = -1,
        .event_fd = -1,
        .signal_fd = -1,
        .context = context,
        .thread_mode = UCP_FIELD(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode,
                                 UCS_THREAD_MODE_SINGLE)};

    struct ucs_list *const lists[] = {&worker->finished, &worker->blocked,   &worker->attention,
                                      &worker->backlog,  &worker->failed,    &worker->arrivals,
                                      &worker->held,     &worker->waiting,   &worker->dirty,
                                      &worker->readable, &worker->listeners, &worker->am_kept};

    for (size_t i = 0; i < ucs_count_of(lists); i++)
        ucs_list_init(lists[i]);
    ucs_duty_init_lock(&worker->duty, worker->thread_mode == UCS_THREAD_MODE_MULTI);
    ucp_request_pools_init(worker);
    ucp_tag_init(worker);
    ucp_peers_init(worker);
    ucp_wireup_init(worker);

    const ucs_status_t status = start(worker, params);

    if (status == UCS_OK)
        *result = worker;
    else
        ucp_worker_destroy(worker);
    return status;
}

static void cancel_ep(struct ucp_ep *ep)
{
    ep->on_error = NULL;
    ucp_ep_stop(ep, UCS_ERR_CANCELED);
    ucp_ep_end(ep);
}

void ucp_worker_destroy(ucp_worker_h worker)
{
    if (ucp_context_is_inherited(worker->context))
        return;
    ucs_duty_stop(&worker->duty);
    ucp_listeners_cleanup(worker);
    ucp_worker_take_leave(worker);
    ucp_worker_each_ep(worker, cancel_ep);
    ucp_worker_drop_backlog(worker);
    ucp_worker_run_callbacks(worker);
    ucp_tag_cleanup(worker);
    ucp_am_cleanup(worker);
    ucp_worker_each_ep(worker, ucp_ep_free);
    ucp_peers_cleanup(worker);
    while (worker->iface_count) {
        struct uct_iface *iface = worker->ifaces[--worker->iface_count];

        iface->transport->close(iface);
    }
    ucs_beacon_release(&worker->beacon);
    ucp_wakeup_close(worker);
    ucs_poller_drop(&worker->poller, &worker->timer.watch);
    ucs_poller_close(&worker->poller);
    ucs_pool_cleanup(&worker->requests);
    ucs_pool_cleanup(&worker->internal_requests);
    ucs_table_cleanup(&worker->awaited);
    ucs_unpublish(worker->record);
    ucs_lock_cleanup(&worker->duty.lock);
    free(worker->address);
    free(worker);
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr)
{
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = worker->thread_mode;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
        attr->max_am_header = UCP_AM_HEADER_MAX;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME)
        memcpy(attr->name, worker->name, sizeof(attr->name));
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING)
        attr->max_debug_string = 256;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS) {
        const uint32_t flags =
            UCP_FIELD(attr, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS, address_flags, 0);

        attr->address = ucp_address_pack(worker, flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY);
        if (!attr->address)
            return UCS_ERR_NO_MEMORY;
        attr->address_length = attr->address->length;
    }
    return UCS_OK;
}

void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address)
{
    (void)worker;
    free(address);
}

void ucp_worker_print_info(ucp_worker_h worker, FILE *stream)
{
    fprintf(stream, "#\n# UCP worker %s\n#\n#   thread mode: %s\n#   address: %u bytes\n",
            worker->name, thread_modes[worker->thread_mode], worker->address->length);
    for (unsigned i = 0; i < worker->iface_count; i++)
        fprintf(stream, "#   transport: %s/%s\n",
                uct_transport_names[worker->ifaces[i]->transport->id],
                worker->ifaces[i]->device->name);
    fputs("#\n", stream);
}
