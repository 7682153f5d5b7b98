/*
 * Sharing memory keys between the functions of one adapter, by firmware commands. The owner wraps
 * its key in an indirect one and opens that to whoever knows a token; the other side makes an alias
 * of it, which it then uses as a local key.
 */
#ifndef UCT_IB_MLX5_KEYS_H
#define UCT_IB_MLX5_KEYS_H

#include "uct/ib/mlx5/mlx5.h"

/* As it travels in uct_memory.key. */
struct ib_exported_key {
    uint64_t token[3];
    uint32_t index;
    uint32_t function;
};

/* Makes the adapter's `exports` domain share its keys. False if the adapter cannot. */
bool ib_keys_enable(struct ib_adapter *adapter);
/* Gives NULL, with errno, if the key is not or no longer exported. */
struct mlx5dv_devx_obj *ib_key_import(const struct ib_adapter *adapter,
                                      const struct ib_exported_key *key, uint32_t *lkey);

#endif
