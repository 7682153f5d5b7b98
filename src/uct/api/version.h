/* Open MPI's configure takes a library for UCX only if this header exists. Weft's transport
 * interface is private, so the number is one that Open MPI's btl/uct refuses to be built with:
 * release 4 wants a minor of at most 8, and release 5 a major of at least 1. */
#ifndef UCT_API_VERSION_H
#define UCT_API_VERSION_H

#define UCT_VERNO_MAJOR 0
#define UCT_VERNO_MINOR 99

#endif
