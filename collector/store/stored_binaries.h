/* Reads what a data directory knows about a binary's files, for reports that need the files
 * themselves. It works in any process, whether or not a collector is running. */
#pragma once
#include "collector/model/binary.h"

typedef ARRAY(struct binary_record) binary_records;

/* Appends the sampled binaries that have this build-id. There are several if different files claim
 * it, as a stripped copy does. */
bool store_read_sampled_binaries(const char *data_dir, const char *build_id, binary_records *found,
                                 struct error *err);

/* Finds a stored dwz or dwo file for an inspector. The context is the data directory's path. */
companion_finder store_find_companion;
