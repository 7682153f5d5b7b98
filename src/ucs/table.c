#include "ucs/table.h"

#include <stdlib.h>

bool ucs_table_grow(struct ucs_table *table)
{
    const uint32_t size = table->size ? 2 * table->size : 16;
    struct ucs_table_slot *slots = size ? reallocarray(table->slots, size, sizeof(*slots)) : NULL;

    if (!slots)
        return false;
    for (uint32_t index = table->size; index < size; index++)
        slots[index] = (struct ucs_table_slot){index + 1, NULL};
    table->slots = slots;
    table->size = size;
    return true;
}

void ucs_table_cleanup(struct ucs_table *table)
{
    free(table->slots);
    *table = (struct ucs_table){0};
}
