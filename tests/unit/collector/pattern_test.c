#include "collector/profile/pattern.h"

#include <locale.h>
#include <regex.h>

#include "collector/profile/pattern_syntax.h"
#include "shared/base/text.h"
#include "tests/unit/shared/check.h"

enum {
    ROUNDS = 2000,
    NAMES_PER_PATTERN = 12,
};

static uint64_t random_state = 1;

static size_t below(size_t limit)
{
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 33) % limit;
}

#define PICK(choices) (choices)[below(COUNT_OF(choices))]

/* Returns a name as it is stored, with \xNN for each byte that is not UTF-8. */
static char *random_name(void)
{
    static const char *const pieces[] = {
        "a", "a", "a", "b", "b",  "c", "d", "A",  "_", "1", " ", "-",      "]",  "[",    "+",   ")",
        "}", ":", ".", "^", "\\", "é", "É", "日", "€", "٣", "ि", "\u2003", "\t", "\xff", "\xc3"};
    size_t choices = below(2) ? COUNT_OF(pieces) : 6;
    SCOPED_BUFFER name = {0};
    for (size_t count = below(7); count > 0; count--)
        buffer_append_string(&name, pieces[below(choices)]);
    return text_copy_utf8(buffer_string(&name), name.size);
}

static void assert_same(const char *text, const regex_t *reference, int name_count)
{
    struct error err;
    struct pattern *pattern = pattern_create(text, &err);
    if (!pattern)
        fail_msg("%s", err.text);
    for (int i = 0; i < name_count; i++) {
        AUTO_FREE char *name = random_name();
        bool expected = regexec(reference, name, 0, NULL, 0) == 0 || strstr(name, text);
        if (pattern_matches(pattern, name) != expected)
            fail_msg("'%s' on '%s' differs from regexec, which gives %d", text, name, expected);
    }
    assert_true(pattern_check(pattern, &err));
    pattern_destroy(pattern);
}

/* Returns whether regcomp takes the pattern. */
static bool compare_with_regcomp(const char *text)
{
    regex_t reference;
    if (regcomp(&reference, text, REG_EXTENDED | REG_NOSUB) != 0)
        return false;
    assert_same(text, &reference, NAMES_PER_PATTERN);
    /* The added alternative never matches, but takes so many steps to fail that the one-pass
     * matcher must decide. Its group would change the numbers of back references. */
    AUTO_FREE char *slow = string_format("(.?|.?|.?){9}\x01[^\x01]|%s", text);
    if (!strstr(text, "\\1") && !strstr(text, "\\2"))
        assert_same(slow, &reference, NAMES_PER_PATTERN / 4);
    regfree(&reference);
    return true;
}

/* Tests strings of random tokens. Only some of them are patterns, and the rest must be refused. */
static void compare_strings_of(const char *prefix, const char *const *tokens, size_t token_count,
                               const char *suffix)
{
    int valid = 0;
    for (int round = 0; round < ROUNDS; round++) {
        SCOPED_BUFFER text = {0};
        buffer_append_string(&text, prefix);
        for (size_t count = 1 + below(6); count > 0; count--)
            buffer_append_string(&text, tokens[below(token_count)]);
        buffer_append_string(&text, suffix);
        struct error err;
        SCOPED(translation) translation = {0};
        if (compare_with_regcomp(buffer_string(&text)))
            valid++;
        else if (pattern_translate(buffer_string(&text), &translation, &err))
            fail_msg("regcomp refuses '%s'", buffer_string(&text));
    }
    assert_in_range(valid, ROUNDS / 10, ROUNDS - 1);
}

TEST(operators_mean_what_they_do_to_regcomp)
{
    static const char *const tokens[] = {
        "a",     "a",   "b",    "b",      "c",   ".",     "é",   "日",   "(",    "(",    ")",
        ")",     "()",  "(a|)", "(ab|a)", "|",   "*",     "+",   "?",    "{2}",  "{,2}", "{1,}",
        "{1,2}", "{0}", "{,}",  "{",      "}",   "{2,1}", "]",   "\\a",  "\\w",  "\\W",  "\\s",
        "\\S",   "\\.", "\\+",  "\\\\",   "\\(", "\\A",   "\\Q", "[ab]", "[^a]", " "};
    compare_strings_of("", tokens, COUNT_OF(tokens), "");
    compare_strings_of("^(", tokens, COUNT_OF(tokens), ")$");
}

