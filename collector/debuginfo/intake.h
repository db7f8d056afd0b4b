/* Takes in a file that claims an id: checks the claim, hashes and examines the file, and hands it
 * to the catalog. That is slow, so it has a thread of its own. */
#pragma once
#include "collector/debuginfo/catalog.h"
#include "shared/work_queue.h"

struct intake;

/* A file on its way in. The caller embeds this, and writes to fd between begin and submit. */
struct arrival {
    struct binary_id id;
    enum wire_binary_kind kind;
    struct binary_file file; /* The caller sets source and origin. */
    int fd;
    char *path;

    /* Called on the intake's thread. err is NULL if the file was accepted. */
    void (*done)(struct arrival *arrival, const struct error *err);
    struct work_item item;
};

struct intake *intake_create(struct catalog *catalog, const char *files_dir);
void intake_destroy(struct intake *intake); /* Finishes what was submitted. Accepts NULL. */

/* Safe from any thread. */
bool intake_begin(const struct intake *intake, struct arrival *arrival, struct error *err);
void intake_submit(struct intake *intake, struct arrival *arrival);
void intake_abandon(struct arrival *arrival);
