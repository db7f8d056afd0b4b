#include "collector/binaries/offers.h"

#include <inttypes.h>

#include "collector/binaries/catalog/entry.h"
#include "shared/options/units.h"

enum {
    MAX_LISTED = 4096
}; /* The most binaries that one poll covers. */

void peer_offers_deinit(struct peer_offers *offers)
{
    ARRAY_FREE(offers->list);
}

struct peer_offer peer_offer_of(const struct binary_record *record)
{
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    /* An agent's symbol list is not an ELF file, so a peer's intake would refuse it. */
    bool is_symbol_list = names->features == FILE_HAS_SYMBOLS;
    bool has_names = (names->features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF)) && !is_symbol_list;
    bool has_code = record->files[FILE_ROLE_CODE].features & FILE_HAS_CODE;
    return (struct peer_offer){record->id, has_code, has_names ? names->features : 0,
                               names->source};
}

enum file_source peer_offer_rank(uint64_t source)
{
    return source == FILE_SOURCE_AGENT ? FILE_SOURCE_AGENT : FILE_SOURCE_DEBUGINFOD;
}

void peer_offer_format(const struct peer_offer *offer, struct buffer *out)
{
    buffer_printf(out, "%s %d %u %d %" PRIu64 "\n", BINARY_ID_HEX(&offer->id), offer->has_code,
                  offer->names_features, (int)offer->names_source, offer->id.fingerprint);
}

static bool parse_offer(struct peer_offer *offer, char *line)
{
    if (!binary_id_parse(&offer->id, strsep(&line, " ")))
        return false;
    uint64_t numbers[3];
    struct error ignored;
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (!line || !units_parse_count(strsep(&line, " "), 0, UINT16_MAX, &numbers[i], &ignored))
            return false;
    *offer = (struct peer_offer){offer->id, numbers[0], numbers[1], peer_offer_rank(numbers[2])};
    return !line ||
           units_parse_count(strsep(&line, " "), 0, UINT64_MAX, &offer->id.fingerprint, &ignored);
}

void catalog_list_offers(struct catalog *catalog, struct catalog_cursor *cursor,
                         struct peer_offers *offers)
{
    HOLD_CATALOG(catalog);
    if (cursor->run != catalog->run)
        *cursor = (struct catalog_cursor){catalog->run};
    AUTO_FREE binary_list list = catalog_query(
        catalog, (struct binary_query){BINARIES_WITH_NEWER_FILES,
                                       .number = (int64_t)cursor->version, .limit = MAX_LISTED});
    ARRAY_EACH (binary, list) {
        cursor->version = (uint64_t)binary->position;
        const struct entry *entry = entry_find(catalog, &binary->id);
        struct peer_offer offer =
            entry ? peer_offer_of(&entry->known.record) : (struct peer_offer){0};
        if (offer.has_code || offer.names_features)
            ARRAY_PUSH(offers->list, offer);
    }
}

/* Returns whether the peer has a better file for this binary. */
static bool would_gain(const struct entry *entry, const struct peer_offer *offer)
{
    const struct binary_record *record = &entry->known.record;
    if (offer->has_code && !entry->awaits_agent && !binary_record_has_required_file(record))
        return true;
    struct binary_file file = {.features = offer->names_features, .source = offer->names_source};
    return offer->names_features && binary_record_prefers(record, FILE_ROLE_NAMES, &file);
}

static void search_peers(struct catalog *catalog, struct entry *entry)
{
    entry_request_search(catalog, entry, false);
    entry_update(catalog, entry);
}

/* Searches for the offered binary and its relatives, and for those that lack it as their dwz or dwo
 * file. */
static void take_up_offer(struct catalog *catalog, const struct peer_offer *offer)
{
    HOLD_CATALOG(catalog);
    AUTO_FREE entry_list relatives = entry_list_relatives(catalog, &offer->id);
    ARRAY_EACH (relative, relatives)
        if ((*relative)->is_sampled && would_gain(*relative, offer))
            search_peers(catalog, *relative);
    struct entry *entry;
    struct binary_id_text hex = binary_id_format(&offer->id);
    AUTO_FREE binary_list referrers =
        catalog_query(catalog, (struct binary_query){BINARIES_NEEDING, hex.text});
    ARRAY_EACH (referrer, referrers)
        if ((entry = entry_find(catalog, &referrer->id)))
            search_peers(catalog, entry);
}

bool catalog_search_offered(struct catalog *catalog, char *text)
{
    SCOPED(peer_offers) offers = {0};
    for (char *line; (line = strtok_r(text, "\n", &text));) {
        struct peer_offer offer;
        if (!parse_offer(&offer, line))
            return false;
        ARRAY_PUSH(offers.list, offer);
    }
    ARRAY_EACH (offer, offers.list)
        take_up_offer(catalog, offer);
    return true;
}
