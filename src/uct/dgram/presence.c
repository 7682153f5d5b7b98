#include "uct/dgram/presence.h"

#include "ucs/process.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

static socklen_t name_of(uint32_t instance, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 +
           snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "weft-dgram-%08x", instance);
}

static int open_socket(void)
{
    return ucs_own_fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static void hear_knock(struct ucs_watch *watch, uint32_t events)
{
    (void)events;
    recv(watch->fd, NULL, 0, 0);
}

void uct_dgram_presence_open(struct ucs_watch *watch, struct ucs_poller *poller,
                             struct uct_dgram_identity *identity)
{
    struct sockaddr_un name;
    struct stat network;

    *identity = (struct uct_dgram_identity){.instance = (uint32_t)ucs_random()};
    *watch = (struct ucs_watch){.fd = open_socket(), .ready = hear_knock};

    const socklen_t length = name_of(identity->instance, &name);

    if (bind(watch->fd, (struct sockaddr *)&name, length) == 0 &&
        stat("/proc/thread-self/ns/net", &network) == 0 &&
        ucs_poller_watch(poller, watch, EPOLLIN) == UCS_OK)
        identity->place = ucs_host_id() ^ network.st_ino;
    else
        ucs_poller_drop(poller, watch);
}

/* A peer that runs reads its knocks, and the kernel tells the sender whether one is still unread.
 */
enum uct_dgram_presence uct_dgram_presence_check(struct uct_dgram_link *link, bool suspect)
{
    struct sockaddr_un name;
    const socklen_t length = name_of(link->peer.instance, &name);
    const int fd = open_socket();
    int unread;

    if (connect(fd, (struct sockaddr *)&name, length) != 0) {
        ucs_close_fd(fd);
        return errno == ECONNREFUSED ? UCT_DGRAM_GONE : UCT_DGRAM_PRESENT;
    }

    const bool knocked = suspect && link->knock_fd >= 0;
    const bool heard = knocked && ioctl(link->knock_fd, SIOCOUTQ, &unread) == 0 && unread == 0;

    if (!knocked || heard) {
        ucs_close_fd(link->knock_fd);
        link->knock_fd = suspect && send(fd, "?", 1, MSG_NOSIGNAL) == 1 ? fd : -1;
    }
    if (link->knock_fd != fd)
        ucs_close_fd(fd);
    return heard ? UCT_DGRAM_RUNNING : UCT_DGRAM_PRESENT;
}

int uct_dgram_enrol(uint32_t instance)
{
    const struct flock entry = {.l_type = F_RDLCK, .l_start = instance, .l_len = 1};
    const int roll = ucs_own_fd(open("/proc/thread-self/ns/time", O_RDONLY | O_CLOEXEC));

    if (fcntl(roll, F_OFD_SETLK, &entry) == 0)
        return roll;
    ucs_close_fd(roll);
    return -1;
}

bool uct_dgram_on_roll(int roll, uint32_t instance)
{
    struct flock entry = {.l_type = F_WRLCK, .l_start = instance, .l_len = 1};

    return fcntl(roll, F_OFD_GETLK, &entry) == 0 && entry.l_type != F_UNLCK;
}
