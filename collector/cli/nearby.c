#include "collector/cli/nearby.h"

#include "collector/binaries/identity.h"
#include "collector/store/directory.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

enum {
    EXAMINE_TIMEOUT_MS = 10000
};

struct search {
    struct nearby *nearby;
    struct inspector *inspector;
};

static bool is_companion(struct search *search, const struct companion *companion, const char *path)
{
    AUTO_CLOSE fd = file_open_regular(path);
    struct error ignored;
    if (fd < 0 || !binary_id_is_elf(fd))
        return false;
    if (companion->kind == COMPANION_DEBUGLINK) {
        struct checksums sums;
        return checksums_of_file(fd, &sums, &ignored) && sums.crc == companion->crc;
    }
    struct identity identity;
    return identity_read(search->inspector, fd, path, &identity, &ignored) &&
           binary_id_equal(&identity.id, &companion->id);
}

/* Lists the paths at which the companion may be, in the order in which gdb tries them. */
static void list_places(const struct companion *companion, const char *binary_path,
                        struct arguments *places)
{
    AUTO_FREE char *beside =
        string_copy_n(binary_path, (size_t)(text_basename(binary_path) - binary_path));
    const char *name = companion->name, *directory = companion->directory;
    if (companion->kind != COMPANION_DEBUGLINK && name[0] == '/')
        arguments_add(places, "%s", name);
    else if (companion->kind != COMPANION_DEBUGLINK)
        arguments_add(places, "%s%s/%s", directory[0] == '/' ? "" : beside, directory, name);
    if (companion->kind == COMPANION_DWO && name[0] != '/')
        arguments_add(places, "%s%s", beside, name);
    arguments_add(places, "%s%s", beside, text_basename(name));
    arguments_add(places, "%s.debug/%s", beside, text_basename(name));
    if (companion->kind == COMPANION_DWZ && name[0] != '/')
        arguments_add(places, "%s.debug/%s", beside, name);
    if (companion->kind == COMPANION_DEBUGLINK)
        arguments_add(places, "/usr/lib/debug%s%s", beside, text_basename(name));
}

static bool try_places(struct search *search, const struct companion *companion,
                       const struct arguments *places, const char *root)
{
    ARRAY_EACH (place, places->list) {
        AUTO_FREE char *path = string_format("%s%s", root, *place);
        if (is_companion(search, companion, path)) {
            arguments_add(&search->nearby->paths, "%s", path);
            return true;
        }
    }
    return false;
}

static void look_for(void *context, const char *binary_path, const struct companion *companion)
{
    struct search *search = context;
    struct map_key key = binary_id_key(&companion->id);
    key.high ^= companion->crc;
    key.low ^= map_key_of_string(binary_path).low;
    if (binary_path[0] != '/' || map_get(&search->nearby->seen, key))
        return;
    map_put(&search->nearby->seen, key, 1);
    SCOPED(arguments) places = {0};
    list_places(companion, binary_path, &places);
    const char *root = search->nearby->root;
    if (!root || !try_places(search, companion, &places, root))
        try_places(search, companion, &places, "");
}

bool nearby_search(struct nearby *nearby, const char *data_dir, struct error *err)
{
    arguments_deinit(&nearby->paths);
    struct search search = {nearby, inspector_create(data_dir, EXAMINE_TIMEOUT_MS)};
    bool ok = store_each_missing_companion(data_dir, look_for, &search, err);
    inspector_destroy(search.inspector);
    return ok;
}

void nearby_deinit(struct nearby *nearby)
{
    arguments_deinit(&nearby->paths);
    map_deinit(&nearby->seen);
}
