/* Visits all stored binaries, and all files in files_dir, a few at a time in the background.
 *
 * The walk over the binaries goes from the newest to the oldest. It drops their lost files, and
 * searches once for better ones. It runs after a start, after a SIGHUP and every few hours.
 * `farstack status --wait` waits only for the first page of the first two. The walk over the files
 * runs once, and deletes what an earlier collector left behind. */
#include <unistd.h>

#include "collector/binaries/catalog/entry.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    FIRST_PAGE = 1024,
    PAGE = 128, /* The binaries or files that one step visits. */
    WALK_PAUSE_MS = 6 * 60 * 60 * 1000,
};

static void visit_binary(struct catalog *catalog, struct entry *entry, bool is_awaited)
{
    entry_check_file_sizes(catalog, entry);
    entry_recheck_companions(catalog, entry);
    if (is_awaited) {
        entry_request_search(catalog, entry, true);
    } else if (!entry->is_in_walk && entry_start_search(catalog, entry, true)) {
        entry->is_in_walk = true;
        catalog->walk_searches++;
    }
    /* Without a search, an update would forget why the last one failed. */
    if (entry->changed || entry->must_rename)
        entry_update(catalog, entry);
}

static void visit_page(struct catalog *catalog, size_t limit, bool is_awaited)
{
    AUTO_FREE binary_list list = catalog_query(
        catalog,
        (struct binary_query){BINARIES_BEFORE, .number = catalog->walk_position, .limit = limit});
    ARRAY_EACH (binary, list) {
        catalog->walk_position = binary->position;
        struct entry *entry = entry_find(catalog, &binary->id);
        if (entry)
            visit_binary(catalog, entry, is_awaited);
    }
    if (list.count < limit) {
        catalog->walk_position = INT64_MAX;
        catalog->walk_at_ms = clock_monotonic_ms() + WALK_PAUSE_MS;
    }
}

void catalog_search_all(struct catalog *catalog)
{
    HOLD_CATALOG(catalog);
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        if (entry->last_used_ms) {
            entry_request_search(catalog, entry, true);
            entry_update(catalog, entry);
        }
    }
    catalog->walk_position = INT64_MAX;
    catalog->walk_at_ms = 0;
    visit_page(catalog, FIRST_PAGE, true);
}

/* Returns whether there may be more binaries after the position. */
static bool end_page_of_waits(struct catalog *catalog, struct binary_query *query)
{
    HOLD_CATALOG(catalog);
    AUTO_FREE binary_list list = catalog_query(catalog, *query);
    ARRAY_EACH (binary, list) {
        query->number = binary->position;
        struct entry *entry = entry_find(catalog, &binary->id);
        if (entry) /* Loading the entry has ended its wait. */
            entry_update(catalog, entry);
    }
    return list.count == query->limit;
}

static bool is_leftover(struct catalog *catalog, const char *name)
{
    if (text_starts_with(name, "incoming-"))
        return !text_starts_with(name, catalog->incoming_prefix);
    /* The directory may also hold files that a user put there, which must never be deleted. */
    return strspn(name, "0123456789abcdef") == SHA256_HEX_LENGTH && !name[SHA256_HEX_LENGTH] &&
           !catalog_knows_file(catalog, name);
}

static void log_unknown_files(const struct catalog *catalog)
{
    if (catalog->unknown_files && catalog->keeps_unknown_files)
        log_warning("the database knows no binaries, but %s holds %zu files; if the database was "
                    "lost, stop the collector and restore a backup, or copy the files that you "
                    "need, because a later start deletes those that are still unknown",
                    catalog->files_dir, catalog->unknown_files);
    else if (catalog->unknown_files)
        log_info("deleted %zu files in %s that the database does not know", catalog->unknown_files,
                 catalog->files_dir);
}

static void delete_leftovers(struct catalog *catalog, size_t limit)
{
    for (size_t i = 0; i < limit && catalog->unvisited_files; i++) {
        const struct dirent *file = readdir(catalog->unvisited_files);
        if (!file) {
            file_close_dir(&catalog->unvisited_files);
            log_unknown_files(catalog);
        } else if (is_leftover(catalog, file->d_name)) {
            bool is_unfinished = text_starts_with(file->d_name, "incoming-");
            catalog->unknown_files += !is_unfinished;
            if (is_unfinished || !catalog->keeps_unknown_files)
                unlinkat(dirfd(catalog->unvisited_files), file->d_name, 0);
        }
    }
}

void catalog_start_walks(struct catalog *catalog)
{
    struct binary_query query = {BINARIES_AWAITED, .limit = FIRST_PAGE};
    while (end_page_of_waits(catalog, &query))
        catalog_flush(catalog);
    HOLD_CATALOG(catalog);
    catalog->walk_at_ms = INT64_MAX; /* catalog_search_all starts the walk over the binaries. */
    AUTO_FREE binary_list newest = catalog_query(
        catalog, (struct binary_query){BINARIES_BEFORE, .number = INT64_MAX, .limit = 1});
    catalog->keeps_unknown_files = newest.count == 0;
    catalog->unvisited_files = opendir(catalog->files_dir);
    delete_leftovers(catalog, FIRST_PAGE);
}

void catalog_advance_walks(struct catalog *catalog)
{
    delete_leftovers(catalog, PAGE);
    if (catalog->walk_searches == 0 && clock_monotonic_ms() >= catalog->walk_at_ms)
        visit_page(catalog, PAGE, false);
}
