#include "collector/binaries/peers.h"

#include <inttypes.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define MAX_LISTING_BYTES (64 * MIB) /* Over a million binaries. */

enum {
    FIRST_POLL_MS = 1000,
    POLL_MS = 5000,
};

struct peer {
    struct net_address_text address;
    bool is_unusable;
    bool was_passed_over; /* By a search, so its old files have to be reviewed too. */
    /* The thread's own. */
    struct catalog_mark seen;
    bool has_complained;
};

struct peers {
    struct catalog *catalog;
    struct net_endpoint endpoint;
    struct peer_client *client;
    pthread_t thread;
    atomic_bool stopping;
    bool is_name_failing;

    pthread_mutex_t lock;
    pthread_cond_t stop_asked;
    ARRAY(struct peer) list; /* Only the thread adds and removes. */
};

void peer_addresses_deinit(struct peer_addresses *addresses)
{
    ARRAY_FREE(addresses->list);
}

static struct peer *find(const struct peers *peers, const char *address)
{
    ARRAY_EACH (peer, peers->list)
        if (strcmp(peer->address.text, address) == 0)
            return peer;
    return NULL;
}

void peers_list_usable(struct peers *peers, struct peer_addresses *addresses)
{
    HOLD_LOCK(&peers->lock);
    ARRAY_EACH (peer, peers->list) {
        peer->was_passed_over |= peer->is_unusable;
        if (!peer->is_unusable)
            ARRAY_PUSH(addresses->list, peer->address);
    }
}

void peers_note_unusable(struct peers *peers, const char *address)
{
    HOLD_LOCK(&peers->lock);
    struct peer *peer = find(peers, address);
    if (peer)
        peer->is_unusable = peer->was_passed_over = true;
}

/* While DNS fails, the peers stay as they were. */
static void look_up(struct peers *peers)
{
    SCOPED(net_addresses) addresses = {0};
    struct error err;
    bool is_found = net_resolve(&peers->endpoint, &addresses, &err);
    if (!is_found && !peers->is_name_failing)
        log_warning("--peers: %s; it will be tried again", err.text);
    peers->is_name_failing = !is_found;
    if (!is_found)
        return;

    HOLD_LOCK(&peers->lock);
    __typeof__(peers->list) list = {0};
    ARRAY_EACH (address, addresses.list) {
        struct peer fresh = {net_format((const struct sockaddr *)&address->storage)};
        ARRAY_PUSH(list, *(find(peers, fresh.address.text) ?: &fresh));
    }
    ARRAY_FREE(peers->list);
    peers->list = list;
}

static bool review_gains(struct peers *peers, struct peer *peer, struct error *err)
{
    AUTO_FREE char *path = string_format(OFFERS_PATH "?run=%" PRIu64 "&version=%" PRIu64,
                                         peer->seen.run, peer->seen.version);
    SCOPED_BUFFER text = {0};
    struct peer_request request = {peer->address.text, path, &text, .max_bytes = MAX_LISTING_BYTES};
    if (peer_client_get(peers->client, &request, err) != PEER_ANSWERED)
        return false;
    SCOPED(peer_offers) offers = {0};
    char *rest = buffer_string(&text);
    for (char *line; (line = strtok_r(rest, "\n", &rest));) {
        struct peer_offer offer;
        if (!peer_offer_parse(&offer, line))
            return error_set(err, ERROR_INPUT, "it does not answer like a farstack collector");
        ARRAY_PUSH(offers.list, offer);
    }
    catalog_seek_offered(peers->catalog, &offers);
    peer->seen = (struct catalog_mark){peer_client_header(peers->client, OFFERS_RUN_HEADER),
                                       peer_client_header(peers->client, OFFERS_VERSION_HEADER)};
    return true;
}

/* The searches that a review starts must find the peer usable, so that is set beforehand. */
static void set_usable(struct peers *peers, struct peer *peer, bool is_usable)
{
    HOLD_LOCK(&peers->lock);
    if (peer->was_passed_over)
        peer->seen = (struct catalog_mark){0};
    peer->was_passed_over = false;
    peer->is_unusable = !is_usable;
}

static bool is_reachable(struct peers *peers, const struct peer *peer, struct error *err)
{
    struct peer_request request = {peer->address.text, "/healthz"};
    return peer_client_get(peers->client, &request, err) == PEER_ANSWERED;
}

static void poll_peer(struct peers *peers, struct peer *peer)
{
    struct error err;
    bool is_well = !peer->has_complained || is_reachable(peers, peer, &err);
    set_usable(peers, peer, is_well);
    if (is_well && !review_gains(peers, peer, &err)) {
        is_well = false;
        set_usable(peers, peer, false);
    }

    if (is_well && peer->has_complained)
        log_info("the peer at %s answers again", peer->address.text);
    else if (!is_well && !peer->has_complained && !peers->stopping)
        log_warning("cannot use the peer at %s: %s", peer->address.text, err.text);
    peer->has_complained = !is_well;
}

/* False when stopping. */
static bool pause_for(struct peers *peers, int64_t pause_ms)
{
    HOLD_LOCK(&peers->lock);
    int64_t deadline_ms = clock_monotonic_ms() + pause_ms;
    while (!peers->stopping && thread_wait_until(&peers->stop_asked, &peers->lock, deadline_ms))
        continue;
    return !peers->stopping;
}

static void *run(void *argument)
{
    struct peers *peers = argument;
    for (int64_t pause_ms = FIRST_POLL_MS; pause_for(peers, pause_ms); pause_ms = POLL_MS) {
        look_up(peers);
        for (size_t i = 0; i < peers->list.count && !peers->stopping; i++)
            poll_peer(peers, &peers->list.items[i]);
    }
    return NULL;
}

struct peers *peers_create(const struct peer_access *access, int64_t stall_ms,
                           struct catalog *catalog)
{
    struct peers *peers = NEW(struct peers);
    *peers = (struct peers){
        .catalog = catalog,
        .client = peer_client_create(access, stall_ms, &peers->stopping),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .stop_asked = PTHREAD_COND_INITIALIZER,
        .endpoint = access->endpoint,
    };
    look_up(peers);
    peers->thread = thread_start("peers", run, peers);
    return peers;
}

static void stop_thread(struct peers *peers)
{
    {
        HOLD_LOCK(&peers->lock);
        peers->stopping = true;
        pthread_cond_signal(&peers->stop_asked);
    }
    pthread_join(peers->thread, NULL);
}

void peers_destroy(struct peers *peers)
{
    if (!peers)
        return;
    stop_thread(peers);
    peer_client_destroy(peers->client);
    ARRAY_FREE(peers->list);
    free(peers);
}
