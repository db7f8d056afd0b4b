#include "shared/options/options.h"

#include <ctype.h>
#include <getopt.h>
#include <ini.h>

#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

enum {
    FIRST_LONG_CODE = 256,
    HELP_COLUMN = 30
};

static const struct option_spec config_spec = {"config", "FILE", "read options from an INI file"};
static const struct option_spec help_spec = {"help", NULL, "show this text", 'h'};
static const struct option_spec version_spec = {"version", NULL, "show the version"};

struct parser {
    /* This is the first member, so that AUTO_FREE on the parser frees it. */
    ARRAY(const struct option_spec *) specs;
    struct options *options;
    const struct options_syntax *syntax;
    /* This many of options->values came from flags or variables, which override the source being
     * parsed. */
    size_t stronger_count;
    struct error *err;
};

static bool reject_unknown(const struct parser *parser, const char *what, const char *dashes,
                           const char *name)
{
    struct text_guess guess = {.word = name};
    ARRAY_EACH (spec, parser->specs)
        if ((*spec)->help)
            text_guess_consider(&guess, (*spec)->name);
    if (guess.best)
        return error_set(parser->err, ERROR_USAGE, "unknown %s '%s%s'; did you mean '%s%s'?", what,
                         dashes, name, dashes, guess.best);
    return error_set(parser->err, ERROR_USAGE, "unknown %s '%s%s'; see '%s --help'", what, dashes,
                     name, parser->syntax->program);
}

bool options_add(struct options *options, const struct option_spec *spec, const char *text,
                 const char *origin, struct error *err)
{
    bool on = false;
    if (!spec->argument && !units_parse_bool(text, &on, err))
        return error_wrap(err, "%s", origin);
    if (!spec->argument)
        text = on ? "1" : "0";
    ARRAY_PUSH(options->values,
               (struct option_value){spec, string_copy(text), string_copy(origin)});
    return true;
}

static bool add_value(struct parser *parser, const struct option_spec *spec, const char *text,
                      const char *origin)
{
    for (size_t i = 0; i < parser->stronger_count; i++)
        if (parser->options->values.items[i].spec == spec)
            return true;
    return options_add(parser->options, spec, text, origin, parser->err);
}

static void print_help(const struct parser *parser)
{
    printf("Usage: %s %s\n\n%s\n\nOptions:\n", parser->syntax->program, parser->syntax->usage,
           parser->syntax->summary);
    ARRAY_EACH (item, parser->specs) {
        const struct option_spec *spec = *item;
        if (!spec->help)
            continue;
        int width = spec->letter ? printf("  -%c, ", spec->letter) : printf("      ");
        width += printf("--%s", spec->name);
        if (spec->argument)
            width += printf(" %s", spec->argument);
        printf("%*s%s%s\n", MAX(HELP_COLUMN - width, 2), "", spec->help,
               spec->repeats ? " (repeatable)" : "");
    }
    if (parser->syntax->is_daemon)
        puts("\nEach long option can also be a key in the --config file, or a variable such as\n"
             "FARSTACK_LOG_LEVEL. Flags win over variables, and variables over the file.");
}

static const struct option_spec *spec_for_code(const struct parser *parser, int code)
{
    if (code >= FIRST_LONG_CODE)
        return parser->specs.items[code - FIRST_LONG_CODE];
    ARRAY_EACH (spec, parser->specs)
        if (code != 0 && (*spec)->letter == code)
            return *spec;
    return NULL;
}

static bool reject_flag(const struct parser *parser, const char *word)
{
    const struct option_spec *spec = spec_for_code(parser, optopt);
    if (spec)
        return error_set(parser->err, ERROR_USAGE, "--%s takes %s", spec->name,
                         spec->argument ? spec->argument : "no value");
    if (optopt)
        return error_set(parser->err, ERROR_USAGE, "unknown option '-%c'; see '%s --help'", optopt,
                         parser->syntax->program);
    word += strspn(word, "-");
    AUTO_FREE char *name = string_copy_n(word, strcspn(word, "="));
    return reject_unknown(parser, "option", "--", name);
}

