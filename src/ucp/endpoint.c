/* Endpoints and peers: making them, finding them, describing them and freeing them. */
#include "ucp/core.h"

#include <stdlib.h>

enum {
    DEPARTED_MAX = 64
};

/* The upper half of a uid is random, and the lower half counts. */
static struct ucp_peers *bucket_of(const struct ucp_worker *worker, uint64_t uid)
{
    return &worker->peers[(uid ^ uid >> 32) % worker->peer_buckets];
}

/* A table that cannot grow is only slower. */
static void grow_table(struct ucp_worker *worker)
{
    struct ucp_peers *old = worker->peers;
    const size_t old_size = worker->peer_buckets, size = 2 * old_size + 7;
    struct ucp_peers *buckets = calloc(size, sizeof(*buckets));

    if (!buckets)
        return;
    worker->peers = buckets;
    worker->peer_buckets = size;
    for (size_t i = 0; i < old_size; i++) {
        for (struct ucp_peer *peer; (peer = SLIST_FIRST(&old[i]));) {
            SLIST_REMOVE_HEAD(&old[i], in_bucket);
            SLIST_INSERT_HEAD(bucket_of(worker, peer->uid), peer, in_bucket);
        }
    }
    free(old);
}

static void unlist_departed(struct ucp_worker *worker, struct ucp_peer *peer)
{
    if (!peer->is_departed)
        return;
    peer->is_departed = false;
    worker->departed_count--;
    STAILQ_REMOVE(&worker->departed, peer, ucp_peer, in_departed);
}

static void forget(struct ucp_worker *worker, struct ucp_peer *peer)
{
    unlist_departed(worker, peer);
    SLIST_REMOVE(bucket_of(worker, peer->uid), peer, ucp_peer, in_bucket);
    worker->peer_count--;
    free(peer);
}

struct ucp_peer *ucp_peer_get(struct ucp_worker *worker, uint64_t uid,
                              const struct ucp_address *address)
{
    struct ucp_peer *peer;

    while (worker->departed_count > DEPARTED_MAX)
        forget(worker, STAILQ_FIRST(&worker->departed));
    if (worker->peer_count >= 2 * worker->peer_buckets)
        grow_table(worker);
    if (!worker->peers)
        return NULL;
    peer = SLIST_FIRST(bucket_of(worker, uid));
    while (peer && peer->uid != uid)
        peer = SLIST_NEXT(peer, in_bucket);
    if (!peer) {
        peer = calloc(1, sizeof(*peer));
        if (!peer)
            return NULL;
        peer->uid = uid;
        ucs_list_init(&peer->endpoints);
        SLIST_INSERT_HEAD(bucket_of(worker, uid), peer, in_bucket);
        worker->peer_count++;
    }
    unlist_departed(worker, peer);
    if (address && !peer->address) {
        peer->address = malloc(address->length);
        if (!peer->address) {
            ucp_peer_put(worker, peer);
            return NULL;
        }
        memcpy(peer->address, address, address->length);
    }
    return peer;
}

/*
 * The count of pairs outlives the endpoints, because the peer's own count does. Even one that seems
 * to have left is kept for a while: it may only have closed by force, with no room to say so.
 */
void ucp_peer_put(struct ucp_worker *worker, struct ucp_peer *peer)
{
    if (!ucs_list_empty(&peer->endpoints))
        return;
    free(peer->address);
    peer->address = NULL;
    if (!peer->next_pair) {
        forget(worker, peer);
    } else if (peer->has_left) {
        peer->is_departed = true;
        STAILQ_INSERT_TAIL(&worker->departed, peer, in_departed);
        worker->departed_count++;
    }
}

static void init_work(struct ucp_ep_work *work, struct ucp_ep *ep)
{
    struct ucs_list *const lists[] = {&work->sends, &work->replies, &work->payloads, &work->others,
                                      &work->in_blocked};

    *work = (struct ucp_ep_work){.ep = ep};
    for (size_t i = 0; i < ucs_count_of(lists); i++)
        ucs_list_init(lists[i]);
}

void ucp_peers_init(struct ucp_worker *worker)
{
    STAILQ_INIT(&worker->departed);
    init_work(&worker->no_work, NULL);
}

void ucp_peers_cleanup(struct ucp_worker *worker)
{
    for (size_t i = 0; i < worker->peer_buckets; i++) {
        for (struct ucp_peer *peer; (peer = SLIST_FIRST(&worker->peers[i]));) {
            SLIST_REMOVE_HEAD(&worker->peers[i], in_bucket);
            free(peer);
        }
    }
    free(worker->peers);
}

