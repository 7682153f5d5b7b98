/* The command language of --fault, --control and control.h: a verb, then NAME=VALUE words. */
#include "sim/sim.h"

#include <ctype.h>
#include <strings.h>

enum parameter {
    QP,
    ADAPTER,
    TYPE,
    PSN,
    AFTER,
    COUNT,
    RATE,
    US,
    BYTES,
    OF,
    AT,
    EVERY,
    PARAMETERS
};

enum {
    TARGET = 1 << QP | 1 << ADAPTER | 1 << TYPE,
    RULE = TARGET | 1 << PSN | 1 << AFTER | 1 << COUNT | 1 << RATE,
    TIMING = 1 << AT | 1 << EVERY
};

static const char *const parameter_names[] = {"qp",    "adapter", "type", "psn",   "after",
                                              "count", "rate",    "us",   "bytes", "of",
                                              "at",    "every",   NULL};
static const char *const type_names[] = {"rc", "ud", "dc", NULL};
/* The counters, then the types of live objects. */
static const char *const count_names[] = {
    "wqes",    "packets", "cqes",     "doorbells",     "blueflames", "mmos", "rnrs",
    "retries", "drops",   "faults",   "registrations", "violations", "pds",  "ahs",
    "uars",    "keys",    "channels", "cqs",           "srqs",       "qps",  NULL};

_Static_assert(COUNT_OF(count_names) == COUNTERS + OBJECT_TYPES + 1, "a name for each count");

struct command {
    const struct verb *verb;
    uint64_t values[PARAMETERS]; /* NEVER where none was given */
    double rate;
    uint64_t due;
    LIST_ENTRY(command) link;
};

struct verb {
    const char *name;
    uint64_t (*run)(const struct command *command);
    unsigned argument; /* tells the verbs of one function apart */
    unsigned optional, required;
};

static LIST_HEAD(, command) scheduled;

static uint64_t value_or(const struct command *command, enum parameter which, uint64_t otherwise)
{
    return command->values[which] == NEVER ? otherwise : command->values[which];
}

static struct fault fault_of(const struct command *command)
{
    const uint64_t *values = command->values;
    enum fault_kind kind = command->verb->argument;

    return (struct fault){
        .kind = kind,
        .qpn = values[QP],
        .adapter = values[ADAPTER],
        .type = values[TYPE],
        .psn = values[PSN] == NEVER ? NEVER : values[PSN] & PSN_MASK,
        .after = value_or(command, AFTER, 0),
        .count = value_or(command, COUNT, kind == FAULT_FAIL && values[RATE] == NEVER ? 1 : NEVER),
        .delay = value_or(command, US, 0) * MICROSECOND,
        .rate = command->rate};
}

static uint64_t add_rule(const struct command *command)
{
    struct fault fault = fault_of(command);

    fault_add(&fault);
    return 0;
}

static uint64_t kill_qp(const struct command *command)
{
    struct fault target = fault_of(command);

    return fault_kill(&target);
}

