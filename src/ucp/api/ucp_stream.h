/* Streams: ordered bytes between two endpoints, without message boundaries. */
#ifndef UCP_API_UCP_STREAM_H
#define UCP_API_UCP_STREAM_H

#include <ucp/api/ucp_request.h>

#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);

/* End only when the buffer is full, instead of at the first whole element. */
typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = 0x1
} ucp_stream_recv_flags_t;

/* *length_p is set when the result is NULL. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length_p,
                                     const ucp_request_param_t *param);

/* ucp_request_check_status that also gives the length once the receive has ended. */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

/* Lends the next bytes in place. Returns their address, NULL if there are none, or an error. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length_p);
void ucp_stream_data_release(ucp_ep_h ep, void *data);

typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data; /* the endpoint's */
    unsigned flags;
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

/* Lists endpoints that have unread bytes. Returns how many, or a negative status. flags is 0. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *ready, size_t capacity,
                               unsigned flags);

#ifdef __cplusplus
}
#endif

#endif
