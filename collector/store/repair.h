/* Verifies and repairs the database of a data directory, of this release or an earlier one. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

struct store_check {
    ARRAY(char *) faults; /* What is wrong with the database, in words. Only the first are kept. */
    ARRAY(char *) files;  /* The names that it expects in debuginfo/. */
};

/* Fills a zeroed result, and fails only if the database cannot be examined. It needs no write
 * access, and a collector may be running. */
bool store_check(const char *data_dir, struct store_check *result, struct error *err);
void store_check_deinit(struct store_check *result);

struct repair_report {
    ARRAY(struct table_damage {
        char *name;
        int64_t bad_pages, bad_rows; /* bad_rows counts only those on pages that could be read. */
        int64_t saved_rows;
    })
    tables;                    /* Lists only the damaged tables. */
    int64_t samples;           /* The samples in the new database. */
    int64_t lost_samples;      /* These are now counted in `losses`. */
    bool has_uncounted_losses; /* The record of how many samples were taken is damaged too. */
    int64_t samples_without_stack, locations_without_name;
    char *damaged_path; /* Where the damaged database is kept. */
};

void repair_report_deinit(struct repair_report *report);

/* Keeps collectors out of the directory until the returned descriptor is closed, or returns -1. */
int store_lock_for_repair(const char *data_dir, struct error *err);
/* Replaces the database with a new one that has all that can be read, and fills a zeroed report.
 * Whenever the process dies, one of the two databases is in place. Hold the lock. */
bool store_repair(const char *data_dir, struct repair_report *report, struct error *err);
