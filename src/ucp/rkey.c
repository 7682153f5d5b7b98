/* Keys to a peer's memory. */
#include "ucp/core.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    CHECKED_FROM = offsetof(struct ucp_packed_rkey, access)
};

static size_t packed_size(unsigned key_count)
{
    return sizeof(struct ucp_packed_rkey) + key_count * sizeof(struct ucp_packed_key);
}

ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer,
                           size_t *size)
{
    const struct ucp_context *context = memh->context;
    struct stat file = {0};

    if (UCP_FIELD(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags, 0) & UCP_MEMH_PACK_FLAG_EXPORT)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "exported memory handles are not supported. Use an rkey.");

    struct ucp_packed_rkey *packed = malloc(packed_size(memh->keys->count));

    if (!packed)
        return UCS_ERR_NO_MEMORY;
    *packed =
        (struct ucp_packed_rkey){.magic = UCP_RKEY_MAGIC,
                                 .version = UCP_WIRE_VERSION,
                                 .key_count = (uint8_t)memh->keys->count,
                                 .access = (uint8_t)memh->access,
                                 .context = context->id,
                                 .pid = context->pid,
                                 .region = memh->region,
                                 .address = (uintptr_t)memh->address,
                                 .length = memh->length,
                                 .host = context->host,
                                 .fd = memh->fd >= 0 && !fstat(memh->fd, &file) ? memh->fd : -1};
    packed->inode = file.st_ino;
    ucp_keys_pack(memh->keys, (struct ucp_packed_key *)(packed + 1));
    *size = packed_size(packed->key_count);
    packed->checksum = ucp_checksum(packed, CHECKED_FROM, *size);
    *buffer = packed;
    return UCS_OK;
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params)
{
    (void)params;
    free(buffer);
}

struct ucp_rkey *ucp_rkey_new(const void *keys, unsigned count)
{
    struct ucp_rkey *rkey = malloc(sizeof(*rkey) + count * sizeof(rkey->keys[0]));

    if (rkey) {
        *rkey = (struct ucp_rkey){.references = 1, .key_count = count};
        memcpy(rkey->keys, keys, count * sizeof(rkey->keys[0]));
    }
    return rkey;
}

static bool is_the_file(const struct stat *file, const struct ucp_packed_rkey *packed)
{
    return file->st_ino == packed->inode && packed->length < INT64_MAX &&
           (uint64_t)file->st_size == ucp_revoked_offset(packed->length) + 1;
}

static void map_peer_memory(struct ucp_rkey *rkey, const struct ucp_packed_rkey *packed)
{
    const bool writable = rkey->access & UCT_REMOTE_WRITE;
    struct stat file;
    const int fd = ucs_open_peer_file(packed->pid, packed->fd, (uint32_t)packed->inode,
                                      writable ? O_RDWR : O_RDONLY, &file);

    if (fd < 0)
        return;

    const int seals = fcntl(fd, F_GET_SEALS);
    char *mapping = is_the_file(&file, packed) && seals > 0 && seals & F_SEAL_SHRINK
                        ? mmap(NULL, (size_t)file.st_size, PROT_READ | (writable ? PROT_WRITE : 0),
                               MAP_SHARED, fd, 0)
                        : MAP_FAILED;

    ucs_close_fd(fd);
    if (mapping == MAP_FAILED)
        return;
    rkey->mapping = mapping;
    rkey->revoked = (const _Atomic uint8_t *)(mapping + ucp_revoked_offset(rkey->length));
}

static const char *find_fault(const struct ucp_ep *ep, const void *buffer,
                              struct ucp_packed_rkey *packed)
{
    /* Piece by piece, since somebody else's key may be shorter than our header. */
    if (buffer)
        memcpy(packed, buffer, sizeof(packed->magic));
    if (!buffer || packed->magic != UCP_RKEY_MAGIC)
        return "is not one of Weft's. Run every process of the job on Weft";
    memcpy(packed, buffer, sizeof(*packed));
    if (packed->version != UCP_WIRE_VERSION)
        return "comes from another release of Weft. Run one release throughout the job";
    if (packed->key_count > UCP_KEYS_MAX ||
        packed->checksum != ucp_checksum(buffer, CHECKED_FROM, packed_size(packed->key_count)))
        return "is damaged. Pass on all its bytes, unchanged";
    if (ep->peer->uid && packed->context != ep->peer->uid >> 32)
        return "is foreign or stale: the endpoint's peer did not make it. Ask the peer for a new "
               "one";
    return NULL;
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *buffer, ucp_rkey_h *result)
{
    const struct ucp_context *context = ep->worker->context;
    struct ucp_packed_rkey packed;

    ucp_worker_enter(ep->worker);

    const char *fault = find_fault(ep, buffer, &packed);

    ucp_worker_leave(ep->worker);
    if (fault)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "a memory key %s.", fault);

    struct ucp_rkey *rkey = ucp_rkey_new((const char *)buffer + sizeof(packed), packed.key_count);

    if (!rkey)
        return UCS_ERR_NO_MEMORY;
    rkey->address = packed.address;
    rkey->length = packed.length;
    rkey->region = packed.region;
    rkey->access = packed.access;
    if (packed.fd >= 0 && packed.host == context->host && context->shares_memory &&
        rkey->access & (UCT_REMOTE_READ | UCT_REMOTE_WRITE))
        map_peer_memory(rkey, &packed);
    *result = rkey;
    return UCS_OK;
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t address, void **pointer)
{
    if (!rkey->mapping || !ucs_range_within(address, 1, rkey->address, rkey->length))
        return UCS_ERR_INVALID_ADDR;
    *pointer = rkey->mapping + (address - rkey->address);
    return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    if (!rkey || --rkey->references)
        return;
    if (rkey->mapping)
        munmap(rkey->mapping, ucp_revoked_offset(rkey->length) + 1);
    free(rkey);
}

/* Keys are equal only if either would serve for the other. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h first, ucp_rkey_h second,
                              const ucp_rkey_compare_params_t *params, int *result)
{
    const uint64_t a[] = {first->region, first->address, first->length, first->key_count};
    const uint64_t b[] = {second->region, second->address, second->length, second->key_count};

    (void)worker;
    if (params->field_mask || !result)
        return UCS_ERR_INVALID_PARAM;
    *result = memcmp(a, b, sizeof(a));
    if (!*result)
        *result = memcmp(first->keys, second->keys, first->key_count * sizeof(first->keys[0]));
    return UCS_OK;
}
