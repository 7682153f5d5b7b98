/* Names objects by numbers that can be given to a peer: a stale or made-up one finds nothing. */
#ifndef UCS_TABLE_H
#define UCS_TABLE_H

#include "ucs/base.h"

struct ucs_table_slot {
    uint64_t id; /* a salt above the slot's index; in a free slot, the next free index */
    void *object;
};

/* All zeros is an empty table. */
struct ucs_table {
    struct ucs_table_slot *slots;
    uint32_t size, first_free;
};

bool ucs_table_grow(struct ucs_table *table);
void ucs_table_cleanup(struct ucs_table *table);

/* `salt` should differ from use to use. Returns 0, which is never an id, when memory is short. */
static inline uint64_t ucs_table_add(struct ucs_table *table, void *object, uint32_t salt)
{
    const uint32_t index = table->first_free;

    if (index == table->size && !ucs_table_grow(table))
        return 0;

    struct ucs_table_slot *slot = &table->slots[index];

    table->first_free = (uint32_t)slot->id;
    *slot = (struct ucs_table_slot){(uint64_t)(salt ? salt : 1) << 32 | index, object};
    return slot->id;
}

static inline void *ucs_table_find(const struct ucs_table *table, uint64_t id)
{
    const uint32_t index = (uint32_t)id;

    return index < table->size && table->slots[index].id == id ? table->slots[index].object : NULL;
}

static inline void ucs_table_remove(struct ucs_table *table, uint64_t id)
{
    table->slots[(uint32_t)id] = (struct ucs_table_slot){table->first_free, NULL};
    table->first_free = (uint32_t)id;
}

#endif
