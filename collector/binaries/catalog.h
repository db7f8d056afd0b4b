/* The catalog knows which files each binary has, which are missing, and who may still supply them.
 * It holds the recently used binaries in memory, and saves each change to the store. All functions
 * are safe from any thread.
 *
 * catalog/ keeps the files, and every new one enters through intake.h. finder/ searches
 * directories, debuginfod servers and peers for missing files when the catalog requests it
 * (finder.h). Binaries that claim one build-id share files where those fit (relatives.h). */
#pragma once
#include "collector/binaries/identity.h"
#include "collector/store/store.h"

/* Returns whether `file` is better than the binary's present code file or names file, as `role`
 * selects. file->sha256 may be "". */
bool binary_record_prefers(const struct binary_record *record, enum file_role role,
                           const struct binary_file *file);
/* Is the same, except that an equally good file never wins. */
bool binary_record_is_outranked(const struct binary_record *record, enum file_role role,
                                const struct binary_file *file);
bool binary_record_has_file(const struct binary_record *record, const char *sha256);
/* Returns the enum file_feature bits that either of the binary's files has. */
unsigned binary_record_features(const struct binary_record *record);
enum names_level binary_record_names_level(const struct binary_record *record);
/* Returns whether the binary has the file that agents are asked to upload. That is its code if
 * unwinding needs the code, and otherwise, as for the kernel, its symbols. */
bool binary_record_has_required_file(const struct binary_record *record);
/* Returns whether that file is missing, or the fingerprint shows that the agent's has more names.
 */
bool binary_record_wants_upload(const struct binary_record *record);
/* Returns whether the binary has DWARF from a source that is more trusted than an agent. */
bool binary_record_has_trusted_dwarf(const struct binary_record *record);
/* Copies as much of the text as fits into one of a record's fields, as valid UTF-8. */
void binary_record_copy_text(char *out, size_t size, const char *text);

/* The callbacks run with the catalog locked, so they must not call the catalog. */
struct catalog_listener {
    /* Requests a search for the binary's missing files. The listener reports the result later, with
     * catalog_report_search. `round` grows with each request, from 1. */
    void (*search)(void *context, const struct binary_id *id, uint64_t round, bool include_servers);
    /* Ends the retries of a search, because the catalog no longer holds the binary in memory. */
    void (*cancel_search)(void *context, const struct binary_id *id);
    /* Says that the wait for some binary's file has ended, so waiting batches may be unwound. */
    void (*pending_ended)(void *context);
    void *context;
};

/* Borrows files_dir, and keeps it within max_bytes unless that is 0. It does not call the listener
 * yet. */
struct catalog *catalog_create(struct store *store, const char *files_dir, uint64_t max_bytes,
                               struct catalog_listener listener, struct error *err);
/* Stops all requests for searches. Call it before destroying their listener. Accepts NULL. */
void catalog_stop_searches(struct catalog *catalog);
/* Destroy the store first, because its queued jobs refer to the catalog. Accepts NULL. */
void catalog_destroy(struct catalog *catalog);
/* Retries failed saves, deletes unneeded files and revisits old binaries. Call it every second. */
void catalog_maintain(struct catalog *catalog);
/* Waits until the store has processed all changes so far. */
void catalog_flush(struct catalog *catalog);

/* Copies the binary's record. Returns false if the binary is unknown. */
bool catalog_describe(struct catalog *catalog, const struct binary_id *id,
                      struct binary_record *record);

/* The event loop may hash a file of this size. */
#define CATALOG_QUICK_HASH_BYTES (32 * MIB)

/* Deletes those of the binary's files that are damaged, so that they are fetched again. Returns
 * whether all are known to be intact. It may hash files of up to max_hashed_bytes. */
bool catalog_check_files(struct catalog *catalog, const struct binary_id *id,
                         uint64_t max_hashed_bytes);

