/* One-sided access. `remote` is an address in the peer's process, inside the key's region. */
#ifndef UCP_API_UCP_RMA_H
#define UCP_API_UCP_RMA_H

#include <ucp/api/ucp_request.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Ends when the buffer may be reused. Only a flush tells that the data has landed. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

typedef enum {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP, /* if the target equals the operand, store what reply_buffer holds */
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST
} ucp_atomic_op_t;

/* On one aligned word: count is 1, and param gives a contiguous datatype of 4 or 8 bytes. The old
 * value goes to param's reply_buffer, which the two swaps require. */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t op, const void *operand,
                                   size_t count, uint64_t remote, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

#ifdef __cplusplus
}
#endif

#endif
