/*
 * Runs the requests and replies of `weft perf rpc` on libfabric's udp;ofi_rxd, over loopback.
 * `rxd rpc` prints Gb/s for 32 requests of 32 KiB in flight, and `rxd latency` the microseconds
 * that 8 bytes take one way.
 */
#include "pair.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <string.h>

enum {
    LARGEST = 32 << 10
};

static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t peer;
static char in[LARGEST], out[LARGEST];
static size_t in_size, out_size, arrivals;

static void check(long result, const char *call)
{
    if (result < 0)
        errx(1, "%s: %s", call, fi_strerror((int)-result));
}

static void progress(void)
{
    struct fi_cq_msg_entry entries[16];
    const ssize_t count = fi_cq_read(queue, entries, 16);

    if (count != -FI_EAGAIN)
        check(count, "fi_cq_read");
    for (ssize_t i = 0; i < count; i++)
        arrivals += (entries[i].flags & FI_RECV) != 0;
}

static void post_receive(void)
{
    check(fi_trecv(endpoint, in, in_size, NULL, FI_ADDR_UNSPEC, 1, 0, NULL), "fi_trecv");
}

static void post_send(void)
{
    ssize_t result;

    while ((result = out_size <= 32
                         ? fi_tinject(endpoint, out, out_size, peer, 1)
                         : fi_tsend(endpoint, out, out_size, NULL, peer, 1, NULL)) == -FI_EAGAIN)
        progress();
    check(result, "fi_tsend");
}

/* On either side, each arrival causes the next send. */
static void step(void)
{
    while (arrivals == 0)
        progress();
    arrivals--;
    post_send();
    post_receive();
}

static void connect_pair(void *name, _Atomic int *named, const void *peer_name)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;

    hints->caps = FI_TAGGED;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("udp;ofi_rxd");
    check(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &info), "fi_getinfo");
    check(fi_fabric(info->fabric_attr, &fabric, NULL), "fi_fabric");
    check(fi_domain(fabric, info, &domain, NULL), "fi_domain");
    check(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL), "av");
    check(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &queue, NULL), "cq");
    check(fi_endpoint(domain, info, &endpoint, NULL), "fi_endpoint");
    check(fi_ep_bind(endpoint, &addresses->fid, 0), "fi_ep_bind");
    check(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    check(fi_enable(endpoint), "fi_enable");
    check(fi_getname(&endpoint->fid, name, &(size_t){FI_NAME_MAX}), "fi_getname");
    for (++*named; *named < 2;)
        continue;
    check(fi_av_insert(addresses, peer_name, 1, &peer, 0, NULL), "fi_av_insert");
}

int main(int argc, char **argv)
{
    struct {
        char names[2][FI_NAME_MAX];
        _Atomic int named;
    } *shared = shared_memory(sizeof(*shared));
    const bool rpc = argc > 1 && strcmp(argv[1], "rpc") == 0, leads = split();
    const size_t request = rpc ? LARGEST : 8, reply = rpc ? 32 : 8;

    in_size = leads ? reply : request;
    out_size = leads ? request : reply;
    connect_pair(shared->names[leads], &shared->named, shared->names[!leads]);
    for (int i = 0; i < (rpc ? 32 : 1); i++) {
        post_receive();
        if (leads)
            post_send();
    }
    if (!leads)
        for (;;)
            step();

    const double seconds = time_steps(step);

    printf("%.2f\n", rpc ? LARGEST * 8 / seconds / 1e9 : seconds / 2 * 1e6);
    return 0;
}
