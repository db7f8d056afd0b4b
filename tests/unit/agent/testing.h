/* Includes cmocka, and defines the helpers that the agent's unit tests share. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "shared/base/buffer.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
/* Lists a test that runs between the set_up and tear_down functions of its file. */
#define FIXTURE_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

/* Returns the next number of a repeatable random sequence (SplitMix64). */
static inline uint64_t next_random(uint64_t *seed)
{
    uint64_t value = *seed += 0x9e3779b97f4a7c15;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
}

#define APPEND_WORDS(buffer, ...) \
    buffer_append(buffer, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))
