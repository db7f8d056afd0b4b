/* Downloads from the peers whatever would serve a binary better. One thread a fetcher. */
#pragma once
#include "collector/binaries/fetcher.h"
#include "collector/binaries/peers.h"

struct peer_fetcher;

/* Borrows what it is given. It uses neither the settings' URL nor their scratch_root. */
struct peer_fetcher *peer_fetcher_create(const struct fetcher_settings *settings,
                                         const struct peer_access *access, struct peers *peers);
void peer_fetcher_destroy(struct peer_fetcher *fetcher); /* Accepts NULL. */

/* Fills failure unless the outcome is DOWNLOAD_DONE, which means that nothing is lacking. After
 * DOWNLOAD_NOT_FOUND there is no need to ask again, since peers.h notices what the peers gain. */
enum download_outcome peer_fetcher_search(struct peer_fetcher *fetcher, const struct binary_id *id,
                                          struct error *failure);
