/*
 * Setting links up and taking them down. The dialler makes the segment and passes its descriptor,
 * so no file or /proc entry is needed, and it can send before the other side has noticed.
 */
#include "uct/shm/shm.h"

#include "ucs/log.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    LARGE_RINGS = 16, /* links before the rings get smaller, as memory grows with their square */
    CALLERS_MAX = 64,
};

#define RETRY (50 * UCS_MILLISECOND)

struct caller {
    struct ucs_watch watch;
    struct ucs_list list;
    struct shm_iface *shm;
};

union descriptor_message {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

#define FIELD(member, name, type) UCS_FIELD(struct shm_link_record, member, name, type)
static const struct ucs_field fields[] = {
    FIELD(ring_size, "ring_size", NUMBER),
    FIELD(ring_full, "ring_full", NUMBER),
    FIELD(wakeups_sent, "wakeups_sent", NUMBER),
    FIELD(distance, "distance_ns", NUMBER),
    FIELD(outstanding, "outstanding", NUMBER),
    FIELD(direct_copy, "cma/state", TEXT),
    FIELD(copies, "cma/calls", NUMBER),
    FIELD(copied_bytes, "cma/bytes", NUMBER),
    FIELD(copies_for_peer, "cma/calls_for_peer", NUMBER),
    FIELD(copied_bytes_for_peer, "cma/bytes_for_peer", NUMBER),
    FIELD(file_bytes, "cma/bytes_from_files", NUMBER),
    {0}};
static const struct ucs_schema schema = {"shm", sizeof(struct shm_link_record), fields};

static size_t segment_size(size_t ring_size)
{
    return sizeof(struct shm_segment) + 2 * ring_size;
}

/* Gives the length of the address, or 0 if the directory is not set or its name is too long. */
static socklen_t name_socket(struct sockaddr_un *address, const struct shm_iface *shm, uint64_t uid,
                             bool in_directory)
{
    const struct ucs_config *config = shm->iface.host->config;
    const uint64_t host = ucs_container_of(shm->iface.device, struct shm_device, device)->host;
    const size_t size = sizeof(address->sun_path);

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};

    const size_t length =
        (size_t)snprintf(address->sun_path, size, "%s/weft-%08" PRIx32 "-%016" PRIx64,
                         in_directory ? config->shm_directory : "", (uint32_t)host, uid);

    if (!in_directory)
        address->sun_path[0] = '\0';
    else if (!*config->shm_directory || length >= size)
        return 0;
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
}

static int open_socket(void)
{
    return ucs_own_fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/* Links */

/* A byte of 0 wakes us; any other is the reason for a refusal. */
static void on_socket(struct ucs_watch *watch, uint32_t events)
{
    struct shm_link *link = ucs_container_of(watch, struct shm_link, watch);
    int8_t byte = 0;
    const ssize_t got = recv(watch->fd, &byte, 1, 0);

    (void)events;
    if (byte < 0 && byte >= UCS_ERR_LAST)
        link->reason = (ucs_status_t)byte;
    /* A reset only says that our own bytes went unread; what the peer wrote still follows. */
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR && errno != ECONNRESET)) {
        link->hung_up = true;
        ucs_poller_watch(link->link.iface->host->poller, watch, 0);
    }
    shm_warm(link);
}

static struct shm_link *new_link(struct shm_iface *shm, int segment_fd, size_t ring_size,
                                 const struct uct_dial *dial)
{
    struct shm_link *link =
        aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(*link), UCS_CACHE_LINE));
    struct shm_segment *segment = link ? mmap(NULL, segment_size(ring_size), PROT_READ | PROT_WRITE,
                                              MAP_SHARED, segment_fd, 0)
                                       : MAP_FAILED;
    const uint32_t side = !dial;

    if (segment == MAP_FAILED) {
        free(link);
        return NULL;
    }
    /* A forked child could otherwise write into its parent's ring. */
    madvise(segment, segment_size(ring_size), MADV_DONTFORK);
    *link = (struct shm_link){.mask = ring_size - 1,
                              .ours = &segment->sides[side],
                              .theirs = &segment->sides[!side],
                              .segment = segment,
                              .side = side,
                              .has_shuttle = !side,
                              .out = segment->rings + side * ring_size,
                              .in = segment->rings + !side * ring_size,
                              .their_tray_start = UINT64_MAX,
                              .watch = {.fd = -1, .ready = on_socket}};
    uct_link_init(&link->link, &shm->iface, dial);
    link->link.max_message = ring_size / 4;
    link->link.max_lone = ring_size;
    link->link.ready = true;
    ucs_list_append(&shm->hot, &link->list);
    shm->links++;
    shm->is_calm = false;
    shm->iface.active = true;
    return link;
}

