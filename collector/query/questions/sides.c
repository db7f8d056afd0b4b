#include "collector/query/questions/sides.h"

#include "shared/base/log.h"

#define BLANKS " \t\r\n"

struct words {
    ARRAY(char *) list;
};

static void words_deinit(struct words *words)
{
    ARRAY_EACH (word, words->list)
        free(*word);
    ARRAY_FREE(words->list);
}

/* Quotes and backslashes work as in a shell, and nothing is expanded. */
static bool split_words(const char *at, struct words *words, struct error *err)
{
    SCOPED_BUFFER word = {0};
    while (*(at += strspn(at, BLANKS))) {
        char quote = 0;
        for (; *at && (quote || !strchr(BLANKS, *at)); at++) {
            bool escapes =
                *at == '\\' && at[1] && (!quote || (quote == '"' && strchr("\\\"", at[1])));
            if (escapes)
                buffer_append_byte(&word, (uint8_t) * ++at);
            else if (quote ? *at == quote : *at == '\'' || *at == '"')
                quote = (char)(quote ? 0 : *at);
            else
                buffer_append_byte(&word, (uint8_t)*at);
        }
        if (quote)
            return error_set(err, ERROR_USAGE, "a %c is not closed", quote);
        ARRAY_PUSH(words->list, buffer_take_string(&word));
    }
    return true;
}

static bool parse_side(const char *text, struct options *side, struct error *err)
{
    static const struct options_syntax syntax = {
        .program = "farstack diff", .groups = {filter_options}, .has_no_help = true};
    SCOPED(words) words = {0};
    ARRAY_PUSH(words.list, string_copy(""));
    if (!split_words(text, &words, err))
        return false;
    ARRAY_PUSH(words.list, NULL);
    if (!options_parse(side, &syntax, (int)words.list.count - 1, words.list.items, err))
        return false;
    return side->operand_count == 0 ||
           error_set(err, ERROR_USAGE, "'%s' is no filter; write them as in '--label version=1'",
                     side->operands[0]);
}

/* A side's own condition replaces the shared one on the same thing, instead of widening it. */
static bool is_replaced(const struct options *side, size_t own_count,
                        const struct option_value *shared)
{
    const char *name = shared->spec->name;
    size_t key_length = strcmp(name, "label") == 0 ? strcspn(shared->text, "=") + 1 : 0;
    for (const struct option_value *own = side->values.items;
         own_count > 0 && own < side->values.items + own_count; own++)
        if (own->spec == shared->spec && strncmp(own->text, shared->text, key_length) == 0)
            return strcmp(name, "ignore") != 0;
    return false;
}

static bool read_filter(const struct options *options, const char *name, struct filter *filter,
                        struct error *err)
{
    const char *text = options_text(options, name, NULL);
    if (!text)
        return error_set(
            err, ERROR_USAGE,
            "give both sides, as in: --base '--label version=1' --to '--label version=2'");
    SCOPED(options) side = {0};
    if (!parse_side(text, &side, err))
        return options_blame(options, name, err);
    size_t own_count = side.values.count;
    ARRAY_EACH (shared, options->values)
        if (!is_replaced(&side, own_count, shared))
            options_add(&side, shared->spec, shared->text, shared->origin, err);
    return filter_add_options(filter, &side, err) || options_blame(options, name, err);
}

static bool load_side(struct inquiry *inquiry, const struct filter *filter, const char *prefix,
                      struct profile *profile, struct error *err)
{
    log_progress("reading samples");
    struct profile_request request = {filter, .trims_seconds = true};
    if (!source_profile(inquiry->source, &request, profile, err))
        return false;
    inquiry_describe(inquiry, prefix, profile);
    if (profile->has_unsure_seconds)
        inquiry_note(inquiry,
                     "%sit lies within one or two buckets that it shares with other samples; if it "
                     "ran for only a part of them, its cores are too low, so go by share",
                     prefix);
    return true;
}

bool sides_load(struct sides *sides, struct inquiry *inquiry, struct error *err)
{
    SCOPED(filter) base = {0};
    SCOPED(filter) to = {0};
    if (!read_filter(inquiry->options, "base", &base, err) ||
        !read_filter(inquiry->options, "to", &to, err) ||
        (to.event && !filter_add(&base, "event", to.event, 0, err)) ||
        !inquiry_source(inquiry, err) || !load_side(inquiry, &base, "base: ", &sides->base, err))
        return false;
    if (base.event || sides->base.total.count > 0)
        string_replace(&to.event, sides->base.event);
    if (!load_side(inquiry, &to, "to: ", &sides->to, err))
        return false;
    /* A focus that only one side passes is a finding, not an empty result. */
    const json_t *notes = json_object_get(inquiry->summary, "notes");
    bool has_both = sides->base.total.count > 0 && sides->to.total.count > 0;
    bool is_empty = !has_both || (sides->base.why_empty && sides->to.why_empty);
    json_object_set(inquiry->summary, "why_empty",
                    is_empty ? json_array_get(notes, sides->base.total.count > 0) : json_null());
    return true;
}

void sides_deinit(struct sides *sides)
{
    profile_deinit(&sides->base);
    profile_deinit(&sides->to);
}
