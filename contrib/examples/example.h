/* What the examples share. Build one with: cc NAME.c $(pkg-config --cflags --libs weft) */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <ucp/api/ucp.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static inline void check(ucs_status_t status, const char *action)
{
    if (status != UCS_OK) {
        fprintf(stderr, "cannot %s: %s\n", action, ucs_status_string(status));
        exit(EXIT_FAILURE);
    }
}

/* Sees a non-blocking call through to its end, whichever of the three results it gave. */
static inline ucs_status_t finish(ucp_worker_h worker, ucs_status_ptr_t result)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(result))
        return UCS_PTR_STATUS(result);
    while ((status = ucp_request_check_status(result)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(result);
    return status;
}

static const ucp_request_param_t defaults = {.op_attr_mask = 0};

struct node {
    ucp_context_h context;
    ucp_worker_h worker;
};

static inline struct node start_node(uint64_t features)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t worker_params = {.field_mask = 0};
    struct node node;

    check(ucp_init(&params, NULL, &node.context), "create a context");
    check(ucp_worker_create(node.context, &worker_params, &node.worker), "create a worker");
    return node;
}

static inline void stop_node(struct node node)
{
    ucp_worker_destroy(node.worker);
    ucp_cleanup(node.context);
}

/* Addresses and keys have to reach the peer by other means. Here that is a socket pair between two
 * processes; in a cluster it is the job launcher or a directory service. */
static inline int run_pair(void (*first)(int channel), void (*second)(int channel))
{
    int channel[2], status;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) != 0)
        check(UCS_ERR_IO_ERROR, "create a socket pair");

    pid_t child = fork();

    if (child < 0)
        check(UCS_ERR_NO_RESOURCE, "fork");
    close(channel[child != 0]);
    if (child == 0) {
        second(channel[1]);
        return EXIT_SUCCESS;
    }
    first(channel[0]);
    return waitpid(child, &status, 0) == child && status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

static inline void tell(int channel, const void *data, size_t length)
{
    check(write(channel, data, length) < 0 ? UCS_ERR_IO_ERROR : UCS_OK, "write to the peer");
}

static inline void hear(int channel, void *data, size_t room)
{
    check(read(channel, data, room) <= 0 ? UCS_ERR_IO_ERROR : UCS_OK, "read from the peer");
}

/* Swaps addresses with the process at the other end, and opens an endpoint to it. */
static inline ucp_ep_h connect_pair(ucp_worker_h worker, int channel)
{
    ucp_worker_attr_t ours = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    char theirs[4096];
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)theirs};
    ucp_ep_h ep;

    check(ucp_worker_query(worker, &ours), "get our address");
    tell(channel, ours.address, ours.address_length);
    ucp_worker_release_address(worker, ours.address);
    hear(channel, theirs, sizeof(theirs));
    check(ucp_ep_create(worker, &params, &ep), "create an endpoint");
    return ep;
}

#endif
