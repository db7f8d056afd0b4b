/* Tracks the peers, which are the other collectors that the --peers name resolves to. The functions
 * are safe from any thread.
 *
 * A search tries each peer once. After that, a thread polls each peer for its new files (offers.h),
 * and requests a search for the binaries that they would improve. That costs one request for each
 * peer, however many files are missing. It is harmless if the name includes this collector. */
#pragma once
#include "collector/binaries/finder.h"

/* Borrows its arguments. Blocks for a DNS lookup. */
struct peers *peers_create(const struct finder_sources *sources, struct catalog *catalog);
void peers_destroy(struct peers *peers); /* Accepts NULL. */

typedef ARRAY(struct net_address_text) peer_addresses;

/* Returns the addresses of the reachable peers, in a list that the caller frees. When a peer that
 * was left out responds again, its whole list of files is read again, so that no file is missed. */
peer_addresses peers_list_usable(struct peers *peers);
/* Keeps searches away from this peer until the next poll. */
void peers_note_unusable(struct peers *peers, const char *address);
