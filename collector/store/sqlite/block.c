#include "collector/store/sqlite/block.h"

#include <float.h>
#include <math.h>

#include "shared/base/sort.h"

/* A chunk's span and counts stay below this, so that its numbers fit SQLite's integers. */
#define MAX_CHUNK_FACTOR (UINT64_C(1) << 31)

/* Leaving out this many entries saves more than two further chunks cost. */
#define LEAST_RUN_ROWS 20

static const struct db_bulk_sql insert_chunks = {"INSERT OR FAIL INTO _chunks", "", 7};

void block_deinit(struct block *block)
{
    json_decref(block->losses);
    ARRAY_FREE(block->rows);
    *block = (struct block){0};
}

struct chunk_scan {
    chunk_visitor *visit;
    void *context;
    bool has_variance;
};

static void open_chunk(void *context, sqlite3_value **columns)
{
    const struct chunk_scan *scan = context;
    struct chunk chunk = {.series_id = (uint64_t)sqlite3_value_int64(columns[0]),
                          .base = (uint64_t)sqlite3_value_int64(columns[1]),
                          .span = (uint64_t)sqlite3_value_int64(columns[2]) ?: 1,
                          .unit = (uint64_t)sqlite3_value_int64(columns[3]),
                          .text = (const char *)sqlite3_value_text(columns[4])};
    chunk.end = chunk.text ? chunk.text + sqlite3_value_bytes(columns[4]) : NULL;
    chunk.is_thinned = scan->has_variance && sqlite3_value_type(columns[5]) != SQLITE_NULL;
    chunk.variance_per_weight = chunk.is_thinned ? sqlite3_value_double(columns[5]) : 0;
    scan->visit(scan->context, chunk);
}

#define VISIT_CHUNKS                                                                          \
    "SELECT 1 FROM _chunks WHERE id > ? AND id <= ? AND visit_row(?, series_id, base, span, " \
    "unit, entries"

void block_each_chunk(struct db *db, const struct block *block, chunk_visitor *visit, void *context)
{
    struct chunk_scan scan = {visit, context, block->thinned_by != 1};
    const struct db_visitor visitor = {open_chunk, &scan};
    DB_RUN(db, scan.has_variance ? VISIT_CHUNKS ", variance)" : VISIT_CHUNKS ")",
           DB_INT(block->id - block->chunks), DB_INT(block->id), DB_VISITOR(&visitor));
}

struct block_reader {
    struct db *db;
    struct block *block;
};

static void read_rows(void *context, struct chunk chunk)
{
    const struct block_reader *reader = context;
    while (chunk_next(reader->db, &chunk))
        ARRAY_PUSH(reader->block->rows,
                   (struct thinning_row){chunk.stack_id, chunk.series_id, chunk.count, chunk.weight,
                                         chunk.variance_per_weight * (double)chunk.weight,
                                         chunk.is_thinned});
}

void block_read(struct db *db, sqlite3_stmt *row, struct block *block)
{
    json_decref(block->losses);
    *block = (struct block){
        .id = db_int(row, 0),
        .key = {db_int(row, 1), db_int(row, 2), db_int(row, 3)},
        .chunks = db_int(row, 4),
        .has_coverage = db_int(row, 5) >= 0,
        .coverage = {MAX(db_int(row, 5), 0), db_int(row, 6), db_int(row, 8), db_int(row, 9),
                     db_uint(row, 7)},
        .thinned_by = sqlite3_column_double(row, 10),
        .is_sent = db_int(row, BLOCK_IS_SENT_COLUMN),
        .losses = *db_text(row, 12) ? json_loads(db_text(row, 12), 0, NULL) : NULL,
        .rows = block->rows,
    };
    block->rows.count = 0;
    block_each_chunk(db, block, read_rows, &(struct block_reader){db, block});
}

void block_delete_chunks(struct db *db, const struct block *block)
{
    DB_RUN(db, "DELETE FROM _chunks WHERE id > ? AND id <= ?", DB_INT(block->id - block->chunks),
           DB_INT(block->id));
}

