/* Moves a request's data with no copy: by put and get, spread over the rails, or as pages. */
#include "ucp/core.h"

#include <unistd.h>

enum {
    STRIPE_MIN = 64 << 10,
    STRIPE_MAX = 1 << 20, /* so that a rail that fails, or lags, holds up little */
    PAGES_MAX = 2 << 20,  /* small enough that other messages soon get a turn */
    /* Pages cost a round trip at the end, which other transfers hide and a long one dwarfs. */
    LONE_PAGES_MIN = 4 << 20,
    EXCHANGE = 2, /* requests: a send and a receive that end together hide nothing */
    HELD_BACK = 8,
};

const uint8_t *ucp_rkey_for(const struct ucp_rkey *rkey, const struct uct_link *link)
{
    for (unsigned i = 0; i < rkey->key_count; i++)
        if (rkey->keys[i].domain == link->remote_domain)
            return rkey->keys[i].key;
    return NULL;
}

static bool is_rail(const struct uct_link *link, const struct ucp_rkey *rkey, size_t length)
{
    return link && link->ready && link->rma && link->status == UCS_OK &&
           length >= link->iface->min_rma && (!rkey || ucp_rkey_for(rkey, link));
}

unsigned ucp_ep_rails(const struct ucp_ep *ep, const struct ucp_rkey *rkey, size_t length,
                      struct uct_link *rails[UCP_LINKS_MAX])
{
    unsigned count = 0;

    if (is_rail(ep->link, rkey, length))
        rails[count++] = ep->link;
    for (unsigned i = 0; i < UCP_BULK_LINKS; i++) {
        if (!is_rail(ep->work->bulk[i], rkey, length))
            continue;
        /* A copy engine within one adapter beats any number of wires. */
        if (!ep->work->bulk[i]->transport->send && rkey) {
            rails[0] = ep->work->bulk[i];
            return 1;
        }
        if (!count || !rkey || length >= 2 * STRIPE_MIN)
            rails[count++] = ep->work->bulk[i];
    }
    return count;
}

static bool covers(const struct ucp_keys *keys, struct uct_link *const *rails, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        if (!ucp_keys_find(keys, rails[i]->iface->device->domain))
            return false;
    return true;
}

static const struct uct_file *file_of(const struct ucp_request *request)
{
    return request->flags & UCP_REQUEST_FROM_FILE ? &request->data.file : NULL;
}

bool ucp_request_register(struct ucp_request *request, struct uct_link *const *rails,
                          unsigned count, unsigned access)
{
    const struct ucp_mem *memh = request->memh;
    const struct ucp_data *data = &request->data;
    struct uct_domain *domains[UCP_LINKS_MAX];

    if (request->flags & UCP_REQUEST_OWNS_KEYS)
        ucp_keys_release(request->keys);
    request->flags &= ~UCP_REQUEST_OWNS_KEYS;
    if (memh && memh->context == request->worker->context && (memh->access & access) == access &&
        ucs_range_within((uintptr_t)data->buffer, data->length, (uintptr_t)memh->address,
                         memh->length) &&
        covers(memh->keys, rails, count)) {
        request->keys = memh->keys;
        return true;
    }
    for (unsigned i = 0; i < count; i++)
        domains[i] = rails[i]->iface->device->domain;

    /* An application that survives its peers must be able to take a key back from one alone. */
    const bool is_private = access & UCT_REMOTE_READ && request->ep->flags & UCP_EP_PEER_ERRORS;

    request->keys =
        ucp_keys_register(domains, count, data->buffer, data->length, access | UCT_ONE_TRANSFER,
                          is_private ? request->ep : NULL, file_of(request));
    if (!request->keys)
        return false;
    request->flags |= UCP_REQUEST_OWNS_KEYS;
    return covers(request->keys, rails, count);
}

bool ucp_transfer_prepare(struct ucp_request *request, enum uct_opcode opcode)
{
    const size_t length = request->data.length;
    struct uct_link *rails[UCP_LINKS_MAX];
    const unsigned count = ucp_ep_rails(request->ep, request->rkey, length, rails);

    if (!count || request->data.kind != UCP_DATATYPE_CONTIG)
        return false;
    request->type = opcode;
    return (count == 1 && length <= rails[0]->iface->max_rma_copy) ||
           ucp_request_register(request, rails, count, opcode == UCT_GET ? UCT_LOCAL_WRITE : 0);
}

