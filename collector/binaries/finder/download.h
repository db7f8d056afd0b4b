/* Makes HTTP requests to debuginfod servers and to peers. A downloader keeps its connections open
 * between requests, and belongs to one thread. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/finder.h"
#include "shared/base/buffer.h"

/* Another thread can set *stop to cancel the request in progress. */
struct downloader *downloader_create(const atomic_bool *stop);
void downloader_destroy(struct downloader *downloader);

struct download {
    const struct peer_access *peers; /* NULL for a request to a debuginfod server. */
    const char *address;             /* The server's URL, or the peer's IP address and port. */
    const char *path;                /* Starts with a slash. */
    /* The response body goes to one of these two. If both are NULL, the request is a HEAD. */
    struct buffer *text;
    struct incoming_file *file;
    uint64_t max_bytes;
    /* How long the server may send nothing, or almost nothing, before a timeout. */
    int64_t stall_ms;
    int64_t total_ms; /* 0 for no limit. */
    /* If this is not NULL, it is polled often, and returning false cancels the request. */
    bool (*is_wanted)(void *context);
    void *context;
};

/* The failures are listed from the mildest to the worst. */
enum download_outcome {
    DOWNLOAD_DONE,
    DOWNLOAD_CANCELLED,
    DOWNLOAD_NOT_FOUND,
    DOWNLOAD_FAILED,      /* This request failed, but others to the same server may succeed. */
    DOWNLOAD_UNREACHABLE, /* Any other request to the same server would fail too. */
};

/* Fills err unless the outcome is DOWNLOAD_DONE. */
enum download_outcome download_run(struct downloader *downloader, const struct download *download,
                                   struct error *err);
/* Returns the number in a header of the last response, or `fallback` if the header is absent. */
uint64_t downloader_header(const struct downloader *downloader, const char *name,
                           uint64_t fallback);
