/* One line to stderr per event. A message names the object, the cause and the remedy. */
#ifndef UCS_LOG_H
#define UCS_LOG_H

#include "ucs/process.h"

enum ucs_log_level {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG
};

/* UCX's names for the levels, ending with NULL. */
extern const char *const ucs_log_levels[];

/* Control characters are replaced, %m works, errno is kept, and a flood is cut short. */
void ucs_log(enum ucs_log_level level, const char *format, ...) UCS_PRINTF(2, 3)
    __attribute__((cold));

/* Forgets earlier floods. */
void ucs_log_renew(void);

#define ucs_error(...) ucs_log(UCS_LOG_LEVEL_ERROR, __VA_ARGS__)
#define ucs_warn(...) ucs_log(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_info(...) ucs_log(UCS_LOG_LEVEL_INFO, __VA_ARGS__)
#define ucs_debug(...) ucs_log(UCS_LOG_LEVEL_DEBUG, __VA_ARGS__)

/* Logs an error, and has the status as its value. */
#define ucs_fail(status, ...) (ucs_error(__VA_ARGS__), (ucs_status_t)(status))

#endif