static bool parse_flags(struct parser *parser, int argc, char **argv)
{
    AUTO_FREE struct option *longs = NEW_ARRAY(struct option, parser->specs.count + 1);
    SCOPED_BUFFER letters = {0};
    buffer_append_string(&letters, parser->syntax->takes_command ? "+:" : ":");
    for (size_t i = 0; i < parser->specs.count; i++) {
        const struct option_spec *spec = parser->specs.items[i];
        longs[i] = (struct option){spec->name, !!spec->argument, NULL, FIRST_LONG_CODE + (int)i};
        if (spec->letter)
            buffer_printf(&letters, "%c%s", spec->letter, spec->argument ? ":" : "");
    }

    optind = 0;
    for (int code; (code = getopt_long(argc, argv, buffer_string(&letters), longs, NULL)) != -1;) {
        const struct option_spec *spec = spec_for_code(parser, code);
        if (!spec)
            return reject_flag(parser, argv[optind - 1]);
        if (spec == &help_spec)
            print_help(parser);
        if (spec == &version_spec)
            printf("%.*s %s\n", (int)strcspn(parser->syntax->program, " "), parser->syntax->program,
                   FARSTACK_VERSION);
        if (spec == &help_spec || spec == &version_spec)
            return parser->options->printed_help = true;
        AUTO_FREE char *origin = string_format("--%s", spec->name);
        add_value(parser, spec, optarg ? optarg : "1", origin);
    }
    /* Nothing follows "--" when a shell variable is empty. Without this check the agent would
     * sample the whole host instead of a command. */
    if (parser->syntax->takes_command && optind == argc && argc > 1 &&
        strcmp(argv[argc - 1], "--") == 0)
        return error_set(parser->err, ERROR_USAGE,
                         "no command follows '--'; name one, or leave it out");
    parser->options->operands = argv + optind;
    parser->options->operand_count = (size_t)(argc - optind);
    return true;
}

static bool parse_variable(struct parser *parser, const struct option_spec *spec)
{
    AUTO_FREE char *name = string_format("FARSTACK_%s", spec->name);
    for (char *at = name; *at; at++)
        *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
    const char *value = getenv(name);
    if (!value || !*value || spec == &help_spec || spec == &version_spec)
        return true;
    AUTO_FREE char *copy = string_copy(value);
    const char *separators = spec->repeats ? " \t\r\n" : "";
    for (char *word, *rest = copy; (word = strtok_r(rest, separators, &rest));)
        if (!add_value(parser, spec, text_trim(word), name))
            return false;
    return true;
}

struct config_reader {
    struct parser *parser;
    const char *path;
    char *rest;
    const char *line; /* The whole current line. The INI library gets only what fits its buffer. */
    int line_number;
    bool failed;
};

/* Gives inih the next line without its indentation, which inih would take for a continued value. */
static char *read_config_line(char *out, int capacity, void *context)
{
    struct config_reader *reader = context;
    if (!reader->rest || reader->failed)
        return NULL;
    reader->line = text_trim(strsep(&reader->rest, "\n"));
    reader->line_number++;
    snprintf(out, (size_t)capacity, "%s", reader->line);
    return out;
}

/* Returns the value on a "key = value" line, without quotes or a trailing comment. We do not use
 * the value that inih passes, because it cuts lines at 200 bytes. */
static char *config_value(const char *line)
{
    const char *value = line + strcspn(line, "=:") + 1;
    value += strspn(value, " \t");
    const char *closing = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    if (closing)
        return string_copy_n(value + 1, (size_t)(closing - value) - 1);
    size_t length = 0;
    for (const char *at = value; *at && !(strchr(";#", *at) && isspace((unsigned char)at[-1]));
         at++)
        if (!isspace((unsigned char)*at))
            length = (size_t)(at - value) + 1;
    return string_copy_n(value, length);
}

static int on_config_key(void *context, const char *section, const char *key, const char *cut_value)
{
    (void)cut_value;
    struct config_reader *reader = context;
    struct parser *parser = reader->parser;
    /* One file may serve both daemons: each skips the section named after the other. */
    if (strcasestr(section, strstr(parser->syntax->program, "agent") ? "collector" : "agent"))
        return true;
    AUTO_FREE char *name = string_copy(key + strspn(key, "-"));
    for (char *at = name; *at; at++)
        *at = (char)(*at == '_' ? '-' : tolower((unsigned char)*at));
    AUTO_FREE char *origin = string_format("%s line %d", reader->path, reader->line_number);
    AUTO_FREE char *value = config_value(reader->line);
    const struct option_spec *spec = NULL;
    ARRAY_EACH (known, parser->specs)
        if (!spec && strcmp((*known)->name, name) == 0)
            spec = *known;
    if (!spec || spec == &help_spec || spec == &version_spec || spec == &config_spec) {
        reject_unknown(parser, "key", "", name);
        reader->failed = !error_wrap(parser->err, "%s", origin);
    } else if (*value) {
        reader->failed = !add_value(parser, spec, value, origin);
    }
    return !reader->failed;
}

