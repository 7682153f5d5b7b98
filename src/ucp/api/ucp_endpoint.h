/* Endpoints: opening, asking about, flushing and closing. */
#ifndef UCP_API_UCP_ENDPOINT_H
#define UCP_API_UCP_ENDPOINT_H

#include <ucp/api/ucp_request.h>

#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    UCP_ERR_HANDLING_MODE_NONE,    /* the program does not expect peers to fail */
    UCP_ERR_HANDLING_MODE_PEER,    /* when one does, its requests end and the handler runs */
    UCP_ERR_HANDLING_MODE_FAILOVER /* likewise, once no other path to it is left */
} ucp_err_handling_mode_t;

/* After this call the endpoint is good only for closing. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
} ucp_err_handler_t;

enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 0x1, /* goes with sockaddr */
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 0x2,   /* to our own worker: pair up with a second endpoint */
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 0x4 /* tell the listener our worker's client_id */
};

/* Name the peer by exactly one of address, sockaddr and conn_request. */
typedef struct ucp_ep_params {
    uint64_t field_mask;
    const ucp_address_t *address; /* not needed after ucp_ep_create returns */
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data; /* one value with err_handler.arg; if both are given, this wins */
    unsigned flags;
    ucs_sock_addr_t sockaddr;        /* of a listener */
    ucp_conn_request_h conn_request; /* accepts that client */
    const char *name;
    ucs_sock_addr_t local_sockaddr; /* to connect from */
} ucp_ep_params_t;

enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 0x001,
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 0x002,
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 0x004,
    UCP_EP_PARAM_FIELD_USER_DATA = 0x008,
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 0x010,
    UCP_EP_PARAM_FIELD_FLAGS = 0x020,
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 0x040,
    UCP_EP_PARAM_FIELD_NAME = 0x080,
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 0x100
};

/* Does not wait for the peer. Operations may be issued at once. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

/* Ends when the puts, gets and atomics issued so far are complete on both sides. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* Cancel what is outstanding instead of flushing it. */
typedef enum {
    UCP_EP_CLOSE_FLAG_FORCE = 0x1
} ucp_ep_close_flags_t;

/* The handle is void from this call on. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

typedef struct {
    const char *transport_name; /* both strings are the library's */
    const char *device_name;
} ucp_transport_entry_t;

typedef struct {
    ucp_transport_entry_t *entries; /* the caller's array */
    unsigned num_entries;           /* in: its capacity; out: how many were filled */
    size_t entry_size;              /* in: sizeof(ucp_transport_entry_t) */
} ucp_transports_t;

typedef struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local_sockaddr; /* these two exist only if a listener was involved */
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t transports;
    void *user_data;
} ucp_ep_attr_t;

enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = 0x01,
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 0x02,
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 0x04,
    UCP_EP_ATTR_FIELD_TRANSPORTS = 0x08,
    UCP_EP_ATTR_FIELD_USER_DATA = 0x10
};

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

typedef struct {
    uint64_t field_mask;
    size_t message_size;
} ucp_ep_evaluate_perf_param_t;

typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 0x1
} ucp_ep_perf_param_field_t;

typedef struct {
    uint64_t field_mask;
    double estimated_time; /* seconds */
} ucp_ep_evaluate_perf_attr_t;

typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 0x1
} ucp_ep_perf_attr_field_t;

/* How long one message would take, by the transport's nominal figures. Sends nothing. */
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

#ifdef __cplusplus
}
#endif

#endif
