/* Imports a perf.data recording, on a thread of its own:
 *
 *     recording -> sorter -> feeder -> pipeline -> deliver
 */
#pragma once
#include "agent/pipeline/pipeline.h"

struct import_source {
    const char *path;             /* "-" for standard input. */
    const char *symfs, *kallsyms; /* May be NULL. */
};

/* The importer borrows all that this points to, and calls the functions on its thread. */
struct importer_setup {
    struct import_source source;
    struct plan *plan; /* The importer completes it. */
    struct binaries *binaries;
    bool reports_missing_files;
    void (*deliver)(void *context, struct batch *batch); /* Takes the batch over; may block. */
    void (*on_done)(void *context);
    void *context;
};

struct importer;

/* Reads the header, after which the plan names its host. */
struct importer *importer_create(const struct importer_setup *setup, struct error *err);
void importer_destroy(struct importer *importer); /* Interrupts it first. Accepts NULL. */
DEFINE_OWNED(importer)

void importer_start(struct importer *importer);
/* A file stops after a whole batch, so that another import can go on from there. A pipe cannot be
 * read again, so it keeps all that has come. */
void importer_interrupt(struct importer *importer);
/* Waits for the thread. False if the import failed or is incomplete. */
bool importer_finish(struct importer *importer, struct pipeline_totals *totals, struct error *err);
