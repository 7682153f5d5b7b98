#include "ucp/match.h"

#include <stdlib.h>
#include <sys/mman.h>

enum {
    SHALLOW = 12, /* entries that a search may pass before hashing pays */
    FEWEST_BITS = 5,
    INDEXES_MAX = 8, /* of the unexpected queue, where each costs memory for every message */
    SPARE_NUMBERS = 64,
    SPARSE = 32,          /* an index with this many times the room that it needs is given up */
    MAPPED_MIN = 1 << 20, /* bytes */
};

struct ucp_tag_index {
    struct ucs_list list;
    uint64_t mask;
    size_t count;
    unsigned bits;
    struct ucs_list *buckets;
};

/*
 * An index of the unexpected queue, in about 8 bytes for each message. A bucket is a ring of
 * numbers, oldest first. Those of removed messages stay until a search passes them.
 */
struct rings {
    struct ucs_list list;
    uint64_t mask;
    size_t size;
    unsigned bits;
    uint32_t *newest; /* by bucket; 0 if it is empty */
    uint32_t next[];  /* by number */
};

static struct ucp_tag_entry *entry_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct ucp_tag_entry, list);
}

static struct ucp_posted *posted_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct ucp_posted, entry.list);
}

static struct ucp_unexpected *unexpected_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct ucp_unexpected, entry.list);
}

static struct ucp_tag_index *index_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct ucp_tag_index, list);
}

static struct rings *rings_of(struct ucs_list *node)
{
    return ucs_container_of(node, struct rings, list);
}

/* Fibonacci hashing; the fold brings in the high bits, where MPIs keep what varies. */
static size_t hash(uint64_t key, unsigned bits)
{
    return (key ^ key >> 32) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits);
}

static unsigned bits_for(size_t buckets)
{
    unsigned bits = FEWEST_BITS;

    while ((size_t)1 << bits < buckets)
        bits++;
    return bits;
}

void ucp_match_init(struct ucp_matcher *matcher)
{
    *matcher = (struct ucp_matcher){0};
    ucs_list_init(&matcher->posted);
    ucs_list_init(&matcher->posted_indexes);
    ucs_list_init(&matcher->unexpected);
    ucs_list_init(&matcher->unexpected_indexes);
}

/* Posted receives */

static struct ucs_list *bucket_of(const struct ucp_tag_index *index, uint64_t tag)
{
    return &index->buckets[hash(tag & index->mask, index->bits)];
}

/* A bucket for each entry, since passing one may miss the cache. With fewer it is only slower. */
static void reserve(struct ucp_tag_index *index, size_t count)
{
    struct ucs_list *old = index->buckets;
    const size_t old_size = old ? (size_t)1 << index->bits : 0;

    if (count <= old_size)
        return;

    const unsigned bits = bits_for(count);
    struct ucs_list *buckets = malloc(sizeof(*buckets) << bits);

    if (!buckets)
        return;
    index->buckets = buckets;
    index->bits = bits;
    for (size_t i = 0; i < (size_t)1 << bits; i++)
        ucs_list_init(&buckets[i]);
    for (size_t i = 0; i < old_size; i++)
        ucs_list_for_each (node, &old[i])
            ucs_list_append(bucket_of(index, entry_of(node)->tag), node);
    free(old);
}

static struct ucp_tag_index *find_index(const struct ucs_list *indexes, uint64_t mask)
{
    ucs_list_for_each (node, indexes)
        if (index_of(node)->mask == mask)
            return index_of(node);
    return NULL;
}

static struct ucp_tag_index *add_index(struct ucs_list *indexes, uint64_t mask, size_t count)
{
    struct ucp_tag_index *index = calloc(1, sizeof(*index));

    if (!index)
        return NULL;
    index->mask = mask;
    reserve(index, count);
    if (!index->buckets) {
        free(index);
        return NULL;
    }
    ucs_list_append(indexes, &index->list);
    return index;
}

static void free_index(struct ucp_tag_index *index)
{
    ucs_list_remove(&index->list);
    free(index->buckets);
    free(index);
}

static void insert(struct ucp_tag_index *index, struct ucp_tag_entry *entry, size_t count)
{
    reserve(index, count);
    ucs_list_append(bucket_of(index, entry->tag), &entry->list);
}

static struct ucs_list *look_up(const struct ucp_tag_index *index, uint64_t tag)
{
    const struct ucs_list *bucket = bucket_of(index, tag);

    for (struct ucs_list *node = bucket->next; node != bucket; node = node->next)
        if (!((entry_of(node)->tag ^ tag) & index->mask))
            return node;
    return NULL;
}

