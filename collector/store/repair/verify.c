/* The sums of all stacks would not fit in memory. So the samples and the summary are compared by a
 * checksum, which adds up each count times a hash of its stack id. */
#include "collector/store/repair/verify.h"

#include <math.h>

#include "collector/store/repair/rules.h"
#include "collector/store/sqlite/change_log.h"
#include "collector/store/tables/frame_table.h"
#include "collector/store/tables/id_set.h"

/* Sums of weights saturate, so higher ones are not compared. */
#define MAX_EXACT_WEIGHT 0x1p62

struct sums {
    uint64_t count, checksum;
    double weight;
};

struct verification {
    struct db *db;
    struct map stacks, locations; /* The sets of those that are referred to. */
};

static void verification_deinit(struct verification *verification)
{
    map_deinit(&verification->stacks);
    map_deinit(&verification->locations);
}

static void add_entry(struct sums *sums, struct packed_entry entry)
{
    sums->count += (uint64_t)entry.count;
    sums->checksum += (uint64_t)entry.count * hash_word(entry.key);
    sums->weight += (double)entry.weight;
}

/* Reads the blocks that the query lists, as their id, chunks, host, event and count. */
static const char *add_blocks(struct verification *verification, sqlite3_stmt *block,
                              struct sums *sums)
{
    struct db *db = verification->db;
    while (db_step(db, block)) {
        int64_t chunks = 0;
        uint64_t series_id = 0, earlier_count = sums->count;
        sqlite3_stmt *row = DB_QUERY(db, ALL_CHUNKS " WHERE id > ?1 - ?2 AND id <= ?1",
                                     DB_INT(db_int(block, 0)), DB_INT(db_int(block, 1)));
        for (; db_step(db, row); chunks++) {
            if (!rules_chunk_is_sound(db, row))
                return "a chunk of samples is garbled";
            struct chunk chunk = rules_open_chunk(row);
            if (series_id != chunk.series_id &&
                !DB_RUN(db,
                        "SELECT 1 FROM _series s CROSS JOIN _workloads w ON w.id = workload_id"
                        " WHERE (s.id, host_id, event_id) = (?, ?, ?)",
                        DB_INT(chunk.series_id), DB_INT(db_int(block, 2)),
                        DB_INT(db_int(block, 3))))
                return "samples refer to a thread that is missing";
            series_id = chunk.series_id;
            while (chunk_next(db, &chunk)) {
                id_set_add(&verification->stacks, chunk.stack_id);
                add_entry(sums, (struct packed_entry){chunk.stack_id, (int64_t)chunk.count,
                                                      (int64_t)chunk.weight});
            }
        }
        if (chunks != db_int(block, 1))
            return "a chunk of samples is missing";
        if (db_int(block, 4) >= 0 && db_uint(block, 4) != sums->count - earlier_count)
            return "the sum of a block differs from that of its samples";
    }
    return NULL;
}

static struct sums sum_map(struct db *db, enum map_kind kind, int64_t event_id)
{
    struct sums sums = {0};
    AUTO_FREE packed_entries entries = {0};
    sqlite3_stmt *page = DB_QUERY(db, "SELECT first_key, entries FROM _maps WHERE map = ?",
                                  DB_INT(packed_map_of(kind, event_id)));
    for (; db_step(db, page); entries.count = 0) {
        packed_map_read_page(db, page, &entries);
        ARRAY_EACH (entry, entries)
            add_entry(&sums, *entry);
    }
    return sums;
}

/* `scale` is the size of the numbers whose rounding may have made the difference. */
static bool is_same_weight(double left, double right, double scale)
{
    return scale >= MAX_EXACT_WEIGHT || fabs(left - right) <= 1e-6 * scale;
}

/* Each part of the summary, together with the log of changes, must add up to the samples. */
static bool matches_summary(struct db *db, int64_t event_id, struct sums samples)
{
    struct sums stacks = sum_map(db, MAP_STACK_SUMS, event_id), logged = stacks;
    AUTO_FREE packed_entries changes = {0};
    change_log_read(db, event_id, INT64_MAX, &changes);
    ARRAY_EACH (change, changes)
        add_entry(&logged, *change);
    double scale = MAX(stacks.weight, samples.weight);
    if (logged.count != samples.count || logged.checksum != samples.checksum ||
        !is_same_weight(logged.weight, samples.weight, scale) ||
        sum_map(db, MAP_NAMED_SUMS, event_id).count != stacks.count ||
        sum_map(db, MAP_KIND_SUMS, event_id).count != stacks.count)
        return false;
    sqlite3_stmt *row = DB_QUERY(
        db,
        "SELECT count = ?2 AND self_count = ?2 AND hot_count <= ?2"
        " AND (hot_count = ?2 OR floor_count OR is_refilling), weight, self_weight FROM _events,"
        " (SELECT total(self_count) AS self_count, total(self_weight) AS self_weight"
        "  FROM _hot_functions CROSS JOIN _functions n ON n.id = name_id WHERE event_id = ?1),"
        " (SELECT total(count) AS hot_count FROM _hot_stacks WHERE event_id = ?1) WHERE id = ?1",
        DB_INT(event_id), DB_INT(stacks.count));
    return db_step(db, row) && db_int(row, 0) &&
           is_same_weight(sqlite3_column_double(row, 1), stacks.weight, scale) &&
           is_same_weight(sqlite3_column_double(row, 2), stacks.weight, scale);
}

