/* What `weft top` shows: a row per process and endpoint, with rates since the last survey. */
#ifndef TOP_SURVEY_H
#define TOP_SURVEY_H

#include "tools/vfs/processes.h"

enum {
    TOP_TEXT = 96
};

enum top_flow {
    TOP_TX_MESSAGES,
    TOP_TX_BYTES,
    TOP_RX_MESSAGES,
    TOP_RX_BYTES,
    TOP_FLOWS
};

struct top_row {
    pid_t pid;
    ino_t pages;     /* tells apart the processes that have had this pid */
    uint64_t serial; /* of its record */
    bool is_endpoint;
    int mpi_rank;
    char name[TOP_TEXT], transport[TOP_TEXT], state[TOP_TEXT];
    uint64_t totals[TOP_FLOWS];
    double rates[TOP_FLOWS];
    uint64_t waiting; /* requests */
    bool link_waiting;
    uint64_t activity; /* changes whenever anything moves */
    uint64_t still_since;
    bool stuck;
    char note[TOP_TEXT];
};

struct top_survey {
    uint64_t time;
    struct top_row *rows; /* each process, then its endpoints */
    size_t count;
};

/* Replaces the survey, which starts zeroed, with a new one. */
void top_survey(struct top_survey *survey);

#endif
