/* A worker's address. It is checked, named and matched against every transport, never dialled. */
#include "worker.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct ucp_address *address = malloc(size);

    fuzz_seal_address(memcpy(address, data, size), size);
    if (!ucp_address_fault(address, size)) {
        struct ucp_worker *worker = fuzz_worker("self,shm,tcp,udp");
        const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                        .address = address};
        struct ucp_remote_iface remote;
        char name[UCP_PEER_NAME_MAX], transports[16];
        ucp_ep_h ep;

        for (size_t cursor = 0; ucp_address_next(address, &cursor, &remote);)
            fuzz_check(remote.address + remote.length <= (uint8_t *)address + size,
                       "entries within the address");
        ucp_address_name(address, name);
        ucp_address_transports(address, transports, sizeof(transports));

        const ucs_status_t status = ucp_ep_create(worker, &params, &ep);

        fuzz_check(status == UCS_OK || status == UCS_ERR_UNREACHABLE, "a sound address to serve");
        ucp_worker_destroy(worker);
    }
    free(address);
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    struct ucp_worker *worker = fuzz_worker("self,shm,tcp,udp");
    const size_t size = worker->address->length;

    memcpy(seed, worker->address, size);
    ucp_worker_destroy(worker);
    return index ? 0 : size;
}
