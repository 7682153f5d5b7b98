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
    UCS_CACHE_LINE = 64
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

/* memcpy that makes no call for the small sizes which set the message rate. */
UCS_INLINE void ucs_copy(void *to, const void *from, size_t length)
{
    char *target = (char *)to;
    const char *source = (const char *)from;

    if (length - 8 <= 8) {
        memcpy(target, source, 8);
        memcpy(target + length - 8, source + length - 8, 8);
    } else if (length - 16 <= 16) {
        memcpy(target, source, 16);
        memcpy(target + length - 16, source + length - 16, 16);
    } else if (length - 32 <= 32) {
        memcpy(target, source, 32);
        memcpy(target + length - 32, source + length - 32, 32);
    } else if (length != 0) {
        memcpy(target, source, length);
    }
}

#endif
