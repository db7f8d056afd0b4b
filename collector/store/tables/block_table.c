#include "collector/store/tables/block_table.h"

#include "collector/store/tables/forwarding_table.h"

#define PARAMETERS "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16"

void block_table_deinit(struct block_table *table)
{
    change_log_deinit(&table->log);
    buffer_deinit(&table->series);
}

bool block_table_find(struct block_table *table, struct block_key key, struct block *block)
{
    struct db *db = table->db;
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT " BLOCK_COLUMNS ", k.id <= sent_block FROM _blocks k,"
                                 " _forwarding WHERE (bucket_id, host_id, event_id) = (?, ?, ?)",
                                 DB_INT(key.bucket_id), DB_INT(key.host_id), DB_INT(key.event_id));
    bool is_found = false;
    for (; db_step(db, row); is_found = true) {
        block_read(db, row, block);
        block->is_sent |= db_int(row, BLOCK_COLUMN_COUNT);
    }
    return is_found;
}

static void write_block(struct block_table *table, const char *sql, struct block *block)
{
    block_write_chunks(table->db, block, &table->series);
    AUTO_FREE char *losses = block->losses ? json_dumps(block->losses, JSON_COMPACT) : NULL;
    uint64_t count = 0, weight = 0;
    ARRAY_EACH (row, block->rows) {
        count = db_saturating_add(count, row->count);
        weight = db_saturating_add(weight, row->weight);
    }
    const struct block_coverage *coverage = &block->coverage;
    DB_RUN(table->db, sql, DB_INT(block->id), DB_INT(block->key.bucket_id),
           DB_INT(block->key.host_id), DB_INT(block->key.event_id), DB_INT(block->chunks),
           DB_INT(block->has_coverage ? coverage->hz : -1), DB_INT(coverage->watched_ms),
           DB_INT(coverage->sampled), DB_INT(coverage->first_ms), DB_INT(coverage->end_ms),
           DB_REAL(MAX(block->thinned_by, 1)), DB_INT(block->is_sent), DB_TEXT(losses),
           DB_INT(count), DB_INT(weight), DB_BLOB(table->series.data, table->series.size));
}

void block_table_insert(struct block_table *table, struct block *block)
{
    write_block(table, "INSERT INTO _blocks VALUES (" PARAMETERS ")", block);
}

void block_table_insert_unsent(struct block_table *table, struct block *part)
{
    part->is_sent = false;
    write_block(table,
                "INSERT INTO _outbox SELECT " PARAMETERS ", time, duration, ages_from"
                " FROM _buckets WHERE id = ?2",
                part);
}

void block_merge_take(struct block_merge *merge, const struct block *part, int64_t shift_ms)
{
    block_add(&merge->result, part, shift_ms);
    ARRAY_PUSH(merge->parts, (struct merged_part){part->id, part->chunks, part->is_sent});
}

void block_merge_take_rolled_up(struct block_table *table, struct block_merge *merge,
                                const struct block *part, int64_t shift_ms)
{
    block_merge_take(merge, part, shift_ms);
    if (part->is_sent || !forwarding_has_begun(table->db))
        return;
    merge->parts.items[merge->parts.count - 1].is_in_unsent = true;
    merge->unsent.key = merge->result.key;
    block_add(&merge->unsent, part, shift_ms);
}

/* Deletes the blocks that were taken, or moves them to _outbox, and sets result.is_sent. */
static void retire_parts(struct block_table *table, struct block_merge *merge)
{
    struct db *db = table->db;
    /* While forwarding is on, a block that is unsent here may be on its way. */
    bool is_sent = merge->parts.count > 0 && DB_RUN(db, "SELECT is_on FROM _forwarding");
    ARRAY_EACH (part, merge->parts)
        is_sent |= part->is_sent;
    merge->result.is_sent = is_sent;
    ARRAY_EACH (part, merge->parts) {
        if (is_sent && !part->is_sent && !part->is_in_unsent)
            DB_RUN(db,
                   "INSERT INTO _outbox SELECT k.*, time, duration, ages_from"
                   " FROM _blocks k CROSS JOIN _buckets b ON b.id = k.bucket_id WHERE k.id = ?",
                   DB_INT(part->id));
        else
            block_delete_chunks(db, &(struct block){.id = part->id, .chunks = part->chunks});
        DB_RUN(db, "DELETE FROM _blocks WHERE id = ?", DB_INT(part->id));
    }
    if (is_sent && merge->unsent.key.bucket_id) {
        block_merge_rows(&merge->unsent);
        block_table_insert_unsent(table, &merge->unsent);
    }
    block_deinit(&merge->unsent);
}

static void write_result(struct block_table *table, struct block_merge *merge)
{
    block_merge_rows(&merge->result);
    block_table_insert(table, &merge->result);
    block_deinit(&merge->result);
    ARRAY_FREE(merge->parts);
}

void block_merge_finish(struct block_table *table, struct block_merge *merge)
{
    retire_parts(table, merge);
    write_result(table, merge);
}

void block_table_add(struct block_table *table, struct block *addition)
{
    block_merge_rows(addition);
    change_log_add(&table->log, addition, false);
    SCOPED(block) stored = {0};
    if (!block_table_find(table, addition->key, &stored)) {
        block_table_insert(table, addition);
        return;
    }
    struct block_merge merge = {.result.key = addition->key};
    block_merge_take(&merge, &stored, 0);
    retire_parts(table, &merge);
    if (merge.result.is_sent)
        block_table_insert_unsent(table, addition);
    block_add(&merge.result, addition, 0);
    write_result(table, &merge);
}

void block_table_delete(struct block_table *table, const struct block *block)
{
    change_log_add(&table->log, block, true);
    block_delete_chunks(table->db, block);
    DB_RUN(table->db, "DELETE FROM _blocks WHERE id = ?", DB_INT(block->id));
}

uint64_t block_table_delete_unsent(struct block_table *table, int64_t bucket_id)
{
    struct db *db = table->db;
    uint64_t samples = 0;
    sqlite3_stmt *row = DB_QUERY(db, "SELECT id, chunks, count FROM _outbox WHERE bucket_id = ?",
                                 DB_INT(bucket_id));
    while (db_step(db, row)) {
        block_delete_chunks(db, &(struct block){.id = db_int(row, 0), .chunks = db_int(row, 1)});
        samples += db_uint(row, 2);
    }
    DB_RUN(db, "DELETE FROM _outbox WHERE bucket_id = ?", DB_INT(bucket_id));
    return samples;
}
