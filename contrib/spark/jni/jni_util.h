#ifndef WEFT_JNI_UTIL_H
#define WEFT_JNI_UTIL_H

/* Made by javac from Native.java, so the compiler checks each function against its Java side. */
#include "org_weft_ucp_Native.h"

#include <stdint.h>

#define NATIVE(name) Java_org_weft_ucp_Native_##name

static inline void *pointer_of(jlong handle)
{
    return (void *)(intptr_t)handle;
}

static inline jlong handle_of(const void *pointer)
{
    return (intptr_t)pointer;
}

static inline void throw_io(JNIEnv *env, const char *cause)
{
    (*env)->ThrowNew(env, (*env)->FindClass(env, "java/io/IOException"), cause);
}

#endif
