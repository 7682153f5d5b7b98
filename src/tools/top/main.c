/* weft top: rates per process and endpoint, with the ones that are stuck first. */
#include "tools/tools.h"
#include "tools/top/survey.h"

#include <argp.h>
#include <curses.h>
#include <errno.h>
#include <error.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#define COLUMNS "%7s %4s %-*.*s %-9.9s %-9.9s %6s %6s %6s %6s %5s"

enum {
    FIXED_WIDTH = 67, /* of COLUMNS without the name */
    LINE_SIZE = 512,
    HEADER_LINES = 3,
    BRIEF_ENDPOINTS = 4
};

struct options {
    double delay;
    long iterations;
    bool batch, all;
};

enum style {
    PLAIN,
    PROCESS,
    ALARM
};

struct line {
    enum style style;
    char text[LINE_SIZE];
};

struct page {
    char summary[LINE_SIZE], heading[LINE_SIZE];
    struct line *lines;
    size_t count;
};

struct quantity {
    char text[16];
};

/* In at most five columns: 999, 1.23k, 12.3M. */
static struct quantity scaled(double value)
{
    const char *unit = " kMGTPE";
    struct quantity quantity;

    for (; value >= 999.5 && unit[1]; unit++)
        value /= 1000;
    if (*unit == ' ')
        snprintf(quantity.text, sizeof(quantity.text), "%.0f", value);
    else
        snprintf(quantity.text, sizeof(quantity.text), "%.3g%c", value, *unit);
    return quantity;
}

static double traffic(const struct top_row *row)
{
    return row->rates[TOP_TX_MESSAGES] + row->rates[TOP_RX_MESSAGES];
}

static int by_interest(const void *left, const void *right)
{
    const struct top_row *a = *(const struct top_row *const *)left;
    const struct top_row *b = *(const struct top_row *const *)right;

    if (a->stuck != b->stuck)
        return b->stuck - a->stuck;
    if (!*a->note != !*b->note)
        return !*a->note - !*b->note;
    if (a->is_endpoint && traffic(a) != traffic(b))
        return traffic(a) < traffic(b) ? 1 : -1;
    return (a > b) - (a < b);
}

static void add_row(struct page *page, const struct top_row *row, int name_width)
{
    struct line *line = &page->lines[page->count++];
    char pid[16] = "", rank[16] = "", name[sizeof(row->name) + 1];

    if (!row->is_endpoint)
        snprintf(pid, sizeof(pid), "%d", row->pid);
    if (!row->is_endpoint && row->mpi_rank >= 0)
        snprintf(rank, sizeof(rank), "%d", row->mpi_rank);
    snprintf(name, sizeof(name), "%s%s", row->is_endpoint ? " " : "", row->name);
    line->style = row->is_endpoint ? PLAIN : PROCESS;
    snprintf(line->text, LINE_SIZE, COLUMNS, pid, rank, name_width, name_width, name,
             row->transport, row->state, scaled(row->rates[TOP_TX_MESSAGES]).text,
             scaled(row->rates[TOP_TX_BYTES]).text, scaled(row->rates[TOP_RX_MESSAGES]).text,
             scaled(row->rates[TOP_RX_BYTES]).text, scaled((double)row->waiting).text);
    if (*row->note) {
        line = &page->lines[page->count++];
        line->style = row->stuck ? ALARM : PLAIN;
        snprintf(line->text, LINE_SIZE, "%8s^ %s", "", row->note);
    }
}

/* `scratch` has room for a pointer to each of its endpoints. */
static void add_process(struct page *page, const struct top_row *process, const struct top_row *end,
                        const struct top_row **scratch, const struct options *options, int width)
{
    size_t count = 0;

    add_row(page, process, width);
    for (const struct top_row *row = process + 1; row < end && row->is_endpoint; row++)
        scratch[count++] = row;
    qsort(scratch, count, sizeof(*scratch), by_interest);

    const size_t shown = options->all || count <= BRIEF_ENDPOINTS + 1 ? count : BRIEF_ENDPOINTS;

    for (size_t i = 0; i < shown; i++)
        add_row(page, scratch[i], width);
    if (shown < count) {
        struct line *line = &page->lines[page->count++];

        line->style = PLAIN;
        snprintf(line->text, LINE_SIZE, "%14s(%zu more)", "", count - shown);
    }
}

static void lay_out(struct page *page, const struct top_survey *survey,
                    const struct options *options, int columns)
{
    const struct top_row **order = vfs_allocated(calloc(survey->count + 1, sizeof(*order)));
    const struct top_row *end = survey->rows + survey->count;
    const int width = MIN(MAX(columns - FIXED_WIDTH, 8), 40);
    size_t processes = 0, stuck = 0;

    page->lines =
        vfs_allocated(reallocarray(page->lines, 2 * survey->count + 1, sizeof(struct line)));
    page->count = 0;
    for (const struct top_row *row = survey->rows; row < end; row++)
        if (!row->is_endpoint) {
            order[processes++] = row;
            stuck += row->stuck;
        }
    qsort(order, processes, sizeof(*order), by_interest);
    for (size_t i = 0; i < processes; i++)
        add_process(page, order[i], end, order + processes, options, width);
    free(order);
    snprintf(page->summary, LINE_SIZE, "Processes: %zu (%zu stuck)   Endpoints: %zu", processes,
             stuck, survey->count - processes);
    snprintf(page->heading, LINE_SIZE, COLUMNS, "PID", "RANK", width, width, "COMMAND/PEER",
             "TRANSPORT", "STATE", "TX/s", "TXB/s", "RX/s", "RXB/s", "WAIT");
}

