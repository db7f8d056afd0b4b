/* Reads the next rows that have not been forwarded, and encodes them as one insert for each
 * ClickHouse table. Use a batch from one thread at a time. */
#pragma once
#include "collector/store/forwarding.h"
#include "shared/base/buffer.h"
#include "shared/base/id_cache.h"

/* The tables are sent in this order, so that a row arrives after the rows that it refers to. */
enum insert_table {
    INSERT_LOCATIONS,
    INSERT_STACKS,
    INSERT_SERIES,
    INSERT_EVENTS,
    INSERT_BINARIES,
    INSERT_HOSTS,
    INSERT_RUNTIMES,
    INSERT_SPANS,
    INSERT_COVERAGE,
    INSERT_LOSSES,
    INSERT_SAMPLES,
    INSERT_TABLE_COUNT,
};

/* Each table's name and list of columns, as they appear in an INSERT statement. */
extern const char *const insert_tables[INSERT_TABLE_COUNT];

struct insert_batch {
    uint64_t store_id; /* Identifies this collector's store in ClickHouse. */
    /* A host or a runtime that was last seen before this has expired in ClickHouse, and is not sent
     * again. */
    int64_t host_cutoff;
    /* The monotonic time of the next look for changed binaries. Set it to 0 to look at once. */
    int64_t binaries_due_ms;

    /* The results of insert_batch_fill. */
    struct buffer rows[INSERT_TABLE_COUNT]; /* In RowBinary format. */
    struct forwarding_update done;          /* What to tell the store once the rows have arrived. */
    bool is_full; /* The batch reached a limit, so more rows may be waiting. */

    /* The remaining fields are private. */
    struct unsent_reader *reader;
    uint64_t attempt, now_ms;
    /* The rows that ClickHouse has, or gets with this batch. They are not sent again. */
    struct id_cache sent;
    /* Maps a series id to the offset (high 32 bits) and size of its bytes in series_columns. */
    struct map series;
    struct buffer series_columns;
    /* The functions, symbols, files, lines and languages of one location. */
    struct buffer frame_arrays[6];
};

void insert_batch_init(struct insert_batch *batch, struct wire_uuid store_uuid);
void insert_batch_deinit(struct insert_batch *batch);

/* Refills the batch with the unsent rows, starting after the block of packed samples whose id is
 * last_block. Call it between unsent_begin and unsent_end. */
void insert_batch_fill(struct insert_batch *batch, struct unsent_reader *reader, int64_t last_block,
                       uint64_t attempt);
size_t insert_batch_bytes(const struct insert_batch *batch);
/* Stops assuming that ClickHouse has the rows of earlier batches. Call it when a batch did not
 * arrive, or when ClickHouse may have dropped rows. */
void insert_batch_forget(struct insert_batch *batch);

/* Returns the value of the `day` column for a Unix time. */
uint32_t insert_day_of(int64_t time);
