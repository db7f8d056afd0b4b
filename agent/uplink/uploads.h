/* Uploads the binaries that a collector requests, one file at a time. It sends only binaries that a
 * batch has announced. Use it from one thread at a time. */
#pragma once
#include <event2/buffer.h>

#include "agent/process/binaries.h"

struct uploads;

/* Borrows binaries. */
struct uploads *uploads_create(struct binaries *binaries);
void uploads_destroy(struct uploads *uploads); /* Accepts NULL. */

/* Handles a request for a binary. Queues the binary, or replies at once that it is unavailable. */
void uploads_request(struct uploads *uploads, const struct binary_id *id, struct evbuffer *output);
/* Says whether the collector is on this host. If so, chunks get the fastest compression level,
 * because compressing them well would cost more than it saves. */
void uploads_set_local(struct uploads *uploads, bool is_local);
/* Writes the next chunk, or a message that a file is unavailable. Returns false if there is nothing
 * to write. */
bool uploads_write_next(struct uploads *uploads, struct evbuffer *output);
/* Handles the collector's response to a complete upload. problem is "" if it accepted the file. */
void uploads_received(struct uploads *uploads, const struct binary_id *id, const char *problem);
/* Drops all requests. Call it when the connection closes. */
void uploads_cancel(struct uploads *uploads);

/* Returns the number of uploads that are queued, in progress or waiting for a response. */
size_t uploads_pending(const struct uploads *uploads);
uint64_t uploads_sent_bytes(const struct uploads *uploads);
