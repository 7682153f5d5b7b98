/* weft perf: turns the command line into a list of points, and measures each. */
#include "tools/perf/driver.h"
#include "tools/tools.h"

#include <argp.h>
#include <ctype.h>
#include <error.h>
#include <jansson.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_CASES = 64,
    MAX_LIST = 256,
    IN_FLIGHT_BYTES = 32 << 20, /* a default window shrinks to this, to keep a run short */
    DEFAULT_DURATION_MS = 40,
    DEFAULT_TIMEOUT_S = 30,
};

enum {
    KEY_ODD = 256,
    KEY_OFFSET,
    KEY_NAME,
    KEY_TIMEOUT,
    KEY_CPUS,
    KEY_LISTEN,
    KEY_CONNECT,
    KEY_FLAG = 1 << 16, /* or-ed with the perf_flag that the option sets */
};

static const struct argp_option option_table[] = {
    {0, 0, 0, 0, "What to measure:", 1},
    {"size", 's', "LIST", 0, "Bytes per message, such as 8,4k or, doubling, 0:64m", 0},
    {"odd", KEY_ODD, 0, 0, "Add an odd size between each two of a range", 0},
    {"window", 'w', "LIST", 0, "Messages in flight, queue depth or idle peers", 0},
    {"transport", 'x', "NAMES", 0, "Set UCX_TLS, for example to shm or tcp", 0},
    {"check", KEY_FLAG | PERF_CHECK, 0, 0, "Write and verify every byte of every message", 0},
    {"offset", KEY_OFFSET, "BYTES", 0, "Start buffers this far past an aligned address", 0},
    {"distinct", KEY_FLAG | PERF_DISTINCT, 0, 0, "Give each message in flight its own buffer", 0},
    {"no-cma", KEY_FLAG | PERF_NO_CMA, 0, 0, "Have the kernel refuse cross-process copy", 0},
    {"thread-safe", KEY_FLAG | PERF_THREAD_SAFE, 0, 0, "Use UCS_THREAD_MODE_MULTI", 0},
    {"allocate", KEY_FLAG | PERF_ALLOCATE, 0, 0, "Use the library's memory, not malloc's", 0},
    {0, 0, 0, 0, "Contenders:", 2},
    {"lib", 'l', "PATH", 0, "Measure this libucp instead of Weft's", 0},
    {"against", 'a', "PATH", 0, "Alternate with this libucp and print ratios; repeatable", 0},
    {"env", 'e', "NAME=VALUE", 0, "Set a variable for the library named last", 0},
    {"name", KEY_NAME, "NAME", 0, "Call the library named last so", 0},
    {"bare", 'b', 0, 0, "Add loops that use no library, where the case has one", 0},
    {0, 0, 0, 0, "Running:", 3},
    {"time", 't', "MS", 0, "Length of one timed run (40)", 0},
    {"rounds", 'r', "N", 0, "Runs per contender (7, fewer after 3 seconds)", 0},
    {"timeout", KEY_TIMEOUT, "SECONDS", 0, "Give up on a run that overstays by this much (30)", 0},
    {"cpus", KEY_CPUS, "A,B", 0, "Pin the two sides here (the first two allowed)", 0},
    {"listen", KEY_LISTEN, "HOST:PORT", 0, "Be the second side for clients", 0},
    {"connect", KEY_CONNECT, "HOST:PORT", 0, "Use that server as the second side", 0},
    {"json", 'j', 0, 0, "Print one JSON object per point", 0},
    {0},
};

struct list {
    uint32_t values[MAX_LIST];
    unsigned count;
};

struct options {
    struct perf_setup setup;
    struct perf_contender *last_named;
    struct perf_job job;
    unsigned cases[MAX_CASES], case_count;
    const char *sizes, *windows;
    unsigned rounds;
    bool odd, bare, json, listen;
};

