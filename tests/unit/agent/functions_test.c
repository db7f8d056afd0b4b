#include "tests/unit/agent/testing.h"

#include <malloc.h>

#include "agent/runtimes/functions.h"
#include "shared/base/clock.h"

#define LATER_NS ((uint64_t)(10 * NS_PER_S))
#define MANY 100000

static uint64_t key_of(uint64_t number)
{
    return number | UINT64_C(1) << 63;
}

static void add(struct functions *functions, uint64_t number, const char *name)
{
    struct runtime_function function = {.name = string_copy(name),
                                        .file = string_format("%200s", "mill.py")};
    for (uint32_t line = 1; line <= 20; line++)
        runtime_function_add_line(&function, 2 * line, line);
    functions_add(functions, key_of(number), &function);
    assert_null(function.name);
}

static void fill(struct functions *functions, uint64_t first)
{
    for (uint64_t number = first; number < first + MANY; number++)
        add(functions, number, "filler");
}

TEST(a_line_holds_until_the_next_position)
{
    SCOPED(runtime_function) function = {0};
    assert_int_equal(runtime_function_line(&function, 5), 0);
    runtime_function_add_line(&function, 2, 10);
    runtime_function_add_line(&function, 4, 10);
    runtime_function_add_line(&function, 6, 0);
    runtime_function_add_line(&function, 8, 12);
    runtime_function_add_line(&function, 8, 7);
    const uint32_t lines[] = {0, 0, 10, 10, 10, 10, 0, 0, 7, 7};
    for (uint32_t position = 0; position < COUNT_OF(lines); position++)
        assert_int_equal(runtime_function_line(&function, position), lines[position]);
    assert_int_equal(function.lines.count, 4);
    function.positions_are_lines = true;
    assert_int_equal(runtime_function_line(&function, 99), 99);
}

TEST(the_first_description_of_a_key_stays)
{
    SCOPED(functions) functions = {0};
    add(&functions, 1, "first");
    add(&functions, 1, "second");
    assert_string_equal(functions_find(&functions, key_of(1))->name, "first");
    assert_null(functions_find(&functions, FUNCTION_UNKNOWN));
    assert_null(functions_find(&functions, FUNCTION_TRUNCATED));
    assert_false(functions_age(&functions, LATER_NS));
}

TEST(a_function_lasts_while_it_is_used_in_each_generation)
{
    SCOPED(functions) functions = {0};
    add(&functions, 1, "used");
    add(&functions, 2, "idle");
    for (uint64_t round = 1; round <= 2; round++) {
        fill(&functions, round * MANY);
        assert_true(functions_age(&functions, round * LATER_NS));
        assert_string_equal(functions_find(&functions, key_of(1))->name, "used");
    }
    assert_null(functions_find(&functions, key_of(2)));
    assert_int_equal(functions.generation, 2);
}

TEST(a_flood_neither_breaks_the_budget_nor_drops_a_recent_function)
{
    size_t before = mallinfo2().uordblks;
    SCOPED(functions) functions = {0};
    fill(&functions, MANY);
    assert_true(functions_age(&functions, LATER_NS));
    fill(&functions, 2 * MANY);
    assert_false(functions_age(&functions, LATER_NS + NS_PER_S));
    assert_in_range(mallinfo2().uordblks - before, 0, 8 * MIB);
    assert_null(functions_find(&functions, key_of(3 * MANY - 1)));
    assert_non_null(functions_find(&functions, key_of(MANY)));

    assert_true(functions_age(&functions, 2 * LATER_NS));
    add(&functions, 3 * MANY - 1, "again");
    assert_non_null(functions_find(&functions, key_of(3 * MANY - 1)));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_line_holds_until_the_next_position),
        cmocka_unit_test(the_first_description_of_a_key_stays),
        cmocka_unit_test(a_function_lasts_while_it_is_used_in_each_generation),
        cmocka_unit_test(a_flood_neither_breaks_the_budget_nor_drops_a_recent_function),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
