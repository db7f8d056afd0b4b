/* Decides for one binary which file is better, when to search, and when to save its record. */
#include "collector/binaries/catalog/entry.h"

#include "shared/base/text.h"
#include "shared/base/thread.h"

struct save {
    struct store_job job;
    struct catalog *catalog;
    struct entry *entry;
    struct binary_record record;
};

struct companion_save {
    struct store_job job;
    struct catalog *catalog;
    struct entry *entry;
    struct companion_record reference;
};

/* Ranks a file as a binary's code file or names file. A higher rank is better, and 0 means that the
 * file is unsuitable. Any file can claim any build-id, so for code the trust in its source counts
 * first. For names, DWARF beats symbols, and trust only breaks ties. */
static unsigned rank(const struct binary_file *file, enum file_role role)
{
    unsigned names = file->features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF);
    if (role == FILE_ROLE_NAMES)
        return 1 + names * 8 + file->source;
    return file->features & FILE_HAS_CODE ? 1 + file->source * 8 + names : 0;
}

static unsigned held_rank(const struct binary_record *record, enum file_role role)
{
    return record->files[role].sha256[0] ? rank(&record->files[role], role) : 0;
}

bool binary_record_is_outranked(const struct binary_record *record, enum file_role role,
                                const struct binary_file *file)
{
    return rank(file, role) > held_rank(record, role);
}

bool binary_record_prefers(const struct binary_record *record, enum file_role role,
                           const struct binary_file *file)
{
    unsigned new_rank = rank(file, role);
    /* An operator repairs a damaged file by adding a good one, so the newer file wins a tie. Newer
     * split DWARF wins too, because a compiler may give a changed unit its old dwo id. */
    bool is_repair = new_rank == held_rank(record, role) && file->source == FILE_SOURCE_OPERATOR;
    bool is_rebuilt = (file->features & record->files[role].features & FILE_HAS_SPLIT_UNITS) &&
                      file->source != FILE_SOURCE_AGENT;
    if (new_rank > 0 && (is_repair || is_rebuilt))
        return !binary_record_has_file(record, file->sha256);
    return binary_record_is_outranked(record, role, file);
}

bool binary_record_has_file(const struct binary_record *record, const char *sha256)
{
    return strcmp(record->files[FILE_ROLE_CODE].sha256, sha256) == 0 ||
           strcmp(record->files[FILE_ROLE_NAMES].sha256, sha256) == 0;
}

unsigned binary_record_features(const struct binary_record *record)
{
    return record->files[FILE_ROLE_CODE].features | record->files[FILE_ROLE_NAMES].features;
}

enum names_level binary_record_names_level(const struct binary_record *record)
{
    unsigned features = binary_record_features(record);
    if (features & FILE_HAS_DWARF)
        return NAMES_DWARF;
    return features & FILE_HAS_SYMBOLS ? NAMES_SYMBOLS : NAMES_NONE;
}

bool binary_record_has_required_file(const struct binary_record *record)
{
    bool needs_code = code_kind_has(record->kind, CODE_NEEDS_FILE_TO_UNWIND);
    return binary_record_features(record) & (needs_code ? FILE_HAS_CODE : FILE_HAS_SYMBOLS);
}

bool binary_record_wants_upload(const struct binary_record *record)
{
    return !binary_record_has_required_file(record) ||
           binary_record_names_level(record) < fingerprint_level(record->id.fingerprint);
}

bool binary_record_has_trusted_dwarf(const struct binary_record *record)
{
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    return (names->features & FILE_HAS_DWARF) && names->source != FILE_SOURCE_AGENT;
}

void binary_record_copy_text(char *out, size_t size, const char *text)
{
    AUTO_FREE char *valid = text_copy_utf8(text, strlen(text));
    size_t length = MIN(strlen(valid), size - 1);
    /* Do not cut in the middle of a character. */
    while (length > 0 && (valid[length] & 0xc0) == 0x80)
        length--;
    memcpy(out, valid, length);
    out[length] = '\0';
}

void companion_set_deinit(struct companion_set *set)
{
    ARRAY_FREE(set->list);
    map_deinit(&set->positions);
}

