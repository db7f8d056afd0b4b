/* A list of sample rows in memory, and the functions that write it to the three places where
 * samples are stored: _samples, _totals and the packed blocks. A zeroed struct is an empty list.
 * Use it from one thread at a time. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "shared/base/buffer.h"

enum sample_key {
    SAMPLE_KEY_BUCKET,
    SAMPLE_KEY_EVENT,
    SAMPLE_KEY_SERIES,
    SAMPLE_KEY_STACK,
    SAMPLE_KEY_COUNT,
};

struct sample_row {
    uint64_t keys[SAMPLE_KEY_COUNT];
    uint64_t count, weight;
};

struct sample_rows {
    ARRAY(struct sample_row) list, spare;
};

void sample_rows_deinit(struct sample_rows *rows);

/* Sorts the rows by their keys, in the order of enum sample_key, and adds up equal rows. */
void sample_rows_merge(struct sample_rows *rows);
/* Packs the rows into a block (see ../block.h), replacing the buffer's contents. The rows must have
 * been through sample_rows_merge, and must all have the same time bucket and event. */
void sample_rows_pack(const struct sample_row *rows, size_t count, struct buffer *block);
/* Adds the rows to _samples and _totals, and empties the list. */
void sample_rows_write(struct sample_rows *rows, struct db *db);

/* Decodes a block of packed samples, and appends them to the list. */
void sample_rows_unpack(struct sample_rows *rows, struct cursor block, int64_t bucket_id,
                        int64_t event_id);
/* These two add the rows to _samples and subtract them from it. Both sort and merge the list. A
 * stored row whose count reaches 0 is deleted. */
void sample_rows_add_samples(struct sample_rows *rows, struct db *db);
void sample_rows_subtract_samples(struct sample_rows *rows, struct db *db);
/* Subtracts the rows from _totals. The list then has one row for each total that was deleted. */
void sample_rows_subtract_totals(struct sample_rows *rows, struct db *db);
