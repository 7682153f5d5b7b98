/* Preloaded into every program under `weft sim`. It stands where the kernel would: it shows the
 * devices and forwards their ioctls to the engine. It takes no part in moving data. */
#undef _FORTIFY_SOURCE

#include "sim/control.h"
#include "sim/wire.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <linux/netlink.h>
#include <malloc.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

/* The definition that this library hides. Found on first use: hooks run before constructors. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *_Atomic next;                                                                 \
        if (!next)                                                                                 \
            next = dlsym(RTLD_NEXT, #name);                                                        \
        (__typeof__(name) *)next;                                                                  \
    })

/* What programs built against glibc before 2.33, or with _FORTIFY_SOURCE, call. */
int __xstat(int version, const char *path, struct stat *status);
int __fxstat(int version, int fd, struct stat *status);
int __open_2(const char *path, int flags);

/* To the program, an open device is the file of doorbell pages, so that mmap needs no help, which
 * UCX's own would bypass. Behind that descriptor stands a socket to the engine. */
static struct device {
    pid_t owner; /* a child does not inherit it */
    int socket;
    int adapter;
} devices[1 << 20];

/* One request at a time, since threads share a device's socket. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sim_reply reply;
static _Atomic bool device_opened;

static void reset_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    device_opened = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}

static int fail(int cause)
{
    errno = cause;
    return -1;
}

static bool starts_with(const char *text, const char *prefix)
{
    const char *volatile checked = text; /* libc declares paths nonnull, but callers pass NULL */

    return checked && strncmp(text, prefix, strlen(prefix)) == 0;
}

static int store_outputs(int fd)
{
    struct sim_output output;

    for (size_t at = 0; at < reply.length; at += sizeof(output) + output.length) {
        memcpy(&output, reply.outputs + at, sizeof(output));
        memcpy((void *)output.address, reply.outputs + at + sizeof(output), output.length);
    }
    if (reply.fd_address && fd < 0)
        return EMFILE;
    if (reply.fd_address)
        memcpy((void *)reply.fd_address, &fd, sizeof(fd));
    return reply.error;
}

/* Returns 0, or -1 with errno set. *fd is the descriptor that the engine sent, or -1. */
static int call_engine(int device, struct sim_request request, int *fd)
{
    int cause = EIO, cancel_state;

    *fd = -1;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    if (sim_send(device, &request, sizeof(request), -1) > 0 &&
        sim_receive(device, &reply, sizeof(reply), fd) > 0)
        cause = store_outputs(*fd);
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
    return cause ? fail(cause) : 0;
}

static int adapter_named(const char *path)
{
    return (int)strtol(path + strlen(SIM_DEVICE_PREFIX), NULL, 10);
}

static struct device *device_at(int fd)
{
    bool known = (unsigned)fd < sizeof(devices) / sizeof(devices[0]) && devices[fd].owner;

    return known && devices[fd].owner == getpid() ? &devices[fd] : NULL;
}

static int open_device(const char *path)
{
    int connection = weft_sim_connect(path), fd;

    if (connection < 0)
        return -1;
    call_engine(connection, (struct sim_request){.type = SIM_OPEN}, &fd);
    if ((unsigned)fd >= sizeof(devices) / sizeof(devices[0])) {
        close(connection);
        close(fd);
        return fail(EMFILE);
    }
    devices[fd] = (struct device){getpid(), connection, adapter_named(path)};
    device_opened = true;
    return fd;
}

/* Paths: the fabric's directory holds its own /dev/infiniband and /sys/class/infiniband*. */

static const char *redirect(const char *path, char buffer[PATH_MAX])
{
    if (!starts_with(path, "/dev/infiniband") && !starts_with(path, "/sys/class/infiniband"))
        return path;
    snprintf(buffer, PATH_MAX, "%s%s", getenv(WEFT_SIM_VARIABLE) ?: "", path);
    return buffer;
}

int open(const char *path, int flags, ...)
{
    char buffer[PATH_MAX];
    mode_t mode = 0;

    if (starts_with(path, SIM_DEVICE_PREFIX))
        return open_device(path);
    if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list arguments;

        va_start(arguments, flags);
        mode = va_arg(arguments, mode_t);
        va_end(arguments);
    }
    return NEXT(open)(redirect(path, buffer), flags, mode);
}

int __open_2(const char *path, int flags)
{
    return open(path, flags, 0);
}

FILE *fopen(const char *path, const char *mode)
{
    char buffer[PATH_MAX];

    return NEXT(fopen)(redirect(path, buffer), mode);
}

DIR *opendir(const char *path)
{
    char buffer[PATH_MAX];

    return NEXT(opendir)(redirect(path, buffer));
}

int access(const char *path, int mode)
{
    char buffer[PATH_MAX];

    return NEXT(access)(redirect(path, buffer), mode);
}

/* Callers insist on a character device with the number that sysfs gives. */
static void show_as_device(struct stat *status, int adapter)
{
    status->st_mode = S_IFCHR | 0666;
    status->st_rdev = makedev(SIM_DEVICE_MAJOR, SIM_DEVICE_MINOR + adapter);
}

int stat(const char *path, struct stat *status)
{
    char buffer[PATH_MAX];
    int result = NEXT(stat)(redirect(path, buffer), status);

    if (result == 0 && starts_with(path, SIM_DEVICE_PREFIX))
        show_as_device(status, adapter_named(path));
    return result;
}

