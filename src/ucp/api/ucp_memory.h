/* Opening memory to peers, and the keys that they reach it with. */
#ifndef UCP_API_UCP_MEMORY_H
#define UCP_API_UCP_MEMORY_H

#include <ucp/api/ucp_def.h>

#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    UCP_MEM_MAP_NONBLOCK = 0x01,       /* hint: pages may be faulted in later */
    UCP_MEM_MAP_ALLOCATE = 0x02,       /* the library provides the memory */
    UCP_MEM_MAP_FIXED = 0x04,          /* and at exactly this page-aligned address */
    UCP_MEM_MAP_SYMMETRIC_RKEY = 0x08, /* hint: all peers map alike */
    UCP_MEM_MAP_LOCK = 0x10            /* hint: pin the pages */
};

enum {
    UCP_MEM_MAP_PROT_LOCAL_READ = 0x001,
    UCP_MEM_MAP_PROT_LOCAL_WRITE = 0x002,
    UCP_MEM_MAP_PROT_REMOTE_READ = 0x100,
    UCP_MEM_MAP_PROT_REMOTE_WRITE = 0x200
};

typedef struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address;
    size_t length; /* required; may be 0 */
    unsigned flags;
    unsigned prot; /* all four rights if absent */
    ucs_memory_type_t memory_type;
    const void *exported_memh_buffer; /* from UCP_MEMH_PACK_FLAG_EXPORT */
} ucp_mem_map_params_t;

enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 0x01,
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = 0x02,
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = 0x04,
    UCP_MEM_MAP_PARAM_FIELD_PROT = 0x08,
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 0x10,
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 0x20
};

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

/* Peers must have finished with the region. Frees what UCP_MEM_MAP_ALLOCATE provided. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

typedef struct ucp_mem_attr {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = 0x1,
    UCP_MEM_ATTR_FIELD_LENGTH = 0x2,
    UCP_MEM_ATTR_FIELD_MEM_TYPE = 0x4
};

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

/* Describes how a region of the given size, such as "4m", would be allocated. */
void ucp_mem_print_info(const char *size, ucp_context_h context, FILE *stream);

typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL,
    UCP_MADV_WILLNEED
} ucp_mem_advice_t;

typedef struct ucp_mem_advise_params {
    uint64_t field_mask; /* all three are required */
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 0x1,
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 0x2,
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 0x4
};

/* A hint about part of a region. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

/* Pack for another process's ucp_mem_map rather than for ucp_ep_rkey_unpack. */
enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = 0x1
};

typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags;
} ucp_memh_pack_params_t;

enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 0x1
};

/* The region's key as bytes, which may reach the peer by any means. */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **packed_p,
                           size_t *length_p);

typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

void ucp_memh_buffer_release(void *packed, const ucp_memh_buffer_release_params_t *params);

/* The key is good on this endpoint only. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *packed, ucp_rkey_h *rkey_p);
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* A pointer for plain loads and stores, where the peer's memory can be mapped into this process. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote, void **local_p);

typedef struct ucp_rkey_compare_params {
    uint64_t field_mask;
} ucp_rkey_compare_params_t;

/* A total order in the manner of strcmp. Keys that compare equal are interchangeable. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h first, ucp_rkey_h second,
                              const ucp_rkey_compare_params_t *params, int *order_p);

#ifdef __cplusplus
}
#endif

#endif
