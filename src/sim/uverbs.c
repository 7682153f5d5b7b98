/* The kernel's ioctl interface: attributes, dispatch, and the commands of the simpler objects.
 *
 * Every classic command arrives through the INVOKE_WRITE method. To the newer methods we answer
 * EPROTONOSUPPORT, on which libibverbs falls back to the classic command. */
#include "sim/sim.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_cmds.h>

enum {
    MAX_ATTRIBUTES = 32
};

struct ib_uverbs_attr *call_attribute(const struct call *call, unsigned id)
{
    for (unsigned i = 0; i < call->header->num_attrs; i++)
        if (call->header->attrs[i].attr_id == id)
            return &call->header->attrs[i];
    return NULL;
}

/* Fills the buffer, with zeros where the input is shorter. Returns the length that was read. */
size_t call_input(const struct call *call, unsigned id, void *buffer, size_t size)
{
    const struct ib_uverbs_attr *attribute = call_attribute(call, id);
    size_t length = attribute ? MIN(attribute->len, size) : 0;

    memset(buffer, 0, size);
    if (length == 0)
        return 0;
    if (attribute->len <= sizeof(attribute->data))
        memcpy(buffer, &attribute->data, length);
    else if (!dma(call->context, DMA_READ, attribute->data, buffer, length))
        return 0;
    return length;
}

/* For commands whose classic form is a response pointer, then the extended form's first fields. */
void call_input_either(const struct call *call, bool extended, void *command, size_t size)
{
    uint8_t bytes[sizeof(uint64_t) + size];

    call_input(call, UVERBS_ATTR_CORE_IN, bytes, sizeof(bytes));
    memcpy(command, bytes + (extended ? 0 : sizeof(uint64_t)), size);
}

static void store(struct call *call, uint64_t address, const void *data, size_t length)
{
    struct sim_reply *reply = call->reply;
    struct sim_output output = {.address = address, .length = length};

    if (reply->length + sizeof(output) + length > sizeof(reply->outputs))
        return;
    memcpy(reply->outputs + reply->length, &output, sizeof(output));
    memcpy(reply->outputs + reply->length + sizeof(output), data, length);
    reply->length += sizeof(output) + length;
}

static void store_attribute(struct call *call, const struct ib_uverbs_attr *attribute)
{
    store(call, call->address + ((const char *)attribute - (const char *)call->header), attribute,
          sizeof(*attribute));
}

/* Stores as much as the caller has room for. */
void call_output(struct call *call, unsigned id, const void *data, size_t size)
{
    struct ib_uverbs_attr *attribute = call_attribute(call, id);

    if (!attribute)
        return;
    store(call, attribute->data, data, MIN(attribute->len, size));
    attribute->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    store_attribute(call, attribute);
}

void call_output_handle(struct call *call, unsigned id, const struct object *object)
{
    struct ib_uverbs_attr *attribute = call_attribute(call, id);

    if (!attribute)
        return;
    attribute->data = object->number;
    store_attribute(call, attribute);
}

void *call_object(const struct call *call, unsigned id, enum object_type type)
{
    const struct ib_uverbs_attr *attribute = call_attribute(call, id);

    return attribute ? object_of(call->context, type, attribute->data) : NULL;
}

/* Hands over an event pipe, in the response's first field. Returns the engine's end, or -1. */
int call_output_pipe(struct call *call)
{
    const struct ib_uverbs_attr *response = call_attribute(call, UVERBS_ATTR_CORE_OUT);
    int pipe = response ? event_pipe(&call->fd) : -1;

    if (pipe >= 0)
        call->reply->fd_address = response->data;
    return pipe;
}

static int allocate_pd(struct call *call)
{
    struct object *pd = object_create(call->context, OBJECT_PD, sizeof(*pd));

    if (!pd)
        return ENOMEM;
    call_output(call, UVERBS_ATTR_CORE_OUT, &pd->number, sizeof(pd->number));
    call_output(call, UVERBS_ATTR_UHW_OUT, &pd->number, sizeof(pd->number));
    return 0;
}

