/* Decides when each source is searched for each binary, and runs the searches on its own threads.
 * Safe from any thread. */
#pragma once
#include "collector/binaries/intake.h"
#include "collector/binaries/peer_client.h"

struct finder;

struct finder_sources {
    ARRAY(const char *) dirs;
    ARRAY(char *) urls;
    struct peer_access peers; /* Its URL is NULL if there are none. */
    int64_t timeout_ms;       /* For a server to start sending. */
    uint64_t max_bytes;       /* Of one download. */
};

/* Borrows all it is given. scratch_dir is the finder's own, on the store's file system. */
struct finder *finder_create(const struct finder_sources *sources, struct catalog *catalog,
                             struct intake *intake, const char *scratch_dir);
/* Abandons downloads. Nothing else may be using the catalog. Accepts NULL. */
void finder_destroy(struct finder *finder);

/* Starts a round of searches, and reports its end to the catalog. It calls nothing meanwhile.
 * The directories and the peers are always asked. */
void finder_seek(struct finder *finder, const struct binary_id *id, uint64_t round,
                 bool servers_too);
/* Gives the servers that were found unreachable another chance at once. */
void finder_forgive(struct finder *finder);
