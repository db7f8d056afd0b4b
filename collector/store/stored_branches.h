/* Reads the taken branches that a data directory has counted. It works in any process, whether or
 * not a collector is running. */
#pragma once
#include "collector/model/branch.h"
#include "collector/model/intervals.h"

struct error;

/* Appends the branches of the binary with this build-id, from all hosts, in the hours that overlap
 * the range. */
bool store_read_branches(const char *data_dir, const char *build_id, struct interval range,
                         branch_counts *found, struct error *err);
