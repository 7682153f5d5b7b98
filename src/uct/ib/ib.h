/* What every RDMA transport shares: adapters, ports, paths and events. */
#ifndef UCT_IB_H
#define UCT_IB_H

#include "uct/ib/memory.h"

enum {
    IB_GRH_SIZE = 40,    /* a UD receive begins with this much that is not payload */
    IB_ADDRESS_MAX = 19, /* a packed ib_address */
    IB_PSN_MASK = 0xffffff
};

/* One context's hold on an adapter. */
struct ib_adapter {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr attr;
    struct ib_domain domain;
    struct ib_domain exports; /* gga_mlx5's */
    unsigned references;
    pthread_mutex_t lock; /* guards the listeners and their mail */
    struct ucs_list listeners;
};

/* Where a port is on the fabric. */
struct ib_address {
    union ibv_gid gid; /* unless `global`, only the subnet prefix travels */
    uint16_t lid;
    uint8_t mtu; /* enum ibv_mtu */
    bool roce;
    bool global; /* packets need a routing header */
};

/* A transport on a port. */
struct ib_device {
    struct uct_device base;
    struct ib_adapter *adapter;
    struct ib_address address;
    uint8_t port, gid_index, service_level, traffic_class;
    size_t max_transfer;
    double bandwidth; /* bytes per second */
};

/* A transport's entry in device.c. */
struct ib_offer {
    const struct uct_transport *transport;
    /* Says why the port cannot serve, or gives NULL. May set base.domain, which starts as NULL. */
    const char *(*check)(struct ib_device *device);
};

extern const struct ib_offer ib_gga_mlx5_offer, ib_rc_mlx5_offer, ib_dc_mlx5_offer,
    ib_rc_verbs_offer, ib_ud_verbs_offer;

static inline struct ib_device *ib_device_of(const struct uct_device *device)
{
    return ucs_container_of(device, struct ib_device, base);
}

static inline unsigned ib_mtu_bytes(unsigned mtu)
{
    return 128U << mtu;
}

/* Every transport's `release`. */
void ib_device_release(struct uct_device *device);
/* Logs "cannot ACTION on mlx5_0:1" with errno's cause, and returns a status to match. */
ucs_status_t ib_device_error(const struct ib_device *device, const char *action);

/* Paths */

/* Fills in the port's address and rates. Returns why it cannot be used, or NULL. */
const char *ib_port_query(struct ib_device *device, const struct ucs_config *config);
/* Both return the packed length; unpack gives 0 for nonsense. */
size_t ib_address_pack(const struct ib_address *address, uint8_t packed[IB_ADDRESS_MAX]);
size_t ib_address_unpack(struct ib_address *address, const uint8_t *packed, size_t length);
bool ib_address_reaches(const struct ib_address *ours, const struct ib_address *theirs);
/* "LID 7" or the GID. Returns `text`. */
const char *ib_address_text(const struct ib_address *address, char text[UCT_NAME_MAX * 2]);
/* For ibv_create_ah, or a connected QP's ah_attr. */
struct ibv_ah_attr ib_path_to(const struct ib_device *device, const struct ib_address *peer);
/* Takes a new UD QP to the state in which it sends. Returns 0, or -1 with errno. */
int ib_ud_start(const struct ib_device *device, struct ibv_qp *qp, uint32_t qkey);

/* Events */

struct ib_notice {
    enum ibv_event_type type;
    uint32_t qp_num; /* 0 for an event of the port or the adapter */
};

/* An iface's ear. */
struct ib_events {
    struct ib_device *device;
    struct ucs_poller *poller;
    struct ibv_comp_channel *channel; /* for all the iface's CQs */
    /* A CQ that was armed has a completion, and is armed no more. */
    void (*completed)(struct ib_events *events, struct ibv_cq *cq);
    /* Optional. */
    void (*noticed)(struct ib_events *events, struct ib_notice notice);

    struct ucs_watch completions, adapter, mailbox;
    struct ucs_list list;
    struct ib_notice *mail;
    size_t mail_count;
};

/* Set the two callbacks first. Logs its errors. Close it after destroying its CQs and QPs. */
ucs_status_t ib_events_open(struct ib_events *events, struct ib_device *device,
                            struct ucs_poller *poller);
void ib_events_close(struct ib_events *events);
/* Sends the events of a new QP, which may be NULL, here. Returns the QP. */
struct ibv_qp *ib_events_adopt(struct ib_events *events, struct ibv_qp *qp);

#endif
