/* The handles, scalars and callbacks on which the other UCP headers build. */
#ifndef UCP_API_UCP_DEF_H
#define UCP_API_UCP_DEF_H

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>

/* Opaque objects. */
typedef struct ucp_config ucp_config_t;              /* settings for a new context */
typedef struct ucp_context *ucp_context_h;           /* owns workers and mapped memory */
typedef struct ucp_worker *ucp_worker_h;             /* one address, one progress loop */
typedef struct ucp_address ucp_address_t;            /* bytes that name a worker anywhere */
typedef struct ucp_ep *ucp_ep_h;                     /* from one worker to another */
typedef struct ucp_listener *ucp_listener_h;         /* a port that takes connections */
typedef struct ucp_conn_request *ucp_conn_request_h; /* a client awaiting yes or no */
typedef struct ucp_mem *ucp_mem_h;                   /* a mapped region of ours */
typedef struct ucp_rkey *ucp_rkey_h;                 /* the right to use a peer's region */
typedef struct ucp_recv_desc *ucp_tag_message_h;     /* a message claimed by a probe */

typedef uint64_t ucp_tag_t;
typedef uint64_t ucp_datatype_t;

/* Room for the name of a context, worker or endpoint, with its terminator. */
#define UCP_ENTITY_NAME_MAX 32

#define UCP_RKEY_INVALID NULL
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX

/* What a tagged receive or a probe found. */
typedef struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length; /* in bytes, as sent, even if truncated */
} ucp_tag_recv_info_t;

/* Prepare and dispose of the caller's area in a request: once per pooled object, not per use. */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* Completion of the _nbx calls. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *info, void *user_data);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);

/* Completion of the older _nb calls. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status,
                                        ucp_tag_recv_info_t *info);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

#endif
