/* Memory that peers may access, and its registrations. */
#include "ucp/core.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    /* Each shared allocation holds a descriptor, and those are the application's first. */
    SHARED_ALLOCATIONS_MAX = 128,
};

static _Atomic unsigned shared_allocations;

const struct uct_memory *ucp_keys_find(const struct ucp_keys *keys, const struct uct_domain *domain)
{
    for (unsigned i = 0; i < keys->count; i++)
        if (keys->keys[i].domain == domain)
            return &keys->keys[i].memory;
    return NULL;
}

struct ucp_keys *ucp_keys_register(struct uct_domain *const *domains, unsigned count, void *address,
                                   size_t length, unsigned access, const void *audience,
                                   const struct uct_file *file)
{
    struct ucp_keys *keys = malloc(sizeof(*keys) + count * sizeof(keys->keys[0]));

    if (!keys)
        return NULL;
    keys->count = 0;
    for (unsigned i = 0; i < count && length; i++) {
        struct ucp_key *key = &keys->keys[keys->count];

        *key =
            (struct ucp_key){.domain = domains[i], .memory = {.audience = audience, .file = file}};
        if (!ucp_keys_find(keys, key->domain) &&
            key->domain->reg(key->domain, address, length, access, &key->memory) == UCS_OK)
            keys->count++;
    }
    return keys;
}

void ucp_keys_release(struct ucp_keys *keys)
{
    for (unsigned i = 0; keys && i < keys->count; i++)
        keys->keys[i].domain->dereg(keys->keys[i].domain, &keys->keys[i].memory);
    free(keys);
}

void ucp_keys_revoke(struct ucp_keys *keys)
{
    for (struct ucp_key *key = keys->keys; key < keys->keys + keys->count; key++)
        if (key->domain->revoke)
            key->domain->revoke(key->domain, &key->memory);
}

void ucp_keys_pack(const struct ucp_keys *keys, struct ucp_packed_key *packed)
{
    for (unsigned i = 0; i < keys->count; i++) {
        packed[i].domain = keys->keys[i].domain->id;
        memcpy(packed[i].key, keys->keys[i].memory.key, sizeof(packed[i].key));
    }
}

/* The lock is kept to the end of the poll, so that a burst of small accesses takes it once. */
ucs_status_t ucp_region_check(struct ucp_worker *worker, uint64_t region, uint64_t address,
                              uint64_t length, unsigned access)
{
    if (!worker->regions_held) {
        pthread_rwlock_rdlock(&worker->context->regions_lock);
        worker->regions_held = true;
    }

    const struct ucp_mem *memh = ucs_table_find(&worker->context->regions, region);

    if (ucs_likely(memh && (memh->access & access) == access &&
                   ucs_range_within(address, length, (uintptr_t)memh->address, memh->length)))
        return UCS_OK;
    return ucs_fail(UCS_ERR_INVALID_ADDR, "worker %s refuses a peer %lu bytes at %#lx: %s.",
                    worker->name, length, address,
                    memh ? "its key does not allow that"
                         : "its key is stale. Keep memory mapped while peers use it");
}

size_t ucp_revoked_offset(size_t length)
{
    return ucs_align_up(length, (size_t)getpagesize());
}

/* A file that peers on this host can map. */
static int make_shared_file(size_t length)
{
    const int fd = shared_allocations++ < SHARED_ALLOCATIONS_MAX
                       ? ucs_sealed_file("weft-memory", ucp_revoked_offset(length) + 1)
                       : -1;

    shared_allocations -= fd < 0;
    return fd;
}

static ucs_status_t allocate(struct ucp_mem *memh, bool fixed)
{
    /* A file's pages are not counted until they are touched, so let the kernel judge the size. */
    char *address = mmap(memh->address, memh->length, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | (fixed ? MAP_FIXED : 0), -1, 0);

    if (address == MAP_FAILED)
        return ucs_fail(UCS_ERR_NO_MEMORY, "cannot allocate %zu bytes: %m", memh->length);
    memh->address = address;
    memh->allocated = true;
    if (memh->context->shares_memory)
        memh->fd = make_shared_file(memh->length);
    if (memh->fd >= 0 && mmap(address, memh->length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                              memh->fd, 0) == MAP_FAILED)
        return ucs_fail(UCS_ERR_NO_MEMORY, "cannot allocate %zu bytes: %m", memh->length);
    return UCS_OK;
}

static unsigned access_of(const ucp_mem_map_params_t *params)
{
    const unsigned prot = UCP_FIELD(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot, UINT_MAX);

    return (prot & UCP_MEM_MAP_PROT_LOCAL_WRITE ? UCT_LOCAL_WRITE : 0) |
           (prot & UCP_MEM_MAP_PROT_REMOTE_READ ? UCT_REMOTE_READ : 0) |
           (prot & UCP_MEM_MAP_PROT_REMOTE_WRITE ? UCT_REMOTE_WRITE | UCT_LOCAL_WRITE : 0);
}

