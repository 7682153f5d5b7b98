/* weft vfs: the counters of running processes, as a filesystem or as text. */
#include "tools/tools.h"
#include "tools/vfs/vfs.h"

#include <argp.h>
#include <errno.h>
#include <error.h>
#include <stdlib.h>

struct request {
    const struct vfs_format *format;
    bool foreground;
    const char *action;
    char **operands;
    int operand_count;
};

static bool asks_for(const struct request *request, const char *action)
{
    return strcmp(request->action, action) == 0;
}

static void check_request(const struct request *request, const struct argp_state *state)
{
    if (request->foreground && !asks_for(request, "mount"))
        argp_error(state, "--foreground goes with mount");
    if (asks_for(request, "dump")) {
        for (char **pid = request->operands; *pid; pid++)
            if (!vfs_parse_pid(*pid, strlen(*pid)))
                argp_error(state, "'%s' is not a process id", *pid);
    } else if (!asks_for(request, "mount") && !asks_for(request, "unmount")) {
        argp_error(state, "'%s' is not mount, unmount or dump", request->action);
    } else if (request->format) {
        argp_error(state, "--json and --prometheus go with dump");
    } else if (request->operand_count != 1) {
        argp_error(state, "%s takes one directory", request->action);
    }
}

static error_t parse_option(int key, char *arg, struct argp_state *state)
{
    struct request *request = state->input;

    (void)arg;
    switch (key) {
    case 'f':
        request->foreground = true;
        return 0;
    case 'j':
    case 'p':
        if (request->format)
            argp_error(state, "choose one format");
        request->format = key == 'j' ? &vfs_as_json : &vfs_as_prometheus;
        return 0;
    case ARGP_KEY_ARGS:
        request->action = state->argv[state->next];
        request->operands = state->argv + state->next + 1;
        request->operand_count = state->argc - state->next - 1;
        check_request(request, state);
        return 0;
    case ARGP_KEY_NO_ARGS:
        argp_error(state, "say mount, unmount or dump");
        return EINVAL;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static bool named_earlier(char **first, char **pid)
{
    while (strcmp(*first, *pid) != 0)
        first++;
    return first != pid;
}

static void dump(const struct vfs_format *format, char **pids)
{
    if (!*pids)
        vfs_find_all(format->add, NULL);
    for (char **pid = pids; *pid; pid++) {
        struct vfs_process *process = vfs_find(vfs_parse_pid(*pid, strlen(*pid)));

        if (!process)
            error(0, 0, "process %s is not running, not using Weft, or not yours", *pid);
        else if (!named_earlier(pids, pid))
            format->add(process, NULL);
    }
    if (format->finish)
        format->finish();
    if (fflush(stdout) != 0 || ferror(stdout))
        error(0, errno, "cannot write the dump");
}

int weft_vfs_main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"foreground", 'f', NULL, 0, "mount: stay in the foreground, until a signal", 0},
        {"json", 'j', NULL, 0, "dump: as JSON", 1},
        {"prometheus", 'p', NULL, 0, "dump: in Prometheus's text format", 1},
        {0},
    };
    static const struct argp argp = {
        .options = options,
        .parser = parse_option,
        .args_doc = "mount DIR\nunmount DIR\ndump [PID...]",
        .doc = "Show the counters and queues of running Weft processes.\v"
               "mount gives a directory per process and a value per file. dump prints the same "
               "tree, and needs no mount. You see your own processes; root sees all.",
    };
    struct request request = {0};

    if (argp_parse(&argp, argc, argv, 0, NULL, &request) != 0)
        return argp_err_exit_status;
    if (asks_for(&request, "dump"))
        dump(request.format ? request.format : &vfs_as_tree, request.operands);
#ifdef HAVE_FUSE
    else if (asks_for(&request, "mount"))
        vfs_mount(request.operands[0], request.foreground);
    else
        vfs_unmount(request.operands[0]);
#else
    else
        error(0, 0, "this build has no libfuse3. 'weft vfs dump' needs no mount.");
#endif
    return error_message_count ? EXIT_FAILURE : EXIT_SUCCESS;
}
