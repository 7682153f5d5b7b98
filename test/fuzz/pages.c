/* Whatever is in a process's pages, the reader gives a tree of safe names that can be walked. */
#include "fuzz.h"
#include "tools/vfs/tree.h"

#include <assert.h>
#include <limits.h>

static void check_printable(const char *text)
{
    for (; *text; text++)
        assert(*text >= ' ' && *text <= '~');
}

static void check_entry(const char *name, const struct vfs_place *place, void *parent)
{
    struct vfs_place found = *(struct vfs_place *)parent, here = *place;
    const bool exists = vfs_follow(&found, name);
    struct vfs_value value;

    check_printable(name);
    assert(*name && *name != '.' && !strchr(name, '/') && strlen(name) <= NAME_MAX);
    assert(exists && memcmp(&found, place, sizeof(found)) == 0);
    if (!vfs_field_at(place))
        vfs_list(place, check_entry, &here);
    else if (vfs_read(place->record, vfs_field_at(place), &value))
        check_printable(value.text);
}

struct sample {
    struct ucs_pages_header header;
    struct ucs_slot schema;
    struct {
        struct ucs_slot_field field;
        char name[10];
    } fields[4];
    struct {
        struct ucs_slot slot;
        char contents[UCS_CACHE_LINE];
    } records[3];
};

static const struct sample sound = {
    .schema = {3, UCS_PAGES_SCHEMA, .lines = 2, .name = "a/c"},
    .fields = {{{0, 8, UCS_FIELD_NUMBER, 10}, "a/d"},
               {{8, 2, UCS_FIELD_SIGNED, 10}, "a/e"},
               {{8, 40, UCS_FIELD_HEX_LIST, 10}, "c"},
               {{16, 48, UCS_FIELD_TEXT, 10}, "d"}},
    .records = {{.slot = {4, UCS_PAGES_PROCESS, .lines = 2, .name = "x"}},
                {.slot = {5, 4, .lines = 2, .name = "y"}},
                {.slot = {6, 4, .lines = 2, .name = "y"}}}};

size_t fuzz_seed(unsigned index, uint8_t seed[FUZZ_SEED_MAX])
{
    memcpy(seed, &sound, sizeof(sound));
    return index == 0 ? sizeof(sound) : 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct ucs_field fields[] = {{"a/b", UCS_FIELD_TEXT, 0, 4}, {0}};
    static const struct ucs_schema schema = {"process", 4, fields};
    void *pages;

    if (size < sizeof(sound.header) || posix_memalign(&pages, UCS_CACHE_LINE, size) != 0)
        return 0;

    struct vfs_tree *tree = vfs_tree_read(memcpy(pages, data, size), size, &schema, "text");
    struct vfs_place top = vfs_top_of(tree->records);

    assert(size != sizeof(sound) || memcmp(data, (const char *)&sound, size) != 0 ||
           tree->record_count == 4);
    vfs_list(&top, check_entry, &top);
    vfs_tree_free(tree);
    free(pages);
    return 0;
}
