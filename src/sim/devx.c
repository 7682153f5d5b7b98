/* The firmware commands that MMO and shared keys need, and QUERY_QP. Layouts are the firmware's:
 * big-endian fields, named here by bit offset and width. */
#include "sim/sim.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_cmds.h>

enum {
    QUERY_HCA_CAP = 0x100,
    CREATE_MKEY = 0x200,
    QUERY_QP = 0x50b,
    INIT2INIT_QP = 0x50e,
    CREATE_GENERAL_OBJECT = 0xa00,
    ALLOW_OTHER_VHCA_ACCESS = 0xb16,
    OBJECT_TYPE_MKEY = 0xff01,
    CAP_PAGE_GENERAL = 0,
    CAP_PAGE_GENERAL_2 = 0x20,
    MODE_KLM = 2,
    MODE_KSM = 3,
    BODY = 0x80, /* where most commands go on after their header */
    MKEY_LIST = 0x880 / 8,
    MAX_OUTPUT = 0x1010
};

enum status {
    STATUS_OK,
    BAD_OPCODE = 2,
    BAD_PARAMETER = 3,
    BAD_RESOURCE = 5,
    NO_RESOURCES = 0xf,
    BAD_QP_STATE = 0x10,
    BAD_INPUT_LENGTH = 0x50
};

struct command {
    struct call *call;
    size_t length;
    _Alignas(8) uint8_t in[UINT16_MAX];
    uint8_t out[MAX_OUTPUT];
};

