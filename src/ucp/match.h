/*
 * Tag matching. Traffic that arrives in the order it is asked for matches at the head of a plain
 * list. Only when a search goes deep is the list hashed, with one table for each mask in use.
 */
#ifndef UCP_MATCH_H
#define UCP_MATCH_H

#include "ucs/base.h"
#include "ucs/list.h"

#pragma GCC visibility push(hidden)

/* In a list, or in a bucket of an index; either way older entries come first. */
struct ucp_tag_entry {
    struct ucs_list list;
    uint64_t tag;
};

struct ucp_posted {
    struct ucp_tag_entry entry;
    uint64_t mask;
    struct ucp_tag_index *index; /* NULL while it is in the plain list */
    uint64_t sequence;           /* set when it is indexed */
};

struct ucp_unexpected {
    struct ucp_tag_entry entry;
    uint32_t number;               /* its place in the matcher's `numbered`, if there is one */
    uint16_t length, first_probed; /* for tag.c, in room that would be padding */
};

struct ucp_matcher {
    struct ucs_list posted;         /* newer than all that are indexed */
    struct ucs_list posted_indexes; /* none is empty */
    struct ucs_list unexpected;     /* all of them */
    struct ucs_list unexpected_indexes;
    size_t unexpected_count;
    uint64_t sequence;
    /* While the unexpected messages are indexed: from 1, as they came, and NULL once removed. */
    struct ucp_unexpected **numbered;
    uint32_t next_number, number_limit;
};

void ucp_match_init(struct ucp_matcher *matcher);

struct ucp_posted *ucp_match_search_posted(struct ucp_matcher *matcher, uint64_t tag);
void ucp_match_remove_posted(struct ucp_posted *posted);
/* Fills in up to `limit` of the oldest posted receives, in order, and gives the number of all. */
size_t ucp_match_list_posted(const struct ucp_matcher *matcher, struct ucp_posted **oldest,
                             size_t limit);
/* Removes every posted receive and puts it on `all`. */
void ucp_match_take_all_posted(struct ucp_matcher *matcher, struct ucs_list *all);

void ucp_match_add_unexpected(struct ucp_matcher *matcher, struct ucp_unexpected *message);
/* The oldest message that matches, left in place, or NULL. */
struct ucp_unexpected *ucp_match_find_unexpected(struct ucp_matcher *matcher, uint64_t tag,
                                                 uint64_t mask);
void ucp_match_remove_unexpected(struct ucp_matcher *matcher, struct ucp_unexpected *message);

UCS_INLINE void ucp_match_post(struct ucp_matcher *matcher, struct ucp_posted *posted, uint64_t tag,
                               uint64_t mask)
{
    posted->entry.tag = tag;
    posted->mask = mask;
    posted->index = NULL;
    ucs_list_append(&matcher->posted, &posted->entry.list);
}

/* The oldest receive of all, left in place, if it matches and no index is in use; or NULL. */
UCS_INLINE struct ucp_posted *ucp_match_first_posted(const struct ucp_matcher *matcher,
                                                     uint64_t tag)
{
    if (ucs_unlikely(ucs_list_empty(&matcher->posted) || !ucs_list_empty(&matcher->posted_indexes)))
        return NULL;

    struct ucp_posted *first =
        ucs_container_of(matcher->posted.next, struct ucp_posted, entry.list);

    return ucs_unlikely((first->entry.tag ^ tag) & first->mask) ? NULL : first;
}

/* Removes and returns the oldest receive that matches, or NULL. */
UCS_INLINE struct ucp_posted *ucp_match_take_posted(struct ucp_matcher *matcher, uint64_t tag)
{
    struct ucp_posted *first = ucp_match_first_posted(matcher, tag);

    if (!first)
        return ucp_match_search_posted(matcher, tag);
    ucs_list_remove(&first->entry.list);
    return first;
}

#pragma GCC visibility pop

#endif
