/* Adds, merges and deletes the rows of _blocks, and keeps the log of changes and the state of
 * forwarding in step with them. Only the writer thread uses it, inside transactions.
 *
 * A bucket, host and event have one block, so whatever is added to them is merged into it. But
 * forwarding sends whole blocks, each once. When a merge would mix samples that may have been sent
 * with others, the unsent parts therefore also go to _outbox, and the result counts as sent. */
#pragma once
#include "collector/store/sqlite/change_log.h"

/* Set `db` and log.db, and zero the rest. */
struct block_table {
    struct db *db;
    struct change_log log;
    struct buffer series;
};

void block_table_deinit(struct block_table *table);

/* Reads a row of _blocks. Returns false if there is none. */
bool block_table_find(struct block_table *table, struct block_key key, struct block *block);
/* Stores new samples, coverage and losses, and merges them with those stored under the same key.
 * The rows need not be sorted. The block is used up. */
void block_table_add(struct block_table *table, struct block *addition);

/* One merge of stored blocks. Set result.key, and zero the rest. */
struct block_merge {
    struct block result;
    ARRAY(struct merged_part {
        int64_t id, chunks;
        bool is_sent, is_in_unsent;
    })
    parts;
    struct block unsent; /* The sum of the parts with is_in_unsent. */
};

/* Adds a stored block to the merge. Its bucket starts shift_ms after that of the result. */
void block_merge_take(struct block_merge *merge, const struct block *part, int64_t shift_ms);
/* Does the same for a rollup. If the part has to go to _outbox, it goes there as it is given here,
 * in the result's bucket. Forwarding must not be sending the part. */
void block_merge_take_rolled_up(struct block_table *table, struct block_merge *merge,
                                const struct block *part, int64_t shift_ms);
/* Replaces the blocks that were taken by the result, and frees the merge. */
void block_merge_finish(struct block_table *table, struct block_merge *merge);

/* Writes a block whose key has none, as it is, without logging a change. */
void block_table_insert(struct block_table *table, struct block *block);
/* Writes a part that still has to be forwarded, though it is also in a block that counts as sent.
 */
void block_table_insert_unsent(struct block_table *table, struct block *part);
/* Deletes a block, and logs that its samples are gone. */
void block_table_delete(struct block_table *table, const struct block *block);
/* Deletes the bucket's rows in _outbox, and returns how many samples they had. */
uint64_t block_table_delete_unsent(struct block_table *table, int64_t bucket_id);
