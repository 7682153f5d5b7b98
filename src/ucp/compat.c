/* UCP's older calls, which today's MPIs still import, in terms of the newer ones. */
#include "ucp/core.h"

#include <stdlib.h>

#define WITH_CALLBACK UCP_OP_ATTR_FIELD_CALLBACK
#define TYPED (UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS)

typedef void any_callback(void);

static const ucp_request_param_t plain;

/* See call_back in request.c for why an older callback can stand for a newer one. */
UCS_INLINE void fill(ucp_request_param_t *param, uint32_t mask, any_callback *callback,
                     ucp_datatype_t datatype, unsigned flags)
{
    param->op_attr_mask = mask;
    param->cb.send = (ucp_send_nbx_callback_t)callback;
    param->datatype = datatype;
    param->flags = flags;
}

static ucp_request_param_t with_callback(ucp_send_callback_t callback)
{
    ucp_request_param_t param;

    fill(&param, WITH_CALLBACK, (any_callback *)callback, 0, 0);
    return param;
}

/* The application learns of the end, and of any error, from its next flush. */
static ucs_status_t implicit(ucs_status_ptr_t result)
{
    if (UCS_PTR_IS_PTR(result))
        ucp_request_free(result);
    return UCS_PTR_STATUS(result);
}

/* Requests, workers and endpoints */

int ucp_request_is_completed(void *request)
{
    return ucp_request_check_status(request) != UCS_INPROGRESS;
}

ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info)
{
    const ucs_status_t status = ucp_request_check_status(request);

    if (status != UCS_INPROGRESS && ucp_request_of(request)->flags & UCP_REQUEST_REPORTS_TAG)
        return ucp_tag_recv_request_test(request, info);
    return status;
}

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address, size_t *length)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    const ucs_status_t status = ucp_worker_query(worker, &attr);

    *address = attr.address;
    *length = attr.address_length;
    return status;
}

ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode)
{
    const ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = mode == UCP_EP_CLOSE_MODE_FORCE ? UCP_EP_CLOSE_FLAG_FORCE : 0};

    return ucp_ep_close_nbx(ep, &param);
}

ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep)
{
    return ucp_ep_close_nbx(ep, &plain);
}

void ucp_ep_destroy(ucp_ep_h ep)
{
    struct ucp_worker *worker = ep->worker;

    ucp_request_wait(worker, ucp_disconnect_nb(ep));
}

ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t callback)
{
    const ucp_request_param_t param = with_callback(callback);

    (void)flags;
    return ucp_ep_flush_nbx(ep, &param);
}

ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags,
                                     ucp_send_callback_t callback)
{
    const ucp_request_param_t param = with_callback(callback);

    (void)flags;
    return ucp_worker_flush_nbx(worker, &param);
}

ucs_status_t ucp_ep_flush(ucp_ep_h ep)
{
    return ucp_request_wait(ep->worker, ucp_ep_flush_nbx(ep, &plain));
}

ucs_status_t ucp_worker_flush(ucp_worker_h worker)
{
    return ucp_request_wait(worker, ucp_worker_flush_nbx(worker, &plain));
}

/* Messages */

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag,
                                 ucp_send_callback_t callback)
{
    ucp_request_param_t param;

    fill(&param, TYPED, (any_callback *)callback, datatype, 0);
    return ucp_tag_send_nbx(ep, buffer, count, tag, &param);
}

ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t callback)
{
    ucp_request_param_t param;

    fill(&param, TYPED, (any_callback *)callback, datatype, 0);
    return ucp_tag_send_sync_nbx(ep, buffer, count, tag, &param);
}

ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, void *request)
{
    ucp_request_param_t param;

    fill(&param, TYPED | UCP_OP_ATTR_FIELD_REQUEST, NULL, datatype, 0);
    param.request = request;

    ucs_status_ptr_t result = ucp_tag_send_nbx(ep, buffer, count, tag, &param);

    return UCS_PTR_STATUS(result);
}

ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t mask,
                                 ucp_tag_recv_callback_t callback)
{
    ucp_request_param_t param;

    fill(&param, TYPED | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, (any_callback *)callback, datatype, 0);
    return ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &param);
}

ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t mask, void *request)
{
    ucp_request_param_t param;

    fill(&param, TYPED | UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, NULL, datatype,
         0);
    param.request = request;

    ucs_status_ptr_t result = ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &param);

    return UCS_PTR_IS_ERR(result) ? UCS_PTR_STATUS(result) : UCS_OK;
}

ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t callback)
{
    ucp_request_param_t param;

    fill(&param, TYPED | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, (any_callback *)callback, datatype, 0);
    return ucp_tag_msg_recv_nbx(worker, buffer, count, message, &param);
}

ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t callback,
                                unsigned flags)
{
    ucp_request_param_t param;

    fill(&param, TYPED, (any_callback *)callback, datatype,
         (flags & UCP_AM_SEND_FLAG_REPLY) | UCP_AM_SEND_FLAG_EAGER);
    return ucp_am_send_nbx(ep, id, NULL, 0, buffer, count, &param);
}

ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_send_callback_t callback,
                                    unsigned flags)
{
    ucp_request_param_t param;

    fill(&param, TYPED, (any_callback *)callback, datatype, flags);
    return ucp_stream_send_nbx(ep, buffer, count, &param);
}

ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t callback,
                                    size_t *length, unsigned flags)
{
    ucp_request_param_t param;

    fill(&param, TYPED, (any_callback *)callback, datatype, flags);
    return ucp_stream_recv_nbx(ep, buffer, count, length, &param);
}

