/* Checks what SQLite cannot: that the store's rows can be decoded, and agree with each other. */
#pragma once
#include "collector/store/sqlite/db.h"

/* Returns the first fault as static text, or NULL. A failure to read is recorded in the db. Call it
 * inside a transaction, on a database of the present version. It reads each row a few times. */
const char *store_verify(struct db *db);
