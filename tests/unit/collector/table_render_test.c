#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/table/render.h"

static char *render(const struct table *table, enum render_format format, size_t width, int parts)
{
    char *text = NULL;
    size_t size;
    SCOPED(renderer) renderer = {open_memstream(&text, &size), format, width};
    for (int i = 1; i < parts; i++)
        render_part(&renderer, table);
    render_table(&renderer, table);
    fclose(renderer.out);
    return text;
}

/* Renders a table whose one row holds a percentage, a hidden number and the text, `parts` times
 * over. If the text is NULL, the table has no rows. */
static void assert_rendered(enum render_format format, size_t width, int parts,
                            enum column_style style, const char *text, const char *expected)
{
    SCOPED(table) table = {0};
    table_add_column(&table, "percent", "share", COLUMN_PERCENT);
    table_add_column(&table, "weight", NULL, COLUMN_PLAIN);
    table_add_column(&table, "name", "name", style);
    if (text) {
        table_add_real(&table, 12.5);
        table_add_integer(&table, -7);
        table_add_text(&table, text);
    }
    AUTO_FREE char *actual = render(&table, format, width, parts);
    assert_string_equal(actual, expected);
}

static void a_result_in_parts_has_one_heading(void **state)
{
    (void)state;
    assert_rendered(RENDER_TABLE, 0, 2, COLUMN_PLAIN, "f", " share  name\n12.50%  f\n12.50%  f\n");
    assert_rendered(RENDER_CSV, 0, 2, COLUMN_PLAIN, "f",
                    "percent,weight,name\n12.5,-7,f\n12.5,-7,f\n");
    assert_rendered(RENDER_JSON, 0, 2, COLUMN_PLAIN, "f",
                    "[{\"percent\": 12.5, \"weight\": -7, \"name\": \"f\"},\n"
                    " {\"percent\": 12.5, \"weight\": -7, \"name\": \"f\"}]\n");
}

static void an_empty_table_is_valid_csv_and_json(void **state)
{
    (void)state;
    assert_rendered(RENDER_TABLE, 0, 1, COLUMN_PLAIN, NULL, "");
    assert_rendered(RENDER_CSV, 0, 1, COLUMN_PLAIN, NULL, "percent,weight,name\n");
    assert_rendered(RENDER_JSON, 0, 1, COLUMN_PLAIN, NULL, "[]\n");
}

static void csv_quotes_text_and_escapes_formulas(void **state)
{
    (void)state;
    assert_rendered(RENDER_CSV, 0, 1, COLUMN_PLAIN, "@a,\"b\"",
                    "percent,weight,name\n12.5,-7,\"'@a,\"\"b\"\"\"\n");
}

static void a_table_escapes_control_characters_and_invalid_bytes(void **state)
{
    (void)state;
    assert_rendered(RENDER_TABLE, 0, 1, COLUMN_PLAIN, "\033\n\xff",
                    " share  name\n12.50%  \\x1b\\x0a\\xff\n");
}

static void a_terminal_gets_the_start_of_a_name_and_the_end_of_a_stack(void **state)
{
    (void)state;
    assert_rendered(RENDER_TABLE, 38, 1, COLUMN_PLAIN, "a_very_long_name_that_goes_on_and_on",
                    " share  name\n12.50%  a_very_long_name_that_goes_...\n");
    assert_rendered(RENDER_TABLE, 38, 1, COLUMN_PATH, "/a/very/long/path/that/goes/on/to/file.c",
                    " share  name\n12.50%  ...path/that/goes/on/to/file.c\n");
    assert_rendered(
        RENDER_TABLE, 38, 1, COLUMN_STACK,
        "outermost_function_of_all;the_second_function_down;the_third_function_down;"
        "the_fourth_function_down;the_fifth_function_down;leaf",
        " share  name\n12.50%  ...;the_second_function_down;\n        the_third_function_down;\n"
        "        the_fourth_function_down;\n        the_fifth_function_down;leaf\n");
}

