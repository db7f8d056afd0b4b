/* The part of the catalog that tells peers what it has gained, and weighs what they have. */
#include "collector/binaries/entry.h"
#include "shared/base/thread.h"

void catalog_list_offers(struct catalog *catalog, struct catalog_mark *mark,
                         struct peer_offers *offers)
{
    HOLD_LOCK(&catalog->lock);
    uint64_t since = mark->run == catalog->run ? mark->version : 0;
    *mark = (struct catalog_mark){catalog->run, catalog->last_version};
    if (since == catalog->last_version)
        return;
    MAP_EACH (item, &catalog->entries) {
        const struct entry *entry = map_pointer(item->value);
        struct peer_offer offer = peer_offer_of(&entry->known.record);
        if (entry->known.version > since && (offer.has_code || offer.names_features))
            ARRAY_PUSH(offers->list, offer);
    }
}

static bool would_gain(const struct entry *entry, const struct map *offers)
{
    const struct binary_record *record = &entry->known.record;
    const struct peer_offer *offer = map_get_pointer(offers, binary_id_key(&record->id));
    if (offer && (peer_offer_improves_names(offer, record) ||
                  (offer->has_code && !entry->awaits_agent && !holdings_are_supplied(record))))
        return true;
    ARRAY_EACH (companion, entry->needs.list)
        if (map_get(offers, binary_id_key(&companion->id)))
            return true;
    return false;
}

void catalog_seek_offered(struct catalog *catalog, const struct peer_offers *offers)
{
    if (offers->list.count == 0)
        return;
    SCOPED(map) by_id = {0};
    ARRAY_EACH (offer, offers->list)
        map_put_pointer(&by_id, binary_id_key(&offer->id), offer);
    HOLD_LOCK(&catalog->lock);
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        if (would_gain(entry, &by_id)) {
            entry_seek(catalog, entry, false);
            entry_update(catalog, entry);
        }
    }
}
