/* The part of upkeep that concerns binaries and their files. Only the writer thread calls it. */
#pragma once
#include "collector/store/store.h"
#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/sample_writer.h"

struct dropped_binaries {
    uint64_t count, file_bytes;
};

/* The caller keeps what the fields point to alive. */
struct upkeep_files {
    struct sample_writer *writer;
    const struct store_upkeep *settings;
    int64_t started_ms;
    int64_t now; /* The trusted time, which the caller sets before each step. */
};

/* Returns the part of --max-size that the database must leave to the files. It is the same however
 * many files there are, so the arrival of a file never causes samples to be deleted. */
int64_t upkeep_files_bytes(const struct upkeep_files *files);
/* Deletes a few of the unused binaries that have been idle for idle_ms, with their files. Returns
 * whether it deleted any. Call it inside a transaction. */
bool upkeep_files_drop(struct upkeep_files *files, enum binary_choice choice, int64_t idle_ms,
                       struct dropped_binaries *dropped);
