/* The two syntaxes look alike and differ in many details. In POSIX a backslash is ordinary within
 * brackets, a+? and a++ repeat a repetition, and a lone ) is ordinary. So
 * nothing is passed through: each piece is parsed, and written in a form with only one meaning.
 *
 * PCRE2's character classes differ from libc's beyond ASCII, and from one version to the next. So
 * for such names a class becomes any character, followed by a callout that asks libc about it. */
#include "collector/profile/pattern_syntax.h"

#include <ctype.h>
#include <wctype.h>

#include "shared/base/text.h"

static const char *const class_names[] = {"alnum", "space", "alpha", "blank", "cntrl", "digit",
                                          "graph", "lower", "print", "punct", "upper", "xdigit"};

enum {
    CLASS_ALNUM,
    CLASS_SPACE,
    CLASS_COUNT = COUNT_OF(class_names),
    MAX_COUNT = 32767,
    REFERABLE_GROUPS = 9,
    INVALID_BYTE = 0x110000, /* This is added to a byte that is not part of any character. */
};

/* The first two are added to the index of a class, and test the character before the callout. */
enum {
    CALLOUT_IN_CLASS = 0,
    CALLOUT_NOT_IN_CLASS = CLASS_COUNT,
    CALLOUT_WORD_START = 2 * CLASS_COUNT,
    CALLOUT_WORD_END,
    CALLOUT_BOUNDARY,
    CALLOUT_NO_BOUNDARY,
};

struct parser {
    const char *at;
    struct translation *result;
    struct buffer *out;
    unsigned group_count, closed_groups; /* The second has a bit for each referable group. */
    struct error *err;
};

struct character_set {
    bool is_negated;
    unsigned classes;     /* A bit for each of class_names. */
    struct buffer ranges; /* In PCRE2's syntax. */
};

static void character_set_deinit(struct character_set *set)
{
    buffer_deinit(&set->ranges);
}

static bool refuse(struct parser *parser, const char *cause)
{
    return error_set(parser->err, ERROR_USAGE, "%s", cause);
}

static bool skip(struct parser *parser, char wanted)
{
    bool is_there = *parser->at == wanted;
    parser->at += is_there;
    return is_there;
}

/* Decodes one character of UTF-8, and moves past it. */
static uint32_t take_character(const char **at)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const uint8_t *bytes = (const uint8_t *)(*at)++;
    if (bytes[0] < 0x80)
        return bytes[0];
    size_t more = (bytes[0] >= 0xc0) + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    uint32_t character = bytes[0] & (0x7fU >> (more + 1));
    for (size_t i = 1; i <= more; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return INVALID_BYTE + bytes[0];
        character = character << 6 | (bytes[i] & 0x3fU);
    }
    bool is_surrogate = character >= 0xd800 && character <= 0xdfff;
    if (more == 0 || bytes[0] > 0xf4 || character < least[more] || character >= INVALID_BYTE ||
        is_surrogate)
        return INVALID_BYTE + bytes[0];
    *at += more;
    return character;
}

/* A byte that is not UTF-8 matches the \xNN that a name has in its place. */
static void write_literal(struct buffer *out, uint32_t character)
{
    if (character >= INVALID_BYTE)
        buffer_printf(out, "(?:\\\\x%02x)", character - INVALID_BYTE);
    else
        buffer_printf(out, "\\x{%x}", character);
}

static void write_set(struct parser *parser, struct character_set *set)
{
    struct buffer *out = parser->out;
    const char *negation = set->is_negated ? "^" : "", *ranges = buffer_string(&set->ranges);
    if (parser->result->is_for_ascii || !set->classes) {
        buffer_printf(out, "[%s%s", negation, ranges);
        for (unsigned i = 0; i < CLASS_COUNT; i++)
            if (set->classes & 1U << i)
                buffer_printf(out, "[:%s:]", class_names[i]);
        buffer_append_byte(out, ']');
        return;
    }
    /* No name has a NUL, so that stands in for ranges that are empty. */
    buffer_printf(out, "(?:[%s%s]", negation, *ranges ? ranges : "\\x{0}");
    for (unsigned i = 0; i < CLASS_COUNT; i++) {
        if ((set->classes & 1U << i) && set->is_negated)
            buffer_printf(out, "(?C%u)", CALLOUT_NOT_IN_CLASS + i);
        else if (set->classes & 1U << i)
            buffer_printf(out, "|.(?C%u)", CALLOUT_IN_CLASS + i);
    }
    buffer_append_byte(out, ')');
}

