/* Sends again, as messages and before all else, what a failed link accepted and did not deliver. */
#include "ucp/rma.h"

#include <stdlib.h>

struct replay {
    struct uct_salvage salvage;
    struct ucp_ep *ep;
    struct ucs_list requests;
};

/* Returns room for the payload. The creator's hold becomes the queue's. */
static char *add(struct replay *replay, unsigned type, uint64_t word, size_t length)
{
    struct ucp_request *request = ucp_request_internal(replay->ep, 0);

    if (!request)
        return NULL;
    ucs_list_append(&replay->requests, &request->queue);
    request->type = type;
    request->word = word;
    request->step = ucp_send_message;
    request->owned = malloc(length + 1);
    if (!request->owned)
        ucp_ep_out_of_memory(replay->ep);
    ucp_data_init_plain(&request->data, request->owned, length);
    replay->ep->record->replayed++;
    return request->owned;
}

static void replay_message(struct uct_salvage *salvage, unsigned type, uint64_t word,
                           const void *data, size_t length)
{
    /* These spoke of links that are no more. */
    if (type == UCP_MSG_MOVE || type == UCP_MSG_RETIRED || type == UCP_MSG_MOVED ||
        type == UCP_MSG_HELP || type == UCP_MSG_RESUME)
        return;

    char *room = add(ucs_container_of(salvage, struct replay, salvage), type, word, length);

    if (room)
        ucs_copy(room, data, length);
}

/* The key may not suit the next link, but the peer's worker knows the region. */
static void replay_put(struct uct_salvage *salvage, uint64_t region, uint64_t address,
                       const void *data, size_t length)
{
    struct replay *replay = ucs_container_of(salvage, struct replay, salvage);
    char *room = add(replay, UCP_MSG_PUT, region, sizeof(address) + length);

    if (room)
        memcpy(mempcpy(room, &address, sizeof(address)), data, length);
    ucp_rma_leave_unflushed(replay->ep, UCP_EP_UNFLUSHED_MESSAGES);
}

ucs_status_t ucp_replay(struct ucp_ep *ep, struct uct_link *link,
                        const struct uct_receipt *receipts, size_t count)
{
    struct replay replay = {.salvage = {replay_message, replay_put}, .ep = ep};

    ucs_list_init(&replay.requests);

    const ucs_status_t status = link->transport->salvage(link, receipts, count, &replay.salvage);

    ucs_list_splice(&replay.requests, &ep->work->replies);
    ucs_list_splice(&ep->work->replies, &replay.requests);
    return status;
}
