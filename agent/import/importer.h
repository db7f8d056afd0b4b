/* Imports a perf.data recording on a thread of its own. recording.c reads the records, sorter.c
 * puts them in time order, and the importer passes them to the same pipeline that live samples go
 * through. The pipeline finds binaries through recorded_system.c. */
#pragma once
#include "agent/pipeline/pipeline.h"

struct import_source {
    const char *path;             /* "-" means standard input. */
    const char *symfs, *kallsyms; /* The values of --symfs and --kallsyms, or NULL. */
};

/* The importer borrows everything here, and calls the callbacks on its own thread. */
struct importer_setup {
    struct import_source source;
    struct plan *plan; /* The importer fills in the host and the events. */
    struct binaries *binaries;
    bool reports_missing_files;
    void (*deliver)(void *context, struct batch *batch); /* Takes ownership. May block. */
    void (*on_done)(void *context);
    void *context;
};

struct importer;

/* Opens the recording and reads its header. Afterwards the plan has a host name. */
struct importer *importer_create(const struct importer_setup *setup, struct error *err);
/* Interrupts the import, waits for the thread, and frees the importer. Accepts NULL. */
void importer_destroy(struct importer *importer);
DEFINE_OWNED(importer)

void importer_start(struct importer *importer);
/* Asks the import to stop. A file stops at a batch boundary, so that importing it again adds
 * exactly the rest. A pipe cannot be read again, so everything that has arrived is kept. */
void importer_interrupt(struct importer *importer);
/* Waits for the thread to end. Returns false if the import failed or is incomplete. */
bool importer_finish(struct importer *importer, struct pipeline_totals *totals, struct error *err);
