#include "tools/vfs/tree.h"

#include <errno.h>
#include <error.h>
#include <inttypes.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

/* These bound the work that a few scribbled bytes can cause. */
enum {
    MAX_FIELDS = 256,
    MAX_FIELD_NAME = NAME_MAX / 4,
    MAX_DEPTH = 8
};

/* A slot's first line, as it was at one moment. */
struct sighting {
    const struct ucs_slot *slot;
    uint64_t serial, parent;
    size_t size;
    unsigned schema;
    char name[UCS_PAGES_NAME_MAX + 1];
};

void *vfs_allocated(void *memory)
{
    if (!memory)
        error(EXIT_FAILURE, ENOMEM, "cannot read counters");
    return memory;
}

/* `to` has room for four times the length, and one. Returns its end. */
static char *escape(char *to, const char *from, const char *also)
{
    for (; *from; from++)
        if (*from < ' ' || *from > '~' || *from == '\\' || strchr(also, *from))
            to += sprintf(to, "\\x%02x", (unsigned char)*from);
        else
            *to++ = *from;
    *to = '\0';
    return to;
}

/* A tilde is kept for telling apart records of one name. */
static char *escape_name(char *to, const char *from)
{
    return escape(to, *from ? from : "unnamed", *from == '.' ? "/~." : "/~");
}

static int compare_nodes(const void *left, const void *right)
{
    return strcmp(((const struct vfs_node *)left)->name, ((const struct vfs_node *)right)->name);
}

static struct vfs_node *new_node(const char *name)
{
    struct vfs_node *node = vfs_allocated(calloc(1, sizeof(*node) + strlen(name) + 1));

    node->name = strcpy((char *)(node + 1), name);
    STAILQ_INIT(&node->children);
    return node;
}

static void free_node(void *node)
{
    if (node)
        tdestroy(((struct vfs_node *)node)->by_name, free_node);
    free(node);
}

static struct vfs_node *find_child(const struct vfs_node *parent, const char *name)
{
    const struct vfs_node key = {.name = name};
    struct vfs_node **found = parent ? tfind(&key, &parent->by_name, compare_nodes) : NULL;

    return found ? *found : NULL;
}

static struct vfs_node *add_child(struct vfs_node *parent, const char *name)
{
    struct vfs_node *node = new_node(name);

    vfs_allocated(tsearch(node, &parent->by_name, compare_nodes));
    STAILQ_INSERT_TAIL(&parent->children, node, sibling);
    return node;
}

/* Like mkdir -p, for a raw path. NULL if a file or a record is in the way. */
static struct vfs_node *make_path(struct vfs_node *node, const char *path)
{
    char copy[MAX_FIELD_NAME + 1], name[NAME_MAX + 1];

    strcpy(copy, path);
    for (char *rest = copy; rest;) {
        escape_name(name, strsep(&rest, "/"));

        struct vfs_node *child = find_child(node, name);

        if (child && (child->field || child->record))
            return NULL;
        node = child ? child : add_child(node, name);
    }
    return node;
}

static void start_schema(struct vfs_schema *schema, const char *kind)
{
    strcpy(schema->kind, kind);
    schema->fields = vfs_allocated(reallocarray(NULL, MAX_FIELDS, sizeof(*schema->fields)));
    schema->files = new_node("");
}

static void add_field(struct vfs_schema *schema, struct ucs_field field)
{
    const bool readable = field.type == UCS_FIELD_TEXT ||
                          (field.type == UCS_FIELD_HEX_LIST && field.size >= 8) ||
                          (field.type < UCS_FIELD_TEXT && field.size <= 8 && powerof2(field.size));

    if (!readable || schema->field_count == MAX_FIELDS || strlen(field.name) > MAX_FIELD_NAME)
        return;

    struct vfs_node *file = make_path(schema->files, field.name);

    if (!file || !STAILQ_EMPTY(&file->children))
        return;
    field.name = vfs_allocated(strdup(field.name));
    schema->fields[schema->field_count] = field;
    file->field = &schema->fields[schema->field_count++];
}

static void read_schema(struct vfs_schema *schema, const struct sighting *seen)
{
    const char *next = (const char *)(seen->slot + 1), *end = next + seen->size;
    struct ucs_slot_field packed;

    start_schema(schema, seen->name);
    while ((size_t)(end - next) >= sizeof(packed)) {
        char name[UINT8_MAX + 1] = "";

        memcpy(&packed, next, sizeof(packed));
        atomic_signal_fence(memory_order_acquire); /* what is checked must be what is used */
        next += sizeof(packed);
        if (packed.size == 0 || packed.name_length > end - next)
            return;
        memcpy(name, next, packed.name_length);
        next += packed.name_length;
        add_field(schema, (struct ucs_field){name, packed.type, packed.offset, packed.size});
    }
}

