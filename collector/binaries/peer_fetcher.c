#include "collector/binaries/peer_fetcher.h"

#include "shared/base/log.h"

struct peer_fetcher {
    struct fetcher_settings settings;
    struct peers *peers;
    struct peer_client *client;
    struct inspector *inspector;
};

struct wish {
    const char *address;
    const struct binary_id *id;
    enum file_role role;
};

static enum peer_outcome download(struct peer_fetcher *fetcher, const struct wish *wish,
                                  const char *path, struct error *err)
{
    const struct fetcher_settings *settings = &fetcher->settings;
    struct arrival arrival = {*wish->id};
    if (!intake_begin(settings->intake, &arrival, err))
        return PEER_FAILED;
    struct peer_request request = {wish->address, path, NULL, &arrival.fd, settings->max_bytes};
    enum peer_outcome outcome = peer_client_get(fetcher->client, &request, err);
    if (outcome != PEER_ANSWERED) {
        intake_abandon(&arrival);
        return outcome;
    }
    intake_set_relayed_origin(
        &arrival, peer_offer_rank(peer_client_header(fetcher->client, OFFER_SOURCE_HEADER)), "peer",
        wish->address);
    if (!intake_run(settings->intake, fetcher->inspector, &arrival, err)) {
        error_wrap(err, "refused its file");
        return PEER_FAILED;
    }
    if (arrival.verdict == CATALOG_ADDED)
        log_info("downloaded %s from the peer at %s", path, wish->address);
    return PEER_ANSWERED;
}

/* The headers say what the file is worth, so one that is no better is not downloaded. */
static enum peer_outcome fetch_if_better(struct peer_fetcher *fetcher, const struct wish *wish,
                                         struct error *err)
{
    AUTO_FREE char *path = string_format("/buildid/%s/%s", BINARY_ID_HEX(wish->id),
                                         wish->role == FILE_ROLE_CODE ? "executable" : "names");
    enum peer_outcome outcome =
        peer_client_get(fetcher->client, &(struct peer_request){wish->address, path}, err);
    if (outcome != PEER_ANSWERED)
        return outcome;
    struct binary_file file = {
        .features = (unsigned)peer_client_header(fetcher->client, OFFER_FEATURES_HEADER),
        .source = peer_offer_rank(peer_client_header(fetcher->client, OFFER_SOURCE_HEADER)),
    };
    struct binary_record record = {0};
    catalog_describe(fetcher->settings.catalog, wish->id, &record);
    return holdings_would_improve(&record, wish->role, &file) ? download(fetcher, wish, path, err)
                                                              : PEER_LACKS_IT;
}

/* Returns false, with failure filled, if a file should be asked for again. */
static bool ask_peer(struct peer_fetcher *fetcher, const char *address, const struct binary_id *id,
                     const struct lacks *lacks, struct error *failure)
{
    AUTO_FREE ARRAY(struct wish) wishes = {0};
    if (lacks->debug_file || lacks->trust)
        ARRAY_PUSH(wishes, (struct wish){address, id, FILE_ROLE_NAMES});
    if (lacks->code)
        ARRAY_PUSH(wishes, (struct wish){address, id, FILE_ROLE_CODE});
    ARRAY_EACH (companion, lacks->companions)
        ARRAY_PUSH(wishes, (struct wish){address, &companion->id, FILE_ROLE_NAMES});

    bool is_settled = true;
    ARRAY_EACH (wish, wishes) {
        struct error err;
        enum peer_outcome outcome = fetch_if_better(fetcher, wish, &err);
        if (outcome == PEER_UNUSABLE) {
            peers_note_unusable(fetcher->peers, address);
            break;
        }
        if (outcome == PEER_FAILED)
            is_settled = error_set(failure, err.kind, "%s: %s", address, err.text);
    }
    return is_settled;
}

enum download_outcome peer_fetcher_search(struct peer_fetcher *fetcher, const struct binary_id *id,
                                          struct error *failure)
{
    struct catalog *catalog = fetcher->settings.catalog;
    SCOPED(peer_addresses) addresses = {0};
    peers_list_usable(fetcher->peers, &addresses);
    SCOPED(lacks) lacks = {0};
    catalog_read_lacks(catalog, id, &lacks);
    bool is_settled = true;
    for (size_t i = 0; i < addresses.list.count && !*fetcher->settings.stop; i++) {
        is_settled &= ask_peer(fetcher, addresses.list.items[i].text, id, &lacks, failure);
        catalog_read_lacks(catalog, id, &lacks);
    }
    if (!lacks.code && !lacks.debug_file && lacks.companions.count == 0)
        return DOWNLOAD_DONE;
    if (!is_settled)
        return DOWNLOAD_FAILED;
    error_set(failure, ERROR_INPUT, "not found");
    return DOWNLOAD_NOT_FOUND;
}

struct peer_fetcher *peer_fetcher_create(const struct fetcher_settings *settings,
                                         const struct peer_access *access, struct peers *peers)
{
    struct peer_fetcher *fetcher = NEW(struct peer_fetcher);
    *fetcher = (struct peer_fetcher){
        *settings, peers, peer_client_create(access, settings->timeout_ms, settings->stop),
        intake_create_inspector(settings->intake)};
    return fetcher;
}

void peer_fetcher_destroy(struct peer_fetcher *fetcher)
{
    if (!fetcher)
        return;
    peer_client_destroy(fetcher->client);
    inspector_destroy(fetcher->inspector);
    free(fetcher);
}
