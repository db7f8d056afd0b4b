/* Knows every binary: which files serve it, which it lacks, and who may still supply them.
 *
 * It is the one place where these change; the store's copy follows. Safe from any thread. */
#pragma once
#include "collector/binaries/holdings.h"
#include "collector/binaries/identity.h"
#include "collector/binaries/peer_offer.h"
#include "collector/model/binary.h"
#include "collector/store/store.h"

struct catalog;

/* Loads what the store knows, and removes from files_dir whatever that does not name. */
struct catalog *catalog_create(struct store *store, const char *files_dir, struct error *err);
/* After the store is destroyed, since its jobs refer to the catalog. Accepts NULL. */
void catalog_destroy(struct catalog *catalog);
/* Call every few seconds: saves again what could not be saved, and deletes replaced files. */
void catalog_maintain(struct catalog *catalog);

/* Both are called with the catalog locked, and so must not call it. */
struct catalog_listener {
    /* Asks for a search for what the binary lacks. Answer with catalog_report_search. */
    void (*seek)(void *context, const struct binary_id *id, uint64_t round, bool servers_too);
    void (*settled)(void *context); /* A binary stopped being pending. */
    void *context;
};

/* Call once, before any of the functions below. */
void catalog_set_listener(struct catalog *catalog, const struct catalog_listener *listener);

/* Notes that a batch refers to the binary and tells what is known of it. It is pending while an
 * agent or a search may still supply its code, or the unwind tables that its code lacks. */
void catalog_announce(struct catalog *catalog, const struct binary_ref *binary, bool available,
                      struct binary_snapshot *known);
bool catalog_is_pending(struct catalog *catalog, const struct binary_id *id);
bool catalog_awaits_agent(struct catalog *catalog, const struct binary_id *id);
void catalog_give_up_on_agents(struct catalog *catalog, const struct binary_id *id,
                               const char *reason);

/* What a search should look for. */
struct lacks {
    bool code;       /* No agent is expected to supply it either. */
    bool debug_file; /* It has no DWARF. */
    bool trust;      /* It has DWARF, but only on an agent's word. */
    bool has_build_id;
    struct companion debuglink; /* Its name is empty unless it is lacking. */
    ARRAY(struct lacked_companion {
        struct binary_id id;
        enum companion_kind kind;
    })
    companions;
};

void catalog_read_lacks(struct catalog *catalog, const struct binary_id *id, struct lacks *lacks);
void lacks_deinit(struct lacks *lacks);
/* Tells why searches have failed, and that they have ended up to this round. */
void catalog_report_search(struct catalog *catalog, const struct binary_id *id, uint64_t round,
                           const char *failure);
/* Starts a search for every sampled binary that could be served better. */
void catalog_seek_all(struct catalog *catalog);
/* Returns once the store has had all changes so far. */
void catalog_flush(struct catalog *catalog);

enum catalog_verdict {
    CATALOG_ADDED,
    CATALOG_HELD,      /* The same file was there. */
    CATALOG_SURPASSED, /* Better ones were there. */
};

bool catalog_would_take(struct catalog *catalog, const struct identity *identity,
                        enum file_source source);
/* Moves the file at path into the store if it beats what is there in some role, and has the
 * binaries that need it named again. Returns once that is on disk. */
bool catalog_add_file(struct catalog *catalog, const struct identity *identity, const char *path,
                      const struct binary_file *file, enum catalog_verdict *verdict,
                      struct error *err);

bool catalog_describe(struct catalog *catalog, const struct binary_id *id,
                      struct binary_record *record);
bool catalog_holds(struct catalog *catalog, const char *sha256, struct binary_id *id);

/* A point in the history of a catalog's files. All zeroes is before any. */
struct catalog_mark {
    uint64_t run, version;
};

/* Adds the binaries that have gained a file since the mark, and moves that to the present. */
void catalog_list_offers(struct catalog *catalog, struct catalog_mark *mark,
                         struct peer_offers *offers);
/* Starts a search for each sampled binary that a peer's offers would serve better. */
void catalog_seek_offered(struct catalog *catalog, const struct peer_offers *offers);

/* The release of struct store_upkeep, whose context is the catalog. */
bool catalog_release(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes);
/* Grows whenever a binary is released, whose files may then be wanted again. */
uint64_t catalog_release_count(struct catalog *catalog);

/* A companion_finder whose context is the catalog. A miss starts a search. */
companion_finder catalog_find_companion;
