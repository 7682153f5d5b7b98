/* What passes between the preloaded library and the engine.  */
#ifndef WEFT_SIM_WIRE_H
#define WEFT_SIM_WIRE_H

#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

#define SIM_DEVICE_PREFIX "/dev/infiniband/uverbs"

enum {
    SIM_DEVICE_MAJOR = 231,
    SIM_DEVICE_MINOR = 192,
    SIM_REPLY_MAX = 12 << 10
};

enum sim_request_type {
    SIM_OPEN, /* answered with the file that holds all doorbell pages */
    SIM_CLOSE,
    SIM_IOCTL,    /* address: the ioctl's argument */
    SIM_HEAP_CUT, /* address, length: what the heap has given back */
};

struct sim_request {
    uint64_t type;
    uint64_t address;
    uint64_t length;
};

/* The caller stores an ioctl's outputs itself, so that memcheck sees them initialized. */
struct sim_output {
    uint64_t address;
    uint64_t length; /* of the bytes that follow */
};

struct sim_reply {
    int32_t error;
    uint32_t length;     /* of the outputs */
    uint64_t fd_address; /* where to store the number of the descriptor that comes along */
    uint8_t outputs[SIM_REPLY_MAX];
};

union sim_rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

/* Sends a message, and a descriptor unless it is -1. */
static inline ssize_t sim_send(int socket, void *data, size_t length, int fd)
{
    struct iovec part = {data, length};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    union sim_rights rights = {.bytes = {0}};
    ssize_t sent;

    if (fd >= 0) {
        rights.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(rights.bytes + CMSG_LEN(0), &fd, sizeof(fd));
        message.msg_control = &rights;
        message.msg_controllen = sizeof(rights);
    }
    do
        sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    return sent;
}

/* Receives a message. *fd is -1 if no descriptor came with it. */
static inline ssize_t sim_receive(int socket, void *data, size_t length, int *fd)
{
    struct iovec part = {data, length};
    union sim_rights rights = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof(rights)};
    ssize_t received;

    do
        received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    while (received < 0 && errno == EINTR);
    *fd = -1;
    if (received > 0 && message.msg_controllen >= CMSG_LEN(sizeof(*fd)))
        memcpy(fd, rights.bytes + CMSG_LEN(0), sizeof(*fd));
    return received;
}

#endif