bool companion_set_add(struct companion_set *set, const struct companion *companion)
{
    uint64_t *position = map_slot(&set->positions, binary_id_key(&companion->id));
    if (*position)
        return false;
    ARRAY_PUSH(set->list, *companion);
    *position = set->list.count;
    return true;
}

bool companion_set_take(struct companion_set *set, const struct binary_id *id,
                        struct companion *taken)
{
    uint64_t position = set->list.count ? map_get(&set->positions, binary_id_key(id)) : 0;
    if (!position)
        return false;
    struct companion *slot = &set->list.items[position - 1];
    *taken = *slot;
    *slot = set->list.items[--set->list.count];
    map_put(&set->positions, binary_id_key(&slot->id), position);
    map_remove(&set->positions, binary_id_key(id));
    if (set->list.count == 0)
        companion_set_deinit(set);
    return true;
}

/* The version depends only on the files, so unwind rules stay cached while an entry is evicted. */
void entry_set_version(struct entry *entry)
{
    const struct binary_record *record = &entry->known.record;
    const struct binary_file *code = &record->files[FILE_ROLE_CODE];
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    const struct map_key parts[] = {binary_id_key(&record->id), map_key_of_string(code->sha256),
                                    map_key_of_string(names->sha256),
                                    MAP_KEY(code->checked_ctime_ns, names->checked_ctime_ns)};
    bool has_file = code->sha256[0] || names->sha256[0];
    entry->known.version = has_file ? map_key_of_bytes(parts, sizeof parts).low >> 1 | 1 : 0;
}

bool entry_start_search(struct catalog *catalog, struct entry *entry, bool include_servers)
{
    const struct binary_record *record = &entry->known.record;
    bool is_complete = binary_record_has_required_file(record) &&
                       binary_record_has_trusted_dwarf(record) && entry->missing.list.count == 0;
    if (!entry->is_sampled || is_complete || record->gave_up_files ||
        !code_kind_has(record->kind, CODE_HAS_BUILD_ID) || !catalog->listener.search)
        return false;
    entry->round = ++catalog->last_round;
    catalog->listener.search(catalog->listener.context, &record->id, entry->round, include_servers);
    return true;
}

void entry_request_search(struct catalog *catalog, struct entry *entry, bool include_servers)
{
    if (!entry_start_search(catalog, entry, include_servers))
        return;
    entry->changed |= !entry->known.record.is_searching;
    entry->known.record.is_searching = true;
}

void entry_cancel_search(struct catalog *catalog, struct entry *entry)
{
    if (entry->round && catalog->listener.cancel_search)
        catalog->listener.cancel_search(catalog->listener.context, &entry->known.record.id);
    entry->round = 0;
    free(TAKE(entry->search_failure));
}

static void on_saved(struct store_job *job, enum store_outcome outcome)
{
    AUTO_FREE struct save *save = CONTAINER_OF(job, struct save, job);
    struct catalog *catalog = save->catalog;
    HOLD_CATALOG(catalog);
    catalog->saves_in_flight--;
    save->entry->saves_in_flight--;
    save->entry->must_rename |= outcome == STORE_FAILED && job->force_renaming;
    save->entry->known.record.has_wrong_names |=
        outcome == STORE_FAILED && save->record.has_wrong_names;
    save->entry->has_new_file |= outcome == STORE_FAILED;
    save->entry->unsaved = outcome == STORE_FAILED || save->entry->must_rename;
    catalog->any_unsaved |= save->entry->unsaved;
    pthread_cond_broadcast(&catalog->saved);
}

static bool is_pending(const struct entry *entry)
{
    const struct binary_record *record = &entry->known.record;
    if (!binary_record_has_required_file(record))
        return entry->awaits_agent || record->is_searching;
    /* The code has no unwind tables, but a debug file that has them may still arrive. */
    return code_kind_has(record->kind, CODE_NEEDS_FILE_TO_UNWIND) &&
           (record->is_searching || entry->awaits_agent) &&
           !(binary_record_features(record) & (FILE_HAS_CFI | FILE_HAS_DWARF));
}

