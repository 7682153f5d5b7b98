/* Finds the processes that publish counters, through /proc. They take no part, and cannot tell. */
#ifndef VFS_PROCESSES_H
#define VFS_PROCESSES_H

#include "tools/vfs/tree.h"

#include <sys/types.h>

#define VFS_LOG_LEVEL_FILE "ucs/global_opts/log_level"

/* The record at the top of a process's tree. */
struct vfs_summary {
    char command[sizeof(((struct ucs_pages_header *)0)->command)];
    char state[16];
    char log_level[8];
    int32_t mpi_rank;
};

struct vfs_process {
    pid_t pid;
    uid_t owner; /* root for a process that its own user may not inspect */
    struct vfs_tree *tree;
    struct vfs_summary summary;

    LIST_ENTRY(vfs_process) link;
    char pages_path[48];
    ino_t inode;
    const struct ucs_pages_header *pages;
    size_t size;
    uint64_t changes;   /* that the tree reflects */
    uint64_t next_read; /* the earliest time to read it again */
};

/*
 * The process, brought up to date; or NULL if it has gone, publishes nothing or is not ours to see.
 * It is kept from call to call, but pointers into its tree last only until it is next looked up.
 */
struct vfs_process *vfs_find(pid_t pid);
typedef void vfs_process_visitor(struct vfs_process *process, void *argument);
/* In order of pid. */
void vfs_find_all(vfs_process_visitor *visit, void *argument);
/* Lets go of the pages of processes that have gone. */
void vfs_sweep(void);

/* Takes a level as typed. Returns 0, or an errno: EINVAL if there is no such level. */
int vfs_set_log_level(const struct vfs_process *process, const char *text);

/* Accepts only the plain decimal form; 0 for anything else. */
pid_t vfs_parse_pid(const char *text, size_t length);

#endif
