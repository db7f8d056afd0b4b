/* The namer is a thread that looks up the function names, files and lines of stored locations. It
 * has an inspector process of its own, so that slow DWARF never delays unwinding. */
#pragma once
#include "collector/model/binary.h"

struct namer;
struct store;

/* Starts the thread, which first names the locations that are already waiting. The store must
 * outlive the namer. `find` locates dwz and dwo files, runs on that thread, and may be NULL. */
struct namer *namer_create(struct store *store, const char *files_dir, companion_finder *find,
                           void *context);
/* Stops the thread, and abandons the locations that it is naming. Accepts NULL. */
void namer_destroy(struct namer *namer);

/* Tells the namer that the store has new locations to name. Any thread may call it. */
void namer_wake(struct namer *namer);
/* From now on, the namer names new locations at once, instead of waiting for more to gather. */
void namer_hurry(struct namer *namer);
