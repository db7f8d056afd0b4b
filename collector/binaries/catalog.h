/* The catalog knows which files each binary has, which are missing, and who may still supply them.
 * Its copy in memory is authoritative, and each change is then saved to the store. All functions
 * are safe from any thread.
 *
 * catalog/ keeps the files, and every new one enters through intake.h. finder/ searches
 * directories, debuginfod servers and peers for missing files when the catalog requests it
 * (finder.h). */
#pragma once
#include "collector/binaries/identity.h"
#include "collector/store/store.h"

/* Returns whether `file` is better than the binary's present code file or names file, as `role`
 * selects. file->sha256 may be "". */
bool binary_record_prefers(const struct binary_record *record, enum file_role role,
                           const struct binary_file *file);
bool binary_record_has_file(const struct binary_record *record, const char *sha256);
/* Returns the enum file_feature bits that either of the binary's files has. */
unsigned binary_record_features(const struct binary_record *record);
/* Returns whether the binary has the file that agents are asked to upload. That is its code if
 * unwinding needs the code, and otherwise, as for the kernel, its symbols. */
bool binary_record_has_required_file(const struct binary_record *record);
/* Returns whether the binary has DWARF from a source that is more trusted than an agent. */
bool binary_record_has_trusted_dwarf(const struct binary_record *record);
/* Copies as much of the text as fits into one of a record's fields, as valid UTF-8. */
void binary_record_copy_text(char *out, size_t size, const char *text);

/* The callbacks run with the catalog locked, so they must not call the catalog. */
struct catalog_listener {
    /* Requests a search for the binary's missing files. The listener reports the result later, with
     * catalog_report_search. `round` counts the searches requested for this binary, from 1. */
    void (*search)(void *context, const struct binary_id *id, uint64_t round, bool include_servers);
    /* Says that the wait for some binary's file has ended, so waiting batches may be unwound. */
    void (*pending_ended)(void *context);
    void *context;
};

/* Loads the binaries from the store, and deletes the files in files_dir that no binary uses. It
 * borrows files_dir, and does not call the listener yet. */
struct catalog *catalog_create(struct store *store, const char *files_dir,
                               struct catalog_listener listener, struct error *err);
/* Destroy the store first, because its queued jobs refer to the catalog. Accepts NULL. */
void catalog_destroy(struct catalog *catalog);
/* Retries failed saves and deletes replaced files. Call it every few seconds. */
void catalog_maintain(struct catalog *catalog);
/* Waits until the store has processed all changes so far. */
void catalog_flush(struct catalog *catalog);

/* Copies the binary's record. Returns false if the binary is unknown. */
bool catalog_describe(struct catalog *catalog, const struct binary_id *id,
                      struct binary_record *record);

/* Records that a batch refers to the binary, and fills `known` with the binary's present state.
 * `available` says whether the batch's agent offers to upload the binary. */
void catalog_announce(struct catalog *catalog, const struct binary_ref *binary, bool available,
                      struct binary_snapshot *known);
/* Returns whether batches should wait for the binary. They wait while an agent or a search may
 * still supply its code (for the kernel, its symbols), or unwind tables that its code lacks. */
bool catalog_is_pending(struct catalog *catalog, const struct binary_id *id);
/* Returns whether an agent has said that it can upload the binary, and the file is still needed. */
bool catalog_awaits_agent(struct catalog *catalog, const struct binary_id *id);
/* Records that no agent could upload the binary. The reason appears in last_error. */
void catalog_give_up_on_agents(struct catalog *catalog, const struct binary_id *id,
                               const char *reason);

struct missing_companion {
    struct binary_id id;
    enum companion_kind kind;
};

/* What a search for one binary should look for. Declare it AUTO_FREE to free the array. */
struct missing_files {
    ARRAY(struct missing_companion) companions; /* The missing dwz and dwo files. */
    bool code;                  /* The code is missing, and no agent is expected to upload it. */
    bool dwarf;                 /* The binary has no DWARF. */
    bool trusted_dwarf;         /* The binary has DWARF, but only from an agent. */
    bool has_build_id;          /* The code file has a build-id. */
    struct companion debuglink; /* The missing .gnu_debuglink file. Its name is "" if none is. */
};

struct missing_files catalog_list_missing(struct catalog *catalog, const struct binary_id *id);
/* Records why the search for a binary's files has failed so far; `failure` may be NULL. Once every
 * source has been tried, `round` is the number that listener.search was given. Before, it is 0. */
void catalog_report_search(struct catalog *catalog, const struct binary_id *id, uint64_t round,
                           const char *failure);
/* Requests a search for every sampled binary that could have better files. */
void catalog_search_all(struct catalog *catalog);

enum catalog_result {
    CATALOG_ADDED,
    CATALOG_DUPLICATE, /* The binary already has this very file. */
    CATALOG_OUTRANKED, /* The binary already has files that are at least as good. */
};

/* Returns whether catalog_add_file would keep such a file. */
bool catalog_would_take(struct catalog *catalog, const struct identity *identity,
                        enum file_source source);
/* Moves the file at path into files_dir if it is its binary's best file for code or for names, and
 * has the affected locations named again. Returns once the file and its record are on disk. */
bool catalog_add_file(struct catalog *catalog, const struct identity *identity, const char *path,
                      const struct binary_file *file, enum catalog_result *result,
                      struct error *err);
/* Returns whether the file with this hash is stored, and if so sets the id of its binary. */
bool catalog_has_file(struct catalog *catalog, const char *sha256, struct binary_id *id);

/* Finds a dwz or dwo file for the namer, or requests a search. The context is the catalog. */
companion_finder catalog_find_companion;

/* Retention calls this to delete a binary and its files. The context is the catalog. Returns false
 * if the binary is busy or was used after since_ms. Otherwise it adds the space freed to *bytes. */
bool catalog_release(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes);
/* Returns how many binaries were deleted. When that grows, old files may be needed again. */
uint64_t catalog_release_count(struct catalog *catalog);
