/* Adds files to the catalog, deletes them, and matches binaries with their companion files.
 *
 * A companion has an ordinary entry under its own id. A dwz or dwo file stays in that entry, where
 * the namer looks it up. A file that a debuglink refers to also becomes the names file of the
 * binary with the link, so two entries can share one file. */
#include <stdio.h>
#include <unistd.h>

#include "collector/binaries/catalog/entry.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/thread.h"

enum {
    /* A replaced file is kept this long, because an unwinder or the namer may still open it. */
    RETIRED_FILE_GRACE_MS = 10 * 60 * 1000,
    /* These limit how many missing dwz and dwo files are remembered, per binary and in total. */
    MAX_MISSING_OF_BINARY = 8192,
    MAX_MISSING = 65536,
};

void entry_index_file(struct catalog *catalog, struct entry *entry, const struct binary_file *file)
{
    entry->known.version = ++catalog->last_version;
    map_put_pointer(&catalog->by_sha256, map_key_of_string(file->sha256), entry);
    map_put_pointer(&catalog->by_crc, MAP_KEY(file->crc, 0), entry);
}

static bool is_in_use(const struct catalog *catalog, const char *sha256)
{
    MAP_EACH (item, &catalog->entries)
        if (binary_record_has_file(&((struct entry *)map_pointer(item->value))->known.record,
                                   sha256))
            return true;
    return false;
}

void catalog_delete_retired_files(struct catalog *catalog)
{
    /* The caller holds `lock`, and waiting for files_lock would break the lock order. */
    if (catalog->retired.count == 0 || pthread_mutex_trylock(&catalog->files_lock) != 0)
        return;
    size_t kept = 0;
    ARRAY_EACH (retired, catalog->retired) {
        if (retired->delete_at_ms > clock_monotonic_ms()) {
            catalog->retired.items[kept++] = *retired;
        } else if (!is_in_use(catalog, retired->sha256)) {
            AUTO_FREE char *path = string_format("%s/%s", catalog->files_dir, retired->sha256);
            unlink(path);
            map_remove(&catalog->by_sha256, map_key_of_string(retired->sha256));
        }
    }
    catalog->retired.count = kept;
    pthread_mutex_unlock(&catalog->files_lock);
}

static void drop_debuglink(struct catalog *catalog, struct entry *entry)
{
    if (entry->debuglink)
        entry_save_companion(catalog, entry, entry->debuglink, false);
    free(TAKE(entry->debuglink));
}

static void replace_file(struct catalog *catalog, struct entry *entry, enum file_role role,
                         const struct binary_file *file)
{
    struct binary_record *record = &entry->known.record;
    struct retired_file old = {.delete_at_ms = clock_monotonic_ms() + RETIRED_FILE_GRACE_MS};
    memcpy(old.sha256, record->files[role].sha256, sizeof old.sha256);
    record->files[role] = *file;
    entry_index_file(catalog, entry, file);
    entry->changed = true;
    if (old.sha256[0] && !binary_record_has_file(record, old.sha256))
        ARRAY_PUSH(catalog->retired, old);
    if (role == FILE_ROLE_NAMES && strcmp(old.sha256, file->sha256) != 0) {
        /* Drop the old file's missing dwz and dwo files. The namer will report the new file's. */
        ARRAY_EACH (companion, entry->missing.list)
            entry_save_companion(catalog, entry, companion, false);
        catalog->missing_count -= entry->missing.list.count;
        companion_set_deinit(&entry->missing);
    }
    if (file->features & FILE_HAS_DWARF)
        drop_debuglink(catalog, entry);
}

/* Looks among the stored files for the debug file that the binary's .gnu_debuglink refers to. If
 * both have a build-id, a matching CRC is ignored, because it is weaker evidence than the ids. */