static bool parse_class(struct parser *parser, struct character_set *set)
{
    for (unsigned i = 0; i < CLASS_COUNT; i++) {
        const char *rest = text_after(parser->at + strlen("[:"), class_names[i]);
        if (rest && text_starts_with(rest, ":]")) {
            parser->at = rest + strlen(":]");
            set->classes |= 1U << i;
            return true;
        }
    }
    return refuse(parser, "it has an unknown character class");
}

/* Reads a character within brackets, which may be written as [.c.] or [=c=]. */
static bool parse_member(struct parser *parser, uint32_t *character)
{
    if (!*parser->at)
        return refuse(parser, "a [ is not closed");
    if (!text_starts_with(parser->at, "[.") && !text_starts_with(parser->at, "[=")) {
        *character = take_character(&parser->at);
        return true;
    }
    char delimiter = parser->at[1];
    parser->at += 2;
    if (*parser->at)
        *character = take_character(&parser->at);
    return (skip(parser, delimiter) && skip(parser, ']')) ||
           refuse(parser, "[. .] and [= =] must enclose one character");
}

static bool is_at_range(const struct parser *parser)
{
    return parser->at[0] == '-' && parser->at[1] != ']';
}

static bool parse_range(struct parser *parser, struct character_set *set)
{
    bool can_start_range = !text_starts_with(parser->at, "[=");
    uint32_t first = 0;
    if (!parse_member(parser, &first))
        return false;
    uint32_t last = first;
    if (can_start_range && is_at_range(parser)) {
        parser->at++;
        if (text_starts_with(parser->at, "[:") || text_starts_with(parser->at, "[="))
            return refuse(parser, "a range ends with a class");
        if (!parse_member(parser, &last))
            return false;
    }
    if (last < first)
        return refuse(parser, "a range ends before it starts");
    if (first < INVALID_BYTE)
        buffer_printf(&set->ranges, "\\x{%x}-\\x{%x}", first, MIN(last, INVALID_BYTE - 1));
    else
        buffer_append_string(&set->ranges, "\\x{0}"); /* No name has such a byte, or a NUL. */
    return true;
}

static bool parse_brackets(struct parser *parser)
{
    SCOPED(character_set) set = {.is_negated = skip(parser, '^')};
    do {
        if (text_starts_with(parser->at, "[:") ? !parse_class(parser, &set)
                                               : !parse_range(parser, &set))
            return false;
        if (is_at_range(parser))
            return refuse(parser, "a - within brackets must be first, last or in a range");
    } while (!skip(parser, ']'));
    write_set(parser, &set);
    return true;
}

/* Translates an anchor, if one is next. */
static bool translate_anchor(struct parser *parser)
{
    static const struct anchor {
        const char *posix, *pcre;
        unsigned callout; /* Or 0 if `pcre` is right for all names. */
    } anchors[] = {
        {"^", "\\A"},
        {"\\`", "\\A"},
        {"$", "\\z"},
        {"\\'", "\\z"},
        {"\\<", "\\b(?=\\w)", CALLOUT_WORD_START},
        {"\\>", "\\b(?!\\w)", CALLOUT_WORD_END},
        {"\\b", "\\b", CALLOUT_BOUNDARY},
        {"\\B", "\\B", CALLOUT_NO_BOUNDARY},
    };
    for (const struct anchor *anchor = anchors; anchor < anchors + COUNT_OF(anchors); anchor++) {
        if (!text_starts_with(parser->at, anchor->posix))
            continue;
        parser->at += strlen(anchor->posix);
        if (anchor->callout && !parser->result->is_for_ascii)
            buffer_printf(parser->out, "(?C%u)", anchor->callout);
        else
            buffer_append_string(parser->out, anchor->pcre);
        return true;
    }
    return false;
}

