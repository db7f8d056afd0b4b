#include "collector/store/tables/sample_rows.h"

#include "collector/store/block.h"

static const struct db_bulk_sql upsert_samples = {
    "INSERT INTO _samples", "ON CONFLICT DO UPDATE SET " DB_ADD("count") ", " DB_ADD("weight"), 5};
static const struct db_bulk_sql upsert_totals = {
    "INSERT INTO _totals", "ON CONFLICT DO UPDATE SET " DB_ADD("count") ", " DB_ADD("weight"), 4};

void sample_rows_deinit(struct sample_rows *rows)
{
    ARRAY_FREE(rows->list);
    ARRAY_FREE(rows->spare);
}

static void sort_by_byte(struct sample_rows *rows, enum sample_key key, unsigned shift)
{
    size_t next[256] = {0};
    ARRAY_EACH (row, rows->list)
        next[(uint8_t)(row->keys[key] >> shift)]++;
    for (size_t byte = 0, start = 0; byte < COUNT_OF(next); byte++) {
        size_t count = next[byte];
        next[byte] = start;
        start += count;
    }

    __typeof__(rows->list) sorted = rows->spare;
    ARRAY_RESERVE(sorted, rows->list.count);
    sorted.count = rows->list.count;
    ARRAY_EACH (row, rows->list)
        sorted.items[next[(uint8_t)(row->keys[key] >> shift)]++] = *row;
    rows->spare = rows->list;
    rows->list = sorted;
}

/* Sorts by one key, with a stable radix sort. The keys are small consecutive ids, so most of their
 * bytes are the same in all rows and need no pass. */
static void sort_by(struct sample_rows *rows, enum sample_key key)
{
    uint64_t differing = 0;
    ARRAY_EACH (row, rows->list)
        differing |= row->keys[key] ^ rows->list.items[0].keys[key];
    for (unsigned shift = 0; shift < 64; shift += 8)
        if ((uint8_t)(differing >> shift))
            sort_by_byte(rows, key, shift);
}

static void add_to(struct sample_row *sum, const struct sample_row *row)
{
    sum->count += row->count;
    sum->weight = db_saturating_add(sum->weight, row->weight);
}

static void merge_neighbours(struct sample_rows *rows)
{
    struct sample_row *merged = rows->list.items;
    size_t count = 0;
    ARRAY_EACH (row, rows->list) {
        if (count > 0 && memcmp(merged[count - 1].keys, row->keys, sizeof(row->keys)) == 0)
            add_to(&merged[count - 1], row);
        else
            merged[count++] = *row;
    }
    rows->list.count = count;
}

void sample_rows_merge(struct sample_rows *rows)
{
    for (int key = SAMPLE_KEY_COUNT - 1; key >= 0; key--)
        sort_by(rows, key);
    merge_neighbours(rows);
}

/* Returns the weight of one sample if it is the same in all the rows, and otherwise 0. */
static uint64_t common_unit(const struct sample_row *rows, size_t count)
{
    uint64_t unit = rows[0].weight / rows[0].count, weight;
    for (size_t i = 0; i < count; i++)
        if (__builtin_mul_overflow(unit, rows[i].count, &weight) || weight != rows[i].weight)
            return 0;
    return unit;
}

void sample_rows_pack(const struct sample_row *rows, size_t count, struct buffer *block)
{
    SCOPED_BUFFER entries = {0};
    block->size = 0;
    for (size_t first = 0, end = 0; first < count; first = end) {
        uint64_t series_id = rows[first].keys[SAMPLE_KEY_SERIES];
        while (end < count && rows[end].keys[SAMPLE_KEY_SERIES] == series_id)
            end++;
        uint64_t unit = common_unit(&rows[first], end - first), previous = 0;
        entries.size = 0;
        for (const struct sample_row *row = &rows[first]; row < &rows[end]; row++) {
            buffer_append_varint(&entries, row->keys[SAMPLE_KEY_STACK] - previous);
            buffer_append_varint(&entries, row->count);
            if (!unit)
                buffer_append_varint(&entries, row->weight);
            previous = row->keys[SAMPLE_KEY_STACK];
        }
        buffer_append_varint(block, series_id);
        buffer_append_varint(block, unit);
        buffer_append_varint(block, entries.size);
        buffer_append(block, entries.data, entries.size);
    }
}

