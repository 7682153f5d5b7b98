#include "ucs/process.h"

#include "ucs/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static _Atomic uint32_t first_log_level = UCS_LOG_LEVEL_WARN;
static struct ucs_process this_process = {.log_level = &first_log_level,
                                          .descriptors_lock = PTHREAD_MUTEX_INITIALIZER};
struct ucs_process *ucs_process = &this_process;

static void lock_descriptors(void)
{
    pthread_mutex_lock(&this_process.descriptors_lock);
}

static void unlock_descriptors(void)
{
    pthread_mutex_unlock(&this_process.descriptors_lock);
}

/* The numbers stay taken, since the child may still close them through an inherited object. */
static void disown_descriptors(void)
{
    int dead = -1;

    for (int fd = 0; (size_t)fd < this_process.descriptor_bytes * CHAR_BIT; fd++) {
        if (!isset(this_process.descriptors, fd))
            continue;
        if (dead < 0) {
            close(fd);
            dead = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        }
        if (dead != fd)
            dup3(dead, fd, O_CLOEXEC);
    }
    unlock_descriptors();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_descriptors, unlock_descriptors, disown_descriptors);
}

static bool make_room_for(struct ucs_process *process, int fd)
{
    const size_t needed = (size_t)fd / CHAR_BIT + 1;

    if (needed <= process->descriptor_bytes)
        return true;

    uint8_t *bitmap = realloc(process->descriptors, 2 * needed);

    if (!bitmap)
        return false;
    memset(bitmap + process->descriptor_bytes, 0, 2 * needed - process->descriptor_bytes);
    process->descriptors = bitmap;
    process->descriptor_bytes = 2 * needed;
    return true;
}

int ucs_move_fd_up(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;

    const int higher = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);

    close(fd);
    return higher;
}

int ucs_own_fd(int fd)
{
    fd = ucs_move_fd_up(fd);
    if (fd < 0)
        return fd;
    pthread_mutex_lock(&ucs_process->descriptors_lock);
    if (make_room_for(ucs_process, fd)) {
        setbit(ucs_process->descriptors, fd);
    } else {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    pthread_mutex_unlock(&ucs_process->descriptors_lock);
    return fd;
}

void ucs_close_fd(int fd)
{
    const int error = errno;

    if (fd < 0)
        return;
    pthread_mutex_lock(&ucs_process->descriptors_lock);
    if ((size_t)fd / CHAR_BIT < ucs_process->descriptor_bytes)
        clrbit(ucs_process->descriptors, fd);
    close(fd);
    pthread_mutex_unlock(&ucs_process->descriptors_lock);
    errno = error;
}

ucs_status_t ucs_check_descriptors(void)
{
    int fds[8];
    size_t count = 0;

    while (count < ucs_count_of(fds) && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;

    const ucs_status_t status =
        count == ucs_count_of(fds)
            ? UCS_OK
            : ucs_fail(ucs_errno_status(errno),
                       "cannot open the descriptors that start-up needs: %m. Raise ulimit -n.");

    while (count)
        close(fds[--count]);
    return status;
}

int ucs_resize_file(int fd, size_t size)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size <= limit.rlim_cur)
        return ftruncate(fd, (off_t)size);
    errno = EFBIG;
    return -1;
}

int ucs_sealed_file(const char *name, size_t size)
{
    const int fd = ucs_own_fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

    if (fd < 0 || (ucs_resize_file(fd, size) == 0 &&
                   fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0))
        return fd;
    ucs_close_fd(fd);
    return -1;
}

static bool is_file(const struct stat *file, uint32_t inode)
{
    return S_ISREG(file->st_mode) && (uint32_t)file->st_ino == inode;
}

/* The pid may be another namespace's, so nothing is opened that does not look like the file. */
int ucs_open_peer_file(pid_t pid, int fd, uint32_t inode, int flags, struct stat *file)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, fd);
    if (stat(path, file) != 0 || !is_file(file, inode))
        return -1;

    const int opened = ucs_own_fd(open(path, flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));

    if (fstat(opened, file) == 0 && is_file(file, inode))
        return opened;
    ucs_close_fd(opened);
    return -1;
}

static bool ask_kernel(uint64_t *value)
{
    return TEMP_FAILURE_RETRY(getrandom(value, sizeof(*value), 0)) == sizeof(*value);
}

ucs_status_t ucs_secret(uint64_t *value)
{
    if (ask_kernel(value))
        return UCS_OK;
    return ucs_fail(UCS_ERR_IO_ERROR,
                    "cannot get random numbers: %m. Allow getrandom in the system call filter.");
}

uint64_t ucs_random(void)
{
    uint64_t value;

    return ask_kernel(&value) ? value
                              : XXH64(&(uint64_t){ucs_now()}, sizeof(value), (uintptr_t)&value);
}

uint64_t ucs_host_id(void)
{
    char text[HOST_NAME_MAX + 1] = "";
    const int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);

    /* Without /proc, a wrong guess only costs an attempt that fails at once. */
    if (fd < 0 || read(fd, text, sizeof(text)) <= 0)
        gethostname(text, sizeof(text));
    if (fd >= 0)
        close(fd);
    return XXH64(text, sizeof(text), 0);
}

int ucs_mpi_rank(void)
{
    static const char *const names[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK",
                                        "SLURM_PROCID"};

    for (size_t i = 0; i < ucs_count_of(names); i++) {
        const char *text = getenv(names[i]);

        if (text)
            return (int)strtol(text, NULL, 10);
    }
    return -1;
}

ucs_status_t ucs_errno_status(int error)
{
    switch (error) {
    case ENOMEM:
    case ENOBUFS:
        return UCS_ERR_NO_MEMORY;
    case EMFILE:
    case ENFILE:
        return UCS_ERR_EXCEEDS_LIMIT;
    case EADDRINUSE:
        return UCS_ERR_BUSY;
    case EADDRNOTAVAIL:
    case EFAULT:
        return UCS_ERR_INVALID_ADDR;
    case ECONNREFUSED:
        return UCS_ERR_NOT_CONNECTED;
    case ENETUNREACH:
    case EHOSTUNREACH:
        return UCS_ERR_UNREACHABLE;
    case ECONNRESET:
    case EPIPE:
    case ESRCH:
        return UCS_ERR_CONNECTION_RESET;
    case ETIMEDOUT:
        return UCS_ERR_ENDPOINT_TIMEOUT;
    default:
        return UCS_ERR_IO_ERROR;
    }
}
