/* The weft command: picks a subcommand and hands it the rest of the line. */
#include "tools/tools.h"

#include <argp.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

struct command {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *summary;
};

static const struct command commands[] = {
    {"run", weft_run_main, "Run an MPI or UCP program on Weft"},
    {"info", weft_info_main, "Show the transports and settings of this host"},
#ifdef HAVE_JANSSON
    {"perf", weft_perf_main, "Measure Weft, alone or beside another library"},
    {"vfs", weft_vfs_main, "Show the counters of running processes, as files or as text"},
#endif
#ifdef HAVE_SIM
    {"sim", weft_sim_main, "Run a program on software RDMA adapters"},
#endif
#ifdef HAVE_NCURSES
    {"top", weft_top_main, "Watch the traffic of running processes"},
#endif
};

enum {
    COMMAND_COUNT = sizeof(commands) / sizeof(commands[0])
};

struct choice {
    const struct command *command;
    int position; /* of its name in argv */
};

const char *argp_program_version = "weft " PACKAGE_VERSION;

static error_t parse_option(int key, char *arg, struct argp_state *state)
{
    struct choice *choice = state->input;

    switch (key) {
    case ARGP_KEY_ARG:
        for (int i = 0; i < COMMAND_COUNT; i++)
            if (strcmp(arg, commands[i].name) == 0)
                choice->command = &commands[i];
        if (!choice->command)
            argp_error(state, "this build has no command '%s'", arg);
        choice->position = state->next - 1;
        state->next = state->argc;
        return 0;
    case ARGP_KEY_NO_ARGS:
        argp_state_help(state, stderr, ARGP_HELP_STD_HELP | ARGP_HELP_EXIT_ERR);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

int main(int argc, char **argv)
{
    struct argp_option help[COMMAND_COUNT + 2] = {{.doc = "Commands:"}};

    for (int i = 0; i < COMMAND_COUNT; i++)
        help[i + 1] = (struct argp_option){.name = commands[i].name,
                                           .flags = OPTION_DOC | OPTION_NO_USAGE,
                                           .doc = commands[i].summary};

    const struct argp argp = {
        .options = help,
        .parser = parse_option,
        .args_doc = "COMMAND [ARGUMENT...]",
        .doc = "Weft, a communication library with the UCP interface."
               "\v'weft COMMAND --help' describes a command.",
    };
    struct choice choice = {0};
    static char name[32];

    if (argp_parse(&argp, argc, argv, ARGP_IN_ORDER, NULL, &choice) != 0 || !choice.command)
        return argp_err_exit_status;
    snprintf(name, sizeof(name), "weft %s", choice.command->name);
    argv[choice.position] = program_invocation_name = program_invocation_short_name = name;
    return choice.command->main(argc - choice.position, argv + choice.position);
}
