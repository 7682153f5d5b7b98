/* Mappings that Java can give back at once, which its own direct buffers do not allow. */
#include "jni_util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    CACHE_LINE = 64
};

static size_t page_offset(uint64_t position)
{
    return position % (uint64_t)getpagesize();
}

static jobject wrap(JNIEnv *env, char *mapping, size_t skew, size_t length)
{
    if (mapping == MAP_FAILED) {
        throw_io(env, strerror(errno));
        return NULL;
    }

    jobject buffer = (*env)->NewDirectByteBuffer(env, mapping + skew, (jlong)length);

    if (!buffer)
        munmap(mapping, skew + length);
    return buffer;
}

jobject NATIVE(allocate)(JNIEnv *env, jclass class, jint length)
{
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (mapping != MAP_FAILED)
        madvise(mapping, length, MADV_HUGEPAGE);
    return wrap(env, mapping, 0, length);
}

static bool is_in_memory(char *mapping, size_t length)
{
    const size_t pages = (length - 1) / (size_t)getpagesize() + 1;
    unsigned char *present = malloc(pages);
    const bool all =
        present && mincore(mapping, length, present) == 0 && !memchr(present, 0, pages);

    free(present);
    return all;
}

/*
 * Reading the pages now keeps the disk's delays off the worker's thread, and turns its errors into
 * ours instead of SIGBUS. Kernels before 5.14 do not know how, and read on first use. Cached pages
 * are left for the transfer to fault in, which saves a walk over them.
 */
static char *map_and_read(int fd, off_t start, size_t length)
{
    char *mapping = mmap(NULL, length, PROT_READ, MAP_SHARED, fd, start);

    if (mapping == MAP_FAILED || is_in_memory(mapping, length) ||
        madvise(mapping, length, MADV_POPULATE_READ) == 0 || errno == EINVAL)
        return mapping;
    munmap(mapping, length);
    errno = EIO;
    return MAP_FAILED;
}

jobject NATIVE(map)(JNIEnv *env, jclass class, jbyteArray name, jlong offset, jint length)
{
    jbyte *path = (*env)->GetByteArrayElements(env, name, NULL);

    if (!path)
        return NULL;

    const int fd = open((const char *)path, O_RDONLY | O_CLOEXEC);
    const size_t skew = page_offset(offset);
    jobject buffer = NULL;
    struct stat file;

    if (fd < 0 || fstat(fd, &file) != 0)
        throw_io(env, strerror(errno));
    else if (offset > file.st_size - length)
        throw_io(env, "the file is too short");
    else
        buffer = wrap(env, map_and_read(fd, offset - (off_t)skew, skew + length), skew, length);
    if (fd >= 0)
        close(fd);
    (*env)->ReleaseByteArrayElements(env, name, path, JNI_ABORT);
    return buffer;
}

jlong NATIVE(addressOf)(JNIEnv *env, jclass class, jobject buffer)
{
    return handle_of((*env)->GetDirectBufferAddress(env, buffer));
}

void NATIVE(prefetch)(JNIEnv *env, jclass class, jlong address, jint length)
{
    for (jint offset = 0; offset < length; offset += CACHE_LINE)
        __builtin_prefetch(pointer_of(address + offset));
}

void NATIVE(forget)(JNIEnv *env, jclass class, jobject buffer)
{
    madvise((*env)->GetDirectBufferAddress(env, buffer),
            (*env)->GetDirectBufferCapacity(env, buffer), MADV_DONTNEED);
}

void NATIVE(unmap)(JNIEnv *env, jclass class, jobject buffer)
{
    char *start = (*env)->GetDirectBufferAddress(env, buffer);
    const size_t skew = page_offset((uintptr_t)start);

    munmap(start - skew, skew + (*env)->GetDirectBufferCapacity(env, buffer));
}
