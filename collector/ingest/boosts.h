/* The boosts that this collector has asked its agents for, and their answers. Only the event loop's
 * thread may call these functions. */
#pragma once
#include <jansson.h>

#include "collector/ingest/connection.h"
#include "shared/wire/boost.h"

/* What a user asks for. It owns its strings. An empty list of hosts means all of them. */
struct boost_request {
    struct boost boost; /* Its id is ignored. */
    ARRAY(char *) hosts;
};

void boost_request_deinit(struct boost_request *request);

struct boosts *boosts_create(struct connections *connections);
void boosts_destroy(struct boosts *boosts);

/* Takes the request's contents, sends the boost to the agents of its hosts, and sets *id. */
bool boosts_start(struct boosts *boosts, struct boost_request *request, uint32_t *id,
                  struct error *err);
/* Asks the agents to end a boost. Returns false if no such boost is running. */
bool boosts_cancel(struct boosts *boosts, uint32_t id);
/* Returns whether an agent still owes its answer to the start or the cancelling of a boost. */
bool boosts_await_answer(const struct boosts *boosts, uint32_t id);
/* Call this after boosts_start, once the answers have come or are overdue. If no agent has granted
 * the boost, it says why, and the caller should cancel the boost. */
bool boosts_check_granted(struct boosts *boosts, uint32_t id, struct error *err);

/* These return new JSON, as docs/boost.md describes it. The first returns NULL once a boost has
 * been forgotten. The second lists the running boosts, oldest first, with the connected agents. */
json_t *boosts_describe(const struct boosts *boosts, uint32_t id);
json_t *boosts_list(const struct boosts *boosts);

void boosts_handle_hello(struct boosts *boosts, struct connection *connection);
bool boosts_handle_answer(struct boosts *boosts, struct connection *connection,
                          struct document *message, struct error *err);
void boosts_handle_close(struct boosts *boosts, const struct connection *connection);
/* Forgets the boosts that ended some time ago. Call it now and then. */
void boosts_expire(struct boosts *boosts);
