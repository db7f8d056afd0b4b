/* Tracks the collectors behind the --peers name, and the files that they gain.
 *
 * A search tries each peer once. After that, this module's thread polls each peer for its new files
 * (offers.h), and requests another search for the binaries that those would improve. Polling
 * therefore costs one request for each peer, however many binaries have missing files. This
 * collector may be among its own peers, which is harmless because it never offers itself a better
 * file. The functions are safe from any thread. */
#pragma once
#include "collector/binaries/finder.h"

/* Borrows its arguments. Blocks for a DNS lookup. */
struct peers *peers_create(const struct finder_sources *sources, struct catalog *catalog);
void peers_destroy(struct peers *peers); /* Accepts NULL. */

struct peer_addresses {
    ARRAY(struct net_address_text) list;
};

/* Returns the peers that a search should try, in a list that the caller frees. The offers of a peer
 * that is left out are all read again when it is back. */
struct peer_addresses peers_list_usable(struct peers *peers);
/* Keeps searches away from this peer until the next poll. */
void peers_note_unusable(struct peers *peers, const char *address);
