/* Keeps files_dir within its share of --max-size, and deletes the files that are not needed.
 *
 * used_bytes counts the files that binaries have, the replaced files that await deletion, and the
 * room that is reserved for files on their way in. */
#include <errno.h>
#include <unistd.h>

#include "collector/binaries/catalog/entry.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

enum {
    /* A replaced file is kept this long, because an unwinder or the namer may still open it. */
    RETIRED_FILE_GRACE_MS = 10 * 60 * 1000,
    /* A binary in stored stacks may lose its files if it has not been sampled for this long. */
    NAMED_IDLE_MS = 60 * 60 * 1000,
    FULL_PAUSE_MS = 1000, /* The time between two vain searches for files to delete. */
    CANDIDATES_PER_QUERY = 64,
    FIRST_RETRY_MS = 1000,
    MAX_RETRY_MS = 60 * 60 * 1000,
};

uint64_t catalog_in_blocks(uint64_t bytes)
{
    return (bytes + FILE_BLOCK_BYTES - 1) / FILE_BLOCK_BYTES * FILE_BLOCK_BYTES;
}

/* Removes the file from the list of replaced files. Returns whether it was there. */
static bool unretire(struct catalog *catalog, const char *sha256)
{
    ARRAY_EACH (retired, catalog->retired) {
        if (strcmp(retired->sha256, sha256) == 0) {
            *retired = catalog->retired.items[--catalog->retired.count];
            return true;
        }
    }
    return false;
}

/* If the store cannot be read, the file is assumed to be in use. */
static bool is_in_use(struct catalog *catalog, const char *sha256)
{
    uint64_t read_failures = catalog->read_failures;
    return entry_find_by_file(catalog, sha256) || catalog->read_failures != read_failures;
}

bool catalog_knows_file(struct catalog *catalog, const char *sha256)
{
    ARRAY_EACH (retired, catalog->retired)
        if (strcmp(retired->sha256, sha256) == 0)
            return true;
    return is_in_use(catalog, sha256);
}

static void unreserve(struct catalog *catalog, uint64_t *reserved_bytes)
{
    catalog->used_bytes -= MIN(*reserved_bytes, catalog->used_bytes);
    *reserved_bytes = 0;
}

void catalog_count_file(struct catalog *catalog, const struct binary_file *file,
                        uint64_t *reserved_bytes)
{
    unreserve(catalog, reserved_bytes);
    if (!unretire(catalog, file->sha256) && !entry_find_by_file(catalog, file->sha256))
        catalog->used_bytes += catalog_in_blocks(file->size);
}

void catalog_retire_file(struct catalog *catalog, const struct binary_file *file)
{
    unretire(catalog, file->sha256);
    struct retired_file retired = {.size = file->size,
                                   .delete_at_ms = clock_monotonic_ms() + RETIRED_FILE_GRACE_MS};
    memcpy(retired.sha256, file->sha256, sizeof retired.sha256);
    ARRAY_PUSH(catalog->retired, retired);
}

uint64_t catalog_delete_file(struct catalog *catalog, const char *sha256, uint64_t size)
{
    unretire(catalog, sha256);
    if (is_in_use(catalog, sha256))
        return 0;
    AUTO_FREE char *path = catalog_file_path(catalog, sha256);
    unlink(path);
    catalog->used_bytes -= MIN(catalog_in_blocks(size), catalog->used_bytes);
    catalog->deleted_count++;
    return size;
}

static void delete_retired_files(struct catalog *catalog, int64_t due_by_ms)
{
    for (size_t i = catalog->retired.count; i-- > 0;) {
        struct retired_file retired = catalog->retired.items[i];
        if (retired.delete_at_ms <= due_by_ms)
            catalog_delete_file(catalog, retired.sha256, retired.size);
    }
}

/* Deletes the files of a record that no entry has any more. Returns the bytes freed. */
static uint64_t delete_files(struct catalog *catalog, const struct binary_record *record)
{
    const struct binary_file *code = &record->files[FILE_ROLE_CODE];
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    uint64_t bytes = code->sha256[0] ? catalog_delete_file(catalog, code->sha256, code->size) : 0;
    if (names->sha256[0] && strcmp(names->sha256, code->sha256) != 0)
        bytes += catalog_delete_file(catalog, names->sha256, names->size);
    return bytes;
}

static bool was_used_after(const struct entry *entry, int64_t since_ms)
{
    return entry->last_used_ms && entry->last_used_ms > since_ms;
}

bool catalog_release(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes)
{
    struct catalog *catalog = context;
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, id);
    if (!entry)
        return true;
    if (was_used_after(entry, since_ms) || entry_is_busy(entry))
        return false;
    struct binary_record record = entry->known.record;
    entry_clear(catalog, entry);
    entry->is_deleted = true;
    entry_touch(catalog, entry);
    *bytes += delete_files(catalog, &record) + catalog_release_sources(catalog, &record.id);
    return true;
}

uint64_t catalog_deleted_count(struct catalog *catalog)
{
    HOLD_CATALOG(catalog);
    return catalog->deleted_count;
}

static bool fits(const struct catalog *catalog, uint64_t bytes)
{
    return !catalog->max_bytes || catalog->used_bytes + bytes <= catalog->max_bytes;
}

void entry_delete_files(struct catalog *catalog, struct entry *entry)
{
    struct binary_record *record = &entry->known.record, old = *record;
    entry_cancel_search(catalog, entry);
    entry_drop_companions(catalog, entry);
    memset(record->files, 0, sizeof record->files);
    entry_set_version(entry);
    entry->changed = true;
    entry_update(catalog, entry);
    delete_files(catalog, &old);
}

