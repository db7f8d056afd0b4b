/* The next part of the store, as rows for ClickHouse. One thread at a time. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/store.h"
#include "collector/store/write/id_cache.h"
#include "shared/base/buffer.h"

/* In the order of sending: what a row refers to arrives before it. */
enum parcel_table {
    PARCEL_LOCATIONS,
    PARCEL_STACKS,
    PARCEL_SERIES,
    PARCEL_BINARIES,
    PARCEL_HOSTS,
    PARCEL_COVERAGE,
    PARCEL_LOSSES,
    PARCEL_SAMPLES,
    PARCEL_TABLE_COUNT,
};

/* Each table's name and columns, as an INSERT takes them. */
extern const char *const parcel_tables[PARCEL_TABLE_COUNT];

struct parcel {
    struct db *db;
    uint64_t store, attempt, now_ms;
    struct buffer rows[PARCEL_TABLE_COUNT];
    struct forwarding_step done; /* What to tell the store once the rows have arrived. */
    bool is_full;                /* More is waiting. */

    /* What ClickHouse has, or gets with this parcel, so that it is not sent every time. */
    struct id_cache known;
    struct map series; /* Those of this parcel: where their columns lie in series_columns. */
    struct buffer series_columns;
    ARRAY(uint64_t) location_ids;
};

/* Borrows a connection that reads. */
void parcel_init(struct parcel *parcel, struct db *db, uint64_t store);
void parcel_deinit(struct parcel *parcel);

/* Replaces the rows. Call it inside a transaction. */
void parcel_fill(struct parcel *parcel, uint64_t attempt);
bool parcel_is_empty(const struct parcel *parcel);
/* Call when rows did not arrive, or may have been dropped since. */
void parcel_forget(struct parcel *parcel);

/* The key in `known` of a row of the store on one day. */
struct map_key parcel_key(enum parcel_table table, int64_t id, uint32_t day);
/* The value of a `day` column for that time. */
uint32_t parcel_day(int64_t time);
