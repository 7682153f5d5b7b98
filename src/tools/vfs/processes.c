#include "tools/vfs/processes.h"

#include "ucs/log.h"

#include <dirent.h>
#include <errno.h>
#include <error.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum {
    LARGE_TREE = 2000, /* records */
    PATH_SIZE = 48
};

static LIST_HEAD(, vfs_process) known = LIST_HEAD_INITIALIZER(known);

pid_t vfs_parse_pid(const char *text, size_t length)
{
    if (length == 0 || length > 9 || *text == '0' || strspn(text, "0123456789") != length)
        return 0;
    return (pid_t)strtol(text, NULL, 10);
}

static dev_t memfd_device(void)
{
    static struct stat sample;

    if (!sample.st_mode) {
        const int fd = memfd_create("sample", MFD_CLOEXEC);

        if (fd < 0 || fstat(fd, &sample) != 0)
            error(EXIT_FAILURE, errno, "cannot create a memfd");
        close(fd);
    }
    return sample.st_dev;
}

/* 0 unless it is a memfd. Never waits for a network or FUSE filesystem that the file may be on. */
static ino_t memfd_inode(const char *path)
{
    struct statx file;

    if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_INO, &file) != 0 ||
        makedev(file.stx_dev_major, file.stx_dev_minor) != memfd_device())
        return 0;
    return file.stx_ino;
}

/* Pins the file before it opens it: by now the descriptor may name a device, or anything else. */
static int open_pages(const struct vfs_process *process, int mode)
{
    const int pinned = open(process->pages_path, O_PATH | O_CLOEXEC);
    char path[PATH_SIZE];
    int fd = -1;

    if (pinned < 0)
        return -1;
    snprintf(path, sizeof(path), "/proc/self/fd/%d", pinned);
    if (memfd_inode(path) == process->inode)
        fd = open(path, mode | O_NONBLOCK | O_CLOEXEC);
    close(pinned);
    return fd;
}

static void unmap_pages(struct vfs_process *process)
{
    vfs_tree_free(process->tree);
    if (process->pages)
        munmap((void *)process->pages, process->size);
    process->tree = NULL;
    process->pages = NULL;
}

static bool map_pages(struct vfs_process *process)
{
    const int fd = open_pages(process, O_RDONLY);
    void *pages = MAP_FAILED;
    struct stat file;

    if (fd < 0)
        return false;

    /* A file that could shrink would fault under us. */
    const int seals = fcntl(fd, F_GET_SEALS);

    if (seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &file) == 0 &&
        file.st_size >= UCS_PAGES_BLOCK) {
        process->size = MIN(file.st_size, (off_t)UCS_PAGES_MAX_BLOCKS * UCS_PAGES_BLOCK);
        pages = mmap(NULL, process->size, PROT_READ, MAP_SHARED, fd, 0);
    }
    close(fd);
    process->pages = pages == MAP_FAILED ? NULL : pages;
    return process->pages;
}

static const char *state_name(char letter)
{
    switch (letter) {
    case 'R':
        return "running";
    case 'T':
    case 't':
        return "stopped";
    case 'D':
        return "blocked";
    default:
        return "sleeping";
    }
}

/* Returns the pid that the process knows itself by. Unlike stat and cmdline, status never waits. */
static pid_t read_status(struct vfs_process *process)
{
    char path[PATH_SIZE], *line = NULL;
    size_t room = 0;
    pid_t own_pid = process->pid;

    snprintf(path, sizeof(path), "/proc/%d/status", process->pid);

    FILE *status = fopen(path, "re");

    if (!status)
        return 0;
    while (getline(&line, &room, status) > 0) {
        char letter;

        if (sscanf(line, "State: %c", &letter) == 1)
            strcpy(process->summary.state, state_name(letter));
        else if (strncmp(line, "NSpid:\t", 7) == 0)
            own_pid = (pid_t)strtol(strrchr(line, '\t'), NULL, 10);
    }
    free(line);
    fclose(status);
    return own_pid;
}

static const char *level_name(uint32_t level)
{
    const char *const *name = ucs_log_levels;

    while (level-- && name[1])
        name++;
    return *name;
}

static bool summarise(struct vfs_process *process)
{
    const struct ucs_pages_header *header = process->pages;
    struct vfs_summary *summary = &process->summary;
    char path[PATH_SIZE];
    struct stat descriptors;

    /* The pid rules out a process that merely holds another's pages, such as a child before exec.
     */
    snprintf(path, sizeof(path), "/proc/%d/fd", process->pid);
    if (header->magic != UCS_PAGES_MAGIC || header->pid != read_status(process) ||
        stat(path, &descriptors) != 0)
        return false;
    process->owner = descriptors.st_uid;
    memcpy(summary->command, header->command, sizeof(summary->command));
    summary->mpi_rank = header->mpi_rank;
    strcpy(summary->log_level, level_name(header->log_level));
    return true;
}

