/*
 * soak [SECONDS [SEED]]: six processes exchange checked traffic while four of them are killed,
 * stopped, dismissed and restarted at random. The other two must end with the memory, mappings and
 * descriptors that they had early on, must never lose each other, and nothing may hang.
 */
#include <ucp/api/ucp.h>

#include <dirent.h>
#include <err.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    MEMBERS = 6,
    SURVIVORS = 2, /* the first */
    RECEIVES = 4,
    LARGEST = 512 << 10,
    PACE_MS = 4,
    HANG_SECONDS = 30,
    MEASURES = 5,
    LARGE_BLOCK = 32 << 10,
};

enum operation {
    SEND,
    GET,
    ADD,
    OPERATIONS
};

/* With only the survivors alive: after a fifth of the run, and at its end. */
enum census {
    NO_CENSUS,
    EARLY,
    LATE,
    CENSUSES
};

/* What a member tells the others. */
struct card {
    uint64_t base;
    char address[1024], key[1024];
};

struct seat {
    _Atomic unsigned edition; /* of the card; odd while it is being written */
    struct card card;
    _Atomic bool dismissed;
    _Atomic uint64_t operations, losses;
    _Atomic enum census census; /* the one under way */
    size_t least[CENSUSES][MEASURES];
};

struct exposed {
    uint64_t counters[MEMBERS];
    uint8_t pattern[LARGEST + 256]; /* each byte is its offset */
};

struct contact {
    ucp_ep_h ep;
    ucp_rkey_h key;
    uint64_t base;
    bool failed, has_count;
    uint64_t count, fetched;
    void *request;
    enum operation operation;
    size_t length;
    double deadline;
    uint8_t buffer[LARGEST];
};

/* Growth beyond the slack is a leak. The memory may still be filling caches of bounded size. */
static const struct {
    const char *name;
    size_t slack;
} measures[MEASURES] = {{"small blocks", 16 << 10},
                        {"large blocks", 1 << 20},
                        {"resident KiB", 1024},
                        {"mappings", 0},
                        {"descriptors", 0}};

static struct seat *seats;
static double start, duration = 3;

static ucp_worker_h worker;
static struct exposed *exposed;
static struct contact contacts[MEMBERS];
static struct inbox {
    void *request;
    uint8_t buffer[LARGEST];
} inboxes[RECEIVES];
static const ucp_request_param_t as_request = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void check(bool condition, const char *what)
{
    if (!condition)
        errx(EXIT_FAILURE, "after %.1f s, expected %s", now() - start, what);
}

static size_t below(size_t limit)
{
    return (size_t)lrand48() % limit;
}

/* Members */

static void on_error(void *contact, ucp_ep_h ep, ucs_status_t status)
{
    (void)ep, (void)status;
    check(!((struct contact *)contact)->failed, "one error callback");
    ((struct contact *)contact)->failed = true;
}

static void dial(struct contact *contact, const struct seat *seat)
{
    const unsigned edition = seat->edition;
    const struct card card = seat->card;
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = (const ucp_address_t *)card.address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_error, contact}};

    atomic_thread_fence(memory_order_acquire);
    /* Members that share no transport stay apart. */
    if (!edition || edition % 2 || edition != seat->edition ||
        ucp_ep_create(worker, &params, &contact->ep) != UCS_OK)
        return;
    check(ucp_ep_rkey_unpack(contact->ep, card.key, &contact->key) == UCS_OK, "a key");
    contact->base = card.base;
    contact->failed = contact->has_count = false;
}

static void hang_up(struct contact *contact)
{
    ucs_status_ptr_t request = ucp_ep_close_nbx(contact->ep, &(ucp_request_param_t){0});

    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    ucp_rkey_destroy(contact->key);
    contact->ep = NULL;
}

