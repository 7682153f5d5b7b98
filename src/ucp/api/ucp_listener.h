/* The server's side of connecting by IP address and port. */
#ifndef UCP_API_UCP_LISTENER_H
#define UCP_API_UCP_LISTENER_H

#include <ucp/api/ucp_def.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Answer, now or later, with ucp_ep_create or ucp_listener_reject. */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h client, void *arg);

typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/* The older way: every client is accepted, and its endpoint handed over. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
} ucp_listener_accept_handler_t;

/* Give sockaddr and one of the handlers. */
typedef struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr; /* port 0 takes a free one */
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 0x1,
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 0x2,
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 0x4
};

/* UCS_ERR_BUSY if the port is taken. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

/* Endpoints that it accepted live on. */
void ucp_listener_destroy(ucp_listener_h listener);

typedef struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr; /* with the port that was really bound */
} ucp_listener_attr_t;

enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 0x1
};

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

typedef struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
} ucp_conn_request_attr_t;

enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 0x1,
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 0x2
};

ucs_status_t ucp_conn_request_query(ucp_conn_request_h client, ucp_conn_request_attr_t *attr);

/* The client's endpoint fails with UCS_ERR_REJECTED. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h client);

#ifdef __cplusplus
}
#endif

#endif