static void print_pages(const struct options *options, struct top_survey *survey, struct page *page)
{
    const uint64_t delay = (uint64_t)(options->delay * UCS_SECOND);

    for (long i = 0; i < options->iterations; i++) {
        nanosleep(&(struct timespec){delay / UCS_SECOND, delay % UCS_SECOND}, NULL);
        top_survey(survey);
        lay_out(page, survey, options, FIXED_WIDTH + 24);
        printf("%s%s\n%s\n", i ? "\n" : "", page->summary, page->heading);
        for (size_t line = 0; line < page->count; line++)
            puts(page->lines[line].text);
        if (fflush(stdout) != 0)
            error(EXIT_FAILURE, errno, "cannot write");
    }
}

static void draw_line(int y, attr_t attributes, const char *text)
{
    attrset(attributes);
    mvhline(y, 0, ' ' | attributes, COLS);
    mvaddnstr(y, 0, text, COLS);
}

static void draw(const struct page *page, size_t first)
{
    const attr_t styles[] = {
        [PLAIN] = A_NORMAL, [PROCESS] = A_BOLD, [ALARM] = A_BOLD | COLOR_PAIR(ALARM)};

    erase();
    draw_line(0, A_NORMAL, page->summary);
    draw_line(1, A_DIM, "q quit   a all endpoints   arrows and page keys scroll");
    draw_line(2, A_REVERSE, page->heading);
    for (int y = HEADER_LINES; y < LINES && first < page->count; y++, first++)
        draw_line(y, styles[page->lines[first].style], page->lines[first].text);
    if (page->count == 0)
        draw_line(HEADER_LINES, A_NORMAL, "None of your processes is using Weft.");
    refresh();
}

static long scrolled(long first, int key, long rows)
{
    switch (key) {
    case KEY_UP:
        return first - 1;
    case KEY_DOWN:
        return first + 1;
    case KEY_PPAGE:
        return first - rows;
    case KEY_NPAGE:
        return first + rows;
    case KEY_HOME:
        return 0;
    case KEY_END:
        return LONG_MAX;
    default:
        return first;
    }
}

static void show_pages(struct options *options, struct top_survey *survey, struct page *page)
{
    const uint64_t delay = (uint64_t)(options->delay * UCS_SECOND);
    long first = 0, surveys = 0;
    int key = ERR;

    initscr();
    cbreak();
    noecho();
    keypad(stdscr, TRUE);
    curs_set(0);
    start_color();
    use_default_colors();
    init_pair(ALARM, COLOR_RED, -1);
    /* Once the terminal has gone, getch no longer waits. */
    while (key != 'q' && isatty(STDIN_FILENO)) {
        const long rows = MAX(LINES - HEADER_LINES, 1);

        if (ucs_now() >= survey->time + delay) {
            if (surveys++ == options->iterations)
                break;
            top_survey(survey);
        }
        options->all ^= key == 'a';
        lay_out(page, survey, options, COLS);
        first = MAX(MIN(scrolled(first, key, rows), (long)page->count - rows), 0);
        draw(page, first);
        timeout((delay - MIN(ucs_now() - survey->time, delay)) / UCS_MILLISECOND + 1);
        key = getch();
    }
    endwin();
}

static error_t parse_option(int key, char *arg, struct argp_state *state)
{
    struct options *options = state->input;
    char *end;

    switch (key) {
    case 'a':
        options->all = true;
        return 0;
    case 'b':
        options->batch = true;
        return 0;
    case 'd':
        options->delay = strtod(arg, &end);
        if (end[strspn(end, " s")] || !(options->delay >= 0.01 && options->delay <= 3600))
            argp_error(state, "the delay is from 0.01 to 3600 seconds, not '%s'", arg);
        return 0;
    case 'n':
        options->iterations = strtol(arg, &end, 10);
        if (end[strspn(end, " ")] || options->iterations < 1)
            argp_error(state, "the number of updates is 1 or more, not '%s'", arg);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

int weft_top_main(int argc, char **argv)
{
    static const struct argp_option option_list[] = {
        {"all", 'a', NULL, 0, "List every endpoint, not only the stuck and the busiest", 0},
        {"batch", 'b', NULL, 0, "Print plain text, as is done without a terminal", 0},
        {"delay", 'd', "SECONDS", 0, "Time between updates (default 1)", 0},
        {"iterations", 'n', "COUNT", 0, "Stop after this many updates", 0},
        {0},
    };
    static const struct argp argp = {
        .options = option_list,
        .parser = parse_option,
        .doc = "Watch the traffic of running Weft processes.\v"
               "A process or endpoint is stuck when it has had work waiting, and has moved "
               "nothing, for two seconds.",
    };
    struct options options = {.delay = 1, .iterations = LONG_MAX};
    struct top_survey survey = {0};
    struct page page = {0};

    if (argp_parse(&argp, argc, argv, 0, NULL, &options) != 0)
        return argp_err_exit_status;
    top_survey(&survey);
    if (options.batch || !isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        print_pages(&options, &survey, &page);
    else
        show_pages(&options, &survey, &page);
    free(survey.rows);
    free(page.lines);
    return EXIT_SUCCESS;
}