static int register_region(struct call *call)
{
    struct ib_uverbs_reg_mr in;

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));

    struct object *pd = object_of(call->context, OBJECT_PD, in.pd_handle);
    bool remote_writes = in.access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);

    if (in.access_flags & IBV_ACCESS_ON_DEMAND)
        return EOPNOTSUPP;
    if (!pd || in.length == 0 || in.start + in.length < in.start ||
        (in.start - in.hca_va) % getpagesize() != 0 ||
        (remote_writes && !(in.access_flags & IBV_ACCESS_LOCAL_WRITE)))
        return EINVAL;

    struct key *key = object_create(call->context, OBJECT_KEY, sizeof(*key));

    if (!key || object_pin(&key->object, in.start, in.length) != 0)
        return ENOMEM;
    object_use(&key->object, pd);
    key->tag = ++fabric.counters[COUNT_REGISTRATIONS];
    key->access = in.access_flags;
    key->address = in.start;
    key->iova = in.hca_va;
    key->length = in.length;

    struct ib_uverbs_reg_mr_resp out = {
        .mr_handle = key->object.number, .lkey = key_value(key), .rkey = key_value(key)};

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    return 0;
}

static uint32_t round_up_to_power_of_two(uint32_t value)
{
    return value <= 1 ? 1 : 2U << (31 - __builtin_clz(value - 1));
}

static int create_srq(struct call *call, bool extended)
{
    struct ib_uverbs_create_srq in;
    struct mlx5_ib_create_srq driver;

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));
    call_input(call, UVERBS_ATTR_UHW_IN, &driver, sizeof(driver));
    if (extended) {
        struct ib_uverbs_create_xsrq more;

        call_input(call, UVERBS_ATTR_CORE_IN, &more, sizeof(more));
        if (more.srq_type != IBV_SRQT_BASIC)
            return EOPNOTSUPP;
        in.pd_handle = more.pd_handle;
        in.max_wr = more.max_wr;
        in.max_sge = more.max_sge;
    }

    struct object *pd = object_of(call->context, OBJECT_PD, in.pd_handle);

    if (!pd || in.max_wr >= MAX_QUEUE || in.max_sge >= MAX_SEGMENTS)
        return EINVAL;

    struct srq *srq = object_create(call->context, OBJECT_SRQ, sizeof(*srq));
    struct receive_queue queue = {.ring = driver.buf_addr,
                                  .record = driver.db_addr,
                                  .size = round_up_to_power_of_two(in.max_wr + 1),
                                  .stride =
                                      round_up_to_power_of_two(SEGMENT * (1 + MAX(in.max_sge, 1)))};

    if (!srq || object_pin(&srq->object, queue.ring, queue.size * queue.stride) != 0)
        return ENOMEM;
    object_use(&srq->object, pd);
    srq->object.user_handle = in.user_handle;
    srq->queue = queue;
    srq->max_sge = in.max_sge;

    struct ib_uverbs_create_srq_resp out = {.srq_handle = srq->object.number,
                                            .max_wr = queue.size - 1,
                                            .max_sge = in.max_sge,
                                            .srqn = srq->object.number};
    struct mlx5_ib_create_srq_resp driver_out = {.srqn = srq->object.number};

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    call_output(call, UVERBS_ATTR_UHW_OUT, &driver_out, sizeof(driver_out));
    return 0;
}

static int modify_srq(struct call *call)
{
    struct ib_uverbs_modify_srq in;

    call_input(call, UVERBS_ATTR_CORE_IN, &in, sizeof(in));

    struct srq *srq = object_of(call->context, OBJECT_SRQ, in.srq_handle);

    if (!srq || in.attr_mask != IBV_SRQ_LIMIT || in.srq_limit >= srq->queue.size)
        return EINVAL;
    srq->limit = in.srq_limit;
    return 0;
}

/* The object of a command that holds only a handle, after a response pointer if it has one. */
static void *named_object(const struct call *call, enum object_type type, bool has_response)
{
    uint32_t words[3];

    call_input(call, UVERBS_ATTR_CORE_IN, words, sizeof(words));
    return object_of(call->context, type, words[has_response ? 2 : 0]);
}

static int query_srq(struct call *call)
{
    const struct srq *srq = named_object(call, OBJECT_SRQ, true);

    if (!srq)
        return EINVAL;

    struct ib_uverbs_query_srq_resp out = {
        .max_wr = srq->queue.size - 1, .max_sge = srq->max_sge, .srq_limit = srq->limit};

    call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    return 0;
}

static int destroy(struct object *object)
{
    return object ? object_destroy(object) : EINVAL;
}

