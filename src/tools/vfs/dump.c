/* The tree as indented text, and as JSON. */
#include "tools/vfs/vfs.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

static void print_entry(const char *name, const struct vfs_place *place, void *argument)
{
    const struct ucs_field *field = vfs_field_at(place);
    const int indent = *(int *)argument;
    struct vfs_value value;

    if (!field) {
        printf("%*s%s/\n", indent, "", name);
        vfs_list(place, print_entry, &(int){indent + 2});
    } else if (vfs_read(place->record, field, &value)) {
        printf("%*s%s:%s%s\n", indent, "", name, *value.text ? " " : "", value.text);
    }
}

static void visit_process(const struct vfs_process *process, vfs_visitor *visit, void *argument)
{
    const struct vfs_place top = vfs_top_of(process->tree->records);
    char name[16];

    snprintf(name, sizeof(name), "%d", process->pid);
    visit(name, &top, argument);
}

static void print_process(struct vfs_process *process, void *argument)
{
    (void)argument;
    visit_process(process, print_entry, &(int){0});
}

const struct vfs_format vfs_as_tree = {print_process, NULL};

static json_t *json_of(const struct vfs_value *value)
{
    if (!value->is_number)
        return json_string_nocheck(value->text);
    if (value->negative || value->number <= INT64_MAX)
        return json_integer((json_int_t)value->number);
    return json_real((double)value->number);
}

static void add_entry(const char *name, const struct vfs_place *place, void *object)
{
    const struct ucs_field *field = vfs_field_at(place);
    struct vfs_value value;

    if (field && !vfs_read(place->record, field, &value))
        return;

    json_t *entry = vfs_allocated(field ? json_of(&value) : json_object());

    if (!field)
        vfs_list(place, add_entry, entry);
    json_object_set_new_nocheck(object, name, entry);
}

static json_t *json_document(void)
{
    static json_t *document;

    if (!document)
        document = vfs_allocated(json_object());
    return document;
}

static void add_process(struct vfs_process *process, void *argument)
{
    (void)argument;
    visit_process(process, add_entry, json_document());
}

static void print_json(void)
{
    char *text = vfs_allocated(json_dumps(json_document(), JSON_COMPACT));

    puts(text);
    free(text);
}

const struct vfs_format vfs_as_json = {add_process, print_json};
