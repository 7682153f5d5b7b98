#include "ucs/config.h"

#include "ucs/log.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

enum kind {
    TEXT,
    LIST,
    CHOICE,
    SWITCH,
    NUMBER,
    SIZE,
    TIME
};

struct setting {
    const char *name;
    const char *initial;
    enum kind kind;
    size_t offset;
    const char *help;
    const char *const *choices;
    uint64_t largest; /* of a NUMBER */
};

#define AT(field) offsetof(struct ucs_config, field)

static const char *const ip_families[] = {"any", "ipv4", "ipv6", NULL};
static const char *const atomic_modes[] = {"cpu", "device", "guess", NULL};

static const struct setting settings[] = {
    {"UCX_TLS", "all", LIST, AT(transports),
     .help = "Transports to use, or after ^ those to leave out. UCX's aliases work."},
    {"UCX_NET_DEVICES", "all", LIST, AT(devices),
     .help = "Network devices to use, such as eth0 or mlx5_0:1, or after ^ those to leave out."},
    {"UCX_LOG_LEVEL", "warn", CHOICE, AT(log_level), .choices = ucs_log_levels,
     .help = "How much to log. At info, each endpoint names its transport."},
    {"WEFT_STATS", "n", SWITCH, AT(stats),
     .help = "At exit, print the process's messages and bytes by transport."},
    {"UCX_RNDV_THRESH", "auto", SIZE, AT(rendezvous_threshold),
     .help = "Messages of this size or more wait at the sender until their receive is posted."},
    {"WEFT_PEER_TIMEOUT", "30s", TIME, AT(peer_timeout),
     .help = "How long another host may stay silent before its endpoints fail."},
    {"UCX_ATOMIC_MODE", "cpu", CHOICE, AT(atomic_mode), .choices = atomic_modes,
     .help = "Who performs atomics on RDMA peers. With device, every peer must use one adapter."},
    {"UCX_MAX_RNDV_RAILS", "2", NUMBER, AT(rails), .largest = 64,
     .help = "How many RDMA adapters one large transfer may use, up to 4."},
    {"WEFT_SHM_CMA", "y", SWITCH, AT(shm_cma),
     .help = "Copy large messages straight between processes where the kernel allows it."},
    {"WEFT_SHM_DIR", "", TEXT, AT(shm_directory),
     .help = "A directory through which containers that share no network find each other's shm."},
    {"WEFT_IP_FAMILY", "any", CHOICE, AT(ip_family), .choices = ip_families,
     .help = "Which IP addresses to offer to peers."},
    {"UCX_IB_GID_INDEX", "auto", NUMBER, AT(gid_index), .largest = 255,
     .help = "The port's GID to use."},
    {"UCX_IB_SL", "auto", NUMBER, AT(service_level), .largest = 15,
     .help = "The InfiniBand service level, or the RoCE priority."},
    {"UCX_IB_TRAFFIC_CLASS", "auto", NUMBER, AT(traffic_class), .largest = 255,
     .help = "The traffic class of RoCE and routed InfiniBand packets."},
};

struct unit {
    const char *name;
    double scale;
};

static const struct unit size_units[] = {
    {"T", 0x1p40},   {"TB", 0x1p40},  {"TiB", 0x1p40}, {"G", 0x1p30},   {"GB", 0x1p30},
    {"GiB", 0x1p30}, {"M", 0x1p20},   {"MB", 0x1p20},  {"MiB", 0x1p20}, {"K", 0x1p10},
    {"KB", 0x1p10},  {"KiB", 0x1p10}, {"", 1},         {"B", 1},        {NULL, 0}};
static const struct unit time_units[] = {{"h", 3600e9}, {"m", 60e9}, {"min", 60e9}, {"s", 1e9},
                                         {"sec", 1e9},  {"", 1e9},   {"ms", 1e6},   {"us", 1e3},
                                         {"ns", 1},     {NULL, 0}};
static const struct unit no_units[] = {{"", 1}, {NULL, 0}};

