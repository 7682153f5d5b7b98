// The library's own headers, as C++ can read them. Tests touch none of the atomic fields.
#pragma once

#include <cstdio>
#include <cstring>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>

#undef _Atomic
#define _Atomic
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
extern "C" {
#include "ucs/log.h"
#include "ucs/pool.h"
#include "uct/devices.h"
#include "uct/tcp/tcp.h"
}
#pragma GCC diagnostic pop
#undef _Atomic
