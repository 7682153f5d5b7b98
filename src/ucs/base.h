/* Small helpers that every layer uses. */
#ifndef UCS_BASE_H
#define UCS_BASE_H

#include "ucs/type/status.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#define ucs_likely(condition) __builtin_expect(!!(condition), 1)
#define ucs_unlikely(condition) __builtin_expect(!!(condition), 0)
#define ucs_count_of(array) (sizeof(array) / sizeof((array)[0]))
#define UCS_INLINE static inline __attribute__((always_inline))
#define UCS_NOINLINE __attribute__((noinline))
#define UCS_PRINTF(text, first) __attribute__((format(printf, text, first)))

#define UCS_MICROSECOND UINT64_C(1000)
#define UCS_MILLISECOND UINT64_C(1000000)
#define UCS_SECOND UINT64_C(1000000000)

enum {
    UCS_CACHE_LINE = 64,
    UCS_SHORT_COPY = 64,
};

/* Nanoseconds on the monotonic clock. */
static inline uint64_t ucs_now(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * UCS_SECOND + (uint64_t)now.tv_nsec;
}

/* `alignment` is a power of two. */
static inline size_t ucs_align_up(size_t value, size_t alignment)
{
    return (value + alignment - 1) & ~(alignment - 1);
}

/* Whether [address, address + length) lies inside [base, base + size), without overflow. */
static inline bool ucs_range_within(uint64_t address, uint64_t length, uint64_t base, uint64_t size)
{
    return length <= size && address - base <= size - length;
}

UCS_INLINE void ucs_prefetch_for_write(const void *address)
{
#ifdef __x86_64__
    /* The builtin only reads, unless the whole build is for newer processors. */
    __asm__("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/*
 * memcpy into lines that another core holds. A string instruction overwrites them without fetching
 * them first, which between distant cores is up to four times faster; libc does not always use one.
 */
UCS_INLINE void ucs_copy_over(void *to, const void *from, size_t length)
{
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
    if (length >= 960) {
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
        return;
    }
#endif
    memcpy(to, from, length);
}

/* Copies the first and the last `piece` bytes, which is all if there are up to twice as many. */
UCS_INLINE void ucs_copy_ends(void *to, const void *from, size_t length, size_t piece)
{
    memcpy(to, from, piece);
    memcpy((char *)to + length - piece, (const char *)from + length - piece, piece);
}

/* memcpy that makes no call up to UCS_SHORT_COPY, the sizes which set the message rate. */
UCS_INLINE void ucs_copy(void *to, const void *from, size_t length)
{
    if (ucs_likely(length - 8 <= 8))
        ucs_copy_ends(to, from, length, 8);
    else if (length > UCS_SHORT_COPY)
        memcpy(to, from, length);
    else if (length > 32)
        ucs_copy_ends(to, from, length, 32);
    else if (length > 16)
        ucs_copy_ends(to, from, length, 16);
    else if (length >= 4)
        ucs_copy_ends(to, from, length, 4);
    else if (length >= 2)
        ucs_copy_ends(to, from, length, 2);
    else if (length)
        memcpy(to, from, 1);
}

#endif