static void follow_debuglink(struct catalog *catalog, struct entry *entry)
{
    const struct entry *holder =
        map_get_pointer(&catalog->by_crc, MAP_KEY(entry->debuglink->crc, 0));
    if (!holder || holder == entry)
        return;
    const struct binary_record *record = &entry->known.record;
    const struct binary_file *file = &holder->known.record.files[FILE_ROLE_NAMES];
    if (file->crc != entry->debuglink->crc ||
        (file->features & record->files[FILE_ROLE_CODE].features & FILE_HAS_BUILD_ID))
        return;
    drop_debuglink(catalog, entry);
    if (binary_record_prefers(record, FILE_ROLE_NAMES, file))
        replace_file(catalog, entry, FILE_ROLE_NAMES, file);
}

/* Updates every binary that was missing this entry's file as its dwz, dwo or debuglink file. */
static void supply_as_companion(struct catalog *catalog, const struct entry *companion)
{
    const struct binary_record *record = &companion->known.record;
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        struct companion found;
        if (companion_set_take(&entry->missing, &record->id, &found)) {
            catalog->missing_count--;
            entry_save_companion(catalog, entry, &found, false);
            entry->must_rename = true;
            entry_update(catalog, entry);
        }
        if (entry->debuglink && entry->debuglink->crc == record->files[FILE_ROLE_NAMES].crc) {
            follow_debuglink(catalog, entry);
            entry_update(catalog, entry);
        }
    }
}

static enum catalog_result compare_with_stored(struct catalog *catalog, const struct binary_id *id,
                                               const struct binary_file *file)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = entry_find(catalog, id);
    if (!entry || binary_record_prefers(&entry->known.record, FILE_ROLE_CODE, file) ||
        binary_record_prefers(&entry->known.record, FILE_ROLE_NAMES, file))
        return CATALOG_ADDED;
    return binary_record_has_file(&entry->known.record, file->sha256) ? CATALOG_DUPLICATE
                                                                      : CATALOG_OUTRANKED;
}

bool catalog_would_take(struct catalog *catalog, const struct identity *identity,
                        enum file_source source)
{
    struct binary_file file = {.features = identity->features, .source = source};
    return compare_with_stored(catalog, &identity->id, &file) == CATALOG_ADDED;
}

/* Makes the file its binary's code file, names file or both, where it beats the present one. */
static void install(struct catalog *catalog, const struct identity *identity,
                    const struct binary_file *file)
{
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = entry_find_or_add(catalog, &identity->id);
    const struct binary_record *record = &entry->known.record;
    entry->last_used_ms = clock_monotonic_ms();
    bool improves_code = binary_record_prefers(record, FILE_ROLE_CODE, file);
    bool improves_names = binary_record_prefers(record, FILE_ROLE_NAMES, file);
    if (improves_code)
        replace_file(catalog, entry, FILE_ROLE_CODE, file);
    if (improves_names)
        replace_file(catalog, entry, FILE_ROLE_NAMES, file);
    if (improves_code && identity->debuglink.name[0] && !entry->debuglink &&
        !(binary_record_features(record) & FILE_HAS_DWARF)) {
        entry->debuglink = memory_copy(&identity->debuglink, sizeof identity->debuglink);
        entry_save_companion(catalog, entry, entry->debuglink, true);
        follow_debuglink(catalog, entry);
        if (entry->debuglink)
            entry_request_search(catalog, entry, false);
    }
    /* This entry is saved last, so a wait for its save also covers the binaries that need it. */
    supply_as_companion(catalog, entry);
    entry->changed = true;
    entry_update(catalog, entry);
}

static bool move_in(struct catalog *catalog, const struct identity *identity, const char *path,
                    const struct binary_file *file, enum catalog_result *result, struct error *err)
{
    HOLD_LOCK(&catalog->files_lock);
    *result = compare_with_stored(catalog, &identity->id, file);
    if (*result != CATALOG_ADDED)
        return true;
    AUTO_FREE char *stored_path = string_format("%s/%s", catalog->files_dir, file->sha256);
    if (rename(path, stored_path) != 0)
        return error_errno(err, "moving it to %s", stored_path);
    if (!file_sync_parent(stored_path, err))
        return false;
    install(catalog, identity, file);
    return true;
}

