/* Lets a report read the files of sampled binaries. Those are always in a data directory, even if
 * the samples come from ClickHouse. */
#pragma once
#include "collector/inspector/inspector.h"
#include "collector/query/open_source.h"

/* To initialise the struct, zero it and set the address. */
struct binary_reader {
    const struct source_address *address;
    struct inspector *inspector; /* It exists once binary_reader_find has succeeded. */
};

void binary_reader_deinit(struct binary_reader *reader);

/* Finds the sampled binary with this build-id that has the most useful files. If it has none, the
 * error says how to supply them. */
bool binary_reader_find(struct binary_reader *reader, const char *build_id,
                        struct binary_record *binary, struct error *err);