/* Adds the rows to _totals. They must be sorted by stack and then by event. */
static void write_totals(const struct sample_rows *rows, struct db *db)
{
    struct db_bulk bulk = {.sql = &upsert_totals};
    const struct sample_row *list = rows->list.items;
    for (size_t i = 0; i < rows->list.count;) {
        struct sample_row total = list[i++];
        uint64_t stack = total.keys[SAMPLE_KEY_STACK], event = total.keys[SAMPLE_KEY_EVENT];
        while (i < rows->list.count && list[i].keys[SAMPLE_KEY_STACK] == stack &&
               list[i].keys[SAMPLE_KEY_EVENT] == event)
            add_to(&total, &list[i++]);
        db_bulk_add(db, &bulk,
                    (struct db_value[]){DB_INT(stack), DB_INT(event), DB_INT(total.count),
                                        DB_INT(total.weight)});
    }
    db_bulk_flush(db, &bulk);
}

static void write_samples(struct sample_rows *rows, struct db *db)
{
    struct db_bulk bulk = {.sql = &upsert_samples};
    ARRAY_EACH (row, rows->list)
        db_bulk_add(db, &bulk,
                    (struct db_value[]){DB_INT(row->keys[SAMPLE_KEY_BUCKET]),
                                        DB_INT(row->keys[SAMPLE_KEY_STACK]),
                                        DB_INT(row->keys[SAMPLE_KEY_SERIES]), DB_INT(row->count),
                                        DB_INT(row->weight)});
    db_bulk_flush(db, &bulk);
}

void sample_rows_write(struct sample_rows *rows, struct db *db)
{
    /* Each table is written in the order of its key, so that SQLite visits each page once. */
    sort_by(rows, SAMPLE_KEY_SERIES);
    sort_by(rows, SAMPLE_KEY_EVENT);
    sort_by(rows, SAMPLE_KEY_STACK);
    write_totals(rows, db);
    sort_by(rows, SAMPLE_KEY_BUCKET);
    merge_neighbours(rows);
    write_samples(rows, db);
    rows->list.count = 0;
}

void sample_rows_unpack(struct sample_rows *rows, struct cursor block, int64_t bucket_id,
                        int64_t event_id)
{
    for (struct block_group group; block_next_group(&block, &group);)
        while (block_next_entry(&group))
            ARRAY_PUSH(rows->list,
                       (struct sample_row){.keys = {(uint64_t)bucket_id, (uint64_t)event_id,
                                                    group.series_id, group.stack_id},
                                           .count = group.count,
                                           .weight = group.weight});
}

static void merge_as_samples(struct sample_rows *rows)
{
    sort_by(rows, SAMPLE_KEY_SERIES);
    sort_by(rows, SAMPLE_KEY_STACK);
    sort_by(rows, SAMPLE_KEY_BUCKET);
    merge_neighbours(rows);
}

void sample_rows_add_samples(struct sample_rows *rows, struct db *db)
{
    merge_as_samples(rows);
    write_samples(rows, db);
}

#define SUBTRACT "SET count = count - ?, weight = max(weight - ?, 0)"

void sample_rows_subtract_samples(struct sample_rows *rows, struct db *db)
{
    merge_as_samples(rows);
    ARRAY_EACH (row, rows->list) {
        struct db_value bucket = DB_INT(row->keys[SAMPLE_KEY_BUCKET]);
        struct db_value stack = DB_INT(row->keys[SAMPLE_KEY_STACK]);
        struct db_value series = DB_INT(row->keys[SAMPLE_KEY_SERIES]);
        DB_RUN(db,
               "DELETE FROM _samples WHERE (bucket_id, stack_id, series_id) = (?, ?, ?)"
               " AND count <= ?",
               bucket, stack, series, DB_INT(row->count));
        if (!db_changed(db))
            DB_RUN(db,
                   "UPDATE _samples " SUBTRACT
                   " WHERE (bucket_id, stack_id, series_id) = (?, ?, ?)",
                   DB_INT(row->count), DB_INT(row->weight), bucket, stack, series);
    }
}

void sample_rows_subtract_totals(struct sample_rows *rows, struct db *db)
{
    ARRAY_EACH (row, rows->list)
        row->keys[SAMPLE_KEY_BUCKET] = row->keys[SAMPLE_KEY_SERIES] = 0;
    sort_by(rows, SAMPLE_KEY_EVENT);
    sort_by(rows, SAMPLE_KEY_STACK);
    merge_neighbours(rows);

    size_t deleted = 0;
    ARRAY_EACH (row, rows->list) {
        struct db_value stack = DB_INT(row->keys[SAMPLE_KEY_STACK]);
        struct db_value event = DB_INT(row->keys[SAMPLE_KEY_EVENT]);
        DB_RUN(db, "DELETE FROM _totals WHERE stack_id = ? AND event_id = ? AND count <= ?", stack,
               event, DB_INT(row->count));
        if (db_changed(db))
            rows->list.items[deleted++] = *row;
        else
            DB_RUN(db, "UPDATE _totals " SUBTRACT " WHERE stack_id = ? AND event_id = ?",
                   DB_INT(row->count), DB_INT(row->weight), stack, event);
    }
    rows->list.count = deleted;
}