static bool start_link(struct shm_link *link, int socket_fd)
{
    link->watch.fd = socket_fd;
    link->record = ucs_publish(&schema, link->link.record, "%d", socket_fd);
    if (!link->record) {
        errno = ENOMEM;
        return false;
    }
    link->record->ring_size = link->mask + 1;
    shm_copy_init(link);
    return ucs_poller_watch(link->link.iface->host->poller, &link->watch, EPOLLIN) == UCS_OK;
}

void shm_disconnect(struct uct_link *base, ucs_status_t status)
{
    struct shm_link *link = shm_link_of(base);
    struct shm_iface *shm = shm_iface_of(base->iface);

    link->ours->closed = true;
    shm_stop_sending(link);
    shm_copy_abort(link, status);
    ucs_poller_drop(shm->iface.host->poller, &link->watch);
    shm->cold_links -= ucs_list_empty(&link->list);
    ucs_list_remove(&link->list);
    shm->iface.active = --shm->links;
    munmap(link->segment, segment_size(link->mask + 1));
    ucs_unpublish(link->record);
    free(link);
}

/* Dialling */

static int connect_socket(const struct shm_iface *shm, uint64_t uid)
{
    const int fd = open_socket();
    struct sockaddr_un address;

    for (int in_directory = 0; fd >= 0 && in_directory < 2; in_directory++) {
        const socklen_t length = name_socket(&address, shm, uid, in_directory);

        if (length && connect(fd, (struct sockaddr *)&address, length) == 0)
            return fd;
    }
    ucs_close_fd(fd);
    return -1;
}

static bool send_request(int socket_fd, int segment_fd, struct shm_request *request)
{
    union descriptor_message control = {.space = {0}};
    const struct msghdr message = {.msg_iov = &(struct iovec){request, sizeof(*request)},
                                   .msg_iovlen = 1,
                                   .msg_control = &control,
                                   .msg_controllen = sizeof(control)};

    control.header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &segment_fd, sizeof(int));
    return sendmsg(socket_fd, &message, MSG_NOSIGNAL) == sizeof(*request);
}

ucs_status_t shm_connect(struct uct_iface *iface, const struct uct_dial *dial,
                         struct uct_link **result, char reason[UCT_REASON_MAX])
{
    struct shm_iface *shm = shm_iface_of(iface);
    struct shm_request request = {.magic = SHM_MAGIC,
                                  .ring_size =
                                      shm->links < LARGE_RINGS ? SHM_LARGE_RING : SHM_SMALL_RING,
                                  .may_sleep = iface->host->may_sleep};
    const int socket_fd = connect_socket(shm, dial->uid);
    const int segment_fd =
        socket_fd < 0 ? -1 : ucs_sealed_file("weft-shm", segment_size(request.ring_size));
    struct shm_link *link =
        segment_fd < 0 ? NULL : new_link(shm, segment_fd, request.ring_size, dial);

    memcpy(request.hello, dial->hello, sizeof(request.hello));

    const bool started =
        link && start_link(link, socket_fd) && send_request(socket_fd, segment_fd, &request);
    const int error = errno;

    ucs_close_fd(segment_fd);
    if (started) {
        link->peer_may_sleep = ((const struct shm_address *)dial->address)->may_sleep;
        *result = &link->link;
        return UCS_OK;
    }
    if (link)
        shm_disconnect(&link->link, UCS_OK);
    else
        ucs_close_fd(socket_fd);
    snprintf(reason, UCT_REASON_MAX, "%s",
             error == ECONNREFUSED || error == ENOENT ? "no such worker is running here"
                                                      : strerrordesc_np(error));
    return ucs_errno_status(error);
}

/* Accepting */

static void drop_caller(struct caller *caller)
{
    ucs_poller_drop(caller->shm->iface.host->poller, &caller->watch);
    ucs_list_remove(&caller->list);
    free(caller);
}

