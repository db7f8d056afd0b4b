#include "collector/binaries/peer_offer.h"

#include "collector/binaries/holdings.h"
#include "shared/options/units.h"

void peer_offers_deinit(struct peer_offers *offers)
{
    ARRAY_FREE(offers->list);
}

struct peer_offer peer_offer_of(const struct binary_record *record)
{
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    bool is_symbol_list = names->features == FILE_HAS_SYMBOLS;
    bool has_names = (names->features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF)) && !is_symbol_list;
    return (struct peer_offer){record->id, record->files[FILE_ROLE_CODE].features & FILE_HAS_CODE,
                               has_names ? names->features : 0, names->source};
}

enum file_source peer_offer_rank(uint64_t source)
{
    return source == FILE_SOURCE_AGENT ? FILE_SOURCE_AGENT : FILE_SOURCE_DEBUGINFOD;
}

bool peer_offer_improves_names(const struct peer_offer *offer, const struct binary_record *record)
{
    struct binary_file file = {.features = offer->names_features,
                               .source = peer_offer_rank(offer->names_source)};
    return file.features && holdings_would_improve(record, FILE_ROLE_NAMES, &file);
}

void peer_offer_format(const struct peer_offer *offer, struct buffer *out)
{
    buffer_printf(out, "%s %d %u %d\n", BINARY_ID_HEX(&offer->id), offer->has_code,
                  offer->names_features, (int)offer->names_source);
}

bool peer_offer_parse(struct peer_offer *offer, char *line)
{
    if (!binary_id_parse(&offer->id, strsep(&line, " ")))
        return false;
    uint64_t numbers[3];
    struct error ignored;
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (!line || !units_parse_count(strsep(&line, " "), 0, UINT16_MAX, &numbers[i], &ignored))
            return false;
    offer->has_code = numbers[0];
    offer->names_features = (unsigned)numbers[1];
    offer->names_source = peer_offer_rank(numbers[2]);
    return true;
}
