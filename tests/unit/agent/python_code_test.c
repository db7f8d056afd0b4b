#include "tests/unit/agent/testing.h"

#include "agent/runtimes/python/code.h"
#include "agent/runtimes/python/layout.h"

/* The tables of 3.9 and 3.10 for one function that starts at line 1, and the lines that
 * dis.findlinestarts gives for it. */
static const uint8_t steps[] = {0, 1, 6, 127, 0, 74, 2, 1, 2, 255};
static const uint8_t ranges[] = {6, 1, 0, 127, 2, 74, 2, 1, 4, 255};
static const uint32_t lines[] = {2, 2, 2, 203, 204, 203, 203};

static bool decode(unsigned minor, struct cursor name, unsigned width, struct cursor table,
                   size_t table_bytes, struct runtime_function *out)
{
    struct function_parts parts = {.numbers = {[PYTHON_NUMBER_FIRST_LINE] = 1,
                                               [PYTHON_NUMBER_NAME_WIDTH] = width,
                                               [PYTHON_NUMBER_MINOR] = minor},
                                   .sizes[PYTHON_TEXT_LINES] = (uint32_t)table_bytes};
    struct cursor texts[WALK_TEXTS] = {[PYTHON_TEXT_NAME] = name, [PYTHON_TEXT_LINES] = table};
    return python_decode(&parts, texts, out);
}

/* A table that was cut may lose lines, but never gives a wrong one. */
static void check_table(unsigned minor, const uint8_t *table, size_t size)
{
    for (size_t copied = 0; copied <= size; copied++) {
        SCOPED(runtime_function) function = {0};
        assert_true(
            decode(minor, cursor_over("f", 1), 1, cursor_over(table, copied), size, &function));
        for (uint32_t i = 0; i < COUNT_OF(lines); i++) {
            uint32_t line = runtime_function_line(&function, 2 * i);
            if (line || copied == size)
                assert_int_equal(line, lines[i]);
        }
    }
}

static void the_older_line_tables_are_decoded(void **state)
{
    (void)state;
    check_table(9, steps, sizeof steps);
    check_table(10, ranges, sizeof ranges);
}

static void a_name_becomes_utf_8_with_escaped_bytes_restored(void **state)
{
    (void)state;
    const uint32_t name[] = {'a', 0xe9, 0x7c89, 0x1f33e, 0xdcff, 0xd800, 0, 0x110000};
    SCOPED(runtime_function) function = {0};
    assert_true(decode(11, cursor_over(name, sizeof name), 4, (struct cursor){0}, 0, &function));
    assert_string_equal(function.name, "aé粉🌾\xff\ufffd\ufffd\ufffd");
    assert_null(function.file);
}

static void a_name_of_an_impossible_width_is_refused(void **state)
{
    (void)state;
    for (unsigned width = 0; width < 8; width++) {
        SCOPED(runtime_function) function = {0};
        assert_int_equal(
            decode(11, cursor_over("abcdefgh", 8), width, (struct cursor){0}, 0, &function),
            width == 1 || width == 2 || width == 4);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_older_line_tables_are_decoded),
        cmocka_unit_test(a_name_becomes_utf_8_with_escaped_bytes_restored),
        cmocka_unit_test(a_name_of_an_impossible_width_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
