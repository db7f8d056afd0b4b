/* Inspects and copies a data directory. These functions work in any process, whether or not a
 * collector is running, and need no write access to the directory. */
#pragma once
#include "collector/model/binary.h"
#include "collector/profile/warning.h"

/* Returns true if a collector has locked the directory, or if the lock file may not be opened. */
bool store_has_collector(const char *data_dir);
/* Returns whether that collector is still migrating the database of an earlier release. */
bool store_is_migrating(const char *data_dir);

/* Lists the running collector's warnings. If none runs, it lists those that the directory itself
 * shows: a full disk, and damage that a collector has met. */
void store_read_warnings(const char *data_dir, struct warning_list *list);

/* Keeps the database open, to look for damage again and again. One thread uses it at a time. */
struct damage_check *damage_check_create(const char *data_dir, struct error *err);
void damage_check_destroy(struct damage_check *check); /* Accepts NULL. */
/* Checks the structure of every page, unless the database is large. Returns true only for damage,
 * and not if the check could not be made. */
bool damage_check_finds(struct damage_check *check);
bool store_finds_damage(const char *data_dir); /* Does that once. */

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
