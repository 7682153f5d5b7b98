/* Files whose parts are sent from where they lie in the page cache. */
#include "jni_util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

jint NATIVE(openFile)(JNIEnv *env, jclass class, jbyteArray name)
{
    jbyte *path = (*env)->GetByteArrayElements(env, name, NULL);

    if (!path)
        return -1;

    const int fd = open((const char *)path, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        throw_io(env, strerror(errno));
    (*env)->ReleaseByteArrayElements(env, name, path, JNI_ABORT);
    return fd;
}

void NATIVE(closeFile)(JNIEnv *env, jclass class, jint fd)
{
    close(fd);
}

jlong NATIVE(linkedSize)(JNIEnv *env, jclass class, jint fd)
{
    struct stat file;

    return fstat(fd, &file) == 0 && file.st_nlink ? file.st_size : -1;
}

void NATIVE(read)(JNIEnv *env, jclass class, jint fd, jlong offset, jobject target)
{
    char *room = (*env)->GetDirectBufferAddress(env, target);
    const jlong length = (*env)->GetDirectBufferCapacity(env, target);

    for (jlong done = 0; done < length;) {
        const ssize_t count =
            TEMP_FAILURE_RETRY(pread(fd, room + done, length - done, offset + done));

        if (count <= 0)
            return throw_io(env, count ? strerror(errno) : "the file is too short");
        done += count;
    }
}

jlong NATIVE(map)(JNIEnv *env, jclass class, jint fd, jlong size)
{
    void *mapping = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);

    if (mapping == MAP_FAILED)
        throw_io(env, strerror(errno));
    return handle_of(mapping);
}

static bool is_in_memory(char *mapping, size_t length)
{
    const size_t pages = howmany(length, (size_t)getpagesize());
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
jobject NATIVE(load)(JNIEnv *env, jclass class, jlong address, jint length)
{
    const size_t skew = address % getpagesize();
    char *start = pointer_of(address);

    if (is_in_memory(start - skew, skew + length) ||
        madvise(start - skew, skew + length, MADV_POPULATE_READ) == 0 || errno == EINVAL)
        return (*env)->NewDirectByteBuffer(env, start, length);
    throw_io(env, strerror(EIO));
    return NULL;
}
