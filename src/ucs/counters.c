/* Hands out records from the pages that ucs/pages.h describes. */
#include "ucs/counters.h"

#include "ucs/list.h"
#include "ucs/log.h"
#include "ucs/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct block {
    char *base;
    uint32_t used;  /* bytes cut into slots */
    uint32_t taken; /* slots that are not free */
};

struct known_schema {
    const struct ucs_schema *schema;
    struct ucs_list free_slots; /* linked through their names */
};

/* Open from the first record to the last. */
struct ucs_pages {
    pthread_mutex_t lock;
    /* Where the first block goes. It stays mapped, since any thread may be reading log_level. */
    struct ucs_pages_header *header;
    int fd; /* -1 when the pages are private */
    struct stat file;
    uint64_t serial;
    size_t records;
    struct block *blocks;
    uint32_t block_count, current;
    uint16_t schema_count;
    struct known_schema schemas[UCS_PAGES_MAX_SCHEMAS];
};

static struct ucs_pages these_pages = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Some programs close every descriptor that they do not know, and the number is then reused. */
static bool have_file(const struct ucs_pages *pages)
{
    struct stat now;

    if (pages->fd < 0)
        return false;
    if (fstat(pages->fd, &now) != 0)
        return errno != EBADF;
    return now.st_ino == pages->file.st_ino && now.st_dev == pages->file.st_dev;
}

