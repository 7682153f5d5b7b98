/* Finds registrations whose pages were given back. Hardware would go on using the old pages.
 *
 * A seccomp filter shows the engine each such system call before it runs. That includes the calls
 * inside libc, and leaves userfaultfd to the program. brk is left to the preloaded library: a
 * signal can make a filtered call return EINTR, which glibc would take for the new end of the heap.
 */
#include "sim/sim.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#ifdef __aarch64__
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#endif

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF_EQUAL(value, then, otherwise) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, then, otherwise)

/* Returns the descriptor on which the calls of this process and its descendants arrive, or -1. */
int unmap_filter_install(void)
{
    /* Jumps count the instructions that they skip. */
    struct sock_filter code[] = {
        LOAD(arch),
        IF_EQUAL(NATIVE_ARCH, 0, 12),
        LOAD(nr),
        IF_EQUAL(SYS_munmap, 11, 0),
        IF_EQUAL(SYS_mremap, 10, 0),
        IF_EQUAL(SYS_shmdt, 9, 0),
        IF_EQUAL(SYS_mmap, 0, 2),
        LOAD(args[3]),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MAP_FIXED, 6, 5),
        IF_EQUAL(SYS_madvise, 0, 4),
        LOAD(args[2]),
        IF_EQUAL(MADV_DONTNEED, 3, 0),
        IF_EQUAL(MADV_FREE, 2, 0),
        IF_EQUAL(MADV_REMOVE, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
    };
    struct sock_fprog program = {.len = COUNT_OF(code), .filter = code};

    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                        SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW,
                        &program);
}

static bool runs_in(pid_t thread, const struct context *context)
{
    return thread == context->pid || tgkill(context->pid, thread, 0) == 0;
}

static void add_hole(struct key *key, struct range hole)
{
    for (unsigned i = 0; i < key->hole_count; i++) {
        struct range *known = &key->holes[i];

        if (hole.start <= known->end && known->start <= hole.end) {
            *known = (struct range){MIN(known->start, hole.start), MAX(known->end, hole.end)};
            return;
        }
    }

    struct range *holes = reallocarray(key->holes, key->hole_count + 1, sizeof(hole));

    if (holes) {
        key->holes = holes;
        key->holes[key->hole_count++] = hole;
    }
}

/* A length of NEVER stands for the mapping that starts at the address. */
void unmap_range(pid_t thread, uint64_t address, uint64_t length)
{
    uint64_t page = getpagesize(), start = roundup(address, page);
    uint64_t end = roundup(address + (length == NEVER ? 1 : length), page);
    struct object *object;

    LIST_FOREACH (object, &fabric.objects[OBJECT_KEY], of_type) {
        struct key *key = (struct key *)object;
        uint64_t key_end = key->address + key->length;

        if (key->kind == KEY_REGION && start < end && start < key_end && key->address < end &&
            runs_in(thread, object->context))
            add_hole(key, (struct range){start, length == NEVER ? key_end : end});
    }
}

/* The call has not run yet, so predict: a mapping moves if the room behind it is taken. */
static bool must_move(pid_t thread, uint64_t old_end, uint64_t new_end)
{
    char path[32], *line = NULL, *rest;
    size_t capacity = 0;
    bool taken = false;

    snprintf(path, sizeof(path), "/proc/%d/maps", thread);

    FILE *maps = fopen(path, "re");

    if (!maps)
        return false;
    while (!taken && getline(&line, &capacity, maps) > 0)
        taken = strtoull(line, &rest, 16) < new_end && strtoull(rest + 1, NULL, 16) > old_end;
    free(line);
    fclose(maps);
    return taken;
}

static void remapped(pid_t thread, const __u64 *arguments)
{
    uint64_t page = getpagesize(), address = arguments[0], flags = arguments[3];
    uint64_t old_size = roundup(arguments[1], page), new_size = roundup(arguments[2], page);

    if (flags & MREMAP_FIXED)
        unmap_range(thread, arguments[4], new_size);
    if ((flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) ||
        (new_size > old_size && (flags & MREMAP_MAYMOVE) &&
         must_move(thread, address + old_size, address + new_size)))
        unmap_range(thread, address, old_size);
    else if (new_size < old_size)
        unmap_range(thread, address + new_size, old_size - new_size);
}

void unmap_notified(struct watch *watch)
{
    struct seccomp_notif call = {0};

    if (ioctl(watch->fd, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0)
        return;

    const __u64 *arguments = call.data.args;
    struct seccomp_notif_resp verdict = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};

    /* The kernel refuses an address within a page. */
    if (!LIST_EMPTY(&fabric.objects[OBJECT_KEY]) && arguments[0] % getpagesize() == 0) {
        if (call.data.nr == SYS_mremap)
            remapped((pid_t)call.pid, arguments);
        else
            unmap_range((pid_t)call.pid, arguments[0],
                        call.data.nr == SYS_shmdt ? NEVER : arguments[1]);
    }
    ioctl(watch->fd, SECCOMP_IOCTL_NOTIF_SEND, &verdict);
}
