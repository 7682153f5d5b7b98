/* The linker leads these calls here; Makefile.inc lists them too. */
#include "inject.h"

#include <dirent.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

static _Atomic long calls, first_failure, failures, blocks, mapped_bytes;
static const char *_Atomic culprit;

void inject_failures(long first, long count)
{
    calls = 0;
    culprit = NULL;
    first_failure = first;
    failures = count;
}

const char *inject_stop(void)
{
    failures = 0;
    return culprit;
}

static bool fails(const char *name, int error)
{
    const long past = calls++ - first_failure;

    if (past < 0 || past >= failures)
        return false;
    if (!past)
        culprit = name;
    errno = error;
    return true;
}

static long count_entries(const char *path)
{
    DIR *directory = opendir(path);
    long count = 0;

    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

struct holdings inject_holdings(void)
{
    return (struct holdings){blocks, mapped_bytes, count_entries("/proc/self/fd"),
                             count_entries("/proc/self/task")};
}

static long whole_pages(long bytes)
{
    return roundup(bytes, getpagesize());
}

/* Both ABIs pass six integers or pointers in registers, so one signature serves every call. */
#define SIX long a, long b, long c, long d, long e, long f
#define WRAP(name, error, failure, afterwards)                                                     \
    long __real_##name(SIX), __wrap_##name(SIX);                                                   \
    long __wrap_##name(SIX)                                                                        \
    {                                                                                              \
        const long result =                                                                        \
            (error) != 0 && fails(#name, error) ? (failure) : __real_##name(a, b, c, d, e, f);     \
        afterwards;                                                                                \
        return result;                                                                             \
    }
#define ALLOCATION(name, is_new) WRAP(name, ENOMEM, 0, blocks += result && (is_new))
#define CALL(name, error) WRAP(name, error, -1, )

ALLOCATION(aligned_alloc, true)
ALLOCATION(calloc, true)
ALLOCATION(malloc, true)
ALLOCATION(realloc, !a)
ALLOCATION(reallocarray, !a)
ALLOCATION(strndup, true)
WRAP(free, 0, 0, blocks -= a != 0)
WRAP(getifaddrs, ENOMEM, -1, blocks += (int)result == 0)
WRAP(freeifaddrs, 0, 0, blocks -= a != 0)

/* The library only ever replaces its own mappings, and with ones of the same size. */
WRAP(mmap, ENOMEM, -1, mapped_bytes += result == -1 || d & MAP_FIXED ? 0 : whole_pages(b))
WRAP(mremap, ENOMEM, -1, mapped_bytes -= result == -1 ? 0 : whole_pages(b))
WRAP(munmap, 0, 0, mapped_bytes -= whole_pages(b))

WRAP(pthread_create, EAGAIN, EAGAIN, )
/* Removing a descriptor, which is operation 2, takes no memory. */
CALL(epoll_ctl, (int)b == 2 ? 0 : ENOMEM)
CALL(accept4, EMFILE)
CALL(bind, ENOMEM)
CALL(connect, ENOBUFS)
CALL(epoll_create1, EMFILE)
CALL(eventfd, EMFILE)
CALL(fcntl, EPERM)
CALL(fstat, ENOMEM)
CALL(ftruncate, ENOSPC)
CALL(gethostname, EPERM)
CALL(getpeername, ENOBUFS)
CALL(getrandom, ENOSYS)
CALL(getrlimit, EPERM)
CALL(getsockname, ENOBUFS)
CALL(getsockopt, ENOBUFS)
CALL(ioctl, ENOMEM)
CALL(listen, EADDRINUSE)
CALL(madvise, ENOMEM)
CALL(memfd_create, EMFILE)
CALL(open, EMFILE)
CALL(process_vm_readv, ENOMEM)
CALL(process_vm_writev, ENOMEM)
CALL(recvmsg, ENOMEM)
CALL(sendmsg, ENOBUFS)
CALL(setsockopt, ENOBUFS)
CALL(socket, EMFILE)
CALL(stat, ENOMEM)
CALL(syscall, ENOSYS)
CALL(timerfd_create, EMFILE)
