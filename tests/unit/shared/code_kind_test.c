#include "shared/wire/code_kind.h"

#include "shared/base/memory.h"
#include "tests/unit/shared/check.h"

/* Release 1 wrote these lists into its views by hand, without the kinds of runtimes. */
TEST(sql_gets_the_kinds_that_have_a_trait)
{
    AUTO_FREE char *sql = code_kind_expand_sql("{CODE_IN_KERNEL} {CODE_IS_JIT} {CODE_HAS_BUILD_ID} "
                                               "{CODE_IS_NAMED} {CODE_HAS_ID}");
    assert_string_equal(sql, "(1, 2, 5, 7) (3, 4) (0, 1, 2) (4, 5, 8, 9, 10, 11, 12) (0, 1, 2, 3)");
}

TEST(other_braces_in_sql_stay)
{
    AUTO_FREE char *sql = code_kind_expand_sql("labels = '{}' OR x = '{CODE_' || '{'");
    assert_string_equal(sql, "labels = '{}' OR x = '{CODE_' || '{'");
}

TEST(a_kind_from_a_later_release_is_unknown_user_code)
{
    assert_string_equal(code_kind_module(CODE_KIND_COUNT + 100), "[unknown]");
    assert_int_equal(code_kind_category(CODE_KIND_COUNT + 100), FRAME_USER);
    assert_false(code_kind_has(CODE_KIND_COUNT + 100, CODE_HAS_ID));
}

TEST(every_kind_has_consistent_traits)
{
    for (enum code_kind kind = 0; kind < CODE_KIND_COUNT; kind++) {
        bool has_id = code_kind_has(kind, CODE_HAS_ID);
        assert_true(has_id || code_kind_module(kind));
        assert_true(has_id || !code_kind_has(kind, CODE_HAS_BUILD_ID));
        assert_true(has_id || !code_kind_has(kind, CODE_TAKES_SYMBOL_LIST));
        assert_false(has_id && code_kind_has(kind, CODE_IS_NAMED));
    }
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(sql_gets_the_kinds_that_have_a_trait),
                     cmocka_unit_test(other_braces_in_sql_stay),
                     cmocka_unit_test(a_kind_from_a_later_release_is_unknown_user_code),
                     cmocka_unit_test(every_kind_has_consistent_traits));
}
