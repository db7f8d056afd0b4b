/* Gets missing binaries from the agents that offered them, by trying one agent after another. Only
 * the event loop's thread may call these functions. */
#pragma once
#include "collector/ingest/ingest.h"

struct uploads {
    const struct ingest_settings *settings;
    struct connections *connections;
    TAILQ_HEAD(, upload) in_progress; /* Oldest first. */
    struct map by_id;                 /* binary id -> struct upload */
    size_t at_intake_count;           /* The complete files that are still being checked. */
    ZSTD_DCtx *zstd;
    struct buffer chunk;
};

/* Borrows its arguments. An upload waits binary_wait_ms for a disconnected or silent agent. */
void uploads_init(struct uploads *uploads, const struct ingest_settings *settings,
                  struct connections *all);
void uploads_deinit(struct uploads *uploads); /* Call it only when at_intake_count is 0. */

/* Records that an agent can upload a binary, and requests the binary unless a request is already
 * out. If the connection has closed, the request goes to the host's next connection. */
void uploads_offer(struct uploads *uploads, const struct binary_ref *binary,
                   uint64_t connection_serial, const char *host);

/* Handles WIRE_CHUNK or WIRE_UNAVAILABLE. Returns false if the message breaks the protocol. */
bool uploads_handle_message(struct uploads *uploads, struct connection *connection,
                            struct wire_frame *frame, struct error *err);
void uploads_handle_close(struct uploads *uploads, struct connection *connection);

/* Sends the requests that can be sent now, and times out the uploads that have stalled. Call it
 * every second, and when an agent connects. If wait_for_reconnect is false, a binary is given up at
 * once when all the agents that offered it are disconnected. */
void uploads_advance(struct uploads *uploads, bool wait_for_reconnect);
