/* Includes cmocka after the headers that it needs, and defines shorthand for tests. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

#define RUN_TESTS(...)                                   \
    ({                                                   \
        const struct CMUnitTest tests[] = {__VA_ARGS__}; \
        cmocka_run_group_tests(tests, NULL, NULL);       \
    })

#define assert_contains(text, part)                        \
    do {                                                   \
        if (!strstr(text, part))                           \
            fail_msg("\"%s\" lacks \"%s\"", (text), part); \
    } while (0)
