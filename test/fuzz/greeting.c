/* What a listener hears from a client, and a client from a listener: each gets the input. */
#include "worker.h"

#include <errno.h>
#include <netinet/in.h>
#include <unistd.h>

static const struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {0x0100007f}};

static void on_client(ucp_ep_h ep, void *unused)
{
    (void)unused;
    ucp_ep_stop(ep, UCS_ERR_CANCELED);
}

/* Ends with a reset, or closed connections would use up the ports. */
static void say(struct ucp_worker *worker, int fd, const void *bytes, size_t size)
{
    char answer[UCP_ADDRESS_MAX];
    ssize_t got;

    send(fd, bytes, size, MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);
    while ((got = recv(fd, answer, sizeof(answer), MSG_DONTWAIT)) > 0 || (got && errno == EAGAIN)) {
        worker->duty.look_round = true;
        ucp_worker_progress(worker);
    }
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(fd);
}

static void be_client(struct ucp_worker *worker, const void *bytes, size_t size)
{
    const ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
        .sockaddr = {(const struct sockaddr *)&loopback, sizeof(loopback)},
        .accept_handler.cb = on_client};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    ucp_listener_h listener;

    fuzz_check(ucp_listener_create(worker, &params, &listener) == UCS_OK &&
                   ucp_listener_query(listener, &bound) == UCS_OK &&
                   connect(fd, (struct sockaddr *)&bound.sockaddr, sizeof(loopback)) == 0,
               "a listener");
    say(worker, fd, bytes, size);
}

static void be_listener(struct ucp_worker *worker, const void *bytes, size_t size)
{
    struct sockaddr_in bound = loopback;
    const ucp_ep_params_t params = {.field_mask =
                                        UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                    .sockaddr = {(struct sockaddr *)&bound, sizeof(bound)},
                                    .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER};
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    ucp_ep_h ep;

    fuzz_check(bind(fd, (struct sockaddr *)&bound, sizeof(bound)) == 0 && listen(fd, 1) == 0 &&
                   getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof(bound)}) == 0 &&
                   ucp_ep_create(worker, &params, &ep) == UCS_OK,
               "a client");
    say(worker, accept(fd, NULL, NULL), bytes, size);
    close(fd);
}

/* The uid is given as its difference from the worker's own, the only one that it can reach. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct ucp_worker *worker = fuzz_worker("self");
    uint8_t bytes[2 * UCP_ADDRESS_MAX];
    struct ucp_address *address = (struct ucp_address *)(bytes + sizeof(struct ucp_greeting));
    const size_t length = MIN(size, sizeof(bytes));

    fuzz_take(bytes, sizeof(bytes), &data, &size);
    address->uid ^= worker->host.uid;
    fuzz_seal_address(address, UCP_ADDRESS_MAX);
    be_client(worker, bytes, length);
    be_listener(worker, bytes, length);
    ucp_worker_destroy(worker);
    return 0;
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    struct ucp_worker *worker = fuzz_worker("self");
    const struct ucp_greeting greeting = {.magic = UCP_GREETING_MAGIC,
                                          .version = UCP_WIRE_VERSION,
                                          .address_length = worker->address->length};

    worker->address->uid = 0;
    memcpy(mempcpy(seed, &greeting, sizeof(greeting)), worker->address, greeting.address_length);
    ucp_worker_destroy(worker);
    return index ? 0 : sizeof(greeting) + greeting.address_length;
}
