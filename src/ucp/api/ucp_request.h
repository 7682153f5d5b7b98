/* Requests, and the options that every _nbx call takes. */
#ifndef UCP_API_UCP_REQUEST_H
#define UCP_API_UCP_REQUEST_H

#include <ucp/api/ucp_def.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    uint32_t op_attr_mask; /* ucp_op_attr_t bits */
    uint32_t flags;        /* particular to the call */
    void *request;         /* caller's storage: the END of ucp_context_attr_t.request_size bytes */
    union {
        ucp_send_nbx_callback_t send; /* also puts, gets, atomics, flushes and closes */
        ucp_tag_recv_nbx_callback_t recv;
        ucp_stream_recv_nbx_callback_t recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t datatype; /* bytes if absent */
    void *user_data;         /* for cb */
    void *reply_buffer;      /* makes an atomic fetch the old value */
    ucs_memory_type_t memory_type;
    union {
        size_t *length;
        ucp_tag_recv_info_t *tag_info;
    } recv_info;    /* filled in by a receive that returns NULL */
    ucp_mem_h memh; /* hint: the region that holds the buffer */

    /* The far side of a scatter-gather put or get. */
    ucp_datatype_t remote_datatype;
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

typedef enum {
    UCP_OP_ATTR_FIELD_REQUEST = 0x001,
    UCP_OP_ATTR_FIELD_CALLBACK = 0x002,
    UCP_OP_ATTR_FIELD_USER_DATA = 0x004,
    UCP_OP_ATTR_FIELD_DATATYPE = 0x008,
    UCP_OP_ATTR_FIELD_FLAGS = 0x010,
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = 0x020,
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = 0x040,
    UCP_OP_ATTR_FIELD_RECV_INFO = 0x080,
    UCP_OP_ATTR_FIELD_MEMH = 0x100,
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 0x200,
    UCP_OP_ATTR_FIELD_REMOTE = 0x400,
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = 0x800,

    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 0x10000,    /* return a request even when done at once */
    UCP_OP_ATTR_FLAG_FAST_CMPL = 0x20000,      /* hint: the caller is about to wait for it */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 0x40000, /* done at once, or UCS_ERR_NO_RESOURCE */
    UCP_OP_ATTR_FLAG_MULTI_SEND = 0x80000      /* hint: more sends follow */
} ucp_op_attr_t;

/* UCS_INPROGRESS until the request ends, then its result. Makes no progress. */
ucs_status_t ucp_request_check_status(void *request);

/* Ends a receive that nothing has matched yet with UCS_ERR_CANCELED. Others carry on. Either way
 * the request has still to be freed. */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* If the operation is still under way it will finish, but without its callback. */
void ucp_request_free(void *request);

typedef struct {
    uint64_t field_mask;
    char *debug_string; /* the caller's buffer, for a line about the operation */
    size_t debug_string_size;
    ucs_status_t status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 0x1,
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 0x2,
    UCP_REQUEST_ATTR_FIELD_STATUS = 0x4,
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 0x8
} ucp_req_attr_field;

ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

#ifdef __cplusplus
}
#endif

#endif
