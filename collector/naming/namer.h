/* A thread that gives stored locations their names, through an inspector of its own. */
#pragma once
#include "collector/model/binary.h"

struct namer;
struct store;

/* Starts with whatever is unnamed already. The store must outlive the namer. The finder, which may
 * be NULL, is called on the namer's thread. */
struct namer *namer_create(struct store *store, const char *files_dir, companion_finder *find,
                           void *context);
void namer_destroy(struct namer *namer); /* Abandons the work in hand. Accepts NULL. */

/* Says that the store has new locations to name. Safe from any thread. */
void namer_wake(struct namer *namer);
/* From now on it names at once, instead of letting locations gather. */
void namer_hurry(struct namer *namer);
