/*
 * The tree in Prometheus's text format. A file becomes the metric weft_KIND_FILE, with a label for
 * each record above it. Text goes in the label `value` of weft_KIND_FILE_info.
 */
#include "tools/vfs/vfs.h"

#include <ctype.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

/* The format wants a metric's samples together, whichever process they come from. */
struct metric {
    char name[128];
    FILE *samples;
    char *text;
    size_t length;
};

static void *metrics; /* by name, for tsearch */

static void make_identifier(char *name)
{
    for (char *c = name; *c; c++)
        if (!isalnum((unsigned char)*c) || (c == name && !isalpha((unsigned char)*c)))
            *c = '_';
}

static const char *short_kind(const struct vfs_record *record)
{
    return basename(record->schema->kind);
}

static int compare_metrics(const void *left, const void *right)
{
    return strcmp(((const struct metric *)left)->name, ((const struct metric *)right)->name);
}

static struct metric *metric_for(const struct vfs_record *record, const struct ucs_field *field,
                                 bool is_number)
{
    struct metric key = {0};

    snprintf(key.name, sizeof(key.name), "weft_%s_%s%s", short_kind(record), field->name,
             is_number ? "" : "_info");
    make_identifier(key.name);

    struct metric **metric = vfs_allocated(tsearch(&key, &metrics, compare_metrics));

    if (*metric == &key) {
        *metric = vfs_allocated(malloc(sizeof(key)));
        **metric = key;
        (*metric)->samples = vfs_allocated(open_memstream(&(*metric)->text, &(*metric)->length));
    }
    return *metric;
}

static void put_label(FILE *stream, const char *name, const char *value)
{
    fprintf(stream, ",%s=\"", name);
    for (; *value; value++) {
        if (*value == '"' || *value == '\\')
            putc_unlocked('\\', stream);
        putc_unlocked(*value, stream);
    }
    putc_unlocked('"', stream);
}

/* Returns the record's depth. `*labels` is what `stream` holds. */
static int put_ancestry(FILE *stream, char *const *labels, const struct vfs_record *record)
{
    if (!record->parent)
        return 0;

    const int depth = put_ancestry(stream, labels, record->parent) + 1;
    char name[UCS_PAGES_NAME_MAX + 16], pattern[sizeof(name) + 4];

    strcpy(name, short_kind(record));
    make_identifier(name);
    snprintf(pattern, sizeof(pattern), ",%s=\"", name);
    fflush(stream);
    /* A repeated label would spoil the whole scrape. Leading underscores are reserved. */
    if (!isalpha((unsigned char)*name) || strcmp(name, "pid") == 0 || strcmp(name, "value") == 0 ||
        strncmp(name, "level", 5) == 0 || strstr(*labels, pattern))
        snprintf(name, sizeof(name), "level%d", depth);
    put_label(stream, name, record->directory->name);
    return depth;
}

static char *labels_of(const struct vfs_process *process, const struct vfs_record *record)
{
    char *labels;
    size_t length;
    FILE *stream = vfs_allocated(open_memstream(&labels, &length));

    fprintf(stream, "{pid=\"%d\"", process->pid);
    if (process->summary.mpi_rank >= 0)
        fprintf(stream, ",rank=\"%d\"", process->summary.mpi_rank);
    put_ancestry(stream, &labels, record);
    fclose(stream);
    return vfs_allocated(labels);
}

static void add_record(const struct vfs_process *process, const struct vfs_record *record)
{
    char *labels = labels_of(process, record);
    struct vfs_value value;

    for (size_t i = 0; i < record->schema->field_count; i++) {
        const struct ucs_field *field = &record->schema->fields[i];

        if (!vfs_read(record, field, &value) || !*value.text)
            continue;

        const struct metric *metric = metric_for(record, field, value.is_number);

        fprintf(metric->samples, "%s%s", metric->name, labels);
        if (!value.is_number)
            put_label(metric->samples, "value", value.text);
        fprintf(metric->samples, "} %s\n", value.is_number ? value.text : "1");
    }
    free(labels);
}

static void add_process(struct vfs_process *process, void *argument)
{
    (void)argument;
    for (size_t i = 0; i < process->tree->record_count; i++)
        add_record(process, &process->tree->records[i]);
}

static void print_metric(const void *node, VISIT visit, int depth)
{
    struct metric *metric = *(struct metric *const *)node;

    (void)depth;
    if (visit != postorder && visit != leaf)
        return;
    fclose(metric->samples);
    printf("# TYPE %s untyped\n", metric->name);
    fwrite(vfs_allocated(metric->text), 1, metric->length, stdout);
    free(metric->text);
}

static void print_metrics(void)
{
    twalk(metrics, print_metric);
    tdestroy(metrics, free);
    metrics = NULL;
}

const struct vfs_format vfs_as_prometheus = {add_process, print_metrics};
