/*
 * failures [TRANSPORT [STRIDE | FIRST COUNT]]: takes two workers from start-up to clean-up again
 * and again, failing each allocation and system call in turn: alone, and then with those that
 * follow it. A run may end in an error. It may not crash, hang, deliver wrong data, leak, or spoil
 * the next run. Under `weft sim` the transport may be an RDMA one.
 */
#include "inject.h"

#include <ucp/api/ucp.h>

#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    LARGE = 100 << 10,
    SPELL = 8, /* failures in a row */
    HANG_SECONDS = 25,
    NO_SUCH_CALL = 9, /* an exit status */
};

static struct run {
    struct side {
        ucp_context_h context;
        ucp_worker_h worker;
    } sides[2];
    ucp_ep_h ep, accepted;
    bool broken; /* an endpoint has failed */
} run;

static char out[LARGE], in[LARGE];

static void check(bool condition, const char *what)
{
    if (!condition)
        errx(EXIT_FAILURE, "expected %s", what);
}

static void progress(void)
{
    if (ucp_worker_progress(run.sides[0].worker) + ucp_worker_progress(run.sides[1].worker) == 0)
        usleep(10);
}

static bool finish(ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return request == NULL;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        progress();
    ucp_request_free(request);
    return status == UCS_OK;
}

static bool start(struct side *side)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features =
                                     UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
    ucp_config_t *config;

    if (ucp_config_read(NULL, NULL, &config) != UCS_OK)
        return false;

    const ucs_status_t status = ucp_init(&params, config, &side->context);

    ucp_config_release(config);
    return status == UCS_OK &&
           ucp_worker_create(side->context, &(ucp_worker_params_t){0}, &side->worker) == UCS_OK;
}

static void on_error(void *unused, ucp_ep_h ep, ucs_status_t status)
{
    (void)unused, (void)ep, (void)status;
    run.broken = true;
}

static bool create_ep(const struct side *side, ucp_ep_params_t params, ucp_ep_h *ep)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                         UCP_EP_PARAM_FIELD_NAME;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_error;
    params.name = "named";
    return ucp_ep_create(side->worker, &params, ep) == UCS_OK;
}

static bool connect_by_address(void)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;

    if (ucp_worker_get_address(run.sides[1].worker, &address, &(size_t){0}) != UCS_OK)
        return false;
    params.address = address;

    const bool created = create_ep(&run.sides[0], params, &run.ep);

    ucp_worker_release_address(run.sides[1].worker, address);
    return created;
}

static void on_client(ucp_conn_request_h request, void *unused)
{
    (void)unused;
    create_ep(
        &run.sides[1],
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request},
        &run.accepted);
}

/* The listener is left for its worker to destroy. */
static bool connect_by_listener(void)
{
    const struct sockaddr_in loopback = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    const ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(const struct sockaddr *)&loopback, sizeof(loopback)},
        .conn_handler.cb = on_client};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    const ucp_ep_params_t client = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .sockaddr = {(const struct sockaddr *)&bound.sockaddr, sizeof(loopback)},
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER};
    ucp_listener_h listener;

    return ucp_listener_create(run.sides[1].worker, &params, &listener) == UCS_OK &&
           ucp_listener_query(listener, &bound) == UCS_OK &&
           create_ep(&run.sides[0], client, &run.ep);
}

/* The message arrives, or the sender is told that it may not have. */
static bool send_message(size_t length)
{
    const ucp_request_param_t plain = {0};
    ucs_status_ptr_t sent = ucp_tag_send_nbx(run.ep, out, length, 1, &plain);
    ucp_tag_message_h message = NULL;

    while (!UCS_PTR_IS_ERR(sent) && !run.broken && !message &&
           !(sent && ucp_request_check_status(sent) < UCS_OK)) {
        progress();
        message = ucp_tag_probe_nb(run.sides[1].worker, 1, 1, true, &(ucp_tag_recv_info_t){0});
    }
    memset(in, 0, length);
    if (!message || !finish(ucp_tag_msg_recv_nbx(run.sides[1].worker, in, length, message, &plain)))
        return false;
    check(!memcmp(in, out, length), "the data that was sent");
    return finish(sent);
}

static bool access_memory(void *address)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                         .address = address,
                                         .length = LARGE,
                                         .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE};
    const ucp_request_param_t plain = {0};
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_rkey_h key;
    ucp_mem_h memh;
    void *packed;

    if (ucp_mem_map(run.sides[1].context, &params, &memh) != UCS_OK ||
        ucp_mem_query(memh, &mapped) != UCS_OK ||
        ucp_rkey_pack(run.sides[1].context, memh, &packed, &(size_t){0}) != UCS_OK)
        return false;

    const ucs_status_t status = ucp_ep_rkey_unpack(run.ep, packed, &key);

    ucp_rkey_buffer_release(packed);
    if (status != UCS_OK)
        return false;
    memset(mapped.address, 0, LARGE);

    const bool done =
        finish(ucp_put_nbx(run.ep, out, LARGE, (uintptr_t)mapped.address, key, &plain)) &&
        finish(ucp_ep_flush_nbx(run.ep, &plain));

    ucp_rkey_destroy(key);
    check(!done || !memcmp(mapped.address, out, LARGE), "the data that was put");
    return done;
}

