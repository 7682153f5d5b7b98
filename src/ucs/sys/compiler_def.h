/* Small macros that UCP programs take from these headers. */
#ifndef UCS_SYS_COMPILER_DEF_H
#define UCS_SYS_COMPILER_DEF_H

#define UCS_BIT(position) (1ul << (position))

/* The lowest `bits` bits, for 0 to 64. */
#define UCS_MASK(bits) ((bits) < 64 ? UCS_BIT((bits)&63) - 1 : ~0ul)

#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((char *)(pointer) + (bytes)))

#define UCS_V_UNUSED __attribute__((unused))

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#define UCS_STATIC_ASSERT(condition) static_assert(condition, #condition);
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#define UCS_STATIC_ASSERT(condition) _Static_assert(condition, #condition);
#endif

#endif
