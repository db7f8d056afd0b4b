/* Inspects and copies a data directory. These functions work in any process, whether or not a
 * collector is running, and need no write access to the directory. */
#pragma once
#include "collector/model/binary.h"

/* Returns true if a collector has locked the directory, or if the lock file may not be opened. */
bool store_has_collector(const char *data_dir);
/* Returns whether that collector is still migrating the database of an earlier release. */
bool store_is_migrating(const char *data_dir);

/* Returns the running collector's warnings, such as of a full disk, each on a line that ends with a
 * newline. The caller frees the text, which is empty if all is well or no collector runs. */
char *store_read_warnings(const char *data_dir);

/* Returns the size of the database with its write-ahead log, without opening either. */
uint64_t store_size_bytes(const char *data_dir);

/* Writes a consistent copy of the database to path. The file appears complete or not at all. */
bool store_backup(const char *data_dir, const char *path, struct error *err);

/* Is called for each missing companion (a debuglink, dwz or dwo file). binary_path is where an
 * agent saw the binary that refers to the file, or empty. */
typedef void missing_companion_visitor(void *context, const char *binary_path,
                                       const struct companion *companion);
bool store_each_missing_companion(const char *data_dir, missing_companion_visitor *visit,
                                  void *context, struct error *err);