int __xstat(int version, const char *path, struct stat *status)
{
    (void)version;
    return stat(path, status);
}

/* Descriptors */

/* Waits for the engine to let go of the program's memory, as the kernel would. */
int close(int fd)
{
    struct device *device = device_at(fd);
    int received;

    if (device) {
        call_engine(device->socket, (struct sim_request){.type = SIM_CLOSE}, &received);
        device->owner = 0;
        NEXT(close)(device->socket);
    }
    return NEXT(close)(fd);
}

int fstat(int fd, struct stat *status)
{
    const struct device *device = device_at(fd);
    int result = NEXT(fstat)(fd, status);

    if (result == 0 && device)
        show_as_device(status, device->adapter);
    return result;
}

int __fxstat(int version, int fd, struct stat *status)
{
    (void)version;
    return fstat(fd, status);
}

/* Without RDMA netlink, libibverbs looks in sysfs, and a host's real adapters stay hidden. */
int socket(int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return fail(EPROTONOSUPPORT);
    return NEXT(socket)(domain, type, protocol);
}

static const struct ib_uverbs_attr *find_attribute(const struct ib_uverbs_ioctl_hdr *header, int id)
{
    for (int i = 0; i < header->num_attrs; i++)
        if (header->attrs[i].attr_id == id)
            return &header->attrs[i];
    return NULL;
}

/* Pinning faults pages in, and refuses holes and read-only pages. Only the owner can do that. */
static bool populate_registration(const struct ib_uverbs_ioctl_hdr *header)
{
    if (header->object_id != UVERBS_OBJECT_DEVICE ||
        header->method_id != UVERBS_METHOD_INVOKE_WRITE)
        return true;

    const struct ib_uverbs_attr *command = find_attribute(header, UVERBS_ATTR_WRITE_CMD);
    const struct ib_uverbs_attr *input = find_attribute(header, UVERBS_ATTR_CORE_IN);

    if (!command || !input || command->data != IB_USER_VERBS_CMD_REG_MR)
        return true;

    const struct ib_uverbs_reg_mr *region = (const void *)input->data;
    size_t misalignment = region->start % getpagesize();
    bool writable = region->access_flags & IBV_ACCESS_LOCAL_WRITE;

    return region->length == 0 || (region->access_flags & IBV_ACCESS_ON_DEMAND) ||
           madvise((void *)(region->start - misalignment), region->length + misalignment,
                   writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    int received;

    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

    if ((uint32_t)request != RDMA_VERBS_IOCTL || !device_at(fd))
        return NEXT(ioctl)(fd, request, argument);
    if (!populate_registration(argument))
        return fail(EFAULT);
    return call_engine(devices[fd].socket,
                       (struct sim_request){.type = SIM_IOCTL, .address = (uintptr_t)argument},
                       &received);
}

/* These calls wait for the engine (unmap.c), so a signal can interrupt them, as it never does on a
 * real system. They have had no effect by then. */

int munmap(void *address, size_t length)
{
    return (int)TEMP_FAILURE_RETRY(NEXT(munmap)(address, length));
}

int madvise(void *address, size_t length, int advice)
{
    return (int)TEMP_FAILURE_RETRY(NEXT(madvise)(address, length, advice));
}

int shmdt(const void *address)
{
    return (int)TEMP_FAILURE_RETRY(NEXT(shmdt)(address));
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    return (void *)TEMP_FAILURE_RETRY(NEXT(mmap)(address, length, protection, flags, fd, offset));
}

void *mremap(void *address, size_t old_length, size_t new_length, int flags, ...)
{
    va_list arguments;

    va_start(arguments, flags);
    void *target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;
    va_end(arguments);

    return (void *)TEMP_FAILURE_RETRY(NEXT(mremap)(address, old_length, new_length, flags, target));
}

/* The heap. unmap.c sees every other way of giving memory back, and says why not this one. */

static void report_heap_cut(const char *old_end)
{
    const char *end = NEXT(sbrk)(0);
    int device, received;

    if (!device_opened || end >= old_end || (device = weft_sim_connect(SIM_DEVICE_PREFIX "0")) < 0)
        return;
    call_engine(device,
                (struct sim_request){
                    .type = SIM_HEAP_CUT, .address = (uintptr_t)end, .length = old_end - end},
                &received);
    close(device);
}

void *sbrk(intptr_t increment)
{
    void *old_end = NEXT(sbrk)(increment);

    if (increment < 0 && (intptr_t)old_end != -1)
        report_heap_cut(old_end);
    return old_end;
}

int brk(void *end)
{
    void *old_end = NEXT(sbrk)(0);
    int result = NEXT(brk)(end);

    report_heap_cut(old_end);
    return result;
}

int malloc_trim(size_t padding)
{
    void *old_end = NEXT(sbrk)(0);
    int result = NEXT(malloc_trim)(padding);

    report_heap_cut(old_end);
    return result;
}

/* On 64-bit systems the large-file names are the same functions. */
#define ALIAS(name, target) __asm__(".globl " #name "\n.set " #name ", " #target)
ALIAS(open64, open);
ALIAS(__open64_2, __open_2);
ALIAS(fopen64, fopen);
ALIAS(mmap64, mmap);
ALIAS(stat64, stat);
ALIAS(__xstat64, __xstat);
ALIAS(fstat64, fstat);
ALIAS(__fxstat64, __fxstat);
