#include "collector/binaries/finder/fetcher.h"

#include "collector/binaries/offers.h"
#include "shared/base/log.h"

/* The time limits for a debuginfod server, as multiples of --debuginfod-timeout. */
enum {
    FIRST_TOTAL_FACTOR = 6,
    RETRY_STALL_FACTOR = 9, /* A server may have to unpack a large archive before it sends. */
    RETRY_TOTAL_FACTOR = 180,
};

struct fetcher {
    const struct finder_sources *sources;
    struct catalog *catalog;
    struct intake *intake;
    const atomic_bool *stop;
    struct inspector *inspector;
    struct downloader *downloader;
};

/* One file to download. */
struct fetch {
    struct fetcher *fetcher;
    const struct binary_id *id;
    enum file_role role;
};

struct fetcher *fetcher_create(const struct finder_sources *sources, struct catalog *catalog,
                               struct intake *intake, const atomic_bool *stop)
{
    struct fetcher *fetcher = NEW(struct fetcher);
    *fetcher = (struct fetcher){
        .sources = sources,
        .catalog = catalog,
        .intake = intake,
        .stop = stop,
        .inspector = intake_create_inspector(intake),
        .downloader = downloader_create(stop),
    };
    return fetcher;
}

void fetcher_destroy(struct fetcher *fetcher)
{
    if (!fetcher)
        return;
    downloader_destroy(fetcher->downloader);
    inspector_destroy(fetcher->inspector);
    free(fetcher);
}

char *fetcher_public_url(const char *url)
{
    const char *scheme_end = strstr(url, "://");
    const char *authority = scheme_end ? scheme_end + 3 : url;
    const char *at = memrchr(authority, '@', strcspn(authority, "/"));
    return string_format("%.*s%s", (int)(authority - url), url, at ? at + 1 : authority);
}

/* Returns the rank of the file in the last response. Only a collector sends the header. */
static enum file_source response_source(const struct fetcher *fetcher, enum file_source fallback)
{
    return peer_offer_rank(downloader_header(fetcher->downloader, OFFER_SOURCE_HEADER, fallback));
}

/* Passes the file to the intake if its download succeeded, and deletes it otherwise. */
static enum download_outcome finish(struct fetcher *fetcher, struct incoming_file *incoming,
                                    enum download_outcome outcome, struct error *err)
{
    if (outcome != DOWNLOAD_DONE) {
        intake_abandon(incoming);
        return outcome;
    }
    if (intake_run(fetcher->intake, fetcher->inspector, incoming, err))
        return DOWNLOAD_DONE;
    error_wrap(err, "refused its file");
    return DOWNLOAD_FAILED;
}

/* Debuginfod servers. */

/* Returns whether the file is still missing. Another source may supply it during the download. */
static bool is_wanted(void *context)
{
    const struct fetch *fetch = context;
    struct binary_record record;
    if (*fetch->fetcher->stop)
        return false;
    if (!catalog_describe(fetch->fetcher->catalog, fetch->id, &record))
        return true;
    if (fetch->role == FILE_ROLE_CODE)
        return !binary_record_has_required_file(&record);
    return !binary_record_has_trusted_dwarf(&record);
}

static enum download_outcome fetch_from_server(struct fetch *fetch, const char *url, bool is_retry,
                                               struct error *err)
{
    struct fetcher *fetcher = fetch->fetcher;
    if (!is_wanted(fetch))
        return DOWNLOAD_CANCELLED;
    struct incoming_file incoming = {.id = *fetch->id};
    if (!intake_begin(fetcher->intake, &incoming, err))
        return DOWNLOAD_FAILED;
    const char *type = fetch->role == FILE_ROLE_CODE ? "executable" : "debuginfo";
    AUTO_FREE char *path = string_format("/buildid/%s/%s", BINARY_ID_HEX(fetch->id), type);
    int64_t timeout_ms = fetcher->sources->timeout_ms;
    struct download download = {
        .path = path,
        .fd = &incoming.fd,
        .max_bytes = fetcher->sources->max_bytes,
        .stall_ms = timeout_ms * (is_retry ? RETRY_STALL_FACTOR : 1),
        .total_ms = timeout_ms * (is_retry ? RETRY_TOTAL_FACTOR : FIRST_TOTAL_FACTOR),
        .is_wanted = is_wanted,
        .context = fetch,
    };
    enum download_outcome outcome = download_from_server(fetcher->downloader, url, &download, err);

    AUTO_FREE char *public_url = fetcher_public_url(url);
    intake_set_origin(&incoming, FILE_SOURCE_DEBUGINFOD, public_url);
    incoming.file.source = response_source(fetcher, FILE_SOURCE_DEBUGINFOD);
    outcome = finish(fetcher, &incoming, outcome, err);
    if (outcome == DOWNLOAD_DONE && incoming.result == CATALOG_ADDED)
        log_info("downloaded %s/%s from %s", BINARY_ID_HEX(fetch->id), type, public_url);
    return outcome;
}

enum download_outcome fetcher_search_server(struct fetcher *fetcher, const char *url,
                                            const struct binary_id *id, bool is_retry,
                                            struct error *failure)
{
    SCOPED(missing_files) missing = {0};
    catalog_list_missing(fetcher->catalog, id, &missing);
    AUTO_FREE ARRAY(struct fetch) fetches = {0};
    if (missing.dwarf || (missing.trusted_dwarf && !is_retry))
        ARRAY_PUSH(fetches, (struct fetch){fetcher, id, FILE_ROLE_NAMES});
    if (missing.code)
        ARRAY_PUSH(fetches, (struct fetch){fetcher, id, FILE_ROLE_CODE});
    ARRAY_EACH (companion, missing.companions)
        if (companion->kind == COMPANION_DWZ)
            ARRAY_PUSH(fetches, (struct fetch){fetcher, &companion->id, FILE_ROLE_NAMES});

