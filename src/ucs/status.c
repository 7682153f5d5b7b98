#include "ucs/type/status.h"

const char *ucs_status_string(ucs_status_t status)
{
    static const char *const errors[1 - UCS_ERR_LAST] = {
        [UCS_OK] = "Success",
        [-UCS_ERR_NO_MESSAGE] = "No message has arrived",
        [-UCS_ERR_NO_RESOURCE] = "Out of resources for now",
        [-UCS_ERR_IO_ERROR] = "Input/output error",
        [-UCS_ERR_NO_MEMORY] = "Out of memory",
        [-UCS_ERR_INVALID_PARAM] = "Invalid parameter",
        [-UCS_ERR_UNREACHABLE] = "Peer is unreachable",
        [-UCS_ERR_INVALID_ADDR] = "Invalid address",
        [-UCS_ERR_NOT_IMPLEMENTED] = "Not implemented",
        [-UCS_ERR_MESSAGE_TRUNCATED] = "Message truncated",
        [-UCS_ERR_NO_PROGRESS] = "No progress",
        [-UCS_ERR_BUFFER_TOO_SMALL] = "Buffer too small",
        [-UCS_ERR_NO_ELEM] = "No such element",
        [-UCS_ERR_SOME_CONNECTS_FAILED] = "Some connections failed",
        [-UCS_ERR_NO_DEVICE] = "No such device",
        [-UCS_ERR_BUSY] = "Busy",
        [-UCS_ERR_CANCELED] = "Request canceled",
        [-UCS_ERR_SHMEM_SEGMENT] = "Cannot use shared memory",
        [-UCS_ERR_ALREADY_EXISTS] = "Already exists",
        [-UCS_ERR_OUT_OF_RANGE] = "Out of range",
        [-UCS_ERR_TIMED_OUT] = "Timed out",
        [-UCS_ERR_EXCEEDS_LIMIT] = "Limit exceeded",
        [-UCS_ERR_UNSUPPORTED] = "Unsupported operation",
        [-UCS_ERR_REJECTED] = "Rejected by peer",
        [-UCS_ERR_NOT_CONNECTED] = "Not connected",
        [-UCS_ERR_CONNECTION_RESET] = "Connection reset by peer",
        [-UCS_ERR_ENDPOINT_TIMEOUT] = "Peer stopped answering",
    };

    if (status == UCS_INPROGRESS)
        return "In progress";
    if (status > UCS_OK || status < UCS_ERR_LAST || !errors[-status])
        return "Unknown error";
    return errors[-status];
}
