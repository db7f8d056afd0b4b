/* The namer is a thread that gives stored locations their names. It has an inspector of its own, so
 * that slow DWARF never delays unwinding. */
#pragma once
#include "collector/model/binary.h"

struct namer;
struct store;

/* Starts the thread, which first names the locations that are already waiting. The store must
 * outlive the namer. The finder may be NULL, and runs on the namer's thread. */
struct namer *namer_create(struct store *store, const char *files_dir, companion_finder *find,
                           void *context);
/* Stops the thread without finishing the current round. Accepts NULL. */
void namer_destroy(struct namer *namer);

/* Tells the namer that the store has new locations to name. Any thread may call it. */
void namer_wake(struct namer *namer);
/* Makes the namer start every later round at once, instead of waiting for more locations. */
void namer_hurry(struct namer *namer);
