/*
 * Two workers send each other bursts of 8-byte tagged messages, argv[1] at a time; 1 is a
 * ping-pong. callgrind counts the sends, the receives and the progress that delivers them, but not
 * the wait for the adapter. With a second argument, that wait begins with a poll that finds
 * nothing. Prints the number of messages counted.
 */
#include "sim/control.h"

#include <ucp/api/ucp.h>
#include <valgrind/callgrind.h>

enum {
    WARM_UP = 2048,
    MESSAGES = 2048,
    BURST_MAX = 64
};

struct side {
    ucp_worker_h worker;
    ucp_ep_h ep;
};

static const ucp_request_param_t none;
static int counting, waiting;

static void need(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "instructions: cannot %s\n", what);
        exit(1);
    }
}

static void create_worker(struct side *side)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG};
    ucp_context_h context;

    need(ucp_init(&params, NULL, &context) == UCS_OK &&
             ucp_worker_create(context, &(ucp_worker_params_t){0}, &side->worker) == UCS_OK,
         "create a worker");
}

static void create_endpoint(struct side *from, const struct side *to)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    size_t length;

    need(ucp_worker_get_address(to->worker, (ucp_address_t **)&params.address, &length) == UCS_OK &&
             ucp_ep_create(from->worker, &params, &from->ep) == UCS_OK,
         "create an endpoint");
}

static void toggle(void)
{
    if (counting)
        CALLGRIND_TOGGLE_COLLECT;
}

static void let_adapter_work(void)
{
    toggle();
    weft_sim("sync");
    toggle();
}

static void finish(ucs_status_ptr_t request, ucp_worker_h own, ucp_worker_h other)
{
    if (!UCS_PTR_IS_PTR(request))
        return need(request == NULL, "send or receive");
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        if (ucp_worker_progress(own))
            continue;
        ucp_worker_progress(other);
        let_adapter_work();
    }
    ucp_request_free(request);
}

static void send_burst(const struct side *from, const struct side *to, unsigned burst)
{
    ucs_status_ptr_t receives[BURST_MAX], sends[BURST_MAX];
    uint64_t in[BURST_MAX] = {0};
    static uint64_t out;

    out++;
    while (waiting && ucp_worker_progress(to->worker))
        continue;
    toggle();
    for (unsigned i = 0; i < burst; i++)
        receives[i] = ucp_tag_recv_nbx(to->worker, &in[i], sizeof(*in), 1, UINT64_MAX, &none);
    for (unsigned i = 0; i < burst; i++)
        sends[i] = ucp_tag_send_nbx(from->ep, &out, sizeof(out), 1, &none);
    if (burst > 1)
        ucp_worker_progress(from->worker);
    let_adapter_work();
    ucp_worker_progress(to->worker);
    for (unsigned i = 0; i < burst; i++) {
        finish(sends[i], from->worker, to->worker);
        finish(receives[i], to->worker, from->worker);
    }
    toggle();
    need(in[0] == out && in[burst - 1] == out, "get the data across");
}

int main(int argc, char **argv)
{
    const unsigned long burst = argc >= 2 ? strtoul(argv[1], NULL, 10) : 0;
    static struct side sides[2];

    need(burst > 0 && burst <= BURST_MAX && MESSAGES % burst == 0, "use that size of burst");
    waiting = argc > 2;
    create_worker(&sides[0]);
    create_worker(&sides[1]);
    create_endpoint(&sides[0], &sides[1]);
    create_endpoint(&sides[1], &sides[0]);
    for (unsigned turn = 0; turn * burst < WARM_UP + MESSAGES; turn++) {
        counting = turn * burst >= WARM_UP;
        send_burst(&sides[turn % 2], &sides[1 - turn % 2], (unsigned)burst);
    }
    printf("%d\n", MESSAGES);
    return 0;
}
