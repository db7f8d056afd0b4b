#include "collector/cli/nearby_files.h"

#include "collector/binaries/identity.h"
#include "collector/store/directory.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

#define INSPECT_TIMEOUT_MS 10000

void nearby_files_deinit(struct nearby_files *nearby)
{
    strings_deinit(&nearby->found);
    map_deinit(&nearby->contents);
    map_deinit(&nearby->found_paths);
    free(nearby->packages_of);
    strings_deinit(&nearby->packages);
}

/* A debuglink has only a CRC, and the other companions have only an id. */
static struct map_key content_key(const char *path, const struct binary_id *id, uint32_t crc)
{
    struct map_key key = map_key_of_string(path), id_key = binary_id_key(id);
    return MAP_KEY(key.high ^ id_key.high ^ crc, key.low ^ id_key.low);
}

/* Adds what the file holds to nearby->contents. A package is read once for all of its units. */
static void read_file(struct nearby_files *nearby, const char *path, enum companion_kind kind)
{
    struct map_key key = map_key_of_string(path);
    key.high ^= kind;
    AUTO_CLOSE fd = map_get(&nearby->contents, key) ? -1 : file_open_regular(path);
    if (fd < 0)
        return;
    map_put(&nearby->contents, key, true);
    struct error err;
    struct checksums sums;
    struct identity identity;
    if (kind == COMPANION_DEBUGLINK) {
        if (binary_id_is_elf(fd) && checksums_of_file(fd, &sums, &err))
            map_put(&nearby->contents, content_key(path, &(struct binary_id){0}, sums.crc), true);
    } else if (identity_read(nearby->inspector, fd, path, &identity, &err)) {
        map_put(&nearby->contents, content_key(path, &identity.id, 0), true);
        for (size_t i = 0; i < identity.unit_count; i++)
            map_put(&nearby->contents, content_key(path, &identity.unit_ids[i], 0), true);
    } else {
        log_warning("%s cannot be used: %s", path, err.text);
    }
}

/* Returns whether the file has the companion, and if so adds it to nearby->found. */
static bool try_file(struct nearby_files *nearby, const char *path,
                     const struct companion *companion)
{
    read_file(nearby, path, companion->kind);
    struct map_key key = content_key(path, &companion->id, companion->crc);
    if (!map_get(&nearby->contents, key))
        return false;
    map_remove(&nearby->contents, key);
    uint64_t *is_listed = map_slot(&nearby->found_paths, map_key_of_string(path));
    if (!*is_listed)
        STRINGS_ADD(&nearby->found, "%s", path);
    *is_listed = true;
    return true;
}

/* Lists the paths at which a binary's companion may be, in gdb's order. */
static void list_places(const struct companion *companion, const char *binary_path,
                        struct strings *places)
{
    AUTO_FREE char *beside =
        string_copy_n(binary_path, (size_t)(text_basename(binary_path) - binary_path));
    const char *name = companion->name, *directory = companion->directory;
    if (companion->kind == COMPANION_DWO)
        STRINGS_ADD(places, "%s.dwp", binary_path);
    if (companion->kind != COMPANION_DEBUGLINK && name[0] == '/')
        STRINGS_ADD(places, "%s", name);
    else if (companion->kind != COMPANION_DEBUGLINK)
        STRINGS_ADD(places, "%s%s/%s", directory[0] == '/' ? "" : beside, directory, name);
    if (companion->kind == COMPANION_DWO && name[0] != '/')
        STRINGS_ADD(places, "%s%s", beside, name);
    STRINGS_ADD(places, "%s%s", beside, text_basename(name));
    STRINGS_ADD(places, "%s.debug/%s", beside, text_basename(name));
    if (companion->kind == COMPANION_DWZ && name[0] != '/')
        STRINGS_ADD(places, "%s.debug/%s", beside, name);
    if (companion->kind == COMPANION_DEBUGLINK)
        STRINGS_ADD(places, "/usr/lib/debug%s%s", beside, text_basename(name));
}

/* Lists the packages beside a binary, whatever their names. A binary may have been renamed since it
 * was linked, and a package may be named after the debug file. */
static void list_packages(struct nearby_files *nearby, const char *binary_path)
{
    if (nearby->packages_of && strcmp(nearby->packages_of, binary_path) == 0)
        return;
    string_replace(&nearby->packages_of, binary_path);
    strings_deinit(&nearby->packages);
    static const char *const subdirectories[] = {"", ".debug/"};
    for (size_t i = 0; i < COUNT_OF(subdirectories); i++) {
        AUTO_FREE char *path = string_format("%s%.*s%s", nearby->root ?: "",
                                             (int)(text_basename(binary_path) - binary_path),
                                             binary_path, subdirectories[i]);
        AUTO_CLOSEDIR dir = opendir(path);
        for (const struct dirent *entry; dir && (entry = readdir(dir));)
            if (text_ends_with(entry->d_name, ".dwp"))
                STRINGS_ADD(&nearby->packages, "%s%s", path, entry->d_name);
    }
}

static void look_for(void *context, const char *binary_path, const struct companion *companion)
{
    struct nearby_files *nearby = context;
    if (binary_path[0] != '/')
        return;
    SCOPED(strings) places = {0};
    list_places(companion, binary_path, &places);
    /* The search tries the --symfs directory first, if there is one, and then this host's root. */
    const char *roots[] = {nearby->root, ""};
    for (size_t i = nearby->root ? 0 : 1; i < COUNT_OF(roots); i++) {
        ARRAY_EACH (place, places.list) {
            AUTO_FREE char *path = string_format("%s%s", roots[i], *place);
            if (try_file(nearby, path, companion))
                return;
        }
    }
    if (companion->kind != COMPANION_DWO)
        return;
    list_packages(nearby, binary_path);
    ARRAY_EACH (path, nearby->packages.list)
        if (try_file(nearby, *path, companion))
            return;
}

bool nearby_files_search(struct nearby_files *nearby, const char *data_dir, struct error *err)
{
    strings_deinit(&nearby->found);
    map_clear(&nearby->found_paths);
    nearby->inspector = inspector_create(data_dir, INSPECT_TIMEOUT_MS);
    bool ok = store_each_missing_companion(data_dir, look_for, nearby, err);
    inspector_destroy(nearby->inspector);
    return ok;
}
