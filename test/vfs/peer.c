/* A UCP program that takes "COMMAND\0ARGUMENT" on stdin, and answers with its pid. */
#include <ucp/api/ucp.h>

#include <assert.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What one peer needs to know of another. */
struct card {
    char address[2048], key[1024];
    uint64_t window;
};

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_rkey_h rkey;
static struct card other;
static _Alignas(8) char window[4 << 20], buffer[4 << 20];
static void *requests[1 << 16];
static size_t request_count;
static bool away;
static const ucp_request_param_t plain;

static void check(ucs_status_t status)
{
    assert(status == UCS_OK);
}

static void track(ucs_status_ptr_t request)
{
    assert(!UCS_PTR_IS_ERR(request));
    if (request)
        requests[request_count++] = request;
}

static void wait_for_all(void)
{
    for (; request_count; ucp_request_free(requests[--request_count]))
        while (ucp_request_check_status(requests[request_count - 1]) == UCS_INPROGRESS)
            if (!ucp_worker_progress(worker))
                usleep(100);
}

static void write_card(const char *path)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                         .address = window,
                                         .length = sizeof(window)};
    static ucp_mem_h memory;
    struct card card = {.window = (uintptr_t)window};
    FILE *file = fopen(path, "w");
    ucp_address_t *address;
    size_t length;
    void *key;

    check(ucp_worker_get_address(worker, &address, &length));
    memcpy(card.address, address, length);
    ucp_worker_release_address(worker, address);
    check(ucp_mem_map(context, &params, &memory));
    check(ucp_rkey_pack(context, memory, &key, &length));
    memcpy(card.key, key, length);
    ucp_rkey_buffer_release(key);
    fwrite(&card, sizeof(card), 1, file);
    fclose(file);
}

static void ignore_failure(void *argument, ucp_ep_h failed, ucs_status_t status)
{
    (void)argument, (void)failed, (void)status;
}

static void connect_to_other(void)
{
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = (ucp_address_t *)other.address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler.cb = ignore_failure};

    check(ucp_ep_create(worker, &params, &ep));
}

static void read_card(const char *path)
{
    FILE *file = fopen(path, "r");
    const size_t cards = fread(&other, sizeof(other), 1, file);

    assert(cards == 1);
    fclose(file);
    connect_to_other();
    check(ucp_ep_rkey_unpack(ep, other.key, &rkey));
}

static void keep_endpoint(ucp_ep_h accepted, void *argument)
{
    (void)argument;
    ep = accepted;
}

static void listen_or_dial(uint16_t port)
{
    const struct sockaddr_in loopback = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    const ucs_sock_addr_t address = {(const struct sockaddr *)&loopback, sizeof(loopback)};
    const ucp_listener_params_t server = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                          .sockaddr = address,
                                          .accept_handler.cb = keep_endpoint};
    const ucp_ep_params_t client = {.field_mask =
                                        UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                    .sockaddr = address,
                                    .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER};
    ucp_listener_h listener;

    check(port ? ucp_ep_create(worker, &client, &ep)
               : ucp_listener_create(worker, &server, &listener));
}

static void operate(const char *command, size_t length, ucp_tag_t tag)
{
    static const ucp_request_param_t atomic = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                               .datatype = ucp_dt_make_contig(8)};

    if (strcmp(command, "send") == 0) {
        track(ucp_tag_send_nbx(ep, buffer, length, tag, &plain));
    } else if (strcmp(command, "receive") == 0) {
        track(ucp_tag_recv_nbx(worker, buffer, length, tag, UINT64_MAX, &plain));
    } else if (strcmp(command, "put") == 0) {
        track(ucp_put_nbx(ep, buffer, length, other.window, rkey, &plain));
    } else if (strcmp(command, "get") == 0) {
        track(ucp_get_nbx(ep, buffer, length, other.window, rkey, &plain));
    } else if (strcmp(command, "add") == 0) {
        track(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, buffer, 1, other.window, rkey, &atomic));
    } else {
        assert(strcmp(command, "greet") == 0); /* on a new endpoint */
        connect_to_other();
        track(ucp_tag_send_nbx(ep, buffer, length, tag, &plain));
    }
}

static void obey(const char *command, char *argument)
{
    if (strcmp(command, "card") == 0) {
        write_card(argument);
    } else if (strcmp(command, "connect") == 0) {
        read_card(argument);
    } else if (strcmp(command, "listen") == 0 || strcmp(command, "dial") == 0) {
        listen_or_dial(strtoul(argument, NULL, 10));
    } else if (strcmp(command, "flush") == 0) {
        track(ucp_ep_flush_nbx(ep, &plain));
    } else if (strcmp(command, "wait") == 0) {
        wait_for_all();
    } else if (strcmp(command, "away") == 0) {
        away = true;
    } else {
        /* COUNT LENGTH TAG */
        size_t count = strtoul(argument, &argument, 0);
        const size_t length = strtoul(argument, &argument, 0);

        while (count--)
            operate(command, length, strtoul(argument, NULL, 0));
    }
}

int main(void)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
                                 .name = "test"};
    const ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_NAME,
                                               .name = "main"};
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};

    alarm(200); /* so that a hang fails the test */
    memset(buffer, 'P', sizeof(buffer));
    check(ucp_init(&params, NULL, &context));
    check(ucp_worker_create(context, &worker_params, &worker));
    for (;;) {
        char line[256] = "";

        while (!away && poll(&input, 1, ucp_worker_progress(worker) ? 0 : 1) == 0)
            continue;
        if (read(STDIN_FILENO, line, sizeof(line) - 2) <= 0)
            _exit(0);
        obey(line, line + strlen(line) + 1);
        dprintf(STDOUT_FILENO, "%d\n", getpid());
    }
}
