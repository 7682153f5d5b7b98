/* The linker leads these calls here; Makefile.inc lists them too. */
#include "inject.h"

#include <dirent.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>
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

bool inject_fails(const char *name, int error)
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

#ifndef HAVE_GGA
long inject_adapter_objects(void)
{
    return 0;
}
#endif

struct holdings inject_holdings(void)
{
    return (struct holdings){blocks, mapped_bytes, count_entries("/proc/self/fd"),
                             count_entries("/proc/self/task"), inject_adapter_objects()};
}

static long whole_pages(long bytes)
{
    return roundup(bytes, getpagesize());
}

#define ALLOCATION(name, is_new) INJECT(name, ENOMEM, 0, blocks += result && (is_new))
#define CALL(name, error) INJECT(name, error, -1, )

ALLOCATION(aligned_alloc, true)
ALLOCATION(calloc, true)
ALLOCATION(malloc, true)
ALLOCATION(realloc, !a)
ALLOCATION(reallocarray, !a)
ALLOCATION(strndup, true)
INJECT(free, 0, 0, blocks -= a != 0)
INJECT(fopen, EMFILE, 0, )
INJECT(getifaddrs, ENOMEM, -1, blocks += (int)result == 0)
INJECT(freeifaddrs, 0, 0, blocks -= a != 0)

/* libc allocates the line, and the library frees it. With optimisation, getline is the second. */
#define READS_LINE(name)                                                                           \
    long __real_##name(INJECT_ARGUMENTS), __wrap_##name(INJECT_ARGUMENTS);                         \
    long __wrap_##name(INJECT_ARGUMENTS)                                                           \
    {                                                                                              \
        blocks += !*(char **)a;                                                                    \
        return __real_##name(a, b, c, d, e, f);                                                    \
    }

READS_LINE(getline)
READS_LINE(__getdelim)

/* The library only ever replaces its own mappings, and with ones of the same size. */
INJECT(mmap, ENOMEM, -1, mapped_bytes += result == -1 || d & MAP_FIXED ? 0 : whole_pages(b))
INJECT(mremap, ENOMEM, -1, mapped_bytes -= result == -1 ? 0 : whole_pages(b))
INJECT(munmap, 0, 0, mapped_bytes -= whole_pages(b))

INJECT(pthread_create, EAGAIN, EAGAIN, )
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
CALL(shutdown, (int)b == SHUT_RD ? ENOBUFS : 0)
CALL(socket, EMFILE)
CALL(stat, ENOMEM)
CALL(syscall, ENOSYS)
CALL(timerfd_create, EMFILE)
