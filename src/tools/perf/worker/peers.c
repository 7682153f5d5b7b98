/* The cases with many connections: one after another, or idle beside the busy one. */
#include "tools/perf/worker/session.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static const ucp_request_param_t plain;
static ucp_listener_h listener;
static ucp_conn_request_h pending;
static struct sockaddr_storage listener_address;
static socklen_t listener_address_length;
static struct {
    ucp_worker_h worker;
    ucp_ep_h ep;
} * idle;

static void on_connection(ucp_conn_request_h request, void *arg)
{
    (void)arg;
    pending = request;
}

/* Every connection ends with its peer's close. A real failure shows in the exchange. */
static void on_disconnect(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    (void)arg, (void)ep, (void)status;
}

void perf_open_listener(void)
{
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    socklen_t length = perf_own_address(&listener_address);

    if (!run.leads) {
        const ucp_listener_params_t params = {
            .field_mask =
                UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
            .sockaddr = {.addr = (struct sockaddr *)&listener_address, .addrlen = length},
            .conn_handler = {.cb = on_connection},
        };

        perf_expect(ucp.listener_create(session.worker, &params, &listener), "ucp_listener_create");
        perf_expect(ucp.listener_query(listener, &bound), "ucp_listener_query");
    }

    const struct perf_frame *shared = perf_share(&bound.sockaddr, length, 1);

    memcpy(&listener_address, shared->data, sizeof(listener_address));
    listener_address_length = shared->length;
}

void perf_close_listener(void)
{
    if (listener)
        ucp.listener_destroy(listener);
}

static ucp_ep_h connect_once(void)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {.cb = on_disconnect},
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {.addr = (struct sockaddr *)&listener_address,
                     .addrlen = listener_address_length},
    };
    ucp_ep_h ep;

    if (run.leads) {
        params.field_mask |= UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    } else {
        while (!pending)
            ucp.worker_progress(session.worker);
        params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
        params.conn_request = pending;
        pending = NULL;
    }
    perf_expect(ucp.ep_create(session.worker, &params, &ep), "ucp_ep_create");
    return ep;
}

void perf_connect(uint64_t count)
{
    ucp_ep_h lasting = session.ep;

    for (; count > 0; count--) {
        session.ep = connect_once();
        perf_ping_pong(1);
        /* It may fail, since the peer closes at the same time. */
        perf_complete(session.worker, ucp.ep_close_nbx(session.ep, &plain));
    }
    session.ep = lasting;
}

/* Rank 0 holds the idle peers. Each is a worker of its own, so that the library sees separate
 * peers, and sends rank 1 one message before it falls silent. */
void perf_open_idle_peers(const void *address)
{
    ucp_worker_h own_worker = session.worker;
    ucp_ep_h own_ep = session.ep;
    struct rlimit files;

    perf_require(getrlimit(RLIMIT_NOFILE, &files), "read the limit on open files");
    files.rlim_cur = files.rlim_max;
    perf_require(setrlimit(RLIMIT_NOFILE, &files), "raise the limit on open files");
    if (run.leads)
        idle = perf_allocate(run.job.window * sizeof(*idle));
    for (unsigned i = 0; i < run.job.window; i++) {
        if (run.leads) {
            session.worker = idle[i].worker = perf_create_worker();
            session.ep = idle[i].ep = perf_create_ep(session.worker, address);
            perf_signal();
            perf_expect(perf_complete(session.worker, ucp.ep_flush_nbx(session.ep, &plain)),
                        "ucp_ep_flush_nbx");
        } else {
            perf_await_signal();
        }
    }
    session.worker = own_worker;
    session.ep = own_ep;
}

void perf_close_idle_peers(void)
{
    for (unsigned i = 0; idle && i < run.job.window; i++) {
        perf_complete(idle[i].worker, ucp.ep_close_nbx(idle[i].ep, &plain));
        ucp.worker_destroy(idle[i].worker);
    }
    free(idle);
}