static void index_posted(struct ucp_matcher *matcher)
{
    struct ucp_tag_index *index = NULL;
    size_t waiting = 0;

    ucs_list_for_each (node, &matcher->posted)
        waiting++;
    ucs_list_for_each (node, &matcher->posted) {
        struct ucp_posted *posted = posted_of(node);

        if (!index || index->mask != posted->mask)
            index = find_index(&matcher->posted_indexes, posted->mask);
        /* Sizing the first for all saves rehashing; doing so for every mask could be quadratic. */
        if (!index)
            index = add_index(&matcher->posted_indexes, posted->mask, waiting);
        if (!index)
            return;
        waiting = 0;
        ucs_list_remove(node);
        posted->index = index;
        posted->sequence = matcher->sequence++;
        insert(index, &posted->entry, ++index->count);
    }
}

static struct ucp_posted *look_up_posted(const struct ucp_matcher *matcher, uint64_t tag)
{
    struct ucp_posted *oldest = NULL;

    ucs_list_for_each (index, &matcher->posted_indexes) {
        struct ucs_list *node = look_up(index_of(index), tag);

        if (node && (!oldest || posted_of(node)->sequence < oldest->sequence))
            oldest = posted_of(node);
    }
    return oldest;
}

struct ucp_posted *ucp_match_search_posted(struct ucp_matcher *matcher, uint64_t tag)
{
    struct ucp_posted *found = look_up_posted(matcher, tag);
    struct ucs_list *node = matcher->posted.next;

    for (size_t depth = 0; !found && node != &matcher->posted; depth++) {
        if (!((entry_of(node)->tag ^ tag) & posted_of(node)->mask)) {
            found = posted_of(node);
        } else if (depth == SHALLOW) {
            index_posted(matcher);
            found = look_up_posted(matcher, tag);
            node = matcher->posted.next;
        } else {
            node = node->next;
        }
    }
    if (found)
        ucp_match_remove_posted(found);
    return found;
}

void ucp_match_remove_posted(struct ucp_posted *posted)
{
    ucs_list_remove(&posted->entry.list);
    if (posted->index && --posted->index->count == 0)
        free_index(posted->index);
}

static void keep_if_old(struct ucp_posted **oldest, size_t limit, size_t seen,
                        struct ucp_posted *posted)
{
    size_t place = MIN(seen, limit);

    for (; place && posted->index && posted->sequence < oldest[place - 1]->sequence; place--)
        if (place < limit)
            oldest[place] = oldest[place - 1];
    if (place < limit)
        oldest[place] = posted;
}

size_t ucp_match_list_posted(const struct ucp_matcher *matcher, struct ucp_posted **oldest,
                             size_t limit)
{
    size_t count = 0;

    ucs_list_for_each (index, &matcher->posted_indexes)
        for (size_t i = 0; i < (size_t)1 << index_of(index)->bits; i++)
            ucs_list_for_each (node, &index_of(index)->buckets[i])
                keep_if_old(oldest, limit, count++, posted_of(node));
    ucs_list_for_each (node, &matcher->posted)
        keep_if_old(oldest, limit, count++, posted_of(node));
    return count;
}

void ucp_match_take_all_posted(struct ucp_matcher *matcher, struct ucs_list *all)
{
    ucs_list_for_each (node, &matcher->posted_indexes) {
        for (size_t i = 0; i < (size_t)1 << index_of(node)->bits; i++)
            ucs_list_splice(all, &index_of(node)->buckets[i]);
        free_index(index_of(node));
    }
    ucs_list_splice(all, &matcher->posted);
}

/* Unexpected messages */

/* A large block is mapped, since one that is freed in the middle of the heap is never given back.
 */
static void *allocate_zeros(size_t size)
{
    if (size < MAPPED_MIN)
        return calloc(1, size);

    void *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    return block == MAP_FAILED ? NULL : block;
}

static void release(void *block, size_t size)
{
    if (size < MAPPED_MIN)
        free(block);
    else
        munmap(block, size);
}

static size_t numbered_size(const struct ucp_matcher *matcher)
{
    return matcher->number_limit * sizeof(struct ucp_unexpected *);
}

/* Indexes are never resized. The next deep search makes them anew, as seldom as they would grow. */
static void drop_unexpected_indexes(struct ucp_matcher *matcher)
{
    ucs_list_for_each (node, &matcher->unexpected_indexes)
        release(rings_of(node), rings_of(node)->size);
    ucs_list_init(&matcher->unexpected_indexes);
    release(matcher->numbered, numbered_size(matcher));
    matcher->numbered = NULL;
}

