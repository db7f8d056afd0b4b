/* Loads the catalog, and tracks whether an agent or a search is expected to supply each binary. */
#include "collector/binaries/catalog.h"

#include <unistd.h>

#include "collector/binaries/catalog/entry.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/thread.h"

static void load_record(void *context, const struct binary_record *stored)
{
    struct catalog *catalog = context;
    struct entry *entry = entry_find_or_add(catalog, &stored->id);
    struct binary_record *record = &entry->known.record;
    *record = *stored;
    /* After a restart no file is awaited, until a batch that waits on disk refers to it again. */
    record->pending = record->is_searching = false;
    entry->changed = stored->pending || stored->is_searching;
    entry->is_sampled = record->path[0] != '\0';
    for (struct binary_file *file = record->files; file < record->files + FILE_ROLE_COUNT; file++) {
        if (!file->sha256[0])
            continue;
        AUTO_FREE char *path = string_format("%s/%s", catalog->files_dir, file->sha256);
        if (access(path, F_OK) == 0) {
            entry_index_file(catalog, entry, file);
        } else {
            /* The file is gone, as after a restore of only the database. */
            *file = (struct binary_file){0};
            entry->changed = true;
        }
    }
    if (entry->is_sampled && !binary_record_has_required_file(record))
        entry->agent_failure = string_copy("no agent has uploaded it");
}

static void load_missing_companion(void *context, const struct companion_record *reference)
{
    struct catalog *catalog = context;
    struct entry *entry = entry_find(catalog, &reference->referrer);
    if (!entry)
        return;
    const struct entry *companion = entry_find(catalog, &reference->companion.id);
    if (reference->companion.kind == COMPANION_DEBUGLINK) {
        free(entry->debuglink);
        entry->debuglink = memory_copy(&reference->companion, sizeof reference->companion);
    } else if (companion && companion->known.version) {
        /* The dwz or dwo file has arrived, but the collector stopped before it recorded that. */
        entry_save_companion(catalog, entry, &reference->companion, false);
        entry->must_rename = true;
    } else {
        catalog->missing_count += companion_set_add(&entry->missing, &reference->companion);
    }
}

struct catalog *catalog_create(struct store *store, const char *files_dir,
                               struct catalog_listener listener, struct error *err)
{
    struct catalog *catalog = NEW(struct catalog);
    *catalog = (struct catalog){store, files_dir, listener, .saved = PTHREAD_COND_INITIALIZER};
    catalog->files_lock = catalog->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    catalog->run = (uint64_t)arc4random() << 31 ^ arc4random();
    if (!file_make_dirs(files_dir, 0700, err) ||
        !store_each_binary(store, load_record, catalog, err) ||
        !store_each_companion(store, load_missing_companion, catalog, err)) {
        catalog_destroy(catalog);
        return NULL;
    }
    file_remove_unlisted(files_dir, &catalog->by_sha256);
    return catalog;
}

void catalog_destroy(struct catalog *catalog)
{
    if (!catalog)
        return;
    MAP_EACH (item, &catalog->entries)
        entry_destroy(map_pointer(item->value));
    map_deinit(&catalog->entries);
    map_deinit(&catalog->by_sha256);
    map_deinit(&catalog->by_crc);
    ARRAY_FREE(catalog->retired);
    free(catalog);
}

void catalog_maintain(struct catalog *catalog)
{
    HOLD_LOCK(&catalog->lock);
    if (!catalog->any_unsaved) {
        catalog_delete_retired_files(catalog);
        return;
    }
    catalog->any_unsaved = false;
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        if (entry->unsaved && entry->saves_in_flight == 0) {
            entry->changed = true;
            entry_update(catalog, entry);
        }
    }
}

void catalog_flush(struct catalog *catalog)
{
    HOLD_LOCK(&catalog->lock);
    while (catalog->saves_in_flight > 0)
        pthread_cond_wait(&catalog->saved, &catalog->lock);
}

