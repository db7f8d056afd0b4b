/* The format of a block, which is one host's samples of one event in one time bucket. A block is a
 * row of _blocks or _outbox, and consecutive rows of _chunks. Call these functions inside a
 * transaction.
 *
 * A chunk holds rows of one series, in order of stack id. It is JSON, so that SQL can unpack it.
 * Each row's stack and count make one number, (count - 1) * span + (stack id - base). If every
 * weight is count * unit, `entries` is an array of those numbers. Otherwise `unit` is 0, and it is
 * an object that maps them to the weights. New stacks get consecutive ids, so the array is often
 * just the numbers from 0 up, and is then left out:
 *
 *     base  span  unit  entries           stands for (stack id, count, weight)
 *     500   10    7     [0,13,9]          (500, 1, 7) (503, 2, 14) (509, 1, 7)
 *     500   4     0     {"0":25,"7":90}   (500, 1, 25) (503, 2, 90)
 *     500   3     7     NULL              (500, 1, 7) (501, 1, 7) (502, 1, 7) */
#pragma once
#include "collector/store/block.h"
#include "collector/store/sqlite/db.h"
#include "collector/store/sqlite/id_text.h"

/* Longer chunks would span more stack ids, so their numbers would be longer. The view `samples`
 * depends on this limit. */
#define MAX_CHUNK_ROWS 64

/* The columns that _blocks and _outbox have in common, in the order that block_read expects. */
#define BLOCK_COLUMNS                                                                        \
    "k.id, bucket_id, host_id, event_id, chunks, hz, watched_ms, sampled, first_ms, end_ms," \
    " k.thinned_by, is_sent, losses"
#define BLOCK_IS_SENT_COLUMN 11
#define BLOCK_COLUMN_COUNT 13

/* Reads the block in the query's current row, with all its samples. It reuses the block's array. */
void block_read(struct db *db, sqlite3_stmt *row, struct block *block);
/* Stores the samples, which must have been through block_merge_rows, in new rows of _chunks. Gives
 * the block a new id, and fills `series` with the column of that name. */
void block_write_chunks(struct db *db, struct block *block, struct buffer *series);
void block_delete_chunks(struct db *db, const struct block *block);

/* Adds a part's samples, losses and coverage to a block. The part's bucket starts shift_ms later
 * than the block's. */
void block_add(struct block *sum, const struct block *part, int64_t shift_ms);
void block_add_coverage(struct block *block, struct block_coverage coverage);
void block_add_loss(struct block *block, const char *reason, uint64_t count);
/* Sorts the rows by series and then by stack, and adds up those that are equal in both. */
void block_merge_rows(struct block *block);

/* Reads the next id from the `series` column into *id, which must start as 0. */
static inline bool block_next_series(struct cursor *series, uint64_t *id)
{
    *id += series->left ? cursor_varint(series) : -*id;
    return *id != 0 && !series->failed;
}

struct chunk {
    uint64_t series_id;
    uint64_t base, span, unit;
    bool is_thinned;
    double variance_per_weight;
    const char *text, *end;           /* What is left of `entries`, or NULL if it is NULL. */
    uint64_t stack_id, count, weight; /* The row that chunk_next read last. */
};

/* Calls `visit` with each chunk of a block, ready for chunk_next. It uses only the block's id,
 * chunks and thinned_by. */
typedef void chunk_visitor(void *context, struct chunk chunk);
void block_each_chunk(struct db *db, const struct block *block, chunk_visitor *visit,
                      void *context);

/* Reads the chunk's next row. Returns false at the end, where damage is recorded in the db. */
__attribute__((always_inline)) static inline bool chunk_next(struct db *db, struct chunk *chunk)
{
    if (!chunk->text) {
        chunk->stack_id = chunk->count ? chunk->stack_id + 1 : chunk->base;
        chunk->count = 1;
        chunk->weight = chunk->unit;
        return chunk->stack_id - chunk->base < MIN(chunk->span, MAX_CHUNK_ROWS);
    }
    uint64_t number;
    chunk->text += !chunk->unit && (*chunk->text == '{' || *chunk->text == ',');
    if (!id_text_next_short(&chunk->text, chunk->end, &number)) {
        if (*chunk->text != (chunk->unit ? ']' : '}'))
            db_fail_damaged(db, "a chunk of samples is cut short");
        return false;
    }
    /* Most rows have one sample, and a division is slow. */
    chunk->count = number < chunk->span ? 1 : number / chunk->span + 1;
    chunk->stack_id = chunk->base + number - (chunk->count - 1) * chunk->span;
    chunk->weight = chunk->count * chunk->unit;
    if (!chunk->unit) {
        chunk->text += *chunk->text == '"';
        id_text_next(&chunk->text, &chunk->weight);
    }
    return true;
}
