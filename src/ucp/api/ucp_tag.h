/* Tagged messages. A receive takes the oldest message whose tag equals its own under its mask. */
#ifndef UCP_API_UCP_TAG_H
#define UCP_API_UCP_TAG_H

#include <ucp/api/ucp_request.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Ends when the buffer may be reused. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);

/* Ends only after a receive has matched it. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param);

/* From any peer. A longer message ends it with UCS_ERR_MESSAGE_TRUNCATED. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t mask, const ucp_request_param_t *param);

/* ucp_request_check_status that also fills in info once the receive has ended. */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

/* Looks among the messages that have arrived, without making progress; NULL if none fits. With
 * `claim` no receive can match the message any more, and it must go to ucp_tag_msg_recv_nbx. */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t mask, int claim,
                                   ucp_tag_recv_info_t *info);

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);

#ifdef __cplusplus
}
#endif

#endif
