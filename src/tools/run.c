/* weft run: starts a program with Weft preloaded and with its MPI library told to use UCP. */
#include "tools/tools.h"

#include <argp.h>
#include <errno.h>
#include <error.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name;
    const char *value;
} mpi_defaults[] = {
    /* Open MPI prefers its own transports unless it finds a Mellanox adapter. */
    {"OMPI_MCA_pml", "ucx"},
    {"OMPI_MCA_spml", "ucx"},
    {"OMPI_MCA_pml_ucx_tls", "any"},
    {"OMPI_MCA_pml_ucx_devices", "any"},
    /* In release 4 only sm can make shared windows. The priority leaves it no others. */
    {"OMPI_MCA_osc", "ucx,sm"},
    {"OMPI_MCA_osc_ucx_priority", "101"},
    /* MPICH keeps the traffic within a host to itself unless every rank counts as remote. */
    {"MPIR_CVAR_CH4_NETMOD", "ucx"},
    {"MPIR_CVAR_NOLOCAL", "1"},
};

struct request {
    char **command;
    bool stats;
};

static void set_variable(const char *name, const char *value, bool overwrite)
{
    if (setenv(name, value, overwrite) != 0)
        error(EXIT_FAILURE, errno, "cannot set %s", name);
}

/* Open MPI does not pass LD_PRELOAD to other hosts, whose ranks would then load UCX and be unable
 * to talk to ours. So it is told to start every rank through this command. Its list of variables to
 * forward would not do: once that is set, mpirun refuses its own -x option. */
static void follow_open_mpi_ranks(bool stats)
{
    char *self = weft_executable_path();
    char *agent;

    if (asprintf(&agent, "%s run%s", self, stats ? " --stats" : "") < 0)
        error(EXIT_FAILURE, errno, "cannot build a command line");
    set_variable("OMPI_MCA_orte_fork_agent", agent, false);
    set_variable("PRTE_MCA_odls_base_exec_agent", agent, false);
    free(agent);
    free(self);
}

static error_t parse_option(int key, char *arg, struct argp_state *state)
{
    struct request *request = state->input;

    (void)arg;
    switch (key) {
    case 's':
        request->stats = true;
        return 0;
    case ARGP_KEY_ARGS:
        request->command = state->argv + state->next;
        return 0;
    case ARGP_KEY_NO_ARGS:
        argp_error(state, "name the command to run");
        return EINVAL;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

int weft_run_main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"stats", 's', NULL, 0, "At exit, print each process's messages and bytes by transport", 0},
        {0},
    };
    static const struct argp argp = {
        .options = options,
        .parser = parse_option,
        .args_doc = "COMMAND [ARGUMENT...]",
        .doc = "Run an MPI or UCP program on Weft.\v"
               "Put it before the launcher or before the program:\n"
               "  weft run mpirun -n 4 ./app\n"
               "  mpirun -n 4 weft run ./app",
    };
    struct request request = {0};

    if (argp_parse(&argp, argc, argv, ARGP_IN_ORDER, NULL, &request) != 0)
        return argp_err_exit_status;
    weft_preload("libucp.so.0");
    for (size_t i = 0; i < sizeof(mpi_defaults) / sizeof(mpi_defaults[0]); i++)
        set_variable(mpi_defaults[i].name, mpi_defaults[i].value, false);
    if (request.stats)
        set_variable("WEFT_STATS", "y", true);
    follow_open_mpi_ranks(request.stats);
    weft_exec(request.command);
}
