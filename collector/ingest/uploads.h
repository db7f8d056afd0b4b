/* Gets each pending binary from one of the agents that offered it: asks one at a time, receives the
 * chunks, and moves on to the next agent or gives up. For the event loop's thread. */
#pragma once
#include "collector/binaries/intake.h"
#include "collector/ingest/connection.h"
#include "collector/ingest/workers.h"

struct uploads;

struct uploads_settings {
    struct event_base *base;
    struct connections *connections;
    struct catalog *catalog;
    struct intake *intake;
    int64_t patience_ms; /* With an agent that is away or sends nothing. */
};

struct uploads *uploads_create(const struct uploads_settings *settings);
void uploads_destroy(struct uploads *uploads); /* Once it is not busy. Accepts NULL. */

/* The connection that made the offer may be gone; the host's next one is then asked. */
void uploads_offer(struct uploads *uploads, const struct wanted_binary *binary,
                   uint64_t connection_serial, const char *host);

/* For chunk and unavailable. False if the frame breaks the protocol. */
bool uploads_handle_frame(struct uploads *uploads, struct connection *connection,
                          struct wire_frame *frame, struct error *err);
void uploads_note_closed(struct uploads *uploads, const struct connection *connection);

/* Asks whoever can now be asked, and gives up on what is overdue. Call every second, and when an
 * agent connects. Without await_absent, no time is given to agents that are away. */
void uploads_review(struct uploads *uploads, bool await_absent);

size_t uploads_wanted_count(const struct uploads *uploads);
bool uploads_busy(const struct uploads *uploads); /* The intake has some of its files. */