/* For want of descriptors or memory: the connection waits, and must not wake us meanwhile. */
static void retry_later(struct shm_iface *shm, struct ucs_watch *watch)
{
    if (!shm->is_short)
        ucs_warn("cannot accept a peer over shm for now: %m. Check ulimit -n and free memory.");
    shm->is_short = true;
    ucs_poller_watch(shm->iface.host->poller, watch, 0);
    ucs_timer_start(&shm->timer, ucs_now() + RETRY);
}

static bool is_sound(const struct shm_request *request, int segment_fd)
{
    const int seals = fcntl(segment_fd, F_GET_SEALS);
    struct stat file;

    return request->magic == SHM_MAGIC &&
           (request->ring_size == SHM_SMALL_RING || request->ring_size == SHM_LARGE_RING) &&
           seals > 0 && seals & F_SEAL_SHRINK && fstat(segment_fd, &file) == 0 &&
           (size_t)file.st_size == segment_size(request->ring_size);
}

static void admit(struct caller *caller, struct shm_link *link, const struct shm_request *request)
{
    struct uct_host *host = caller->shm->iface.host;
    const int fd = caller->watch.fd;

    ucs_poller_watch(host->poller, &caller->watch, 0);
    caller->watch.fd = -1;
    link->watch.fd = fd;
    link->peer_may_sleep = request->may_sleep;

    const ucs_status_t status = host->accept(&link->link, request->hello);

    if (status != UCS_OK) {
        send(fd, &status, 1, MSG_NOSIGNAL);
        shm_disconnect(&link->link, status);
    } else if (!start_link(link, fd)) {
        shm_fail(link, UCS_ERR_NO_MEMORY, "this process is out of memory");
    }
}

static void on_request(struct ucs_watch *watch, uint32_t events)
{
    struct caller *caller = ucs_container_of(watch, struct caller, watch);
    union descriptor_message control = {.space = {0}};
    struct shm_request request;
    struct msghdr message = {.msg_iov = &(struct iovec){&request, sizeof(request)},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    /* Only a look: the segment may hold messages already, and is lost if we cannot take it. */
    const ssize_t got = recvmsg(watch->fd, &message, MSG_PEEK | MSG_CMSG_CLOEXEC);
    struct shm_link *link = NULL;
    int segment_fd = -1;

    (void)events;
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (got >= 0 && control.header.cmsg_len == CMSG_LEN(sizeof(int)) &&
        control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&segment_fd, CMSG_DATA(&control.header), sizeof(int));

    const bool whole = got == sizeof(request);
    const bool sound = whole && segment_fd >= 0 && is_sound(&request, segment_fd);

    errno = EMFILE;
    if (sound)
        link = new_link(caller->shm, segment_fd, request.ring_size, NULL);
    if (segment_fd >= 0)
        close(segment_fd);
    if (link) {
        recv(watch->fd, NULL, 0, 0);
        caller->shm->is_short = false;
        admit(caller, link, &request);
    } else if (sound ? errno == ENOMEM
                     : whole && segment_fd < 0 && message.msg_flags & MSG_CTRUNC) {
        return retry_later(caller->shm, watch);
    }
    drop_caller(caller);
}

static struct caller *caller_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct caller, list);
}

/* A real dialler sends its request at once, so among many silent callers the oldest is not one. */
static void limit_callers(struct shm_iface *shm)
{
    unsigned count = 0;

    ucs_list_for_each (node, &shm->callers)
        if (caller_of(node)->watch.events && ++count > CALLERS_MAX)
            drop_caller(caller_of(node));
}

static void on_caller(struct ucs_watch *watch, uint32_t events)
{
    struct shm_iface *shm = ucs_container_of(watch, struct shm_listener, watch)->shm;
    struct caller *caller = malloc(sizeof(*caller));
    const int fd =
        caller ? ucs_own_fd(accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) : -1;

    (void)events;
    if (fd < 0) {
        if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
            retry_later(shm, watch);
        return free(caller);
    }
    *caller = (struct caller){.watch = {.fd = fd, .ready = on_request}, .shm = shm};
    ucs_list_prepend(&shm->callers, &caller->list);
    if (ucs_poller_watch(shm->iface.host->poller, &caller->watch, EPOLLIN) != UCS_OK)
        return retry_later(shm, &caller->watch);
    on_request(&caller->watch, 0);
    limit_callers(shm);
}