static ucs_status_ptr_t post(struct contact *contact, unsigned self)
{
    static const uint64_t one = 1;
    const ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL |
                                                       UCP_OP_ATTR_FIELD_DATATYPE |
                                                       UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                       .datatype = ucp_dt_make_contig(sizeof(one)),
                                       .reply_buffer = &contact->fetched};
    const ucp_tag_t shift = below(256);

    contact->operation = (enum operation)below(OPERATIONS);
    contact->length = 1 + below(LARGEST >> below(19));
    contact->deadline = now() + HANG_SECONDS;
    if (contact->operation == SEND)
        return ucp_tag_send_nbx(contact->ep, exposed->pattern + shift, contact->length,
                                contact->length << 8 | shift, &as_request);
    if (contact->operation == GET)
        return ucp_get_nbx(contact->ep, memset(contact->buffer, 0xff, contact->length),
                           contact->length, contact->base + offsetof(struct exposed, pattern),
                           contact->key, &as_request);
    return ucp_atomic_op_nbx(contact->ep, UCP_ATOMIC_OP_ADD, &one, 1,
                             contact->base + self * sizeof(one), contact->key, &fetch);
}

static void collect(struct contact *contact, unsigned self)
{
    const ucs_status_t status = UCS_PTR_IS_PTR(contact->request)
                                    ? ucp_request_check_status(contact->request)
                                    : UCS_PTR_STATUS(contact->request);

    if (status == UCS_INPROGRESS)
        return check(now() < contact->deadline, "an operation to end");
    if (UCS_PTR_IS_PTR(contact->request))
        ucp_request_free(contact->request);
    contact->request = NULL;
    if (status != UCS_OK) {
        contact->failed = true;
        return;
    }
    seats[self].operations++;
    if (contact->operation == GET)
        check(!memcmp(contact->buffer, exposed->pattern, contact->length), "the data of a get");
    if (contact->operation != ADD)
        return;
    /* A member that has died may have left an addition on its way to the same counter. */
    check(!contact->has_count || contact->fetched == contact->count + 1 || self >= SURVIVORS,
          "each addition once");
    contact->count = contact->fetched;
    contact->has_count = true;
}

static void tend(unsigned self, unsigned other, bool is_due)
{
    struct contact *contact = &contacts[other];

    if (contact->request)
        collect(contact, self);
    check(!contact->failed || MAX(self, other) >= SURVIVORS || seats[other].dismissed,
          "the survivors to stay connected");
    if (contact->request)
        return;
    if (contact->ep && (contact->failed || (MAX(self, other) >= SURVIVORS && below(2000) == 0))) {
        seats[self].losses += contact->failed;
        hang_up(contact);
    }
    if (is_due && !contact->ep)
        dial(contact, &seats[other]);
    if (is_due && contact->ep)
        contact->request = post(contact, self);
}

/* A receive fails if its sender dies in the middle. */
static bool empty(struct inbox *inbox)
{
    ucp_tag_recv_info_t info;
    const ucs_status_t status =
        inbox->request ? ucp_tag_recv_request_test(inbox->request, &info) : UCS_ERR_NO_MESSAGE;

    if (status == UCS_INPROGRESS)
        return false;
    check(status != UCS_OK ||
              (info.length == info.sender_tag >> 8 &&
               !memcmp(inbox->buffer, exposed->pattern + (uint8_t)info.sender_tag, info.length)),
          "the data of a message");
    if (inbox->request)
        ucp_request_free(inbox->request);
    inbox->request = ucp_tag_recv_nbx(worker, inbox->buffer, LARGEST, 0, 0, &as_request);
    check(UCS_PTR_IS_PTR(inbox->request), "a receive");
    return true;
}

