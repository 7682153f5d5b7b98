/* Which release of the UCP interface these headers describe. Weft's own version is in weft.pc. */
#ifndef UCP_VERSION_H_
#define UCP_VERSION_H_

#define UCP_API_MAJOR 1
#define UCP_API_MINOR 22

#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION_MAJOR_SHIFT 24

/* Orders releases, in C and in #if. */
#define UCP_VERSION(x, y) ((x) << UCP_VERSION_MAJOR_SHIFT | (y) << UCP_VERSION_MINOR_SHIFT)

#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

#endif
