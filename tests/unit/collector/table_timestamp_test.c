#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <time.h>

#include "collector/table/timestamp.h"
#include "shared/base/memory.h"

enum {
    NOW = 1700000000,
    MAY_FIRST_UTC = 1714521600, /* 2024-05-01T00:00:00Z. */
    HOUR = 3600,
};

static int64_t parse(const char *text)
{
    int64_t unix_s = 0;
    struct error err;
    if (!timestamp_parse(text, NOW, &unix_s, &err))
        fail_msg("%s", err.text);
    return unix_s;
}

static void ages_count_back_from_now(void **state)
{
    (void)state;
    assert_int_equal(parse("now"), NOW);
    assert_int_equal(parse("15m"), NOW - 900);
    assert_int_equal(parse("1h30m"), NOW - 5400);
}

static void a_bare_number_is_unix_seconds(void **state)
{
    (void)state;
    assert_int_equal(parse("0"), 0);
    assert_int_equal(parse("1714521600.75"), MAY_FIRST_UTC);
}

static void an_explicit_zone_overrides_local_time(void **state)
{
    (void)state;
    assert_int_equal(parse("2024-05-01T00:00:00Z"), MAY_FIRST_UTC);
    assert_int_equal(parse("2024-05-01t00:00:07.123z"), MAY_FIRST_UTC + 7);
    assert_int_equal(parse("2024-05-01T05:30+05:30"), MAY_FIRST_UTC);
    assert_int_equal(parse("2024-05-01 00:00:00 -0800"), MAY_FIRST_UTC + 8 * HOUR);
}

static void without_a_zone_time_is_local_in_summer_and_winter(void **state)
{
    (void)state;
    assert_int_equal(parse("2024-05-01"), MAY_FIRST_UTC - 2 * HOUR);
    assert_int_equal(parse("2024-05-01 02:00"), MAY_FIRST_UTC);
    assert_int_equal(parse("2023-11-14T23:13:20"), NOW);
    assert_string_equal(TIMESTAMP_TEXT(NOW), "2023-11-14T23:13:20");
}

static void an_invalid_time_is_a_usage_error(void **state)
{
    (void)state;
    static const char *const texts[] = {
        "",           "soon",        "2024-02-30",       "2024-13-01",
        "2024-05",    "2024-05-01T", "2024-05-01T25:00", "2024-05-01T10:00:00 and more",
        "15 parsecs", "-5",          "1714521600000",    "99999999999999999999999",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        int64_t unix_s;
        struct error err;
        if (timestamp_parse(texts[i], NOW, &unix_s, &err))
            fail_msg("accepted '%s'", texts[i]);
        assert_int_equal(err.kind, ERROR_USAGE);
    }
}

int main(void)
{
    setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3", 1);
    tzset();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ages_count_back_from_now),
        cmocka_unit_test(a_bare_number_is_unix_seconds),
        cmocka_unit_test(an_explicit_zone_overrides_local_time),
        cmocka_unit_test(without_a_zone_time_is_local_in_summer_and_winter),
        cmocka_unit_test(an_invalid_time_is_a_usage_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