/* Deletes the binary's files, but keeps its record. It is searched for when it is next sampled. */
static void give_up_files(struct catalog *catalog, struct entry *entry)
{
    struct binary_record *record = &entry->known.record;
    if (record->files[FILE_ROLE_CODE].source == FILE_SOURCE_OPERATOR ||
        record->files[FILE_ROLE_NAMES].source == FILE_SOURCE_OPERATOR)
        return;
    record->gave_up_files = true;
    entry_delete_files(catalog, entry);
}

/* Deletes the files of the binaries that match and are idle, oldest first, until `bytes` fit. */
static void delete_idle_files(struct catalog *catalog, enum binary_match match, int64_t since_ms,
                              uint64_t bytes)
{
    struct binary_query query = {match, .limit = CANDIDATES_PER_QUERY};
    for (bool has_more = true; has_more && !fits(catalog, bytes);) {
        AUTO_FREE binary_list list = catalog_query(catalog, query);
        has_more = list.count == query.limit;
        for (size_t i = 0; i < list.count && !fits(catalog, bytes); i++) {
            query.number = list.items[i].position;
            struct entry *entry = entry_find(catalog, &list.items[i].id);
            if (entry && entry->known.version && !entry_is_busy(entry) &&
                !was_used_after(entry, since_ms))
                give_up_files(catalog, entry);
        }
    }
}

/* Returns whether `bytes` more fit, after deleting the files that can be spared, if necessary. */
static bool make_room(struct catalog *catalog, uint64_t bytes)
{
    int64_t now_ms = clock_monotonic_ms(), parked_s;
    if (fits(catalog, bytes) || now_ms < catalog->full_until_ms ||
        !store_binary_figure(catalog->store, FIGURE_LONGEST_PARKED_S, &parked_s,
                             &(struct error){0}))
        return fits(catalog, bytes);
    delete_retired_files(catalog, now_ms + RETIRED_FILE_GRACE_MS - BINARY_IN_FLIGHT_MS);
    /* A parked batch needs the binaries that it named when it arrived. */
    int64_t since_ms = now_ms - parked_s * 1000 - BINARY_IN_FLIGHT_MS;
    delete_idle_files(catalog, BINARIES_IN_NO_STACK, since_ms, bytes);
    /* Only the running collector knows which of the binaries in stored stacks are still sampled. */
    if (now_ms - catalog->started_ms > NAMED_IDLE_MS)
        delete_idle_files(catalog, BINARIES_NAMED, MIN(since_ms, now_ms - NAMED_IDLE_MS), bytes);
    if (!fits(catalog, bytes))
        catalog->full_until_ms = clock_monotonic_ms() + FULL_PAUSE_MS;
    return fits(catalog, bytes);
}

void catalog_tidy_files(struct catalog *catalog)
{
    delete_retired_files(catalog, clock_monotonic_ms());
    make_room(catalog, 0); /* The limit may be lower than in the last run. */
}

bool catalog_explain_no_room(const struct catalog *catalog, uint64_t bytes, struct error *err)
{
    if (catalog->max_bytes)
        error_set(err, ERROR_INPUT,
                  "it needs at least %.1f MiB, more than %sthe %.1f MiB of the collector's "
                  "--max-size that are for binaries; raise that limit",
                  MAX((double)bytes / MIB, 0.1),
                  catalog_in_blocks(bytes) > catalog->max_bytes ? "" : "is left of ",
                  (double)catalog->max_bytes / MIB);
    else
        error_set(err, ERROR_INPUT, "it did not fit in an earlier --max-size");
    err->errno_value = EDQUOT;
    return false;
}

bool catalog_reserve(struct catalog *catalog, uint64_t bytes, uint64_t *reserved_bytes,
                     struct error *err)
{
    if (bytes <= *reserved_bytes)
        return true;
    HOLD_CATALOG(catalog);
    uint64_t more = catalog_in_blocks(bytes) - *reserved_bytes;
    bool could_fit = bytes <= catalog->max_bytes && catalog_in_blocks(bytes) <= catalog->max_bytes;
    if (catalog->max_bytes && !(could_fit && make_room(catalog, more)))
        return catalog_explain_no_room(catalog, bytes, err);
    catalog->used_bytes += more;
    *reserved_bytes += more;
    return true;
}

void catalog_unreserve(struct catalog *catalog, uint64_t *reserved_bytes)
{
    HOLD_CATALOG(catalog);
    unreserve(catalog, reserved_bytes);
}

void catalog_refuse_upload(struct catalog *catalog, const struct binary_id *id, uint64_t bytes)
{
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, id);
    if (!entry || !binary_record_wants_upload(&entry->known.record))
        return;
    if (entry->awaits_agent)
        entry->retry_delay_ms = MIN(MAX(2 * entry->retry_delay_ms, FIRST_RETRY_MS), MAX_RETRY_MS);
    entry->retry_at_ms = clock_monotonic_ms() + entry->retry_delay_ms;
    entry->known.record.refused_bytes = MAX(entry->known.record.refused_bytes, bytes);
    entry->awaits_agent = false;
    entry->changed = true;
    entry_update(catalog, entry);
}

bool entry_has_room_for_upload(struct catalog *catalog, const struct entry *entry)
{
    uint64_t bytes = catalog_in_blocks(entry->known.record.refused_bytes);
    if (bytes == 0 || !catalog->max_bytes)
        return true;
    return bytes <= catalog->max_bytes && clock_monotonic_ms() >= entry->retry_at_ms &&
           make_room(catalog, bytes);
}
