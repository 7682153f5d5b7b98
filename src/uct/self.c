/* Links from a worker to itself: a queue in private memory. */
#include "uct/uct.h"

#include <stdlib.h>

enum {
    MAX_MESSAGE = 8192,
    QUEUE_SIZE = 64 << 10,
};

struct message {
    struct self_link *to; /* NULL once that link is gone */
    uint32_t type, length;
    uint64_t word;
};

struct self_link {
    struct uct_link link;
    struct self_link *other; /* NULL once it has disconnected */
    struct ucs_list list;    /* while the host has something to learn about it */
    uint8_t hello[UCT_HELLO_SIZE];
    ucs_status_t refusal;
    bool accepted;
};

struct self_iface {
    struct uct_iface iface;
    struct ucs_list news;
    char *queue;
    size_t head, tail;
};

static struct self_iface *iface_of(const struct uct_iface *iface)
{
    return ucs_container_of(iface, struct self_iface, iface);
}

static struct self_link *link_of(const struct uct_link *link)
{
    return ucs_container_of(link, struct self_link, link);
}

static size_t size_of(size_t length)
{
    return sizeof(struct message) + ucs_align_up(length, sizeof(uint64_t));
}

static void *self_reserve(struct uct_link *link, size_t length)
{
    struct self_iface *self = iface_of(link->iface);

    if (!link_of(link)->other || self->tail + size_of(length) > QUEUE_SIZE)
        return NULL;
    return self->queue + self->tail + sizeof(struct message);
}

static void self_commit(struct uct_link *link, unsigned type, uint64_t word, size_t length)
{
    struct self_iface *self = iface_of(link->iface);

    *(struct message *)(self->queue + self->tail) =
        (struct message){link_of(link)->other, type, (uint32_t)length, word};
    self->tail += size_of(length);
    self->iface.active = true;
}

static bool self_send(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                      size_t length)
{
    void *room = self_reserve(link, length);

    if (room) {
        ucs_copy(room, data, length);
        self_commit(link, type, word, length);
    }
    return room;
}

static void self_disconnect(struct uct_link *base, ucs_status_t status)
{
    struct self_iface *self = iface_of(base->iface);
    struct self_link *link = link_of(base);

    (void)status;
    for (size_t at = self->head; at < self->tail;) {
        struct message *message = (struct message *)(self->queue + at);

        if (message->to == link)
            message->to = NULL;
        at += size_of(message->length);
    }
    if (link->other) {
        link->other->other = NULL;
        ucs_list_enlist(&self->news, &link->other->list);
        self->iface.active = true;
    }
    ucs_list_remove(&link->list);
    free(link);
}

static void accept_link(struct self_iface *self, struct self_link *link)
{
    const ucs_status_t status = self->iface.host->accept(&link->link, link->hello);

    link->accepted = true;
    if (link->other)
        ucs_list_detach(&link->list);
    if (status == UCS_OK)
        return;
    if (link->other)
        link->other->refusal = status;
    self_disconnect(&link->link, status);
}

static struct self_link *find_unaccepted(const struct self_iface *self)
{
    ucs_list_for_each (node, &self->news)
        if (!ucs_container_of(node, struct self_link, list)->accepted)
            return ucs_container_of(node, struct self_link, list);
    return NULL;
}

static unsigned self_poll(struct uct_iface *iface)
{
    struct self_iface *self = iface_of(iface);
    struct self_link *link;
    unsigned count = 0;

    for (; (link = find_unaccepted(self)); count++)
        accept_link(self, link);
    if (iface->host->paused)
        return count;
    /* Handlers may add to the queue, but only until it is full. */
    for (; self->head < self->tail; count++) {
        const struct message *message = (const struct message *)(self->queue + self->head);

        self->head += size_of(message->length);
        if (message->to)
            uct_deliver(iface->host, &message->to->link, message->type, message->word, message + 1,
                        message->length);
    }
    self->head = self->tail = 0;
    iface->active = false;
    ucs_list_for_each (node, &self->news) {
        link = ucs_container_of(node, struct self_link, list);
        ucs_list_detach(node);
        iface->host->failed(&link->link, link->refusal ? link->refusal : UCS_ERR_CONNECTION_RESET,
                            "the other end has closed");
        count++;
    }
    return count;
}

static bool self_arm(struct uct_iface *iface)
{
    return !iface->active || iface->host->paused;
}

static bool self_reaches(const struct uct_iface *iface, const uint8_t *address, size_t length)
{
    (void)iface, (void)address, (void)length;
    return true;
}

static void init_link(struct self_link *link, struct self_link *other, struct uct_iface *iface,
                      const struct uct_dial *dial)
{
    *link = (struct self_link){.other = other, .accepted = dial};
    uct_link_init(&link->link, iface, dial);
    ucs_list_init(&link->list);
    link->link.max_message = MAX_MESSAGE;
    link->link.ready = true;
}

static ucs_status_t self_connect(struct uct_iface *iface, const struct uct_dial *dial,
                                 struct uct_link **result, char reason[UCT_REASON_MAX])
{
    struct self_iface *self = iface_of(iface);

    if (dial->uid != iface->host->uid) {
        snprintf(reason, UCT_REASON_MAX, "it is another worker");
        return UCS_ERR_UNREACHABLE;
    }
    if (!self->queue)
        self->queue = malloc(QUEUE_SIZE);

    struct self_link *ours = malloc(sizeof(*ours)), *theirs = malloc(sizeof(*theirs));

    if (!self->queue || !ours || !theirs) {
        free(ours);
        free(theirs);
        snprintf(reason, UCT_REASON_MAX, "out of memory");
        return UCS_ERR_NO_MEMORY;
    }
    init_link(ours, theirs, iface, dial);
    init_link(theirs, ours, iface, NULL);
    memcpy(theirs->hello, dial->hello, UCT_HELLO_SIZE);
    ucs_list_append(&self->news, &theirs->list);
    iface->active = true;
    *result = &ours->link;
    return UCS_OK;
}

static ucs_status_t self_open(struct uct_device *device, struct uct_host *host,
                              struct uct_iface **result)
{
    struct self_iface *self = calloc(1, sizeof(*self));

    if (!self)
        return UCS_ERR_NO_MEMORY;
    uct_iface_init(&self->iface, device, host);
    ucs_list_init(&self->news);
    self->iface.latency = 30e-9;
    self->iface.bandwidth = 20e9;
    *result = &self->iface;
    return UCS_OK;
}

static void self_close(struct uct_iface *iface)
{
    struct self_iface *self = iface_of(iface);

    ucs_list_for_each (node, &self->news)
        free(ucs_container_of(node, struct self_link, list));
    free(self->queue);
    free(self);
}

static void self_release(struct uct_device *device)
{
    free(device);
}

static const struct uct_transport self_transport = {
    .send = self_send,
    .reserve = self_reserve,
    .commit = self_commit,
    .poll = self_poll,
    .arm = self_arm,
    .reaches = self_reaches,
    .connect = self_connect,
    .disconnect = self_disconnect,
    .open = self_open,
    .close = self_close,
    .release = self_release,
    .id = UCT_SELF,
};

void uct_self_probe(struct uct_probe *probe)
{
    if (!probe->allows(probe, UCT_SELF, "memory"))
        return;

    struct uct_device *device = malloc(sizeof(*device));

    if (!device)
        return probe->unusable(probe, UCT_SELF, "memory", "out of memory");
    *device = (struct uct_device){.transport = &self_transport, .name = "memory"};
    probe->found(probe, device);
}
