/* Mappings that Java can give back at once, which its own direct buffers do not allow. */
#include "jni_util.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

enum {
    CACHE_LINE = 64
};

jobject NATIVE(allocate)(JNIEnv *env, jclass class, jint length)
{
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (mapping == MAP_FAILED) {
        throw_io(env, strerror(errno));
        return NULL;
    }
    madvise(mapping, length, MADV_HUGEPAGE);

    jobject buffer = (*env)->NewDirectByteBuffer(env, mapping, length);

    if (!buffer)
        munmap(mapping, length);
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

void NATIVE(forget)(JNIEnv *env, jclass class, jlong address, jlong length)
{
    madvise(pointer_of(address), length, MADV_DONTNEED);
}

void NATIVE(unmap)(JNIEnv *env, jclass class, jlong address, jlong length)
{
    munmap(pointer_of(address), length);
}
