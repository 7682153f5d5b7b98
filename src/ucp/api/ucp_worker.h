/* Workers: their addresses, progress, and sleeping until there is work. */
#ifndef UCP_API_UCP_WORKER_H
#define UCP_API_UCP_WORKER_H

#include <ucp/api/ucp_request.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/thread_mode.h>

#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 0x1
} ucp_worker_flags_t;

/* What a sleeper wants to be woken for. It may be woken for more. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = 0x00001,
    UCP_WAKEUP_AMO = 0x00002,
    UCP_WAKEUP_TAG_SEND = 0x00004,
    UCP_WAKEUP_TAG_RECV = 0x00008,
    UCP_WAKEUP_TX = 0x00400,
    UCP_WAKEUP_RX = 0x00800,
    UCP_WAKEUP_EDGE = 0x10000
} ucp_wakeup_event_t;

typedef struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode; /* SINGLE if absent */
    ucs_cpu_set_t cpu_mask;        /* hint */
    unsigned events;               /* ucp_wakeup_event_t bits */
    void *user_data;               /* becomes data.ptr of our events in event_fd */
    int event_fd;                  /* an epoll set of the caller's, to report into */
    uint64_t flags;                /* ucp_worker_flags_t bits */
    const char *name;
    size_t am_alignment; /* of the data that active message handlers get; a power of two */
    uint64_t client_id;  /* shown to listeners; see UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID */
} ucp_worker_params_t;

enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 0x001,
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 0x002,
    UCP_WORKER_PARAM_FIELD_EVENTS = 0x004,
    UCP_WORKER_PARAM_FIELD_USER_DATA = 0x008,
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 0x010,
    UCP_WORKER_PARAM_FIELD_FLAGS = 0x020,
    UCP_WORKER_PARAM_FIELD_NAME = 0x040,
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 0x080,
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 0x100
};

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);

/* Takes its remaining endpoints and requests with it. */
void ucp_worker_destroy(ucp_worker_h worker);

/* Asks for an address that only other hosts will use. */
typedef enum {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 0x1
} ucp_worker_address_flags_t;

typedef struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    uint32_t address_flags; /* an input: ucp_worker_address_flags_t bits */
    ucp_address_t *address; /* to be given back with ucp_worker_release_address */
    size_t address_length;  /* filled in along with address */
    size_t max_am_header;
    char name[UCP_ENTITY_NAME_MAX];
    size_t max_debug_string; /* room enough for ucp_request_query's text */
} ucp_worker_attr_t;

enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 0x01,
    UCP_WORKER_ATTR_FIELD_ADDRESS = 0x02,
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 0x04,
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 0x08,
    UCP_WORKER_ATTR_FIELD_NAME = 0x10,
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 0x20
};

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

typedef struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid; /* equal in all addresses of one worker */
} ucp_worker_address_attr_t;

enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 0x1
};

ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/* Moves data and runs callbacks. Returns 0 if it found nothing to do. */
unsigned ucp_worker_progress(ucp_worker_h worker);

/* On each endpoint, puts and atomics issued later take effect after those issued so far. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* ucp_ep_flush_nbx on every endpoint. */
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

/* To sleep (needs UCP_FEATURE_WAKEUP): progress until that returns 0, arm, then poll this
 * descriptor for reading. It stays the worker's: do not read or close it. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd_p);

/* UCS_ERR_BUSY: work came in meanwhile, so progress again instead of sleeping. */
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

/* Arms and sleeps in one call. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

/* A pause for a loop that awaits a peer's write to address. It may return at any time. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

/* Wakes the sleeper. Any thread may call it, in any thread mode. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

#ifdef __cplusplus
}
#endif

#endif