static bool close_ep(void)
{
    return finish(ucp_ep_close_nbx(run.ep, &(ucp_request_param_t){0}));
}

static bool run_once(void)
{
    run = (struct run){0};

    const bool done = start(&run.sides[0]) && start(&run.sides[1]) && connect_by_address() &&
                      send_message(8) && send_message(LARGE) && access_memory(in) &&
                      access_memory(NULL) && close_ep() && connect_by_listener() &&
                      send_message(8) && close_ep();

    for (struct side *side = run.sides; side < run.sides + 2; side++) {
        if (side->worker)
            ucp_worker_destroy(side->worker);
        if (side->context)
            ucp_cleanup(side->context);
    }
    return done;
}

/* A thread that has been joined is still listed for a moment. */
static struct holdings holdings_with(long threads)
{
    struct holdings held = inject_holdings();

    while (held.threads > threads)
        held = inject_holdings();
    return held;
}

/* The registration cache's thread, descriptor and page, which it tries only once to get. */
static void add_monitor(struct holdings *held)
{
    held->threads++;
    held->descriptors++;
    held->mapped_bytes += getpagesize();
}

static bool has_monitor(void)
{
    glob_t tasks;
    bool found = false;

    check(glob("/proc/self/task/*/comm", 0, NULL, &tasks) == 0, "a list of threads");
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        const int fd = open(tasks.gl_pathv[i], O_RDONLY);
        char name[16] = "";

        found |= read(fd, name, sizeof(name) - 1) > 0 && strcmp(name, "weft-unmaps\n") == 0;
        close(fd);
    }
    globfree(&tasks);
    return found;
}

/* `kept` is what stays for the life of a process, however often it starts and cleans up. */
static int try_failure(long first, long count, const struct holdings *kept)
{
    alarm(HANG_SECONDS);
    inject_failures(first, count);
    run_once();

    const char *call = inject_stop();

    check(run_once(), "the next run to succeed");

    struct holdings held = holdings_with(kept->threads);

    if (held.descriptors < kept->descriptors) {
        held = holdings_with(kept->threads - 1);
        add_monitor(&held);
    }
    if (memcmp(&held, kept, sizeof(held)) != 0)
        errx(EXIT_FAILURE,
             "a failed %s leaks %ld blocks, %ld mapped bytes, %ld descriptors and %ld of the "
             "adapter's objects",
             call, held.blocks - kept->blocks, held.mapped_bytes - kept->mapped_bytes,
             held.descriptors - kept->descriptors, held.adapter_objects - kept->adapter_objects);
    return call ? EXIT_SUCCESS : NO_SUCH_CALL;
}

static int wait_for(pid_t pid)
{
    int status = 0;

    check(pid > 0 && waitpid(pid, &status, 0) == pid, "a child process");
    return status;
}

/* In a child, since the runs that are compared with it are. */
static void measure(struct holdings *kept)
{
    const pid_t pid = fork();

    if (!pid) {
        const long threads = inject_holdings().threads;

        check(run_once(), "a run to succeed");
        *kept = holdings_with(threads + has_monitor());
        _exit(EXIT_SUCCESS);
    }
    check(wait_for(pid) == 0, "a run with no failures to succeed");
}

/* Gives the number of runs that went wrong. */
static unsigned sweep(const char *transport, long stride, long count, const struct holdings *kept)
{
    unsigned faults = 0;

    for (long first = 0;; first += stride) {
        const pid_t pid = fork();

        if (!pid)
            _exit(try_failure(first, count, kept));

        const int status = wait_for(pid);

        if (WIFEXITED(status) && WEXITSTATUS(status) == NO_SUCH_CALL) {
            printf("%s: failed %ld calls, %ld at a time\n", transport, first / stride, count);
            return faults + !first;
        }
        if (status)
            warnx("failures %s %ld %ld: %s", transport, first, count,
                  WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "see above");
        faults += status != 0;
    }
}

int main(int argc, char **argv)
{
    static const char *const transports[] = {"shm", "tcp", "udp", "shm,tcp"};
    struct holdings *kept =
        mmap(NULL, sizeof(*kept), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const long stride = argc == 3 ? strtol(argv[2], NULL, 10) : 1;
    unsigned faults = 0;

    check(kept != MAP_FAILED, "shared memory");
    setlinebuf(stdout);
    setenv("UCX_NET_DEVICES", getenv("WEFT_SIM") ? "mlx5_0:1" : "lo", 1);
    setenv("UCX_LOG_LEVEL", "fatal", 0);
    for (size_t i = 0; i < sizeof(out); i++)
        out[i] = (char)(i % 251 + 1);
    for (size_t i = 0; i < (argc > 1 ? 1 : sizeof(transports) / sizeof(*transports)); i++) {
        const char *transport = argc > 1 ? argv[1] : transports[i];

        setenv("UCX_TLS", transport, 1);
        measure(kept);
        if (argc == 4)
            return try_failure(strtol(argv[2], NULL, 10), strtol(argv[3], NULL, 10), kept);
        faults += sweep(transport, stride, 1, kept) + sweep(transport, stride, SPELL, kept);
    }
    return faults != 0;
}
