/* Adds files to the catalog, and matches binaries with their companion files.
 *
 * A companion has an ordinary entry under its own id. A dwz or dwo file stays in that entry, where
 * the namer looks it up. A file that a debuglink refers to also becomes the names file of the
 * binary with the link, so two entries can share one file. So do the units of a .dwp package. */
#include <stdio.h>

#include "collector/binaries/catalog/entry.h"
#include "collector/binaries/catalog/lending.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

enum {
    MAX_MISSING_OF_BINARY = 8192
}; /* The most missing dwz and dwo files of one binary. */

char *catalog_file_path(const struct catalog *catalog, const char *sha256)
{
    return string_format("%s/%s", catalog->files_dir, sha256);
}

char *catalog_incoming_template(const struct catalog *catalog)
{
    return string_format("%s/%sXXXXXX", catalog->files_dir, catalog->incoming_prefix);
}

static void drop_debuglink(struct catalog *catalog, struct entry *entry)
{
    if (entry->debuglink)
        entry_save_companion(catalog, entry, entry->debuglink, false);
    free(TAKE(entry->debuglink));
}

static void drop_missing(struct catalog *catalog, struct entry *entry)
{
    ARRAY_EACH (companion, entry->missing.list)
        entry_save_companion(catalog, entry, companion, false);
    catalog->missing_count -= entry->missing.list.count;
    companion_set_deinit(&entry->missing);
}

void entry_drop_companions(struct catalog *catalog, struct entry *entry)
{
    drop_debuglink(catalog, entry);
    drop_missing(catalog, entry);
}

void entry_replace_file(struct catalog *catalog, struct entry *entry, enum file_role role,
                        const struct binary_file *file)
{
    struct binary_record *record = &entry->known.record;
    struct binary_file old = record->files[role];
    record->files[role] = *file;
    record->gave_up_files = false;
    entry_set_version(entry);
    entry->changed = entry->has_new_file = true;
    if (old.sha256[0] && !binary_record_has_file(record, old.sha256))
        catalog_retire_file(catalog, &old);
    /* The namer will report which dwz and dwo files the new file lacks. */
    if (role == FILE_ROLE_NAMES && strcmp(old.sha256, file->sha256) != 0)
        drop_missing(catalog, entry);
    if (file->features & FILE_HAS_DWARF)
        drop_debuglink(catalog, entry);
}

/* Gives the entry the holder's names file, if that is what its .gnu_debuglink refers to. If both
 * have a build-id, a matching CRC is ignored, because it is weaker evidence than the ids. */
static void follow_debuglink(struct catalog *catalog, struct entry *entry,
                             const struct entry *holder)
{
    const struct binary_record *record = &entry->known.record;
    const struct binary_file *file = &holder->known.record.files[FILE_ROLE_NAMES];
    if (!entry->debuglink || holder == entry || !file->sha256[0] ||
        file->crc != entry->debuglink->crc ||
        (file->features & record->files[FILE_ROLE_CODE].features & FILE_HAS_BUILD_ID))
        return;
    drop_debuglink(catalog, entry);
    if (binary_record_prefers(record, FILE_ROLE_NAMES, file))
        entry_replace_file(catalog, entry, FILE_ROLE_NAMES, file);
}

static void find_debuglink(struct catalog *catalog, struct entry *entry)
{
    catalog_load_matches(catalog,
                         (struct binary_query){BINARIES_WITH_CRC, .number = entry->debuglink->crc});
    MAP_EACH (item, &catalog->entries)
        follow_debuglink(catalog, entry, map_pointer(item->value));
}

static void take_companion(struct catalog *catalog, struct entry *entry, const struct binary_id *id)
{
    struct companion found;
    if (!companion_set_take(&entry->missing, id, &found))
        return;
    catalog->missing_count--;
    entry_save_companion(catalog, entry, &found, false);
    entry->must_rename = true;
}

