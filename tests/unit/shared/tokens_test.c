#include "shared/net/tokens.h"

#include <sys/mman.h>

#include "shared/base/files.h"
#include "tests/unit/shared/check.h"

/* The path is valid until the next call. */
static const char *save(const char *bytes, size_t size)
{
    static int fd = -1;
    static char path[32];
    file_close(&fd);
    fd = memfd_create("tokens", 0);
    assert_true(file_write_all(fd, bytes, size));
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}

static const char *save_text(const char *text)
{
    return save(text, strlen(text));
}

static enum role role_of(const struct tokens *tokens, const char *secret)
{
    struct token_digest digest = token_digest(secret);
    const struct token *token = tokens_find(tokens, &digest);
    return token ? token->role : ROLE_NONE;
}

static void reads_lists_as_people_save_them(void **state)
{
    (void)state;
    static const char *const texts[] = {
        "a agent s3cret\nb read Other#1\n",
        "\ufeffa agent s3cret\r\nb read Other#1",
        "# fleet\r\r  a\tAGENT  s3cret \rb Read Other#1 # until May\r",
        "a\u00a0agent\u00a0s3cret\u200b\n\ufeffb read \"Other#1\"\n",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        SCOPED(tokens) tokens = {0};
        struct error err;
        assert_true(tokens_load(&tokens, save_text(texts[i]), &err));
        assert_int_equal(role_of(&tokens, "s3cret"), ROLE_AGENT);
        assert_int_equal(role_of(&tokens, "Other#1"), ROLE_READ);
        assert_int_equal(role_of(&tokens, "other#1"), ROLE_NONE);
        assert_int_equal(role_of(&tokens, "s3cre"), ROLE_NONE);
    }
}

static void names_the_bad_line_without_quoting_it(void **state)
{
    (void)state;
    static const char *const lines[] = {"s3cret", "b s3cret read", "b read s3cret more",
                                        "b read \u201cs3cret\u201d", "b admin first"};
    SCOPED(tokens) tokens = {0};
    struct error err;
    assert_true(tokens_load(&tokens, save_text("old read old"), &err));
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        AUTO_FREE char *text = string_format("a agent first\r\n\r\n%s\r\n", lines[i]);
        assert_false(tokens_load(&tokens, save_text(text), &err));
        assert_non_null(strstr(err.text, "line 3:"));
        assert_null(strstr(err.text, "s3cret"));
    }
    assert_false(tokens_load(&tokens, save("\n\n\0", 3), &err));
    assert_non_null(strstr(err.text, "line 3:"));
    assert_int_equal(role_of(&tokens, "old"), ROLE_READ);
    assert_int_equal(role_of(&tokens, "first"), ROLE_NONE);
}

static void a_token_file_holds_exactly_one(void **state)
{
    (void)state;
    static const char *const good[] = {"s3cret", "\ufeff s3cret \r\n\r\n", "#\nweb agent s3cret\n"};
    static const char *const bad[] = {"", "# none\n", "one two", "one\ntwo\n"};
    struct error err;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        AUTO_FREE char *token = token_file_read(save_text(good[i]), &err);
        assert_string_equal(token, "s3cret");
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_null(token_file_read(save_text(bad[i]), &err));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_lists_as_people_save_them),
        cmocka_unit_test(names_the_bad_line_without_quoting_it),
        cmocka_unit_test(a_token_file_holds_exactly_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
