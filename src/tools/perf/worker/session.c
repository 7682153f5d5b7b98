/* Opens the library, connects the ranks, runs the case's loop and takes everything down. */
#include "tools/perf/worker/session.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct perf_library ucp;
struct perf_session session;

static const struct {
    perf_loop_fn *loop;
    uint64_t features;
    void (*open)(void);
    void (*close)(void);
} plans[] = {
    [PERF_PING_PONG] = {.loop = perf_ping_pong},
    [PERF_STREAM] = {.loop = perf_stream},
    [PERF_BURST] = {.loop = perf_burst},
    [PERF_RPC] = {.loop = perf_rpc},
    [PERF_PUT] = {perf_rma, UCP_FEATURE_RMA, perf_open_rma, perf_close_rma},
    [PERF_GET] = {perf_rma, UCP_FEATURE_RMA, perf_open_rma, perf_close_rma},
    [PERF_FETCH_ADD] = {perf_rma, UCP_FEATURE_AMO64, perf_open_rma, perf_close_rma},
    [PERF_MATCH] = {.loop = perf_match},
    [PERF_PROBE] = {.loop = perf_probe},
    [PERF_WAKE_UP] = {.loop = perf_wake_up, .features = UCP_FEATURE_WAKEUP},
    [PERF_CONNECT] = {perf_connect, 0, perf_open_listener, perf_close_listener},
    [PERF_START_UP] = {.loop = perf_ping_pong},
};

void perf_expect(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        perf_fail("%s: %s", call, ucp.status_string(status));
}

static const char *first_missing;

static void missing(void)
{
    perf_fail("the library lacks functions that this case needs, such as %s", first_missing);
}

/* A partial library can still run the cases that it has the functions for. */
static void *find(void *library, const char *name)
{
    void *function = dlsym(library, name);

    if (!function && !first_missing)
        first_missing = name;
    return function ? function : (void *)missing;
}

static void load(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);

    if (!library)
        perf_fail("%s", dlerror());
#define FIND(name) ucp.name = find(library, "ucp_" #name);
    PERF_UCP_CALLS(FIND)
#undef FIND
    ucp.status_string = find(library, "ucs_status_string");
}

ucs_status_t perf_complete(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    while ((status = ucp.request_check_status(request)) == UCS_INPROGRESS)
        ucp.worker_progress(worker);
    ucp.request_free(request);
    return status;
}

static const ucp_request_param_t plain;

void perf_signal(void)
{
    ucs_status_ptr_t request = ucp.tag_send_nbx(session.ep, NULL, 0, PERF_TAG_SIGNAL, &plain);

    perf_expect(perf_complete(session.worker, request), "sending a signal");
}

void perf_await_signal(void)
{
    ucs_status_ptr_t request =
        ucp.tag_recv_nbx(session.worker, NULL, 0, PERF_TAG_SIGNAL, PERF_MASK_EXACT, &plain);

    perf_expect(perf_complete(session.worker, request), "receiving a signal");
}

ucp_worker_h perf_create_worker(void)
{
    const ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode =
            run.flags & PERF_THREAD_SAFE ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE,
    };
    ucp_worker_attr_t granted = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ucp_worker_h worker;

    perf_expect(ucp.worker_create(session.context, &params, &worker), "ucp_worker_create");
    perf_expect(ucp.worker_query(worker, &granted), "ucp_worker_query");
    if (granted.thread_mode < params.thread_mode)
        perf_fail("the library was built without thread safety");
    return worker;
}

ucp_ep_h perf_create_ep(ucp_worker_h worker, const void *address)
{
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                    .address = address};
    ucp_ep_h ep;

    perf_expect(ucp.ep_create(worker, &params, &ep), "ucp_ep_create");
    return ep;
}

static void drain(void)
{
    while (ucp.worker_progress(session.worker))
        ;
}

static void open_session(void)
{
    /* Only the features in use are asked for, since some cost UCX a transport or a fast path. */
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_TAG_SENDER_MASK,
        .features = UCP_FEATURE_TAG | plans[run.c->loop].features |
                    (run.flags & PERF_AM ? UCP_FEATURE_AM : 0) |
                    (run.flags & PERF_STREAM_API ? UCP_FEATURE_STREAM : 0),
        .tag_sender_mask = PERF_TAG(1, 0) - 1,
    };
    ucp_address_t *address;
    size_t length;

    /* The oldest interface that has all of the above. */
    perf_expect(ucp.init_version(1, 13, &params, NULL, &session.context), "ucp_init");
    session.worker = perf_create_worker();
    if (run.flags & PERF_AM)
        perf_open_am();
    perf_open_lanes(run.flags & PERF_IDLE_PEERS ? 1 : run.job.window);
    perf_expect(ucp.worker_get_address(session.worker, &address, &length),
                "ucp_worker_get_address");

    const void *next = perf_share(address, length, (run.job.rank + 1) % run.ranks)->data;

    ucp.worker_release_address(session.worker, address);
    session.ep = perf_create_ep(session.worker, next);
    run.keep_alive = drain;
    if (run.flags & PERF_IDLE_PEERS)
        perf_open_idle_peers(next);
    if (plans[run.c->loop].open)
        plans[run.c->loop].open();
}

static void close_session(void)
{
    perf_share(NULL, 0, 0);
    if (plans[run.c->loop].close)
        plans[run.c->loop].close();
    perf_close_idle_peers();
    /* Its status is of no interest: the peer is closing too. */
    perf_complete(session.worker, ucp.ep_close_nbx(session.ep, &plain));
    perf_share(NULL, 0, 0);
    ucp.worker_destroy(session.worker);
    perf_close_lanes();
    ucp.cleanup(session.context);
}

/* Returns the sum or the last of the numbers that follow the key at the start of a line. */
static double scan(FILE *stream, const char *key, bool sum)
{
    char line[256];
    double value = 0;

    rewind(stream);
    while (fgets(line, sizeof(line), stream)) {
        const char *text = line + strspn(line, "# ");

        if (strncmp(text, key, strlen(key)) == 0)
            value = strtod(text + strlen(key), NULL) + (sum ? value : 0);
    }
    return value;
}

static void read_path_counters(struct perf_result *result)
{
    FILE *info = tmpfile();

    perf_require(info ? 0 : -1, "create a temporary file");
    ucp.ep_print_info(session.ep, info);
    result->mtu = scan(info, "mtu:", false);
    result->retransmissions = scan(info, "retransmissions:", true);
    fclose(info);
}

static double proportional_set_size(void)
{
    FILE *rollup = fopen("/proc/self/smaps_rollup", "re");

    perf_require(rollup ? 0 : -1, "read /proc/self/smaps_rollup");

    double kibibytes = scan(rollup, "Pss:", false);

    fclose(rollup);
    return kibibytes * 1024;
}

void perf_run_library(const char *path, struct perf_result *result)
{
    load(path);
    perf_share(NULL, 0, 0);

    uint64_t start = perf_now_ns();

    open_session();
    if (run.c->loop == PERF_START_UP) {
        plans[run.c->loop].loop(1);
        result->cost = (double)(perf_now_ns() - start);
    } else {
        perf_measure(plans[run.c->loop].loop, result);
    }
    if (run.c->unit == PERF_MEBIBYTES)
        result->cost = proportional_set_size();
    if (run.c->loop == PERF_RPC) {
        read_path_counters(result);
        result->latency_bound = perf_rpc_is_latency_bound(result);
    }
    close_session();
}
