/* How calls report their outcome. */
#ifndef UCS_TYPE_STATUS_H
#define UCS_TYPE_STATUS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One byte wide. Errors are negative. */
typedef enum __attribute__((packed)) {
    UCS_INPROGRESS = 1, /* started; it ends during a later progress call */
    UCS_OK = 0,
    UCS_ERR_NO_MESSAGE = -1,
    UCS_ERR_NO_RESOURCE = -2, /* full for now: progress, then try again */
    UCS_ERR_IO_ERROR = -3,
    UCS_ERR_NO_MEMORY = -4,
    UCS_ERR_INVALID_PARAM = -5,
    UCS_ERR_UNREACHABLE = -6,
    UCS_ERR_INVALID_ADDR = -7,
    UCS_ERR_NOT_IMPLEMENTED = -8,
    UCS_ERR_MESSAGE_TRUNCATED = -9, /* the receive buffer was too short */
    UCS_ERR_NO_PROGRESS = -10,
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    UCS_ERR_NO_ELEM = -12,
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    UCS_ERR_NO_DEVICE = -14,
    UCS_ERR_BUSY = -15,
    UCS_ERR_CANCELED = -16,
    UCS_ERR_SHMEM_SEGMENT = -17,
    UCS_ERR_ALREADY_EXISTS = -18,
    UCS_ERR_OUT_OF_RANGE = -19,
    UCS_ERR_TIMED_OUT = -20,
    UCS_ERR_EXCEEDS_LIMIT = -21,
    UCS_ERR_UNSUPPORTED = -22,
    UCS_ERR_REJECTED = -23, /* the listener's owner turned the connection down */
    UCS_ERR_NOT_CONNECTED = -24,
    UCS_ERR_CONNECTION_RESET = -25,

    /* Two ranges, for the macros below. */
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    UCS_ERR_LAST_LINK_FAILURE = -59,
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,

    UCS_ERR_LAST = -100
} ucs_status_t;

#define UCS_STATUS_IS_ERR(status) ((status) < UCS_OK)
#define UCS_IS_LINK_ERROR(status)                                                                  \
    (UCS_ERR_LAST_LINK_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status)                                                              \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

/* The result of a non-blocking call: NULL (done), an error in a pointer's clothing, or a request.
 */
typedef void *ucs_status_ptr_t;

#define UCS_STATUS_PTR(status) ((ucs_status_ptr_t)(intptr_t)(status))
#define UCS_PTR_RAW_STATUS(result) ((ucs_status_t)(intptr_t)(result))
#define UCS_PTR_IS_ERR(result) ((uintptr_t)(result) >= (uintptr_t)UCS_ERR_LAST)
/* NULL wraps round to the top, so that one comparison excludes it along with the errors. */
#define UCS_PTR_IS_PTR(result) ((uintptr_t)(result)-1 < (uintptr_t)UCS_ERR_LAST - 1)
#define UCS_PTR_STATUS(result)                                                                     \
    (UCS_PTR_IS_PTR(result) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(result))

/* A short description in static storage. */
const char *ucs_status_string(ucs_status_t status);

#ifdef __cplusplus
}
#endif

#endif
