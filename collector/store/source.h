/* Opens the SQLite database in a data directory as a source for reports. Each call to the source
 * reads one consistent snapshot, even while a collector is writing. */
#pragma once
#include "collector/profile/source.h"

struct source *store_source_create(const char *data_dir, struct error *err);