static size_t count_entries(const char *path)
{
    DIR *directory = opendir(path);
    size_t count = 0;

    check(directory, path);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static size_t resident_kib(void)
{
    FILE *file = fopen("/proc/self/statm", "r");
    char line[128];

    check(file && fgets(line, sizeof(line), file), "/proc/self/statm");
    fclose(file);
    return strtoul(strchr(line, ' '), NULL, 10) * (size_t)getpagesize() / 1024;
}

static void measure(size_t least[MEASURES])
{
    const struct mallinfo2 heap = mallinfo2();
    const size_t values[MEASURES] = {heap.uordblks, heap.hblkhd, resident_kib(),
                                     count_entries("/proc/self/map_files"),
                                     count_entries("/proc/self/fd")};

    for (unsigned i = 0; i < MEASURES; i++)
        least[i] = least[i] ? MIN(least[i], values[i]) : values[i];
}

static ucp_context_h join(struct seat *seat)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 |
                                             UCP_FEATURE_WAKEUP};
    static struct exposed memory;
    const ucp_mem_map_params_t region = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                         .address = &memory,
                                         .length = sizeof(memory)};
    size_t address_size = 0, key_size = 0;
    ucp_context_h context = NULL;
    ucp_address_t *address = NULL;
    ucp_mem_h memh;
    void *key = NULL;

    exposed = &memory;
    for (size_t i = 0; i < sizeof(memory.pattern); i++)
        memory.pattern[i] = (uint8_t)i;
    check(ucp_init(&params, NULL, &context) == UCS_OK &&
              ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK &&
              ucp_worker_get_address(worker, &address, &address_size) == UCS_OK &&
              ucp_mem_map(context, &region, &memh) == UCS_OK &&
              ucp_rkey_pack(context, memh, &key, &key_size) == UCS_OK,
          "to start");
    seat->edition |= 1;
    seat->card.base = (uintptr_t)exposed;
    memcpy(seat->card.address, address, address_size);
    memcpy(seat->card.key, key, key_size);
    seat->edition++;
    ucp_worker_release_address(worker, address);
    ucp_rkey_buffer_release(key);
    return context;
}

static void be_member(unsigned self)
{
    struct seat *seat = &seats[self];
    ucp_context_h context = join(seat);
    struct pollfd events = {.events = POLLIN};

    check(ucp_worker_get_efd(worker, &events.fd) == UCS_OK, "an event descriptor");
    /* So that touching them later does not count as growth. */
    memset(contacts, 0, sizeof(contacts));
    memset(inboxes, 0, sizeof(inboxes));
    for (double due = 0; !seat->dismissed;) {
        const double time = now();
        const enum census census = seat->census;
        const bool is_due = time >= due;
        bool busy = ucp_worker_progress(worker);

        for (unsigned i = 0; i < RECEIVES; i++)
            busy |= empty(&inboxes[i]);
        for (unsigned other = 0; other < MEMBERS; other++)
            if (other != self)
                tend(self, other, is_due && below(3) == 0);
        if (is_due && census)
            measure(seat->least[census]);
        if (is_due)
            due = time + PACE_MS * 1e-3;
        if (!busy && ucp_worker_arm(worker) == UCS_OK)
            poll(&events, 1, PACE_MS);
    }
    /* Some leave without a word. */
    if (below(2)) {
        ucp_worker_destroy(worker);
        ucp_cleanup(context);
    }
}

/* The supervisor */

static pid_t launch(unsigned seat)
{
    static const char *const choices[] = {"shm,tcp,udp", "shm", "tcp", "udp"};
    const char *transports = choices[seat < SURVIVORS ? 0 : below(4)];
    const char *copies = seat < SURVIVORS || below(2) ? "y" : "n";
    const long seed = lrand48();

    seats[seat].dismissed = false;

    const pid_t pid = fork();

    check(pid >= 0, "a process");
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    srand48(seed);
    setenv("UCX_TLS", transports, 1);
    setenv("WEFT_SHM_CMA", copies, 1);
    be_member(seat);
    exit(EXIT_SUCCESS);
}

static void await_end(pid_t pid, bool killed)
{
    int status = 0;

    /* The alarm ends us, and with us every member. */
    alarm(HANG_SECONDS);
    waitpid(pid, &status, 0);
    alarm(0);
    if (killed ? !WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL : status != 0)
        errx(EXIT_FAILURE, "after %.1f s, member %d was %s but ended with status %#x",
             now() - start, pid, killed ? "killed" : "dismissed", status);
}

