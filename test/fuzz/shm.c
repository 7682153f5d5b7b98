/*
 * A peer over shared memory. The input is its request, and then what it writes into the segment:
 * records, trays, jobs and positions. The worker answers each message, and now and then gets.
 */
#include "worker.h"

#include "uct/shm/shm.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    REGION = 4096,
    OUR_KEY = 1 /* stands for the region's, in a job */
};

struct patch {
    uint32_t offset, length; /* of the bytes that follow */
};

/* The kernel's copies are hidden from sanitizers, so the region has neighbours that stay zero. */
static uint8_t memory[3][REGION], peers_buffer[REGION];
static struct ucp_mem *region;

static void on_done(struct uct_completion *completion, ucs_status_t status)
{
    (void)completion, (void)status;
}

static void on_message(struct uct_link *link, unsigned type, uint64_t word, const void *data,
                       size_t length)
{
    static struct uct_completion completion = {on_done};
    static const uint8_t key[UCT_KEY_SIZE];

    fuzz_check(length <= link->max_message && (uintptr_t)data % 8 == 0, "a message as promised");
    ucp_link_send(link, type, word, data, length);
    if (type == UCP_MSG_GET)
        shm_rma(link, &(struct uct_rma){.opcode = UCT_GET,
                                        .buffer = memory[1],
                                        .length = REGION,
                                        .remote_address = (uintptr_t)peers_buffer,
                                        .key = key,
                                        .completion = &completion});
}

static int call(const struct ucp_worker *worker, struct shm_request *request, int segment_fd)
{
    const int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    struct sockaddr_un address;
    socklen_t length = sizeof(address);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    const struct msghdr message = {.msg_iov = &(struct iovec){request, sizeof(*request)},
                                   .msg_iovlen = 1,
                                   .msg_control = control,
                                   .msg_controllen = sizeof(control)};
    struct cmsghdr *header = (struct cmsghdr *)control;

    *header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &segment_fd, sizeof(int));
    fuzz_check(getsockname(shm_iface_of(worker->ifaces[0])->listeners[0].watch.fd,
                           (struct sockaddr *)&address, &length) == 0 &&
                   connect(fd, (struct sockaddr *)&address, length) == 0 &&
                   sendmsg(fd, &message, 0) > 0,
               "to reach the worker");
    return fd;
}

/* The peer is this very process, so its own buffers must be real. */
static void aim_jobs(struct shm_side *origin)
{
    struct shm_key key;

    memcpy(&key, region->keys->keys[0].memory.key, sizeof(key));
    for (struct shm_job *job = origin->jobs; job < origin->jobs + SHM_JOBS; job++) {
        job->at_origin = (uintptr_t)peers_buffer;
        if (job->registration == OUR_KEY) {
            job->registration = key.id;
            job->at_target += (uintptr_t)memory[1];
        }
    }
}

static void progress(struct ucp_worker *worker)
{
    worker->duty.look_round = true;
    for (int i = 0; i < 4; i++)
        ucp_worker_progress(worker);
    shm_arm(worker->ifaces[0]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static uct_handler *const handlers[UCT_TYPES] = {[0 ... UCT_TYPES - 1] = on_message};
    static const uint8_t zeros[REGION];
    const size_t length = sizeof(struct shm_segment) + 2 * SHM_SMALL_RING;
    const int file = ucs_sealed_file("segment", length);
    struct shm_segment *segment = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    struct ucp_worker *worker = fuzz_worker("shm");
    struct shm_request request;

    fuzz_check(segment != MAP_FAILED, "a segment");
    region = region ? region : fuzz_map(worker->context, memory[1], REGION);
    memset(peers_buffer, 0xff, REGION);
    worker->host.handlers = handlers;
    worker->secret = 0;
    fuzz_take(&request, sizeof(request), &data, &size);

    const int fd = call(worker, &request, file);

    while (size) {
        struct patch patch;

        fuzz_take(&patch, sizeof(patch), &data, &size);
        patch.offset %= length;
        fuzz_take((char *)segment + patch.offset,
                  MIN(MIN(patch.length, size), length - patch.offset), &data, &size);
        aim_jobs(&segment->sides[0]);
        progress(worker);
    }
    close(fd);
    progress(worker);
    ucp_worker_destroy(worker);
    munmap(segment, length);
    ucs_close_fd(file);
    fuzz_check(!memcmp(memory[0], zeros, REGION) && !memcmp(memory[2], zeros, REGION),
               "nothing outside the region to change");
    return 0;
}

static uint8_t *add(uint8_t *end, size_t offset, const void *bytes, size_t length)
{
    return mempcpy(mempcpy(end, &(struct patch){offset, length}, sizeof(struct patch)), bytes,
                   length);
}

static uint8_t *add_record(uint8_t *end, size_t offset, uint32_t position, unsigned type)
{
    const uint64_t header = shm_header(shm_stamp(position), type, 8, false);

    return add(end, offset, &header, sizeof(header));
}

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    const struct ucp_hello hello = {UCP_HELLO_MAGIC, UCP_WIRE_VERSION, .uid = 1};
    const struct shm_job job = {.registration = OUR_KEY, .length = REGION, .opcode = UCT_PUT};
    const size_t ring = offsetof(struct shm_segment, rings), line = UCS_CACHE_LINE;
    const uint64_t tray = shm_header(shm_stamp(line), SHM_GATHERING, 0, false);
    struct shm_request request = {.magic = SHM_MAGIC, .ring_size = SHM_SMALL_RING};

    memcpy(request.hello, &hello, sizeof(hello));

    uint8_t *end = mempcpy(seed, &request, sizeof(request));

    end = add_record(end, offsetof(struct shm_segment, shuttle), 1, UCP_MSG_TAG);
    end = add_record(end, ring, 0, UCP_MSG_GET);
    end = add(end, offsetof(struct shm_side, jobs), &job, sizeof(job));
    end = add(end, offsetof(struct shm_side, posted), &(uint32_t){1}, sizeof(uint32_t));
    end = add(end, ring + line, &tray, sizeof(tray));
    end = add_record(end, offsetof(struct shm_segment, trays), line, UCP_MSG_TAG);
    end = add_record(end, ring + line, line, UCP_MSG_TAG);
    end = add_record(end, ring + 2 * line, 2 * line, SHM_PADDING);
    end = add_record(end, ring, SHM_SMALL_RING, UCP_MSG_TAG);
    end = add(end, offsetof(struct shm_side, head), &(uint64_t){line}, sizeof(uint64_t));
    return index ? 0 : (size_t)(end - seed);
}
