/* Where a buffer lives. Weft moves host memory only. */
#ifndef UCS_MEMORY_MEMORY_TYPE_H
#define UCS_MEMORY_MEMORY_TYPE_H

#include <ucs/sys/compiler_def.h>

typedef enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST = 0,
    UCS_MEMORY_TYPE_CUDA = 1,
    UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
    UCS_MEMORY_TYPE_ROCM = 3,
    UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
    UCS_MEMORY_TYPE_RDMA = 5, /* programs built on older headers mean UNKNOWN by this number */
    UCS_MEMORY_TYPE_ZE_HOST = 6,
    UCS_MEMORY_TYPE_ZE_DEVICE = 7,
    UCS_MEMORY_TYPE_ZE_MANAGED = 8,
    UCS_MEMORY_TYPE_GAUDI = 9,
    UCS_MEMORY_TYPE_LAST = 10,
    UCS_MEMORY_TYPE_UNKNOWN = 10 /* taken as host memory */
} ucs_memory_type_t;

/* In the header, because the library exports no data. */
static const char *const ucs_memory_type_names[] UCS_V_UNUSED = {
    "host",    "cuda",      "cuda-managed", "rocm",  "rocm-managed", "rdma",
    "ze-host", "ze-device", "ze-managed",   "gaudi", "unknown"};

#endif
