/* Active messages: a header and data that run a handler at the peer, chosen by number. */
#ifndef UCP_API_UCP_AM_H
#define UCP_API_UCP_AM_H

#include <ucp/api/ucp_request.h>

#ifdef __cplusplus
extern "C" {
#endif

enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = 0x1,       /* give the handler an endpoint back to us */
    UCP_AM_SEND_FLAG_EAGER = 0x2,       /* the data travels with the header, whatever its size */
    UCP_AM_SEND_FLAG_RNDV = 0x4,        /* the data waits until the handler asks for it */
    UCP_AM_SEND_FLAG_COPY_HEADER = 0x8, /* the header may be reused as soon as the call returns */
    UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY
};

/* The header may be as long as ucp_worker_attr_t.max_am_header. */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count,
                                 const ucp_request_param_t *param);

typedef enum {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 0x00001,
    UCP_AM_RECV_ATTR_FLAG_DATA = 0x10000, /* `data` holds the bytes and may be kept */
    UCP_AM_RECV_ATTR_FLAG_RNDV = 0x20000  /* `data` is only a ticket for ucp_am_recv_data_nbx */
} ucp_am_recv_attr_t;

typedef struct ucp_am_recv_param {
    uint64_t recv_attr; /* ucp_am_recv_attr_t bits */
    ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

/* Runs inside ucp_worker_progress. Return UCS_OK when done with `data`, or, under one of the two
 * flags above, UCS_INPROGRESS to keep it. The header is never kept. */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length,
                                               const ucp_am_recv_param_t *param);

enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = 0x1,      /* one call per message */
    UCP_AM_FLAG_PERSISTENT_DATA = 0x2 /* eager data can always be kept */
};

typedef struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned id;               /* up to 65535 */
    uint32_t flags;            /* enum ucp_am_cb_flags */
    ucp_am_recv_callback_t cb; /* NULL removes the handler */
    void *arg;
} ucp_am_handler_param_t;

enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = 0x1,
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 0x2,
    UCP_AM_HANDLER_PARAM_FIELD_CB = 0x4,
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 0x8
};

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

/* Brings a handler's `data` into buffer, and uses it up. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data, void *buffer, size_t count,
                                      const ucp_request_param_t *param);

/* Gives back `data` that a handler kept and that will not be received. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

#ifdef __cplusplus
}
#endif

#endif