static int find_word(const char *const *words, const char *word)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(words[i], word) == 0)
            return i;
    return -1;
}

/* Copies text without the spaces and quotes around it. */
static bool trim(char to[UCS_CONFIG_TEXT], const char *from, size_t length)
{
    static const char padding[] = " \t\r\n\"'";

    for (; length && strchr(padding, *from); length--)
        from++;
    while (length && strchr(padding, from[length - 1]))
        length--;
    snprintf(to, UCS_CONFIG_TEXT, "%.*s", (int)MIN(length, UCS_CONFIG_TEXT), from);
    return length < UCS_CONFIG_TEXT;
}

static bool parse_quantity(const char *text, const struct unit *units, uint64_t *value)
{
    static const char *const words[] = {"auto", "inf", NULL};
    const int word = find_word(words, text);
    char *end;

    if (word >= 0) {
        *value = word ? UCS_CONFIG_INFINITE : UCS_CONFIG_AUTO_VALUE;
        return true;
    }
    if (!isdigit((unsigned char)*text))
        return false;

    /* Not strtod, whose decimal point follows the application's locale. */
    double number = (double)strtoull(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);

    if (*end == '.' && units != no_units)
        for (double place = 10; isdigit((unsigned char)*++end); place *= 10)
            number += (*end - '0') / place;
    for (end += strspn(end, " \t"); units->name; units++) {
        if (strcasecmp(end, units->name) == 0 && number * units->scale < 0x1p63) {
            *value = (uint64_t)(number * units->scale + 0.5);
            return true;
        }
    }
    return false;
}

bool ucs_parse_size(const char *text, uint64_t *size)
{
    char clean[UCS_CONFIG_TEXT];

    return trim(clean, text, strlen(text)) && parse_quantity(clean, size_units, size);
}

/* UCX also takes "intra:8k,inter:64k". We have one threshold, and take the first. */
static const char *first_scoped_value(char *text)
{
    if (strncasecmp(text, "intra:", 6) != 0 && strncasecmp(text, "inter:", 6) != 0)
        return text;
    text[strcspn(text, ",")] = '\0';
    return text + 6;
}

static bool parse(const struct setting *setting, char *text, uint64_t *value)
{
    static const char *const switches[] = {"n",     "y",    "no", "yes", "off", "on",
                                           "false", "true", "0",  "1",   NULL};
    int word;

    switch (setting->kind) {
    case CHOICE:
        word = find_word(setting->choices, strcasecmp(text, "warning") ? text : "warn");
        *value = (uint64_t)word;
        return word >= 0;
    case SWITCH:
        word = find_word(switches, text);
        *value = (uint64_t)word % 2;
        return word >= 0;
    case NUMBER:
        return parse_quantity(text, no_units, value) &&
               (*value <= setting->largest || *value == UCS_CONFIG_AUTO_VALUE);
    case SIZE:
        return ucs_parse_size(first_scoped_value(text), value);
    default:
        return parse_quantity(text, time_units, value) && *value && *value < UCS_CONFIG_AUTO_VALUE;
    }
}

static const char *describe_syntax(const struct setting *setting, char text[UCS_CONFIG_TEXT])
{
    int length = 0;

    switch (setting->kind) {
    case CHOICE:
        for (const char *const *choice = setting->choices; *choice; choice++)
            length += snprintf(text + length, UCS_CONFIG_TEXT - (size_t)length, "%s%s",
                               length ? ", " : "one of ", *choice);
        return text;
    case NUMBER:
        snprintf(text, UCS_CONFIG_TEXT, "a number up to %" PRIu64 ", or auto", setting->largest);
        return text;
    case SWITCH:
        return "y or n";
    case SIZE:
        return "a size such as 8K, or inf, or auto";
    case TIME:
        return "a time such as 500ms or 30s";
    case LIST:
        return "names separated by commas, up to 255 characters";
    default:
        return "up to 255 characters";
    }
}

