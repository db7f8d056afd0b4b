#include <sys/mman.h>

#include "shared/base/files.h"
#include "shared/options/options.h"
#include "tests/unit/shared/check.h"

static const struct option_spec specs[] = {
    {"host", "NAME", "a name"},
    {"frequency", "HZ", "a count", 'F'},
    {"label", "KEY=VALUE", "a list", .repeats = true},
    {"no-upload", NULL, "a switch"},
    {0},
};
static const struct options_syntax syntax = {
    .program = "farstack-agent", .groups = {specs}, .is_daemon = true, .takes_command = true};

static struct error err;

#define PARSE(options, ...) parse(options, (char *[]){"farstack-agent", __VA_ARGS__, NULL})

static bool parse(struct options *options, char **argv)
{
    int argc = 0;
    while (argv[argc])
        argc++;
    return options_parse(options, &syntax, argc, argv, &err);
}

static bool parse_with_file(struct options *options, const char *content, char *flag)
{
    AUTO_CLOSE fd = memfd_create("config", 0);
    assert_true(file_write_all(fd, content, strlen(content)));
    AUTO_FREE char *path = string_format("/proc/self/fd/%d", fd);
    return PARSE(options, "--config", path, flag);
}

static void assert_values(const struct options *options, const char *name, const char *expected)
{
    SCOPED_BUFFER all = {0};
    for (const struct option_value *value = NULL; (value = options_next(options, name, value));)
        buffer_printf(&all, "<%s>", value->text);
    assert_string_equal(buffer_string(&all), expected);
}

TEST(a_command_keeps_its_own_flags)
{
    SCOPED(options) options = {0};
    char *argv[] = {"farstack-agent", "-F99", "--host=a", "--host", "b", "ls", "-F", NULL};
    assert_true(parse(&options, argv));
    assert_string_equal(options_text(&options, "frequency", NULL), "99");
    assert_string_equal(options_text(&options, "host", NULL), "b");
    assert_false(options_flag(&options, "no-upload"));
    assert_int_equal(options.operand_count, 2);
    assert_string_equal(options.operands[1], "-F");
}

TEST(an_empty_command_is_not_taken_for_none)
{
    SCOPED(options) options = {0};
    assert_false(PARSE(&options, "-F99", "--"));
    assert_non_null(strstr(err.text, "no command follows"));
}

TEST(the_strongest_source_supplies_all_of_an_options_values)
{
    SCOPED(options) options = {0};
    setenv("FARSTACK_HOST", "variable", 1);
    setenv("FARSTACK_LABEL", "a=1 b=2", 1);
    setenv("FARSTACK_NO_UPLOAD", "false", 1);
    bool parsed = parse_with_file(&options, "host=file\nlabel=c=3\nno-upload=yes\nfrequency=7\n",
                                  "--host=flag");
    clearenv();
    assert_true(parsed);
    assert_values(&options, "host", "<flag>");
    assert_values(&options, "label", "<a=1><b=2>");
    assert_values(&options, "frequency", "<7>");
    assert_false(options_flag(&options, "no-upload"));
}

TEST(a_file_is_read_as_people_save_it)
{
    SCOPED(options) options = {0};
    assert_true(parse_with_file(&options,
                                "\xef\xbb\xbf# A comment\r\nHost = web 1 ; another\r\n"
                                "[collector]\r\nlisten = :1\r\n[agent]\r\n  label = \"a=x ; y\"\r\n"
                                "  label: b=#2\r\nNO_UPLOAD = On",
                                NULL));
    assert_values(&options, "host", "<web 1>");
    assert_values(&options, "label", "<a=x ; y><b=#2>");
    assert_true(options_flag(&options, "no-upload"));
}

TEST(a_long_line_is_read_whole)
{
    SCOPED(options) options = {0};
    AUTO_FREE char *content = string_format("host = %01000d\nfrequency = 7\n", 1);
    assert_true(parse_with_file(&options, content, NULL));
    assert_int_equal(strlen(options_text(&options, "host", "")), 1000);
    assert_values(&options, "frequency", "<7>");
}

TEST(a_mistake_says_where_it_is)
{
    const struct {
        const char *content;
        char *flag;
        const char *message;
    } mistakes[] = {
        {"\nhots = a\n", NULL, "line 2: unknown key 'hots'; did you mean 'host'?"},
        {"host = a\n\nwords\n", NULL, "line 3: expected 'key = value'"},
        {"no-upload = maybe\n", NULL, "line 1: 'maybe'"},
        {"", "--lable=a", "did you mean '--label'?"},
        {"", "-x", "unknown option '-x'"},
        {"", "-F", "--frequency takes HZ"},
        {"", "--no-upload=1", "--no-upload takes no value"},
    };
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        SCOPED(options) options = {0};
        assert_false(parse_with_file(&options, mistakes[i].content, mistakes[i].flag));
        assert_int_equal(err.kind, ERROR_USAGE);
        assert_contains(err.text, mistakes[i].message);
    }
}

TEST(a_bad_number_is_blamed_on_its_source_and_an_absent_one_keeps_the_default)
{
    SCOPED(options) options = {0};
    uint64_t count = 19;
    assert_true(options_count(&options, "frequency", 1, 99, &count, &err));
    assert_int_equal(count, 19);
    assert_true(parse_with_file(&options, "\nfrequency = 100\n", NULL));
    assert_false(options_count(&options, "frequency", 1, 99, &count, &err));
    assert_contains(err.text, "line 2: '100'");
}

int main(void)
{
    clearenv();
    return RUN_TESTS(
        cmocka_unit_test(a_command_keeps_its_own_flags),
        cmocka_unit_test(an_empty_command_is_not_taken_for_none),
        cmocka_unit_test(the_strongest_source_supplies_all_of_an_options_values),
        cmocka_unit_test(a_file_is_read_as_people_save_it),
        cmocka_unit_test(a_long_line_is_read_whole), cmocka_unit_test(a_mistake_says_where_it_is),
        cmocka_unit_test(a_bad_number_is_blamed_on_its_source_and_an_absent_one_keeps_the_default));
}
