/* How the agent proves itself to a collector, and checks it. The files are read again for each
 * connection, so renewing them takes no restart. One thread. */
#pragma once
#include "shared/net/tls.h"

extern const struct option_spec credentials_options[];

struct credentials;

/* Borrows the options. Fails if a file cannot be used. */
struct credentials *credentials_create(const struct options *options, struct error *err);
void credentials_destroy(struct credentials *credentials); /* Accepts NULL. */

/* Takes over a socket that is connecting to the collector at a well-formed address. The result
 * reports BEV_EVENT_CONNECTED once it is ready for hello. */
struct bufferevent *credentials_connect(struct credentials *credentials, struct event_base *base,
                                        int fd, const char *address);
const char *credentials_token(const struct credentials *credentials); /* Or NULL. */