static void give_number(struct ucp_matcher *matcher, struct ucp_unexpected *message)
{
    message->number = matcher->next_number++;
    matcher->numbered[message->number] = message;
}

static bool number_all(struct ucp_matcher *matcher)
{
    const size_t limit = matcher->unexpected_count * 3 / 2 + SPARE_NUMBERS;

    matcher->next_number = 1;
    matcher->number_limit = (uint32_t)limit;
    if (limit > UINT32_MAX || !(matcher->numbered = allocate_zeros(numbered_size(matcher))))
        return false;
    ucs_list_for_each (node, &matcher->unexpected)
        give_number(matcher, unexpected_of(node));
    return true;
}

static uint32_t *ring_for(const struct rings *rings, uint64_t tag)
{
    return &rings->newest[hash(tag & rings->mask, rings->bits)];
}

static void add_to_ring(struct rings *rings, const struct ucp_unexpected *message)
{
    uint32_t *newest = ring_for(rings, message->entry.tag);

    /* With no branch: for an empty ring the first store is the one that is read back. */
    rings->next[0] = message->number;
    rings->next[message->number] = rings->next[*newest];
    rings->next[*newest] = message->number;
    *newest = message->number;
}

static struct ucp_unexpected *search_ring(const struct ucp_matcher *matcher, struct rings *rings,
                                          uint64_t tag)
{
    uint32_t *newest = ring_for(rings, tag);

    for (uint32_t before = *newest, number = 0; number != *newest;) {
        number = rings->next[before];

        struct ucp_unexpected *message = matcher->numbered[number];

        if (message && !((message->entry.tag ^ tag) & rings->mask))
            return message;
        if (message) {
            before = number;
            continue;
        }
        rings->next[before] = rings->next[number];
        if (number == *newest)
            number = *newest = before == number ? 0 : before;
    }
    return NULL;
}

static struct rings *find_rings(const struct ucp_matcher *matcher, uint64_t mask)
{
    ucs_list_for_each (node, &matcher->unexpected_indexes)
        if (rings_of(node)->mask == mask)
            return rings_of(node);
    return NULL;
}

static struct rings *index_unexpected(struct ucp_matcher *matcher, uint64_t mask)
{
    size_t indexes = 0;

    ucs_list_for_each (node, &matcher->unexpected_indexes)
        indexes++;
    if (indexes == INDEXES_MAX || (!matcher->numbered && !number_all(matcher)))
        return NULL;

    const unsigned bits = bits_for(matcher->number_limit / 2);
    const size_t words = matcher->number_limit + ((size_t)1 << bits);
    const size_t size = sizeof(struct rings) + words * sizeof(uint32_t);
    struct rings *rings = allocate_zeros(size);

    if (!rings)
        return NULL;
    *rings = (struct rings){
        .mask = mask, .size = size, .bits = bits, .newest = rings->next + matcher->number_limit};
    ucs_list_append(&matcher->unexpected_indexes, &rings->list);
    for (uint32_t number = 1; number < matcher->next_number; number++)
        if (matcher->numbered[number])
            add_to_ring(rings, matcher->numbered[number]);
    return rings;
}

void ucp_match_add_unexpected(struct ucp_matcher *matcher, struct ucp_unexpected *message)
{
    ucs_list_append(&matcher->unexpected, &message->entry.list);
    matcher->unexpected_count++;
    if (!matcher->numbered)
        return;
    if (matcher->next_number == matcher->number_limit)
        return drop_unexpected_indexes(matcher);
    give_number(matcher, message);
    ucs_list_for_each (node, &matcher->unexpected_indexes)
        add_to_ring(rings_of(node), message);
}

struct ucp_unexpected *ucp_match_find_unexpected(struct ucp_matcher *matcher, uint64_t tag,
                                                 uint64_t mask)
{
    struct rings *rings = find_rings(matcher, mask);
    struct ucs_list *node = matcher->unexpected.next;

    for (size_t depth = 0; !rings && node != &matcher->unexpected; depth++, node = node->next) {
        if (!((entry_of(node)->tag ^ tag) & mask))
            return unexpected_of(node);
        if (depth == SHALLOW)
            rings = index_unexpected(matcher, mask);
    }
    return rings ? search_ring(matcher, rings, tag) : NULL;
}

void ucp_match_remove_unexpected(struct ucp_matcher *matcher, struct ucp_unexpected *message)
{
    ucs_list_remove(&message->entry.list);
    matcher->unexpected_count--;
    if (!matcher->numbered)
        return;
    matcher->numbered[message->number] = NULL;
    if (matcher->unexpected_count <= matcher->number_limit / SPARSE)
        drop_unexpected_indexes(matcher);
}
