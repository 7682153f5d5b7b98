/* The software adapter as `weft sim` sees it. */
#ifndef WEFT_SIM_FABRIC_H
#define WEFT_SIM_FABRIC_H

#include "sim/control.h"

#include <stdbool.h>

enum {
    SIM_MAX_ADAPTERS = 8,
    SIM_EXIT_VIOLATION = 70,
    SIM_EXIT_FAILURE = 125
};

struct sim_options {
    unsigned adapters;
    unsigned mtu[SIM_MAX_ADAPTERS]; /* in bytes */
    bool roce;
    bool one_card; /* all adapters have one system image GUID */
    bool no_dc, no_mmo, no_devx, no_wc;
    bool trace;
    uint64_t memlock; /* per process */
    uint64_t seed;
};

extern struct sim_options sim_options;

/* Parses a number such as 4096, 0x1000, 4k or 4 KiB. */
bool sim_parse_size(const char *text, uint64_t *size);

/* Runs a control command, or schedules it if it has a time. */
struct weft_sim_answer sim_control(const char *command);

/* Calls become(command) in a new process on a new fabric. Returns the status to exit with. */
int sim_run(void (*become)(char **command), char **command);

#endif
