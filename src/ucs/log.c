#include "ucs/log.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

const char *const ucs_log_levels[] = {"fatal", "error", "warn",  "diag", "info", "debug", "trace",
                                      "req",   "data",  "async", "func", "poll", NULL};

enum {
    LINES_PER_WINDOW = 100
};
#define WINDOW (2 * UCS_SECOND)

/* When a thousand peers die together, the first few lines say it all. */
static bool within_allowance(void)
{
    const uint64_t now = ucs_now();

    if (now - ucs_process->log_window > WINDOW) {
        ucs_process->log_window = now;
        ucs_process->log_lines = 0;
    }

    const uint32_t line = ucs_process->log_lines++;

    if (line == LINES_PER_WINDOW)
        fputs("weft: leaving out further messages for now. UCX_LOG_LEVEL=info shows all.\n",
              stderr);
    return line < LINES_PER_WINDOW;
}

void ucs_log(enum ucs_log_level level, const char *format, ...)
{
    const uint32_t limit = atomic_load_explicit(ucs_process->log_level, memory_order_relaxed);
    const int error = errno;
    char line[1024];
    va_list arguments;

    if (level > limit)
        return;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    for (char *c = line; *c; c++)
        if (iscntrl((unsigned char)*c))
            *c = '?';
    if (limit >= UCS_LOG_LEVEL_INFO || within_allowance())
        fprintf(stderr, "weft: %s\n", line);
    errno = error;
}
