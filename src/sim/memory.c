/* DMA, and the keys that guard it. */
#include "sim/sim.h"

#include <inttypes.h>
#include <sys/uio.h>

enum {
    MAX_INDIRECTION = 4
};

bool dma(struct context *context, enum direction direction, uint64_t address, void *buffer,
         size_t length)
{
    struct iovec local = {buffer, length}, remote = {(void *)address, length};

    if (context->dead)
        return false;

    ssize_t moved = (direction == DMA_READ ? process_vm_readv : process_vm_writev)(
        context->pid, &local, 1, &remote, 1, 0);

    context->dead = moved < 0 && errno == ESRCH;
    return moved == (ssize_t)length;
}

/* For rings and doorbell records. A failure takes the whole context off the fabric. */
bool queue_dma(struct object *queue, enum direction direction, uint64_t address, void *buffer,
               size_t length)
{
    if (dma(queue->context, direction, address, buffer, length))
        return true;
    if (!queue->context->dead)
        violation(queue, "its memory at %#" PRIx64 " was unmapped while it exists", address);
    queue->context->dead = true;
    return false;
}

/* Reads the whole aligned pair of words: on many x86 CPUs the kernel copies anything shorter byte
 * by byte, and a counter that carries meanwhile would seem to go back. */
bool record_read(struct object *queue, uint64_t address, uint32_t *value)
{
    __be32 pair[2];

    if (!queue_dma(queue, DMA_READ, address - address % sizeof(pair), pair, sizeof(pair)))
        return false;
    *value = be32toh(pair[address / sizeof(pair[0]) % 2]);
    return true;
}

struct data_segment data_segment_at(const void *bytes)
{
    const struct mlx5_wqe_data_seg *segment = bytes;

    return (struct data_segment){.key = be32toh(segment->lkey),
                                 .address = be64toh(segment->addr),
                                 .length = be32toh(segment->byte_count)};
}

uint32_t key_value(const struct key *key)
{
    return key->object.number << 8 | key->tag;
}

/* An alias has no tag of its own: its maker chooses any. */
struct key *key_find(uint32_t value)
{
    struct key *key = object_find(OBJECT_KEY, value >> 8);

    return key && (key->kind == KEY_ALIAS || key_value(key) == value) ? key : NULL;
}

static bool region_access(struct key *key, uint64_t address, uint64_t length, unsigned rights,
                          void *buffer)
{
    bool writes = rights & ~IBV_ACCESS_REMOTE_READ, stale = false;

    for (unsigned i = 0; i < key->hole_count; i++)
        stale |= address < key->holes[i].end && key->holes[i].start < address + length;
    if (!stale && (!buffer || dma(key->object.context, writes ? DMA_WRITE : DMA_READ, address,
                                  buffer, length)))
        return true;
    if (!key->object.context->dead)
        violation(&key->object,
                  "used for %" PRIu64 " bytes at %#" PRIx64
                  ", but that memory was unmapped after it was registered",
                  length, address);
    return false;
}

static bool access_in(const struct object *pd, struct data_segment segment, unsigned rights,
                      uint8_t *buffer, unsigned depth)
{
    struct key *key = key_find(segment.key);

    if (!key || depth > MAX_INDIRECTION || (pd && key->object.parents[0] != pd))
        return false;
    if (key->kind == KEY_ALIAS) {
        segment.key = key->parts[0].key;
        return access_in(NULL, segment, rights, buffer, depth + 1);
    }

    uint64_t offset = segment.address - key->iova;

    if ((rights & ~key->access) || offset > key->length || segment.length > key->length - offset)
        return false;
    if (key->kind == KEY_REGION)
        return region_access(key, key->address + offset, segment.length, rights, buffer);

    for (unsigned i = 0; i < key->part_count && segment.length; i++) {
        struct data_segment part = key->parts[i];

        if (offset >= part.length) {
            offset -= part.length;
            continue;
        }
        part.address += offset;
        part.length = MIN(part.length - offset, segment.length);
        if (!access_in(key->object.parents[0], part, rights, buffer, depth + 1))
            return false;
        offset = 0;
        segment.length -= part.length;
        if (buffer)
            buffer += part.length;
    }
    return segment.length == 0;
}

/* Checks a segment's key, range and PD, and copies unless buffer is NULL. The rights give the
 * direction: none or REMOTE_READ reads the segment, any other writes it. */
bool key_access(const struct qp *qp, struct data_segment segment, unsigned rights, void *buffer)
{
    if (segment.length == 0 || access_in(qp->object.parents[0], segment, rights, buffer, 0))
        return true;
    trace(&qp->object, "key %#x refuses %" PRIu64 " bytes at %#" PRIx64 " with rights %#x",
          segment.key, segment.length, segment.address, rights);
    return false;
}
