#include "shared/base/memory.h"
#include "shared/options/units.h"
#include "tests/unit/shared/check.h"

struct example {
    const char *text;
    uint64_t value;
};

static void assert_blamed(const struct error *err, const char *text)
{
    assert_int_equal(err->kind, ERROR_USAGE);
    assert_contains(err->text, text);
}

TEST(durations_are_read_as_people_write_them)
{
    const struct example good[] = {
        {"500ms", 500},        {"10", 10000},      {"0", 0},
        {"1.5h", 5400000},     {"1h30m", 5400000}, {"1h 30m", 5400000},
        {"2 days", 172800000}, {"1W", 604800000},  {"1.001s", 1001},
    };
    const char *bad[] = {"",
                         "s",
                         "-1s",
                         "1x",
                         "1h30",
                         "1e3s",
                         "0x10",
                         "inf",
                         "nan",
                         "1..5s",
                         "99999999999999999999w"};
    struct error err;
    int64_t duration_ms;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(units_parse_duration(good[i].text, &duration_ms, &err));
        assert_int_equal(duration_ms, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        if (units_parse_duration(bad[i], &duration_ms, &err))
            fail_msg("'%s' was accepted", bad[i]);
        assert_blamed(&err, bad[i]);
    }
}

TEST(sizes_are_powers_of_1024)
{
    const struct example good[] = {{"4096", 4096},      {"64K", 64 * KIB},      {"7b", 7},
                                   {"10 MB", 10 * MIB}, {"1.5GiB", 1536 * MIB}, {"2t", 2048 * GIB}};
    const char *bad[] = {"", "K", "-1", "1X", "1K1", "1KK", "99999999999T"};
    struct error err;
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(units_parse_size(good[i].text, &bytes, &err));
        assert_int_equal(bytes, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(units_parse_size(bad[i], &bytes, &err));
        assert_blamed(&err, bad[i]);
    }
}

TEST(counts_are_whole_and_in_range)
{
    const struct example good[] = {{"1", 1}, {"99", 99}, {"010", 10}, {"0x10", 16}};
    const char *bad[] = {"", "0", "100", "-1", "+1", " 1", "1.0", "1k", "0x"};
    struct error err;
    uint64_t count;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(units_parse_count(good[i].text, 1, 99, &count, &err));
        assert_int_equal(count, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(units_parse_count(bad[i], 1, 99, &count, &err));
        assert_blamed(&err, "from 1 to 99");
    }
    assert_false(units_parse_count("18446744073709551616", 0, UINT64_MAX, &count, &err));
}

TEST(booleans_are_one_known_word)
{
    const struct example good[] = {{"1", 1}, {"Yes", 1}, {"TRUE", 1}, {"off", 0}, {"0", 0}};
    const char *bad[] = {"", "tru", "2", "yes on", "false no"};
    struct error err;
    bool value;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(units_parse_bool(good[i].text, &value, &err));
        assert_int_equal(value, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        if (units_parse_bool(bad[i], &value, &err))
            fail_msg("'%s' was accepted", bad[i]);
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(durations_are_read_as_people_write_them),
                     cmocka_unit_test(sizes_are_powers_of_1024),
                     cmocka_unit_test(counts_are_whole_and_in_range),
                     cmocka_unit_test(booleans_are_one_known_word));
}
