/* The part of upkeep that concerns files: it measures debuginfo/ and parked/, and deletes the
 * binaries that nothing uses. Only the writer thread calls it. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/sample_writer.h"

/* A binary is kept this long after an agent named it, as its samples may be on their way. */
enum {
    IN_FLIGHT_MS = 10000
};

struct dropped_binaries {
    uint64_t count, file_bytes;
};

/* The caller sets the first four fields, and keeps what they point to alive. */
struct upkeep_files {
    struct sample_writer *writer;
    const struct store_upkeep *settings;
    const char *data_dir;
    int64_t started_ms;
    int64_t now; /* The trusted time, which the caller sets before each step. */
    /* The size of debuginfo/ and parked/, and when to measure it again. */
    int64_t bytes, measure_at_ms;
};

/* Returns the part of --max-size that the database must leave to the files. */
int64_t upkeep_files_bytes(struct upkeep_files *files);
/* Deletes unused binaries that have been idle for idle_ms, until their files add up to `bytes`.
 * Returns whether it deleted any. Call it inside a transaction. */
bool upkeep_files_drop(struct upkeep_files *files, enum binary_choice choice, int64_t idle_ms,
                       uint64_t bytes, struct dropped_binaries *dropped);