void entry_recheck_companions(struct catalog *catalog, struct entry *entry)
{
    for (size_t i = entry->missing.list.count; i-- > 0;) {
        struct binary_id id = entry->missing.list.items[i].id;
        const struct entry *holder = entry_find(catalog, &id);
        if (holder && holder->known.version)
            take_companion(catalog, entry, &id);
    }
}

/* Updates every binary that was missing this entry's file as its dwz, dwo or debuglink file. */
static void supply_as_companion(struct catalog *catalog, const struct entry *companion)
{
    const struct binary_id *id = &companion->known.record.id;
    uint32_t crc = companion->known.record.files[FILE_ROLE_NAMES].crc;
    struct binary_id_text hex = binary_id_format(id);
    catalog_load_matches(catalog, (struct binary_query){BINARIES_NEEDING, hex.text});
    catalog_load_matches(catalog, (struct binary_query){BINARIES_NEEDING, "", crc});
    AUTO_FREE ARRAY(struct entry *) served = {0};
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        if ((entry->debuglink && entry->debuglink->crc == crc) ||
            (entry->missing.list.count && map_get(&entry->missing.positions, binary_id_key(id))))
            ARRAY_PUSH(served, entry);
    }
    ARRAY_EACH (entry, served) {
        entry_check_file_sizes(catalog, *entry); /* Its locations are about to be named again. */
        take_companion(catalog, *entry, id);
        follow_debuglink(catalog, *entry, companion);
        entry_update(catalog, *entry);
    }
}

/* The entry may be NULL. */
static enum catalog_result compare_with_stored(const struct entry *entry,
                                               const struct binary_file *file)
{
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
    HOLD_CATALOG(catalog);
    if (!identity->layout)
        return compare_with_stored(entry_find(catalog, &identity->id), &file) == CATALOG_ADDED;
    struct binary_id id = identity->id;
    id.fingerprint = identity->layout;
    AUTO_FREE entry_list relatives = entry_list_relatives(catalog, &id);
    ARRAY_EACH (entry, relatives)
        if ((*entry)->is_sampled && compare_with_stored(*entry, &file) == CATALOG_ADDED)
            return true;
    /* If no binary has the build-id, the file is for a debuglink from a file without one. */
    id.fingerprint = 0;
    AUTO_FREE entry_list all = entry_list_relatives(catalog, &id);
    return all.count == 0;
}

bool entry_install(struct catalog *catalog, struct entry *entry, const struct binary_file *file,
                   unsigned roles, const struct companion *debuglink)
{
    const struct binary_record *record = &entry->known.record;
    bool improves_code = (roles & LEND_CODE) && binary_record_prefers(record, FILE_ROLE_CODE, file);
    bool improves_names =
        (roles & LEND_NAMES) && binary_record_prefers(record, FILE_ROLE_NAMES, file);
    if (!improves_code && !improves_names)
        return false;
    entry_touch(catalog, entry);
    entry->last_used_ms = clock_monotonic_ms();
    if (improves_code)
        entry_replace_file(catalog, entry, FILE_ROLE_CODE, file);
    if (improves_names)
        entry_replace_file(catalog, entry, FILE_ROLE_NAMES, file);
    if (improves_code && debuglink && debuglink->name[0] && !entry->debuglink &&
        !(binary_record_features(record) & FILE_HAS_DWARF)) {
        entry->debuglink = memory_copy(debuglink, sizeof *debuglink);
        entry_save_companion(catalog, entry, entry->debuglink, true);
        find_debuglink(catalog, entry);
        if (entry->debuglink)
            entry_request_search(catalog, entry, false);
    }
    /* This entry is saved last, so a wait for its save also covers the binaries that need it. */
    supply_as_companion(catalog, entry);
    entry->changed = true;
    entry_update(catalog, entry);
    return true;
}

/* Gives the file to the entry of identity->id, if it is better than that entry's. If *result is
 * CATALOG_ADDED already, another entry has moved the file in. */
