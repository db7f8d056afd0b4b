/* Keeps the recently used binaries in memory, and loads the others from the store on demand.
 *
 * An entry that differs from the store, or that somebody waits for, is never evicted. The store and
 * the entries in memory together are therefore always complete. To find binaries by anything but
 * their id, a caller loads those that match in the store, and then looks through the entries. */
#include "collector/binaries/catalog/entry.h"

#include "shared/base/log.h"

enum {
    MAX_ENTRIES = 4096, /* They take about 3 KiB each. */
    MAX_BUSY_SKIPS = 8, /* How many busy entries one call of evict_entries passes over. */
};

static void note_read_failure(struct catalog *catalog, const struct error *err)
{
    if (log_budget_take(&catalog->failure_log))
        log_error("%s", err->text);
    catalog->read_failures++;
}

void entry_touch(struct catalog *catalog, struct entry *entry)
{
    TAILQ_REMOVE(&catalog->by_use, entry, link);
    TAILQ_INSERT_TAIL(&catalog->by_use, entry, link);
}

void entry_clear(struct catalog *catalog, struct entry *entry)
{
    struct binary_id id = entry->known.record.id;
    entry_cancel_search(catalog, entry);
    catalog->missing_count -= entry->missing.list.count;
    free(entry->agent_failure);
    free(entry->debuglink);
    companion_set_deinit(&entry->missing);
    *entry = (struct entry){.link = entry->link, .known.record.id = id};
}

void entry_evict(struct catalog *catalog, struct entry *entry)
{
    entry_clear(catalog, entry);
    map_remove(&catalog->entries, binary_id_key(&entry->known.record.id));
    TAILQ_REMOVE(&catalog->by_use, entry, link);
    free(entry);
}

bool entry_is_busy(const struct entry *entry)
{
    return entry->saves_in_flight > 0 || entry->unsaved || entry->known.record.pending ||
           entry->known.record.is_searching || entry->is_in_walk;
}

static void evict_entries(struct catalog *catalog)
{
    for (int skips = 0; skips < MAX_BUSY_SKIPS && (catalog->entries.count > MAX_ENTRIES ||
                                                   catalog->missing_count > MAX_MISSING);) {
        struct entry *entry = TAILQ_FIRST(&catalog->by_use);
        if (entry_is_busy(entry)) {
            entry_touch(catalog, entry);
            skips++;
        } else {
            entry_evict(catalog, entry);
        }
    }
}

void catalog_unlock(struct catalog **catalog)
{
    evict_entries(*catalog);
    pthread_mutex_unlock(&(*catalog)->lock);
}

/* A new entry is the first to be evicted, so a mere lookup does not displace a binary in use. */
static struct entry *add_entry(struct catalog *catalog, const struct binary_id *id)
{
    struct entry *entry = NEW(struct entry);
    entry->known.record.id = *id;
    map_put_pointer(&catalog->entries, binary_id_key(id), entry);
    TAILQ_INSERT_HEAD(&catalog->by_use, entry, link);
    return entry;
}

static void fill_entry(struct catalog *catalog, struct entry *entry,
                       const struct stored_binary *stored)
{
    struct binary_record *record = &entry->known.record;
    *record = stored->record;
    /* An awaited binary is never evicted, so these were set by a collector that has stopped. No
     * file is awaited until a batch refers to the binary again. */
    entry->changed = record->pending || record->is_searching;
    record->pending = record->is_searching = false;
    entry->is_sampled = record->path[0] != '\0';
    entry_set_version(entry);
    if (entry->is_sampled && !binary_record_has_required_file(record))
        entry->agent_failure = string_copy("no agent has uploaded it");
    ARRAY_EACH (companion, stored->missing) {
        if (companion->kind != COMPANION_DEBUGLINK)
            catalog->missing_count += companion_set_add(&entry->missing, companion);
        else if (!entry->debuglink)
            entry->debuglink = memory_copy(companion, sizeof *companion);
    }
}

static struct entry *find(struct catalog *catalog, const struct binary_id *id, bool adds)
{
    struct entry *entry = map_get_pointer(&catalog->entries, binary_id_key(id));
    if (entry) {
        entry->is_deleted &= !adds;
        return entry->is_deleted ? NULL : entry;
    }
    AUTO_FREE struct stored_binary stored = {0};
    struct error err;
    if (!store_load_binary(catalog->store, id, &stored, &err)) {
        note_read_failure(catalog, &err);
        return NULL;
    }
    if (stored.exists || adds)
        entry = add_entry(catalog, id);
    if (stored.exists)
        fill_entry(catalog, entry, &stored);
    return entry;
}

struct entry *entry_find(struct catalog *catalog, const struct binary_id *id)
{
    return find(catalog, id, false);
}

struct entry *entry_find_or_add(struct catalog *catalog, const struct binary_id *id)
{
    return find(catalog, id, true);
}

binary_list catalog_query(struct catalog *catalog, struct binary_query query)
{
    binary_list list = {0};
    struct error err;
    if (!store_list_binaries(catalog->store, &query, &list, &err))
        note_read_failure(catalog, &err);
    return list;
}

void catalog_load_matches(struct catalog *catalog, struct binary_query query)
{
    AUTO_FREE binary_list list = catalog_query(catalog, query);
    ARRAY_EACH (binary, list)
        entry_find(catalog, &binary->id);
}

struct entry *entry_find_by_file(struct catalog *catalog, const char *sha256)
{
    struct entry *entry;
    AUTO_FREE binary_list list =
        catalog_query(catalog, (struct binary_query){BINARIES_WITH_SHA256, sha256});
    ARRAY_EACH (binary, list)
        if ((entry = entry_find(catalog, &binary->id)) &&
            binary_record_has_file(&entry->known.record, sha256))
            return entry;
    TAILQ_FOREACH(entry, &catalog->by_use, link)
    if (entry_is_busy(entry) && binary_record_has_file(&entry->known.record, sha256))
        return entry;
    return NULL;
}