static uint64_t get(const uint8_t *bytes, unsigned offset, unsigned width)
{
    uint64_t value = 0;

    for (unsigned bit = offset; bit < offset + width; bit++)
        value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

static void set(uint8_t *bytes, unsigned offset, unsigned width, uint64_t value)
{
    for (unsigned bit = offset + width; bit-- > offset; value >>= 1)
        bytes[bit / 8] |= (value & 1) << (7 - bit % 8);
}

static unsigned vhca_id(const struct context *context)
{
    return context->adapter + 1;
}

static enum status query_capabilities(struct command *command)
{
    uint8_t *page = command->out + BODY / 8;
    bool mmo = !sim_options.no_mmo;

    switch (get(command->in, 0x30, 16) >> 1) {
    case CAP_PAGE_GENERAL:
        set(page, 0x20, 1, 1); /* hca_cap_2 */
        set(page, 0x30, 16, vhca_id(command->call->context));
        set(page, 0x6b, 5, mmo ? LOG_MAX_MMO : 0); /* log_dma_mmo_max_size */
        set(page, 0x11a, 6, 11);                   /* log_max_klm_list_size */
        set(page, 0x122, 1, 1);                    /* qpc_extension */
        set(page, 0x1c3, 5, 30);                   /* log_max_msg */
        set(page, 0x748, 1, mmo);                  /* dma_mmo_qp */
        return STATUS_OK;
    case CAP_PAGE_GENERAL_2:
        set(page, 0xe0, 32, 0x100); /* cross_vhca_object_to_object_supported: key to key */
        set(page, 0x100, 64, 0x4);  /* allowed_object_for_other_vhca_access: keys */
        return STATUS_OK;
    default:
        return BAD_PARAMETER;
    }
}

static struct key *new_key(struct command *command, enum key_kind kind, struct object *pd,
                           unsigned part_count)
{
    struct key *key = object_create(command->call->context, OBJECT_KEY, sizeof(*key));

    if (!key)
        return NULL;
    object_use(&key->object, pd);
    key->kind = kind;
    key->parts = sim_allocate(part_count * sizeof(key->parts[0]));
    key->part_count = part_count;
    call_output_handle(command->call, MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE, &key->object);
    set(command->out, 0x40, 32, key->object.number);
    return key;
}

static enum status create_indirect_key(struct command *command)
{
    const uint8_t *in = command->in, *mkc = in + BODY / 8;
    struct object *pd = object_of(command->call->context, OBJECT_PD, get(mkc, 0x68, 24));
    unsigned mode = get(mkc, 0x3, 3) << 2 | get(mkc, 0x16, 2);
    uint64_t count = get(in, 0x300, 32), entity = UINT64_C(1) << get(mkc, 0x1db, 5);
    uint64_t length = get(mkc, 0xc0, 64), covered = 0;

    if (command->length < MKEY_LIST + count * SEGMENT)
        return BAD_INPUT_LENGTH;
    /* A key that belongs to no QP names QP 0xffffff. */
    if ((mode != MODE_KLM && mode != MODE_KSM) || count == 0 || count > get(mkc, 0x1a0, 32) ||
        get(mkc, 0x20, 24) != NUMBER_MASK || get(mkc, 0x1, 1) || !get(mkc, 0x15, 1))
        return BAD_PARAMETER;
    if (!pd)
        return BAD_RESOURCE;
    for (unsigned i = 0; i < count; i++)
        covered += mode == MODE_KSM ? entity : data_segment_at(in + MKEY_LIST + i * SEGMENT).length;
    if (length > covered)
        return BAD_PARAMETER;

    struct key *key = new_key(command, KEY_INDIRECT, pd, count);

    if (!key)
        return NO_RESOURCES;
    for (unsigned i = 0; i < count; i++) {
        key->parts[i] = data_segment_at(in + MKEY_LIST + i * SEGMENT);
        if (mode == MODE_KSM)
            key->parts[i].length = entity;
    }
    key->tag = get(mkc, 0x38, 8);
    key->iova = get(mkc, 0x80, 64);
    key->length = length;
    key->access = (get(mkc, 0x11, 1) ? IBV_ACCESS_REMOTE_ATOMIC : 0) |
                  (get(mkc, 0x12, 1) ? IBV_ACCESS_REMOTE_WRITE : 0) |
                  (get(mkc, 0x13, 1) ? IBV_ACCESS_REMOTE_READ : 0) |
                  (get(mkc, 0x14, 1) ? IBV_ACCESS_LOCAL_WRITE : 0);
    return STATUS_OK;
}

static enum status export_key(struct command *command)
{
    struct key *key = object_of(command->call->context, OBJECT_KEY, get(command->in, 0xa0, 32));

    if (get(command->in, 0x90, 16) != OBJECT_TYPE_MKEY)
        return BAD_PARAMETER;
    if (!key || key->kind != KEY_INDIRECT)
        return BAD_RESOURCE;
    key->exported = true;
    memcpy(key->token, command->in + 0x100 / 8, sizeof(key->token));
    return STATUS_OK;
}

static enum status create_alias(struct command *command)
{
    const struct context *context = command->call->context;
    const uint8_t *alias = command->in + BODY / 8;
    struct object *pd = object_of(context, OBJECT_PD, get(alias, 0x180, 32));
    const struct key *target = object_find(OBJECT_KEY, get(alias, 0x20, 32));

    if (get(command->in, 0x30, 16) != OBJECT_TYPE_MKEY || !get(command->in, 0x60, 1))
        return BAD_PARAMETER;
    if (!pd || !target || !target->exported ||
        vhca_id(target->object.context) != get(alias, 0, 16) ||
        adapter_image_guid(target->object.context->adapter) !=
            adapter_image_guid(context->adapter) ||
        memcmp(target->token, alias + 0x80 / 8, sizeof(target->token)) != 0)
        return BAD_RESOURCE;

    struct key *key = new_key(command, KEY_ALIAS, pd, 1);

    if (!key)
        return NO_RESOURCES;
    key->parts[0].key = key_value(target);
    return STATUS_OK;
}

static enum status enable_mmo(struct command *command, struct qp *qp)
{
    const uint8_t *in = command->in;

    if (qp->state != IBV_QPS_INIT)
        return BAD_QP_STATE;
    /* qpc_ext, and the mmo bit of the mask of optional parameters */
    if (sim_options.no_mmo || qp->type == QP_UD || !get(in, 0x40, 1) || get(in, 0x840, 64) != 8)
        return BAD_PARAMETER;
    qp->mmo = get(in, 0x882, 1);
    return STATUS_OK;
}

static enum status query_qp(struct command *command, const struct qp *qp)
{
    static const uint8_t states[] = {[IBV_QPS_INIT] = 1,
                                     [IBV_QPS_RTR] = 2,
                                     [IBV_QPS_RTS] = 3,
                                     [IBV_QPS_SQE] = 4,
                                     [IBV_QPS_ERR] = 6};
    uint8_t *qpc = command->out + 0xc0 / 8;

    set(qpc, 0, 4, states[qp->state]);
    set(qpc, 0x40, 3, qp->attr.path_mtu);
    set(qpc, 0x3c8, 24, requester_psn(qp));
    set(qpc, 0x4a8, 24, qp->inbound.psn);
    return STATUS_OK;
}

static enum status execute_on_qp(struct command *command, unsigned expected_opcode)
{
    struct qp *qp = call_object(command->call, MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE, OBJECT_QP);

    if (get(command->in, 0, 16) != expected_opcode)
        return BAD_OPCODE;
    if (!qp || qp->type == QP_DCT || qp->object.number != get(command->in, 0x48, 24))
        return BAD_RESOURCE;
    return expected_opcode == QUERY_QP ? query_qp(command, qp) : enable_mmo(command, qp);
}

static enum status execute(struct command *command, bool general, unsigned method)
{
    unsigned opcode = get(command->in, 0, 16);

    if (general && opcode == QUERY_HCA_CAP)
        return query_capabilities(command);
    if (general)
        return opcode == ALLOW_OTHER_VHCA_ACCESS ? export_key(command) : BAD_OPCODE;
    if (method != MLX5_IB_METHOD_DEVX_OBJ_CREATE)
        return execute_on_qp(command,
                             method == MLX5_IB_METHOD_DEVX_OBJ_QUERY ? QUERY_QP : INIT2INIT_QP);
    if (opcode == CREATE_MKEY)
        return create_indirect_key(command);
    return opcode == CREATE_GENERAL_OBJECT ? create_alias(command) : BAD_OPCODE;
}

int devx_ioctl(struct call *call)
{
    static struct command command;
    bool general = call->header->object_id == MLX5_IB_OBJECT_DEVX;
    unsigned method = call->header->method_id;
    /* Create, modify and query all number their attributes handle, input, output. */
    unsigned input = general ? MLX5_IB_ATTR_DEVX_OTHER_CMD_IN : MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN;

    if (sim_options.no_devx ||
        method > (general ? MLX5_IB_METHOD_DEVX_OTHER : MLX5_IB_METHOD_DEVX_OBJ_QUERY))
        return EPROTONOSUPPORT;
    if (!call->context->devx)
        return EINVAL;
    if (!general && method == MLX5_IB_METHOD_DEVX_OBJ_DESTROY) {
        struct key *key = call_object(call, MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE, OBJECT_KEY);

        return key && key->kind != KEY_REGION ? object_destroy(&key->object) : EINVAL;
    }
    command.call = call;
    command.length = call_input(call, input, command.in, sizeof(command.in));
    memset(command.out, 0, sizeof(command.out));
    command.out[0] = execute(&command, general, method);
    call_output(call, input + 1, command.out, sizeof(command.out));
    return command.out[0] == STATUS_OK ? 0 : EREMOTEIO;
}