static void watch_again(struct shm_iface *shm, struct ucs_watch *watch)
{
    if (watch->fd >= 0 && ucs_poller_watch(shm->iface.host->poller, watch, EPOLLIN) != UCS_OK)
        retry_later(shm, watch);
}

/* It also expires just to have the rings looked at once more: see wake_reader in send.c. */
static void on_timer(struct ucs_timer *timer)
{
    struct shm_iface *shm = ucs_container_of(timer, struct shm_iface, timer);

    ucs_list_for_each (node, &shm->callers)
        watch_again(shm, &caller_of(node)->watch);
    for (size_t i = 0; i < ucs_count_of(shm->listeners); i++)
        watch_again(shm, &shm->listeners[i].watch);
}

static ucs_status_t open_listener(struct shm_iface *shm, bool in_directory)
{
    const struct uct_host *host = shm->iface.host;
    struct ucs_watch *watch = &shm->listeners[in_directory].watch;
    struct sockaddr_un address;
    const socklen_t length = name_socket(&address, shm, host->uid, in_directory);

    errno = ENAMETOOLONG;
    if (length && (watch->fd = open_socket()) >= 0 &&
        bind(watch->fd, (struct sockaddr *)&address, length) == 0 &&
        listen(watch->fd, INT_MAX) == 0)
        return ucs_poller_watch(host->poller, watch, EPOLLIN);
    if (in_directory)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "cannot make a socket in WEFT_SHM_DIR=%s: %m. Name a writable directory.",
                        host->config->shm_directory);
    return ucs_fail(ucs_errno_status(errno), "cannot listen for shm peers: %m. Check ulimit -n.");
}

/*
 * Removes the sockets of this host's killed processes. A living one refuses our type of socket with
 * EPROTOTYPE. The lock keeps us from finding one that is just being bound.
 */
static void clear_directory(const struct shm_iface *shm, DIR *directory)
{
    const int probe = ucs_own_fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    struct sockaddr_un address;

    for (const struct dirent *entry; probe >= 0 && (entry = readdir(directory));) {
        const char *dash = strrchr(entry->d_name, '-');
        const socklen_t length =
            dash ? name_socket(&address, shm, strtoull(dash + 1, NULL, 16), true) : 0;

        if (length && strcmp(basename(address.sun_path), entry->d_name) == 0 &&
            connect(probe, (struct sockaddr *)&address, length) != 0 && errno == ECONNREFUSED)
            unlink(address.sun_path);
    }
    ucs_close_fd(probe);
}

static ucs_status_t listen_in_directory(struct shm_iface *shm)
{
    DIR *directory = opendir(shm->iface.host->config->shm_directory);

    if (directory && flock(dirfd(directory), LOCK_EX | LOCK_NB) == 0)
        clear_directory(shm, directory);
    /* Not for ever, since its holder may have been stopped. */
    for (int i = 0; directory && i < 100 && flock(dirfd(directory), LOCK_SH | LOCK_NB) != 0; i++)
        usleep(1000);

    const ucs_status_t status = open_listener(shm, true);

    if (directory) {
        /* A child that was forked meanwhile shares the lock. */
        flock(dirfd(directory), LOCK_UN);
        closedir(directory);
    }
    return status;
}

ucs_status_t shm_listen(struct shm_iface *shm)
{
    ucs_list_init(&shm->callers);
    for (size_t i = 0; i < ucs_count_of(shm->listeners); i++)
        shm->listeners[i] = (struct shm_listener){{.fd = -1, .ready = on_caller}, shm};

    ucs_status_t status = ucs_timer_open(&shm->timer, shm->iface.host->poller, on_timer);

    if (status == UCS_OK)
        status = open_listener(shm, false);
    if (status == UCS_OK && *shm->iface.host->config->shm_directory)
        status = listen_in_directory(shm);
    return status;
}

void shm_stop_listening(struct shm_iface *shm)
{
    const struct uct_host *host = shm->iface.host;
    struct sockaddr_un address;

    if (name_socket(&address, shm, host->uid, true))
        unlink(address.sun_path);
    ucs_list_for_each (node, &shm->callers)
        drop_caller(caller_of(node));
    for (size_t i = 0; i < ucs_count_of(shm->listeners); i++)
        ucs_poller_drop(host->poller, &shm->listeners[i].watch);
    ucs_poller_drop(host->poller, &shm->timer.watch);
}
