/* A circular list. Unlike with sys/queue.h, an element leaves without naming its list's head. */
#ifndef UCS_LIST_H
#define UCS_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define ucs_container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove the current node, and no other. */
#define ucs_list_for_each(node, head)                                                              \
    for (struct ucs_list * (node) = (head)->next, *node##_next = (node)->next; (node) != (head);   \
         (node) = node##_next, node##_next = (node)->next)

struct ucs_list {
    struct ucs_list *next, *prev;
};

static inline void ucs_list_init(struct ucs_list *head)
{
    head->next = head->prev = head;
}

static inline bool ucs_list_empty(const struct ucs_list *head)
{
    return head->next == head;
}

static inline void ucs_list_append(struct ucs_list *head, struct ucs_list *node)
{
    struct ucs_list *last = head->prev;

    node->next = head;
    node->prev = last;
    last->next = head->prev = node;
}

static inline void ucs_list_prepend(struct ucs_list *head, struct ucs_list *node)
{
    ucs_list_append(head->next, node);
}

static inline void ucs_list_remove(struct ucs_list *node)
{
    struct ucs_list *next = node->next, *prev = node->prev;

    prev->next = next;
    next->prev = prev;
}

/* Leaves the node as an empty list, which marks it as a member of none. Harmless to repeat. */
static inline void ucs_list_detach(struct ucs_list *node)
{
    ucs_list_remove(node);
    ucs_list_init(node);
}

/* Appends a node that is detached, and leaves alone one that is already listed. */
static inline void ucs_list_enlist(struct ucs_list *head, struct ucs_list *node)
{
    if (ucs_list_empty(node))
        ucs_list_append(head, node);
}

/* Moves all the elements of `from` to the end of `head`. */
static inline void ucs_list_splice(struct ucs_list *head, struct ucs_list *from)
{
    if (ucs_list_empty(from))
        return;
    from->next->prev = head->prev;
    head->prev->next = from->next;
    from->prev->next = head;
    head->prev = from->prev;
    ucs_list_init(from);
}

#endif
