#include "ucs/beacon.h"

#include "ucs/process.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/un.h>

static struct sockaddr_un name_of(uint64_t uid, const void *more, size_t length)
{
    static const char prefix[] = "\0weft-beacon";
    struct sockaddr_un name = {.sun_family = AF_UNIX};

    ucs_copy(mempcpy(mempcpy(name.sun_path, prefix, sizeof(prefix)), &uid, sizeof(uid)), more,
             length);
    return name;
}

int ucs_beacon_light(uint64_t uid, const void *more, size_t length)
{
    const int fd = ucs_own_fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const struct sockaddr_un name = name_of(uid, more, length);

    if (shutdown(fd, SHUT_RD) == 0 && bind(fd, (const struct sockaddr *)&name, sizeof(name)) == 0)
        return fd;
    ucs_close_fd(fd);
    return -1;
}

enum ucs_beacon ucs_beacon_look(int own, uint64_t uid, const void *more, size_t length)
{
    const struct sockaddr_un name = name_of(uid, more, length);

    if (sendto(own, "", 0, MSG_NOSIGNAL, (const struct sockaddr *)&name, sizeof(name)) == 0 ||
        errno == EPIPE)
        return UCS_BEACON_LIT;
    return errno == ECONNREFUSED ? UCS_BEACON_OUT : UCS_BEACON_UNKNOWN;
}
