/* The catalog's private data, which the files in this folder share. The entry_ and catalog_
 * functions declared here must be called with the catalog locked, unless they say otherwise. */
#pragma once
#include <dirent.h>
#include <pthread.h>
#include <sys/queue.h>

#include "collector/binaries/catalog.h"
#include "collector/net/guard.h"

enum {
    MAX_MISSING = 65536
}; /* The most missing dwz and dwo files that all entries remember. */

/* A set of dwz and dwo files, keyed by id. All zeroes is an empty set. */
struct companion_set {
    ARRAY(struct companion) list;
    struct map positions; /* id -> index in list, plus one */
};

void companion_set_deinit(struct companion_set *set); /* Leaves an empty set. */
/* Returns false if the set already has a companion with this id. */
bool companion_set_add(struct companion_set *set, const struct companion *companion);
/* Moves the companion with this id out of the set. Returns false if there is none. */
bool companion_set_take(struct companion_set *set, const struct binary_id *id,
                        struct companion *taken);

struct entry {
    TAILQ_ENTRY(entry) link;
    /* Retention has deleted the binary. The entry hides its row until that is committed. */
    bool is_deleted;
    bool is_in_walk;        /* The walk over all binaries is waiting for this entry's search. */
    bool is_sampled;        /* Whether any batch has referred to this binary. */
    bool awaits_agent;      /* An agent has offered an upload, which has not ended yet. */
    bool searches_for_code; /* No agent could upload the code, so searches look for it too. */
    bool has_unfit_dwarf;   /* A binary with its build-id has DWARF, which did not fit this one. */
    int64_t last_used_ms;   /* When a batch, a new file or the namer last used the entry, or 0. */
    uint64_t round;         /* The number of the latest search that was requested, or 0. */
    int64_t retry_at_ms, retry_delay_ms; /* When a refused upload may be requested again. */
    char *agent_failure, *search_failure;
    struct companion *debuglink; /* The missing file that .gnu_debuglink names, or NULL. */
    struct companion_set missing;

    unsigned saves_in_flight;
    bool changed;      /* The next entry_update must save the record. */
    bool unsaved;      /* The last save failed, so catalog_maintain will repeat it. */
    bool must_rename;  /* The next save must also make the namer redo the binary's locations. */
    bool has_new_file; /* The next save must give the record a new file_serial. */
    struct binary_snapshot known;
};

typedef ARRAY(struct entry *) entry_list;

/* A replaced file, which will be deleted after a grace period. */
struct retired_file {
    char sha256[SHA256_HEX_LENGTH + 1];
    uint64_t size;
    int64_t delete_at_ms;
};

struct catalog {
    struct store *store;
    const char *files_dir;
    struct catalog_listener listener;
    uint64_t max_bytes; /* The limit on used_bytes, or 0. */
    /* Random for each start, so that peers notice a restart, and so that this run's temporary files
     * differ from those that an earlier run left. */
    uint64_t run;
    char incoming_prefix[32];
    int64_t started_ms;

    /* Lets one thread at a time share files among relatives. Take it before `lock`. */
    pthread_mutex_t sharing_lock;
    pthread_mutex_t lock; /* Guards the rest, and is held while a stored file comes or goes. */
    pthread_cond_t saved; /* Signalled whenever a save ends. */
    struct map entries;   /* id -> struct entry */
    TAILQ_HEAD(, entry) by_use; /* The next entry to evict comes first. */
    uint64_t last_round, read_failures;
    int64_t last_serial;
    size_t missing_count; /* The total size of all entries' `missing` sets. */
    size_t saves_in_flight;
    bool any_unsaved;
    struct log_budget failure_log, damage_log;

    /* These belong to room.c. */
    uint64_t used_bytes, deleted_count;
    int64_t full_until_ms;
    ARRAY(struct retired_file) retired;

    /* These belong to walks.c. */
    int64_t walk_position, walk_at_ms;
    size_t walk_searches;
    DIR *unvisited_files;
    size_t unknown_files;     /* The files visited so far that the database does not know. */
    bool keeps_unknown_files; /* The database had no binaries at the start, so it may be lost. */
};

/* Locks the catalog until the end of the scope. Entries are evicted only then, so a pointer to an
 * entry is valid for that long. */
#define HOLD_CATALOG(catalog_pointer)                                               \
    __attribute__((cleanup(catalog_unlock), unused)) struct catalog *held_catalog = \
        (pthread_mutex_lock(&(catalog_pointer)->lock), (catalog_pointer))

