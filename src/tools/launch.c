/* Finding the libraries that belong to this executable, and starting a program on them. */
#include "tools/tools.h"

#include <errno.h>
#include <error.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The loader splits LD_PRELOAD at these, and has no way to quote them. */
static const char preload_separators[] = ": ";

static char *join(const char *first, const char *separator, const char *second)
{
    char *text;

    if (asprintf(&text, "%s%s%s", first, separator, second) < 0)
        error(EXIT_FAILURE, errno, "cannot build a path");
    return text;
}

/* NULL if the file is absent. Only the directory is resolved: libucp finds its modules beside the
 * name that it was loaded by, and in a build tree that name is a link. */
static char *find_file(const char *bindir, const char *to_libdir, const char *name)
{
    char *relative = join(bindir, "/", to_libdir);
    char *libdir = realpath(relative, NULL);
    char *path = libdir ? join(libdir, "/", name) : NULL;

    free(relative);
    free(libdir);
    if (path && access(path, R_OK) == 0)
        return path;
    free(path);
    return NULL;
}

char *weft_executable_path(void)
{
    char *self = realpath("/proc/self/exe", NULL);

    if (!self)
        error(EXIT_FAILURE, errno, "cannot read /proc/self/exe");
    return self;
}

char *weft_library_path(const char *name)
{
    char *self = weft_executable_path();
    const char *bindir = dirname(self);
    char *path = find_file(bindir, WEFT_BIN_TO_LIB, name);

    /* A build tree has lib, whatever --libdir says. */
    if (!path)
        path = find_file(bindir, "../lib", name);
    if (!path)
        error(EXIT_FAILURE, 0, "%s/%s/%s is missing. Build or install Weft again.", bindir,
              WEFT_BIN_TO_LIB, name);
    free(self);
    return path;
}

static bool is_listed(const char *list, const char *path)
{
    while (*list) {
        size_t length = strcspn(list, preload_separators);

        if (length == strlen(path) && memcmp(list, path, length) == 0)
            return true;
        list += length + (list[length] != '\0');
    }
    return false;
}

void weft_preload(const char *name)
{
    char *path = weft_library_path(name);
    const char *others = getenv("LD_PRELOAD") ?: "";

    /* The loader would only warn, and the program would then run without us. */
    if (strpbrk(path, preload_separators))
        error(EXIT_FAILURE, 0,
              "cannot preload %s: LD_PRELOAD cannot hold a space or a colon. Move Weft to a path "
              "without them.",
              path);
    if (!is_listed(others, path)) {
        char *list = join(path, *others ? ":" : "", others);

        if (setenv("LD_PRELOAD", list, 1) != 0)
            error(EXIT_FAILURE, errno, "cannot set LD_PRELOAD");
        free(list);
    }
    free(path);
}

void weft_exec(char **command)
{
    execvp(command[0], command);

    int cause = errno;

    error(0, cause, "cannot run %s", command[0]);
    exit(cause == ENOENT ? 127 : 126);
}
