/* Makes requests to one address of the peers' name, and checks the certificate against the name.
 * One thread a client. */
#pragma once
#include <stdatomic.h>

#include "shared/base/buffer.h"
#include "shared/net/net.h"

/* Borrows its strings. The paths may be NULL, and their files are read anew as they are needed. */
struct peer_access {
    const char *url, *token_path, *ca_path;
    struct net_endpoint endpoint; /* Of the URL. */
};

/* Checks the strings and the files, and sets the endpoint. */
bool peer_access_check(struct peer_access *access, struct error *err);

struct peer_client;

/* Borrows what it is given. Setting stop ends a request. */
struct peer_client *peer_client_create(const struct peer_access *access, int64_t stall_ms,
                                       const atomic_bool *stop);
void peer_client_destroy(struct peer_client *client); /* Accepts NULL. */

struct peer_request {
    const char *address, *path;
    /* The body goes to one of these. With neither, only the headers are asked for. */
    struct buffer *text;
    const int *fd;
    uint64_t max_bytes;
};

enum peer_outcome {
    PEER_ANSWERED,
    PEER_LACKS_IT,
    PEER_FAILED,   /* With this request. */
    PEER_UNUSABLE, /* It would fail any other too. */
};

/* Fills err unless the peer answered. */
enum peer_outcome peer_client_get(struct peer_client *client, const struct peer_request *request,
                                  struct error *err);
/* The number in a header of the last answer, or 0. */
uint64_t peer_client_header(const struct peer_client *client, const char *name);
