/* The outgoing stream, kept until it is acknowledged. */
#include "uct/dgram/internal.h"

enum {
    /* Enough is taken beyond the window that an ack always finds whole trains to send. */
    BACKLOG = 256 << 10
};

/* A stretch of the stream: messages copied to `own`, or a buffer that the host has lent. */
struct uct_dgram_piece {
    struct uct_dgram_piece *next;
    struct ucs_pool *pool;
    uint64_t start;
    const char *data;
    size_t length; /* a lent one may lack its padding */
    size_t room;
    char own[];
};

struct uct_dgram_wait {
    struct uct_dgram_wait *next;
    uint64_t offset;
    struct uct_completion *completion;
};

static uint64_t end_of(const struct uct_dgram_piece *piece)
{
    return piece->start + ucs_align_up(piece->length, 8);
}

static struct uct_dgram_piece *new_piece(struct uct_dgram_link *link, size_t room)
{
    struct ucs_pool *pool =
        uct_dgram_pool(uct_dgram_of(link), sizeof(struct uct_dgram_piece) + room);
    struct uct_dgram_piece *piece = ucs_pool_get(pool);

    if (piece)
        *piece = (struct uct_dgram_piece){
            .pool = pool, .data = piece->own, .room = pool->object_size - sizeof(*piece)};
    return piece;
}

static void append_piece(struct uct_dgram_queue *queue, struct uct_dgram_piece *piece)
{
    piece->start = queue->queued;
    queue->queued = end_of(piece);
    *(queue->last ? &queue->last->next : &queue->first) = piece;
    queue->last = piece;
}

void *uct_dgram_reserve(struct uct_dgram_link *link, size_t length)
{
    struct uct_dgram_queue *queue = &link->queue;
    struct uct_dgram_piece *piece = queue->last;
    const size_t size = sizeof(struct uct_dgram_record) + ucs_align_up(length, 8);

    if (ucs_unlikely(link->state != UCT_DGRAM_OPEN || queue->queued - queue->sent >= BACKLOG))
        return NULL;
    if (!piece || piece->room < size) {
        /* Pieces grow while a link fills them, so a quiet link holds little. */
        piece =
            new_piece(link, MAX(size, piece && piece->data == piece->own ? 2 * piece->length : 0));
        if (!piece)
            return NULL;
        append_piece(queue, piece);
    }
    return piece->own + piece->length + sizeof(struct uct_dgram_record);
}

/* `length` bytes follow the record in the reserved room. */
static void append_record(struct uct_dgram_link *link, struct uct_dgram_record record,
                          size_t length)
{
    struct uct_dgram_piece *piece = link->queue.last;
    char *start = piece->own + piece->length;
    const size_t size = sizeof(record) + ucs_align_up(length, 8);

    memcpy(start, &record, sizeof(record));
    for (size_t padding = sizeof(record) + length; padding < size; padding++)
        start[padding] = 0;
    piece->length += size;
    piece->room -= size;
    link->queue.queued += size;
    link->counters->outstanding += sizeof(record) + ucs_align_up(record.length, 8);
    uct_dgram_wake(link);
}

void uct_dgram_commit(struct uct_dgram_link *link, unsigned type, uint64_t word, size_t length)
{
    append_record(link, (struct uct_dgram_record){word, (uint32_t)length, (uint16_t)type, false},
                  length);
}

static struct ucs_pool *wait_pool(const struct uct_dgram_link *link)
{
    return uct_dgram_pool(uct_dgram_of(link), sizeof(struct uct_dgram_wait));
}

static void append_wait(struct uct_dgram_queue *queue, struct uct_dgram_wait *wait,
                        struct uct_completion *completion)
{
    *wait = (struct uct_dgram_wait){.offset = queue->queued, .completion = completion};
    *(queue->last_wait ? &queue->last_wait->next : &queue->first_wait) = wait;
    queue->last_wait = wait;
    queue->urgent = queue->queued;
}

bool uct_dgram_lend(struct uct_dgram_link *link, unsigned type, uint64_t word, const void *data,
                    size_t length, struct uct_completion *completion)
{
    struct uct_dgram_wait *wait = uct_dgram_reserve(link, 0) ? ucs_pool_get(wait_pool(link)) : NULL;
    struct uct_dgram_piece *piece = wait ? new_piece(link, 0) : NULL;

    if (!piece) {
        if (wait)
            ucs_pool_put(wait_pool(link), wait);
        return false;
    }
    append_record(link, (struct uct_dgram_record){word, (uint32_t)length, (uint16_t)type, true}, 0);
    piece->data = data;
    piece->length = length;
    piece->room = 0;
    append_piece(&link->queue, piece);
    append_wait(&link->queue, wait, completion);
    return true;
}

ucs_status_t uct_dgram_flush(struct uct_dgram_link *link, struct uct_completion *completion)
{
    if (link->queue.acked == link->queue.queued)
        return UCS_OK;

    struct uct_dgram_wait *wait =
        link->state != UCT_DGRAM_ENDED ? ucs_pool_get(wait_pool(link)) : NULL;

    if (!wait)
        return UCS_ERR_NO_RESOURCE;
    /* The last packet asks for the ack, unless it has left without doing so. */
    if (link->queue.sent == link->queue.queued && link->queue.urgent != link->queue.queued) {
        link->asking = true;
        uct_dgram_ack_now(link);
    }
    append_wait(&link->queue, wait, completion);
    return UCS_INPROGRESS;
}

void uct_dgram_gather(struct uct_dgram_queue *queue, uint64_t offset, size_t length, char *to)
{
    struct uct_dgram_piece *piece =
        queue->cursor && queue->cursor->start <= offset ? queue->cursor : queue->first;

    while (length > 0) {
        while (end_of(piece) <= offset)
            piece = piece->next;

        const size_t skip = offset - piece->start;
        const size_t part = MIN(length, end_of(piece) - offset);

        /* Clears the padding that a lent piece lacks. */
        memset(to + part - 8, 0, 8);
        ucs_copy(to, piece->data + skip, MIN(part, piece->length - skip));
        to += part;
        offset += part;
        length -= part;
    }
    queue->cursor = piece;
}

void uct_dgram_release(struct uct_dgram_link *link, uint64_t offset, ucs_status_t status)
{
    struct uct_dgram_queue *queue = &link->queue;

    while (queue->first && end_of(queue->first) <= offset) {
        struct uct_dgram_piece *piece = queue->first;

        queue->first = piece->next;
        if (queue->cursor == piece)
            queue->cursor = NULL;
        if (queue->last == piece)
            queue->last = NULL;
        ucs_pool_put(piece->pool, piece);
    }
    while (queue->first_wait && queue->first_wait->offset <= offset) {
        struct uct_dgram_wait *wait = queue->first_wait;
        struct uct_completion *completion = wait->completion;

        queue->first_wait = wait->next;
        if (queue->last_wait == wait)
            queue->last_wait = NULL;
        ucs_pool_put(wait_pool(link), wait);
        if (completion)
            completion->done(completion, status);
    }
}