/* Records that a batch refers to the binary, and fills `known` with the binary's present state.
 * `available` says whether the batch's agent offers to upload the binary. An id without a
 * fingerprint gets one if its path suits another program with that build-id better. */
void catalog_announce(struct catalog *catalog, struct binary_ref *binary, bool available,
                      struct binary_snapshot *known);
/* Returns whether batches should wait for the binary. They wait while an agent or a search may
 * still supply its code (for the kernel, its symbols), or unwind tables that its code lacks. */
bool catalog_is_pending(struct catalog *catalog, const struct binary_id *id);
/* Returns whether an agent has said that it can upload the binary, and the file is still needed. */
bool catalog_awaits_agent(struct catalog *catalog, const struct binary_id *id);
/* Records that no agent could upload the binary. The reason appears in last_error. */
void catalog_give_up_on_agents(struct catalog *catalog, const struct binary_id *id,
                               const char *reason);
/* Records that an agent's upload of at least `bytes` did not fit. Agents are not asked for the
 * binary again until there is room for that much. */
void catalog_refuse_upload(struct catalog *catalog, const struct binary_id *id, uint64_t bytes);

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
/* Requests a search for every sampled binary that could have better files: at once for the newest
 * ones and those in use, and for the others a few at a time, in catalog_maintain. */
void catalog_search_all(struct catalog *catalog);
/* Requests a search for each known binary with this build-id that does not have one yet. */
void catalog_search_for(struct catalog *catalog, const struct binary_id *id);

/* Returns a template for mkostemp, for a file on its way into files_dir. The caller frees it. */
char *catalog_incoming_template(const struct catalog *catalog);
/* Grows the room that is reserved for such a file to `bytes`, and deletes unused files if that is
 * needed. If there is no room, err->errno_value is EDQUOT. *reserved_bytes must start as 0. */
bool catalog_reserve(struct catalog *catalog, uint64_t bytes, uint64_t *reserved_bytes,
                     struct error *err);
void catalog_unreserve(struct catalog *catalog, uint64_t *reserved_bytes);

enum catalog_result {
    CATALOG_ADDED,
    CATALOG_DUPLICATE, /* The binary already has this very file. */
    CATALOG_OUTRANKED, /* The binary already has files that are at least as good. */
};

/* Returns whether such a file might be better than what a binary with its build-id has. */
bool catalog_would_take(struct catalog *catalog, const struct identity *identity,
                        enum file_source source);
/* Moves the file at path into files_dir if it is its binary's best file for code or for names, and
 * has the affected locations named again. The file then uses its reserved room, and
 * *reserved_bytes is 0. Returns once the file is on disk. */
bool catalog_add_file(struct catalog *catalog, const struct identity *identity, const char *path,
                      const struct binary_file *file, uint64_t *reserved_bytes,
                      enum catalog_result *result, struct error *err);
/* Does the same for a pack of source files (source_pack.h), and sets its binary's id. The files of
 * an earlier pack that the new one lacks are kept. Call it from one thread only. */
bool catalog_add_sources(struct catalog *catalog, const char *path, struct binary_id *id,
                         uint64_t *reserved_bytes, enum catalog_result *result, struct error *err);
/* Waits until the records of the binary and its relatives are on disk. */
bool catalog_await_saves(struct catalog *catalog, const struct binary_id *id, struct error *err);
/* Returns whether the file with this hash is stored and intact, and if so sets its binary's id. */
bool catalog_has_file(struct catalog *catalog, const char *sha256, struct binary_id *id);

/* Finds a dwz or dwo file for the namer, or requests a search. The context is the catalog. */
companion_finder catalog_find_companion;

/* Retention calls this to delete a binary and its files. The context is the catalog. Returns false
 * if the binary is busy or was used after since_ms. Otherwise it adds the space freed to *bytes. */
bool catalog_release(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes);
/* Returns how many files were deleted. When that grows, old files may be needed again. */
uint64_t catalog_deleted_count(struct catalog *catalog);