/* Appends which file is missing and why. Appends nothing until an upload or search has failed. */
static void explain(const struct catalog *catalog, const struct entry *entry, struct buffer *text)
{
    const struct binary_record *record = &entry->known.record;
    bool has_dwarf = binary_record_features(record) & FILE_HAS_DWARF;
    size_t companion_count = entry->missing.list.count;
    if (!binary_record_has_required_file(record)) {
        struct error refusal;
        const char *reason = entry->agent_failure;
        if (record->gave_up_files)
            reason = "it was idle, and was deleted to stay within --max-size";
        if (record->refused_bytes) {
            catalog_explain_no_room(catalog, record->refused_bytes, &refusal);
            reason = refusal.text;
        }
        if (!reason)
            return;
        const char *file = has_dwarf ? "executable" : "file";
        bool needs_code = code_kind_has(record->kind, CODE_NEEDS_FILE_TO_UNWIND);
        buffer_printf(text, "no %s: %s", needs_code ? file : "symbols", reason);
        if (entry->search_failure)
            buffer_printf(text, "%s%s", text_ends_with(reason, ":") ? " " : "; ",
                          entry->search_failure);
    } else if (entry->search_failure && !has_dwarf) {
        buffer_printf(text, "no debug file: %s%s",
                      entry->has_unfit_dwarf
                          ? "the stored one may be of another program with the same build-id; "
                          : "",
                      entry->search_failure);
    } else if (entry->search_failure && companion_count > 0) {
        buffer_printf(text, "no %s", text_basename(entry->missing.list.items[0].name));
        if (companion_count > 1)
            buffer_printf(text, " nor %zu more such files", companion_count - 1);
        buffer_printf(text, ": %s", entry->search_failure);
    }
}

void entry_update(struct catalog *catalog, struct entry *entry)
{
    struct binary_record *record = &entry->known.record, old = *record;
    entry->awaits_agent &= binary_record_wants_upload(record);
    if (!binary_record_wants_upload(record))
        record->refused_bytes = 0;
    if (entry->has_new_file)
        record->file_serial = ++catalog->last_serial;
    record->pending = is_pending(entry);
    SCOPED_BUFFER text = {0};
    explain(catalog, entry, &text);
    binary_record_copy_text(record->last_error, sizeof record->last_error, buffer_string(&text));
    if (entry->changed || entry->must_rename || record->pending != old.pending ||
        strcmp(old.last_error, record->last_error) != 0) {
        /* The job is submitted under the catalog's lock, so a binary's saves stay in order. */
        struct save *save = NEW(struct save);
        *save = (struct save){.catalog = catalog, .entry = entry, .record = *record};
        save->job = (struct store_job){STORE_JOB_BINARY, .binary = &save->record,
                                       .force_renaming = entry->must_rename, .done = on_saved};
        entry->changed = entry->must_rename = entry->has_new_file = false;
        record->has_wrong_names = false;
        entry->saves_in_flight++;
        catalog->saves_in_flight++;
        store_submit(catalog->store, &save->job);
    }
    if (old.pending && !record->pending)
        catalog->listener.pending_ended(catalog->listener.context);
}

/* A failed save needs no retry. A file that is still missing is noticed again when the binary is
 * next named, and a stale row that calls a file missing is deleted by the walk over all binaries.
 */
static void on_companion_saved(struct store_job *job, enum store_outcome outcome)
{
    (void)outcome;
    AUTO_FREE struct companion_save *save = CONTAINER_OF(job, struct companion_save, job);
    HOLD_CATALOG(save->catalog);
    save->entry->saves_in_flight--;
    pthread_cond_broadcast(&save->catalog->saved);
}

void entry_save_companion(struct catalog *catalog, struct entry *entry,
                          const struct companion *companion, bool is_missing)
{
    struct companion_save *save = NEW(struct companion_save);
    *save = (struct companion_save){.catalog = catalog, .entry = entry};
    entry->saves_in_flight++;
    save->reference = (struct companion_record){entry->known.record.id, *companion, is_missing};
    save->job = (struct store_job){STORE_JOB_COMPANION, .reference = &save->reference,
                                   .done = on_companion_saved};
    store_submit(catalog->store, &save->job);
}
