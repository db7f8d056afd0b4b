#include "collector/binaries/entry.h"

#include "shared/base/thread.h"

struct save {
    struct store_job job;
    struct catalog *catalog;
    struct entry *entry;
    struct binary_record record;
};

struct need_save {
    struct store_job job;
    struct binary_need need;
};

struct entry *entry_find(const struct catalog *catalog, const struct binary_id *id)
{
    return map_get_pointer(&catalog->entries, binary_id_key(id));
}

struct entry *entry_find_or_add(struct catalog *catalog, const struct binary_id *id)
{
    struct entry *entry = entry_find(catalog, id);
    if (!entry) {
        entry = NEW(struct entry);
        entry->known.record.id = *id;
        map_put_pointer(&catalog->entries, binary_id_key(id), entry);
    }
    return entry;
}

void entry_destroy(struct entry *entry)
{
    free(entry->agent_failure);
    free(entry->search_failure);
    free(entry->debuglink);
    needs_deinit(&entry->needs);
    free(entry);
}

void entry_seek(struct catalog *catalog, struct entry *entry, bool servers_too)
{
    struct binary_record *record = &entry->known.record;
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    bool is_complete = holdings_are_supplied(record) && (names->features & FILE_HAS_DWARF) &&
                       names->source != FILE_SOURCE_AGENT && entry->needs.list.count == 0;
    if (!entry->is_sampled || is_complete || record->kind == CODE_ANONYMOUS)
        return;
    entry->changed |= !record->is_sought;
    record->is_sought = true;
    catalog->listener.seek(catalog->listener.context, &record->id, ++entry->round, servers_too);
}

static void on_saved(struct store_job *job, enum store_outcome outcome)
{
    AUTO_FREE struct save *save = CONTAINER_OF(job, struct save, job);
    struct catalog *catalog = save->catalog;
    HOLD_LOCK(&catalog->lock);
    catalog->saves_in_flight--;
    save->entry->saves_in_flight--;
    save->entry->must_rename |= outcome == STORE_FAILED && job->renames;
    save->entry->unsaved = outcome == STORE_FAILED || save->entry->must_rename;
    catalog->any_unsaved |= save->entry->unsaved;
    pthread_cond_broadcast(&catalog->saved);
}

/* Submitting under the lock keeps a binary's saves in order. */
static void submit_save(struct catalog *catalog, struct entry *entry)
{
    struct save *save = NEW(struct save);
    *save = (struct save){
        .job = {STORE_JOB_BINARY, .binary = &save->record, .renames = entry->must_rename,
                .done = on_saved},
        .catalog = catalog,
        .entry = entry,
        .record = entry->known.record,
    };
    entry->changed = entry->must_rename = false;
    entry->saves_in_flight++;
    catalog->saves_in_flight++;
    store_submit(catalog->store, &save->job);
}

static bool is_pending(const struct entry *entry)
{
    const struct binary_record *record = &entry->known.record;
    if (!holdings_are_supplied(record))
        return entry->awaits_agent || record->is_sought;
    return record->kind == CODE_ELF && record->is_sought &&
           !(holdings_features(record) & (FILE_HAS_CFI | FILE_HAS_DWARF));
}

void entry_update(struct catalog *catalog, struct entry *entry)
{
    struct binary_record *record = &entry->known.record;
    bool was_pending = record->pending;
    char old_error[sizeof record->last_error];
    memcpy(old_error, record->last_error, sizeof old_error);

    entry->awaits_agent &= !holdings_are_supplied(record);
    record->pending = is_pending(entry);
    holdings_explain(record, &(struct shortfall){entry->agent_failure, entry->search_failure,
                                                 entry->needs.list.items, entry->needs.list.count});
    if (entry->changed || entry->must_rename || record->pending != was_pending ||
        strcmp(old_error, record->last_error) != 0)
        submit_save(catalog, entry);
    if (was_pending && !record->pending)
        catalog->listener.settled(catalog->listener.context);
}

/* A failure is left alone: a need is found again when the binary is next named, and one that is met
 * is dropped at the next start. */
static void on_need_saved(struct store_job *job, enum store_outcome outcome)
{
    (void)outcome;
    free(CONTAINER_OF(job, struct need_save, job));
}

void entry_save_need(struct catalog *catalog, const struct entry *entry,
                     const struct companion *companion, bool is_lacking)
{
    struct need_save *save = NEW(struct need_save);
    save->need = (struct binary_need){entry->known.record.id, *companion, is_lacking};
    save->job = (struct store_job){STORE_JOB_NEED, .need = &save->need, .done = on_need_saved};
    store_submit(catalog->store, &save->job);
}
