/* The source that is the database in a data directory. */
#pragma once
#include "collector/query/source.h"

struct source *sqlite_source_create(const char *data_dir, struct error *err);