/* Reads a number such as 8, 4k or "1 MiB", and moves past it. */
static uint32_t parse_next(const char **text, const char *what, uint32_t least, uint32_t most)
{
    static const char scales[] = "kmg";
    const char *start = *text + strspn(*text, " ");
    char *end;
    uint64_t value = strtoull(start, &end, 10);
    unsigned shift = 0;

    end += strspn(end, " ");
    const char *scale = *end ? strchr(scales, tolower((unsigned char)*end)) : NULL;

    if (scale) {
        shift = 10 * (scale - scales + 1);
        end += 1 + (tolower((unsigned char)end[1]) == 'i');
    }
    end += tolower((unsigned char)*end) == 'b';
    *text = end + strspn(end, " ");
    if (!isdigit((unsigned char)*start) || !strchr(",:", **text) || value > most >> shift ||
        value << shift < least)
        error(argp_err_exit_status, 0, "%s: '%s' is not a number from %u to %u", what, start, least,
              most);
    return value << shift;
}

static uint32_t parse_number(const char *text, const char *what, uint32_t least, uint32_t most)
{
    uint32_t value = parse_next(&text, what, least, most);

    if (*text)
        error(argp_err_exit_status, 0, "%s takes one number", what);
    return value;
}

static void append(struct list *list, uint32_t value)
{
    if (list->count == MAX_LIST)
        error(argp_err_exit_status, 0, "a list holds at most %d values", MAX_LIST);
    list->values[list->count++] = value;
}

static struct list parse_list(const char *text, const char *what, uint32_t least, uint32_t most,
                              bool odd)
{
    struct list list = {0};

    do {
        uint32_t first = parse_next(&text, what, least, most), last = first;

        if (*text == ':') {
            text++;
            last = parse_next(&text, what, first, most);
        }
        for (uint32_t value = first; value < last; value = value ? 2 * value : 1) {
            uint32_t between = (value + value / 2) | 1;

            append(&list, value);
            if (odd && value > 1 && between < last)
                append(&list, between);
        }
        append(&list, last);
    } while (*text++ == ',');
    if (text[-1])
        error(argp_err_exit_status, 0, "%s: a range is FIRST:LAST", what);
    return list;
}

static void choose_cpus(struct perf_setup *setup, const char *text)
{
    cpu_set_t allowed;
    int count = 0;

    sched_getaffinity(0, sizeof(allowed), &allowed);
    if (!text) {
        for (int cpu = 0; cpu < CPU_SETSIZE && count < 2; cpu++)
            if (CPU_ISSET(cpu, &allowed))
                setup->cpus[1] = setup->cpus[count++] = cpu;
        return;
    }

    struct list list = parse_list(text, "--cpus", 0, CPU_SETSIZE - 1, false);

    if (list.count != 2 || !CPU_ISSET(list.values[0], &allowed) ||
        !CPU_ISSET(list.values[1], &allowed))
        error(argp_err_exit_status, 0, "--cpus takes two CPUs that this process may use");
    setup->cpus[0] = list.values[0];
    setup->cpus[1] = list.values[1];
}

static const struct addrinfo *resolve(char *text)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    char *port = strrchr(text, ':');

    if (!port || port == text)
        error(argp_err_exit_status, 0, "'%s' is not HOST:PORT", text);
    if (*text == '[' && port[-1] == ']') {
        text++;
        port[-1] = '\0';
    }
    *port++ = '\0';
    parse_number(port, "port", 0, UINT16_MAX);

    int status = getaddrinfo(text, port, &hints, &found);

    if (status != 0)
        error(EXIT_FAILURE, 0, "%s: %s", text, gai_strerror(status));
    return found;
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static void add_case(struct options *options, const char *name, const struct argp_state *state)
{
    unsigned before = options->case_count;

    for (size_t i = 0; i < perf_case_count; i++) {
        if (strcasecmp(name, perf_cases[i].name) != 0)
            continue;
        if (options->case_count == MAX_CASES)
            argp_error(state, "at most %d cases", MAX_CASES);
        options->cases[options->case_count++] = i;
    }
    if (options->case_count == before)
        argp_error(state, "there is no case '%s'", name);
}