void ucp_ep_set_peer(struct ucp_ep *ep, struct ucp_peer *peer)
{
    struct ucp_peer *previous = ep->peer;

    ucs_list_remove(&ep->in_peer);
    if (ep->flags & UCP_EP_CLAIMED)
        ucs_list_append(&peer->endpoints, &ep->in_peer);
    else
        ucs_list_prepend(&peer->endpoints, &ep->in_peer);
    ep->peer = peer;
    if (previous)
        ucp_peer_put(ep->worker, previous);
}

struct ucp_ep *ucp_ep_new(struct ucp_worker *worker, struct ucp_peer *peer, uint32_t pair)
{
    struct ucp_ep *ep = peer ? malloc(sizeof(*ep)) : NULL;

    if (!ep) {
        if (peer)
            ucp_peer_put(worker, peer);
        return NULL;
    }
    *ep = (struct ucp_ep){.worker = worker,
                          .transport = UCT_TRANSPORTS,
                          .fence = worker->fence,
                          .pair = pair,
                          .work = &worker->no_work};

    struct ucs_list *const lists[] = {&ep->ordered, &ep->in_peer, &ep->in_attention, &ep->in_dirty};

    for (size_t i = 0; i < ucs_count_of(lists); i++)
        ucs_list_init(lists[i]);
    ucp_ep_set_peer(ep, peer);
    worker->record->endpoints++;
    worker->record->endpoints_created++;
    return ep;
}

static const char *name_of(const struct ucp_ep *ep, char name[UCP_ENTITY_NAME_MAX])
{
    if (ep->name)
        snprintf(name, UCP_ENTITY_NAME_MAX, "%s", ep->name);
    else
        snprintf(name, UCP_ENTITY_NAME_MAX, "%08x-%x", (uint32_t)ep->peer->uid, ep->pair);
    return name;
}

bool ucp_ep_equip(struct ucp_ep *ep)
{
    struct ucp_ep_work *work = ep->work->ep ? NULL : malloc(sizeof(*work));

    if (work)
        init_work(ep->work = work, ep);
    return ep->work->ep;
}

void ucp_ep_unequip(struct ucp_ep *ep)
{
    if (ep->work->ep)
        free(ep->work);
    ep->work = &ep->worker->no_work;
}

bool ucp_ep_publish(struct ucp_ep *ep)
{
    char name[UCP_ENTITY_NAME_MAX];

    if (ep->record || !ucp_ep_equip(ep))
        return ep->record;
    ep->record = ucs_publish(ep->handshake ? &ucp_socket_ep_schema : &ucp_ep_schema,
                             ep->worker->record, "%s", name_of(ep, name));
    ucp_ep_describe(ep);
    return ep->record;
}

void ucp_ep_expose(struct ucp_ep *ep)
{
    if (!(ep->flags & (UCP_EP_EXPOSED | UCP_EP_CLOSED)))
        ep->references++;
    ep->flags |= UCP_EP_EXPOSED;
}

void ucp_ep_free(struct ucp_ep *ep)
{
    ucp_ep_add_to_totals(ep);
    ep->worker->record->endpoints--;
    ucs_list_remove(&ep->in_attention);
    ucs_list_remove(&ep->in_dirty);
    ucs_list_remove(&ep->in_peer);
    ucp_peer_put(ep->worker, ep->peer);
    ucp_stream_free(ep);
    ucp_handshake_free(ep->handshake);
    ucs_unpublish(ep->record);
    free(ep->work->assembly);
    ucp_ep_unequip(ep);
    free(ep->name);
    free(ep);
}

/* Bytes of a stream wait for the endpoint that the application has yet to create. */
void ucp_ep_put(struct ucp_ep *ep)
{
    if (--ep->references == 0 && ep->flags & UCP_EP_ENDED &&
        (ep->flags & UCP_EP_CLOSED || !ucp_stream_has_data(ep)))
        ucp_ep_free(ep);
}

static void each_ep_of(struct ucp_peer *peer, void (*visit)(struct ucp_ep *ep))
{
    ucs_list_for_each (node, &peer->endpoints) {
        const bool last = node->next == &peer->endpoints;

        visit(ucs_container_of(node, struct ucp_ep, in_peer));
        /* The peer, and so the head of the list, may have gone with its last endpoint. */
        if (last)
            break;
    }
}

