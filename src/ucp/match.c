#include "ucp/match.h"

#include <stdlib.h>

enum {
    SHALLOW = 12, /* entries that a search may pass before hashing pays */
    FEWEST_BITS = 5,
    INDEXES_MAX = 8, /* of the unexpected queue, where each costs memory for every message */
};

struct ucp_tag_index {
    struct ucs_list list;
    uint64_t mask;
    size_t count;
    unsigned bits;
    struct ucs_list *buckets;
};

struct ucp_tag_reference {
    struct ucp_tag_entry entry;
    struct ucp_unexpected *message;
    struct ucp_tag_reference *next;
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

static struct ucs_list *bucket_of(const struct ucp_tag_index *index, uint64_t tag)
{
    const uint64_t key = tag & index->mask;

    /* Fibonacci hashing; the fold brings in the high bits, where MPIs keep what varies. */
    return &index->buckets[(key ^ key >> 32) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - index->bits)];
}

/* Gives the index room for `count` entries. One that cannot grow is only slower. */
static void reserve(struct ucp_tag_index *index, size_t count)
{
    struct ucs_list *old = index->buckets;
    const size_t old_size = old ? (size_t)1 << index->bits : 0;
    unsigned bits = FEWEST_BITS;

    if (count < 2 * old_size)
        return;
    while ((size_t)2 << bits <= count)
        bits++;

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

void ucp_match_init(struct ucp_matcher *matcher)
{
    *matcher = (struct ucp_matcher){0};
    ucs_list_init(&matcher->posted);
    ucs_list_init(&matcher->posted_indexes);
    ucs_list_init(&matcher->unexpected);
    ucs_list_init(&matcher->unexpected_indexes);
    ucs_pool_init(&matcher->references, sizeof(struct ucp_tag_reference));
}

void ucp_match_cleanup(struct ucp_matcher *matcher)
{
    ucs_pool_cleanup(&matcher->references);
}

/* Posted receives */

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

static bool add_reference(struct ucp_matcher *matcher, struct ucp_tag_index *index,
                          struct ucp_unexpected *message)
{
    struct ucp_tag_reference *reference = ucs_pool_get(&matcher->references);

    if (!reference)
        return false;
    reference->entry.tag = message->entry.tag;
    reference->message = message;
    reference->next = message->references;
    message->references = reference;
    insert(index, &reference->entry, matcher->unexpected_count);
    return true;
}

static void drop_references(struct ucp_matcher *matcher, struct ucp_unexpected *message)
{
    while (message->references) {
        struct ucp_tag_reference *reference = message->references;

        message->references = reference->next;
        ucs_list_remove(&reference->entry.list);
        ucs_pool_put(&matcher->references, reference);
    }
}

static void drop_unexpected_indexes(struct ucp_matcher *matcher)
{
    ucs_list_for_each (node, &matcher->unexpected)
        drop_references(matcher, unexpected_of(node));
    ucs_list_for_each (node, &matcher->unexpected_indexes)
        free_index(index_of(node));
}

static struct ucp_tag_index *index_unexpected(struct ucp_matcher *matcher, uint64_t mask)
{
    size_t indexes = 0;

    ucs_list_for_each (node, &matcher->unexpected_indexes)
        indexes++;
    if (indexes == INDEXES_MAX)
        return NULL;

    struct ucp_tag_index *index =
        add_index(&matcher->unexpected_indexes, mask, matcher->unexpected_count);

    ucs_list_for_each (node, &matcher->unexpected) {
        if (!index || !add_reference(matcher, index, unexpected_of(node))) {
            drop_unexpected_indexes(matcher);
            return NULL;
        }
    }
    return index;
}

void ucp_match_add_unexpected(struct ucp_matcher *matcher, struct ucp_unexpected *message)
{
    message->references = NULL;
    ucs_list_append(&matcher->unexpected, &message->entry.list);
    matcher->unexpected_count++;
    ucs_list_for_each (node, &matcher->unexpected_indexes)
        if (!add_reference(matcher, index_of(node), message))
            return drop_unexpected_indexes(matcher);
}

struct ucp_unexpected *ucp_match_find_unexpected(struct ucp_matcher *matcher, uint64_t tag,
                                                 uint64_t mask)
{
    struct ucp_tag_index *index = find_index(&matcher->unexpected_indexes, mask);
    struct ucs_list *node = matcher->unexpected.next;

    for (size_t depth = 0; !index && node != &matcher->unexpected; depth++, node = node->next) {
        if (!((entry_of(node)->tag ^ tag) & mask))
            return unexpected_of(node);
        if (depth == SHALLOW)
            index = index_unexpected(matcher, mask);
    }
    node = index ? look_up(index, tag) : NULL;
    return node ? ucs_container_of(node, struct ucp_tag_reference, entry.list)->message : NULL;
}

void ucp_match_remove_unexpected(struct ucp_matcher *matcher, struct ucp_unexpected *message)
{
    ucs_list_remove(&message->entry.list);
    drop_references(matcher, message);
    if (--matcher->unexpected_count == 0 && !ucs_list_empty(&matcher->unexpected_indexes))
        drop_unexpected_indexes(matcher);
}