static bool move_in(struct catalog *catalog, const struct identity *identity, const char *path,
                    struct binary_file *file, uint64_t *reserved_bytes, enum catalog_result *result,
                    struct error *err)
{
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find_or_add(catalog, &identity->id);
    if (!entry)
        return error_set(err, ERROR_SYSTEM, "the database cannot be read");
    bool is_stored = *result == CATALOG_ADDED;
    enum catalog_result comparison = compare_with_stored(entry, file);
    if (!is_stored)
        *result = comparison;
    if (comparison != CATALOG_ADDED)
        return true;
    if (!is_stored) {
        AUTO_FREE char *stored_path = catalog_file_path(catalog, file->sha256);
        if (rename(path, stored_path) != 0)
            return error_errno(err, "moving it to %s", stored_path);
        catalog_mark_checked(stored_path, file);
        catalog_count_file(catalog, file, reserved_bytes);
    }
    entry_install(catalog, entry, file, LEND_CODE | LEND_NAMES, &identity->debuglink);
    return true;
}

bool catalog_add_file(struct catalog *catalog, const struct identity *identity, const char *path,
                      const struct binary_file *file, uint64_t *reserved_bytes,
                      enum catalog_result *result, struct error *err)
{
    catalog_check_files(catalog, &identity->id, UINT64_MAX);
    struct binary_file stored = *file;
    *result = CATALOG_OUTRANKED;
    if (!move_in(catalog, identity, path, &stored, reserved_bytes, result, err))
        return false;
    for (size_t i = 1; i < identity->unit_count; i++) {
        struct identity unit = {.id = identity->unit_ids[i], .features = identity->features};
        if (!move_in(catalog, &unit, path, &stored, reserved_bytes, result, err))
            return false;
    }
    /* If a crash saves the record but not the move, the file counts as lost and is fetched again.
     */
    if (*result == CATALOG_ADDED && !file_sync_parent(path, err))
        return false;
    if (identity->unit_count > 1)
        catalog_flush(catalog);
    return true;
}

bool catalog_await_saves(struct catalog *catalog, const struct binary_id *id, struct error *err)
{
    HOLD_CATALOG(catalog);
    for (bool is_saving = true; is_saving;) {
        /* The list is made anew each time, because entries may have been evicted meanwhile. */
        AUTO_FREE entry_list relatives = entry_list_relatives(catalog, id);
        is_saving = false;
        ARRAY_EACH (entry, relatives) {
            if ((*entry)->saves_in_flight == 0 && (*entry)->unsaved)
                return error_set(err, ERROR_SYSTEM, "the database cannot be written");
            is_saving |= (*entry)->saves_in_flight > 0;
        }
        if (is_saving)
            pthread_cond_wait(&catalog->saved, &catalog->lock);
    }
    return true;
}

static bool find_holder(struct catalog *catalog, const char *sha256, struct binary_id *id)
{
    HOLD_CATALOG(catalog);
    const struct entry *entry = entry_find_by_file(catalog, sha256);
    if (entry)
        *id = entry->known.record.id;
    /* A package may have lost some of its units to a later one, and must be able to regain them. */
    return entry && !entry->unsaved &&
           !(binary_record_features(&entry->known.record) & FILE_HAS_SPLIT_UNITS);
}

bool catalog_has_file(struct catalog *catalog, const char *sha256, struct binary_id *id)
{
    return find_holder(catalog, sha256, id) &&
           catalog_check_files(catalog, id, CATALOG_QUICK_HASH_BYTES);
}

bool catalog_find_companion(void *context, const struct binary_record *binary,
                            const struct companion *companion, char sha256[65])
{
    struct catalog *catalog = context;
    catalog_check_files(catalog, &companion->id, UINT64_MAX);
    HOLD_CATALOG(catalog);
    struct entry *holder = entry_find(catalog, &companion->id);
    if (holder && holder->known.version && !companion->rejects_stored_file) {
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
