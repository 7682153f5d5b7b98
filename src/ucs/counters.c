#include "ucs/counters.h"

#include <stdlib.h>

void *ucs_publish(const struct ucs_schema *schema, const void *parent, const char *name_format, ...)
{
    const size_t size = ucs_align_up(schema->size, UCS_CACHE_LINE);
    void *record = aligned_alloc(UCS_CACHE_LINE, size);

    (void)parent, (void)name_format;
    return record ? memset(record, 0, size) : NULL;
}

void ucs_unpublish(void *record)
{
    free(record);
}
