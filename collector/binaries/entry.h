/* The catalog's inside, which the catalog*.c files share with entry.c. Every function here
 * needs the catalog locked. */
#pragma once
#include <pthread.h>

#include "collector/binaries/catalog.h"
#include "collector/binaries/needs.h"

struct entry {
    struct binary_snapshot known;
    bool is_sampled; /* Otherwise it is a companion, or a file that was added ahead of time. */
    bool awaits_agent;
    bool sought_code;  /* A search has started since the agents first failed. */
    int64_t wanted_ms; /* When a batch, a file or the namer last asked for it; 0 if not this run. */
    uint64_t round;    /* Of the latest search that was asked for. */
    char *agent_failure, *search_failure;
    struct companion *debuglink; /* NULL unless it names a file that is lacking. */
    struct needs needs;

    unsigned saves_in_flight;
    bool changed, unsaved, must_rename;
};

struct retired_file {
    char sha256[65];
    int64_t delete_at_ms;
};

struct catalog {
    struct store *store;
    char *files_dir;
    struct catalog_listener listener;
    pthread_mutex_t files_lock; /* Held while files move in or out; taken before lock. */
    pthread_mutex_t lock;
    pthread_cond_t saved;
    struct map entries;           /* id -> struct entry */
    struct map by_sha256, by_crc; /* -> an entry that held such a file, and may still */
    uint64_t run;                 /* Versions start again with each. */
    uint64_t last_version, release_count;
    size_t need_count, saves_in_flight;
    bool any_unsaved;
    ARRAY(struct retired_file) retired;
};

struct entry *entry_find(const struct catalog *catalog, const struct binary_id *id);
struct entry *entry_find_or_add(struct catalog *catalog, const struct binary_id *id);
void entry_destroy(struct entry *entry);

/* Asks for a search, if there is anything to find. */
void entry_seek(struct catalog *catalog, struct entry *entry, bool servers_too);
/* Ends every change to an entry: derives pending and last_error, and saves what differs. */
void entry_update(struct catalog *catalog, struct entry *entry);
void entry_save_need(struct catalog *catalog, const struct entry *entry,
                     const struct companion *companion, bool is_lacking);

/* These two are catalog_files.c's. */
void entry_index_file(struct catalog *catalog, struct entry *entry, const struct binary_file *file);
void catalog_delete_retired_files(struct catalog *catalog);
