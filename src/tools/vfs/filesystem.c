/* The filesystem's operations. They run on one thread, and none waits for an application. */
#include "tools/vfs/vfs.h"

#include <errno.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>

struct target {
    struct vfs_process *process; /* NULL at the root */
    struct vfs_place place;
    bool is_file, writable;
    struct vfs_value value;
};

struct listing {
    void *buffer;
    fuse_fill_dir_t fill;
};

static bool caller_may_see(const struct vfs_process *process)
{
    const uid_t caller = fuse_get_context()->uid;

    return caller == 0 || caller == process->owner;
}

static bool resolve(const char *path, struct target *target)
{
    const char *rest = strchrnul(++path, '/');
    const pid_t pid = vfs_parse_pid(path, rest - path);

    target->is_file = false;
    target->writable = strcmp(rest, "/" VFS_LOG_LEVEL_FILE) == 0;
    target->process = pid ? vfs_find(pid) : NULL;
    if (!target->process)
        return !*path;
    target->place = vfs_top_of(target->process->tree->records);
    if (!caller_may_see(target->process) || !vfs_follow(&target->place, rest))
        return false;

    const struct ucs_field *field = vfs_field_at(&target->place);

    target->is_file = field;
    return !field || vfs_read(target->place.record, field, &target->value);
}

/* An open file keeps the value that it was opened with, even when its process has gone. */
static char *text_of(const struct fuse_file_info *file)
{
    return (char *)(uintptr_t)file->fh;
}

static int get_attributes(const char *path, struct stat *attributes, struct fuse_file_info *file)
{
    struct target target;

    /* The size is 0, as in /proc: a value can change between stat and read. */
    *attributes = (struct stat){.st_mode = S_IFREG | 0400, .st_nlink = 1};
    clock_gettime(CLOCK_REALTIME, &attributes->st_mtim);
    attributes->st_atim = attributes->st_ctim = attributes->st_mtim;
    if (!path || !resolve(path, &target))
        return file && file->fh ? 0 : -ENOENT;
    attributes->st_uid = target.process ? target.process->owner : fuse_get_context()->uid;
    if (!target.is_file)
        attributes->st_mode = S_IFDIR | (target.process ? 0500 : 0555);
    else if (target.writable)
        attributes->st_mode |= 0200;
    return 0;
}

static void list_name(const struct listing *listing, const char *name, mode_t type)
{
    listing->fill(listing->buffer, name, &(struct stat){.st_mode = type}, 0, 0);
}

static void list_entry(const char *name, const struct vfs_place *place, void *listing)
{
    list_name(listing, name, vfs_field_at(place) ? S_IFREG : S_IFDIR);
}

static void list_process(struct vfs_process *process, void *listing)
{
    char name[16];

    snprintf(name, sizeof(name), "%d", process->pid);
    if (caller_may_see(process))
        list_name(listing, name, S_IFDIR);
}

static int read_directory(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                          struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    struct listing listing = {buffer, fill};
    struct target target;

    (void)offset, (void)file, (void)flags;
    if (!path || !resolve(path, &target))
        return -ENOENT;
    list_name(&listing, ".", S_IFDIR);
    list_name(&listing, "..", S_IFDIR);
    if (target.process)
        vfs_list(&target.place, list_entry, &listing);
    else
        vfs_find_all(list_process, &listing);
    return 0;
}

static int open_file(const char *path, struct fuse_file_info *file)
{
    struct target target;
    char *text;

    if (!resolve(path, &target) || !target.is_file)
        return -ENOENT;
    if ((file->flags & O_ACCMODE) != O_RDONLY && !target.writable)
        return -EACCES;
    if (asprintf(&text, "%s\n", target.value.text) < 0)
        return -ENOMEM;
    file->fh = (uintptr_t)text;
    return 0;
}

static int read_file(const char *path, char *buffer, size_t size, off_t offset,
                     struct fuse_file_info *file)
{
    const size_t length = strlen(text_of(file)), start = MIN((size_t)offset, length);

    (void)path;
    size = MIN(size, length - start);
    memcpy(buffer, text_of(file) + start, size);
    return (int)size;
}

static int write_file(const char *path, const char *buffer, size_t size, off_t offset,
                      struct fuse_file_info *file)
{
    struct target target;
    char text[64] = "";

    (void)file;
    if (!path || !resolve(path, &target))
        return -ESRCH;
    if (size >= sizeof(text) || memchr(buffer, '\0', size))
        return -EINVAL;
    memcpy(text, buffer, size);
    /* Some programs write the end of the line on its own. */
    if (offset > 0 && strcmp(text, "\n") == 0)
        return 1;

    const int error = vfs_set_log_level(target.process, text);

    return error ? -error : (int)size;
}

static int release_file(const char *path, struct fuse_file_info *file)
{
    (void)path;
    free(text_of(file));
    return 0;
}

static void *start(struct fuse_conn_info *connection, struct fuse_config *config)
{
    (void)connection;
    /* What the kernel remembered would be stale, and would be shown to every user. */
    config->entry_timeout = config->attr_timeout = config->negative_timeout = 0;
    config->direct_io = 1;
    return NULL;
}

const struct fuse_operations vfs_operations = {
    .init = start,
    .getattr = get_attributes,
    .readdir = read_directory,
    .open = open_file,
    .read = read_file,
    .write = write_file,
    .release = release_file,
};
