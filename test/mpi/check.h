/* Data that tells where it belongs, and checks that end the job. Shared by the MPI and OpenSHMEM
 * programs. */
#ifndef TEST_MPI_CHECK_H
#define TEST_MPI_CHECK_H

#include <stdbool.h>
#include <stddef.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
void check(bool holds, const char *text, const char *file, int line);

/* Zeroed; never NULL. */
void *allocate(size_t length);

/* Bytes that depend on the seed and on their offset, so that misplaced data shows. */
void fill(void *buffer, size_t length, unsigned seed);
bool is_filled(const void *buffer, size_t length, unsigned seed);
bool is_zero(const void *buffer, size_t length);

/* A job can succeed on the system's UCX without a word. If EXPECTED_LIBUCP is set, this requires
 * that file to be the one libucp in the process. */
void check_library(void);

#endif
