/* The catalog's private data, which the files in this folder share. The entry_ and catalog_
 * functions declared here must be called with the catalog locked. */
#pragma once
#include <pthread.h>

#include "collector/binaries/catalog.h"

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
    struct binary_snapshot known;
    bool is_sampled;        /* Whether any batch has referred to this binary. */
    bool awaits_agent;      /* An agent has offered an upload, which has not ended yet. */
    bool searches_for_code; /* No agent could upload the code, so searches look for it too. */
    int64_t last_used_ms;   /* When a batch, a new file or the namer last used the entry, or 0. */
    uint64_t round;         /* The number of the latest search that was requested. */
    char *agent_failure, *search_failure;
    struct companion *debuglink; /* The missing file that .gnu_debuglink names, or NULL. */
    struct companion_set missing;

    unsigned saves_in_flight;
    bool changed;     /* The next entry_update must save the record. */
    bool unsaved;     /* The last save failed, so catalog_maintain will repeat it. */
    bool must_rename; /* The next save must also make the namer redo the binary's locations. */
};

/* A replaced file, which will be deleted after a grace period. */
struct retired_file {
    char sha256[SHA256_HEX_LENGTH + 1];
    int64_t delete_at_ms;
};

struct catalog {
    struct store *store;
    const char *files_dir;
    struct catalog_listener listener;
    pthread_mutex_t files_lock; /* Held while files_dir changes. Take it before `lock`. */
    pthread_mutex_t lock;
    pthread_cond_t saved; /* Signalled whenever a save ends. */
    struct map entries;   /* id -> struct entry */
    /* These map a file's checksum to the last entry that was given the file. That entry may have
     * replaced the file since. */
    struct map by_sha256, by_crc;
    /* Random for each start, so that peers notice when last_version restarts from 0. */
    uint64_t run;
    uint64_t last_version, release_count;
    size_t missing_count; /* The total size of all entries' `missing` sets. */
    size_t saves_in_flight;
    bool any_unsaved;
    ARRAY(struct retired_file) retired;
};

struct entry *entry_find(const struct catalog *catalog, const struct binary_id *id);
struct entry *entry_find_or_add(struct catalog *catalog, const struct binary_id *id);
void entry_destroy(struct entry *entry);

/* Asks the finder to search for the binary's files, unless it already has the best ones. */
void entry_request_search(struct catalog *catalog, struct entry *entry, bool include_servers);
/* Recomputes `pending` and `last_error`, and saves a changed record. Call it after each change. */
void entry_update(struct catalog *catalog, struct entry *entry);
/* Records in the store whether the binary is missing this companion. */
void entry_save_companion(struct catalog *catalog, const struct entry *entry,
                          const struct companion *companion, bool is_missing);

/* files.c defines these two. entry_index_file makes a file findable by its SHA-256 and CRC, and
 * gives the entry a new version. */
void entry_index_file(struct catalog *catalog, struct entry *entry, const struct binary_file *file);
void catalog_delete_retired_files(struct catalog *catalog);
