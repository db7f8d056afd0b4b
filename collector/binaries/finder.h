/* The finder searches the debug directories, the peers and the debuginfod servers for the files
 * that binaries are missing. It works on its own threads, and is safe to call from any thread. */
#pragma once
#include "collector/binaries/intake.h"
#include "shared/net/net.h"

/* How to reach the other collectors. The strings are borrowed, and the two paths may be NULL. The
 * token and CA files are read for each use, so they can be replaced without a restart. */
struct peer_access {
    const char *url, *token_path, *ca_path;
    struct net_endpoint endpoint; /* The host and port of the URL. */
};

struct finder_sources {
    ARRAY(const char *) dirs;
    ARRAY(char *) urls;       /* The debuginfod servers. */
    struct peer_access peers; /* The URL is NULL if there are no peers. */
    int64_t timeout_ms;       /* How long a server may take to start sending. */
    uint64_t max_bytes;       /* The largest file to download. */
};

/* Borrows all its arguments. */
struct finder *finder_create(const struct finder_sources *sources, struct catalog *catalog,
                             struct intake *intake);
/* Cancels the downloads in progress. Nothing else may be using the catalog. Accepts NULL. */
void finder_destroy(struct finder *finder);

/* Queues a search, whose result goes to catalog_report_search. The directories and the peers are
 * always searched. This function does not call the catalog, so the catalog's listener can use it.
 */
void finder_search(struct finder *finder, const struct binary_id *id, uint64_t round,
                   bool include_servers);
/* Ends a search's retries. Like finder_search, it does not call the catalog. */
void finder_cancel(struct finder *finder, const struct binary_id *id);
/* Ends the backoff of all unreachable servers, so that the next search tries them at once. */
void finder_reset_backoff(struct finder *finder);