static bool parse_escape(struct parser *parser)
{
    if (!*parser->at)
        return refuse(parser, "it ends with a backslash");
    uint32_t character = take_character(&parser->at);
    bool is_word = character == 'w' || character == 'W';
    if (is_word || character == 's' || character == 'S') {
        SCOPED(character_set)
        set = {.is_negated = character == 'W' || character == 'S',
               .classes = 1U << (is_word ? CLASS_ALNUM : CLASS_SPACE)};
        buffer_append_string(&set.ranges, is_word ? "_" : "");
        write_set(parser, &set);
    } else if (character == 'd' || character == 'D') {
        /* Release 1 read \d as the letter d, and its patterns must still match what they did. */
        buffer_append_string(parser->out, character == 'd' ? "[0-9d]" : "[^0-9]");
    } else if (character >= '1' && character <= '9') {
        if (!(parser->closed_groups & 1U << (character - '0')))
            return refuse(parser, "a back reference names no group before it");
        buffer_printf(parser->out, "\\g{%u}", character - '0');
        parser->result->has_back_references = true;
    } else {
        write_literal(parser->out, character);
    }
    return true;
}

/* Returns -1 if there is no number, and MAX_COUNT + 1 for any that is too large. */
static int take_count(struct parser *parser)
{
    int count = -1;
    for (; isdigit((unsigned char)*parser->at); parser->at++)
        count = MIN(MAX(count, 0) * 10 + (*parser->at - '0'), MAX_COUNT + 1);
    return count;
}

static bool parse_interval(struct parser *parser)
{
    int least = take_count(parser);
    bool has_comma = skip(parser, ',');
    int most = has_comma ? take_count(parser) : least;
    if (!skip(parser, '}') || (least < 0 && !has_comma))
        return refuse(parser, "a { does not start {N}, {N,}, {,M} or {N,M}");
    if (least > MAX_COUNT || most > MAX_COUNT)
        return refuse(parser, "a count is above 32767");
    if (most >= 0 && most < least)
        return refuse(parser, "an interval ends before it starts");
    if (most < 0)
        buffer_printf(parser->out, "{%d,}", MAX(least, 0));
    else
        buffer_printf(parser->out, "{%d,%d}", MAX(least, 0), most);
    return true;
}

static bool is_at_repetition(const struct parser *parser)
{
    return *parser->at && strchr("*+?{", *parser->at);
}

/* Makes a group of the output from `start` on. */
static void enclose(struct buffer *out, size_t start)
{
    static const char opening[] = {'(', '?', ':'};
    buffer_reserve(out, sizeof opening);
    memmove(out->data + start + sizeof opening, out->data + start, out->size - start);
    memcpy(out->data + start, opening, sizeof opening);
    out->size += sizeof opening;
    buffer_append_byte(out, ')');
}

/* Translates the repetitions, if any, of the atom whose translation begins at `start`. */
static bool parse_repetitions(struct parser *parser, size_t start)
{
    for (unsigned count = 0; is_at_repetition(parser); count++) {
        if (count == PATTERN_MAX_NESTING)
            return refuse(parser, "it has over 250 repetitions in a row");
        /* The one-pass matcher has a state for each length of x+, but only one for (?:x)+. */
        bool needs_group = !parser->result->is_for_ascii && *parser->at == '+' &&
                           parser->out->data[parser->out->size - 1] != ')';
        if (count > 0 || needs_group)
            enclose(parser->out, start);
        if (!skip(parser, '{'))
            buffer_append_byte(parser->out, (uint8_t)*parser->at++);
        else if (!parse_interval(parser))
            return false;
    }
    return true;
}