/* Returns whether it has ended. */
static bool disturb(unsigned seat, pid_t pid)
{
    const size_t fate = below(8);

    if (fate < 2) {
        kill(pid, SIGSTOP);
        usleep(below(200000));
    }
    if (fate == 0) {
        kill(pid, SIGCONT);
        return false;
    }
    if (fate == 7)
        seats[seat].dismissed = true;
    else
        kill(pid, SIGKILL);
    await_end(pid, fate != 7);
    return true;
}

static bool survivors_have_been_tried(void)
{
    for (unsigned i = 0; i < SURVIVORS; i++)
        if (!seats[i].operations || !seats[i].losses)
            return false;
    return true;
}

/* On a slow machine, a short run goes on until it has shown something. */
static void disturb_until(pid_t pids[MEMBERS], double end, unsigned *restarts)
{
    for (unsigned i = SURVIVORS; i < MEMBERS; i++)
        pids[i] = launch(i);
    while (now() < end || !survivors_have_been_tried()) {
        const unsigned victim = SURVIVORS + (unsigned)below(MEMBERS - SURVIVORS);

        check(now() < end + HANG_SECONDS, "each survivor to work, and to lose a peer");
        usleep(below(200000));
        if (disturb(victim, pids[victim])) {
            usleep(below(20000));
            pids[victim] = launch(victim);
            ++*restarts;
        }
        for (unsigned i = 0; i < SURVIVORS; i++)
            check(waitpid(pids[i], NULL, WNOHANG) == 0, "the survivors to survive");
    }
    for (unsigned i = SURVIVORS; i < MEMBERS; i++) {
        kill(pids[i], SIGKILL);
        await_end(pids[i], true);
        seats[i].edition |= 1;
    }
}

/* A short run has not warmed up, so it only shows that nothing hangs or goes wrong. */
static bool is_measured(void)
{
    return duration >= 60;
}

static void take_census(enum census census)
{
    for (unsigned i = 0; i < SURVIVORS; i++)
        seats[i].census = census;
    sleep(is_measured() ? 4 : 0);
    for (unsigned i = 0; i < SURVIVORS; i++)
        seats[i].census = NO_CENSUS;
}

static bool report(unsigned index)
{
    const struct seat *seat = &seats[index];
    bool sound = true;

    printf("survivor %u: %lu operations, %lu lost endpoints\n", index, seat->operations,
           seat->losses);
    for (unsigned i = 0; i < MEASURES && is_measured(); i++) {
        const size_t early = seat->least[EARLY][i], late = seat->least[LATE][i];
        const bool flat = late && late <= early + measures[i].slack;

        printf("  %-12s %8zu early %8zu late%s\n", measures[i].name, early, late,
               flat ? "" : "  GROWS");
        sound &= flat;
    }
    return sound;
}

int main(int argc, char **argv)
{
    pid_t pids[MEMBERS];
    unsigned restarts = 0;
    bool sound = true;

    duration = argc > 1 ? strtod(argv[1], NULL) : duration;
    srand48(argc > 2 ? strtol(argv[2], NULL, 10) : 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("UCX_LOG_LEVEL", "fatal", 0);
    /* Keeps the few buffers that transports cache from hiding a slow leak. */
    mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK);
    mallopt(M_TOP_PAD, 0);
    start = now();
    seats = mmap(NULL, MEMBERS * sizeof(*seats), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                 -1, 0);
    check(seats != MAP_FAILED, "shared memory");
    for (unsigned i = 0; i < SURVIVORS; i++)
        pids[i] = launch(i);
    disturb_until(pids, start + duration / 5, &restarts);
    take_census(EARLY);
    disturb_until(pids, start + duration, &restarts);
    take_census(LATE);
    for (unsigned i = 0; i < SURVIVORS; i++)
        seats[i].dismissed = true;
    for (unsigned i = 0; i < SURVIVORS; i++)
        await_end(pids[i], false);
    printf("%u restarts in %.0f s\n", restarts, duration);
    for (unsigned i = 0; i < SURVIVORS; i++)
        sound &= report(i);
    return !sound;
}