static bool parse_config(struct parser *parser, const char *path)
{
    AUTO_FREE char *text = file_read_settings(path, parser->err);
    if (!text)
        return false;
    struct config_reader reader = {.parser = parser, .path = path, .rest = text};
    int bad_line = ini_parse_stream(read_config_line, &reader, on_config_key, &reader);
    if (bad_line != 0 && !(reader.failed && bad_line == reader.line_number))
        return error_set(parser->err, ERROR_USAGE, "%s line %d: expected 'key = value'", path,
                         bad_line);
    return !reader.failed;
}

bool options_parse(struct options *options, const struct options_syntax *syntax, int argc,
                   char **argv, struct error *err)
{
    AUTO_FREE struct parser parser = {.options = options, .syntax = syntax, .err = err};
    for (size_t i = 0; i < COUNT_OF(syntax->groups); i++)
        for (const struct option_spec *spec = syntax->groups[i]; spec && spec->name; spec++)
            ARRAY_PUSH(parser.specs, spec);
    if (syntax->is_daemon)
        ARRAY_PUSH(parser.specs, &config_spec);
    if (!syntax->has_no_help) {
        ARRAY_PUSH(parser.specs, &help_spec);
        ARRAY_PUSH(parser.specs, &version_spec);
    }

    if (!parse_flags(&parser, argc, argv))
        return false;
    if (options->printed_help || !syntax->is_daemon)
        return true;
    parser.stronger_count = options->values.count;
    ARRAY_EACH (spec, parser.specs)
        if (!options_flag(options, "ignore-environment") && !parse_variable(&parser, *spec))
            return false;
    parser.stronger_count = options->values.count;
    const char *path = options_text(options, "config", NULL);
    return !path || parse_config(&parser, path);
}

void options_deinit(struct options *options)
{
    ARRAY_EACH (value, options->values) {
        free(value->text);
        free(value->origin);
    }
    ARRAY_FREE(options->values);
}

const struct option_value *options_next(const struct options *options, const char *name,
                                        const struct option_value *previous)
{
    size_t from = previous ? (size_t)(previous - options->values.items) + 1 : 0;
    for (size_t i = from; i < options->values.count; i++)
        if (strcmp(options->values.items[i].spec->name, name) == 0)
            return &options->values.items[i];
    return NULL;
}

static const struct option_value *last_value(const struct options *options, const char *name)
{
    const struct option_value *last = NULL;
    for (const struct option_value *value; (value = options_next(options, name, last));)
        last = value;
    return last;
}

const char *options_text(const struct options *options, const char *name, const char *fallback)
{
    const struct option_value *value = last_value(options, name);
    return value ? value->text : fallback;
}

bool options_flag(const struct options *options, const char *name)
{
    return *options_text(options, name, "0") == '1';
}

bool options_blame(const struct options *options, const char *name, struct error *err)
{
    const struct option_value *value = last_value(options, name);
    return value ? error_wrap(err, "%s", value->origin) : error_wrap(err, "--%s", name);
}

bool options_count(const struct options *options, const char *name, uint64_t least, uint64_t most,
                   uint64_t *count, struct error *err)
{
    const char *text = options_text(options, name, NULL);
    return !text || units_parse_count(text, least, most, count, err) ||
           options_blame(options, name, err);
}

bool options_duration(const struct options *options, const char *name, int64_t *duration_ms,
                      struct error *err)
{
    const char *text = options_text(options, name, NULL);
    return !text || units_parse_duration(text, duration_ms, err) ||
           options_blame(options, name, err);
}

bool options_size(const struct options *options, const char *name, uint64_t *bytes,
                  struct error *err)
{
    const char *text = options_text(options, name, NULL);
    return !text || units_parse_size(text, bytes, err) || options_blame(options, name, err);
}

bool options_apply_log_level(const struct options *options, struct error *err)
{
    enum log_level level = LOG_LEVEL_INFO;
    if (!log_parse_level(options_text(options, "log-level", "info"), &level, err))
        return options_blame(options, "log-level", err);
    log_set_level(level);
    return true;
}