/* Keys, put and get */

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **buffer, size_t *size)
{
    (void)context;
    return ucp_memh_pack(memh, &(ucp_memh_pack_params_t){0}, buffer, size);
}

void ucp_rkey_buffer_release(void *buffer)
{
    ucp_memh_buffer_release(buffer, NULL);
}

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                     ucp_rkey_h rkey)
{
    return ucp_request_wait(ep->worker, ucp_put_nbx(ep, buffer, length, address, rkey, &plain));
}

ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t address, ucp_rkey_h rkey)
{
    return ucp_request_wait(ep->worker, ucp_get_nbx(ep, buffer, length, address, rkey, &plain));
}

ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                         ucp_rkey_h rkey)
{
    return implicit(ucp_put_nbx(ep, buffer, length, address, rkey, &plain));
}

ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t address,
                         ucp_rkey_h rkey)
{
    return implicit(ucp_get_nbx(ep, buffer, length, address, rkey, &plain));
}

ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                            ucp_rkey_h rkey, ucp_send_callback_t callback)
{
    const ucp_request_param_t param = with_callback(callback);

    return ucp_put_nbx(ep, buffer, length, address, rkey, &param);
}

ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t address,
                            ucp_rkey_h rkey, ucp_send_callback_t callback)
{
    const ucp_request_param_t param = with_callback(callback);

    return ucp_get_nbx(ep, buffer, length, address, rkey, &param);
}

/* Atomics. A 4-byte operand is the low half of `value`, which little-endian machines put first. */

static ucs_status_ptr_t atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, uint64_t value, void *result,
                               size_t size, uint64_t address, ucp_rkey_h rkey,
                               ucp_send_callback_t callback)
{
    ucp_request_param_t param;

    fill(&param, TYPED | UCP_OP_ATTR_FIELD_REPLY_BUFFER, (any_callback *)callback,
         ucp_dt_make_contig(size), 0);
    param.reply_buffer = result;
    return ucp_atomic_op_nbx(ep, opcode, &value, 1, address, rkey, &param);
}

ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value, size_t size,
                             uint64_t address, ucp_rkey_h rkey)
{
    static const ucp_atomic_op_t newer[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR,
                                            UCP_ATOMIC_OP_XOR, UCP_ATOMIC_OP_LAST};

    return implicit(atomic(ep, newer[MIN((unsigned)opcode, UCP_ATOMIC_POST_OP_LAST)], value, NULL,
                           size, address, rkey, NULL));
}

/* The older opcodes that fetch have the same values as the newer ones. */
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value,
                                     void *result, size_t size, uint64_t address, ucp_rkey_h rkey,
                                     ucp_send_callback_t callback)
{
    return atomic(ep, (ucp_atomic_op_t)opcode, value, result, size, address, rkey, callback);
}

static ucs_status_t fetch(ucp_ep_h ep, ucp_atomic_op_t opcode, uint64_t value, void *result,
                          size_t size, uint64_t address, ucp_rkey_h rkey)
{
    return ucp_request_wait(ep->worker,
                            atomic(ep, opcode, value, result, size, address, rkey, NULL));
}

#define DEFINE_BLOCKING_ATOMICS(bits)                                                              \
    ucs_status_t ucp_atomic_add##bits(ucp_ep_h ep, uint##bits##_t add, uint64_t address,           \
                                      ucp_rkey_h rkey)                                             \
    {                                                                                              \
        return fetch(ep, UCP_ATOMIC_OP_ADD, add, NULL, sizeof(add), address, rkey);                \
    }                                                                                              \
    ucs_status_t ucp_atomic_fadd##bits(ucp_ep_h ep, uint##bits##_t add, uint64_t address,          \
                                       ucp_rkey_h rkey, uint##bits##_t *result)                    \
    {                                                                                              \
        return fetch(ep, UCP_ATOMIC_OP_ADD, add, result, sizeof(add), address, rkey);              \
    }                                                                                              \
    ucs_status_t ucp_atomic_swap##bits(ucp_ep_h ep, uint##bits##_t swap, uint64_t address,         \
                                       ucp_rkey_h rkey, uint##bits##_t *result)                    \
    {                                                                                              \
        return fetch(ep, UCP_ATOMIC_OP_SWAP, swap, result, sizeof(swap), address, rkey);           \
    }                                                                                              \
    ucs_status_t ucp_atomic_cswap##bits(ucp_ep_h ep, uint##bits##_t compare, uint##bits##_t swap,  \
                                        uint64_t address, ucp_rkey_h rkey, uint##bits##_t *result) \
    {                                                                                              \
        *result = swap;                                                                            \
        return fetch(ep, UCP_ATOMIC_OP_CSWAP, compare, result, sizeof(swap), address, rkey);       \
    }

DEFINE_BLOCKING_ATOMICS(32)
DEFINE_BLOCKING_ATOMICS(64)
