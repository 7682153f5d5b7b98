/* A packed memory key, which is unpacked and then used. The first byte says which memory. */
#include "worker.h"

enum {
    REGION = 4096
};

static struct ucp_ep *ep;
static struct ucp_packed_rkey *genuine[2];
static size_t genuine_size;

static void start(void)
{
    struct ucp_worker *worker = fuzz_worker("self,shm");
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                    .address = worker->address};

    fuzz_check(ucp_ep_create(worker, &params, &ep) == UCS_OK, "an endpoint");
    for (unsigned i = 0; i < 2; i++)
        ucp_rkey_pack(worker->context, fuzz_map(worker->context, i ? malloc(REGION) : NULL, REGION),
                      (void **)&genuine[i], &genuine_size);
}

/* The input holds the differences from a genuine key, whose contents change from run to run. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct {
        struct ucp_packed_rkey head;
        struct ucp_packed_key keys[UCP_KEYS_MAX];
    } key;
    const ucp_request_param_t plain = {0};
    uint64_t word = 0;
    uint8_t which;
    ucp_rkey_h rkey;

    if (!ep)
        start();
    fuzz_take(&which, 1, &data, &size);
    fuzz_take(&key, sizeof(key), &data, &size);
    for (size_t i = 0; i < genuine_size; i++)
        ((uint8_t *)&key)[i] ^= ((uint8_t *)genuine[which % 2])[i];
    key.head.pid = genuine[0]->pid;
    key.head.checksum = ucp_checksum(&key, offsetof(struct ucp_packed_rkey, access),
                                     sizeof(key.head) + MIN(key.head.key_count, UCP_KEYS_MAX) *
                                                            sizeof(key.keys[0]));
    if (ucp_ep_rkey_unpack(ep, &key, &rkey) != UCS_OK)
        return 0;
    for (uint64_t last = 0; last < 2; last++) {
        const uint64_t address = rkey->address + last * (rkey->length - sizeof(word));

        ucp_request_wait(ep->worker, ucp_get_nbx(ep, &word, sizeof(word), address, rkey, &plain));
        ucp_request_wait(ep->worker, ucp_put_nbx(ep, &word, sizeof(word), address, rkey, &plain));
    }
    ucp_request_wait(ep->worker, ucp_ep_flush_nbx(ep, &plain));
    ucp_rkey_destroy(rkey);
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    const size_t size = 1 + sizeof(struct ucp_packed_rkey) + sizeof(struct ucp_packed_key);

    memset(seed, 0, size);
    seed[0] = (uint8_t)index;
    return index < 2 ? size : 0;
}
