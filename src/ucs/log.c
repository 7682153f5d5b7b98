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
#define SHORTEST_WINDOW (2 * UCS_SECOND)
#define LONGEST_WINDOW (3600 * UCS_SECOND)

/*
 * When a thousand peers die together, the first few lines say it all. Each kind of message has its
 * own allowance, so that a flood hides no other, and a flood that lasts is heard ever more rarely.
 */
static bool within_allowance(const char *format)
{
    struct ucs_log_allowance *allowance =
        &ucs_process->log_allowances[(uintptr_t)format % UCS_LOG_KINDS];
    const uint64_t now = ucs_now(), window = allowance->window;

    if (now > allowance->end) {
        const bool lasts = allowance->lines > LINES_PER_WINDOW && now - allowance->end < window;

        allowance->window = lasts ? MIN(2 * window, LONGEST_WINDOW) : SHORTEST_WINDOW;
        allowance->end = now + allowance->window;
        allowance->lines = 0;
    }

    const uint64_t line = allowance->lines++;

    if (line == LINES_PER_WINDOW)
        fputs("weft: leaving out more of the same for now. UCX_LOG_LEVEL=info shows all.\n",
              stderr);
    return line < LINES_PER_WINDOW;
}

void ucs_log_renew(void)
{
    for (size_t i = 0; i < UCS_LOG_KINDS; i++)
        ucs_process->log_allowances[i].end = 0;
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
    if (limit >= UCS_LOG_LEVEL_INFO || within_allowance(format))
        fprintf(stderr, "weft: %s\n", line);
    errno = error;
}