/* Groups are left out, because glibc loses the anchors in a group that it copies for a count. */
TEST(anchors_mean_what_they_do_to_regcomp)
{
    static const char *const tokens[] = {"^",   "$", "\\<", "\\>", "\\b", "\\B", "\\`",
                                         "\\'", "a", "b",   "é",   "\\w", "\\W", ".",
                                         "|",   "?", "+",   " ",   "_"};
    compare_strings_of("", tokens, COUNT_OF(tokens), "");
}

TEST(brackets_mean_what_they_do_to_regcomp)
{
    static const char *const tokens[] = {
        "a",         "c",          "a-c",       "-",         "^",         "]",         "[",
        "\\",        "\\w",        "\\]",       ":",         ".",         "+",         "[.-.]",
        "[.].]",     "[=a=]",      "[.ab.]",    "[:alpha:]", "[:alnum:]", "[:upper:]", "[:lower:]",
        "[:digit:]", "[:xdigit:]", "[:punct:]", "[:space:]", "[:blank:]", "[:print:]", "[:graph:]",
        "[:cntrl:]", "[:word:]",   "aéa",       "a€a"};
    compare_strings_of("[", tokens, COUNT_OF(tokens), "]");
    compare_strings_of("^[^", tokens, COUNT_OF(tokens), "]+$");
}

TEST(back_references_mean_what_they_do_to_regcomp)
{
    static const char *const groups[] = {"(a)", "(.)", "(a|b)", "(\\w)", "(..)", "(a+)", "(é|b)"};
    static const char *const gaps[] = {"", "", "b", ".", ".*", "c?"};
    static const char *const references[] = {"\\1", "\\2", "\\1\\2", "\\11", "\\2$", "\\1+"};
    for (int round = 0; round < ROUNDS / 10; round++) {
        const char *first = PICK(groups), *second = PICK(groups), *gap = PICK(gaps);
        AUTO_FREE char *text = string_format("%s%s%s%s", first, second, gap, PICK(references));
        assert_true(compare_with_regcomp(text));
    }
}

static bool matches(const char *text, const char *name)
{
    struct error err;
    struct pattern *pattern = pattern_create(text, &err);
    assert_non_null(pattern);
    bool result = pattern_matches(pattern, name);
    assert_true(pattern_check(pattern, &err));
    pattern_destroy(pattern);
    return result;
}

static char *repeat(const char *piece, size_t count, const char *end)
{
    struct buffer text = {0};
    while (count-- > 0)
        buffer_append_string(&text, piece);
    buffer_append_string(&text, end);
    return buffer_take_string(&text);
}

TEST(what_pcre2_would_read_otherwise_keeps_its_meaning)
{
    assert_true(matches("^operator++r$", "operatorrr"));
    assert_true(matches("^ba+?$", "b"));
    assert_true(matches("^a{,3}$", "aa"));
    assert_true(matches("^[\\d]+$", "\\d"));
    assert_true(matches("a.b", "a\nb"));
    assert_false(matches("a$", "a\n"));
    assert_true(matches("", "anything"));
}

