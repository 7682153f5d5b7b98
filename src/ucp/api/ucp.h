/* The UCP interface as Weft offers it. Programs include this header alone.
 *
 * Two rules hold throughout:
 * - A structure that starts with a mask is read, or filled in, only where its mask has the bit.
 * - A call that returns ucs_status_ptr_t gives NULL when it is already done, an error
 *   (UCS_PTR_IS_ERR), or a request that ends during ucp_worker_progress and is then freed with
 *   ucp_request_free. Until it ends, its buffers belong to the library. */
#ifndef UCP_API_UCP_H
#define UCP_API_UCP_H

#include <ucp/api/ucp_am.h>
#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_context.h>
#include <ucp/api/ucp_datatype.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_endpoint.h>
#include <ucp/api/ucp_listener.h>
#include <ucp/api/ucp_memory.h>
#include <ucp/api/ucp_request.h>
#include <ucp/api/ucp_rma.h>
#include <ucp/api/ucp_stream.h>
#include <ucp/api/ucp_tag.h>
#include <ucp/api/ucp_version.h>
#include <ucp/api/ucp_worker.h>

#endif