/* Answers with the number of events that the program has read. */
static int destroy_queue(struct call *call, enum object_type type)
{
    struct object *object = named_object(call, type, true);

    if (!object || object->users)
        return object ? EBUSY : EINVAL;
    if (object->async_events)
        object->async_events -=
            event_retract(call->context->async_pipe, sizeof(struct ib_uverbs_async_event_desc),
                          object->user_handle);
    if (type == OBJECT_CQ) {
        struct cq *cq = (struct cq *)object;
        struct ib_uverbs_destroy_cq_resp out = {cq->events, object->async_events};

        if (cq->events)
            out.comp_events_reported -= event_retract(
                cq->channel->pipe, sizeof(struct ib_uverbs_comp_event_desc), object->user_handle);
        call_output(call, UVERBS_ATTR_CORE_OUT, &out, sizeof(out));
    } else {
        call_output(call, UVERBS_ATTR_CORE_OUT, &object->async_events, sizeof(uint32_t));
    }
    return object_destroy(object);
}

static int invoke_write(struct call *call)
{
    const struct ib_uverbs_attr *command = call_attribute(call, UVERBS_ATTR_WRITE_CMD);

    if (!command)
        return EINVAL;

    bool extended = command->data & IB_USER_VERBS_CMD_FLAG_EXTENDED;

    switch (command->data & IB_USER_VERBS_CMD_COMMAND_MASK) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
        return device_get_context(call);
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        /* With no room for the answer, this is how libibverbs probes for the method. */
        return call_attribute(call, UVERBS_ATTR_CORE_OUT) ? device_query(call) : ENOSPC;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        return device_query_port(call);
    case IB_USER_VERBS_CMD_ALLOC_PD:
        return allocate_pd(call);
    case IB_USER_VERBS_CMD_DEALLOC_PD:
        return destroy(named_object(call, OBJECT_PD, false));
    case IB_USER_VERBS_CMD_CREATE_AH:
        return device_create_ah(call);
    case IB_USER_VERBS_CMD_DESTROY_AH:
        return destroy(named_object(call, OBJECT_AH, false));
    case IB_USER_VERBS_CMD_REG_MR:
        return register_region(call);
    case IB_USER_VERBS_CMD_DEREG_MR:
        return destroy(named_object(call, OBJECT_KEY, false));
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        return cq_create_channel(call);
    case IB_USER_VERBS_CMD_CREATE_CQ:
        return cq_create(call, extended);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        return destroy_queue(call, OBJECT_CQ);
    case IB_USER_VERBS_CMD_CREATE_SRQ:
        return create_srq(call, false);
    case IB_USER_VERBS_CMD_CREATE_XSRQ:
        return create_srq(call, true);
    case IB_USER_VERBS_CMD_MODIFY_SRQ:
        return modify_srq(call);
    case IB_USER_VERBS_CMD_QUERY_SRQ:
        return query_srq(call);
    case IB_USER_VERBS_CMD_DESTROY_SRQ:
        return destroy_queue(call, OBJECT_SRQ);
    case IB_USER_VERBS_CMD_CREATE_QP:
        return qp_create(call, extended);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        return qp_modify(call);
    case IB_USER_VERBS_CMD_QUERY_QP:
        return qp_query(call);
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return destroy_queue(call, OBJECT_QP);
    default:
        return EOPNOTSUPP;
    }
}

int uverbs_ioctl(struct call *call)
{
    static union {
        struct ib_uverbs_ioctl_hdr header;
        uint8_t bytes[sizeof(struct ib_uverbs_ioctl_hdr) +
                      MAX_ATTRIBUTES * sizeof(struct ib_uverbs_attr)];
    } copy;
    struct ib_uverbs_ioctl_hdr *header = call->header = &copy.header;

    if (!dma(call->context, DMA_READ, call->address, header, sizeof(*header)))
        return EFAULT;
    if (header->num_attrs > MAX_ATTRIBUTES)
        return EINVAL;
    if (!dma(call->context, DMA_READ, call->address + sizeof(*header), header->attrs,
             header->num_attrs * sizeof(header->attrs[0])))
        return EFAULT;

    switch (header->object_id) {
    case UVERBS_OBJECT_DEVICE:
        return header->method_id == UVERBS_METHOD_INVOKE_WRITE ? invoke_write(call)
                                                               : EPROTONOSUPPORT;
    case MLX5_IB_OBJECT_UAR:
        if (header->method_id == MLX5_IB_METHOD_UAR_OBJ_ALLOC)
            return uar_create(call);
        return destroy(call_object(call, MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, OBJECT_UAR));
    case MLX5_IB_OBJECT_DEVX:
    case MLX5_IB_OBJECT_DEVX_OBJ:
        return devx_ioctl(call);
    default:
        return EPROTONOSUPPORT;
    }
}
