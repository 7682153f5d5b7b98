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
#include <sys/stat.h>
#include <sys/sysmacros.h>

/* The definition that this library hides. Found on first use: hooks run before constructors. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *_Atomic next;                                                     \
        if (!next)                                                                                 \
            next = dlsym(RTLD_NEXT, #name);                                                        \
        next;                                                                                      \
    })

/* What programs built against glibc before 2.33, or with _FORTIFY_SOURCE, call. */
int __xstat(int version, const char *path, struct stat *status);
int __fxstat(int version, int fd, struct stat *status);
int __open_2(const char *path, int flags);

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

    if (starts_with(path, SIM_DEVICE_PREFIX)) {
        device_opened = true;
        return weft_sim_connect(path);
    }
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

int stat(const char *path, struct stat *status)
{
    char buffer[PATH_MAX];

    return NEXT(stat)(redirect(path, buffer), status);
}

int __xstat(int version, const char *path, struct stat *status)
{
    (void)version;
    return stat(path, status);
}

/* Descriptors */

/* The adapter that a descriptor is open on, or -1. */
static int adapter_of(int fd)
{
    struct sockaddr_un peer = {0};
    socklen_t length = sizeof(peer) - 1;
    int saved_errno = errno;
    const char *name = NULL;

    if (getpeername(fd, (struct sockaddr *)&peer, &length) == 0 && peer.sun_family == AF_UNIX)
        name = strstr(peer.sun_path, SIM_DEVICE_PREFIX);
    errno = saved_errno;
    return name ? (int)strtol(name + strlen(SIM_DEVICE_PREFIX), NULL, 10) : -1;
}

/* libibverbs insists on a character device with the number that sysfs gives. */
int fstat(int fd, struct stat *status)
{
    int result = NEXT(fstat)(fd, status);
    int adapter = result == 0 && S_ISSOCK(status->st_mode) ? adapter_of(fd) : -1;

    if (adapter >= 0) {
        status->st_mode = S_IFCHR | 0666;
        status->st_rdev = makedev(SIM_DEVICE_MAJOR, SIM_DEVICE_MINOR + adapter);
    }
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

    request.pid = getpid();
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

    if ((uint32_t)request != RDMA_VERBS_IOCTL || adapter_of(fd) < 0)
        return NEXT(ioctl)(fd, request, argument);
    if (!populate_registration(argument))
        return fail(EFAULT);
    return call_engine(fd, (struct sim_request){.type = SIM_IOCTL, .address = (uintptr_t)argument},
                       &received);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    int pages;

    if ((uint64_t)offset >> 48 != SIM_UAR_OFFSET >> 48 || adapter_of(fd) < 0)
        return NEXT(mmap)(address, length, protection, flags, fd, offset);
    if (call_engine(fd, (struct sim_request){.type = SIM_MAP_UAR}, &pages) != 0)
        return MAP_FAILED;

    void *page = NEXT(mmap)(address, length, protection, flags, pages, offset - SIM_UAR_OFFSET);

    close(pages);
    return page;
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
ALIAS(stat64, stat);
ALIAS(__xstat64, __xstat);
ALIAS(fstat64, fstat);
ALIAS(__fxstat64, __fxstat);
ALIAS(mmap64, mmap);