static uint64_t set_port(const struct command *command)
{
    unsigned adapter = value_or(command, ADAPTER, 0);
    bool down = command->verb->argument;

    if (fabric.port_down[adapter] != down)
        event_raise_port(adapter, down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
    fabric.port_down[adapter] = down;
    return 0;
}

/* Scheduled commands are freed where they are run, which may be the caller. */
static uint64_t clear(const struct command *command)
{
    struct command *pending;

    faults_clear();
    if (!command->due)
        LIST_FOREACH (pending, &scheduled, link)
            pending->due = NEVER;
    return 0;
}

static uint64_t set_paused(const struct command *command)
{
    fabric.paused = command->verb->argument;
    return 0;
}

static uint64_t step(const struct command *command)
{
    fabric.paused = true;
    return requesters_step(MIN(value_or(command, COUNT, 1), 1 << 20));
}

static uint64_t run_until_quiet(const struct command *command)
{
    uint64_t deadline = NEVER;

    (void)command;
    while (requesters_run(&deadline))
        ;
    return 0;
}

static uint64_t set_ack_timeout(const struct command *command)
{
    fabric.ack_timeout = command->values[US] * MICROSECOND;
    return 0;
}

static uint64_t set_memlock(const struct command *command)
{
    sim_options.memlock = command->values[BYTES];
    return 0;
}

static uint64_t set_trace(const struct command *command)
{
    sim_options.trace = command->verb->argument;
    return 0;
}

static uint64_t count(const struct command *command)
{
    uint64_t which = command->values[OF], total = 0;
    const struct object *object;

    if (which < COUNTERS)
        return fabric.counters[which];
    LIST_FOREACH (object, &fabric.objects[which - COUNTERS], of_type)
        total++;
    return total;
}

static uint64_t take_violations(const struct command *command)
{
    uint64_t total = fabric.counters[COUNT_VIOLATIONS];

    (void)command;
    fabric.counters[COUNT_VIOLATIONS] = 0;
    return total;
}

static const struct verb verbs[] = {
    {"drop", add_rule, FAULT_DROP, RULE, 0},
    {"lose-acks", add_rule, FAULT_LOSE_ACK, RULE, 0},
    {"delay", add_rule, FAULT_DELAY, RULE, 1 << US},
    {"fail", add_rule, FAULT_FAIL, RULE, 0},
    {"kill", kill_qp, FAULT_FAIL, TARGET, 0},
    {"port-down", set_port, true, 1 << ADAPTER, 0},
    {"port-up", set_port, false, 1 << ADAPTER, 0},
    {"clear", clear, 0, 0, 0},
    {"pause", set_paused, true, 0, 0},
    {"resume", set_paused, false, 0, 0},
    {"step", step, 0, 1 << COUNT, 0},
    {"sync", run_until_quiet, 0, 0, 0},
    {"ack-timeout", set_ack_timeout, 0, 0, 1 << US},
    {"memlock", set_memlock, 0, 1 << BYTES, 0},
    {"trace-on", set_trace, true, 0, 0},
    {"trace-off", set_trace, false, 0, 0},
    {"count", count, 0, 0, 1 << OF},
    {"take-violations", take_violations, 0, 0, 0},
};

bool sim_parse_size(const char *text, uint64_t *size)
{
    static const char units[] = "kmg";
    char *rest;

    text += strspn(text, " \t");
    errno = 0;
    *size = strtoull(text, &rest, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    if (!isdigit((unsigned char)*text) || errno)
        return false;
    rest += strspn(rest, " \t");

    const char *unit = *rest ? strchr(units, tolower((unsigned char)*rest)) : NULL;
    unsigned shift = unit ? 10 * (unit - units + 1) : 0;

    rest += unit != NULL;
    rest += unit && tolower((unsigned char)*rest) == 'i';
    rest += tolower((unsigned char)*rest) == 'b';
    if (rest[strspn(rest, " \t")] != '\0' || *size > (uint64_t)INT64_MAX >> shift)
        return false;
    *size <<= shift;
    return true;
}

static uint64_t index_of(const char *const *names, const char *name)
{
    for (uint64_t i = 0; names[i]; i++)
        if (strcasecmp(names[i], name) == 0)
            return i;
    return NEVER;
}

static bool parse_value(struct command *command, enum parameter which, const char *text)
{
    uint64_t *value = &command->values[which];
    char *rest;

    switch (which) {
    case TYPE:
    case OF:
        *value = index_of(which == TYPE ? type_names : count_names, text);
        return *value != NEVER;
    case RATE:
        *value = 0;
        command->rate = strtod(text, &rest);
        if (*rest == '%' && rest++ != text)
            command->rate /= 100;
        return rest != text && !*rest && command->rate >= 0 && command->rate <= 1;
    case ADAPTER:
        text += strncasecmp(text, "mlx5_", 5) == 0 ? 5 : 0;
        return sim_parse_size(text, value) && *value < sim_options.adapters;
    default:
        return sim_parse_size(text, value) && (which == BYTES || *value <= UINT32_MAX) &&
               (which != EVERY || *value > 0);
    }
}

/* Returns what is wrong, with the word at fault in *culprit, or NULL. */
static const char *parse(char *line, struct command *command, const char **culprit)
{
    static const char separators[] = " \t\n,=";
    char *rest;

    *culprit = strtok_r(line, separators, &rest) ?: "";
    for (size_t i = 0; i < COUNT_OF(verbs); i++)
        if (strcasecmp(verbs[i].name, *culprit) == 0)
            command->verb = &verbs[i];
    if (!command->verb)
        return "unknown command";
    memset(command->values, 0xff, sizeof(command->values));
    command->rate = 1;

    unsigned missing = command->verb->required;
    unsigned allowed = missing | command->verb->optional | TIMING;

    while ((*culprit = strtok_r(NULL, separators, &rest))) {
        uint64_t which = index_of(parameter_names, *culprit);
        const char *value = strtok_r(NULL, separators, &rest);

        if (which == NEVER || !(allowed & 1U << which))
            return "this command has no parameter";
        if (!value || !parse_value(command, which, value))
            return "missing, malformed or out-of-range value for";
        missing &= ~(1U << which);
    }
    if (!missing)
        return NULL;
    *culprit = parameter_names[__builtin_ctz(missing)];
    return "this command needs";
}

struct weft_sim_answer sim_control(const char *text)
{
    struct weft_sim_answer answer = {.value = -1, .text = "the command is too long"};
    struct command command = {0};
    char line[WEFT_SIM_TEXT_MAX];
    const char *culprit;

    if (snprintf(line, sizeof(line), "%s", text) >= (int)sizeof(line))
        return answer;

    const char *problem = parse(line, &command, &culprit);

    if (problem) {
        snprintf(answer.text, sizeof(answer.text), "%s '%.64s'; see weft-sim(1)", problem, culprit);
        for (char *c = answer.text; *c; c++)
            *c = isprint((unsigned char)*c) ? *c : '?';
        return answer;
    }
    answer = (struct weft_sim_answer){0};

    uint64_t delay = value_or(&command, AT, command.values[EVERY]);

    if (delay != NEVER) {
        struct command *pending = memcpy(sim_allocate(sizeof(command)), &command, sizeof(command));

        pending->due = fabric.now + delay * MILLISECOND + 1;
        LIST_INSERT_HEAD(&scheduled, pending, link);
        return answer;
    }
    answer.value = (int64_t)command.verb->run(&command);
    if (command.verb->run == take_violations && answer.value)
        memcpy(answer.text, fabric.first_violation, sizeof(answer.text));
    return answer;
}

/* Returns when the next scheduled command is due. */
uint64_t control_run_due(void)
{
    uint64_t earliest = NEVER;

    for (struct command *command = LIST_FIRST(&scheduled), *next; command; command = next) {
        uint64_t period = command->values[EVERY];

        next = LIST_NEXT(command, link);
        if (command->due <= fabric.now) {
            command->verb->run(command);
            command->due = period == NEVER ? NEVER : command->due + period * MILLISECOND;
        }
        earliest = MIN(earliest, command->due);
        if (command->due == NEVER) {
            LIST_REMOVE(command, link);
            free(command);
        }
    }
    return earliest;
}
