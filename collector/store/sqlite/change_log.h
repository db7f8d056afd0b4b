/* The log in _changes, of the samples that were stored or deleted since the summary was updated.
 * It is written in the same transaction as the samples, so the sums in the summary plus the log are
 * always exact. Call these functions inside a transaction.
 *
 * A row's entries are varints, in groups. A group starts with its event id, its number of entries
 * times 2 plus 1 if they are deletions, and a unit. An entry is the zigzag-encoded difference from
 * the previous stack id, and count * 2 + 1 if its weight follows because it is not count * unit. */
#pragma once
#include "collector/store/sqlite/block.h"
#include "collector/store/sqlite/packed_map.h"

/* Set `db`, and zero the rest. */
struct change_log {
    struct db *db;
    struct buffer entries; /* These are not written yet. */
    size_t count;
};

void change_log_deinit(struct change_log *log);
/* Logs that the block's rows have been stored or deleted. */
void change_log_add(struct change_log *log, const struct block *block, bool is_deletion);
/* Writes what is buffered. Call it before ending any transaction, even a failed one. */
void change_log_flush(struct change_log *log);
/* Writes a row even if nothing is buffered, which tells readers that the summary is behind. */
void change_log_write(struct change_log *log);

/* Appends the changes to one event in the rows up to last_id. Their keys are stack ids. */
void change_log_read(struct db *db, int64_t event_id, int64_t last_id, packed_entries *changes);