/* For text that goes into the JSON output. */
static char *require_utf8(char *text, const struct argp_state *state)
{
    json_t *string = json_string(text);

    if (!string)
        argp_error(state, "names and paths must be UTF-8");
    json_decref(string);
    return text;
}

static void name_library(struct options *options, unsigned index, char *path,
                         const struct argp_state *state)
{
    if (index == PERF_MAX_CONTENDERS)
        argp_error(state, "at most %d libraries", PERF_MAX_CONTENDERS);
    options->last_named = &options->setup.contenders[index];
    options->last_named->name = options->last_named->library = require_utf8(path, state);
}

static void add_setting(struct perf_contender *contender, char *setting,
                        const struct argp_state *state)
{
    unsigned count = 0;

    while (contender->settings[count])
        count++;
    if (!strchr(setting, '=') || count == PERF_MAX_SETTINGS)
        argp_error(state, "--env takes NAME=VALUE, at most %d per library", PERF_MAX_SETTINGS);
    contender->settings[count] = setting;
}

static error_t parse_option(int key, char *arg, struct argp_state *state)
{
    struct options *options = state->input;
    struct perf_job *job = &options->job;

    switch (key) {
    case 's':
        options->sizes = arg;
        break;
    case KEY_ODD:
        options->odd = true;
        break;
    case 'w':
        options->windows = arg;
        break;
    case 'x':
        if (snprintf(job->transport, sizeof(job->transport), "%s", require_utf8(arg, state)) >=
            (int)sizeof(job->transport))
            argp_error(state, "--transport is too long; set UCX_TLS instead");
        break;
    case KEY_OFFSET:
        job->offset = parse_number(arg, "--offset", 0, PERF_MAX_OFFSET);
        break;
    case 'l':
        name_library(options, 0, arg, state);
        break;
    case 'a':
        name_library(options, options->setup.contender_count++, arg, state);
        break;
    case 'e':
        add_setting(options->last_named, arg, state);
        break;
    case KEY_NAME:
        options->last_named->name = require_utf8(arg, state);
        break;
    case 'b':
        options->bare = true;
        break;
    case 't':
        job->duration_us = 1000 * parse_number(arg, "--time", 1, 600000);
        break;
    case 'r':
        options->rounds = parse_number(arg, "--rounds", 1, PERF_MAX_ROUNDS);
        break;
    case KEY_TIMEOUT:
        job->timeout_s = parse_number(arg, "--timeout", 1, PERF_MAX_TIMEOUT_S / 2);
        break;
    case KEY_CPUS:
        choose_cpus(&options->setup, arg);
        break;
    case KEY_LISTEN:
    case KEY_CONNECT:
        if (options->setup.server)
            argp_error(state, "give one --listen or one --connect");
        options->listen = key == KEY_LISTEN;
        options->setup.server = resolve(arg);
        break;
    case 'j':
        options->json = true;
        break;
    case ARGP_KEY_ARG:
        add_case(options, arg, state);
        break;
    case ARGP_KEY_NO_ARGS:
        add_case(options, "tag_lat", state);
        add_case(options, "tag_rate", state);
        add_case(options, "tag_bw", state);
        break;
    default:
        if ((key & ~PERF_OPTION_FLAGS) != KEY_FLAG)
            return ARGP_ERR_UNKNOWN;
        job->flags |= key & PERF_OPTION_FLAGS;
    }
    return 0;
}

static char *list_cases(int key, const char *text, void *input)
{
    char *list;
    size_t length;

    (void)input;
    if (key != ARGP_KEY_HELP_POST_DOC)
        return (char *)text;

    FILE *stream = open_memstream(&list, &length);

    if (!stream)
        return NULL;
    fprintf(stream, "%s\n", text);
    for (const struct perf_case *c = perf_cases; c < perf_cases + perf_case_count; c++)
        fprintf(stream, "  %-10s %4s %5s  %s\n", c->name, c->sizes, c->windows ? c->windows : "-",
                c->summary);
    fclose(stream);
    return list;
}