static bool read_tree(struct vfs_process *process)
{
    static const struct ucs_field fields[] = {
        UCS_FIELD(struct vfs_summary, mpi_rank, "mpi_rank", SIGNED),
        UCS_FIELD(struct vfs_summary, command, "command", TEXT),
        UCS_FIELD(struct vfs_summary, state, "state", TEXT),
        UCS_FIELD(struct vfs_summary, log_level, VFS_LOG_LEVEL_FILE, TEXT),
        {0}};
    const struct ucs_schema schema = {"process", sizeof(struct vfs_summary),
                                      process->summary.mpi_rank < 0 ? fields + 1 : fields};
    const uint64_t start = ucs_now();

    /* Noted before the size is, so that no later growth is missed. */
    process->changes = process->pages->changes;
    unmap_pages(process);
    if (!map_pages(process))
        return false;
    process->tree = vfs_tree_read(process->pages, process->size, &schema, &process->summary);

    /* A walk over a large process that churns would otherwise read it all again at every step. */
    if (process->tree->record_count > LARGE_TREE)
        process->next_read = ucs_now() + MIN(10 * (ucs_now() - start), UCS_SECOND);
    return true;
}

static bool is_current(const struct vfs_process *process)
{
    return memfd_inode(process->pages_path) == process->inode;
}

static bool refresh(struct vfs_process *process)
{
    if (!summarise(process))
        return false;
    if (process->tree &&
        (process->changes == process->pages->changes || ucs_now() < process->next_read))
        return true;
    return read_tree(process);
}

static void forget(struct vfs_process *process)
{
    LIST_REMOVE(process, link);
    unmap_pages(process);
    free(process);
}

static struct vfs_process *attach(pid_t pid, const char *descriptor)
{
    struct vfs_process *process = vfs_allocated(calloc(1, sizeof(*process)));

    LIST_INSERT_HEAD(&known, process, link);
    process->pid = pid;
    snprintf(process->pages_path, sizeof(process->pages_path), "/proc/%d/fd/%.10s", pid,
             descriptor);
    process->inode = memfd_inode(process->pages_path);
    if (process->inode && map_pages(process) && refresh(process))
        return process;
    forget(process);
    return NULL;
}

static struct vfs_process *discover(pid_t pid)
{
    static const char wanted[] = "/memfd:" UCS_PAGES_NAME " (deleted)";
    char path[PATH_SIZE], target[sizeof(wanted)];
    struct vfs_process *process = NULL;

    snprintf(path, sizeof(path), "/proc/%d/fd", pid);

    DIR *descriptors = opendir(path);

    if (!descriptors)
        return NULL;
    for (struct dirent *entry; !process && (entry = readdir(descriptors));)
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof(target)) ==
                sizeof(wanted) - 1 &&
            memcmp(target, wanted, sizeof(wanted) - 1) == 0)
            process = attach(pid, entry->d_name);
    closedir(descriptors);
    return process;
}

struct vfs_process *vfs_find(pid_t pid)
{
    struct vfs_process *process;

    LIST_FOREACH (process, &known, link)
        if (process->pid == pid)
            break;
    if (process && is_current(process) && refresh(process))
        return process;
    if (process)
        forget(process);
    return discover(pid);
}

void vfs_find_all(vfs_process_visitor *visit, void *argument)
{
    DIR *proc = opendir("/proc");

    if (!proc)
        error(EXIT_FAILURE, errno, "cannot read /proc");
    for (struct dirent *entry; (entry = readdir(proc));) {
        const pid_t pid = vfs_parse_pid(entry->d_name, strlen(entry->d_name));
        struct vfs_process *process = pid ? vfs_find(pid) : NULL;

        if (process)
            visit(process, argument);
    }
    closedir(proc);
}

void vfs_sweep(void)
{
    for (struct vfs_process *process = LIST_FIRST(&known), *next; process; process = next) {
        next = LIST_NEXT(process, link);
        if (!is_current(process))
            forget(process);
    }
}

int vfs_set_log_level(const struct vfs_process *process, const char *text)
{
    char word[sizeof(process->summary.log_level) + 1], more;
    uint32_t level = 0;

    if (sscanf(text, "%8s %c", word, &more) != 1)
        return EINVAL;
    while (ucs_log_levels[level] && strcasecmp(word, ucs_log_levels[level]) != 0)
        level++;
    if (!ucs_log_levels[level])
        return EINVAL;

    const int fd = open_pages(process, O_WRONLY);

    if (fd < 0)
        return ESRCH;

    const off_t offset = offsetof(struct ucs_pages_header, log_level);
    const int result = pwrite(fd, &level, sizeof(level), offset) < 0 ? errno : 0;

    close(fd);
    return result;
}