/* cache.c */
void catalog_unlock(struct catalog **catalog);
/* These two return NULL if the store cannot be read. They may add to catalog->entries. */
struct entry *entry_find(struct catalog *catalog, const struct binary_id *id);
struct entry *entry_find_or_add(struct catalog *catalog, const struct binary_id *id);
struct entry *entry_find_by_file(struct catalog *catalog, const char *sha256);
/* Lists what matches in the store, which may be behind the entries. The caller frees the list. */
binary_list catalog_query(struct catalog *catalog, struct binary_query query);
void catalog_load_matches(struct catalog *catalog, struct binary_query query);
bool entry_is_busy(const struct entry *entry); /* Returns whether it must stay in memory. */
void entry_touch(struct catalog *catalog, struct entry *entry); /* Makes it the last to evict. */
void entry_clear(struct catalog *catalog, struct entry *entry); /* Keeps only its id. */
void entry_evict(struct catalog *catalog, struct entry *entry);

/* entry.c */
/* Asks the finder to search for the binary's files. Returns false if it wants none. */
bool entry_start_search(struct catalog *catalog, struct entry *entry, bool include_servers);
/* Starts a search that batches and `farstack status --wait` wait for. */
void entry_request_search(struct catalog *catalog, struct entry *entry, bool include_servers);
void entry_cancel_search(struct catalog *catalog, struct entry *entry);
void entry_set_version(struct entry *entry); /* Call it after each change to the entry's files. */
/* Recomputes `pending` and `last_error`, and saves a changed record. Call it after each change. */
void entry_update(struct catalog *catalog, struct entry *entry);
/* Records in the store whether the binary is missing this companion. */
void entry_save_companion(struct catalog *catalog, struct entry *entry,
                          const struct companion *companion, bool is_missing);

/* files.c */
char *catalog_file_path(const struct catalog *catalog, const char *sha256); /* Needs no lock. */
void entry_replace_file(struct catalog *catalog, struct entry *entry, enum file_role role,
                        const struct binary_file *file);
/* Gives the entry a stored file in those of the roles, which are bits, in which it beats the
 * present one. `debuglink` is the file's own, or NULL. Returns whether the entry took the file. */
bool entry_install(struct catalog *catalog, struct entry *entry, const struct binary_file *file,
                   unsigned roles, const struct companion *debuglink);
/* Forgets which debuglink, dwz and dwo files the binary is missing. */
void entry_drop_companions(struct catalog *catalog, struct entry *entry);
/* Notices the dwz and dwo files that arrived just before an earlier collector was killed. */
void entry_recheck_companions(struct catalog *catalog, struct entry *entry);

/* lending.c */
/* Does what catalog_list_relatives does. */
entry_list entry_list_relatives(struct catalog *catalog, const struct binary_id *id);

/* damage.c */
void catalog_mark_checked(const char *path, struct binary_file *file);
/* Does what catalog_check_files does, without hashing any file. */
void entry_check_file_sizes(struct catalog *catalog, struct entry *entry);

/* room.c */
uint64_t catalog_in_blocks(uint64_t bytes); /* Returns the room that a file takes. */
/* Counts a new file in place of its reserved room. Call it before giving the file to an entry. */
void catalog_count_file(struct catalog *catalog, const struct binary_file *file,
                        uint64_t *reserved_bytes);
void catalog_retire_file(struct catalog *catalog, const struct binary_file *file);
/* Deletes the file unless some binary has it. Returns the bytes freed. */
uint64_t catalog_delete_file(struct catalog *catalog, const char *sha256, uint64_t size);
/* Takes the entry's files away, saves it, and deletes the files unless another binary has them. */
void entry_delete_files(struct catalog *catalog, struct entry *entry);
/* Returns whether some binary has the file, or it is a replaced file that awaits deletion. */
bool catalog_knows_file(struct catalog *catalog, const char *sha256);
void catalog_tidy_files(struct catalog *catalog);
bool entry_has_room_for_upload(struct catalog *catalog, const struct entry *entry);
/* Fills err with why a file of this size was refused, and returns false. */
bool catalog_explain_no_room(const struct catalog *catalog, uint64_t bytes, struct error *err);

/* sources.c */
uint64_t catalog_measure_sources(const char *files_dir); /* Needs no lock. */
/* Deletes a build-id's source files if it has no binary any more. Returns the bytes freed. */
uint64_t catalog_release_sources(struct catalog *catalog, const struct binary_id *id);

/* walks.c */
/* Also ends the waits that an earlier collector left in the store. Call it without the lock. */
void catalog_start_walks(struct catalog *catalog);
void catalog_advance_walks(struct catalog *catalog);
