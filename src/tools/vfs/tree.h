/*
 * One process's pages, read as a tree of directories and files. Nothing in the pages is trusted,
 * and they may change at any moment. The tree is a copy; values are read live. All text that comes
 * out is printable ASCII, with \xHH for any other byte.
 */
#ifndef VFS_TREE_H
#define VFS_TREE_H

#include "ucs/counters.h"
#include "ucs/pages.h"

#include <sys/queue.h>

enum {
    VFS_TEXT_BYTES = 512, /* longer text fields are cut */
    VFS_TEXT_MAX = 4 * VFS_TEXT_BYTES + 1
};

struct vfs_node {
    const char *name;
    const struct ucs_field *field;   /* set for a file */
    const struct vfs_record *record; /* set for a record's own directory */
    STAILQ_HEAD(, vfs_node) children;
    STAILQ_ENTRY(vfs_node) sibling;
    void *by_name; /* the children, for tsearch */
};

struct vfs_schema {
    char kind[UCS_PAGES_NAME_MAX + 1]; /* raw */
    struct ucs_field *fields;          /* with raw names */
    size_t field_count;
    struct vfs_node *files; /* shared by all its records */
};

struct vfs_record {
    const struct vfs_schema *schema;
    const struct vfs_record *parent;
    struct vfs_node *directory;
    const struct ucs_slot *slot; /* NULL for the process */
    const char *contents;
    size_t size;
    uint64_t serial;
};

struct vfs_tree {
    struct vfs_record *records; /* the process, then the others, oldest first */
    size_t record_count;
    struct vfs_schema process_schema, schemas[UCS_PAGES_MAX_SCHEMAS];
};

/* A place in the tree. A directory holds both its record's files and the records below. */
struct vfs_place {
    const struct vfs_record *record;
    const struct vfs_node *files, *records; /* either may be NULL */
};

struct vfs_value {
    bool is_number; /* in decimal; hexadecimal counts as text */
    bool negative;
    uint64_t number; /* two's complement if negative */
    char text[VFS_TEXT_MAX];
};

/* The files at the top are `schema`'s view of `contents`. The tree points there and at `pages`. */
struct vfs_tree *vfs_tree_read(const void *pages, size_t size, const struct ucs_schema *schema,
                               const void *contents);
void vfs_tree_free(struct vfs_tree *tree);

struct vfs_place vfs_top_of(const struct vfs_record *record);
/* Moves to a child, or returns false. */
bool vfs_enter(struct vfs_place *place, const char *name);
/* Follows a relative path, or returns false. */
bool vfs_follow(struct vfs_place *place, const char *path);
typedef void vfs_visitor(const char *name, const struct vfs_place *child, void *argument);
void vfs_list(const struct vfs_place *place, vfs_visitor *visit, void *argument);

/* NULL for a directory. */
static inline const struct ucs_field *vfs_field_at(const struct vfs_place *place)
{
    return place->files ? place->files->field : NULL;
}

/* False if the record has been withdrawn. */
bool vfs_read(const struct vfs_record *record, const struct ucs_field *field,
              struct vfs_value *value);

/* Exits if an allocation gave NULL. */
void *vfs_allocated(void *memory);

#endif