TEST(a_name_matches_its_own_text)
{
    static const char *const names[] = {"Cache::operator[]",
                                        "Big::operator+=",
                                        "net/http.(*conn).serve",
                                        "main.Sum[go.shape.*github.com/go-chi/chi.Mux]",
                                        "run(int)::{lambda(char*)#1}::operator()",
                                        "(anonymous namespace)::parse",
                                        "mill::turn::{{closure}}",
                                        "Shop.lambda$main$0",
                                        "App\\Shop::run"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        for (size_t other = 0; other < COUNT_OF(names); other++)
            assert_int_equal(matches(names[i], names[other]), i == other);
    assert_true(matches("^Cache::operator[]$|malloc", "Cache::operator[]"));
    assert_true(matches("^Cache::operator[]$|malloc", "malloc"));
    assert_false(matches("compress", "Compress"));
}

TEST(backslash_d_is_a_digit_and_still_the_letter)
{
    assert_true(matches("new_in_v\\d", "new_in_v2"));
    assert_false(matches("new_in_v\\d", "new_in_vx"));
    assert_true(matches("^rea\\d$", "read"));
    assert_false(matches("v\\D", "v2"));
}

TEST(a_byte_that_is_not_utf8_matches_its_stored_form)
{
    assert_true(matches("^f\xff$", "f\\xff"));
    assert_true(matches("^f\xff+$", "f\xff\xff"));
    assert_false(matches("f\xff", "f\xfe"));
}

TEST(patterns_that_backtrack_without_end_are_still_matched)
{
    AUTO_FREE char *name = repeat("a", 3000, "cb");
    assert_false(matches("^(a*)*b", name));
    assert_false(matches("([a-z]+)+[xyz]", name));
    assert_false(matches("(a|aa)+\\>", name));
    assert_true(matches("(.*a){8}b|c", name));
    assert_true(matches("^a{1,32767}c", name));
    assert_false(matches("^(a|b){1,1000}$", name));
}

TEST(a_long_list_of_names_is_matched)
{
    SCOPED_BUFFER text = {0};
    for (int i = 0; i < 1500; i++)
        buffer_printf(&text, "%sfunction_%d$", i ? "|" : "", i);
    assert_true(matches(buffer_string(&text), "my_function_1499"));
    assert_false(matches(buffer_string(&text), "my_function_1500"));
}

static void assert_refused(const char *text, const char *cause)
{
    struct error err;
    assert_null(pattern_create(text, &err));
    assert_int_equal(err.kind, ERROR_USAGE);
    assert_contains(err.text, cause);
}

TEST(huge_patterns_are_refused_with_the_cause)
{
    AUTO_FREE char *closing = repeat(")", 20000, "");
    AUTO_FREE char *nested = repeat("(", 20000, closing);
    assert_refused(nested, "nested over 250 deep");
    AUTO_FREE char *stars = repeat("*", 20000, "");
    AUTO_FREE char *starred = repeat("a", 1, stars);
    assert_refused(starred, "repetitions in a row");
    AUTO_FREE char *endless = repeat("a", 100000, "");
    assert_refused(endless, "at most 64 KiB");
    assert_refused("((a{1,1000}){1,1000}){1,1000}", "too complex");
    assert_refused("a{99999999999}", "above 32767");
}

TEST(a_match_that_hits_a_limit_is_an_error)
{
    struct error err;
    struct pattern *pattern = pattern_create("^(a*)*(a*)*\\1\\2b", &err);
    AUTO_FREE char *name = repeat("a", 100, "cb");
    assert_false(pattern_matches(pattern, name));
    assert_false(pattern_check(pattern, &err));
    assert_contains(err.text, "exceeds the limit");
    pattern_destroy(pattern);
}

int main(void)
{
    setlocale(LC_CTYPE, "C.UTF-8");
    return RUN_TESTS(cmocka_unit_test(operators_mean_what_they_do_to_regcomp),
                     cmocka_unit_test(anchors_mean_what_they_do_to_regcomp),
                     cmocka_unit_test(brackets_mean_what_they_do_to_regcomp),
                     cmocka_unit_test(back_references_mean_what_they_do_to_regcomp),
                     cmocka_unit_test(what_pcre2_would_read_otherwise_keeps_its_meaning),
                     cmocka_unit_test(a_name_matches_its_own_text),
                     cmocka_unit_test(backslash_d_is_a_digit_and_still_the_letter),
                     cmocka_unit_test(a_byte_that_is_not_utf8_matches_its_stored_form),
                     cmocka_unit_test(patterns_that_backtrack_without_end_are_still_matched),
                     cmocka_unit_test(a_long_list_of_names_is_matched),
                     cmocka_unit_test(huge_patterns_are_refused_with_the_cause),
                     cmocka_unit_test(a_match_that_hits_a_limit_is_an_error));
}
