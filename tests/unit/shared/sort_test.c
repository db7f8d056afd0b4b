#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "shared/base/map.h"
#include "shared/base/memory.h"
#include "shared/base/sort.h"

struct item {
    uint64_t position, address, check;
};

static void sorts_whole_items_and_keeps_equal_ones_in_order(void **state)
{
    (void)state;
    static const uint64_t masks[] = {0, 3, 0xff00ff, UINT64_C(0xf) << 60, UINT64_MAX};
    for (size_t round = 0; round < 60 * COUNT_OF(masks); round++) {
        AUTO_FREE ARRAY(struct item) items = {0};
        for (uint64_t i = 0; i < round; i++) {
            uint64_t address = map_key_of_bytes((uint64_t[]){round, i}, 16).low;
            address &= masks[round % COUNT_OF(masks)];
            ARRAY_PUSH(items, (struct item){i, address, address ^ i});
        }
        RADIX_SORT(items, address);
        ARRAY_EACH (item, items) {
            assert_int_equal(item->check, item->address ^ item->position);
            assert_true(item == items.items || item[-1].address < item->address ||
                        (item[-1].address == item->address && item[-1].position < item->position));
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sorts_whole_items_and_keeps_equal_ones_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
