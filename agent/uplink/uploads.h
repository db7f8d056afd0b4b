/* Uploads the binaries that a collector requests, one file at a time. It sends only binaries that a
 * batch has listed as available. Use it from one thread at a time. */
#pragma once
#include <event2/buffer.h>
#include <zstd.h>

#include "agent/process/binaries.h"

/* The upload in progress. Its memory is freed between uploads, to keep an idle agent small. */
struct upload_transfer {
    ZSTD_CCtx *compressor; /* NULL if no upload is in progress. */
    struct file_part file;
    uint64_t offset;
    struct buffer bytes, compressed;
};

struct upload_request {
    struct binary_id id; /* As the collector gave it. One of release 1 gives no fingerprint. */
    struct binary *binary;
};

struct uploads {
    /* The collector is on this host, so thorough compression would cost more than it saves. */
    bool is_local;
    uint64_t sent_bytes;

    /* Private. */
    struct binaries *binaries;
    /* The requested binaries, without duplicates. The queue holds a reference to each. The first
     * sent_count have been sent and wait for a response, and the one after them is being sent. */
    ARRAY(struct upload_request) queue;
    size_t sent_count;
    struct upload_transfer transfer;
};

struct uploads *uploads_create(struct binaries *binaries); /* Borrows binaries. */
void uploads_destroy(struct uploads *uploads);             /* Accepts NULL. */

/* Handles a request for a binary. Queues the binary, or replies at once that it is unavailable. */
void uploads_request(struct uploads *uploads, const struct binary_id *id, struct evbuffer *output);
/* Writes the next chunk, or says that a file is unavailable. Returns false if nothing is queued. */
bool uploads_write_next(struct uploads *uploads, struct evbuffer *output);
/* Handles the collector's response to a complete upload. problem is "" if it accepted the file. */
void uploads_received(struct uploads *uploads, const struct binary_id *id, const char *problem);
/* Drops all requests. Call it when the connection closes. */
void uploads_cancel(struct uploads *uploads);

/* Returns the number of uploads that are queued, in progress or waiting for a response. */
size_t uploads_pending(const struct uploads *uploads);