static void free_schema(struct vfs_schema *schema)
{
    for (size_t i = 0; i < schema->field_count; i++)
        free((char *)schema->fields[i].name);
    free(schema->fields);
    free_node(schema->files);
}

/* Whether what was read from the slot before this call belongs to that serial number. */
static bool still_holds(const struct ucs_slot *slot, uint64_t serial)
{
    atomic_thread_fence(memory_order_acquire);
    return !slot || atomic_load_explicit(&slot->serial, memory_order_relaxed) == serial;
}

static void sight_block(const char *next, const char *end, uint32_t block, FILE *sightings)
{
    while ((size_t)(end - next) >= sizeof(struct ucs_slot)) {
        const struct ucs_slot *slot = (const struct ucs_slot *)next;
        const uint64_t serial = slot->serial;
        const size_t size = (size_t)slot->lines * UCS_CACHE_LINE;
        struct sighting seen = {slot, serial, slot->parent, size - sizeof(*slot), slot->schema, ""};

        if (size == 0 || size > (size_t)(end - next) || slot->block != block)
            return;
        next += size;
        memcpy(seen.name, slot->name, sizeof(slot->name));
        if (still_holds(slot, serial) && serial > MAX(seen.parent, UCS_PAGES_PROCESS) &&
            seen.schema < UCS_PAGES_MAX_SCHEMAS)
            fwrite(&seen, sizeof(seen), 1, sightings);
    }
}

static int compare_serials(uint64_t left, uint64_t right)
{
    return (left > right) - (left < right);
}

static int compare_sightings(const void *left, const void *right)
{
    return compare_serials(((const struct sighting *)left)->serial,
                           ((const struct sighting *)right)->serial);
}

static int compare_to_record(const void *serial, const void *record)
{
    return compare_serials(*(const uint64_t *)serial, ((const struct vfs_record *)record)->serial);
}

/* Oldest first, which puts schemas and parents before the records that need them. */
static struct sighting *sight_slots(const char *pages, size_t size, size_t *count)
{
    char *list;
    size_t bytes;
    FILE *sightings = vfs_allocated(open_memstream(&list, &bytes));

    for (size_t start = 0; start < size; start += UCS_PAGES_BLOCK)
        sight_block(pages + MAX(start, sizeof(struct ucs_pages_header)),
                    pages + MIN(start + UCS_PAGES_BLOCK, size), start / UCS_PAGES_BLOCK, sightings);
    fclose(sightings);
    *count = bytes / sizeof(struct sighting);
    qsort(vfs_allocated(list), *count, sizeof(struct sighting), compare_sightings);
    return (struct sighting *)list;
}

static unsigned depth_of(const struct vfs_record *record)
{
    return record->parent ? depth_of(record->parent) + 1 : 0;
}

static void add_record(struct vfs_tree *tree, const struct sighting *seen)
{
    const struct vfs_schema *schema = &tree->schemas[seen->schema];
    struct vfs_record *record = &tree->records[tree->record_count];
    const struct vfs_record *parent = bsearch(&seen->parent, tree->records, tree->record_count,
                                              sizeof(*parent), compare_to_record);

    if (!schema->files || !parent || depth_of(parent) == MAX_DEPTH ||
        record[-1].serial == seen->serial)
        return;

    struct vfs_node *kind = make_path(parent->directory, schema->kind);
    char name[NAME_MAX + 1], *end = escape_name(name, seen->name);

    if (!kind)
        return;
    if (find_child(kind, name))
        sprintf(end, "~%" PRIu64, seen->serial);
    *record = (struct vfs_record){.schema = schema,
                                  .parent = parent,
                                  .directory = add_child(kind, name),
                                  .slot = seen->slot,
                                  .contents = (const char *)(seen->slot + 1),
                                  .size = seen->size,
                                  .serial = seen->serial};
    record->directory->record = record;
    tree->record_count++;
}

struct vfs_tree *vfs_tree_read(const void *pages, size_t size, const struct ucs_schema *schema,
                               const void *contents)
{
    struct vfs_tree *tree = vfs_allocated(calloc(1, sizeof(*tree)));
    size_t count;
    struct sighting *sightings = sight_slots(pages, size, &count);

    start_schema(&tree->process_schema, schema->kind);
    for (const struct ucs_field *field = schema->fields; field->name; field++)
        add_field(&tree->process_schema, *field);
    tree->records = vfs_allocated(reallocarray(NULL, count + 1, sizeof(*tree->records)));
    tree->records[tree->record_count++] = (struct vfs_record){.schema = &tree->process_schema,
                                                              .directory = new_node(""),
                                                              .contents = contents,
                                                              .size = schema->size,
                                                              .serial = UCS_PAGES_PROCESS};
    for (const struct sighting *seen = sightings; seen < sightings + count; seen++)
        if (seen->parent != UCS_PAGES_SCHEMA)
            add_record(tree, seen);
        else if (!tree->schemas[seen->schema].files)
            read_schema(&tree->schemas[seen->schema], seen);
    free(sightings);
    return tree;
}