bool catalog_add_file(struct catalog *catalog, const struct identity *identity, const char *path,
                      const struct binary_file *file, enum catalog_result *result,
                      struct error *err)
{
    if (!move_in(catalog, identity, path, file, result, err))
        return false;
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = entry_find(catalog, &identity->id);
    while (entry && entry->saves_in_flight > 0) {
        pthread_cond_wait(&catalog->saved, &catalog->lock);
        entry = entry_find(catalog, &identity->id); /* Retention may have deleted it meanwhile. */
    }
    return !entry || !entry->unsaved ||
           error_set(err, ERROR_SYSTEM, "the database cannot be written");
}

bool catalog_has_file(struct catalog *catalog, const char *sha256, struct binary_id *id)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = map_get_pointer(&catalog->by_sha256, map_key_of_string(sha256));
    if (!entry || entry->unsaved || !binary_record_has_file(&entry->known.record, sha256))
        return false;
    *id = entry->known.record.id;
    return true;
}

static void unindex(struct map *index, const struct entry *entry)
{
    AUTO_FREE ARRAY(struct map_key) keys = {0};
    MAP_EACH (item, index)
        if (map_pointer(item->value) == entry)
            ARRAY_PUSH(keys, item->key);
    ARRAY_EACH (key, keys)
        map_remove(index, *key);
}

/* Deletes the entry and those of its files that no other entry shares. Returns the bytes freed. */
static uint64_t delete_entry(struct catalog *catalog, struct entry *entry)
{
    const struct binary_record *record = &entry->known.record;
    map_remove(&catalog->entries, binary_id_key(&record->id));
    unindex(&catalog->by_sha256, entry);
    unindex(&catalog->by_crc, entry);
    catalog->missing_count -= entry->missing.list.count;
    catalog->release_count++;

    uint64_t bytes = 0;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        const struct binary_file *file = &record->files[role];
        AUTO_FREE char *path = string_format("%s/%s", catalog->files_dir, file->sha256);
        if (file->sha256[0] && !is_in_use(catalog, file->sha256) && unlink(path) == 0)
            bytes += file->size;
    }
    entry_destroy(entry);
    return bytes;
}

bool catalog_release(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes)
{
    struct catalog *catalog = context;
    HOLD_LOCK(&catalog->files_lock);
    pthread_mutex_lock(&catalog->lock);
    struct entry *entry = entry_find(catalog, id);
    bool is_needed = entry && ((entry->last_used_ms && entry->last_used_ms > since_ms) ||
                               entry->saves_in_flight > 0 || entry->known.record.pending ||
                               entry->known.record.is_searching);
    if (entry && !is_needed)
        *bytes += delete_entry(catalog, entry);
    pthread_mutex_unlock(&catalog->lock);
    return !is_needed;
}

uint64_t catalog_release_count(struct catalog *catalog)
{
    HOLD_LOCK(&catalog->lock);
    return catalog->release_count;
}

bool catalog_find_companion(void *context, const struct binary_record *binary,
                            const struct companion *companion, char sha256[65])
{
    struct catalog *catalog = context;
    HOLD_LOCK(&catalog->lock);
    struct entry *holder = entry_find(catalog, &companion->id);
    if (holder && holder->known.version) {
        holder->last_used_ms = clock_monotonic_ms();
        memcpy(sha256, holder->known.record.files[FILE_ROLE_NAMES].sha256, 65);
        return sha256[0] != '\0';
    }
    struct entry *entry = entry_find(catalog, &binary->id);
    /* Ignore a request that comes from a debug file which has since been replaced. */
    if (!entry || companion->id.size == 0 ||
        strcmp(binary->files[FILE_ROLE_NAMES].sha256,
               entry->known.record.files[FILE_ROLE_NAMES].sha256) != 0)
        return false;
    bool has_room =
        entry->missing.list.count < MAX_MISSING_OF_BINARY && catalog->missing_count < MAX_MISSING;
    if (has_room && companion_set_add(&entry->missing, companion)) {
        catalog->missing_count++;
        entry_save_companion(catalog, entry, companion, true);
        /* Debuginfod servers have dwz files, but no dwo files. */
        entry_request_search(catalog, entry, companion->kind == COMPANION_DWZ);
        entry_update(catalog, entry);
    }
    return false;
}