/* A chunk stores one variance per weight for all its rows, so it takes only rows of one class. The
 * ratios within a class differ by less than a factor of four. */
static int class_of(const struct thinning_row *row)
{
    if (!row->is_thinned || !(row->variance > 0) || row->weight == 0)
        return row->is_thinned;
    return (ilogb(row->variance / (double)row->weight) + DBL_MAX_EXP * 2) / 2;
}

static int compare_by_class(const void *left, const void *right)
{
    const struct thinning_row *a = left, *b = right;
    if (a->series_id != b->series_id)
        return COMPARE(a->series_id, b->series_id);
    int a_class = class_of(a), b_class = class_of(b);
    return a_class != b_class ? COMPARE(a_class, b_class) : COMPARE(a->stack_id, b->stack_id);
}

static bool continues_run(const struct thinning_row *row)
{
    return row->stack_id == row[-1].stack_id + 1 && row->count == 1 && row[-1].count == 1 &&
           row->weight == row[-1].weight;
}

/* Returns how many of the rows, at least one, go into the same chunk as the first. A long run of
 * consecutive stacks gets a chunk of its own, which needs no entries. */
static size_t count_in_chunk(const struct thinning_row *rows, size_t count)
{
    size_t taken = 1, run = 1;
    int first_class = class_of(rows);
    for (; taken < MIN(count, MAX_CHUNK_ROWS); taken++) {
        const struct thinning_row *row = &rows[taken];
        if (row->series_id != rows->series_id || class_of(row) != first_class ||
            ((row->stack_id - rows->stack_id) | rows->count | row->count) >= MAX_CHUNK_FACTOR ||
            (run >= LEAST_RUN_ROWS && !continues_run(row)))
            break;
        run = continues_run(row) ? run + 1 : 1;
        if (run == LEAST_RUN_ROWS && run <= taken)
            return taken + 1 - run;
    }
    return taken;
}

/* Returns the weight of one sample if it is the same in all the rows, and otherwise 0. */
static uint64_t common_unit(const struct thinning_row *rows, size_t count)
{
    uint64_t unit = rows[0].weight / rows[0].count, weight;
    for (size_t i = 0; i < count; i++)
        if (__builtin_mul_overflow(unit, rows[i].count, &weight) || weight != rows[i].weight)
            return 0;
    return unit;
}

static void add_chunk(struct db *db, struct db_bulk *bulk, struct buffer *text, int64_t id,
                      const struct thinning_row *rows, size_t count)
{
    uint64_t base = rows->stack_id, span = rows[count - 1].stack_id - base + 1;
    uint64_t unit = common_unit(rows, count);
    double variance = 0, weight = 0;
    bool is_consecutive = unit && span == count;
    text->size = 0;
    for (const struct thinning_row *row = rows; row < rows + count; row++) {
        buffer_append_byte(text, row > rows ? ',' : unit ? '[' : '{');
        if (!unit)
            buffer_append_byte(text, '"');
        buffer_append_decimal(text, (row->count - 1) * span + (row->stack_id - base));
        if (!unit) {
            buffer_append_string(text, "\":");
            buffer_append_decimal(text, row->weight);
        }
        is_consecutive &= row->count == 1;
        variance += row->variance;
        weight += (double)row->weight;
    }
    buffer_append_byte(text, unit ? ']' : '}');
    db_bulk_add(db, bulk,
                (struct db_value[]){DB_INT(id), DB_INT(rows->series_id), DB_INT(base), DB_INT(span),
                                    DB_INT(unit),
                                    rows->is_thinned ? DB_REAL(variance / MAX(weight, 1)) : DB_NULL,
                                    is_consecutive ? DB_NULL : db_bulk_text(db, bulk, text)});
}

