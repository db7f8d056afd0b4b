#include "collector/model/sample.h"
#include "tests/unit/shared/check.h"

TEST(modifiers_and_terms_do_not_change_what_an_event_measures)
{
    const char *times[] = {"cpu-clock", "cpu-clock:u", "task-clock/period=9/", "offcpu:u"};
    for (size_t i = 0; i < COUNT_OF(times); i++) {
        struct event_type type = event_type_of(times[i]);
        assert_string_equal(type.name, times[i]);
        assert_string_equal(event_unit_name(type.unit), "nanoseconds");
        assert_true(event_is_time(type));
        assert_int_equal(type.is_wait, i == 3);
    }
}

TEST(other_events_are_counts_that_add_up)
{
    const char *counts[] = {"cycles:pp", "cpu-clocks", "cpu", "sched:offcpu", ""};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        struct event_type type = event_type_of(counts[i]);
        assert_int_equal(type.unit, EVENT_UNIT_COUNT);
        assert_int_equal(type.aggregation, EVENT_SUM);
        assert_false(event_is_time(type) || type.is_wait);
    }
}

TEST(a_named_location_needs_no_lookup)
{
    struct binary_ref turn = {CODE_JIT_FUNCTION, .name = "turn", .file = "mill.js", .line = 7};
    struct frame frame = location_initial_frame(&turn, (struct location){.offset = 12});
    assert_string_equal(frame.function, "turn");
    assert_string_equal(frame.file, "mill.js");
    assert_int_equal(frame.line, 7);

    struct binary_ref program = {CODE_ELF, {1, {9}}, "/bin/mill"};
    frame = location_initial_frame(&program, (struct location){.offset = 12});
    assert_null(frame.function);
    assert_int_equal(frame.start, 12);
}

static bool is_same_code(struct binary_ref a, struct binary_ref b)
{
    return binary_ref_key(&a).low == binary_ref_key(&b).low;
}

TEST(binaries_are_told_apart_by_id_and_functions_by_name_and_line)
{
    struct binary_ref program = {CODE_ELF, {1, {9}}, "/bin/mill"};
    assert_true(is_same_code(program, (struct binary_ref){CODE_ELF, {1, {9}}, "/opt/copy"}));
    assert_false(is_same_code(program, (struct binary_ref){CODE_ELF, {1, {8}}, "/bin/mill"}));
    assert_false(is_same_code(program, (struct binary_ref){CODE_MODULE, {1, {9}}, "/bin/mill"}));

    struct binary_ref turn = {CODE_JIT_FUNCTION, .name = "turn", .file = "mill.js", .line = 7};
    struct binary_ref next_line = turn;
    assert_true(is_same_code(turn, next_line));
    next_line.line++;
    assert_false(is_same_code(turn, next_line));
}

int main(void)
{
    return RUN_TESTS(
        cmocka_unit_test(modifiers_and_terms_do_not_change_what_an_event_measures),
        cmocka_unit_test(other_events_are_counts_that_add_up),
        cmocka_unit_test(a_named_location_needs_no_lookup),
        cmocka_unit_test(binaries_are_told_apart_by_id_and_functions_by_name_and_line));
}
