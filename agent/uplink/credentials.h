/* The agent's token and TLS settings, with which it authenticates itself and verifies a collector.
 * The files are read again for each connection, so they can be renewed without a restart. Use them
 * from one thread only. */
#pragma once
#include "shared/net/tls.h"

extern const struct option_spec credentials_options[];

struct credentials;

/* Borrows the options. Fails if a file that they name cannot be used. */
struct credentials *credentials_create(const struct options *options, struct error *err);
void credentials_destroy(struct credentials *credentials); /* Accepts NULL. */

/* Wraps a socket that is connecting to a collector, with TLS if that is configured, and takes
 * ownership of fd. address must be well-formed. The result reports BEV_EVENT_CONNECTED when the
 * agent can send its hello. */
struct bufferevent *credentials_connect(struct credentials *credentials, struct event_base *base,
                                        int fd, const char *address);
/* Returns the token, or NULL if the agent has none. */
const char *credentials_token(const struct credentials *credentials);
