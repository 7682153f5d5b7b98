/*
 * A beacon is a lock on a range of the poller's descriptor. Linux gives all epoll descriptors one
 * inode, so the lock is seen from every container. Its start names the worker, and its length
 * counts the pulses. The kernel searches such locks one by one, so a socket's name serves those who
 * share our network namespace. Nothing is sent through it.
 */
#include "ucs/beacon.h"

#include "ucs/list.h"
#include "ucs/process.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

enum {
    PULSE_WRAP = 4096,
    PULSES_TO_ANSWER = 4 /* the first may come as the peer is continued */
};

/* Four of these outlast the longest gap between a transport's retries. */
#define SHORTEST_PULSE (200 * UCS_MILLISECOND)

static struct sockaddr_un name_of(uint64_t uid)
{
    static const char prefix[] = "\0weft-beacon";
    struct sockaddr_un name = {.sun_family = AF_UNIX};

    memcpy(mempcpy(name.sun_path, prefix, sizeof(prefix)), &uid, sizeof(uid));
    return name;
}

/* The uids of a context are consecutive, so they are scattered. */
static off_t start_of(const struct ucs_beacon *own, uint64_t uid)
{
    return (off_t)((uid ^ own->place) * 0x9e3779b97f4a7c15 >> 2);
}

static bool set_lock(const struct ucs_beacon *beacon, short type, off_t offset, off_t length)
{
    const struct flock lock = {
        .l_type = type, .l_start = start_of(beacon, beacon->uid) + offset, .l_len = length};

    return fcntl(beacon->poller->fd, F_OFD_SETLK, &lock) == 0;
}

/* The length of another worker's lock: 0 if it has none, and -1 if the kernel will not say. */
static off_t read_lock(const struct ucs_beacon *own, uint64_t uid)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = start_of(own, uid), .l_len = 1};

    if (own->locked && fcntl(own->poller->fd, F_OFD_GETLK, &lock) != 0)
        return -1;
    return lock.l_type == F_RDLCK ? lock.l_len : 0;
}

static int open_socket(uint64_t uid)
{
    const int fd = ucs_own_fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const struct sockaddr_un name = name_of(uid);

    if (shutdown(fd, SHUT_RD) == 0 && bind(fd, (const struct sockaddr *)&name, sizeof(name)) == 0)
        return fd;
    ucs_close_fd(fd);
    return -1;
}

void ucs_beacon_light(struct ucs_beacon *beacon, uint64_t uid, const struct ucs_config *config,
                      struct ucs_poller *poller)
{
    const uint64_t mask = (1ULL << 8 * UCS_PLACE_SIZE) - 1;
    struct stat file;

    *beacon = (struct ucs_beacon){.uid = uid,
                                  .config = config,
                                  .poller = poller,
                                  .socket = open_socket(uid),
                                  .timer.watch.fd = -1};
    if (fstat(poller->fd, &file) == 0) {
        beacon->place = (ucs_host_id() ^ file.st_ino) & mask;
        beacon->locked = set_lock(beacon, F_RDLCK, 0, 1);
    }
    if (!beacon->locked)
        beacon->place = ucs_random() & mask;
}

static void pulse(struct ucs_timer *timer)
{
    struct ucs_beacon *beacon = ucs_container_of(timer, struct ucs_beacon, timer);
    const off_t length = ++beacon->pulses % PULSE_WRAP + 1;

    if (length > 1)
        set_lock(beacon, F_RDLCK, 0, length);
    else
        set_lock(beacon, F_UNLCK, 1, PULSE_WRAP);
    ucs_timer_start(timer, ucs_now() + MAX(beacon->config->peer_timeout / 16, SHORTEST_PULSE));
}

ucs_status_t ucs_beacon_start_pulse(struct ucs_beacon *beacon)
{
    if (!beacon->locked || beacon->timer.watch.fd >= 0)
        return UCS_OK;

    const ucs_status_t status = ucs_timer_open(&beacon->timer, beacon->poller, pulse);

    if (status == UCS_OK)
        pulse(&beacon->timer);
    return status;
}

void ucs_beacon_release(struct ucs_beacon *beacon)
{
    if (!beacon->poller)
        return;
    ucs_close_fd(beacon->socket);
    ucs_poller_drop(beacon->poller, &beacon->timer.watch);
}

enum ucs_light ucs_beacon_look(const struct ucs_beacon *own, uint64_t uid)
{
    const struct sockaddr_un name = name_of(uid);

    if (uid == own->uid ||
        sendto(own->socket, "", 0, MSG_NOSIGNAL, (const struct sockaddr *)&name, sizeof(name)) ==
            0 ||
        errno == EPIPE)
        return UCS_LIGHT_ON;
    if (errno != ECONNREFUSED && !own->locked)
        return UCS_LIGHT_UNKNOWN;

    const off_t length = read_lock(own, uid);

    return length < 0 ? UCS_LIGHT_UNKNOWN : length ? UCS_LIGHT_ON : UCS_LIGHT_OUT;
}

bool ucs_beacon_is_still(const struct ucs_beacon *own, uint64_t uid, uint32_t *vigil)
{
    const off_t length = read_lock(own, uid);

    if (length <= 0)
        return false;
    if (!*vigil)
        *vigil = (uint32_t)length;
    return ((uint32_t)length - *vigil) % PULSE_WRAP < PULSES_TO_ANSWER;
}