    enum download_outcome worst = DOWNLOAD_DONE;
    ARRAY_EACH (fetch, fetches) {
        struct error err = {0};
        enum download_outcome outcome = fetch_from_server(fetch, url, is_retry, &err);
        bool is_companion = fetch->id != id;
        if (outcome == DOWNLOAD_DONE && !is_companion && is_wanted(fetch)) {
            error_set(&err, ERROR_INPUT, "its file has no %s",
                      fetch->role == FILE_ROLE_CODE ? "code" : "DWARF");
            outcome = DOWNLOAD_NOT_FOUND;
        }
        if (outcome != DOWNLOAD_CANCELLED && outcome > worst) {
            worst = outcome;
            *failure = err;
        }
        if (outcome == DOWNLOAD_UNREACHABLE)
            break;
    }
    return worst;
}

/* Peers. */

/* Sends a HEAD request first, and downloads the file only if the headers show that it is better
 * than the binary's present one. */
static enum download_outcome fetch_from_peer(const struct fetch *fetch, const char *address,
                                             struct error *err)
{
    struct fetcher *fetcher = fetch->fetcher;
    const struct peer_access *access = &fetcher->sources->peers;
    AUTO_FREE char *path = string_format("/buildid/%s/%s", BINARY_ID_HEX(fetch->id),
                                         fetch->role == FILE_ROLE_CODE ? "executable" : "names");
    struct download download = {.path = path, .stall_ms = fetcher->sources->timeout_ms};
    enum download_outcome outcome =
        download_from_peer(fetcher->downloader, access, address, &download, err);
    if (outcome != DOWNLOAD_DONE)
        return outcome;
    struct binary_file offered = {
        .features = (unsigned)downloader_header(fetcher->downloader, OFFER_FEATURES_HEADER, 0),
        .source = response_source(fetcher, FILE_SOURCE_AGENT),
    };
    struct binary_record record = {0};
    catalog_describe(fetcher->catalog, fetch->id, &record);
    if (!binary_record_prefers(&record, fetch->role, &offered))
        return DOWNLOAD_NOT_FOUND;

    struct incoming_file incoming = {.id = *fetch->id};
    if (!intake_begin(fetcher->intake, &incoming, err))
        return DOWNLOAD_FAILED;
    download.fd = &incoming.fd;
    download.max_bytes = fetcher->sources->max_bytes;
    outcome = download_from_peer(fetcher->downloader, access, address, &download, err);
    intake_set_peer_origin(&incoming, response_source(fetcher, FILE_SOURCE_AGENT), address);
    outcome = finish(fetcher, &incoming, outcome, err);
    if (outcome == DOWNLOAD_DONE && incoming.result == CATALOG_ADDED)
        log_info("downloaded %s from the peer at %s", path, address);
    return outcome;
}

/* Returns false, and fills `failure`, if a download failed and should be retried. An unreachable
 * peer needs no retry, because all its offers are read again when it is back. */
static bool search_peer(struct fetcher *fetcher, struct peers *peers, const char *address,
                        const struct binary_id *id, struct error *failure)
{
    SCOPED(missing_files) missing = {0};
    catalog_list_missing(fetcher->catalog, id, &missing);
    AUTO_FREE ARRAY(struct fetch) fetches = {0};
    if (missing.dwarf || missing.trusted_dwarf)
        ARRAY_PUSH(fetches, (struct fetch){fetcher, id, FILE_ROLE_NAMES});
    if (missing.code)
        ARRAY_PUSH(fetches, (struct fetch){fetcher, id, FILE_ROLE_CODE});
    ARRAY_EACH (companion, missing.companions)
        ARRAY_PUSH(fetches, (struct fetch){fetcher, &companion->id, FILE_ROLE_NAMES});

    bool ok = true;
    ARRAY_EACH (fetch, fetches) {
        struct error err = {0};
        enum download_outcome outcome = fetch_from_peer(fetch, address, &err);
        if (outcome == DOWNLOAD_UNREACHABLE || outcome == DOWNLOAD_CANCELLED) {
            peers_note_unusable(peers, address);
            break;
        }
        if (outcome == DOWNLOAD_FAILED)
            ok = error_set(failure, err.kind, "%s: %s", address, err.text);
    }
    return ok;
}

enum download_outcome fetcher_search_peers(struct fetcher *fetcher, struct peers *peers,
                                           const struct binary_id *id, struct error *failure)
{
    SCOPED(peer_addresses) addresses = {0};
    peers_list_usable(peers, &addresses);
    bool ok = true;
    for (size_t i = 0; i < addresses.list.count && !*fetcher->stop; i++)
        ok &= search_peer(fetcher, peers, addresses.list.items[i].text, id, failure);

    SCOPED(missing_files) missing = {0};
    catalog_list_missing(fetcher->catalog, id, &missing);
    if (!missing.code && !missing.dwarf && missing.companions.count == 0)
        return DOWNLOAD_DONE;
    if (!ok)
        return DOWNLOAD_FAILED;
    error_set(failure, ERROR_INPUT, "not found");
    return DOWNLOAD_NOT_FOUND;
}
