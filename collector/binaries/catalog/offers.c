#include "collector/binaries/offers.h"

#include "collector/binaries/catalog/entry.h"
#include "shared/base/thread.h"
#include "shared/options/units.h"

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
    buffer_printf(out, "%s %d %u %d\n", BINARY_ID_HEX(&offer->id), offer->has_code,
                  offer->names_features, (int)offer->names_source);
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
    return true;
}

void catalog_list_offers(struct catalog *catalog, struct catalog_cursor *cursor,
                         struct peer_offers *offers)
{
    HOLD_LOCK(&catalog->lock);
    uint64_t since = cursor->run == catalog->run ? cursor->version : 0;
    *cursor = (struct catalog_cursor){catalog->run, catalog->last_version};
    if (since == catalog->last_version)
        return;
    MAP_EACH (item, &catalog->entries) {
        const struct entry *entry = map_pointer(item->value);
        struct peer_offer offer = peer_offer_of(&entry->known.record);
        if (entry->known.version > since && (offer.has_code || offer.names_features))
            ARRAY_PUSH(offers->list, offer);
    }
}

/* Returns whether a peer has a better file for this binary, or a dwz or dwo file that the binary is
 * missing. `offers` maps a binary id to a struct peer_offer, which says what the peer has. */
static bool would_gain(const struct entry *entry, const struct map *offers)
{
    const struct binary_record *record = &entry->known.record;
    const struct peer_offer *offer = map_get_pointer(offers, binary_id_key(&record->id));
    bool needs_code = !entry->awaits_agent && !binary_record_has_required_file(record);
    if (offer && offer->has_code && needs_code)
        return true;
    if (offer && offer->names_features) {
        struct binary_file file = {.features = offer->names_features,
                                   .source = offer->names_source};
        if (binary_record_prefers(record, FILE_ROLE_NAMES, &file))
            return true;
    }
    ARRAY_EACH (companion, entry->missing.list)
        if (map_get(offers, binary_id_key(&companion->id)))
            return true;
    return false;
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
    if (offers.list.count == 0)
        return true;
    SCOPED(map) by_id = {0};
    ARRAY_EACH (offer, offers.list)
        map_put_pointer(&by_id, binary_id_key(&offer->id), offer);
    HOLD_LOCK(&catalog->lock);
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        if (would_gain(entry, &by_id)) {
            entry_request_search(catalog, entry, false);
            entry_update(catalog, entry);
        }
    }
    return true;
}
