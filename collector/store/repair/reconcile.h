/* Makes the tables of a salvaged database agree with each other again. */
#pragma once
#include "collector/store/repair.h"
#include "collector/store/sqlite/db.h"

/* The reason in `losses` for samples that a repair could not save. */
#define LOSS_DAMAGED_DATABASE "damaged_database"

/* Any row may be missing, garbled or, as salvage.h says, filled in with zeroes. The database must
 * have the present schema.
 *
 * Afterwards every reference can be followed. A stack keeps the frames that are left of it,
 * lost samples are counted in `losses`, and the summaries are rebuilt. This sets the report's
 * counts of samples and locations. */
bool store_reconcile(struct db *db, struct repair_report *report, struct error *err);