/* Calls visit for every point that the options describe; returns the sum of what it returns. */
static unsigned for_each_point(const struct options *options,
                               unsigned (*visit)(const struct options *, const struct perf_job *))
{
    struct perf_job job = options->job;
    unsigned sum = 0;

    for (unsigned i = 0; i < options->case_count; i++) {
        const struct perf_case *c = &perf_cases[job.case_index = options->cases[i]];
        bool own_sizes = !options->sizes || (c->flags & PERF_FIXED_SIZE);
        const char *window_text = options->windows ? options->windows : c->windows;
        struct list sizes = parse_list(own_sizes ? c->sizes : options->sizes, "--size", 0,
                                       PERF_MAX_SIZE, options->odd);
        struct list windows =
            parse_list(c->windows ? window_text : "1", "--window", 1, PERF_MAX_WINDOW, false);

        for (unsigned k = 0; k < sizes.count * windows.count; k++) {
            job.size = sizes.values[k / windows.count];
            job.window = windows.values[k % windows.count];
            while (!options->windows && !(c->flags & PERF_IDLE_PEERS) && job.window > 1 &&
                   (uint64_t)job.size * job.window > IN_FLIGHT_BYTES)
                job.window /= 2;
            sum += visit(options, &job);
        }
    }
    return sum;
}

static unsigned count_point(const struct options *options, const struct perf_job *job)
{
    const struct perf_case *c = &perf_cases[job->case_index];
    const char *fault = perf_job_fault(job);

    if (options->setup.server && (c->flags & PERF_RING))
        fault = "it runs on one host only";
    if (fault)
        error(argp_err_exit_status, 0, "%s: %s", c->name, fault);
    return 1;
}

static unsigned points_done, point_count;

/* Returns the number of contenders that failed. */
static unsigned measure_point(const struct options *options, const struct perf_job *job)
{
    struct perf_point point = {.job = *job};
    bool show_progress = isatty(STDERR_FILENO);
    unsigned failures = 0;

    if (show_progress)
        fprintf(stderr, "[%u/%u] %s, %u bytes\r", ++points_done, point_count,
                perf_cases[job->case_index].name, job->size);
    perf_compare(&options->setup, options->rounds, &point);
    if (show_progress)
        fputs("\033[K", stderr);
    (options->json ? perf_print_json : perf_print_rows)(&options->setup, &point);
    fflush(stdout);
    for (unsigned i = 0; i < options->setup.contender_count; i++)
        failures += point.scores[i].error.text[0] != '\0';
    return failures;
}

int weft_perf_main(int argc, char **argv)
{
    static const struct argp argp = {
        .options = option_table,
        .parser = parse_option,
        .args_doc = "[CASE...]",
        .doc = "Measure a library through the UCP interface, alone or beside others."
               "\vCases, with their default sizes and windows:",
        .help_filter = list_cases,
    };
    static struct options options = {
        .setup = {.contenders = {{.name = "weft"}}, .contender_count = 1},
        .last_named = options.setup.contenders,
        .job = {.magic = PERF_MAGIC,
                .duration_us = DEFAULT_DURATION_MS * 1000,
                .timeout_s = DEFAULT_TIMEOUT_S},
    };
    struct perf_setup *setup = &options.setup;

    choose_cpus(setup, NULL);
    argp_parse(&argp, argc, argv, ARGP_IN_ORDER, NULL, &options);
    /* Finding the number of messages takes about as long again as the timed run. */
    options.job.timeout_s += 2 * options.job.duration_us / 1000000;
    setup->worker = weft_library_path("weft/perf-worker");
    if (!setup->contenders[0].library)
        setup->contenders[0].library = weft_library_path("libucp.so.0");
    if (!setup->server || is_loopback(setup->server->ai_addr))
        setenv("UCX_NET_DEVICES", "lo", 0);
    if (options.listen)
        perf_serve(setup);
    if (options.bare)
        setup->contenders[setup->contender_count++].name = "bare";

    point_count = for_each_point(&options, count_point);
    if (!options.json)
        perf_print_heading();
    return for_each_point(&options, measure_point) ? EXIT_FAILURE : EXIT_SUCCESS;
}