static ucs_status_t check_params(const struct ucp_mem *memh, const ucp_mem_map_params_t *params,
                                 unsigned flags)
{
    if (params->field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "exported memory handles are not supported. Use an rkey.");
    if (!ucp_is_host_memory(UCP_FIELD(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type,
                                      UCS_MEMORY_TYPE_HOST)))
        return ucs_fail(UCS_ERR_UNSUPPORTED, "memory type %d is not supported. Use host memory.",
                        params->memory_type);
    if (!(params->field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_mem_map needs a length");
    if (flags & UCP_MEM_MAP_FIXED && (!(flags & UCP_MEM_MAP_ALLOCATE) || !memh->address ||
                                      (uintptr_t)memh->address % (uintptr_t)getpagesize()))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and a page-aligned address");
    if (!(flags & UCP_MEM_MAP_ALLOCATE) && memh->length &&
        (!memh->address || (uintptr_t)memh->address + memh->length < memh->length))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_mem_map needs the memory's address, or UCP_MEM_MAP_ALLOCATE");
    return UCS_OK;
}

static ucs_status_t share(struct ucp_mem *memh)
{
    struct ucp_context *context = memh->context;
    struct uct_domain *domains[UCP_IFACES_MAX];
    const uint32_t salt = (uint32_t)ucs_random();
    unsigned count = 0;

    ucs_list_for_each (node, &context->devices)
        if (uct_device_of(node)->domain && count < UCP_IFACES_MAX)
            domains[count++] = uct_device_of(node)->domain;
    memh->keys =
        ucp_keys_register(domains, count, memh->address, memh->length, memh->access, NULL, NULL);
    if (!memh->keys)
        return UCS_ERR_NO_MEMORY;
    while (memh->keys->count > UCP_KEYS_MAX) {
        struct ucp_key *surplus = &memh->keys->keys[--memh->keys->count];

        surplus->domain->dereg(surplus->domain, &surplus->memory);
    }
    pthread_rwlock_wrlock(&context->regions_lock);
    memh->region = ucs_table_add(&context->regions, memh, salt);
    if (memh->region) {
        context->record->regions++;
        context->record->region_bytes += memh->length;
    }
    pthread_rwlock_unlock(&context->regions_lock);
    return memh->region ? UCS_OK : UCS_ERR_NO_MEMORY;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *result)
{
    const unsigned flags = UCP_FIELD(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags, 0);
    struct ucp_mem *memh = malloc(sizeof(*memh));

    if (!memh)
        return UCS_ERR_NO_MEMORY;
    *memh = (struct ucp_mem){.context = context,
                             .address =
                                 UCP_FIELD(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address, NULL),
                             .length = UCP_FIELD(params, UCP_MEM_MAP_PARAM_FIELD_LENGTH, length, 0),
                             .access = access_of(params),
                             .fd = -1};

    ucs_status_t status = check_params(memh, params, flags);

    if (status == UCS_OK && flags & UCP_MEM_MAP_ALLOCATE && memh->length)
        status = allocate(memh, flags & UCP_MEM_MAP_FIXED);
    if (status == UCS_OK)
        status = share(memh);
    if (status == UCS_OK)
        *result = memh;
    else
        ucp_mem_unmap(context, memh);
    return status;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh)
{
    if (!memh || ucp_context_is_inherited(context))
        return UCS_OK;
    if (memh->region) {
        pthread_rwlock_wrlock(&context->regions_lock);
        ucs_table_remove(&context->regions, memh->region);
        context->record->regions--;
        context->record->region_bytes -= memh->length;
        pthread_rwlock_unlock(&context->regions_lock);
    }
    ucp_keys_release(memh->keys);
    if (memh->fd >= 0) {
        if (pwrite(memh->fd, "\1", 1, (off_t)ucp_revoked_offset(memh->length)) != 1)
            ucs_debug("cannot revoke a mapping: %m");
        ucs_close_fd(memh->fd);
        shared_allocations--;
    }
    if (memh->allocated)
        munmap(memh->address, memh->length);
    free(memh);
    return UCS_OK;
}

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr)
{
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_ADDRESS)
        attr->address = memh->address;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_LENGTH)
        attr->length = memh->length;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = UCS_MEMORY_TYPE_HOST;
    return UCS_OK;
}

ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params)
{
    const uint64_t needed = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                            UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;

    (void)context;
    if ((params->field_mask & needed) != needed ||
        !ucs_range_within((uintptr_t)params->address, params->length, (uintptr_t)memh->address,
                          memh->length))
        return UCS_ERR_INVALID_PARAM;
    if (params->advice == UCP_MADV_WILLNEED) {
        const size_t skew = (uintptr_t)params->address % (uintptr_t)getpagesize();

        madvise((char *)params->address - skew, params->length + skew, MADV_WILLNEED);
    }
    return UCS_OK;
}

/* `spec` is a size, perhaps followed by a comma and a memory type. */
void ucp_mem_print_info(const char *spec, ucp_context_h context, FILE *stream)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    char size[UCS_CONFIG_TEXT], type[UCS_CONFIG_TEXT];
    struct ucp_mem *memh;

    ucs_config_next_item(&spec, size);
    if (!ucs_parse_size(size, &params.length) ||
        (ucs_config_next_item(&spec, type) && strcasecmp(type, "host") != 0) ||
        ucp_mem_map(context, &params, &memh) != UCS_OK) {
        fputs("# Cannot allocate that. Give a size of host memory, such as 8k.\n", stream);
        return;
    }
    fprintf(stream, "#\n# UCP memory\n#\n#   allocated: %zu bytes of %s host memory\n",
            memh->length, memh->fd >= 0 ? "shared" : "private");
    fprintf(stream, "#   registrations: %u\n#\n", memh->keys->count);
    ucp_mem_unmap(context, memh);
}