void block_write_chunks(struct db *db, struct block *block, struct buffer *series)
{
    if (block->thinned_by > 1)
        ARRAY_SORT(block->rows, compare_by_class);
    SCOPED(db_bulk) bulk = {.sql = &insert_chunks};
    SCOPED_BUFFER text = {0};
    int64_t last_id = DB_RUN(db, "SELECT last_chunk FROM _store");
    uint64_t last_series_id = 0;
    block->chunks = 0;
    series->size = 0;
    buffer_reserve(series, 1); /* An empty blob needs an address, or it would be NULL. */
    for (size_t done = 0, count; done < block->rows.count; done += count) {
        const struct thinning_row *rows = &block->rows.items[done];
        count = count_in_chunk(rows, block->rows.count - done);
        add_chunk(db, &bulk, &text, last_id + ++block->chunks, rows, count);
        if (rows->series_id != last_series_id)
            buffer_append_varint(series, rows->series_id - last_series_id);
        last_series_id = rows->series_id;
    }
    db_bulk_flush(db, &bulk);
    block->id = last_id + MAX(block->chunks, 1);
    DB_RUN(db, "UPDATE _store SET last_chunk = ?", DB_INT(block->id));
}

void block_add_coverage(struct block *block, struct block_coverage coverage)
{
    struct block_coverage *sum = &block->coverage;
    if (!block->has_coverage) {
        block->has_coverage = true;
        *sum = coverage;
        return;
    }
    sum->hz = coverage.hz;
    if (coverage.end_ms > coverage.first_ms) {
        bool has_range = sum->end_ms > sum->first_ms;
        sum->first_ms = has_range ? MIN(sum->first_ms, coverage.first_ms) : coverage.first_ms;
        sum->end_ms = has_range ? MAX(sum->end_ms, coverage.end_ms) : coverage.end_ms;
    }
    /* Recordings may overlap in time, so the sum is capped at the length of the combined range. */
    sum->watched_ms =
        MIN(sum->watched_ms + coverage.watched_ms, MAX(sum->end_ms - sum->first_ms, 0));
    sum->sampled = db_saturating_add(sum->sampled, coverage.sampled);
}

void block_add_loss(struct block *block, const char *reason, uint64_t count)
{
    block->losses = block->losses ?: json_object();
    uint64_t before = (uint64_t)json_integer_value(json_object_get(block->losses, reason));
    json_object_set_new(block->losses, reason,
                        json_integer((json_int_t)db_saturating_add(before, count)));
}

void block_add(struct block *sum, const struct block *part, int64_t shift_ms)
{
    struct block_coverage coverage = part->coverage;
    coverage.first_ms += shift_ms;
    coverage.end_ms += shift_ms;
    if (part->has_coverage)
        block_add_coverage(sum, coverage);
    const char *reason;
    json_t *count;
    json_object_foreach(part->losses, reason, count)
        block_add_loss(sum, reason, (uint64_t)json_integer_value(count));
    if (part->rows.count == 0)
        return;

    /* The factor stays the ratio of the rows before any thinning to the rows now. */
    double sum_rows = (double)sum->rows.count, part_rows = (double)part->rows.count;
    sum->thinned_by = (sum_rows * MAX(sum->thinned_by, 1) + part_rows * MAX(part->thinned_by, 1)) /
                      (sum_rows + part_rows);
    ARRAY_RESERVE(sum->rows, sum->rows.count + part->rows.count);
    memcpy(sum->rows.items + sum->rows.count, part->rows.items,
           part->rows.count * sizeof(*part->rows.items));
    sum->rows.count += part->rows.count;
}

void block_merge_rows(struct block *block)
{
    RADIX_SORT(block->rows, stack_id);
    RADIX_SORT(block->rows, series_id);
    size_t count = 0;
    ARRAY_EACH (row, block->rows) {
        struct thinning_row *sum = &block->rows.items[count - (count > 0)];
        if (count == 0 || sum->stack_id != row->stack_id || sum->series_id != row->series_id) {
            block->rows.items[count++] = *row;
            continue;
        }
        sum->count = db_saturating_add(sum->count, row->count);
        sum->weight = db_saturating_add(sum->weight, row->weight);
        sum->variance += row->variance;
        sum->is_thinned |= row->is_thinned;
    }
    block->rows.count = count;
}
