/* The one place where a tool knows what particular files mean. */
#include "tools/top/survey.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define PATIENCE (2 * UCS_SECOND)
#define HELD_UP "the transport holds data that the peer has not taken"
#define FILES(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *const *const flow_files[TOP_FLOWS] = {
    [TOP_TX_MESSAGES] = FILES("messages_sent", "puts", "atomics"),
    [TOP_TX_BYTES] = FILES("bytes_sent", "put_bytes"),
    [TOP_RX_MESSAGES] = FILES("messages_received", "gets"),
    [TOP_RX_BYTES] = FILES("bytes_received", "get_bytes"),
};

struct surveyor {
    const struct top_survey *before;
    struct top_survey now;
};

/* The tag queues of a process's workers. */
struct queues {
    uint64_t posted;
    const struct vfs_record *waiting, *mismatched; /* a worker with receives; one with both */
};

static bool read_file(const struct vfs_record *record, const char *path, struct vfs_value *value)
{
    struct vfs_place place = vfs_top_of(record);

    return vfs_follow(&place, path) && vfs_field_at(&place) &&
           vfs_read(place.record, vfs_field_at(&place), value);
}

static uint64_t sum(const struct vfs_record *record, const char *const *paths)
{
    struct vfs_value value;
    uint64_t total = 0;

    for (; *paths; paths++)
        if (read_file(record, *paths, &value))
            total += value.number;
    return total;
}

static void read_text(const struct vfs_record *record, const char *path, char text[TOP_TEXT])
{
    struct vfs_value value;

    snprintf(text, TOP_TEXT, "%.*s", TOP_TEXT - 1,
             read_file(record, path, &value) ? value.text : "");
}

static bool is_kind(const struct vfs_record *record, const char *kind)
{
    return strcmp(record->schema->kind, kind) == 0;
}

