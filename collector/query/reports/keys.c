#include "collector/query/reports/keys.h"

#include "collector/profile/grouping.h"
#include "collector/query/reports/lists.h"
#include "shared/base/text.h"

#define LABEL_PREFIX "label:"
#define EXE_KEY "exe"
#define MAX_LISTED_LABELS 15

/* The keys besides the fields and the labels. Release 1 read those that have a hint as labels, so a
 * label of that name still wins, and the hint then says where else to look. */
static const struct named_key {
    const char *name;
    enum key_kind kind;
    const char *hint;
} named_keys[] = {
    {"function", KEY_FUNCTION},
    {"module", KEY_MODULE},
    {"language", KEY_LANGUAGE,
     "--by module has a row such as [python] for the frames of each language"},
    {"activity", KEY_ACTIVITY,
     "the example query activities.sql finds garbage collection and compilers"},
    {EXE_KEY, KEY_FIELD, "--by comm tells programs apart by their names"},
};

struct key_parser {
    struct report_context *context;
    bool takes_stack_keys;
    struct names labels; /* The keys of the stored labels that have been read so far. */
};

static void key_parser_deinit(struct key_parser *parser)
{
    names_deinit(&parser->labels);
}

static bool is_offered(const struct key_parser *parser, const struct named_key *key)
{
    return parser->takes_stack_keys || key->kind == KEY_FIELD;
}

static const struct named_key *find_named_key(const struct key_parser *parser, const char *name)
{
    for (size_t i = 0; i < COUNT_OF(named_keys); i++)
        if (strcmp(named_keys[i].name, name) == 0 && is_offered(parser, &named_keys[i]))
            return &named_keys[i];
    return NULL;
}

/* Returns whether the name means the same whatever labels are stored. */
static bool is_fixed(const struct key_parser *parser, const char *name)
{
    const struct named_key *named = find_named_key(parser, name);
    return named ? !named->hint : field_by_name(name) != FIELD_COUNT;
}

static bool read_labels(struct key_parser *parser, const struct filter *range, struct error *err)
{
    struct source *source = parser->context->source;
    SCOPED(names) pairs = {0};
    if (!source->methods->values(source, VALUES_OF_LABELS, range, &pairs, err))
        return false;
    ARRAY_EACH (pair, pairs.list) {
        AUTO_FREE char *key = text_copy_utf8(*pair, strcspn(*pair, "="));
        names_intern(&parser->labels, key);
    }
    return true;
}

/* Returns the key of the stored label that the name stands for, or NULL. */
static const char *find_label(const struct key_parser *parser, const char *name)
{
    if (names_has(&parser->labels, name))
        return name;
    const char *key = text_after(name, LABEL_PREFIX);
    return key && names_has(&parser->labels, key) ? key : NULL;
}

/* Returns a copy of the first name in the list, and moves *rest past it, or to NULL after the last.
 * A comma ends the name, unless it is within the key of a label that has been read. */
static char *take_name(const struct key_parser *parser, const char **rest)
{
    const char *text = *rest;
    size_t length = strcspn(text, ",");
    for (size_t end = length; text[end];) {
        end += 1 + strcspn(text + end + 1, ",");
        AUTO_FREE char *longer = text_copy_utf8(text, end);
        if (find_label(parser, longer))
            length = end;
    }
    *rest = text[length] ? text + length + 1 : NULL;
    AUTO_FREE char *name = text_copy_utf8(text, length);
    return string_copy(find_label(parser, name) ? name : text_trim(name));
}

/* Reads as few of the stored labels as the list needs: none, those in the request's range of time,
 * or all. */
static bool read_needed_labels(struct key_parser *parser, const char *text, struct error *err)
{
    bool are_fixed = true, are_known = true;
    for (const char *rest = text; rest;) {
        AUTO_FREE char *name = take_name(parser, &rest);
        are_fixed &= is_fixed(parser, name);
    }
    const struct filter *range = &parser->context->request->filter;
    if (are_fixed)
        return true;
    if (!read_labels(parser, range, err))
        return false;
    for (const char *rest = text; rest;) {
        AUTO_FREE char *name = take_name(parser, &rest);
        are_known &=
            is_fixed(parser, name) || find_named_key(parser, name) || find_label(parser, name);
    }
    return are_known || !filter_narrows_time(range) ||
           read_labels(parser, &(struct filter){0}, err);
}

static bool check_label_is_selected(struct key_parser *parser, const char *key, bool *is_selected,
                                    struct error *err)
{
    struct filter any_stack = parser->context->request->filter;
    any_stack.focus.count = any_stack.ignore.count = 0;
    struct profile_request request = {&any_stack, PROFILE_SUMS, .group_by = key};
    SCOPED(profile) labelled = {0};
    if (!source_profile(parser->context->source, &request, &labelled, err))
        return false;
    for (uint32_t i = 0; i < labelled.groups.count; i++)
        *is_selected |=
            labelled.groups.items[i].whole.count > 0 && *names_text(&labelled.group_names, i);
    return true;
}

