#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/binaries/catalog/entry.h"

enum {
    STRIPPED = FILE_HAS_CODE,
    DEBUG = FILE_HAS_SYMBOLS | FILE_HAS_DWARF,
    FULL = STRIPPED | DEBUG,
};

static bool replaces(enum file_role role, unsigned features, enum file_source source,
                     unsigned held_features, enum file_source held_source)
{
    struct binary_record record = {0};
    record.files[role] =
        (struct binary_file){.sha256 = "old", .features = held_features, .source = held_source};
    struct binary_file file = {.sha256 = "new", .features = features, .source = source};
    return binary_record_prefers(&record, role, &file);
}

static void dwarf_beats_trust_for_names(void **state)
{
    (void)state;
    assert_false(
        replaces(FILE_ROLE_NAMES, STRIPPED, FILE_SOURCE_OPERATOR, FULL, FILE_SOURCE_AGENT));
    assert_true(replaces(FILE_ROLE_NAMES, FULL, FILE_SOURCE_AGENT, STRIPPED, FILE_SOURCE_OPERATOR));
    assert_true(replaces(FILE_ROLE_NAMES, DEBUG, FILE_SOURCE_DEBUGINFOD, FULL, FILE_SOURCE_AGENT));
}

static void trust_decides_among_files_with_code(void **state)
{
    (void)state;
    assert_true(replaces(FILE_ROLE_CODE, STRIPPED, FILE_SOURCE_DEBUG_DIR, FULL, FILE_SOURCE_AGENT));
    assert_false(
        replaces(FILE_ROLE_CODE, DEBUG, FILE_SOURCE_OPERATOR, STRIPPED, FILE_SOURCE_AGENT));
}

static void only_an_operator_wins_a_tie(void **state)
{
    (void)state;
    assert_true(
        replaces(FILE_ROLE_NAMES, DEBUG, FILE_SOURCE_OPERATOR, DEBUG, FILE_SOURCE_OPERATOR));
    assert_false(replaces(FILE_ROLE_NAMES, DEBUG, FILE_SOURCE_AGENT, DEBUG, FILE_SOURCE_AGENT));
}

static void text_is_cut_between_characters(void **state)
{
    (void)state;
    char out[4];
    binary_record_copy_text(out, sizeof out, "ab\xc3\xa9");
    assert_string_equal(out, "ab");
}

static void companions_are_taken_once_in_any_order(void **state)
{
    (void)state;
    SCOPED(companion_set) set = {0};
    for (uint8_t i = 0; i < 10; i++)
        assert_int_equal(companion_set_add(&set, &(struct companion){.id = {1, {i % 5}}}), i < 5);
    for (uint8_t i = 0; i < 10; i++) {
        struct binary_id id = {1, {i * 3 % 5}};
        struct companion taken;
        assert_int_equal(companion_set_take(&set, &id, &taken), i < 5);
        assert_true(i >= 5 || binary_id_equal(&taken.id, &id));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dwarf_beats_trust_for_names),
        cmocka_unit_test(trust_decides_among_files_with_code),
        cmocka_unit_test(only_an_operator_wins_a_tie),
        cmocka_unit_test(text_is_cut_between_characters),
        cmocka_unit_test(companions_are_taken_once_in_any_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