void vfs_tree_free(struct vfs_tree *tree)
{
    if (!tree)
        return;
    free_schema(&tree->process_schema);
    for (size_t i = 0; i < ucs_count_of(tree->schemas); i++)
        free_schema(&tree->schemas[i]);
    free_node(tree->records->directory);
    free(tree->records);
    free(tree);
}

struct vfs_place vfs_top_of(const struct vfs_record *record)
{
    return (struct vfs_place){record, record->schema->files, record->directory};
}

/* Where the two have one name, a file hides a directory, and a directory hides a record. */
static bool step(struct vfs_place *place, const struct vfs_node *files,
                 const struct vfs_node *records)
{
    if (files && records && (files->field || records->record))
        records = NULL;
    if (records && records->record)
        *place = vfs_top_of(records->record);
    else
        *place = (struct vfs_place){place->record, files, records};
    return (files || records) && still_holds(place->record->slot, place->record->serial);
}

bool vfs_enter(struct vfs_place *place, const char *name)
{
    return step(place, find_child(place->files, name), find_child(place->records, name));
}

bool vfs_follow(struct vfs_place *place, const char *path)
{
    while (*(path += strspn(path, "/"))) {
        const size_t length = strcspn(path, "/");
        char name[NAME_MAX + 1];

        if (length > NAME_MAX)
            return false;
        *(char *)mempcpy(name, path, length) = '\0';
        if (!vfs_enter(place, name))
            return false;
        path += length;
    }
    return true;
}

void vfs_list(const struct vfs_place *place, vfs_visitor *visit, void *argument)
{
    const struct vfs_node *node;

    if (place->files)
        STAILQ_FOREACH (node, &place->files->children, sibling) {
            struct vfs_place child = *place;

            if (step(&child, node, find_child(place->records, node->name)))
                visit(node->name, &child, argument);
        }
    if (place->records)
        STAILQ_FOREACH (node, &place->records->children, sibling) {
            struct vfs_place child = *place;

            if (!find_child(place->files, node->name) && step(&child, NULL, node))
                visit(node->name, &child, argument);
        }
}

/* One load, so that a counter is not caught half written. */
static uint64_t load(const char *address, size_t size)
{
    union {
        uint8_t u8;
        uint16_t u16;
        uint32_t u32;
        uint64_t u64;
    } number;

    switch (size) {
    case 1:
        return memcpy(&number, address, 1), number.u8;
    case 2:
        return memcpy(&number, address, 2), number.u16;
    case 4:
        return memcpy(&number, address, 4), number.u32;
    default:
        return memcpy(&number, address, 8), number.u64;
    }
}

static void read_number(const char *address, const struct ucs_field *field, struct vfs_value *value)
{
    const uint64_t sign = UINT64_C(1) << (field->size * CHAR_BIT - 1);

    value->number = load(address, field->size);
    if (field->type == UCS_FIELD_PSN)
        value->number &= 0xffffff;
    if (field->type == UCS_FIELD_SIGNED && (value->number & sign)) {
        value->negative = true;
        value->number |= -sign;
        sprintf(value->text, "%" PRId64, (int64_t)value->number);
    } else {
        sprintf(value->text, value->is_number ? "%" PRIu64 : "0x%" PRIx64, value->number);
    }
}

static void read_list(const char *address, size_t size, char *text)
{
    const uint64_t count = load(address, 8), room = MIN(size, VFS_TEXT_BYTES) / 8;

    *text = '\0';
    for (size_t i = 1; i <= count && i < room; i++)
        text += sprintf(text, "%s0x%" PRIx64, i > 1 ? " " : "", load(address + 8 * i, 8));
}

bool vfs_read(const struct vfs_record *record, const struct ucs_field *field,
              struct vfs_value *value)
{
    if (!ucs_range_within(field->offset, field->size, 0, record->size))
        return false;
    value->is_number = field->type < UCS_FIELD_TEXT && field->type != UCS_FIELD_HEX;
    value->negative = false;
    value->number = 0;
    if (field->type == UCS_FIELD_TEXT) {
        char raw[VFS_TEXT_BYTES + 1];

        *(char *)mempcpy(raw, record->contents + field->offset, MIN(field->size, VFS_TEXT_BYTES)) =
            '\0';
        escape(value->text, raw, "");
    } else if (field->type == UCS_FIELD_HEX_LIST) {
        read_list(record->contents + field->offset, field->size, value->text);
    } else {
        read_number(record->contents + field->offset, field, value);
    }
    return still_holds(record->slot, record->serial);
}
