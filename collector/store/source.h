/* The source that is the database in a data directory. */
#pragma once
#include "collector/profile/source.h"

struct source *store_source_create(const char *data_dir, struct error *err);
