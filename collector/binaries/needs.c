#include "collector/binaries/needs.h"

void needs_deinit(struct needs *needs)
{
    ARRAY_FREE(needs->list);
    map_deinit(&needs->places);
    *needs = (struct needs){0};
}

bool needs_add(struct needs *needs, const struct companion *companion)
{
    uint64_t *place = map_slot(&needs->places, binary_id_key(&companion->id));
    if (*place)
        return false;
    ARRAY_PUSH(needs->list, *companion);
    *place = needs->list.count;
    return true;
}

bool needs_take(struct needs *needs, const struct binary_id *id, struct companion *taken)
{
    uint64_t place = needs->list.count ? map_get(&needs->places, binary_id_key(id)) : 0;
    if (!place)
        return false;
    struct companion *slot = &needs->list.items[place - 1];
    *taken = *slot;
    *slot = needs->list.items[--needs->list.count];
    map_put(&needs->places, binary_id_key(&slot->id), place);
    map_remove(&needs->places, binary_id_key(id));
    if (needs->list.count == 0)
        needs_deinit(needs);
    return true;
}
