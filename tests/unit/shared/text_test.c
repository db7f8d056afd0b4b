#include <locale.h>
#include <wchar.h>

#include "shared/base/text.h"
#include "tests/unit/shared/check.h"

static void assert_stored_as(const char *bytes, size_t size, const char *expected)
{
    AUTO_FREE char *text = text_copy_utf8(bytes, size);
    assert_string_equal(text, expected);
}

TEST(only_what_is_not_utf8_is_escaped)
{
    const char *valid = "a\né€😀\xed\x9f\xbf\xf4\x8f\xbf\xbf";
    assert_stored_as(valid, strlen(valid), valid);
    assert_stored_as("", 0, "");
    assert_stored_as("a\0z", 3, "a\\x00z");
    assert_stored_as("\xc0\xaf", 2, "\\xc0\\xaf");                   /* Overlong. */
    assert_stored_as("\xe0\x9f\xbf", 3, "\\xe0\\x9f\\xbf");          /* Overlong. */
    assert_stored_as("\xed\xa0\x80", 3, "\\xed\\xa0\\x80");          /* A surrogate. */
    assert_stored_as("\xf4\x90\x80\x80", 4, "\\xf4\\x90\\x80\\x80"); /* Beyond Unicode. */
    assert_stored_as("€", 2, "\\xe2\\x82");
}

TEST(random_bytes_become_text_that_libc_decodes)
{
    assert_non_null(setlocale(LC_CTYPE, "C.UTF-8"));
    unsigned seed = 1;
    for (int round = 0; round < 20000; round++) {
        size_t size = 1 + (size_t)rand_r(&seed) % 6;
        AUTO_FREE uint8_t *bytes = memory_zeroed(size, 1);
        for (size_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)(rand_r(&seed) | (rand_r(&seed) % 4 ? 0x80 : 0));
        AUTO_FREE char *text = text_copy_utf8(bytes, size);
        assert_int_not_equal(mbstowcs(NULL, text, 0), (size_t)-1);
        assert_stored_as(text, strlen(text), text);
    }
}

TEST(printable_text_cannot_steer_a_terminal)
{
    SCOPED_BUFFER out = {0};
    text_append_printable(&out, "\x1b[2J\r\n\x7f\xc2\x9b£");
    assert_string_equal(buffer_string(&out), "\\x1b[2J\\x0d\\x0a\\x7f\\xc2\\x9b£");
}

TEST(printable_text_cannot_reorder_its_neighbours)
{
    SCOPED_BUFFER out = {0};
    text_append_printable(&out, "\u202eשלום\u202c\u2028\uffff…😀");
    assert_string_equal(buffer_string(&out),
                        "\\xe2\\x80\\xaeשלום\\xe2\\x80\\xac\\xe2\\x80\\xa8\\xef\\xbf\\xbf…😀");
}

TEST(ends_of_text_are_found)
{
    assert_string_equal(text_after("unix:/a", "unix:"), "/a");
    assert_null(text_after("un", "unix:"));
    assert_true(text_ends_with("libc.so", ".so"));
    assert_false(text_ends_with("so", ".so"));
    assert_string_equal(text_trim((char[]){" \ta b\r\n"}), "a b");
    assert_string_equal(text_trim((char[]){"  "}), "");
    assert_string_equal(text_basename("/usr/lib/libc.so"), "libc.so");
    assert_string_equal(text_basename("[vdso]"), "[vdso]");
}

TEST(hex_comes_back_unless_malformed_or_too_long)
{
    uint8_t bytes[3];
    char hex[7];
    assert_int_equal(text_from_hex("00Ff7a", bytes, sizeof bytes), 3);
    text_to_hex(bytes, sizeof bytes, hex);
    assert_string_equal(hex, "00ff7a");
    const char *bad[] = {"abc", "0x12", "12 ", "00112233"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_int_equal(text_from_hex(bad[i], bytes, sizeof bytes), 0);
}

static const char *guess_for(const char *word)
{
    struct text_guess guess = {.word = word};
    const char *candidates[] = {"listen", "label", "collector", "cgroup"};
    for (size_t i = 0; i < COUNT_OF(candidates); i++)
        text_guess_consider(&guess, candidates[i]);
    return guess.best;
}

TEST(the_nearest_word_is_guessed_if_it_is_near)
{
    assert_string_equal(guess_for("Colector"), "collector");
    assert_string_equal(guess_for("lable"), "label");
    assert_null(guess_for("frequency"));
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(only_what_is_not_utf8_is_escaped),
                     cmocka_unit_test(random_bytes_become_text_that_libc_decodes),
                     cmocka_unit_test(printable_text_cannot_steer_a_terminal),
                     cmocka_unit_test(printable_text_cannot_reorder_its_neighbours),
                     cmocka_unit_test(ends_of_text_are_found),
                     cmocka_unit_test(hex_comes_back_unless_malformed_or_too_long),
                     cmocka_unit_test(the_nearest_word_is_guessed_if_it_is_near));
}
