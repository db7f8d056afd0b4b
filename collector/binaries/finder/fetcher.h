/* Downloads a binary's missing files from a debuginfod server or from the peers, and passes them to
 * the intake. A fetcher belongs to one thread. */
#pragma once
#include "collector/binaries/finder/download.h"
#include "collector/binaries/finder/peers.h"

struct fetcher {
    const struct finder_sources *sources;
    struct catalog *catalog;
    struct intake *intake;
    const atomic_bool *stop; /* Another thread sets it to cancel the download in progress. */
    struct inspector *inspector;
    struct downloader *downloader;
};

/* Returns DOWNLOAD_DONE if there is no reason to try this server again. Otherwise it returns the
 * worst outcome among the files, and `failure` describes it. A retry has longer timeouts, because
 * nobody waits for it. */
enum download_outcome fetcher_search_server(struct fetcher *fetcher, const char *url,
                                            const struct binary_id *id, bool is_retry,
                                            struct error *failure);
/* Tries each usable peer. Returns DOWNLOAD_DONE if no file is missing afterwards, and otherwise
 * fills `failure`. DOWNLOAD_NOT_FOUND needs no retry, because peers.c notices new files. */
enum download_outcome fetcher_search_peers(struct fetcher *fetcher, struct peers *peers,
                                           const struct binary_id *id, struct error *failure);

/* Returns the URL without its user and password, for use in messages. The caller frees it. */
char *fetcher_public_url(const char *url);
