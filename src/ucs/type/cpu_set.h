/* A set of processors, laid out like cpu_set_t but usable without _GNU_SOURCE. */
#ifndef UCS_TYPE_CPU_SET_H
#define UCS_TYPE_CPU_SET_H

#include <stddef.h>
#include <string.h>

typedef unsigned long ucs_cpu_mask_t;

#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (sizeof(ucs_cpu_mask_t) * 8)

typedef struct {
    ucs_cpu_mask_t ucs_bits[UCS_CPU_SETSIZE / UCS_NCPUBITS];
} ucs_cpu_set_t;

/* Processors beyond the set's size are never members. */
static inline void ucs_cpu_assign(size_t cpu, ucs_cpu_set_t *set, int member)
{
    if (cpu < UCS_CPU_SETSIZE) {
        ucs_cpu_mask_t *word = &set->ucs_bits[cpu / UCS_NCPUBITS];
        ucs_cpu_mask_t bit = 1ul << cpu % UCS_NCPUBITS;

        *word = member ? *word | bit : *word & ~bit;
    }
}

static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    return cpu >= 0 && cpu < UCS_CPU_SETSIZE &&
           (set->ucs_bits[cpu / UCS_NCPUBITS] >> cpu % UCS_NCPUBITS & 1);
}

#define UCS_CPU_ZERO(set) ((void)memset(set, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) ucs_cpu_assign(cpu, set, 1)
#define UCS_CPU_CLR(cpu, set) ucs_cpu_assign(cpu, set, 0)

#endif
