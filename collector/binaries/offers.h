/* How a collector tells its peers which files it has.
 *
 * A peer polls OFFERS_PATH with a cursor. The response has one offer for each binary that has
 * gained a file since then, and its headers hold the next cursor. An offer is a line of the form
 * "ID HAS_CODE NAMES_FEATURES NAMES_SOURCE FINGERPRINT", with the id in hex and the rest in
 * decimal. Release 1 sends no fingerprint, and ignores it. */
#pragma once
#include "collector/binaries/catalog.h"
#include "shared/base/buffer.h"

#define OFFERS_PATH "/api/v1/holdings"
#define OFFERS_RUN_HEADER "X-Farstack-Run"
#define OFFERS_VERSION_HEADER "X-Farstack-Version"
/* These headers accompany a downloaded file. Collectors of release 1 download through
 * libdebuginfod, which passes on only the headers that start with X-DEBUGINFOD. */
#define OFFER_SOURCE_HEADER "X-DEBUGINFOD-FARSTACK-SOURCE"
#define OFFER_FEATURES_HEADER "X-DEBUGINFOD-FARSTACK-FEATURES"

struct peer_offer {
    struct binary_id id;
    bool has_code;
    /* Bits of enum file_feature, or 0 if no ELF file has symbols or DWARF. */
    unsigned names_features;
    enum file_source names_source;
};

struct peer_offers {
    ARRAY(struct peer_offer) list;
};

void peer_offers_deinit(struct peer_offers *offers);
struct peer_offer peer_offer_of(const struct binary_record *record);
/* Returns the source to record for a file that a peer got from `source`. An agent's upload stays
 * FILE_SOURCE_AGENT. Any other becomes FILE_SOURCE_DEBUGINFOD, so that two peers never keep
 * replacing each other's files. */
enum file_source peer_offer_rank(uint64_t source);
void peer_offer_format(const struct peer_offer *offer, struct buffer *out);

/* A position in one catalog's history of new files. All zeroes is the beginning. */
struct catalog_cursor {
    uint64_t run, version;
};

/* Lists the next few thousand binaries that have gained a file since `cursor`, and moves it on. */
void catalog_list_offers(struct catalog *catalog, struct catalog_cursor *cursor,
                         struct peer_offers *offers);
/* Parses a peer's list of files in `text`, and requests a search for each sampled binary that they
 * would improve. It modifies the text, and returns false if a line is malformed. */
bool catalog_search_offered(struct catalog *catalog, char *text);