void catalog_announce(struct catalog *catalog, const struct binary_ref *binary, bool available,
                      struct binary_snapshot *known)
{
    /* JIT and other generated code has a file only if an agent can upload a list of its symbols. */
    bool has_files = code_kind_has(binary->kind, CODE_HAS_BUILD_ID) ||
                     (code_kind_has(binary->kind, CODE_HAS_ID) && available);
    *known = (struct binary_snapshot){.record.kind = binary->kind};
    if (!has_files)
        return;
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = entry_find_or_add(catalog, &binary->id);
    entry->last_used_ms = clock_monotonic_ms();
    struct binary_record *record = &entry->known.record;
    bool is_first = !entry->is_sampled;
    if (is_first || (!record->path[0] && binary->name[0])) {
        /* A path that is too long loses its leading directories, so that the file name survives. */
        const char *path = binary->name;
        while (strlen(path) >= sizeof record->path && strchr(path + 1, '/'))
            path = strchr(path + 1, '/');
        binary_record_copy_text(record->path, sizeof record->path, path);
        entry->is_sampled = entry->changed = true;
    }
    if (is_first && !available) {
        string_replace(&entry->agent_failure, "no agent offers to upload it");
        entry->searches_for_code = true;
    }
    if (is_first) {
        record->kind = binary->kind;
        entry_request_search(catalog, entry, true);
    }
    bool is_offer = available && !entry->awaits_agent && !binary_record_has_required_file(record);
    entry->awaits_agent |= is_offer;
    if (entry->changed || is_offer)
        entry_update(catalog, entry);

    if (!code_kind_has(binary->kind, CODE_IS_JIT))
        *known = entry->known;
    known->record.pending = record->pending;
    known->record.kind = binary->kind;
}

bool catalog_is_pending(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = entry_find(catalog, id);
    return entry && entry->known.record.pending;
}

bool catalog_awaits_agent(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = entry_find(catalog, id);
    return entry && entry->awaits_agent;
}

void catalog_give_up_on_agents(struct catalog *catalog, const struct binary_id *id,
                               const char *reason)
{
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = entry_find(catalog, id);
    if (!entry || !entry->awaits_agent)
        return;
    entry->awaits_agent = false;
    string_replace(&entry->agent_failure, reason);
    /* Only the first failed upload starts a search. Agents offer the binary again in each batch. */
    if (!entry->searches_for_code &&
        code_kind_has(entry->known.record.kind, CODE_NEEDS_FILE_TO_UNWIND))
        entry_request_search(catalog, entry, true);
    entry->searches_for_code = true;
    entry_update(catalog, entry);
}

struct missing_files catalog_list_missing(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_LOCK(&catalog->lock);
    struct missing_files missing = {0};
    const struct entry *entry = entry_find(catalog, id);
    if (!entry) /* Retention deleted the binary while its search was waiting for a retry. */
        return missing;
    const struct binary_record *record = &entry->known.record;
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    missing.code = code_kind_has(record->kind, CODE_NEEDS_FILE_TO_UNWIND) &&
                   !binary_record_has_required_file(record) &&
                   (!entry->awaits_agent || entry->searches_for_code);
    missing.dwarf = !(names->features & FILE_HAS_DWARF);
    missing.trusted_dwarf = !missing.dwarf && names->source == FILE_SOURCE_AGENT;
    missing.has_build_id = record->files[FILE_ROLE_CODE].features & FILE_HAS_BUILD_ID;
    missing.debuglink = entry->debuglink ? *entry->debuglink : (struct companion){0};
    ARRAY_EACH (companion, entry->missing.list)
        ARRAY_PUSH(missing.companions, (struct missing_companion){companion->id, companion->kind});
    return missing;
}

void catalog_report_search(struct catalog *catalog, const struct binary_id *id, uint64_t round,
                           const char *failure)
{
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = entry_find(catalog, id);
    if (!entry)
        return;
    string_replace(&entry->search_failure, failure);
    if (round == entry->round && entry->known.record.is_searching) {
        entry->known.record.is_searching = false;
        entry->changed = true;
    }
    entry_update(catalog, entry);
}

void catalog_search_all(struct catalog *catalog)
{
    HOLD_LOCK(&catalog->lock);
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        entry_request_search(catalog, entry, true);
        entry_update(catalog, entry);
    }
}

bool catalog_describe(struct catalog *catalog, const struct binary_id *id,
                      struct binary_record *record)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = entry_find(catalog, id);
    if (entry)
        *record = entry->known.record;
    return entry != NULL;
}