/* Translates any atom but a group. */
static bool parse_atom(struct parser *parser)
{
    if (is_at_repetition(parser))
        return refuse(parser, "a repetition has nothing to repeat");
    if (skip(parser, '['))
        return parse_brackets(parser);
    if (skip(parser, '\\'))
        return parse_escape(parser);
    if (skip(parser, '.'))
        buffer_append_byte(parser->out, '.');
    else
        write_literal(parser->out, take_character(&parser->at));
    return true;
}

bool pattern_translate(const char *posix, struct translation *translation, struct error *err)
{
    struct buffer *out = &translation->text;
    struct parser parser = {posix, translation, out, .err = err};
    struct open_group {
        size_t start;
        unsigned number;
    } groups[PATTERN_MAX_NESTING];
    size_t depth = 0;
    while (*parser.at) {
        size_t start = out->size;
        if (skip(&parser, '|')) {
            buffer_append_byte(out, '|');
        } else if (skip(&parser, '(')) {
            if (depth == PATTERN_MAX_NESTING)
                return refuse(&parser, "its parentheses are nested over 250 deep");
            groups[depth++] = (struct open_group){start, ++parser.group_count};
            buffer_append_string(out, parser.group_count <= REFERABLE_GROUPS ? "(" : "(?:");
        } else if (depth > 0 && skip(&parser, ')')) {
            const struct open_group *group = &groups[--depth];
            parser.closed_groups |= group->number <= REFERABLE_GROUPS ? 1U << group->number : 0;
            buffer_append_byte(out, ')');
            if (!parse_repetitions(&parser, group->start))
                return false;
        } else if (!translate_anchor(&parser) &&
                   !(parse_atom(&parser) && parse_repetitions(&parser, start))) {
            return false;
        }
    }
    return depth == 0 || refuse(&parser, "a ( is not closed");
}

/* Returns the length of the piece of a function's name that the text starts with, or 0. */
static size_t name_piece_length(const char *text)
{
    static const char *const pieces[] = {"[]",        "(*",        "(anonymous",
                                         "operator(", "operator[", "[go.shape"};
    for (size_t i = 0; i < COUNT_OF(pieces); i++)
        if (text_starts_with(text, pieces[i]))
            return strlen(pieces[i]);
    return text[0] == '{' && text[1] != ',' && !isdigit((unsigned char)text[1]);
}

char *pattern_escape_name_pieces(const char *text)
{
    struct buffer out = {0};
    while (*text) {
        size_t length = name_piece_length(text);
        for (size_t i = 0; i < length; i++)
            buffer_printf(&out, "%s%c", strchr("([{*", text[i]) ? "\\" : "", text[i]);
        if (length == 0) {
            length = text[0] == '\\' && text[1] ? 2 : 1;
            buffer_append(&out, text, length);
        }
        text += length;
    }
    return buffer_take_string(&out);
}

void translation_deinit(struct translation *translation)
{
    buffer_deinit(&translation->text);
}

/* Returns the character that ends at the offset, or 0 at the start of the name. */
static uint32_t character_before(const char *name, size_t offset)
{
    if (offset == 0)
        return 0;
    const char *at = name + offset - 1;
    while ((*at & 0xc0) == 0x80)
        at--;
    return take_character(&at);
}

static bool is_word_character(uint32_t character)
{
    return character == '_' || iswalnum(character);
}

bool pattern_callout_holds(unsigned number, const char *name, size_t offset)
{
    uint32_t before = character_before(name, offset);
    if (number < CALLOUT_WORD_START) {
        bool is_in_class = iswctype(before, wctype(class_names[number % CLASS_COUNT]));
        return is_in_class == (number < CALLOUT_NOT_IN_CLASS);
    }
    const char *at = name + offset;
    bool follows_word = is_word_character(before);
    bool starts_word = is_word_character(take_character(&at));
    if (number == CALLOUT_WORD_START)
        return !follows_word && starts_word;
    if (number == CALLOUT_WORD_END)
        return follows_word && !starts_word;
    return (follows_word != starts_word) == (number == CALLOUT_BOUNDARY);
}