static const char *verify_samples(struct verification *verification)
{
    struct db *db = verification->db;
    for (sqlite3_stmt *event = DB_QUERY(db, "SELECT id FROM _events"); db_step(db, event);) {
        struct sums sums = {0};
        sqlite3_stmt *blocks = DB_QUERY(
            db, "SELECT id, chunks, host_id, event_id, count FROM _blocks WHERE event_id = ?",
            DB_INT(db_int(event, 0)));
        const char *fault = add_blocks(verification, blocks, &sums);
        if (fault || !matches_summary(db, db_int(event, 0), sums))
            return fault ?: "the sums behind the hot_ views differ from those of the samples";
    }
    return add_blocks(verification,
                      DB_QUERY(db, "SELECT id, chunks, host_id, event_id, -1 FROM _outbox"),
                      &(struct sums){0});
}

static void remove_id(struct map *set, uint64_t id)
{
    uint64_t rest = map_get(set, MAP_KEY(id / 64, 0)) & ~(UINT64_C(1) << id % 64);
    if (rest)
        map_put(set, MAP_KEY(id / 64, 0), rest);
    else
        map_remove(set, MAP_KEY(id / 64, 0));
}

static const char *verify_stacks(struct verification *verification)
{
    struct db *db = verification->db;
    SCOPED(stack_rules) walk = {0};
    for (sqlite3_stmt *row = DB_QUERY(db, ALL_STACKS); db_step(db, row);) {
        if (rules_judge_stack(db, &walk, row) != STACK_IS_SOUND)
            return "a stack is garbled, or builds on one that is missing";
        const char *callers = db_text(row, 3);
        for (uint64_t id; id_text_next(&callers, &id);)
            id_set_add(&verification->locations, id);
        if (db_int(row, 2)) {
            id_set_add(&verification->locations, db_uint(row, 2));
            remove_id(&verification->stacks, db_uint(row, 0));
        }
    }
    if (verification->stacks.count > 0)
        return "samples refer to a stack that is missing";
    for (sqlite3_stmt *row = DB_QUERY(db, "SELECT id >> 8 FROM _frames"); db_step(db, row);)
        remove_id(&verification->locations, db_uint(row, 0));
    return verification->locations.count ? "a stack refers to a frame that is missing" : NULL;
}

static void ignore_stack(void *context, const struct walked_stack *stack)
{
    (void)context, (void)stack;
}

/* Reads the compressed copies of the stacks as a report would, which records any damage. */
static void read_stack_pages(struct db *db)
{
    AUTO_FREE id_list ids = {0};
    sqlite3_stmt *page = DB_QUERY(db, "SELECT first_id, end_id FROM _stack_pages");
    for (; db_step(db, page); ids.count = 0) {
        sqlite3_stmt *row =
            DB_QUERY(db, "SELECT id FROM _stacks WHERE id >= ? AND id < ? AND leaf NOT NULL",
                     DB_INT(db_int(page, 0)), DB_INT(db_int(page, 1)));
        while (db_step(db, row))
            ARRAY_PUSH(ids, db_uint(row, 0));
        stack_tree_walk(db, &ids, ignore_stack, NULL);
    }
}

/* A wrong entry would give new samples the frames of another address. */
static const char *verify_location_index(struct db *db)
{
    AUTO_FREE packed_entries entries = {0};
    sqlite3_stmt *page = DB_QUERY(db, LOCATION_PAGES);
    for (; db_step(db, page); entries.count = 0) {
        packed_map_read_page(db, page, &entries);
        ARRAY_EACH (entry, entries) {
            sqlite3_stmt *row = frame_table_query_locations(db, entry->count, entry->count);
            if (!db_step(db, row) || db_int(row, 1) != db_int(page, 2) ||
                db_uint(row, 2) != entry->key || db_int(row, 3) != db_int(page, 3))
                return "the index of addresses differs from the frames";
        }
    }
    return NULL;
}

/* Each query gives a row if it finds its fault. */
static const struct {
    const char *fault, *sql;
} queries[] = {
    {"the state of the store is missing",
     "SELECT 1 WHERE (SELECT count(*) FROM _store, _forwarding) != 1"},
    {"a collector has met damage",
     "SELECT 1 FROM _store WHERE has_met_damage OR is_summary_broken"},
    {"a block of samples is garbled, or refers to a time, host or event that is missing",
     "SELECT 1 FROM _blocks WHERE bucket_id NOT IN (SELECT id FROM _buckets)"
     " OR host_id NOT IN (SELECT id FROM _hosts) OR event_id NOT IN (SELECT id FROM _events)"
     " OR (losses NOT NULL AND NOT json_valid(losses)) OR id > (SELECT last_chunk FROM _store)"},
    {"the labels of a process are garbled",
     "SELECT 1 FROM _workloads WHERE NOT json_valid(labels)"},
    {"a frame, or its function or binary, is missing", UNSOUND_LOCATIONS},
    {"the ranges of a binary's addresses differ from the frames",
     "SELECT 1 FROM _frames f CROSS JOIN _functions n ON n.id = function_id WHERE f.id & 255 = 0"
     " AND (SELECT first_id <= f.id >> 8 FROM _location_runs r WHERE r.binary_id = n.binary_id"
     "  AND last_id >= f.id >> 8 ORDER BY last_id) IS NOT 1"},
    {"a function is garbled",
     "SELECT 1 FROM _functions f WHERE file_id NOT IN (SELECT id FROM _source_files) AND file_id"
     " OR same_as AND (name, module) IS NOT"
     " (SELECT name, module FROM _functions WHERE id = f.same_as)"},
};

const char *store_verify(struct db *db)
{
    for (size_t i = 0; i < COUNT_OF(queries); i++)
        if (db_step(db, DB_QUERY(db, queries[i].sql)))
            return queries[i].fault;
    read_stack_pages(db);
    SCOPED(verification) verification = {db};
    return verify_samples(&verification) ?: verify_stacks(&verification) ?: verify_location_index(db);
}