static bool refuse_key(const struct key_parser *parser, const char *name, struct error *err)
{
    SCOPED_BUFFER list = {0};
    for (size_t i = 0; i < COUNT_OF(named_keys); i++)
        if (is_offered(parser, &named_keys[i]))
            buffer_printf(&list, "%s, ", named_keys[i].name);
    for (enum field field = 0; field < FIELD_COUNT; field++)
        buffer_printf(&list, "%s, ", field_names[field]);
    size_t count = parser->labels.list.count;
    if (count == 0)
        buffer_append_string(&list, "and labels, of which the data has none");
    else
        buffer_printf(&list, "and the label%s ", count > 1 ? "s" : "");
    lists_append_text(&list, &parser->labels, MAX_LISTED_LABELS);
    return error_set(err, ERROR_USAGE, "--by: there is no key '%.100s'; the keys are %s", name,
                     buffer_string(&list));
}

/* Sets the kind and group_by of a key that has its name. */
static bool resolve_key(struct key_parser *parser, struct report_key *key, struct error *err)
{
    const struct named_key *named = find_named_key(parser, key->name);
    const char *label = is_fixed(parser, key->name) ? NULL : find_label(parser, key->name);
    if (named && label) {
        bool is_selected = false;
        if (!check_label_is_selected(parser, label, &is_selected, err))
            return false;
        if (is_selected)
            report_note(parser->context, "these are the values of the label '%s'; %s", label,
                        named->hint);
        else
            label = NULL;
    }
    if (named && !label) {
        key->kind = named->kind;
        key->group_by = named->kind == KEY_FIELD ? string_copy(GROUP_BY_EXE) : NULL;
        return true;
    }
    if (field_by_name(key->name) != FIELD_COUNT) {
        key->kind = KEY_FIELD;
        key->group_by = string_copy(key->name);
        return true;
    }
    if (!label) {
        /* Before the first sample has arrived, a label that is yet to come is no mistake. */
        struct source *source = parser->context->source;
        int64_t start, end;
        if (!source->methods->span(source, &start, &end, err))
            return false;
        if (start != end || !*key->name)
            return refuse_key(parser, key->name, err);
    }
    key->kind = KEY_LABEL;
    key->group_by = string_format(GROUP_LABEL_PREFIX "%s", label ?: key->name);
    return true;
}

static bool parse_keys(struct key_parser *parser, struct report_keys *keys, const char *text,
                       struct error *err)
{
    if (!read_needed_labels(parser, text, err))
        return false;
    SCOPED(names) seen = {0};
    for (const char *rest = text; rest;) {
        ARRAY_PUSH(keys->list, (struct report_key){.name = take_name(parser, &rest)});
        struct report_key *key = &keys->list.items[keys->list.count - 1];
        if (!resolve_key(parser, key, err))
            return false;
        if (names_intern(&seen, key->name) + 1 < keys->list.count)
            return error_set(err, ERROR_USAGE, "--by: the key '%s' is there twice", key->name);
    }
    return true;
}

bool report_keys_parse(struct report_keys *keys, struct report_context *context, const char *text,
                       struct error *err)
{
    SCOPED(key_parser) parser = {context, .takes_stack_keys = true};
    return parse_keys(&parser, keys, text, err);
}

void report_keys_deinit(struct report_keys *keys)
{
    ARRAY_EACH (key, keys->list) {
        free(key->name);
        free(key->group_by);
    }
    ARRAY_FREE(keys->list);
}

bool report_keys_have(const struct report_keys *keys, enum key_kind kind)
{
    ARRAY_EACH (key, keys->list)
        if (key->kind == kind)
            return true;
    return false;
}

bool report_keys_parse_one(struct report_keys *keys, struct report_context *context,
                           const char *text, struct error *err)
{
    SCOPED(key_parser) parser = {context};
    if (!parse_keys(&parser, keys, text, err))
        return false;
    return keys->list.count == 1 ||
           error_set(err, ERROR_USAGE,
                     "--by: this report takes one key; 'farstack top' takes several");
}

void report_keys_note_absent(const struct report_keys *keys, struct report_context *context)
{
    const struct profile *profile = &context->profile;
    size_t index = 0;
    ARRAY_EACH (key, keys->list) {
        if (!key->group_by || profile->why_empty)
            continue;
        SCOPED_BUFFER value = {0};
        for (uint32_t i = 0; i < profile->groups.count && value.size == 0; i++)
            if (profile->groups.items[i].kept.count > 0)
                group_name_append_value(&value, names_text(&profile->group_names, i), index);
        if (value.size == 0)
            report_note(context, "none of these samples has a %s '%s'",
                        key->kind == KEY_LABEL ? "label" : "value for", key->name);
        index++;
    }
}

static bool has_namesake(const struct table *table, const struct column *column, bool of_heading)
{
    ARRAY_EACH (other, table->columns)
        if (other != column && (of_heading ? strcmp(other->heading ?: "", column->heading)
                                           : strcmp(other->name, column->name)) == 0)
            return true;
    return false;
}

static void add_label_prefix(char **text)
{
    AUTO_FREE char *old = *text;
    *text = string_format(LABEL_PREFIX "%s", old);
}

void columns_rename_label(struct table *table, size_t column)
{
    struct column *label = &table->columns.items[column];
    while (has_namesake(table, label, false))
        add_label_prefix(&label->name);
    while (has_namesake(table, label, true))
        add_label_prefix(&label->heading);
}
