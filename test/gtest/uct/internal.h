// The library's own headers, as C++ can read them. Tests use atomic fields in one thread.
#pragma once

#include <cstdio>
#include <cstring>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>

#undef _Atomic
#define _Atomic
#define _Alignas alignas
#define atomic_load_explicit(object, order) (*(object))
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
extern "C" {
#include "ucs/log.h"
#include "ucs/pool.h"
#include "uct/devices.h"
#include "uct/dgram/engine.h"
#include "uct/shm/shm.h"
#include "uct/tcp/tcp.h"
}
#pragma GCC diagnostic pop
#undef atomic_load_explicit
#undef _Alignas
#undef _Atomic
