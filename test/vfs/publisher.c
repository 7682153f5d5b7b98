/* Publishes made-up records. It takes "COMMAND\0ARGUMENT" on stdin, and answers with its pid. */
#include "ucs/counters.h"
#include "ucs/log.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct sample {
    uint64_t count;
    uint8_t byte;
    int16_t credit;
    uint32_t psn;
    uint64_t address;
    char text[16];
    uint64_t padding[32];
};

static const struct ucs_field fields[] = {UCS_FIELD(struct sample, count, "count", NUMBER),
                                          UCS_FIELD(struct sample, byte, "tx/byte", NUMBER),
                                          UCS_FIELD(struct sample, credit, "tx/credit", SIGNED),
                                          UCS_FIELD(struct sample, psn, "psn", PSN),
                                          UCS_FIELD(struct sample, address, "address", HEX),
                                          UCS_FIELD(struct sample, text, "text", TEXT),
                                          {0}};
/* The second kind shares a directory with fields. */
static const struct ucs_schema top = {"test/top", sizeof(struct sample), fields},
                               inner = {"tx/queue", sizeof(struct sample), fields};

static struct sample *records[200000];
static size_t count;

static void add(const void *parent, const char *name)
{
    static const char zero[sizeof(struct sample)];
    struct sample *record = ucs_publish(parent ? &inner : &top, parent, "%s", name);

    assert(record && (uintptr_t)record % UCS_CACHE_LINE == 0);
    assert(memcmp((const char *)record, zero, sizeof(zero)) == 0);
    *record = (struct sample){count, 255, -2, 0x12345678, UINT64_MAX, "", {1}};
    memcpy(record->text, name, MIN(strlen(name), sizeof(record->text)));
    records[count++] = record;
}

static void add_numbered(long how_many)
{
    char name[24];

    while (how_many--) {
        snprintf(name, sizeof(name), "%zu", count);
        add(records[0], name);
    }
}

static void keep_only(size_t how_many)
{
    while (count > how_many)
        ucs_unpublish(records[--count]);
}

/* Records whose text is their name come and go, in runs that fill and empty whole blocks. */
static void *churn(void *parent)
{
    for (unsigned serial = 0; serial < 100000000;) {
        struct sample *run[1000];

        for (size_t i = 0; i < ucs_count_of(run); i++) {
            run[i] = ucs_publish(&inner, parent, "%u", ++serial);
            snprintf(run[i]->text, sizeof(run[i]->text), "%u", serial);
        }
        for (size_t i = 0; i < ucs_count_of(run); i++)
            ucs_unpublish(run[i]);
        usleep(200);
    }
    return NULL;
}

static void obey(const char *command, char *argument)
{
    const long number = strtol(argument, NULL, 10);
    pthread_t thread;

    if (strcmp(command, "top") == 0) {
        add(NULL, argument);
    } else if (strcmp(command, "inner") == 0) {
        add(records[count - 1], argument);
    } else if (strcmp(command, "many") == 0) {
        add_numbered(number);
    } else if (strcmp(command, "keep") == 0) {
        keep_only(number);
    } else if (strcmp(command, "remove") == 0) {
        ucs_unpublish(records[number]);
        records[number] = NULL;
    } else if (strcmp(command, "bump") == 0) {
        records[number]->count++;
    } else if (strcmp(command, "log") == 0) {
        ucs_debug("%s", argument);
    } else if (strcmp(command, "churn") == 0) {
        pthread_create(&thread, NULL, churn, records[0]);
    } else if (strcmp(command, "replace") == 0) {
        dup2(STDERR_FILENO, number);
    } else if (strcmp(command, "fork") == 0) {
        /* The child takes the commands until it exits. */
        if (fork() > 0)
            wait(NULL);
    } else {
        assert(strcmp(command, "exit") == 0);
        _exit(0);
    }
}

int main(int argc, char **argv)
{
    static char line[256];

    /* Done here, since the build tree may be closed to that user. */
    if (argc > 1) {
        const id_t id = strtol(argv[1], NULL, 10);
        const int failed = setgid(id) || setuid(id) || prctl(PR_SET_DUMPABLE, 1);

        assert(!failed);
    }
    while (read(STDIN_FILENO, memset(line, 0, sizeof(line)), sizeof(line) - 1) > 0) {
        obey(line, line + strlen(line) + 1);
        dprintf(STDOUT_FILENO, "%d\n", getpid());
    }
    return 0;
}