static void *map_private(void)
{
    return mmap(NULL, UCS_PAGES_BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* In one step, so that the address is never unmapped. */
static bool move_block(void *from, void *to)
{
    if (mremap(from, UCS_PAGES_BLOCK, UCS_PAGES_BLOCK, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to)
        return true;
    munmap(from, UCS_PAGES_BLOCK);
    return false;
}

static void make_private(void *base, size_t bytes_to_keep)
{
    void *copy = map_private();

    if (copy != MAP_FAILED)
        move_block(memcpy(copy, base, bytes_to_keep), base);
}

static bool add_block(struct ucs_pages *pages)
{
    const uint32_t index = pages->block_count;
    const off_t offset = (off_t)index * UCS_PAGES_BLOCK;
    struct block *blocks = reallocarray(pages->blocks, index + 1, sizeof(*blocks));
    void *base = MAP_FAILED;

    if (!blocks)
        return false;
    pages->blocks = blocks;
    if (index < UCS_PAGES_MAX_BLOCKS && have_file(pages) &&
        ucs_resize_file(pages->fd, (size_t)offset + UCS_PAGES_BLOCK) == 0)
        base = mmap(NULL, UCS_PAGES_BLOCK, PROT_READ | PROT_WRITE, MAP_SHARED, pages->fd, offset);
    if (base == MAP_FAILED) {
        ucs_info("cannot share counters, so weft vfs and weft top will miss some. "
                 "Check ulimit -n and ulimit -f.");
        base = map_private();
    }
    if (base == MAP_FAILED)
        return false;
    blocks[pages->block_count++] = (struct block){.base = base};
    return true;
}

static void forget_blocks(struct ucs_pages *pages)
{
    if (have_file(pages))
        close(pages->fd);
    free(pages->blocks);
    pages->blocks = NULL;
    pages->records = pages->block_count = pages->current = pages->schema_count = 0;
}

static void close_pages(struct ucs_pages *pages)
{
    make_private(pages->header, sizeof(*pages->header));
    for (uint32_t i = 1; i < pages->block_count; i++)
        munmap(pages->blocks[i].base, UCS_PAGES_BLOCK);
    forget_blocks(pages);
}

static bool start_header(struct ucs_pages *pages, struct block *first)
{
    struct ucs_pages_header *header = (struct ucs_pages_header *)first->base;

    header->log_level = *ucs_process->log_level;
    header->pid = getpid();
    header->mpi_rank = ucs_mpi_rank();
    strncpy(header->command, program_invocation_short_name, sizeof(header->command) - 1);
    header->magic = UCS_PAGES_MAGIC;
    if (!pages->header) {
        pages->header = header;
        ucs_process->log_level = &header->log_level;
    } else if (!move_block(header, pages->header)) {
        return false;
    }
    *first = (struct block){.base = (char *)pages->header, .used = sizeof(*header), .taken = 1};
    return true;
}

static bool open_pages(struct ucs_pages *pages)
{
    pages->serial = UCS_PAGES_PROCESS;
    pages->fd = ucs_move_fd_up(memfd_create(UCS_PAGES_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (pages->fd >= 0) {
        fcntl(pages->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
        if (fstat(pages->fd, &pages->file) != 0) {
            close(pages->fd);
            pages->fd = -1;
        }
    }
    if (add_block(pages) && start_header(pages, pages->blocks))
        return true;
    forget_blocks(pages);
    return false;
}

static struct ucs_slot *cut_slot(struct ucs_pages *pages, size_t contents, uint16_t schema)
{
    const size_t size = sizeof(struct ucs_slot) + ucs_align_up(contents, UCS_CACHE_LINE);

    if (size > UCS_PAGES_BLOCK)
        return NULL;
    if (pages->blocks[pages->current].used + size > UCS_PAGES_BLOCK) {
        uint32_t empty = 0;

        while (empty < pages->block_count && pages->blocks[empty].used)
            empty++;
        if (empty == pages->block_count && !add_block(pages))
            return NULL;
        pages->current = empty;
    }

    struct block *block = &pages->blocks[pages->current];
    struct ucs_slot *slot = (struct ucs_slot *)(block->base + block->used);

    block->used += size;
    slot->block = pages->current;
    slot->schema = schema;
    atomic_store_explicit(&slot->lines, size / UCS_CACHE_LINE, memory_order_relaxed);
    return slot;
}

static struct ucs_list *link_of(struct ucs_slot *free_slot)
{
    return (struct ucs_list *)free_slot->name;
}

/* Gives back the memory of a block whose slots are all free. */
static void empty_block(struct block *block)
{
    for (size_t offset = 0; offset < block->used;) {
        struct ucs_slot *slot = (struct ucs_slot *)(block->base + offset);

        ucs_list_remove(link_of(slot));
        offset += (size_t)slot->lines * UCS_CACHE_LINE;
    }
    if (madvise(block->base, UCS_PAGES_BLOCK, MADV_REMOVE) != 0)
        memset(block->base, 0, block->used);
    block->used = 0;
}

static void set_serial(struct ucs_pages *pages, struct ucs_slot *slot, uint64_t serial)
{
    atomic_store_explicit(&slot->serial, serial, memory_order_release);
    /* Also keeps a withdrawn slot's next contents from being seen before it is withdrawn. */
    pages->header->changes++;
}

static void show_slot(struct ucs_pages *pages, struct ucs_slot *slot, uint64_t parent,
                      const char *name)
{
    slot->parent = parent;
    strncpy(slot->name, name, sizeof(slot->name) - 1);
    slot->name[sizeof(slot->name) - 1] = '\0';
    pages->blocks[slot->block].taken++;
    set_serial(pages, slot, ++pages->serial);
}

static struct known_schema *describe_schema(struct ucs_pages *pages,
                                            const struct ucs_schema *schema)
{
    size_t size = 0;

    if (pages->schema_count == UCS_PAGES_MAX_SCHEMAS)
        return NULL;
    for (const struct ucs_field *field = schema->fields; field->name; field++)
        size += sizeof(struct ucs_slot_field) + strlen(field->name);

    struct ucs_slot *slot = cut_slot(pages, size, pages->schema_count);

    if (!slot)
        return NULL;

    char *next = (char *)(slot + 1);

    for (const struct ucs_field *field = schema->fields; field->name; field++) {
        const struct ucs_slot_field packed = {field->offset, field->size, field->type,
                                              strlen(field->name)};

        next = mempcpy(mempcpy(next, &packed, sizeof(packed)), field->name, packed.name_length);
    }
    show_slot(pages, slot, UCS_PAGES_SCHEMA, schema->kind);

    struct known_schema *known = &pages->schemas[pages->schema_count++];

    known->schema = schema;
    ucs_list_init(&known->free_slots);
    return known;
}

static struct ucs_slot *take_slot(struct ucs_pages *pages, const struct ucs_schema *schema)
{
    struct known_schema *known = pages->schemas;

    while (known < pages->schemas + pages->schema_count && known->schema != schema)
        known++;
    if (known == pages->schemas + pages->schema_count && !describe_schema(pages, schema))
        return NULL;
    if (ucs_list_empty(&known->free_slots))
        return cut_slot(pages, schema->size, known - pages->schemas);

    struct ucs_slot *slot = ucs_container_of(known->free_slots.next, struct ucs_slot, name);

    ucs_list_remove(link_of(slot));
    memset(slot + 1, 0, schema->size);
    return slot;
}

/* NULL for no record, and for one that was inherited across fork. */
static struct ucs_slot *slot_of(const struct ucs_pages *pages, const void *record)
{
    if (!record)
        return NULL;

    struct ucs_slot *slot = (struct ucs_slot *)record - 1;
    const bool ours = slot->block < pages->block_count &&
                      ucs_range_within((uintptr_t)slot, sizeof(*slot),
                                       (uintptr_t)pages->blocks[slot->block].base, UCS_PAGES_BLOCK);

    return ours ? slot : NULL;
}

void *ucs_publish(const struct ucs_schema *schema, const void *parent, const char *name_format, ...)
{
    struct ucs_pages *pages = ucs_process->pages;
    struct ucs_slot *slot = NULL;
    char name[UCS_PAGES_NAME_MAX];
    va_list arguments;

    va_start(arguments, name_format);
    vsnprintf(name, sizeof(name), name_format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&pages->lock);
    if (pages->block_count || open_pages(pages))
        slot = take_slot(pages, schema);
    if (slot) {
        const struct ucs_slot *above = slot_of(pages, parent);

        show_slot(pages, slot, above ? above->serial : UCS_PAGES_PROCESS, name);
        pages->records++;
    }
    pthread_mutex_unlock(&pages->lock);
    return slot ? slot + 1 : NULL;
}

void ucs_unpublish(void *record)
{
    struct ucs_pages *pages = ucs_process->pages;
    const int error = errno;

    pthread_mutex_lock(&pages->lock);

    struct ucs_slot *slot = slot_of(pages, record);

    if (slot) {
        struct block *block = &pages->blocks[slot->block];

        set_serial(pages, slot, 0);
        ucs_list_prepend(&pages->schemas[slot->schema].free_slots, link_of(slot));
        if (--pages->records == 0)
            close_pages(pages);
        else if (--block->taken == 0 && slot->block != pages->current)
            empty_block(block);
    }
    pthread_mutex_unlock(&pages->lock);
    errno = error;
}

static void lock_pages(void)
{
    pthread_mutex_lock(&these_pages.lock);
}

static void unlock_pages(void)
{
    pthread_mutex_unlock(&these_pages.lock);
}

/* Inherited objects keep copies of their records, which nobody sees. New ones get new pages. */
static void leave_parents_pages(void)
{
    struct ucs_pages *pages = &these_pages;

    if (pages->block_count) {
        for (uint32_t i = 0; i < pages->block_count; i++)
            make_private(pages->blocks[i].base, pages->blocks[i].used);
        forget_blocks(pages);
        pages->header = NULL;
    }
    unlock_pages();
}

/* Early, for a program that is linked statically and starts Weft from a constructor. */
__attribute__((constructor(101))) static void offer_pages(void)
{
    ucs_process->pages = &these_pages;
    pthread_atfork(lock_pages, unlock_pages, leave_parents_pages);
}
