/* The parts of `weft vfs`. They print the cause and exit when they fail. */
#ifndef VFS_VFS_H
#define VFS_VFS_H

#include "tools/vfs/processes.h"

/* Writes to stdout: `add` is called for each process, and then `finish`, which may be NULL. */
struct vfs_format {
    vfs_process_visitor *add;
    void (*finish)(void);
};

extern const struct vfs_format vfs_as_tree, vfs_as_json, vfs_as_prometheus;

extern const struct fuse_operations vfs_operations;

void vfs_mount(const char *directory, bool foreground);
void vfs_unmount(const char *directory);

#endif
