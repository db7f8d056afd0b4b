/* Downloads what a binary lacks from one debuginfod server into the store. One thread a fetcher. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/download.h"
#include "collector/binaries/intake.h"

struct fetcher;

/* Everything here is borrowed. */
struct fetcher_settings {
    struct catalog *catalog;
    struct intake *intake;
    const char *url;
    const char *scratch_root; /* On the store's file system. */
    int64_t timeout_ms;       /* For a server to start sending. The other limits follow from it. */
    uint64_t max_bytes;
    const atomic_bool *stop;
};

struct fetcher *fetcher_create(const struct fetcher_settings *settings);
void fetcher_destroy(struct fetcher *fetcher); /* Accepts NULL. */

/* Gives the worst outcome, with failure saying why, or DOWNLOAD_DONE if asking this server again is
 * pointless. Nobody waits for a retry, so it is more patient. */
enum download_outcome fetcher_search(struct fetcher *fetcher, const struct binary_id *id,
                                     bool is_retry, struct error *failure);

/* The URL without a user and password, for messages. The caller frees it. */
char *fetcher_public_url(const char *url);
