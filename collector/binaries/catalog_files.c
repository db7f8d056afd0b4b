/* The part of the catalog that takes files in, and joins binaries with their companions.
 *
 * A companion is an entry like any other, under its own id. A dwz or dwo file stays there and is
 * handed to the namer. A file that a debuglink names also becomes the names of the binary. */
#include <stdio.h>
#include <unistd.h>

#include "collector/binaries/entry.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/thread.h"

enum {
    /* Workers and the namer may still be about to open a file that was replaced. */
    RETIRED_FILE_GRACE_MS = 10 * 60 * 1000,
    MAX_NEEDS_OF_BINARY = 8192,
    MAX_NEEDS = 65536,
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
        if (holdings_include(&((struct entry *)map_pointer(item->value))->known.record, sha256))
            return true;
    return false;
}

void catalog_delete_retired_files(struct catalog *catalog)
{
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
        entry_save_need(catalog, entry, entry->debuglink, false);
    free(TAKE(entry->debuglink));
}

/* Other DWARF has other companions, which naming will tell. */
static void drop_needs(struct catalog *catalog, struct entry *entry)
{
    ARRAY_EACH (companion, entry->needs.list)
        entry_save_need(catalog, entry, companion, false);
    catalog->need_count -= entry->needs.list.count;
    needs_deinit(&entry->needs);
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
    if (old.sha256[0] && !holdings_include(record, old.sha256))
        ARRAY_PUSH(catalog->retired, old);
    if (role == FILE_ROLE_NAMES && strcmp(old.sha256, file->sha256) != 0)
        drop_needs(catalog, entry);
    if (file->features & FILE_HAS_DWARF)
        drop_debuglink(catalog, entry);
}

/* A CRC is too short to overrule build-ids, so it counts only where one side has none. */
static void follow_debuglink(struct catalog *catalog, struct entry *entry)
{
    const struct entry *holder =
        entry->debuglink ? map_get_pointer(&catalog->by_crc, MAP_KEY(entry->debuglink->crc, 0))
                         : NULL;
    if (!holder || holder == entry)
        return;
    const struct binary_record *record = &entry->known.record;
    const struct binary_file *file = &holder->known.record.files[FILE_ROLE_NAMES];
    if (file->crc != entry->debuglink->crc ||
        (file->features & record->files[FILE_ROLE_CODE].features & FILE_HAS_BUILD_ID))
        return;
    drop_debuglink(catalog, entry);
    if (holdings_would_improve(record, FILE_ROLE_NAMES, file))
        replace_file(catalog, entry, FILE_ROLE_NAMES, file);
}

static void note_debuglink(struct catalog *catalog, struct entry *entry,
                           const struct companion *debuglink)
{
    if (!debuglink->name[0] || entry->debuglink ||
        (holdings_features(&entry->known.record) & FILE_HAS_DWARF))
        return;
    entry->debuglink = memory_copy(debuglink, sizeof *debuglink);
    entry_save_need(catalog, entry, debuglink, true);
    follow_debuglink(catalog, entry);
    if (entry->debuglink)
        entry_seek(catalog, entry, false);
}

static void serve_needers(struct catalog *catalog, const struct entry *companion)
{
    const struct binary_record *record = &companion->known.record;
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        struct companion met;
        if (needs_take(&entry->needs, &record->id, &met)) {
            catalog->need_count--;
            entry_save_need(catalog, entry, &met, false);
            entry->must_rename = true;
            entry_update(catalog, entry);
        }
        if (entry->debuglink && entry->debuglink->crc == record->files[FILE_ROLE_NAMES].crc) {
            follow_debuglink(catalog, entry);
            entry_update(catalog, entry);
        }
    }
}

static enum catalog_verdict judge(struct catalog *catalog, const struct binary_id *id,
                                  const struct binary_file *file)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = entry_find(catalog, id);
    if (!entry || holdings_would_improve(&entry->known.record, FILE_ROLE_CODE, file) ||
        holdings_would_improve(&entry->known.record, FILE_ROLE_NAMES, file))
        return CATALOG_ADDED;
    return holdings_include(&entry->known.record, file->sha256) ? CATALOG_HELD : CATALOG_SURPASSED;
}

bool catalog_would_take(struct catalog *catalog, const struct identity *identity,
                        enum file_source source)
{
    struct binary_file file = {.features = identity->features, .source = source};
    return judge(catalog, &identity->id, &file) == CATALOG_ADDED;
}

