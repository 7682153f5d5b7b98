/* The calls that came before the _nbx family. MPI libraries still use many of them. */
#ifndef UCP_API_UCP_COMPAT_H
#define UCP_API_UCP_COMPAT_H

#include <ucp/api/ucp_endpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Requests */

/* A request that belongs to no operation yet; NULL when memory runs out. */
void *ucp_request_alloc(ucp_worker_h worker);
int ucp_request_is_completed(void *request);
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);

/* Unlike after ucp_request_free, a pending operation still runs its callback. */
void ucp_request_release(void *request);

/* Workers and endpoints */

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p,
                                    size_t *length_p);

/* Changes the error handler or the user data. */
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE,
    UCP_EP_CLOSE_MODE_FLUSH
};

ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode);

/* Flushing closes: the first returns a request, the second waits. */
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);
void ucp_ep_destroy(ucp_ep_h ep);

ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t done);
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t done);

/* These two wait. */
ucs_status_t ucp_ep_flush(ucp_ep_h ep);
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

/* Tags. The _nb receives always return a request. */

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t type,
                                 ucp_tag_t tag, ucp_send_callback_t done);
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t type, ucp_tag_t tag, ucp_send_callback_t done);
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t type, ucp_tag_t tag, ucp_tag_t mask,
                                 ucp_tag_recv_callback_t done);
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t type, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t done);

/* With the caller's storage, as in ucp_request_param_t.request. Poll it after UCS_INPROGRESS. */
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t type,
                              ucp_tag_t tag, void *request);
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t type,
                              ucp_tag_t tag, ucp_tag_t mask, void *request);

/* Streams */

ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                    ucp_datatype_t type, ucp_send_callback_t done, unsigned flags);
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count, ucp_datatype_t type,
                                    ucp_stream_recv_callback_t done, size_t *length_p,
                                    unsigned flags);

/* Active messages without header or rendezvous */

/* The handler may keep the data by returning UCS_INPROGRESS. */
enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = 0x1
};

typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                          unsigned flags);

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t handler,
                                       void *arg, uint32_t flags);
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t type, ucp_send_callback_t done, unsigned flags);

/* Keys */

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **packed_p,
                           size_t *length_p);
void ucp_rkey_buffer_release(void *packed);

/* Puts and gets. The plain ones wait until the buffer is free, or filled. So have the _nbi ones if
 * they return UCS_OK; after UCS_INPROGRESS it takes a flush. */

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote,
                     ucp_rkey_h rkey);
ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote, ucp_rkey_h rkey);
ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote,
                         ucp_rkey_h rkey);
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote,
                         ucp_rkey_h rkey);
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote,
                            ucp_rkey_h rkey, ucp_send_callback_t done);
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote,
                            ucp_rkey_h rkey, ucp_send_callback_t done);

/* Atomics. size is 4 or 8. */

typedef enum {
    UCP_ATOMIC_POST_OP_ADD,
    UCP_ATOMIC_POST_OP_AND,
    UCP_ATOMIC_POST_OP_OR,
    UCP_ATOMIC_POST_OP_XOR,
    UCP_ATOMIC_POST_OP_LAST
} ucp_atomic_post_op_t;

/* Has taken effect after a flush. */
ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t op, uint64_t operand, size_t size,
                             uint64_t remote, ucp_rkey_h rkey);

typedef enum {
    UCP_ATOMIC_FETCH_OP_FADD,
    UCP_ATOMIC_FETCH_OP_SWAP,
    UCP_ATOMIC_FETCH_OP_CSWAP, /* compares with the operand; *old brings the new value in */
    UCP_ATOMIC_FETCH_OP_FAND,
    UCP_ATOMIC_FETCH_OP_FOR,
    UCP_ATOMIC_FETCH_OP_FXOR,
    UCP_ATOMIC_FETCH_OP_LAST
} ucp_atomic_fetch_op_t;

ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t op, uint64_t operand,
                                     void *old, size_t size, uint64_t remote, ucp_rkey_h rkey,
                                     ucp_send_callback_t done);

/* Like ucp_atomic_post. */
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t operand, uint64_t remote, ucp_rkey_h rkey);
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t operand, uint64_t remote, ucp_rkey_h rkey);

/* These wait for the old value. */
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t operand, uint64_t remote, ucp_rkey_h rkey,
                               uint32_t *old);
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t operand, uint64_t remote, ucp_rkey_h rkey,
                               uint64_t *old);
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t value, uint64_t remote, ucp_rkey_h rkey,
                               uint32_t *old);
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t value, uint64_t remote, ucp_rkey_h rkey,
                               uint64_t *old);
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t expected, uint32_t value, uint64_t remote,
                                ucp_rkey_h rkey, uint32_t *old);
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t expected, uint64_t value, uint64_t remote,
                                ucp_rkey_h rkey, uint64_t *old);

#ifdef __cplusplus
}
#endif

#endif
