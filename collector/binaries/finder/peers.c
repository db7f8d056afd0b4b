#include "collector/binaries/finder/peers.h"

#include <inttypes.h>

#include "collector/binaries/finder/download.h"
#include "collector/binaries/offers.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    FIRST_POLL_MS = 1000,
    POLL_MS = 5000,
    MAX_LISTING_BYTES = 64 * MIB, /* Enough for a peer to list over a million binaries. */
};

struct peer {
    struct net_address_text address;
    bool is_unusable;
    /* A search skipped this peer, so its whole list of files must be read again. */
    bool was_skipped;
    struct catalog_cursor cursor; /* Only the polling thread uses this and the next field. */
    bool failed_last_poll;
};

struct peers {
    struct catalog *catalog;
    const struct finder_sources *sources;
    struct downloader *downloader;
    pthread_t thread;
    atomic_bool stopping;
    bool is_dns_failing;

    pthread_mutex_t lock;
    pthread_cond_t stop_requested;
    ARRAY(struct peer) list; /* Only the polling thread adds and removes peers. */
};

static struct peer *find(const struct peers *peers, const char *address)
{
    ARRAY_EACH (peer, peers->list)
        if (strcmp(peer->address.text, address) == 0)
            return peer;
    return NULL;
}

peer_addresses peers_list_usable(struct peers *peers)
{
    peer_addresses usable = {0};
    HOLD_LOCK(&peers->lock);
    ARRAY_EACH (peer, peers->list) {
        peer->was_skipped |= peer->is_unusable;
        if (!peer->is_unusable)
            ARRAY_PUSH(usable, peer->address);
    }
    return usable;
}

void peers_note_unusable(struct peers *peers, const char *address)
{
    HOLD_LOCK(&peers->lock);
    struct peer *peer = find(peers, address);
    if (peer)
        peer->is_unusable = peer->was_skipped = true;
}

/* Updates the list of peers from DNS. If the lookup fails, the list stays as it is. */
static void resolve_peers(struct peers *peers)
{
    SCOPED(net_addresses) addresses = {0};
    struct error err;
    bool is_found = net_resolve(&peers->sources->peers.endpoint, &addresses, &err);
    if (!is_found && !peers->is_dns_failing)
        log_warning("--peers: %s; it will be tried again", err.text);
    peers->is_dns_failing = !is_found;
    if (!is_found)
        return;

    HOLD_LOCK(&peers->lock);
    __typeof__(peers->list) list = {0};
    ARRAY_EACH (address, addresses.list) {
        struct peer fresh = {net_format((const struct sockaddr *)&address->storage)};
        const struct peer *known = find(peers, fresh.address.text);
        ARRAY_PUSH(list, known ? *known : fresh);
    }
    ARRAY_FREE(peers->list);
    peers->list = list;
}

/* Asks the peer which files it has gained since the last poll, and searches for the useful ones. */
static bool read_offers(struct peers *peers, struct peer *peer, struct download request,
                        struct error *err)
{
    AUTO_FREE char *path = string_format(OFFERS_PATH "?run=%" PRIu64 "&version=%" PRIu64,
                                         peer->cursor.run, peer->cursor.version);
    SCOPED_BUFFER text = {0};
    request.path = path;
    request.text = &text;
    if (download_run(peers->downloader, &request, err) != DOWNLOAD_DONE)
        return false;
    if (!catalog_search_offered(peers->catalog, buffer_string(&text)))
        return error_set(err, ERROR_INPUT, "it does not answer like a farstack collector");
    peer->cursor.run = downloader_header(peers->downloader, OFFERS_RUN_HEADER, 0);
    peer->cursor.version = downloader_header(peers->downloader, OFFERS_VERSION_HEADER, 0);
    return true;
}

/* Sets whether searches may use the peer. If a search has skipped the peer since the last call, the
 * next poll reads the peer's list of files from the beginning. */
static void set_usable(struct peers *peers, struct peer *peer, bool is_usable)
{
    HOLD_LOCK(&peers->lock);
    if (peer->was_skipped)
        peer->cursor = (struct catalog_cursor){0};
    peer->was_skipped = false;
    peer->is_unusable = !is_usable;
}

static void poll_peer(struct peers *peers, struct peer *peer)
{
    struct error err;
    struct download request = {&peers->sources->peers, peer->address.text, "/healthz",
                               .max_bytes = MAX_LISTING_BYTES,
                               .stall_ms = peers->sources->timeout_ms};
    bool ok =
        !peer->failed_last_poll || download_run(peers->downloader, &request, &err) == DOWNLOAD_DONE;
    /* Mark the peer as usable first, or the searches that read_offers starts would skip it. */
    set_usable(peers, peer, ok);
    if (ok && !read_offers(peers, peer, request, &err)) {
        ok = false;
        set_usable(peers, peer, false);
    }

    if (ok && peer->failed_last_poll)
        log_info("the peer at %s answers again", peer->address.text);
    else if (!ok && !peer->failed_last_poll && !peers->stopping)
        log_warning("cannot use the peer at %s: %s", peer->address.text, err.text);
    peer->failed_last_poll = !ok;
}

/* Sleeps, and returns false if the thread should stop. */
static bool pause_for(struct peers *peers, int64_t pause_ms)
{
    HOLD_LOCK(&peers->lock);
    int64_t deadline_ms = clock_monotonic_ms() + pause_ms;
    while (!peers->stopping && thread_wait_until(&peers->stop_requested, &peers->lock, deadline_ms))
        continue;
    return !peers->stopping;
}

static void *run(void *argument)
{
    struct peers *peers = argument;
    for (int64_t pause_ms = FIRST_POLL_MS; pause_for(peers, pause_ms); pause_ms = POLL_MS) {
        resolve_peers(peers);
        for (size_t i = 0; i < peers->list.count && !peers->stopping; i++)
            poll_peer(peers, &peers->list.items[i]);
    }
    return NULL;
}

struct peers *peers_create(const struct finder_sources *sources, struct catalog *catalog)
{
    struct peers *peers = NEW(struct peers);
    *peers = (struct peers){catalog, sources, downloader_create(&peers->stopping),
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .stop_requested = PTHREAD_COND_INITIALIZER};
    resolve_peers(peers);
    peers->thread = thread_start("peers", run, peers);
    return peers;
}

void peers_destroy(struct peers *peers)
{
    if (!peers)
        return;
    pthread_mutex_lock(&peers->lock);
    peers->stopping = true;
    pthread_cond_signal(&peers->stop_requested);
    pthread_mutex_unlock(&peers->lock);
    pthread_join(peers->thread, NULL);
    downloader_destroy(peers->downloader);
    ARRAY_FREE(peers->list);
    free(peers);
}
