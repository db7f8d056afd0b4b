/* What a collector tells its peers of a binary's files. No state. */
#pragma once
#include "collector/model/binary.h"
#include "shared/base/buffer.h"

#define OFFERS_PATH "/api/v1/holdings"
#define OFFERS_RUN_HEADER "X-Farstack-Run"
#define OFFERS_VERSION_HEADER "X-Farstack-Version"
/* On a file. libdebuginfod passes on only headers with this prefix. */
#define OFFER_SOURCE_HEADER "X-DEBUGINFOD-FARSTACK-SOURCE"
#define OFFER_FEATURES_HEADER "X-DEBUGINFOD-FARSTACK-FEATURES"

struct peer_offer {
    struct binary_id id;
    bool has_code;
    unsigned names_features; /* 0 if it has no names to give. */
    enum file_source names_source;
};

struct peer_offers {
    ARRAY(struct peer_offer) list;
};

void peer_offers_deinit(struct peer_offers *offers);

struct peer_offer peer_offer_of(const struct binary_record *record);
/* The rank here of a file that has this source there. An agent's word stays one. The rest count as
 * a server's, so that two peers never keep replacing each other's files. */
enum file_source peer_offer_rank(uint64_t source);
bool peer_offer_improves_names(const struct peer_offer *offer, const struct binary_record *record);

/* A line each: ID HAS_CODE NAMES_FEATURES NAMES_SOURCE. Parsing consumes the line. */
void peer_offer_format(const struct peer_offer *offer, struct buffer *out);
bool peer_offer_parse(struct peer_offer *offer, char *line);
