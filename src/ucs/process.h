/*
 * What the whole process shares. A module links its own copy of UCS and is handed this pointer, so
 * that the library exports nothing for it.
 */
#ifndef UCS_PROCESS_H
#define UCS_PROCESS_H

#include "ucs/base.h"

#include <pthread.h>
#include <sys/stat.h>

enum {
    UCS_LOG_KINDS = 251 /* a prime, since the kind is the address of the format */
};

struct ucs_process {
    _Atomic uint32_t *_Atomic log_level; /* an index into ucs_log_levels */
    struct ucs_pages *pages;             /* published counters */
    pthread_mutex_t descriptors_lock;
    uint8_t *descriptors; /* a bitmap of those that we own */
    size_t descriptor_bytes;
    struct ucs_log_allowance {
        _Atomic uint64_t end, window, lines;
    } log_allowances[UCS_LOG_KINDS];
};

extern struct ucs_process *ucs_process;

/*
 * Takes note of a new descriptor, or of -1, and returns it. A forked child gets a dead one in its
 * place, so that it cannot keep our connections open after we die, nor disturb them.
 */
int ucs_own_fd(int fd);
/* Closes an owned descriptor; ignores -1 and keeps errno. */
void ucs_close_fd(int fd);
/* Renumbers 0 to 2: in a program that has closed stderr, its messages would be written to ours. */
int ucs_move_fd_up(int fd);
/* Fails if fewer are left than a worker needs. A search for devices would then miss some. */
ucs_status_t ucs_check_descriptors(void);

/* Like ftruncate, but passing ulimit -f raises no SIGXFSZ. */
int ucs_resize_file(int fd, size_t size);
/* An owned file in memory, or -1. Its seals promise those who map it that it will not shrink. */
int ucs_sealed_file(const char *name, size_t size);
/*
 * Opens, as an owned descriptor, what another process has open as `fd`. Gives -1 unless that is a
 * regular file whose inode number has these low bits.
 */
int ucs_open_peer_file(pid_t pid, int fd, uint32_t inode, int flags, struct stat *file);

/* Logs an error if the kernel refuses. */
ucs_status_t ucs_secret(uint64_t *value);
/* The same, for values that must at least differ: it does not fail. */
uint64_t ucs_random(void);
/* Equal for the processes under one running kernel, whatever their namespaces. */
uint64_t ucs_host_id(void);
/* This process's rank as its MPI launcher gave it, or -1. */
int ucs_mpi_rank(void);
/* The status that best describes a system error. */
ucs_status_t ucs_errno_status(int error);

#endif
