/* weft sim: runs a command on software ConnectX adapters. */
#include "sim/fabric.h"
#include "tools/tools.h"

#include <argp.h>
#include <error.h>
#include <inttypes.h>
#include <strings.h>

enum {
    OPTION_ROCE = 256,
    OPTION_ONE_CARD,
    OPTION_MEMLOCK,
    OPTION_SEED,
    OPTION_STEPPED
};

static const struct argp_option options[] = {
    {"adapters", 'n', "COUNT", 0, "Number of adapters, 1 to 8 (default: one for each MTU)", 0},
    {"mtu", 'm', "LIST", 0, "Port MTU of each adapter; the last repeats (default 4096)", 0},
    {"roce", OPTION_ROCE, NULL, 0, "Use RoCE instead of InfiniBand", 0},
    {"one-card", OPTION_ONE_CARD, NULL, 0, "Let all adapters share keys, as a host and its DPU do",
     0},
    {"without", 'w', "LIST", 0, "Leave out any of dc, mmo, devx, wc (write-combining)", 0},
    {"memlock", OPTION_MEMLOCK, "SIZE", 0, "Limit the memory that each process can pin", 0},
    {"fault", 'f', "COMMAND", 0, "Inject a fault, such as 'drop rate=1%'; may be repeated", 0},
    {"seed", OPTION_SEED, "NUMBER", 0, "Seed of the random faults (default 1)", 0},
    {"stepped", OPTION_STEPPED, NULL, 0, "Send packets only on the command 'step'", 0},
    {"trace", 't', NULL, 0, "Print each WQE, CQE, state change and fault", 0},
    {"control", 'c', "COMMAND", 0, "Send a command to the fabric that this process runs on", 0},
    {0},
};

struct arguments {
    unsigned mtu_count;
    const char **faults;
    unsigned fault_count;
    const char *control;
    char **command;
};

static uint64_t number(const struct argp_state *state, const char *text)
{
    uint64_t value;

    if (!sim_parse_size(text, &value))
        argp_error(state, "'%s' is not a number", text);
    return value;
}

static void parse_mtus(const struct argp_state *state, char *list, unsigned *count)
{
    *count = 0;
    for (const char *word; (word = strsep(&list, ","));) {
        uint64_t mtu = number(state, word);

        if (mtu < 256 || mtu > 4096 || (mtu & (mtu - 1)))
            argp_error(state, "an MTU is 256, 512, 1024, 2048 or 4096, not %" PRIu64, mtu);
        else if (*count == SIM_MAX_ADAPTERS)
            argp_error(state, "there are at most %d adapters", SIM_MAX_ADAPTERS);
        else
            sim_options.mtu[(*count)++] = mtu;
    }
}

static void parse_absences(const struct argp_state *state, char *list)
{
    for (const char *word; (word = strsep(&list, ", "));)
        if (strcasecmp(word, "dc") == 0)
            sim_options.no_dc = true;
        else if (strcasecmp(word, "mmo") == 0)
            sim_options.no_mmo = true;
        else if (strcasecmp(word, "devx") == 0)
            sim_options.no_devx = true;
        else if (strcasecmp(word, "wc") == 0 || strcasecmp(word, "write-combining") == 0)
            sim_options.no_wc = true;
        else if (*word)
            argp_error(state, "'%s' is none of dc, mmo, devx and wc", word);
}

static void finish(const struct argp_state *state, const struct arguments *arguments)
{
    if (!arguments->command == !arguments->control)
        argp_error(state, "give either a program to run or --control");
    sim_options.adapters = sim_options.adapters ?: arguments->mtu_count;
    if (arguments->mtu_count > sim_options.adapters)
        argp_error(state, "there are more MTUs than adapters");
    for (unsigned i = arguments->mtu_count; i < sim_options.adapters; i++)
        sim_options.mtu[i] = sim_options.mtu[i - 1];
    for (unsigned i = 0; i < arguments->fault_count; i++) {
        struct weft_sim_answer answer = sim_control(arguments->faults[i]);

        if (answer.value < 0)
            argp_error(state, "--fault: %s", answer.text);
    }
}

static error_t parse_option(int key, char *arg, struct argp_state *state)
{
    struct arguments *arguments = state->input;

    switch (key) {
    case 'n':
        if (number(state, arg) - 1 >= SIM_MAX_ADAPTERS)
            argp_error(state, "there are 1 to %d adapters", SIM_MAX_ADAPTERS);
        sim_options.adapters = number(state, arg);
        break;
    case 'm':
        parse_mtus(state, arg, &arguments->mtu_count);
        break;
    case OPTION_ROCE:
        sim_options.roce = true;
        break;
    case OPTION_ONE_CARD:
        sim_options.one_card = true;
        break;
    case 'w':
        parse_absences(state, arg);
        break;
    case OPTION_MEMLOCK:
        sim_options.memlock = strcasecmp(arg, "unlimited") ? number(state, arg) : UINT64_MAX;
        break;
    case 'f':
    case OPTION_STEPPED:
        arguments->faults[arguments->fault_count++] = arg ?: "pause";
        break;
    case OPTION_SEED:
        sim_options.seed = number(state, arg);
        break;
    case 't':
        sim_options.trace = true;
        break;
    case 'c':
        arguments->control = arg;
        break;
    case ARGP_KEY_ARG:
        arguments->command = state->argv + state->next - 1;
        state->next = state->argc;
        break;
    case ARGP_KEY_END:
        finish(state, arguments);
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static int control(const char *command)
{
    struct weft_sim_answer answer = weft_sim_ask(command);

    if (answer.value < 0)
        error(EXIT_FAILURE, 0, "%s", answer.text);
    printf("%" PRId64 "%s%s\n", answer.value, *answer.text ? " " : "", answer.text);
    return EXIT_SUCCESS;
}

int weft_sim_main(int argc, char **argv)
{
    const struct argp argp = {
        .options = options,
        .parser = parse_option,
        .args_doc = "PROGRAM [ARGUMENT...]\n--control=COMMAND",
        .doc = "Run a program and its descendants on a private fabric of software ConnectX "
               "adapters, mlx5_0 and up.\vThe exit status is the program's, or 70 if it succeeded "
               "but broke a rule of the adapter. weft-sim(1) lists the commands.",
    };
    const char *faults[argc];
    struct arguments arguments = {.mtu_count = 1, .faults = faults};

    sim_options = (struct sim_options){.mtu = {4096}, .memlock = UINT64_MAX, .seed = 1};
    if (argp_parse(&argp, argc, argv, ARGP_IN_ORDER, NULL, &arguments) != 0)
        return argp_err_exit_status;
    if (arguments.control)
        return control(arguments.control);
    weft_preload("weft/libweft-sim.so");
    return sim_run(weft_exec, arguments.command);
}
