/*
 * Gives a socket the pages of a payload instead of a copy: from its file, or through the iface's
 * one pipe. Whatever cannot go this way is copied, from the byte at which the socket stopped.
 */
#include "uct/tcp/tcp.h"

#include "ucs/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

/* All the pipes of a user share a quota, so ours is modest and does not outlast its use by much. */
#define PIPE_SIZE (512 << 10)
#define PIPE_LIFE (100 * UCS_MILLISECOND)

void tcp_pipe_close(struct tcp_pipe *pipe)
{
    ucs_close_fd(pipe->fds[0]);
    ucs_close_fd(pipe->fds[1]);
    *pipe = (struct tcp_pipe){.fds = {-1, -1}};
}

static bool open_pipe(struct tcp_iface *iface)
{
    int *fds = iface->pipe.fds;

    if (pipe2(fds, O_CLOEXEC | O_NONBLOCK) != 0)
        return false;
    fds[0] = ucs_own_fd(fds[0]);
    fds[1] = ucs_own_fd(fds[1]);
    tcp_wake_in(iface, PIPE_LIFE);
    return fds[0] >= 0 && fds[1] >= 0 && fcntl(fds[1], F_SETPIPE_SZ, PIPE_SIZE) >= 0;
}

void tcp_pipe_check(struct tcp_iface *iface)
{
    if (!iface->pipe.used)
        return tcp_pipe_close(&iface->pipe);
    iface->pipe.used = false;
    tcp_wake_in(iface, PIPE_LIFE);
}

/* Like splice, from the pipe, which is filled first if it is empty. */
static ssize_t move_memory(struct tcp_link *link, struct tcp_pipe *pipe, size_t left)
{
    const struct iovec rest = {(char *)link->out.lent + link->out.lent_length - left, left};
    const ssize_t held =
        pipe->held ? (ssize_t)pipe->held : vmsplice(pipe->fds[1], &rest, 1, SPLICE_F_NONBLOCK);

    if (held <= 0)
        return 0;

    const ssize_t moved = splice(pipe->fds[0], NULL, link->watch.fd, NULL, (size_t)held,
                                 SPLICE_F_NONBLOCK | ((size_t)held < left ? SPLICE_F_MORE : 0));

    pipe->link = link;
    pipe->held = (size_t)(held - MAX(moved, 0));
    return moved;
}

static ssize_t move_file(const struct tcp_link *link, size_t left)
{
    off_t offset = uct_file_offset(link->out.file, link->out.lent + link->out.lent_length - left);

    return sendfile(link->watch.fd, link->out.file->fd, &offset, left);
}

/* Returns 0 once only the padding is left, or else an errno. A file needs no pipe. */
static int move_pages(struct tcp_link *link, struct tcp_pipe *pipe)
{
    struct tcp_output *out = &link->out;
    const size_t padding = tcp_padding(out->lent_length);

    while (out->lent_unsent > padding) {
        const size_t left = out->lent_unsent - padding;
        const ssize_t moved = pipe ? move_memory(link, pipe, left) : move_file(link, left);

        if (moved <= 0)
            return moved ? errno : EIO;
        tcp_count_write(link, (size_t)moved);
        link->record->spliced += (size_t)moved;
        out->lent_unsent -= (size_t)moved;
    }
    return 0;
}

/*
 * splice has no MSG_NOSIGNAL. A call that raises SIGPIPE may still report some bytes, but the next
 * then fails with EPIPE. One that is already pending could not be told from ours.
 */
static int move_pages_quietly(struct tcp_link *link, struct tcp_pipe *pipe)
{
    sigset_t broken, before, pending;

    sigemptyset(&broken);
    sigaddset(&broken, SIGPIPE);

    int error = pthread_sigmask(SIG_BLOCK, &broken, &before);

    if (error)
        return error;

    const bool was_blocked = sigismember(&before, SIGPIPE);

    if (was_blocked && (sigpending(&pending) != 0 || sigismember(&pending, SIGPIPE)))
        return EBUSY;
    error = move_pages(link, pipe);
    if (error == EPIPE)
        sigtimedwait(&broken, NULL, &(struct timespec){0});
    if (!was_blocked)
        pthread_sigmask(SIG_UNBLOCK, &broken, NULL);
    return error;
}

static int move_through_pipe(struct tcp_link *link)
{
    struct tcp_iface *iface = tcp_iface(link->super.iface);
    struct tcp_pipe *pipe = &iface->pipe;
    const int error = pipe->fds[0] >= 0 || open_pipe(iface) ? move_pages_quietly(link, pipe) : EIO;

    pipe->used = true;
    if (error && error != EAGAIN)
        tcp_pipe_close(pipe);
    return error;
}

bool tcp_splice(struct tcp_link *link)
{
    const struct tcp_pipe *pipe = &tcp_iface(link->super.iface)->pipe;
    const bool has_file = link->out.file;

    if (!has_file && pipe->held && pipe->link != link)
        return true;

    const int error = has_file ? move_pages_quietly(link, NULL) : move_through_pipe(link);

    if (error == EAGAIN)
        return false;
    /* The socket tells of its error only once. */
    if (error == EPIPE || error == ECONNRESET || error == ETIMEDOUT)
        link->error = error;
    if (error)
        link->out.splices = false;
    return !link->error;
}

void tcp_end_loans(struct tcp_loans *loans, size_t count, ucs_status_t status)
{
    for (; count; count--) {
        struct uct_completion *oldest = loans->list[0];

        memmove(loans->list, loans->list + 1, sizeof(loans->list) - sizeof(loans->list[0]));
        loans->count--;
        oldest->done(oldest, status);
    }
}

void tcp_return_pages(struct tcp_link *link)
{
    const struct tcp_frame frame = {.word = link->out.returns_owed, .kind = TCP_RETURN};

    link->out.returns_owed = 0;
    if (frame.word && !tcp_send_control(link, &frame, sizeof(frame)))
        link->out.returns_owed = (uint32_t)frame.word;
}