void ucp_worker_each_ep(struct ucp_worker *worker, void (*visit)(struct ucp_ep *ep))
{
    for (size_t i = 0; i < worker->peer_buckets; i++) {
        for (struct ucp_peer *peer = SLIST_FIRST(&worker->peers[i]), *next; peer; peer = next) {
            next = SLIST_NEXT(peer, in_bucket);
            each_ep_of(peer, visit);
        }
    }
}

const char *ucp_ep_peer_name(const struct ucp_ep *ep, char name[UCP_PEER_NAME_MAX])
{
    if (ep->peer->address)
        return ucp_address_name(ep->peer->address, name);
    return ep->handshake ? ucp_handshake_peer_name(ep->handshake, name) : "a peer";
}

/* The endpoint that the peer's dialling has already made for this pair, if it is still of use. */
static struct ucp_ep *find_unclaimed(const struct ucp_peer *peer, uint32_t pair)
{
    ucs_list_for_each (node, &peer->endpoints) {
        struct ucp_ep *ep = ucs_container_of(node, struct ucp_ep, in_peer);

        if (ep->flags & UCP_EP_CLAIMED)
            break;
        if (ep->pair == pair && !(ep->flags & UCP_EP_CLOSED) &&
            ((ep->status == UCS_OK && !(ep->flags & UCP_EP_SAID_BYE)) || ucp_stream_has_data(ep)))
            return ep;
    }
    return NULL;
}

static ucs_status_t create_by_address(struct ucp_worker *worker, const struct ucp_address *address,
                                      unsigned flags, struct ucp_ep **result)
{
    const char *fault = ucp_address_fault(address, SIZE_MAX);

    if (fault)
        return ucs_fail(UCS_ERR_INVALID_ADDR, "cannot create an endpoint: the address %s.", fault);

    const ucs_status_t status = ucp_address_check_reach(worker, address);

    if (status != UCS_OK)
        return status;

    struct ucp_peer *peer = ucp_peer_get(worker, address->uid, address);

    if (!peer)
        return UCS_ERR_NO_MEMORY;

    struct ucp_ep *ep = find_unclaimed(peer, peer->next_pair);

    if (!ep && !(ep = ucp_ep_new(worker, peer, peer->next_pair)))
        return UCS_ERR_NO_MEMORY;
    peer->next_pair++;
    peer->has_left = false;
    if (flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK && address->uid == worker->host.uid)
        ep->flags |= UCP_EP_CROSSED;
    *result = ep;
    return UCS_OK;
}

static ucs_status_t create(struct ucp_worker *worker, const ucp_ep_params_t *params,
                           struct ucp_ep **result)
{
    const unsigned flags = UCP_FIELD(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0);

    if (params->field_mask & UCP_EP_PARAM_FIELD_CONN_REQUEST)
        return ucp_handshake_answer(worker, params->conn_request, result);
    if (params->field_mask & UCP_EP_PARAM_FIELD_SOCK_ADDR &&
        flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER)
        return ucp_handshake_dial(worker, params, result);
    if (params->field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
        return create_by_address(worker, params->address, flags, result);
    return ucs_fail(
        UCS_ERR_INVALID_PARAM,
        "cannot create an endpoint: give a worker's address, a connection request, or a "
        "socket address with UCP_EP_PARAMS_FLAGS_CLIENT_SERVER");
}

static void apply_params(struct ucp_ep *ep, const ucp_ep_params_t *params)
{
    const char *name = UCP_FIELD(params, UCP_EP_PARAM_FIELD_NAME, name, NULL);

    if (params->field_mask & UCP_EP_PARAM_FIELD_ERR_HANDLER) {
        ep->on_error = params->err_handler.cb;
        ep->user_data = params->err_handler.arg;
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_USER_DATA)
        ep->user_data = params->user_data;
    if (name) {
        free(ep->name);
        ep->name = strndup(name, UCP_ENTITY_NAME_MAX - 1);
    }
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *result)
{
    struct ucp_ep *ep = NULL;

    ucp_worker_enter(worker);

    const ucs_status_t status = create(worker, params, &ep);

    if (status == UCS_OK) {
        ep->flags |= UCP_EP_CLAIMED;
        if (UCP_FIELD(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode,
                      UCP_ERR_HANDLING_MODE_NONE) != UCP_ERR_HANDLING_MODE_NONE)
            ep->flags |= UCP_EP_PEER_ERRORS;
        apply_params(ep, params);
        ucp_ep_set_peer(ep, ep->peer);
        ucp_ep_expose(ep);
        ucp_ep_describe(ep);
        ucp_stream_update(ep);
        if (ep->flags & UCP_EP_ENDED)
            ucp_ep_report_failure(ep);
        ucp_watch_start(ep);
        *result = ep;
    } else {
        worker->record->endpoints_refused++;
    }
    ucp_worker_leave(worker);
    return status;
}

ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params)
{
    if (params->field_mask & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR |
                              UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE))
        return UCS_STATUS_PTR(
            ucs_fail(UCS_ERR_INVALID_PARAM, "an endpoint's peer and error mode cannot be changed"));
    ucp_worker_enter(ep->worker);
    apply_params(ep, params);
    ucp_watch_start(ep);
    ucp_worker_leave(ep->worker);
    return NULL;
}

