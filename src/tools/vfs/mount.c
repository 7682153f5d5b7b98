/* Mounting, serving and unmounting. However the daemon ends, no dead mount stays. */
#include "tools/vfs/vfs.h"

#include <errno.h>
#include <error.h>
#include <fuse.h>
#include <fuse_lowlevel.h>
#include <mntent.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOUNT_OPTIONS "-ofsname=weft,subtype=weft"

/* Absolute, and found without a look inside, which fails when the mount is dead. */
static char *mount_point(const char *directory)
{
    char *copy = vfs_allocated(strdup(directory));

    for (size_t length = strlen(copy); length > 1 && copy[length - 1] == '/';)
        copy[--length] = '\0';

    char *path = realpath(copy, NULL);

    if (!path)
        error(EXIT_FAILURE, errno, "%s", directory);
    free(copy);
    return path;
}

/* Whether the uppermost mount there is one of ours. */
static bool is_mounted(const char *path)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool ours = false;

    if (!table)
        error(EXIT_FAILURE, errno, "cannot read /proc/self/mounts");
    for (const struct mntent *entry; (entry = getmntent(table));)
        if (strcmp(entry->mnt_dir, path) == 0)
            ours = strcmp(entry->mnt_type, "fuse.weft") == 0;
    endmntent(table);
    return ours;
}

/* Lazily, so that a shell left in the directory is no obstacle. */
static bool detach(char *path)
{
    char *command[] = {"fusermount3", "-u", "-z", "--", path, NULL};
    pid_t helper;
    int status;

    if (geteuid() == 0)
        return umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW) == 0;
    errno = posix_spawnp(&helper, command[0], NULL, NULL, command, environ);
    return errno == 0 && waitpid(helper, &status, 0) == helper && status == 0;
}

static void clear_dead_mount(char *path)
{
    struct statfs unused;

    /* ECONNABORTED means that the daemon died while we were asking. */
    if (is_mounted(path) && statfs(path, &unused) != 0 &&
        (errno == ENOTCONN || errno == ECONNABORTED))
        detach(path);
}

/*
 * Leaves a process that wakes when we die. libfuse's auto_unmount is meant for this, but it keeps
 * our caller's stderr open, and gives up on ECONNABORTED.
 */
static void start_undertaker(char *path, int fuse_fd)
{
    int lifeline[2];
    char unused;
    const pid_t child = pipe2(lifeline, O_CLOEXEC) == 0 ? fork() : -1;

    if (child < 0) {
        error(0, errno, "if killed, this daemon will leave %s mounted", path);
    } else if (child > 0) {
        close(lifeline[0]);
    } else {
        close(fuse_fd);
        close(lifeline[1]);
        if (daemon(0, 0) == 0 && read(lifeline[0], &unused, 1) == 0)
            clear_dead_mount(path);
        _exit(EXIT_SUCCESS);
    }
    if (child > 0)
        waitpid(child, NULL, 0);
}

/* Our own loop, because the pages of dead processes must be let go even if nobody asks for them. */
static int serve(struct fuse_session *session)
{
    struct pollfd device = {.fd = fuse_session_fd(session), .events = POLLIN};
    struct fuse_buf request = {0};
    uint64_t next_sweep = 0;
    int result = 0;

    /* A request can be withdrawn between poll and read. */
    fcntl(device.fd, F_SETFL, O_NONBLOCK);
    while (!fuse_session_exited(session) && result >= 0) {
        if (ucs_now() >= next_sweep) {
            vfs_sweep();
            next_sweep = ucs_now() + UCS_SECOND;
        }
        if (poll(&device, 1, 1000) <= 0)
            continue;
        result = fuse_session_receive_buf(session, &request);
        if (result > 0)
            fuse_session_process_buf(session, &request);
        else if (result == -EINTR || result == -EAGAIN)
            result = 0;
    }
    free(request.mem);
    return MIN(result, 0);
}

void vfs_mount(const char *directory, bool foreground)
{
    /* Root's mount serves everyone, and shows each caller that caller's processes. */
    char *options[] = {"weft", geteuid() == 0 ? MOUNT_OPTIONS ",allow_other" : MOUNT_OPTIONS};
    struct fuse_args arguments = FUSE_ARGS_INIT(ucs_count_of(options), options);
    struct stat status;

    if (mkdir(directory, 0777) != 0 && errno != EEXIST && errno != ENOTCONN)
        error(EXIT_FAILURE, errno, "cannot create %s", directory);

    char *path = mount_point(directory);

    clear_dead_mount(path);
    if (is_mounted(path))
        error(EXIT_FAILURE, 0, "%s is mounted already", path);
    if (stat(path, &status) == 0 && !S_ISDIR(status.st_mode))
        error(EXIT_FAILURE, ENOTDIR, "%s", path);

    struct fuse *fuse = fuse_new(&arguments, &vfs_operations, sizeof(vfs_operations), NULL);

    if (!fuse || fuse_set_signal_handlers(fuse_get_session(fuse)) != 0 ||
        fuse_mount(fuse, path) != 0)
        error(EXIT_FAILURE, 0, "cannot mount %s. 'weft vfs dump' needs no mount.", path);

    struct fuse_session *session = fuse_get_session(fuse);

    start_undertaker(path, fuse_session_fd(session));

    const int result = fuse_daemonize(foreground) == 0 ? serve(session) : -ECHILD;

    fuse_unmount(fuse);
    fuse_remove_signal_handlers(session);
    fuse_destroy(fuse);
    fuse_opt_free_args(&arguments);
    if (result < 0)
        error(EXIT_FAILURE, -result, "cannot serve %s", path);
    free(path);
}

void vfs_unmount(const char *directory)
{
    char *path = mount_point(directory);

    if (!is_mounted(path))
        error(EXIT_FAILURE, 0, "%s is not a Weft mount", path);
    if (!detach(path))
        error(EXIT_FAILURE, errno, "cannot unmount %s", path);
    free(path);
}
