/* Watches the collector of a data directory from outside. */
#pragma once
#include <stdint.h>

#include "shared/error.h"

#define DATA_DIR_NO_TIMEOUT INT64_C(-1)

/* Whether a collector holds the directory's lock. True if the lock may not be looked at. */
bool data_dir_has_collector(const char *data_dir);

/* Shows the pending work as a line of progress, if there is a database and a terminal. */
void data_dir_show_pending(const char *data_dir);

/* Returns when nothing is pending. Fails if work is left that no collector is there to do. */
bool data_dir_wait_until_settled(const char *data_dir, int64_t timeout_ms, struct error *err);