/* Those of its links, or else the one that it will dial first. */
static unsigned list_ifaces(const struct ucp_ep *ep, const struct uct_iface *ifaces[UCP_LINKS_MAX])
{
    const struct ucp_worker *worker = ep->worker;
    struct uct_link *links[UCP_LINKS_MAX];
    struct ucp_remote_iface remote;
    unsigned count = 0;

    for (unsigned i = 0, total = ucp_ep_links(ep, links); i < total; i++)
        if (links[i] != ep->work->spare)
            ifaces[count++] = links[i]->iface;
    if (!count && ep->peer->address) {
        const unsigned first = ucp_address_choose(worker, ep->peer->address, 0, &remote);

        if (first < worker->iface_count)
            ifaces[count++] = worker->ifaces[first];
    }
    return count;
}

static void query_transports(const struct ucp_ep *ep, ucp_transports_t *transports)
{
    const struct uct_iface *ifaces[UCP_LINKS_MAX];
    const unsigned count = list_ifaces(ep, ifaces);

    transports->num_entries = MIN(transports->num_entries, count);
    for (unsigned i = 0; i < transports->num_entries; i++) {
        const ucp_transport_entry_t entry = {uct_transport_names[ifaces[i]->transport->id],
                                             ifaces[i]->device->name};

        memcpy((char *)transports->entries + i * transports->entry_size, &entry,
               MIN(sizeof(entry), transports->entry_size));
    }
}

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr)
{
    if (attr->field_mask & (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR) &&
        !ep->handshake)
        return UCS_ERR_NOT_CONNECTED;
    ucp_worker_enter(ep->worker);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_NAME)
        name_of(ep, attr->name);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS)
        query_transports(ep, &attr->transports);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_USER_DATA)
        attr->user_data = ep->user_data;
    if (ep->handshake)
        ucp_handshake_query(ep->handshake, attr);
    ucp_worker_leave(ep->worker);
    return UCS_OK;
}

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr)
{
    const struct uct_iface *ifaces[UCP_LINKS_MAX];
    double latency = 10e-6, bandwidth = 0;

    if (!(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME) ||
        !(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE))
        return UCS_ERR_INVALID_PARAM;
    ucp_worker_enter(ep->worker);
    for (unsigned i = list_ifaces(ep, ifaces); i-- > 0;) {
        latency = ifaces[i]->latency;
        bandwidth += ifaces[i]->bandwidth;
    }
    ucp_worker_leave(ep->worker);
    attr->estimated_time =
        latency + (double)param->message_size / (bandwidth > 0 ? bandwidth : 1e9);
    return UCS_OK;
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream)
{
    const struct uct_iface *ifaces[UCP_LINKS_MAX];
    char name[UCP_ENTITY_NAME_MAX], peer[UCP_PEER_NAME_MAX];

    ucp_worker_enter(ep->worker);
    fprintf(stream, "#\n# UCP endpoint %s\n#\n#   peer: %s\n#   status: %s\n", name_of(ep, name),
            ucp_ep_peer_name(ep, peer), ucs_status_string(ep->status));
    for (unsigned i = 0, count = list_ifaces(ep, ifaces); i < count; i++)
        fprintf(stream, "#   %s: %s/%s\n", i ? "bulk transport" : "transport",
                uct_transport_names[ifaces[i]->transport->id], ifaces[i]->device->name);
    if (ucp_ep_is_ready(ep)) {
        fprintf(stream, "#   longest single message: %zu\n", ep->link->max_message);
        if (ep->link->transport->describe)
            ep->link->transport->describe(ep->link, stream);
    }
    fputs("#\n", stream);
    ucp_worker_leave(ep->worker);
}