static ucs_status_t assign(struct ucs_config *config, const struct setting *setting,
                           const char *variable, const char *given)
{
    char *field = (char *)config + setting->offset;
    char text[UCS_CONFIG_TEXT];
    uint64_t value;

    if (trim(text, given, strlen(given))) {
        if (!*text)
            snprintf(text, sizeof(text), "%s", setting->initial);
        if (setting->kind == TEXT || setting->kind == LIST) {
            memcpy(field, text, strlen(text) + 1);
            return UCS_OK;
        }
        if (parse(setting, text, &value)) {
            memcpy(field, &value, sizeof(value));
            return UCS_OK;
        }
    }
    return ucs_fail(UCS_ERR_INVALID_PARAM, "%s=%.64s is not valid. Give %s.", variable, given,
                    describe_syntax(setting, text));
}

static const char *short_name(const char *name)
{
    return strchr(name, '_') + 1;
}

ucs_status_t ucs_config_set(struct ucs_config *config, const char *name, const char *value)
{
    for (const struct setting *s = settings; s < settings + ucs_count_of(settings); s++)
        if (strcasecmp(name, short_name(s->name)) == 0 || strcasecmp(name, s->name) == 0)
            return assign(config, s, s->name, value);
    return UCS_ERR_NO_ELEM;
}

static ucs_status_t read_file(struct ucs_config *config, const char *path)
{
    FILE *file = fopen(path, "re");
    ucs_status_t status = UCS_OK;
    char name[UCS_CONFIG_TEXT];
    char *line = NULL;
    size_t size = 0;

    if (!file)
        return UCS_OK;
    while (status != UCS_ERR_INVALID_PARAM && getline(&line, &size, file) > 0) {
        line[strcspn(line, "#")] = '\0';

        const char *equals = strchr(line, '=');

        if (equals && trim(name, line, (size_t)(equals - line)))
            status = ucs_config_set(config, name, equals + 1);
    }
    free(line);
    fclose(file);
    return status == UCS_ERR_NO_ELEM ? UCS_OK : status;
}

static ucs_status_t read_environment(struct ucs_config *config, const char *prefix)
{
    ucs_status_t status = UCS_OK;
    char name[UCS_CONFIG_TEXT];

    for (size_t i = 0; i < ucs_count_of(settings) && status == UCS_OK; i++) {
        snprintf(name, sizeof(name), "%s%s%s", prefix, *prefix ? "_" : "", settings[i].name);

        const char *value = getenv(name);

        if (value)
            status = assign(config, &settings[i], name, value);
    }
    return status;
}

/* Whether one wrong, missing, extra or swapped letter separates two names. */
static bool one_slip_apart(const char *a, const char *b)
{
    for (; *a && *a == *b; a++)
        b++;
    if (!*a || !*b)
        return strlen(a) + strlen(b) == 1;
    return !strcmp(a + 1, b + 1) || !strcmp(a + 1, b) || !strcmp(a, b + 1) ||
           (a[0] == b[1] && a[1] == b[0] && !strcmp(a + 2, b + 2));
}

/* Whether only their last words differ, and begin alike: THRESHOLD for THRESH, DEVS for DEVICES. */
static bool end_apart(const char *a, const char *b)
{
    const size_t start = (size_t)(strrchr(b, '_') + 1 - b);

    return strncmp(a, b, start + 3) == 0 && !strchr(a + start, '_') && strcmp(a, b) != 0;
}

static bool is_mistaken_for(const char *name, const char *setting)
{
    const bool is_ours = *name == 'W';

    return one_slip_apart(name, setting) || end_apart(name, setting) ||
           (*name != *setting && strcmp(short_name(name), short_name(setting)) == 0) ||
           (is_ours && strcmp(short_name(name), strrchr(setting, '_') + 1) == 0 &&
            strcmp(name, setting) != 0);
}

