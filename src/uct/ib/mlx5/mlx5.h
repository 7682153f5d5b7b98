/* What the three mlx5 transports share: CQs, the SRQ and doorbells, all driven directly. */
#ifndef UCT_IB_MLX5_H
#define UCT_IB_MLX5_H

#include "uct/ib/link.h"

#include <infiniband/mlx5dv.h>

struct ib_mlx5_cq {
    struct mlx5_cqe64 *next, *entries;
    uint8_t expected; /* the last byte of `next` if it holds a small message */
    uint32_t size, laps;
    volatile uint32_t *record; /* the consumer index, then the request to be woken */
    volatile uint64_t *arm_register;
    struct ibv_cq *cq;
    uint32_t number, events;
    bool armed;
};

/* A linked list in the adapter's memory. Its last entry is always ours. */
struct ib_mlx5_srq {
    struct ib_mlx5_receive {
        struct mlx5_wqe_srq_next_seg next;
        struct ib_data_segment buffer;
    } * entries, *tail;
    uint16_t linked; /* entries that the adapter may have, counted from the start */
    volatile uint32_t *record;
    struct ibv_srq *srq;
};

struct ib_mlx5_iface {
    struct ib_iface base;
    struct ib_mlx5_cq receives, sends;
    struct ib_mlx5_srq srq;
    /* With a thread domain all our QPs have one register, which nobody else has. */
    struct ibv_td *thread_domain;
    struct ibv_pd *pd;
    uintptr_t blueflame; /* the half of it that is next */
    uintptr_t half_size; /* 0 unless there is such a register */
};

/* A QP's doorbell register. */
struct ib_mlx5_sq {
    struct ib_sq base;
    char *doorbell_register;
};

struct ib_mlx5_link {
    struct ib_link base;
    struct ib_mlx5_sq sq;
};

UCS_INLINE struct ib_mlx5_iface *ib_mlx5_of(struct ib_iface *iface)
{
    return ucs_container_of(iface, struct ib_mlx5_iface, base);
}

const char *ib_mlx5_check(struct ib_device *device);
/* Creates a QP that sends, and maps its queue. */
bool ib_mlx5_create_qp(struct ib_iface *base, struct ib_mlx5_sq *sq,
                       struct mlx5dv_qp_init_attr *extras);
/* The same for a link's own RC QP, as a driver's `create`. */
bool ib_mlx5_create_rc(struct ib_link *link, uint64_t operations);

bool ib_mlx5_start(struct ib_iface *base);
void ib_mlx5_stop(struct ib_iface *base);
void ib_mlx5_repost(struct ib_iface *base, unsigned slot, bool flush);
unsigned ib_mlx5_receive(struct ib_iface *base);
unsigned ib_mlx5_reap(struct ib_iface *base);
unsigned ib_mlx5_poll(struct uct_iface *base);
bool ib_mlx5_arm(struct ib_iface *base);
void ib_mlx5_disarmed(struct ib_iface *base, struct ibv_cq *cq);
bool ib_mlx5_doorbell(struct ib_sq *base, bool lone);

/* The parts of an ib_driver that all three share. */
#define IB_MLX5_DRIVER                                                                             \
    .has_nop = true, .receive = ib_mlx5_receive, .reap = ib_mlx5_reap, .arm = ib_mlx5_arm,         \
    .disarmed = ib_mlx5_disarmed

#endif
