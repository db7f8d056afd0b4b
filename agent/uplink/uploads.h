/* Answers a collector's requests for binaries, one file at a time. Only what a batch announced is
 * ever sent. One thread at a time. */
#pragma once
#include <event2/buffer.h>

#include "agent/process/binaries.h"

struct uploads;

/* Borrows binaries. */
struct uploads *uploads_create(struct binaries *binaries);
void uploads_destroy(struct uploads *uploads); /* Accepts NULL. */

/* Queues the binary, or writes at once that it is unavailable. */
void uploads_want(struct uploads *uploads, const struct binary_id *id, struct evbuffer *output);
/* Compressing for a collector on this host would cost more than it saves. */
void uploads_set_local(struct uploads *uploads, bool is_local);
/* Writes the next frame; false if there is nothing to write. */
bool uploads_write_next(struct uploads *uploads, struct evbuffer *output);
/* The collector has answered a file's last chunk. */
void uploads_received(struct uploads *uploads, const struct binary_id *id, const char *problem);
/* Requests end with their connection. */
void uploads_cancel(struct uploads *uploads);

/* Those that are queued, under way or unanswered. */
size_t uploads_pending(const struct uploads *uploads);
uint64_t uploads_sent_bytes(const struct uploads *uploads);
