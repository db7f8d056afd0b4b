/* Creates the catalog, and tracks whether an agent or a search is expected to supply each binary.
 */
#include "collector/binaries/catalog.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

#include "collector/binaries/catalog/entry.h"
#include "collector/binaries/relatives.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

struct catalog *catalog_create(struct store *store, const char *files_dir, uint64_t max_bytes,
                               struct catalog_listener listener, struct error *err)
{
    int64_t used_bytes = 0, last_serial;
    if (!file_make_dirs(files_dir, 0700, err) ||
        !store_binary_figure(store, FIGURE_LAST_SERIAL, &last_serial, err) ||
        (max_bytes && !store_binary_figure(store, FIGURE_FILE_BYTES, &used_bytes, err)))
        return NULL;
    if (max_bytes)
        used_bytes += (int64_t)catalog_measure_sources(files_dir);
    if ((uint64_t)used_bytes > max_bytes)
        log_warning("%s holds %.1f MiB, but only %.1f MiB of --max-size are for binaries; new ones "
                    "are refused until enough are unused, or you raise the limit",
                    files_dir, (double)used_bytes / MIB, (double)max_bytes / MIB);
    uint64_t run;
    if (getentropy(&run, sizeof run) != 0) {
        error_errno(err, "reading random bytes");
        return NULL;
    }
    struct catalog *catalog = NEW(struct catalog);
    *catalog = (struct catalog){
        .store = store,
        .files_dir = files_dir,
        .listener = listener,
        .max_bytes = max_bytes,
        .run = run >> 1, /* It must fit a signed 64-bit integer. */
        .started_ms = clock_monotonic_ms(),
        .sharing_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .saved = PTHREAD_COND_INITIALIZER,
        .last_serial = last_serial,
        .failure_log.subject = "failures to read the list of binaries",
        .damage_log.subject = "damaged binaries",
        .used_bytes = (uint64_t)used_bytes,
    };
    TAILQ_INIT(&catalog->by_use);
    snprintf(catalog->incoming_prefix, sizeof catalog->incoming_prefix, "incoming-%" PRIx64 "-",
             catalog->run);
    catalog_start_walks(catalog);
    return catalog;
}

void catalog_stop_searches(struct catalog *catalog)
{
    if (!catalog)
        return;
    HOLD_CATALOG(catalog);
    catalog->listener.search = NULL;
    catalog->listener.cancel_search = NULL;
}

void catalog_destroy(struct catalog *catalog)
{
    if (!catalog)
        return;
    while (catalog->entries.count > 0)
        entry_evict(catalog, TAILQ_FIRST(&catalog->by_use));
    map_deinit(&catalog->entries);
    file_close_dir(&catalog->unvisited_files);
    ARRAY_FREE(catalog->retired);
    free(catalog);
}

void catalog_maintain(struct catalog *catalog)
{
    HOLD_CATALOG(catalog);
    if (!catalog->any_unsaved) {
        catalog_tidy_files(catalog);
        catalog_advance_walks(catalog);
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
    HOLD_CATALOG(catalog);
    while (catalog->saves_in_flight > 0)
        pthread_cond_wait(&catalog->saved, &catalog->lock);
}

/* Once a binary has a search, that brings it the files of its relatives. */
static bool may_adopt(struct catalog *catalog, const struct binary_ref *binary)
{
    HOLD_CATALOG(catalog);
    const struct entry *entry = entry_find(catalog, &binary->id);
    return code_kind_has(binary->kind, CODE_HAS_BUILD_ID) &&
           (!entry || (!entry->round && !binary_record_has_required_file(&entry->known.record)));
}

static bool was_seen_under_another_name(struct catalog *catalog, const struct binary_ref *binary)
{
    HOLD_CATALOG(catalog);
    const struct entry *entry = entry_find(catalog, &binary->id);
    return entry && entry->is_sampled &&
           strcmp(text_basename(entry->known.record.path), text_basename(binary->name)) != 0;
}

void catalog_announce(struct catalog *catalog, struct binary_ref *binary, bool available,
                      struct binary_snapshot *known)
{
    /* JIT and other generated code has a file only if an agent can upload a list of its symbols. */
    bool has_files = code_kind_has(binary->kind, CODE_HAS_BUILD_ID) ||
                     (code_kind_has(binary->kind, CODE_HAS_ID) && available);
    *known = (struct binary_snapshot){.record.kind = binary->kind};
    if (!has_files)
        return;
    if (binary->kind == CODE_ELF && !binary->id.fingerprint &&
        was_seen_under_another_name(catalog, binary)) {
        binary->id.fingerprint = relatives_guess_fingerprint(catalog, binary);
        available &= !binary->id.fingerprint; /* This agent could not be asked for that file. */
    }
    catalog_check_files(catalog, &binary->id, UINT64_MAX);
    if (may_adopt(catalog, binary))
        relatives_adopt(catalog, binary);
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find_or_add(catalog, &binary->id);
    if (!entry)
        return;
    entry_touch(catalog, entry);
    entry->last_used_ms = clock_monotonic_ms();
    struct binary_record *record = &entry->known.record;
    entry->changed |= record->gave_up_files;
    record->gave_up_files = false;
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
    if (is_first)
        record->kind = binary->kind;
    /* A binary that has come back into memory gets no new search on the servers unless it has no
     * file at all, or more binaries in use than the catalog holds would flood the servers. */
    if (!entry->round && (is_first || !entry->known.version))
        entry_request_search(catalog, entry, true);
    else if (!entry->round)
        entry_start_search(catalog, entry, false);
    bool is_offer = available && !entry->awaits_agent && binary_record_wants_upload(record) &&
                    entry_has_room_for_upload(catalog, entry);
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
    HOLD_CATALOG(catalog);
    const struct entry *entry = entry_find(catalog, id);
    return entry && entry->known.record.pending;
}

bool catalog_awaits_agent(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_CATALOG(catalog);
    const struct entry *entry = entry_find(catalog, id);
    return entry && entry->awaits_agent;
}

void catalog_give_up_on_agents(struct catalog *catalog, const struct binary_id *id,
                               const char *reason)
{
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, id);
    if (!entry || !entry->awaits_agent)
        return;
    entry->awaits_agent = false;
    entry->changed |= entry->known.record.refused_bytes > 0;
    entry->known.record.refused_bytes = 0;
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
    HOLD_CATALOG(catalog);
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
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, id);
    if (!entry || !entry->round)
        return;
    if (round == entry->round && entry->is_in_walk) {
        entry->is_in_walk = false;
        catalog->walk_searches--;
    }
    string_replace(&entry->search_failure, failure);
    if (round == entry->round && entry->known.record.is_searching) {
        entry->known.record.is_searching = false;
        entry->changed = true;
    }
    if (!entry->is_in_walk) /* The walk saves only the result of a whole search. */
        entry_update(catalog, entry);
}

void catalog_search_for(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_CATALOG(catalog);
    AUTO_FREE entry_list relatives = entry_list_relatives(catalog, id);
    ARRAY_EACH (entry, relatives) {
        if ((*entry)->round)
            continue;
        entry_request_search(catalog, *entry, false);
        if ((*entry)->changed)
            entry_update(catalog, *entry);
    }
}

bool catalog_describe(struct catalog *catalog, const struct binary_id *id,
                      struct binary_record *record)
{
    HOLD_CATALOG(catalog);
    const struct entry *entry = entry_find(catalog, id);
    if (entry)
        *record = entry->known.record;
    return entry != NULL;
}
