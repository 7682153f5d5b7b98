/*
 * Completion events, and the adapter's asynchronous ones. The latter come through one descriptor
 * for all workers, so whoever reads an event mails it to the iface that it concerns.
 */
#include "uct/ib/ib.h"

#include "ucs/log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>

static void read_completions(struct ucs_watch *watch, uint32_t ready)
{
    struct ib_events *events = ucs_container_of(watch, struct ib_events, completions);
    struct ibv_cq *cq;
    void *context;

    (void)ready;
    while (ibv_get_cq_event(events->channel, &cq, &context) == 0) {
        ibv_ack_cq_events(cq, 1);
        events->completed(events, cq);
    }
}

/* A notice only hastens what a timer would find, so one may be lost when memory is short. */
static void mail(struct ib_events *events, struct ib_notice notice)
{
    struct ib_notice *grown =
        events->noticed ? reallocarray(events->mail, events->mail_count + 1, sizeof(notice)) : NULL;

    if (!grown)
        return;
    events->mail = grown;
    grown[events->mail_count++] = notice;
    eventfd_write(events->mailbox.fd, 1);
}

static void route(struct ib_adapter *adapter, const struct ibv_async_event *event)
{
    const enum ibv_event_type type = event->event_type;
    const bool fatal = type == IBV_EVENT_DEVICE_FATAL;

    if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
        type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED) {
        if (event->element.qp->qp_context)
            mail(event->element.qp->qp_context,
                 (struct ib_notice){type, event->element.qp->qp_num});
        return;
    }
    ucs_log(fatal || type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_SRQ_ERR ? UCS_LOG_LEVEL_ERROR
                                                                           : UCS_LOG_LEVEL_DIAG,
            "%s reports: %s", adapter->context->device->name, ibv_event_type_str(type));
    if (!fatal && type != IBV_EVENT_PORT_ERR && type != IBV_EVENT_PORT_ACTIVE)
        return;
    ucs_list_for_each (node, &adapter->listeners) {
        struct ib_events *listener = ucs_container_of(node, struct ib_events, list);

        if (fatal || listener->device->port == event->element.port_num)
            mail(listener, (struct ib_notice){type, 0});
    }
}

static void read_mail(struct ucs_watch *watch, uint32_t ready)
{
    struct ib_events *events = ucs_container_of(watch, struct ib_events, mailbox);
    eventfd_t count;

    (void)ready;
    if (eventfd_read(watch->fd, &count) != 0)
        return;
    pthread_mutex_lock(&events->device->adapter->lock);

    struct ib_notice *notices = events->mail;

    count = events->mail_count;
    events->mail = NULL;
    events->mail_count = 0;
    pthread_mutex_unlock(&events->device->adapter->lock);
    for (size_t i = 0; i < count; i++)
        events->noticed(events, notices[i]);
    free(notices);
}

static void read_adapter(struct ucs_watch *watch, uint32_t ready)
{
    struct ib_events *events = ucs_container_of(watch, struct ib_events, adapter);
    struct ib_adapter *adapter = events->device->adapter;
    struct ibv_async_event event;

    pthread_mutex_lock(&adapter->lock);
    while (ibv_get_async_event(adapter->context, &event) == 0) {
        route(adapter, &event);
        ibv_ack_async_event(&event);
    }
    pthread_mutex_unlock(&adapter->lock);
    /* The descriptor of an adapter that was removed stays ready for ever. */
    if (ready & (EPOLLHUP | EPOLLERR))
        ucs_poller_watch(events->poller, watch, 0);
    read_mail(&events->mailbox, EPOLLIN);
}

ucs_status_t ib_events_open(struct ib_events *events, struct ib_device *device,
                            struct ucs_poller *poller)
{
    struct ib_adapter *adapter = device->adapter;

    /* The copy of the descriptor lets several ifaces watch it on one poller. */
    *events = (struct ib_events){
        .device = device,
        .poller = poller,
        .channel = ibv_create_comp_channel(adapter->context),
        .completed = events->completed,
        .noticed = events->noticed,
        .completions = {.ready = read_completions},
        .adapter = {ucs_own_fd(fcntl(adapter->context->async_fd, F_DUPFD_CLOEXEC, 0)), 0,
                    read_adapter},
        .mailbox = {ucs_own_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), 0, read_mail}};
    events->completions.fd = events->channel ? events->channel->fd : -1;
    pthread_mutex_lock(&adapter->lock);
    ucs_list_append(&adapter->listeners, &events->list);
    pthread_mutex_unlock(&adapter->lock);

    struct ucs_watch *const watches[] = {&events->completions, &events->adapter, &events->mailbox};
    ucs_status_t status = UCS_OK;

    for (size_t i = 0; i < ucs_count_of(watches) && status == UCS_OK; i++)
        status = watches[i]->fd < 0 ? ib_device_error(device, "open an event channel")
                                    : ucs_poller_watch(poller, watches[i], EPOLLIN);
    if (status == UCS_OK && fcntl(events->completions.fd, F_SETFL, O_NONBLOCK) != 0)
        status = ib_device_error(device, "open an event channel");
    if (status != UCS_OK)
        ib_events_close(events);
    return status;
}

/* Under the lock, since any worker's thread may be the one that reads the QP's first event. */
struct ibv_qp *ib_events_adopt(struct ib_events *events, struct ibv_qp *qp)
{
    pthread_mutex_lock(&events->device->adapter->lock);
    if (qp)
        qp->qp_context = events;
    pthread_mutex_unlock(&events->device->adapter->lock);
    return qp;
}

void ib_events_close(struct ib_events *events)
{
    pthread_mutex_lock(&events->device->adapter->lock);
    ucs_list_remove(&events->list);
    pthread_mutex_unlock(&events->device->adapter->lock);
    ucs_poller_watch(events->poller, &events->completions, 0);
    ucs_poller_drop(events->poller, &events->adapter);
    ucs_poller_drop(events->poller, &events->mailbox);
    if (events->channel)
        ibv_destroy_comp_channel(events->channel);
    free(events->mail);
}
