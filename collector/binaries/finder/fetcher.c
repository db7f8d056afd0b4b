#include "collector/binaries/finder/fetcher.h"

#include <stdio.h>

#include "collector/binaries/offers.h"
#include "shared/base/log.h"

/* The time limits for a debuginfod server, as multiples of --debuginfod-timeout. */
enum {
    FIRST_TOTAL_FACTOR = 6,
    RETRY_STALL_FACTOR = 9, /* A server may have to unpack a large archive before it sends. */
    RETRY_TOTAL_FACTOR = 180,
};

/* One file to download. */
struct fetch {
    struct fetcher *fetcher;
    const struct binary_id *id;
    enum file_role role;
};

struct fetches {
    ARRAY(struct fetch) list;
};

/* Debuginfod servers have dwz files but no dwo files, so those are requested only from peers. */
static struct fetches list_fetches(struct fetcher *fetcher, const struct binary_id *id,
                                   const struct missing_files *missing, bool includes_dwo)
{
    struct fetches fetches = {0};
    if (missing->dwarf || missing->trusted_dwarf)
        ARRAY_PUSH(fetches.list, (struct fetch){fetcher, id, FILE_ROLE_NAMES});
    if (missing->code)
        ARRAY_PUSH(fetches.list, (struct fetch){fetcher, id, FILE_ROLE_CODE});
    ARRAY_EACH (companion, missing->companions)
        if (includes_dwo || companion->kind == COMPANION_DWZ)
            ARRAY_PUSH(fetches.list, (struct fetch){fetcher, &companion->id, FILE_ROLE_NAMES});
    return fetches;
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

/* Downloads a file and passes it to the intake. */
static enum download_outcome download_file(const struct fetch *fetch, struct download download,
                                           struct error *err)
{
    const struct fetcher *fetcher = fetch->fetcher;
    struct incoming_file incoming = {.id = *fetch->id};
    if (!intake_begin(fetcher->intake, &incoming, err))
        return DOWNLOAD_FAILED;
    download.fd = &incoming.fd;
    download.max_bytes = fetcher->sources->max_bytes;
    enum download_outcome outcome = download_run(fetcher->downloader, &download, err);
    if (outcome != DOWNLOAD_DONE) {
        intake_abandon(&incoming);
        return outcome;
    }

    AUTO_FREE char *place = fetcher_public_url(download.address);
    if (download.peers)
        snprintf(incoming.file.origin, sizeof incoming.file.origin, "peer %s", place);
    else
        intake_set_origin(&incoming, FILE_SOURCE_DEBUGINFOD, place);
    incoming.file.source =
        response_source(fetcher, download.peers ? FILE_SOURCE_AGENT : FILE_SOURCE_DEBUGINFOD);
    if (!intake_run(fetcher->intake, fetcher->inspector, &incoming, err)) {
        error_wrap(err, "refused its file");
        return DOWNLOAD_FAILED;
    }
    if (incoming.result == CATALOG_ADDED && download.peers)
        log_info("downloaded %s from the peer at %s", download.path, place);
    else if (incoming.result == CATALOG_ADDED)
        log_info("downloaded %s from %s", download.path + strlen("/buildid/"), place);
    return DOWNLOAD_DONE;
}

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
    if (!is_wanted(fetch))
        return DOWNLOAD_CANCELLED;
    AUTO_FREE char *path =
        string_format("/buildid/%s/%s", BINARY_ID_HEX(fetch->id),
                      fetch->role == FILE_ROLE_CODE ? "executable" : "debuginfo");
    int64_t timeout_ms = fetch->fetcher->sources->timeout_ms;
    struct download download = {NULL, url, path, .is_wanted = is_wanted, .context = fetch};
    download.stall_ms = timeout_ms * (is_retry ? RETRY_STALL_FACTOR : 1);
    download.total_ms = timeout_ms * (is_retry ? RETRY_TOTAL_FACTOR : FIRST_TOTAL_FACTOR);
    return download_file(fetch, download, err);
}

enum download_outcome fetcher_search_server(struct fetcher *fetcher, const char *url,
                                            const struct binary_id *id, bool is_retry,
                                            struct error *failure)
{
    AUTO_FREE struct missing_files missing = catalog_list_missing(fetcher->catalog, id);
    missing.trusted_dwarf &= !is_retry;
    AUTO_FREE struct fetches fetches = list_fetches(fetcher, id, &missing, false);

    enum download_outcome worst = DOWNLOAD_DONE;
    ARRAY_EACH (fetch, fetches.list) {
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

/* Sends a HEAD request first, and downloads the file only if the headers show that it is better
 * than the binary's present one. */
static enum download_outcome fetch_from_peer(const struct fetch *fetch, const char *address,
                                             struct error *err)
{
    struct fetcher *fetcher = fetch->fetcher;
    AUTO_FREE char *path = string_format("/buildid/%s/%s", BINARY_ID_HEX(fetch->id),
                                         fetch->role == FILE_ROLE_CODE ? "executable" : "names");
    struct download download = {&fetcher->sources->peers, address, path,
                                .stall_ms = fetcher->sources->timeout_ms};
    enum download_outcome outcome = download_run(fetcher->downloader, &download, err);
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
    return download_file(fetch, download, err);
}

/* Returns false, and fills `failure`, if a download failed and should be retried. An unreachable
 * peer needs no retry, because all its offers are read again when it is back. */
static bool search_peer(struct fetcher *fetcher, struct peers *peers, const char *address,
                        const struct binary_id *id, struct error *failure)
{
    AUTO_FREE struct missing_files missing = catalog_list_missing(fetcher->catalog, id);
    AUTO_FREE struct fetches fetches = list_fetches(fetcher, id, &missing, true);

    bool ok = true;
    ARRAY_EACH (fetch, fetches.list) {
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
    AUTO_FREE struct peer_addresses addresses = peers_list_usable(peers);
    bool ok = true;
    for (size_t i = 0; i < addresses.list.count && !*fetcher->stop; i++)
        ok &= search_peer(fetcher, peers, addresses.list.items[i].text, id, failure);

    AUTO_FREE struct missing_files missing = catalog_list_missing(fetcher->catalog, id);
    if (!missing.code && !missing.dwarf && missing.companions.count == 0)
        return DOWNLOAD_DONE;
    if (!ok)
        return DOWNLOAD_FAILED;
    error_set(failure, ERROR_INPUT, "not found");
    return DOWNLOAD_NOT_FOUND;
}
