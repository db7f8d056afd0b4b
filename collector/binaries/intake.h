/* Every new file enters the catalog through an intake, which hashes and examines it and checks
 * that it has the expected id. That is slow, so each intake has a thread for callers on the event
 * loop. Apart from create and destroy, the functions are safe from any thread. */
#pragma once
#include "collector/binaries/catalog.h"
#include "shared/base/thread.h"

/* A file on its way in. The caller embeds this struct, calls intake_begin, writes to fd as
 * much as intake_reserve has allowed, and ends with intake_submit, intake_run or intake_abandon. */
struct incoming_file {
    struct binary_id id; /* The expected id, or an empty one. The intake sets the file's own. */
    bool has_run;        /* An agent sampled this very file, so the fingerprint must match too. */
    enum code_kind kind;
    const char *sha256; /* The expected hash, or NULL. */
    struct binary_file file;
    int fd;
    char *path; /* The temporary file. It is NULL before intake_begin, and once the file is gone. */
    struct catalog *catalog; /* This field and the next are private to the intake. */
    uint64_t reserved_bytes;

    enum catalog_result result; /* Set if the file was accepted. */
    /* After intake_submit, this runs on the intake's thread. err is NULL if the file is valid. */
    void (*done)(struct incoming_file *incoming, const struct error *err);
    struct work_item item;
};

struct intake *intake_create(struct catalog *catalog, const char *files_dir); /* Borrows both. */
void intake_destroy(struct intake *intake); /* Finishes the submitted files. Accepts NULL. */

/* Creates the temporary file. */
bool intake_begin(const struct intake *intake, struct incoming_file *incoming, struct error *err);
/* Makes room for the file to grow to `bytes`. If there is none, err->errno_value is EDQUOT. */
bool intake_reserve(struct incoming_file *incoming, uint64_t bytes, struct error *err);
/* Records where the file comes from. `place` is a host, a URL or a path. */
void intake_set_origin(struct incoming_file *incoming, enum file_source source, const char *place);

/* Queues the file for the intake's thread. */
void intake_submit(struct intake *intake, struct incoming_file *incoming);
/* Checks the file and adds it to the catalog, on the caller's thread. It does not call `done`. */
bool intake_run(const struct intake *intake, struct inspector *inspector,
                struct incoming_file *incoming, struct error *err);
/* Deletes the temporary file, if there is one, and frees its room. */
void intake_abandon(struct incoming_file *incoming);

/* Creates an inspector whose timeout suits intake_run. Each calling thread needs its own. */
struct inspector *intake_create_inspector(const struct intake *intake);
