/*
 * Gets from the file behind a peer's mapping. That saves faulting its pages in, pinning each, and
 * unmapping them, which together cost about as much as the copy.
 */
#include "uct/shm/shm.h"

#include "ucs/log.h"
#include "ucs/process.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

void shm_name_file(struct shm_key *key, const struct uct_file *file)
{
    struct stat status;

    if (fstat(file->fd, &status) != 0)
        return;
    key->file_start = file->start;
    key->file = (uint32_t)file->fd + 1;
    key->inode = (uint32_t)status.st_ino;
}

void shm_close_file(struct shm_link *link)
{
    if (link->file.key)
        ucs_close_fd(link->file.fd);
    link->file.key = 0;
}

ucs_status_t shm_read_file(struct shm_link *link, const struct shm_key *key, struct iovec here,
                           uint64_t there)
{
    struct stat status;

    if (link->file.key != key->id) {
        shm_close_file(link);
        link->file.key = key->id;
        link->file.fd =
            ucs_open_peer_file(link->pid, (int)(key->file - 1), key->inode, O_RDONLY, &status);
    }

    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(link->file.fd, here.iov_base, here.iov_len, (off_t)(there - key->file_start)));

    /* A peer that has disconnected may have changed the file meanwhile. */
    if (link->theirs->closed)
        return UCS_ERR_CONNECTION_RESET;
    if (count < 0)
        return UCS_ERR_NO_PROGRESS;
    if ((size_t)count < here.iov_len)
        return ucs_fail(UCS_ERR_IO_ERROR, "a peer's file ends before the part that it is sending");
    link->record->file_bytes += here.iov_len;
    return UCS_OK;
}
