#include "ib/inside.h"

#include "ucp/core.h"
#include "uct/ib/link.h"

struct queue_view view_queue(const struct uct_link *link)
{
    const struct ib_sq *sq = ib_link_of(link)->sq;
    const struct ib_qp_record *record = sq->record;
    struct ibv_qp_init_attr unused;
    struct ibv_qp_attr attr = {0};

    if (!sq->qp)
        return (struct queue_view){0};
    ibv_query_qp(sq->qp, &attr, IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &unused);
    return (struct queue_view){.qp_num = sq->qp->qp_num,
                               .mtu = record->path_mtu,
                               .position = sq->next,
                               .tracked_psn = ib_sq_psn(sq),
                               .send_psn = attr.sq_psn,
                               .receive_psn = attr.rq_psn,
                               .own_wqes = record->wqes[IB_FOR_CREDIT] + record->wqes[IB_FOR_PROBE],
                               .nops = record->wqes[IB_FOR_NOP],
                               .mmos = record->wqes[IB_FOR_MMO],
                               .completions = record->completions,
                               .blueflames = record->blueflames,
                               .doorbells = record->doorbells,
                               .bytes = record->bytes};
}

uint32_t psn_at(const struct uct_link *link, uint32_t position)
{
    return ib_sq_psn_at(ib_link_of(link)->sq, position);
}

void set_first_psn(struct uct_iface *iface, uint32_t psn)
{
    ib_iface_of(iface)->next_psn = psn;
}

void send_nonsense(struct uct_link *base, uint32_t length, uint32_t noise)
{
    static const char zeros[IB_INLINE_MAX];
    struct ib_link *link = ib_link_of(base);
    const struct ib_wqe wqe = {.opcode = IB_OPCODE_SEND,
                               .immediate = link->immediate ^ noise << IB_ID_SHIFT,
                               .header = zeros,
                               .header_length = length};

    if (!ib_link_admit(link))
        return;
    link->iface->driver->post(link, &wqe, IB_FOR_SEND);
    ib_sq_ring(link->sq, false);
}

struct endpoint_view view_endpoint(const struct ucp_ep *ep)
{
    struct endpoint_view view = {.link = ep->link,
                                 .transport = ep->record->transport,
                                 .settled = ucp_ep_is_ready(ep) && ep->link->status == UCS_OK &&
                                            !ep->work->spare && !(ep->flags & UCP_EP_RECOVERING),
                                 .failovers = ep->record->failovers,
                                 .failbacks = ep->record->failbacks,
                                 .replayed = ep->record->replayed,
                                 .rail_failures = ep->record->rail_failures};

    for (unsigned i = 0; i < UCP_BULK_LINKS; i++)
        if (ep->work->bulk[i] && ib_link_of(ep->work->bulk[i])->phase == IB_OPEN)
            view.rail = ep->work->bulk[i];
    return view;
}

bool leads(const struct ucp_ep *ep)
{
    return ep->worker->host.uid < ep->peer->uid;
}

void shorten_peer_timeout(const struct ucp_worker *worker, uint64_t milliseconds)
{
    worker->context->config.peer_timeout = milliseconds * UCS_MILLISECOND;
}

void set_address_uid(void *bytes, uint64_t uid)
{
    struct ucp_address *address = bytes;

    address->uid = uid;
    address->checksum = ucp_checksum(address, offsetof(struct ucp_address, uid), address->length);
}

struct uct_iface *first_iface(const struct ucp_worker *worker)
{
    return worker->ifaces[0];
}
