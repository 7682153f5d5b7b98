/* Settings, and the context from which everything else is made. */
#ifndef UCP_API_UCP_CONTEXT_H
#define UCP_API_UCP_CONTEXT_H

#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>
#include <ucs/type/thread_mode.h>

#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The release of the interface that the loaded library offers. */
void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release);
const char *ucp_get_version_string(void);

typedef struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 0x1
};

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/* Takes the settings from the environment. With a prefix P, P_UCX_TLS wins over UCX_TLS. Both
 * strings may be NULL. */
ucs_status_t ucp_config_read(const char *prefix, const char *filename, ucp_config_t **config_p);

/* The name goes without its UCX_ part. */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags);
void ucp_config_release(ucp_config_t *config);

/* The kinds of call that a program means to make. */
enum ucp_feature {
    UCP_FEATURE_TAG = 0x001,
    UCP_FEATURE_RMA = 0x002,
    UCP_FEATURE_AMO32 = 0x004,
    UCP_FEATURE_AMO64 = 0x008,
    UCP_FEATURE_WAKEUP = 0x010,
    UCP_FEATURE_STREAM = 0x020,
    UCP_FEATURE_AM = 0x040,
    UCP_FEATURE_EXPORTED_MEMH = 0x080,
    UCP_FEATURE_DEVICE = 0x100 /* calls from GPU code: unsupported */
};

typedef struct ucp_params {
    uint64_t field_mask;
    uint64_t features;   /* required */
    size_t request_size; /* bytes for the caller's own use, at the address of each request */
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    uint64_t tag_sender_mask; /* hint: the tag bits that tell senders apart */
    int mt_workers_shared;    /* different threads drive this context's workers */
    size_t estimated_num_eps; /* hint: peers in all */
    size_t estimated_num_ppn; /* hint: processes on this host */
    const char *name;
    size_t node_local_id; /* hint: our number among them */
} ucp_params_t;

enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = 0x001,
    UCP_PARAM_FIELD_REQUEST_SIZE = 0x002,
    UCP_PARAM_FIELD_REQUEST_INIT = 0x004,
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 0x008,
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 0x010,
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 0x020,
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 0x040,
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 0x080,
    UCP_PARAM_FIELD_NAME = 0x100,
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 0x200
};

/* The exported form of ucp_init. */
ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context_p);

/* A NULL config stands for the environment's. Any other may be released on return. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

/* Destroy the workers and unmap the memory first. */
void ucp_cleanup(ucp_context_h context);

typedef struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size; /* the library's part, which lies before a request's address */
    ucs_thread_mode_t thread_mode;
    uint64_t memory_types; /* one bit per ucs_memory_type_t */
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
} ucp_context_attr_t;

enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = 0x01,
    UCP_ATTR_FIELD_THREAD_MODE = 0x02,
    UCP_ATTR_FIELD_MEMORY_TYPES = 0x04,
    UCP_ATTR_FIELD_NAME = 0x08,
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 0x10
};

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

/* Lists transports and devices, in lines that Open MPI parses. */
void ucp_context_print_info(ucp_context_h context, FILE *stream);

#ifdef __cplusplus
}
#endif

#endif