static void the_table_shape_lists_each_result_with_its_columns(void **state)
{
    (void)state;
    SCOPED(table) table = {0};
    table_add_column(&table, "2", NULL, COLUMN_PLAIN);
    table_add_column(&table, "2", NULL, COLUMN_LIST);
    table_add_null(&table);
    table_add_text(&table, "[1]");
    AUTO_FREE char *text = NULL;
    size_t size;
    SCOPED(renderer) renderer = {open_memstream(&text, &size), RENDER_JSON, .shape = SHAPE_TABLE};
    render_part(&renderer, &table);
    render_table(&renderer, &table);
    table_clear_rows(&table);
    render_table(&renderer, &table);
    render_finish(&renderer);
    fclose(renderer.out);
    assert_string_equal(text, "[{\"columns\": [\"2\", \"2\"], \"rows\": [\n"
                              "  [null, [1]],\n  [null, [1]]]},\n"
                              " {\"columns\": [\"2\", \"2\"], \"rows\": []}]\n");
}

static void zero_has_no_sign(void **state)
{
    (void)state;
    SCOPED(table) table = {0};
    table_add_column(&table, "a", "a", COLUMN_PERCENT);
    table_add_column(&table, "b", "b", COLUMN_DECIMAL);
    table_add_column(&table, "c", "c", COLUMN_PLAIN);
    static const double values[] = {-0.004, -0.0004, -0.0, -0.006, -0.0006, -1};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        table_add_real(&table, values[i]);
    AUTO_FREE char *aligned = render(&table, RENDER_TABLE, 0, 1);
    assert_string_equal(aligned, "     a       b   c\n 0.00%   0.000   0\n-0.01%  -0.001  -1\n");
    AUTO_FREE char *csv = render(&table, RENDER_CSV, 0, 1);
    assert_string_equal(csv, "a,b,c\n-0.004,-0.0004,0.0\n-0.006,-0.0006,-1.0\n");
}

static void a_terminal_keeps_the_method_of_a_long_name(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"std::operator< <char, std::char_traits<char>, std::allocator<char> >",
         "std::operator< <>"},
        {"std::operator<< <std::char_traits<char>, std::allocator<char> >", "std::operator<< <>"},
        {"std::operator<<char, std::char_traits<char>, std::allocator<char> >", "std::operator<<>"},
        {"std::operator==<char, std::char_traits<char>, std::allocator<char> >",
         "std::operator==<>"},
        {"ns::Visitor<int>::operator()<std::pair<ns::Key, ns::Value> >",
         "ns::Visitor<>::operator()<>"},
        {"ns::Call<&ns::Key::operator>, std::allocator<char> >::run", "ns::Call<>::run"},
        {"ns::Choose<(1>2), std::allocator<char>, (3<4)>::run", "ns::Choose<>::run"},
        {"ns::Server::start(ns::Options const&, ns::Log*)::{lambda(ns::Job)#1}::run",
         "...start()::{lambda()#1}::run"},
        {"(anonymous namespace)::ConnectionPool::operator std::string", "...operator std::string"},
        {"<alloc::vec::Vec<T, A> as core::ops::drop::Drop>::drop", "...drop"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        SCOPED(table) table = {0};
        table_add_column(&table, "user_leaf", "f", COLUMN_PLAIN);
        table_add_text(&table, cases[i][0]);
        AUTO_FREE char *actual = render(&table, RENDER_TABLE, 30, 1);
        AUTO_FREE char *expected = string_format("f\n%s\n", cases[i][1]);
        assert_string_equal(actual, expected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_result_in_parts_has_one_heading),
        cmocka_unit_test(an_empty_table_is_valid_csv_and_json),
        cmocka_unit_test(csv_quotes_text_and_escapes_formulas),
        cmocka_unit_test(a_table_escapes_control_characters_and_invalid_bytes),
        cmocka_unit_test(a_terminal_gets_the_start_of_a_name_and_the_end_of_a_stack),
        cmocka_unit_test(the_table_shape_lists_each_result_with_its_columns),
        cmocka_unit_test(zero_has_no_sign),
        cmocka_unit_test(a_terminal_keeps_the_method_of_a_long_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
