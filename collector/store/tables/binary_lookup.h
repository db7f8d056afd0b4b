/* Finds binaries for the catalog, which holds only some of them in memory. Every query here uses an
 * index. store.h describes the arguments. Call these functions inside a transaction. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/store.h"

void binary_lookup_load(struct db *db, const struct binary_id *id, struct stored_binary *binary);
void binary_lookup_list(struct db *db, const struct binary_query *query, binary_list *list);
int64_t binary_lookup_figure(struct db *db, enum binary_figure figure);
