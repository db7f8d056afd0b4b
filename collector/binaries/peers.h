/* Keeps track of the collectors behind one name, and of the files that they gain.
 *
 * A search asks each peer once. After that a thread of this module asks each what it has gained
 * since, and has the catalog search again for what would help. So waiting costs one request a peer,
 * however many binaries lack files. This collector may be among the peers: it never has anything
 * better than itself. Safe from any thread. */
#pragma once
#include "collector/binaries/catalog.h"
#include "collector/binaries/peer_client.h"

struct peers;

/* Borrows what it is given. access has passed its check. Blocks while DNS answers. */
struct peers *peers_create(const struct peer_access *access, int64_t stall_ms,
                           struct catalog *catalog);
void peers_destroy(struct peers *peers); /* Accepts NULL. */

struct peer_addresses {
    ARRAY(struct net_address_text) list;
};

void peer_addresses_deinit(struct peer_addresses *addresses);

/* Adds the peers that a search should ask. What the others have is reviewed once they are back. */
void peers_list_usable(struct peers *peers, struct peer_addresses *addresses);
void peers_note_unusable(struct peers *peers, const char *address);
