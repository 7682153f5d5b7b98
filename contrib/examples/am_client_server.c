/* A server that squares numbers, and its client, over active messages. Both sleep when idle.
 *
 *   am_client_server HOST PORT          serves until killed; port 0 picks a free one
 *   am_client_server HOST PORT NUMBER   asks that server */
#include "example.h"

#include <netdb.h>
#include <stdbool.h>
#include <string.h>

enum {
    QUESTION,
    ANSWER
};

static struct node node;

/* Nobody waits for the result, so the request can go at once. The operation still finishes. */
static void detach(ucs_status_ptr_t result)
{
    if (UCS_PTR_IS_PTR(result))
        ucp_request_free(result);
}

/* The number fits in the header, which the library can copy, so no buffer has to outlive us. */
static void send_number(ucp_ep_h ep, unsigned id, double number)
{
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_COPY_HEADER,
    };

    detach(ucp_am_send_nbx(ep, id, &number, sizeof(number), NULL, 0, &param));
}

/* `answered` is NULL in the server. */
static ucs_status_t on_number(void *answered, const void *header, size_t header_length, void *data,
                              size_t length, const ucp_am_recv_param_t *param)
{
    double number;

    (void)data, (void)length;
    if (header_length != sizeof(number) || !(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP))
        return UCS_OK;
    memcpy(&number, header, sizeof(number));
    if (answered) {
        printf("the square is %g\n", number);
        *(bool *)answered = true;
    } else {
        send_number(param->reply_ep, ANSWER, number * number);
    }
    return UCS_OK;
}

static void handle(unsigned id, bool *answered)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .cb = on_number,
        .arg = answered,
    };

    check(ucp_worker_set_am_recv_handler(node.worker, &handler), "set the handler");
}

static void progress_or_sleep(void)
{
    if (ucp_worker_progress(node.worker) == 0)
        check(ucp_worker_wait(node.worker), "wait");
}

static ucs_status_t open_endpoint(ucp_ep_params_t params, ucp_err_handler_cb_t on_error,
                                  ucp_ep_h *ep)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_error;
    return ucp_ep_create(node.worker, &params, ep);
}

static void on_client_gone(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_EP_CLOSE_FLAG_FORCE};

    (void)arg, (void)status;
    detach(ucp_ep_close_nbx(ep, &param));
}

static void on_client(ucp_conn_request_h client, void *arg)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = client};
    ucp_ep_h ep;

    (void)arg;
    if (open_endpoint(params, on_client_gone, &ep) != UCS_OK)
        fputs("a client left before it was accepted\n", stderr);
}

static void serve(ucs_sock_addr_t address)
{
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = address,
        .conn_handler.cb = on_client,
    };
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    char port[8] = "";

    handle(QUESTION, NULL);
    check(ucp_listener_create(node.worker, &params, &listener), "listen");
    check(ucp_listener_query(listener, &bound), "query the listener");
    getnameinfo((struct sockaddr *)&bound.sockaddr, address.addrlen, NULL, 0, port, sizeof(port),
                NI_NUMERICSERV);
    printf("listening on port %s\n", port);
    fflush(stdout);
    for (;;)
        progress_or_sleep();
}

static void on_server_gone(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    (void)arg, (void)ep;
    check(status, "reach the server");
}

static void ask(ucs_sock_addr_t address, double number)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = address,
    };
    static bool answered;
    ucp_ep_h ep;

    handle(ANSWER, &answered);
    check(open_endpoint(params, on_server_gone, &ep), "connect");
    send_number(ep, QUESTION, number);
    while (!answered)
        progress_or_sleep();
    check(finish(node.worker, ucp_ep_close_nbx(ep, &defaults)), "close");
}

int main(int argc, char **argv)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;

    if (argc < 3 || getaddrinfo(argv[1], argv[2], &hints, &found) != 0) {
        fprintf(stderr, "usage: %s HOST PORT [NUMBER], with a host that can be resolved\n",
                argv[0]);
        return EXIT_FAILURE;
    }

    ucs_sock_addr_t address = {found->ai_addr, found->ai_addrlen};

    node = start_node(UCP_FEATURE_AM | UCP_FEATURE_WAKEUP);
    if (argc > 3)
        ask(address, strtod(argv[3], NULL));
    else
        serve(address);
    stop_node(node);
    freeaddrinfo(found);
    return EXIT_SUCCESS;
}
