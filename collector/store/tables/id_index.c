#include "collector/store/tables/id_index.h"

#include "shared/base/sort.h"

void id_index_reset(struct id_index *index)
{
    map_deinit(&index->unwritten);
    ARRAY_FREE(index->changes);
    *index = (struct id_index){index->db};
}

int64_t id_index_get(struct id_index *index, int64_t map, uint64_t key)
{
    int64_t id = (int64_t)map_get(&index->unwritten, MAP_KEY(map, key));
    if (id || index->is_bypassed)
        return id;
    if (map != index->last_map)
        index->is_last_map_empty = packed_map_is_empty(index->db, map);
    index->last_map = map;
    return index->is_last_map_empty ? 0 : packed_map_get(index->db, map, key);
}

void id_index_put(struct id_index *index, int64_t map, uint64_t key, int64_t id)
{
    if (id)
        map_put(&index->unwritten, MAP_KEY(map, key), (uint64_t)id);
}

void id_index_remove(struct id_index *index, int64_t map, uint64_t key, int64_t id)
{
    if (id_index_get(index, map, key) != id) /* After damage, two rows can have one key. */
        return;
    if (map_get(&index->unwritten, MAP_KEY(map, key)))
        map_remove(&index->unwritten, MAP_KEY(map, key));
    else
        ARRAY_PUSH(index->changes, (struct index_change){(uint64_t)map, {key, -id}});
}

static void apply_changes(struct id_index *index)
{
    index->last_map = 0;
    RADIX_SORT(index->changes, map);
    AUTO_FREE packed_entries entries = {0};
    ARRAY_EACH (change, index->changes) {
        ARRAY_PUSH(entries, change->entry);
        if (change + 1 < index->changes.items + index->changes.count &&
            change[1].map == change->map)
            continue;
        packed_entries_merge(&entries);
        packed_map_add(index->db, (int64_t)change->map, entries.items, entries.count);
        entries.count = 0;
    }
    ARRAY_FREE(index->changes);
}

void id_index_finish_removing(struct id_index *index)
{
    apply_changes(index);
}

bool id_index_write(struct id_index *index, size_t least_keys)
{
    if (index->unwritten.count < least_keys)
        return false;
    if (index->is_bypassed) {
        map_clear(&index->unwritten);
        return false;
    }
    MAP_EACH (entry, &index->unwritten)
        ARRAY_PUSH(index->changes,
                   (struct index_change){entry->key.high, {entry->key.low, (int64_t)entry->value}});
    apply_changes(index);
    map_clear(&index->unwritten);
    return true;
}
