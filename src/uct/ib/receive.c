#include "uct/ib/receive.h"
#include "uct/ib/post.h"

enum {
    SMALLEST_WINDOW = 4, /* given even when there is no memory behind it */
    FIRST_WINDOW = 8,
    LARGEST_WINDOW = 128,
    CREDIT_SLOTS = 2, /* the peer's grants take buffers too */
    /* Buffers that the adapter lacks at any moment: a batch being gathered, and the list's tail. */
    SPARE_SLOTS = IB_REPOST_BATCH + 2
};

bool ib_receive_grow(struct ib_iface *iface)
{
    const unsigned first = iface->receive_chunks.count;

    if (!ib_chunks_grow(&iface->receive_chunks, iface->device->adapter))
        return false;
    for (unsigned i = 0; i < IB_CHUNK_BUFFERS; i++) {
        const struct ib_bounce *buffer = &iface->receive_chunks.newest->buffers[i];

        iface->slots[first + i] = (struct ib_slot){.data = buffer->data, .lkey = buffer->lkey};
        iface->driver->repost(iface, first + i, i == IB_CHUNK_BUFFERS - 1);
    }
    iface->record->receive_buffers = iface->receive_chunks.count;
    return true;
}

static bool can_promise(struct ib_iface *iface, uint32_t slots)
{
    while (iface->receive_chunks.count < SPARE_SLOTS + iface->slots_promised + slots)
        if (!ib_receive_grow(iface))
            return false;
    return true;
}

void ib_window_open(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;

    if (!iface->slots)
        return;
    link->window = can_promise(iface, FIRST_WINDOW + CREDIT_SLOTS) ? FIRST_WINDOW : SMALLEST_WINDOW;
    link->grant_at = link->until_grant = link->window / 2;
    link->ours.credits = (uint16_t)link->window;
    iface->slots_promised += link->window + CREDIT_SLOTS;
}

void ib_window_close(struct ib_link *link)
{
    if (link->window)
        link->iface->slots_promised -= link->window + CREDIT_SLOTS;
    link->window = 0;
}

/* A link's window grows with use, from the half of the buffers that new links do not need. */
static void slide_window(struct ib_link *link)
{
    struct ib_iface *iface = link->iface;

    if (link->window < LARGEST_WINDOW && link->grant_at >= 4 * link->window &&
        iface->slots_promised + link->window <= iface->receive_chunks.most / 2 &&
        can_promise(iface, link->window)) {
        iface->slots_promised += link->window;
        link->window *= 2;
    }
    link->until_grant = link->window / 2;
    link->grant_at += link->until_grant;
    link->owes_grant = true;
    ib_link_remind(link);
}

/* Grants wait for the end of the poll, so a reply to the message itself goes first. */
void ib_window_grant(struct ib_link *link)
{
    const uint64_t limit = ib_link_received(link) + link->window;
    const struct ib_wqe wqe = {.opcode = IB_OPCODE_SEND,
                               .immediate = link->immediate | IB_CREDIT_FLAG,
                               .header = &limit,
                               .header_length = IB_WORD};

    if (!ib_link_has_room(link))
        return;
    link->owes_grant = false;
    link->iface->driver->post(link, &wqe, IB_FOR_CREDIT);
    ib_sq_ring(link->sq, false);
}

static struct ib_link *find_link(const struct ib_iface *iface, uint32_t qp_num, uint32_t immediate)
{
    struct ib_link *link = iface->links[immediate >> IB_ID_SHIFT & iface->link_mask];

    return link && link->ours.id == immediate >> IB_ID_SHIFT && link->ours.qp_num == qp_num ? link
                                                                                            : NULL;
}

/* A DCT serves many links, and says nothing about which. */
static struct ib_link *owner_of(const struct ib_iface *iface, uint32_t qp_num)
{
    const struct ib_sq *sq = ib_sq_find(iface, qp_num);

    return sq ? sq->link : NULL;
}

static void park(struct ib_iface *iface, struct ib_link *link, unsigned index, uint32_t immediate,
                 const char *data, uint32_t length)
{
    struct ib_slot *slot = &iface->slots[index];

    memmove(slot->data, data, length);
    slot->immediate = immediate;
    slot->qp_num = link->ours.qp_num;
    slot->length = (uint16_t)length;
    if (iface->parked++)
        iface->slots[iface->last_parked].next = (uint16_t)index;
    else
        iface->first_parked = (uint16_t)index;
    iface->last_parked = (uint16_t)index;
    iface->record->parked = iface->parked;
    link->parked++;
}

static void take_credit(struct ib_link *link, const char *data)
{
    uint64_t limit;

    memcpy(&limit, data, sizeof(limit));
    if (link->phase == IB_OPEN && (int32_t)((uint32_t)limit - link->send_limit) > 0)
        link->send_limit = (uint32_t)limit;
}

static void deliver(struct ib_link *link, uint32_t immediate, const char *data, uint32_t length)
{
    if (--link->until_grant == 0)
        slide_window(link);
    ib_deliver(link->iface, link, immediate, data, length - IB_WORD);
}

void ib_receive(struct ib_iface *iface, unsigned slot, uint32_t qp_num, uint32_t immediate,
                const char *data, uint32_t length)
{
    struct ib_link *link = find_link(iface, qp_num, immediate);

    if (!link || length - IB_WORD > IB_MESSAGE_MAX) {
        link = link ? link : owner_of(iface, qp_num);
        iface->record->strays++;
        if (link) {
            ib_link_fail(link, UCS_ERR_IO_ERROR, "the peer sent a malformed message");
            link->own_qp_field = link->ours.qp_num = 0;
        }
    } else if (link->owned && link->phase != IB_DIALLING && link->phase != IB_FAILED) {
        /* Its first message can overtake a dialler's last greeting. */
        if (link->phase == IB_ANSWERED)
            ib_link_open(link);
        if (immediate & IB_CREDIT_FLAG)
            take_credit(link, data);
        else if (ib_may_deliver(iface))
            deliver(link, immediate, data, length);
        else
            return park(iface, link, slot, immediate, data, length);
    }
    iface->driver->repost(iface, slot, false);
}

void ib_receive_failed(struct ib_iface *iface, unsigned slot, uint32_t qp_num,
                       enum ibv_wc_status status)
{
    struct ib_link *link = owner_of(iface, qp_num);
    const bool interrupted = status == IBV_WC_WR_FLUSH_ERR || status == IBV_WC_REM_ABORT_ERR;

    if (link)
        ib_link_fail(link, interrupted ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_ERR_IO_ERROR,
                     "cannot receive: %s", ibv_wc_status_str(status));
    iface->driver->repost(iface, slot, false);
}

unsigned ib_receive_parked(struct ib_iface *iface)
{
    unsigned count = 0;

    for (; iface->parked && !iface->base.host->paused; count++) {
        const unsigned index = iface->first_parked;
        const struct ib_slot *slot = &iface->slots[index];
        struct ib_link *link = find_link(iface, slot->qp_num, slot->immediate);

        iface->first_parked = slot->next;
        iface->record->parked = --iface->parked;
        if (link) {
            link->parked--;
            if (link->owned)
                deliver(link, slot->immediate, slot->data, slot->length);
        }
        iface->driver->repost(iface, index, !iface->parked);
    }
    return count;
}