static void install(struct catalog *catalog, const struct identity *identity,
                    const struct binary_file *file)
{
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = entry_find_or_add(catalog, &identity->id);
    entry->wanted_ms = clock_monotonic_ms();
    bool improves[FILE_ROLE_COUNT];
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        improves[role] = holdings_would_improve(&entry->known.record, role, file);
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        if (improves[role])
            replace_file(catalog, entry, role, file);
    if (improves[FILE_ROLE_CODE])
        note_debuglink(catalog, entry, &identity->debuglink);
    serve_needers(catalog, entry); /* First, so that awaiting this entry's save awaits theirs. */
    entry->changed = true;
    entry_update(catalog, entry);
}

static bool move_in(struct catalog *catalog, const struct identity *identity, const char *path,
                    const struct binary_file *file, enum catalog_verdict *verdict,
                    struct error *err)
{
    HOLD_LOCK(&catalog->files_lock);
    *verdict = judge(catalog, &identity->id, file);
    if (*verdict != CATALOG_ADDED)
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
                      const struct binary_file *file, enum catalog_verdict *verdict,
                      struct error *err)
{
    if (!move_in(catalog, identity, path, file, verdict, err))
        return false;
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry;
    while ((entry = entry_find(catalog, &identity->id)) && entry->saves_in_flight > 0)
        pthread_cond_wait(&catalog->saved, &catalog->lock);
    return !entry || !entry->unsaved ||
           error_set(err, ERROR_SYSTEM, "the database cannot be written");
}

bool catalog_holds(struct catalog *catalog, const char *sha256, struct binary_id *id)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = map_get_pointer(&catalog->by_sha256, map_key_of_string(sha256));
    if (!entry || entry->unsaved || !holdings_include(&entry->known.record, sha256))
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

/* Returns the size of the files that no other entry shares. */
static uint64_t delete_entry(struct catalog *catalog, struct entry *entry)
{
    const struct binary_record *record = &entry->known.record;
    map_remove(&catalog->entries, binary_id_key(&record->id));
    unindex(&catalog->by_sha256, entry);
    unindex(&catalog->by_crc, entry);
    catalog->need_count -= entry->needs.list.count;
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

static bool is_wanted(const struct entry *entry, int64_t since_ms)
{
    return (entry->wanted_ms && entry->wanted_ms > since_ms) || entry->saves_in_flight > 0 ||
           entry->known.record.pending || entry->known.record.is_sought;
}

static bool release(struct catalog *catalog, const struct binary_id *id, int64_t since_ms,
                    uint64_t *bytes)
{
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = entry_find(catalog, id);
    if (entry && is_wanted(entry, since_ms))
        return false;
    if (entry)
        *bytes += delete_entry(catalog, entry);
    return true;
}

bool catalog_release(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes)
{
    struct catalog *catalog = context;
    HOLD_LOCK(&catalog->files_lock);
    return release(catalog, id, since_ms, bytes);
}

uint64_t catalog_release_count(struct catalog *catalog)
{
    HOLD_LOCK(&catalog->lock);
    return catalog->release_count;
}

static bool has_same_names(const struct binary_record *a, const struct binary_record *b)
{
    return strcmp(a->files[FILE_ROLE_NAMES].sha256, b->files[FILE_ROLE_NAMES].sha256) == 0;
}

bool catalog_find_companion(void *context, const struct binary_record *needer,
                            const struct companion *companion, char sha256[65])
{
    struct catalog *catalog = context;
    HOLD_LOCK(&catalog->lock);
    struct entry *holder = entry_find(catalog, &companion->id);
    if (holder && holder->known.version) {
        holder->wanted_ms = clock_monotonic_ms();
        memcpy(sha256, holder->known.record.files[FILE_ROLE_NAMES].sha256, 65);
        return sha256[0] != '\0';
    }
    struct entry *entry = entry_find(catalog, &needer->id);
    if (entry && companion->id.size > 0 && has_same_names(needer, &entry->known.record) &&
        entry->needs.list.count < MAX_NEEDS_OF_BINARY && catalog->need_count < MAX_NEEDS &&
        needs_add(&entry->needs, companion)) {
        catalog->need_count++;
        entry_save_need(catalog, entry, companion, true);
        entry_seek(catalog, entry, companion->kind == COMPANION_DWZ);
        entry_update(catalog, entry);
    }
    return false;
}