static int compare_rows(const void *left, const void *right)
{
    const struct top_row *a = left, *b = right;

    if (a->pid != b->pid)
        return a->pid < b->pid ? -1 : 1;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

static struct top_row *find_row(const struct top_survey *survey, const struct top_row *process,
                                uint64_t serial)
{
    const struct top_row key = {.pid = process->pid, .serial = serial};
    struct top_row *row =
        survey->count ? bsearch(&key, survey->rows, survey->count, sizeof(key), compare_rows)
                      : NULL;

    return row && row->pages == process->pages ? row : NULL;
}

static void read_endpoint(struct top_row *row, const struct vfs_record *ep)
{
    row->is_endpoint = true;
    row->serial = ep->serial;
    read_text(ep, "peer_name", row->name);
    read_text(ep, "transport", row->transport);
    read_text(ep, "state", row->state);
    if (strcmp(row->state, "failed") == 0)
        read_text(ep, "last_error", row->note);
    *strchrnul(row->transport, '/') = '\0';
    for (int flow = 0; flow < TOP_FLOWS; flow++)
        row->totals[flow] = sum(ep, flow_files[flow]);
    row->waiting = sum(ep, FILES("pending_requests"));
    /* To post one more operation that then waits is no progress. */
    row->activity =
        row->totals[TOP_TX_MESSAGES] + sum(ep, FILES("gets", "rendezvous_received")) - row->waiting;
}

/* A send that UCP has finished with may still be held up in the transport. */
static void read_link(struct top_row *row, const struct vfs_record *link)
{
    row->link_waiting |= sum(link, FILES("outstanding")) != 0;
    row->activity +=
        sum(link, FILES("tx/bytes", "rx/bytes", "completions", "cma/bytes", "ring_full"));
    /* Signs of life are no progress. Datagram links do not count them apart, but they are few. */
    row->activity -= sum(link, FILES("wqes/probe"));
    row->activity += sum(link, FILES("rx/packets")) / 256;
}

static void read_worker(struct queues *queues, const struct vfs_record *worker)
{
    const uint64_t posted = sum(worker, FILES("posted/depth"));

    queues->posted += posted;
    if (posted)
        queues->waiting = worker;
    if (posted && sum(worker, FILES("unexpected/depth")))
        queues->mismatched = worker;
}

static bool has_work(const struct top_row *row)
{
    return row->waiting || row->link_waiting;
}

/* Returns for how many seconds the row has stood still, or 0 if that is not long. */
static uint64_t compare_with_before(const struct surveyor *surveyor, struct top_row *row)
{
    const struct top_row *old = find_row(surveyor->before, row, row->serial);
    const uint64_t now = surveyor->now.time;
    const double seconds = (double)(now - surveyor->before->time) / UCS_SECOND;
    const bool had_work = old && has_work(old);

    /* A new endpoint of a known process has done all that it shows since the last survey. */
    if (row->is_endpoint && find_row(surveyor->before, row, UCS_PAGES_PROCESS))
        for (int flow = 0; flow < TOP_FLOWS; flow++)
            row->rates[flow] =
                (double)(row->totals[flow] - (old ? old->totals[flow] : 0)) / seconds;
    row->still_since = had_work && old->activity == row->activity ? old->still_since : now;
    if (!has_work(row) || now - row->still_since < PATIENCE)
        return 0;
    return (now - row->still_since) / UCS_SECOND;
}

static void judge_endpoint(const struct surveyor *surveyor, struct top_row *row)
{
    const uint64_t still = compare_with_before(surveyor, row);

    row->stuck = still;
    if (still)
        snprintf(row->note, sizeof(row->note), "STUCK for %" PRIu64 " s: %s", still,
                 row->link_waiting ? HELD_UP : "requests are waiting for the peer");
}

static void judge_process(const struct surveyor *surveyor, struct top_row *row,
                          const struct queues *queues)
{
    const uint64_t still = compare_with_before(surveyor, row);
    char wanted[TOP_TEXT], arrived[TOP_TEXT];

    if (still && row->link_waiting) {
        row->stuck = true;
        snprintf(row->note, sizeof(row->note), "STUCK for %" PRIu64 " s: %s", still, HELD_UP);
    }
    if (!still || !queues->waiting || row->link_waiting)
        return;
    read_text(queues->mismatched ? queues->mismatched : queues->waiting, "posted/tags", wanted);
    *strchrnul(wanted, ' ') = '\0';
    if (!queues->mismatched) {
        snprintf(row->note, sizeof(row->note), "waiting for %" PRIu64 " s to receive tag %.18s",
                 still, wanted);
        return;
    }
    read_text(queues->mismatched, "unexpected/tags", arrived);
    *strchrnul(arrived, ' ') = '\0';
    row->stuck = true;
    snprintf(row->note, sizeof(row->note), "STUCK for %" PRIu64 " s: wants tag %.18s, has %.18s",
             still, wanted, arrived);
}

static void survey_process(struct vfs_process *process, void *argument)
{
    struct surveyor *surveyor = argument;
    struct top_survey *now = &surveyor->now;
    const struct vfs_tree *tree = process->tree;
    const struct top_row blank = {.pid = process->pid,
                                  .pages = process->inode,
                                  .serial = UCS_PAGES_PROCESS,
                                  .mpi_rank = process->summary.mpi_rank};
    struct queues queues = {0};

    now->rows =
        vfs_allocated(reallocarray(now->rows, now->count + tree->record_count, sizeof(blank)));

    struct top_row *row = &now->rows[now->count++];

    *row = blank;
    read_text(tree->records, "command", row->name);
    read_text(tree->records, "state", row->state);
    for (const struct vfs_record *record = tree->records + 1;
         record < tree->records + tree->record_count; record++) {
        if (is_kind(record, "worker")) {
            read_worker(&queues, record);
        } else if (is_kind(record, "ep")) {
            now->rows[now->count] = blank;
            read_endpoint(&now->rows[now->count++], record);
        } else if (is_kind(record->parent, "ep")) {
            read_link(find_row(now, row, record->parent->serial), record);
        } else if (is_kind(record, "qp")) {
            read_link(row, record); /* a DCI, which endpoints share */
        }
    }
    row->waiting = queues.posted;
    for (struct top_row *ep = row + 1; ep < now->rows + now->count; ep++) {
        judge_endpoint(surveyor, ep);
        for (int flow = 0; flow < TOP_FLOWS; flow++)
            row->rates[flow] += ep->rates[flow];
        row->waiting += ep->waiting;
        row->activity += ep->totals[TOP_RX_MESSAGES] +
                         (has_work(ep) ? ep->activity : ep->totals[TOP_TX_MESSAGES]);
        row->stuck |= ep->stuck;
    }
    judge_process(surveyor, row, &queues);
}

void top_survey(struct top_survey *survey)
{
    struct surveyor surveyor = {.before = survey, .now.time = ucs_now()};

    vfs_sweep();
    vfs_find_all(survey_process, &surveyor);
    free(survey->rows);
    *survey = surveyor.now;
}
