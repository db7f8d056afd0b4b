#include "collector/binaries/finder/peers.h"

#include <inttypes.h>
#include <unistd.h>

#include "collector/binaries/finder/download.h"
#include "collector/binaries/offers.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/net/tokens.h"

#define MAX_LISTING_BYTES (64 * MIB) /* Enough for over a million offers. */

enum {
    FIRST_POLL_MS = 1000,
    POLL_MS = 5000,
};

struct peer {
    struct net_address_text address;
    bool is_unusable;
    bool was_skipped; /* A search skipped this peer, so its older offers must be read again. */
    /* Only the polling thread uses these two. */
    struct catalog_cursor cursor;
    bool failed_last_poll;
};

struct peers {
    struct catalog *catalog;
    const struct peer_access *access;
    int64_t stall_ms;
    struct downloader *downloader;
    pthread_t thread;
    atomic_bool stopping;
    bool is_dns_failing;

    pthread_mutex_t lock;
    pthread_cond_t stop_requested;
    ARRAY(struct peer) list; /* Only the polling thread adds and removes peers. */
};

bool peer_access_check(struct peer_access *access, struct error *err)
{
    struct net_endpoint *endpoint = &access->endpoint;
    const char *secure = text_after(access->url, "https://");
    const char *rest = secure ?: text_after(access->url, "http://");
    if (!rest)
        rest = "";
    AUTO_FREE char *authority = string_copy_n(rest, strlen(rest) - text_ends_with(rest, "/"));
    if (strchr(authority, '@') ||
        !net_endpoint_parse(endpoint, authority, secure ? 443 : 80, err) || !*endpoint->host)
        return error_set(err, ERROR_USAGE, "--peers takes a URL such as https://NAME:7421");
    if (access->ca_path && !secure)
        return error_set(err, ERROR_USAGE, "--peers-ca needs an https:// URL in --peers");
    if (access->ca_path && euidaccess(access->ca_path, R_OK) != 0)
        return error_errno(err, "--peers-ca: reading %s", access->ca_path);
    AUTO_FREE char *token = access->token_path ? token_file_read(access->token_path, err) : NULL;
    return token || !access->token_path || error_wrap(err, "--peers-token-file");
}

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
        peer->was_skipped |= peer->is_unusable;
        if (!peer->is_unusable)
            ARRAY_PUSH(addresses->list, peer->address);
    }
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
    bool is_found = net_resolve(&peers->access->endpoint, &addresses, &err);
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

/* Sends a GET request, or a HEAD if `text` is NULL. */
static bool request(struct peers *peers, const struct peer *peer, const char *path,
                    struct buffer *text, struct error *err)
{
    struct download download = {
        .path = path,
        .text = text,
        .max_bytes = MAX_LISTING_BYTES,
        .stall_ms = peers->stall_ms,
    };
    return download_from_peer(peers->downloader, peers->access, peer->address.text, &download,
                              err) == DOWNLOAD_DONE;
}

/* Reads the peer's offers since the last poll, and requests searches for the useful ones. */
static bool read_offers(struct peers *peers, struct peer *peer, struct error *err)
{
    AUTO_FREE char *path = string_format(OFFERS_PATH "?run=%" PRIu64 "&version=%" PRIu64,
                                         peer->cursor.run, peer->cursor.version);
    SCOPED_BUFFER text = {0};
    if (!request(peers, peer, path, &text, err))
        return false;
    SCOPED(peer_offers) offers = {0};
    char *rest = buffer_string(&text);
    for (char *line; (line = strtok_r(rest, "\n", &rest));) {
        struct peer_offer offer;
        if (!peer_offer_parse(&offer, line))
            return error_set(err, ERROR_INPUT, "it does not answer like a farstack collector");
        ARRAY_PUSH(offers.list, offer);
    }
    catalog_search_offered(peers->catalog, &offers);
    peer->cursor.run = downloader_header(peers->downloader, OFFERS_RUN_HEADER, 0);
    peer->cursor.version = downloader_header(peers->downloader, OFFERS_VERSION_HEADER, 0);
    return true;
}

/* Also rewinds the peer's cursor if a search has skipped the peer since the last call. */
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
    bool ok = !peer->failed_last_poll || request(peers, peer, "/healthz", NULL, &err);
    /* This comes first, because the searches that read_offers requests must not skip the peer. */
    set_usable(peers, peer, ok);
    if (ok && !read_offers(peers, peer, &err)) {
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

struct peers *peers_create(const struct peer_access *access, int64_t stall_ms,
                           struct catalog *catalog)
{
    struct peers *peers = NEW(struct peers);
    *peers = (struct peers){
        .catalog = catalog,
        .access = access,
        .stall_ms = stall_ms,
        .downloader = downloader_create(&peers->stopping),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .stop_requested = PTHREAD_COND_INITIALIZER,
    };
    resolve_peers(peers);
    peers->thread = thread_start("peers", run, peers);
    return peers;
}

static void stop_thread(struct peers *peers)
{
    {
        HOLD_LOCK(&peers->lock);
        peers->stopping = true;
        pthread_cond_signal(&peers->stop_requested);
    }
    pthread_join(peers->thread, NULL);
}

void peers_destroy(struct peers *peers)
{
    if (!peers)
        return;
    stop_thread(peers);
    downloader_destroy(peers->downloader);
    ARRAY_FREE(peers->list);
    free(peers);
}
