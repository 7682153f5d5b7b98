/* rdma-core has no header for the firmware's commands. They are arrays of big-endian words. */
#include "uct/ib/mlx5/keys.h"

#include <errno.h>
#include <stdlib.h>

enum {
    QUERY_HCA_CAP = 0x100,
    CREATE_MKEY = 0x200,
    CREATE_GENERAL_OBJECT = 0xa00,
    ALLOW_OTHER_VHCA_ACCESS = 0xb16,
    OBJECT_MKEY = 0xff01,
    HEADER_WORDS = 4,
    ENTRY_SHIFT = 31, /* an indirect key has an entry for each 2 GiB */
    KEY_TAG_BITS = 8
};

struct capabilities {
    uint32_t header[HEADER_WORDS];
    uint32_t words[1024];
};

struct create_mkey {
    uint32_t opcode, reserved0[3];
    uint32_t access, qp_tag, reserved1, pd;
    uint64_t start, length;
    uint32_t reserved2[5], entry_capacity, entry_shift, reserved3[5];
    uint32_t entry_count, reserved4[43];
    struct ib_data_segment entries[];
};

enum {
    INDIRECT_FIXED_SIZE = 3 << 8,
    MAY_READ = 1 << 10 | 1 << 12, /* locally and remotely */
    MAY_WRITE = 1 << 11 | 1 << 13
};

struct allow_access {
    uint32_t opcode, reserved0[3];
    uint32_t object_type, object, reserved1[2];
    uint64_t token[4];
};

struct alias {
    uint32_t opcode, object_type, object, is_alias;
    uint32_t function_status, original, reserved0[2];
    uint64_t token[4];
    uint32_t pd, reserved1[3];
};

_Static_assert(offsetof(struct create_mkey, entry_count) == 0x60 &&
                   sizeof(struct create_mkey) == 0x110 && sizeof(struct allow_access) == 0x40 &&
                   sizeof(struct alias) == 0x50,
               "the firmware's layouts");
_Static_assert(sizeof(struct ib_exported_key) == UCT_KEY_SIZE, "a key fills its place");

static uint32_t command(uint32_t opcode)
{
    return htobe32(opcode << 16);
}

static bool query(const struct ib_adapter *adapter, uint32_t page, struct capabilities *answer)
{
    const uint32_t current = 1,
                   in[HEADER_WORDS] = {command(QUERY_HCA_CAP), htobe32(page << 1 | current)};

    return mlx5dv_devx_general_cmd(adapter->context, in, sizeof(in), answer, sizeof(*answer)) == 0;
}

static uint32_t pd_number(const struct ib_adapter *adapter)
{
    struct mlx5dv_pd layout = {0};

    mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {adapter->pd, &layout}}, MLX5DV_OBJ_PD);
    return layout.pdn;
}

/* Entries start on multiples of their size. The key beneath keeps accesses inside the region. */
static struct mlx5dv_devx_obj *wrap(const struct ib_adapter *adapter, const struct ibv_mr *mr,
                                    unsigned access, uint32_t *index)
{
    const uint64_t entry_size = UINT64_C(1) << ENTRY_SHIFT,
                   start = (uintptr_t)mr->addr & -entry_size;
    const uint64_t length = (uintptr_t)mr->addr + mr->length - start;
    const uint32_t count = (uint32_t)howmany(length, entry_size);
    const size_t size = sizeof(struct create_mkey) + count * sizeof(struct ib_data_segment);
    struct create_mkey *in = malloc(size);
    uint32_t out[HEADER_WORDS] = {0};

    if (!in)
        return NULL;
    *in = (struct create_mkey){.opcode = command(CREATE_MKEY),
                               .access = htobe32(INDIRECT_FIXED_SIZE |
                                                 (access & UCT_REMOTE_READ ? MAY_READ : 0) |
                                                 (access & UCT_REMOTE_WRITE ? MAY_WRITE : 0)),
                               .qp_tag = htobe32(UINT32_MAX << KEY_TAG_BITS), /* for any QP */
                               .pd = htobe32(pd_number(adapter)),
                               .start = htobe64(start),
                               .length = htobe64(length),
                               .entry_capacity = htobe32(count),
                               .entry_shift = htobe32(ENTRY_SHIFT),
                               .entry_count = htobe32(count)};
    for (uint32_t i = 0; i < count; i++)
        in->entries[i] = ib_data_segment(
            (struct ibv_sge){start + i * entry_size, (uint32_t)entry_size, mr->lkey});

    struct mlx5dv_devx_obj *object =
        mlx5dv_devx_obj_create(adapter->context, in, size, out, sizeof(out));

    free(in);
    *index = be32toh(out[2]) & UINT32_MAX >> KEY_TAG_BITS;
    return object;
}

static bool share(struct ib_domain *domain, struct ib_region *region, unsigned access)
{
    struct ib_exported_key key = {.function = domain->function};
    uint32_t out[HEADER_WORDS] = {0};

    memset(region->key, 0, UCT_KEY_SIZE);
    if (!(access & (UCT_REMOTE_READ | UCT_REMOTE_WRITE)))
        return true;
    region->shared = wrap(domain->adapter, region->mr, access, &key.index);
    if (!region->shared)
        return false;

    struct allow_access in = {.opcode = command(ALLOW_OTHER_VHCA_ACCESS),
                              .object_type = htobe32(OBJECT_MKEY),
                              .object = htobe32(key.index)};

    for (size_t i = 0; i < ucs_count_of(key.token); i++)
        in.token[i] = key.token[i] = ucs_random();
    memcpy(region->key, &key, sizeof(key));
    errno = mlx5dv_devx_general_cmd(domain->adapter->context, &in, sizeof(in), out, sizeof(out));
    return errno == 0;
}

static void withdraw(struct ib_region *region)
{
    mlx5dv_devx_obj_destroy(region->shared);
}

bool ib_keys_enable(struct ib_adapter *adapter)
{
    const uint32_t general = 0, general_2 = 0x20, key_to_key = 0x100, keys_may_be_opened = 0x4;
    struct capabilities answer = {0};

    if (!query(adapter, general_2, &answer) || !(be32toh(answer.words[7]) & key_to_key) ||
        !(be32toh(answer.words[9]) & keys_may_be_opened) || !query(adapter, general, &answer))
        return false;
    adapter->exports.function = (uint16_t)be32toh(answer.words[1]);
    adapter->exports.share = share;
    adapter->exports.withdraw = withdraw;
    return true;
}

struct mlx5dv_devx_obj *ib_key_import(const struct ib_adapter *adapter,
                                      const struct ib_exported_key *key, uint32_t *lkey)
{
    const uint32_t status_bits = 7;
    struct alias out = {0}, in = {.opcode = command(CREATE_GENERAL_OBJECT),
                                  .object_type = htobe32(OBJECT_MKEY),
                                  .is_alias = htobe32(1U << 31),
                                  .function_status = htobe32(key->function << 16),
                                  .original = htobe32(key->index),
                                  .pd = htobe32(pd_number(adapter))};

    memcpy(in.token, key->token, sizeof(key->token));

    struct mlx5dv_devx_obj *object =
        mlx5dv_devx_obj_create(adapter->context, &in, sizeof(in), &out, sizeof(out));

    if (object && be32toh(out.function_status) & status_bits) {
        mlx5dv_devx_obj_destroy(object);
        errno = EACCES;
        return NULL;
    }
    *lkey = be32toh(out.object) << KEY_TAG_BITS;
    return object;
}
