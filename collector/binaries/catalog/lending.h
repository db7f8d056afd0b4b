/* The changes to the catalog that relatives.c decides on. It decides without the lock, from copies
 * of records, so each function here first checks that the copies still hold. */
#pragma once
#include "collector/binaries/relatives.h"

enum {
    LEND_CODE = 1 << FILE_ROLE_CODE,
    LEND_NAMES = 1 << FILE_ROLE_NAMES,
};

/* Gives the borrower one of the lender's files, in those of the roles in which it is better than
 * the borrower's own. Updates the borrower's copy, and returns whether it took the file. */
bool catalog_lend(struct catalog *catalog, const struct binary_record *lender,
                  const struct binary_file *file, unsigned roles, struct binary_record *borrower);
/* Takes its names file from a binary, and keeps the file under the id `owner`. */
void catalog_take_back_names(struct catalog *catalog, struct binary_record *record,
                             const struct binary_id *owner);
/* Has each binary with this build-id say so, if it lacks DWARF although another one has some. */
void catalog_note_unfit_dwarf(struct catalog *catalog, const struct binary_id *id);
/* Takes its files from a binary that was never sampled, and deletes those that no other one has. */
void catalog_vacate(struct catalog *catalog, struct binary_record *record);
