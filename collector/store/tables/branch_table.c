#include "collector/store/tables/branch_table.h"

#include <assert.h>

enum {
    /* Beyond this many rows, the hours that were stored first are deleted. */
    MAX_ROWS = 1000000,
    /* An hour of one binary with this many rows counts only the branches that it already has. Those
     * that come later are the rarest. */
    MAX_HOUR_ROWS = MAX_ROWS / 4,
};

struct hour {
    int64_t id, size;
};

/* The branches of one batch, added up in memory. */
struct branch_sums {
    ARRAY(struct hour) hours;
    struct map hour_numbers; /* Maps a time and a binary to an index into `hours` plus one. */
    struct map counts;       /* Is keyed by that index, and by the three offsets. */
};

static void branch_sums_deinit(struct branch_sums *sums)
{
    ARRAY_FREE(sums->hours);
    map_deinit(&sums->hour_numbers);
    map_deinit(&sums->counts);
}

static uint64_t find_hour(struct db *db, struct branch_sums *sums, const struct sample_batch *batch,
                          int64_t time, uint32_t binary)
{
    uint64_t *number = map_slot(&sums->hour_numbers, MAP_KEY(time, binary));
    if (*number == 0) {
        struct hour hour = {0};
        DB_FETCH(db,
                 DB_QUERY(db,
                          "INSERT INTO _branch_hours VALUES (NULL, ?, ?, 0)"
                          " ON CONFLICT DO UPDATE SET size = size RETURNING id, size",
                          DB_INT(time), DB_TEXT(BINARY_ID_HEX(&batch->binaries.items[binary].id))),
                 &hour.id, &hour.size);
        ARRAY_PUSH(sums->hours, hour);
        *number = sums->hours.count;
    }
    return *number - 1;
}

static void add_sample(struct db *db, struct branch_sums *sums, const struct sample_batch *batch,
                       const struct sample *sample)
{
    int64_t time = sample_clamp_time(batch->start_time) + sample->second;
    time -= (time % BRANCH_HOUR_S + BRANCH_HOUR_S) % BRANCH_HOUR_S;
    for (uint32_t i = 0; i < sample->branch_count; i++) {
        const struct sampled_branch *sampled = &batch->branches.items[sample->first_branch + i];
        struct taken_branch branch = sampled->branch;
        uint64_t hour = find_hour(db, sums, batch, time, sampled->binary);
        ++*map_slot(&sums->counts, MAP_KEY(hour << 32 | branch.source,
                                           (uint64_t)branch.target << 32 | branch.next_source));
    }
}

static void write_count(struct db *db, struct branch_sums *sums, const struct map_entry *entry)
{
    assert(sums->hours.items);
    struct hour *hour = &sums->hours.items[entry->key.high >> 32];
    const struct db_value row[] = {DB_INT(hour->id), DB_INT((uint32_t)entry->key.high),
                                   DB_INT(entry->key.low >> 32), DB_INT((uint32_t)entry->key.low),
                                   DB_INT(entry->value)};
    db_finish(db, db_query(db,
                           "UPDATE _branches SET count = CAST(count + ?5 AS INTEGER) WHERE"
                           " hour_id = ?1 AND source = ?2 AND target = ?3 AND next_source = ?4",
                           row, COUNT_OF(row)));
    if (db_changed(db) || hour->size >= MAX_HOUR_ROWS)
        return;
    db_finish(db, db_query(db, "INSERT INTO _branches VALUES (?, ?, ?, ?, ?)", row, COUNT_OF(row)));
    hour->size++;
}

void branch_table_add(struct db *db, const struct sample_batch *batch)
{
    if (batch->branches.count == 0)
        return;
    SCOPED(branch_sums) sums = {0};
    ARRAY_EACH (sample, batch->samples)
        add_sample(db, &sums, batch, sample);
    MAP_EACH (entry, &sums.counts)
        write_count(db, &sums, entry);
    ARRAY_EACH (hour, sums.hours)
        DB_RUN(db, "UPDATE _branch_hours SET size = ? WHERE id = ?", DB_INT(hour->size),
               DB_INT(hour->id));
    while (DB_RUN(db, "SELECT total(size) > ? FROM _branch_hours", DB_INT(MAX_ROWS)))
        DB_RUN(db, "DELETE FROM _branch_hours WHERE id = (SELECT min(id) FROM _branch_hours)");
}