/* Returns false if the rail has no room. */
static bool post_stripe(struct ucp_request *request, struct uct_link *rail, size_t stripe)
{
    struct ucp_data *data = &request->data;
    const struct uct_rma rma = {
        .opcode = request->type,
        .buffer = data->buffer + data->offset,
        .memory = request->keys ? ucp_keys_find(request->keys, rail->iface->device->domain) : NULL,
        .length = MIN(MIN(stripe, rail->iface->max_rma), ucp_data_left(data)),
        .remote_address = request->remote_address + data->offset,
        .key = ucp_rkey_for(request->rkey, rail),
        .region = request->rkey->region,
        .completion = &request->completion};

    /* The rails have changed since the buffer was registered. */
    if (!rma.memory && rma.length > rail->iface->max_rma_copy) {
        request->flags |= UCP_REQUEST_REPEAT;
        return false;
    }
    if (!rail->transport->rma(rail, &rma))
        return false;
    request->holds++;
    data->offset += rma.length;
    return true;
}

bool ucp_transfer_step(struct ucp_request *request)
{
    const size_t length = request->data.length;
    struct uct_link *rails[UCP_LINKS_MAX];
    const unsigned count = ucp_ep_rails(request->ep, request->rkey, length, rails);
    const size_t stripe = count <= 1 ? length : MIN(STRIPE_MAX, length / count + 1);
    bool moved = true;

    if (!count)
        request->flags |= UCP_REQUEST_REPEAT;
    while (moved) {
        moved = false;
        for (unsigned i = 0; i < count && ucp_data_left(&request->data); i++)
            moved |= post_stripe(request, rails[i], stripe);
        if (!ucp_data_left(&request->data) || request->flags & UCP_REQUEST_REPEAT)
            return true;
    }
    return false;
}

bool ucp_transfer_must_repeat(struct ucp_request *request)
{
    if (!(request->flags & UCP_REQUEST_REPEAT) || request->result != UCS_OK)
        return false;
    request->flags &= ~UCP_REQUEST_REPEAT;
    request->data.offset = 0;
    return true;
}

/* Touches no page of the mapping, and notices a file that was cut short. */
static bool send_end_of_file(struct ucp_request *request)
{
    const struct ucp_data *data = &request->data;
    const off_t offset = uct_file_offset(&data->file, data->buffer + data->offset);
    char end[HELD_BACK];
    const ssize_t count =
        ucp_data_left(data) == sizeof(end) ? pread(data->file.fd, end, sizeof(end), offset) : -1;

    if (count < 0)
        return ucp_send_parts(request);
    if (count == sizeof(end))
        return ucp_link_send(request->ep->link, request->type, request->word, end, sizeof(end));
    ucp_ep_fail(request->ep, UCS_ERR_IO_ERROR, "a file ends before the part that we are sending");
    ucp_request_note(request, UCS_ERR_IO_ERROR);
    return true;
}

static void send_held_back(struct ucp_request *request)
{
    if (request->result == UCS_OK)
        ucp_ep_enqueue(request->ep, &request->ep->work->replies, request,
                       file_of(request) ? send_end_of_file : ucp_send_parts);
}

/*
 * The last bytes wait until the peer has read all the others. So if the send fails first, and the
 * application reuses its buffer, the receive cannot succeed.
 */
static bool send_pages(struct ucp_request *request)
{
    struct uct_link *link = request->ep->link;
    struct ucp_data *data = &request->data;

    request->then = send_held_back;
    while (link->min_pages && ucp_data_left(data) > HELD_BACK) {
        const size_t length = MIN(ucp_data_left(data) - HELD_BACK, PAGES_MAX);

        if (!link->transport->send_pages(link, request->type, request->word,
                                         data->buffer + data->offset, length, file_of(request),
                                         &request->completion))
            return false;
        request->holds++;
        data->offset += length;
    }
    return true;
}

ucp_step *ucp_transfer_pulled(const struct ucp_request *request)
{
    const struct ucp_ep *ep = request->ep;
    const bool is_plain = request->flags & UCP_REQUEST_ZERO_COPY &&
                          request->data.kind == UCP_DATATYPE_CONTIG && !request->then;
    const size_t least = ep->link ? ep->link->min_pages : 0, length = request->data.length;
    /* Copying from a mapped file faults its pages in, which costs more than the round trip. */
    const bool pays = ep->requests > EXCHANGE || length >= LONE_PAGES_MIN || file_of(request);

    return is_plain && least && length >= least && pays ? send_pages : ucp_send_parts;
}
