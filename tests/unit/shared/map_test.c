#include "shared/base/map.h"
#include "shared/base/memory.h"
#include "tests/unit/shared/check.h"

enum {
    KEY_COUNT = 600
};

/* Makes keys that often share their high or their low half. */
static struct map_key key_of(size_t index)
{
    return MAP_KEY(index / 25, index % 25);
}

static void assert_matches(const struct map *map, const uint64_t *model)
{
    size_t present = 0, visited = 0;
    for (size_t i = 0; i < KEY_COUNT; i++) {
        assert_int_equal(map_get(map, key_of(i)), model[i]);
        present += model[i] != 0;
    }
    MAP_EACH (entry, map) {
        assert_int_equal(entry->value, model[entry->key.high * 25 + entry->key.low]);
        visited++;
    }
    assert_int_equal(map->count, present);
    assert_int_equal(visited, present);
}

TEST(random_changes_agree_with_an_array)
{
    unsigned seed = 1;
    /* Few keys keep the table small, so that runs wrap around its end. */
    for (size_t keys = 5; keys <= KEY_COUNT; keys = keys * 2 + 1) {
        SCOPED(map) map = {0};
        uint64_t model[KEY_COUNT] = {0};
        for (uint64_t step = 1; step <= 20000; step++) {
            size_t index = (size_t)rand_r(&seed) % keys;
            if (rand_r(&seed) % 3 == 0) {
                map_remove(&map, key_of(index));
                model[index] = 0;
            } else {
                uint64_t *slot = map_slot(&map, key_of(index));
                assert_int_equal(*slot, model[index]);
                *slot = model[index] = step;
            }
            if (step % 200 == 0)
                assert_matches(&map, model);
        }
    }
}

TEST(clearing_keeps_the_memory_and_nothing_else)
{
    SCOPED(map) map = {0};
    const uint64_t nothing[KEY_COUNT] = {0};
    map_clear(&map);
    map_remove(&map, key_of(0));
    assert_matches(&map, nothing);
    for (size_t i = 0; i < KEY_COUNT; i++)
        map_put(&map, key_of(i), i + 1);
    size_t bytes = map_bytes(&map);
    map_clear(&map);
    assert_matches(&map, nothing);
    assert_int_equal(map_bytes(&map), bytes);
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(random_changes_agree_with_an_array),
                     cmocka_unit_test(clearing_keeps_the_memory_and_nothing_else));
}
