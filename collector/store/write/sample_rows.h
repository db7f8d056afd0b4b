/* Rows of samples in memory, and the three forms in which they are stored: _samples, _totals and
 * the packed blocks. All zeroes is an empty list. One thread at a time. */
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

/* Sorts by all keys, in the order of the enum, and adds up equal rows. */
void sample_rows_merge(struct sample_rows *rows);
/* Replaces the buffer's contents with a block of merged rows of one bucket and event. */
void sample_rows_pack(const struct sample_row *rows, size_t count, struct buffer *block);
/* Adds the rows to _samples and _totals, and empties the list. */
void sample_rows_write(struct sample_rows *rows, struct db *db);

/* Appends a block's rows. */
void sample_rows_unpack(struct sample_rows *rows, const void *block, size_t size, int64_t bucket_id,
                        int64_t event_id);
/* These reorder and merge the list. Stored rows whose count reaches 0 are deleted. */
void sample_rows_add_samples(struct sample_rows *rows, struct db *db);
void sample_rows_subtract_samples(struct sample_rows *rows, struct db *db);
/* Leaves in the list one row for each total that it deleted. */
void sample_rows_subtract_totals(struct sample_rows *rows, struct db *db);