/* UCX has hundreds of variables that we do not need, so only a near miss counts as a mistake. */
static void report_misspellings(void)
{
    char name[UCS_CONFIG_TEXT];

    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, "UCX_", 4) != 0 && strncmp(*entry, "WEFT_", 5) != 0)
            continue;
        trim(name, *entry, strcspn(*entry, "="));
        for (const struct setting *s = settings; s < settings + ucs_count_of(settings); s++)
            if (is_mistaken_for(name, s->name))
                ucs_warn("%s is not a setting and has no effect. Did you mean %s?", name, s->name);
    }
}

ucs_status_t ucs_config_read(struct ucs_config *config, const char *prefix, const char *file)
{
    static atomic_flag reported = ATOMIC_FLAG_INIT;

    /* An earlier flood of messages must not hide why a context fails to start. */
    ucs_log_renew();
    memset(config, 0, sizeof(*config));
    for (size_t i = 0; i < ucs_count_of(settings); i++)
        assign(config, &settings[i], settings[i].name, "");

    ucs_status_t status = file ? read_file(config, file) : UCS_OK;

    if (status == UCS_OK)
        status = read_environment(config, "");
    if (status == UCS_OK && prefix && *prefix)
        status = read_environment(config, prefix);
    if (!atomic_flag_test_and_set(&reported))
        report_misspellings();
    return status;
}

static void format_quantity(char text[UCS_CONFIG_TEXT], uint64_t value, const struct unit *unit)
{
    if (value >= UCS_CONFIG_AUTO_VALUE || value == 0) {
        snprintf(text, UCS_CONFIG_TEXT,
                 !value                         ? "0"
                 : value == UCS_CONFIG_INFINITE ? "inf"
                                                : "auto");
        return;
    }
    while (value % (uint64_t)unit->scale)
        unit++;
    snprintf(text, UCS_CONFIG_TEXT, "%" PRIu64 "%s", value / (uint64_t)unit->scale, unit->name);
}

bool ucs_config_describe(const struct ucs_config *config, size_t index, const char **name,
                         char value[UCS_CONFIG_TEXT])
{
    if (index >= ucs_count_of(settings))
        return false;

    const struct setting *setting = &settings[index];
    const enum kind kind = setting->kind;
    const char *field = (const char *)config + setting->offset;
    uint64_t number;

    *name = setting->name;
    memcpy(&number, field, sizeof(number));
    if (kind == TEXT || kind == LIST)
        memcpy(value, field, UCS_CONFIG_TEXT);
    else if (kind == CHOICE)
        snprintf(value, UCS_CONFIG_TEXT, "%s", setting->choices[number]);
    else if (kind == SWITCH)
        snprintf(value, UCS_CONFIG_TEXT, number ? "y" : "n");
    else
        format_quantity(value, number,
                        kind == SIZE   ? size_units
                        : kind == TIME ? time_units
                                       : no_units);
    return true;
}

void ucs_config_print(const struct ucs_config *config, FILE *stream, bool help)
{
    char value[UCS_CONFIG_TEXT], syntax[UCS_CONFIG_TEXT];
    const char *name;

    for (size_t i = 0; ucs_config_describe(config, i, &name, value); i++) {
        if (help)
            fprintf(stream, "%s# %s\n# Takes %s.\n", i ? "\n" : "", settings[i].help,
                    describe_syntax(&settings[i], syntax));
        fprintf(stream, "%s=%s\n", name, value);
    }
}

bool ucs_config_next_item(const char **cursor, char item[UCS_CONFIG_TEXT])
{
    const char *start = *cursor + strspn(*cursor, "^,; \t");
    const size_t length = strcspn(start, ",; \t");

    *cursor = start + length;
    trim(item, start, length);
    return length != 0;
}

bool ucs_config_allows(const char *list, const char *name)
{
    const bool excludes = *list == '^';
    char item[UCS_CONFIG_TEXT];

    while (ucs_config_next_item(&list, item)) {
        const size_t length = strlen(item);

        if (strcasecmp(item, "all") == 0 ||
            (strncasecmp(item, name, length) == 0 && (!name[length] || name[length] == ':')))
            return !excludes;
    }
    return excludes;
}
