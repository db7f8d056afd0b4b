/* Takes in a file: checks that it is what it was said to be, hashes and examines it, and hands it
 * to the catalog. That is slow, so an intake has a thread for those who cannot wait. */
#pragma once
#include "collector/binaries/catalog.h"
#include "collector/binaries/checksums.h"
#include "shared/base/thread.h"

struct intake;

/* A file on its way in. The caller embeds this, and writes to fd between begin and submit. */
struct arrival {
    struct binary_id id; /* If it is left empty, the file may have any, and it is filled in. */
    enum code_kind kind;
    const char *sha256; /* What the file must hash to, or NULL. */
    struct binary_file file;
    int fd;
    char *path;

    enum catalog_verdict verdict; /* For a file that was accepted. */
    /* Called on the intake's thread. err is NULL if the file was accepted. */
    void (*done)(struct arrival *arrival, const struct error *err);
    struct work_item item;
};

struct intake *intake_create(struct catalog *catalog, const char *files_dir);
void intake_destroy(struct intake *intake); /* Finishes what was submitted. Accepts NULL. */

/* The rest is safe from any thread. */
bool intake_begin(const struct intake *intake, struct arrival *arrival, struct error *err);
/* place is a host, a URL or a path. */
void intake_set_origin(struct arrival *arrival, enum file_source source, const char *place);
/* For a file that another collector passed on, whose rank does not follow from the way it came. */
void intake_set_relayed_origin(struct arrival *arrival, enum file_source source, const char *way,
                               const char *place);

/* Each of these ends an arrival. intake_run works on the caller's thread and does not call done. */
void intake_submit(struct intake *intake, struct arrival *arrival);
bool intake_run(const struct intake *intake, struct inspector *inspector, struct arrival *arrival,
                struct error *err);
void intake_abandon(struct arrival *arrival);

/* An inspector with the patience that intake_run needs. */
struct inspector *intake_create_inspector(const struct intake *intake);
