/* A worker for a fuzz target. No address that it is given can make it dial another process. */
#ifndef TEST_FUZZ_WORKER_H
#define TEST_FUZZ_WORKER_H

#include "fuzz.h"

#include "ucp/core.h"

static inline struct ucp_context *fuzz_context(const char *transports)
{
    static struct ucp_context *context;
    static struct ucp_worker *keeps_the_thread;
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA};

    if (context)
        return context;
    setenv("UCX_TLS", transports, 1);
    setenv("UCX_LOG_LEVEL", "fatal", 1);
    fuzz_check(ucp_init(&params, NULL, &context) == UCS_OK &&
                   ucp_worker_create(context, &(ucp_worker_params_t){0}, &keeps_the_thread) ==
                       UCS_OK,
               "a context");
    return context;
}

/* The background thread leaves it alone, so that each input always has the same effect. */
static inline struct ucp_worker *fuzz_worker(const char *transports)
{
    struct ucp_worker *worker = NULL;

    fuzz_check(ucp_worker_create(fuzz_context(transports), &(ucp_worker_params_t){0}, &worker) ==
                   UCS_OK,
               "a worker");
    ucs_duty_stop(&worker->duty);
    return worker;
}

static inline struct ucp_mem *fuzz_map(struct ucp_context *context, void *address, size_t length)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                         .address = address,
                                         .length = length,
                                         .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE};
    struct ucp_mem *memh = NULL;

    fuzz_check(ucp_mem_map(context, &params, &memh) == UCS_OK, "a region");
    return memh;
}

/* Takes the next bytes of the input; past its end, zeros. */
static inline void fuzz_take(void *to, size_t length, const uint8_t **data, size_t *size)
{
    const size_t taken = MIN(length, *size);

    memset(mempcpy(to, *data, taken), 0, length - taken);
    *data += taken;
    *size -= taken;
}

/* No mutation would get past the checksum. */
static inline void fuzz_seal_address(struct ucp_address *address, size_t size)
{
    if (size >= sizeof(*address) && address->length >= sizeof(*address) && address->length <= size)
        address->checksum =
            ucp_checksum(address, offsetof(struct ucp_address, uid), address->length);
}

#endif
