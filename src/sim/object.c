/* The table of objects, their lifetimes, and what is reported about them. */
#include "sim/sim.h"

#include <error.h>

enum {
    FIRST_NUMBER = 0x100,
    TABLE_SIZE = 1 << 20,
    VIOLATIONS_PRINTED = 20
};

struct fabric fabric;
static struct object *table[TABLE_SIZE];

void *sim_allocate(size_t size)
{
    void *memory = calloc(1, size);

    if (!memory)
        error(SIM_EXIT_FAILURE, errno, "the engine cannot go on");
    return memory;
}

/* Numbers go round, so that a stale one stays invalid for long. NULL if none is free. */
void *object_create(struct context *context, enum object_type type, size_t size)
{
    static uint32_t number = FIRST_NUMBER;

    for (unsigned tries = 0; table[number]; tries++) {
        if (tries == TABLE_SIZE)
            return NULL;
        number = MAX((number + 1) % TABLE_SIZE, FIRST_NUMBER);
    }

    struct object *object = table[number] = sim_allocate(size);

    *object = (struct object){.type = type, .number = number, .context = context};
    number = MAX((number + 1) % TABLE_SIZE, FIRST_NUMBER);
    LIST_INSERT_HEAD(&context->objects, object, of_context);
    LIST_INSERT_HEAD(&fabric.objects[type], object, of_type);
    return object;
}

/* Keeps the parent, if there is one, from being destroyed first. */
void object_use(struct object *object, void *parent)
{
    struct object **slot = object->parents;

    if (!parent)
        return;
    while (*slot)
        slot++;
    *slot = parent;
    (*slot)->users++;
}

void *object_find(enum object_type type, uint32_t number)
{
    return number < TABLE_SIZE && table[number] && table[number]->type == type ? table[number]
                                                                               : NULL;
}

void *object_of(const struct context *context, enum object_type type, uint64_t handle)
{
    struct object *object = object_find(type, MIN(handle, TABLE_SIZE));

    return object && object->context == context ? object : NULL;
}

/* Counts whole pages for each object, as the kernel does. Destroys the object if it fails. */
int object_pin(struct object *object, uint64_t address, uint64_t length)
{
    uint64_t page = getpagesize(), total = length ? roundup(address % page + length, page) : 0;
    struct context *context;

    object->pinned = total;
    object->context->pinned += total;
    total = 0;
    LIST_FOREACH (context, &fabric.contexts, link)
        if (context->pid == object->context->pid)
            total += context->pinned;
    if (total <= sim_options.memlock)
        return 0;
    object_destroy(object);
    return ENOMEM;
}

int object_destroy(struct object *object)
{
    if (object->users)
        return EBUSY;
    switch (object->type) {
    case OBJECT_UAR:
        uar_release((struct uar *)object);
        break;
    case OBJECT_KEY:
        free(((struct key *)object)->holes);
        free(((struct key *)object)->parts);
        break;
    case OBJECT_CHANNEL:
        close(((struct channel *)object)->pipe);
        break;
    case OBJECT_QP:
        qp_reset((struct qp *)object);
        if (((struct qp *)object)->uar)
            LIST_REMOVE((struct qp *)object, of_uar);
        break;
    default:
        break;
    }
    for (size_t i = 0; i < COUNT_OF(object->parents) && object->parents[i]; i++)
        object->parents[i]->users--;
    object->context->pinned -= object->pinned;
    table[object->number] = NULL;
    LIST_REMOVE(object, of_context);
    LIST_REMOVE(object, of_type);
    free(object);
    return 0;
}

static void describe(char text[WEFT_SIM_TEXT_MAX], const struct object *object, const char *format,
                     va_list arguments)
{
    static const char *const names[] = {"PD", "AH", "UAR", "key", "channel", "CQ", "SRQ", "QP"};
    uint32_t number =
        object->type == OBJECT_KEY ? key_value((const struct key *)object) : object->number;
    int length = snprintf(text, WEFT_SIM_TEXT_MAX, "pid %d mlx5_%u %s %#x: ", object->context->pid,
                          object->context->adapter, names[object->type], number);

    vsnprintf(text + length, WEFT_SIM_TEXT_MAX - length, format, arguments);
}

/* A driver's mistake that hardware would punish with a hang or with corruption, or only at times.
 */
void violation(const struct object *object, const char *format, ...)
{
    uint64_t earlier = fabric.counters[COUNT_VIOLATIONS]++;
    char text[WEFT_SIM_TEXT_MAX];
    va_list arguments;

    va_start(arguments, format);
    describe(text, object, format, arguments);
    va_end(arguments);
    if (earlier == 0)
        memcpy(fabric.first_violation, text, sizeof(text));
    if (earlier < VIOLATIONS_PRINTED)
        fprintf(stderr, "weft sim: violation: %s\n", text);
}

void trace(const struct object *object, const char *format, ...)
{
    char text[WEFT_SIM_TEXT_MAX];
    va_list arguments;

    if (!sim_options.trace)
        return;
    va_start(arguments, format);
    describe(text, object, format, arguments);
    va_end(arguments);
    fprintf(stderr, "weft sim: %s\n", text);
}
