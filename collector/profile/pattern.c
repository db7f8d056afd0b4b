/* glibc's regcomp has no limits: it expands counts and recurses without bound. So PCRE2 does the
 * work, on a translation of the pattern (pattern_syntax.h).
 *
 * PCRE2's usual matcher backtracks. That is fastest for most patterns, but takes exponential time
 * for some that POSIX matchers find easy, such as (a*)*b. So it gets few steps, and if those are
 * not enough, PCRE2's other matcher follows all paths at once, in one pass over the name. That one
 * cannot handle back references, and a large count can give it too many states. The pattern then
 * backtracks again with more steps. */
#include "collector/profile/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>

#include "collector/profile/pattern_syntax.h"
#include "shared/base/clock.h"
#include "shared/base/text.h"

enum {
    MAX_PATTERN_BYTES = 64 * KIB,
    MAX_HEAP_KIB = 16 * 1024,
    /* The steps from each starting place in a name. Each alternative takes a step, so the length of
     * the pattern is added to this. */
    QUICK_STEPS = 1000,
    THOROUGH_STEPS = 10 * 1000 * 1000, /* The steps for a whole name. */
    /* For each character, the one-pass matcher compares all its states with each other. */
    MAX_STATES = 8192,
    MAX_STATE_COMPARISONS = 2000 * 1000 * 1000,
    INTS_PER_STATE = 6,
    /* All thorough matches together may take this much CPU time, and more for each byte of any
     * name, so that only a pattern that is slow for many names fails. */
    THOROUGH_MS = 3000,
    THOROUGH_NS_PER_BYTE = 5000,
};

struct pattern {
    char *text;
    pcre2_code *for_ascii, *for_any;
    pcre2_code *for_one_pass; /* It is anchored, and starts by skipping any text. */
    bool has_back_references;
    uint32_t quick_steps;
    pcre2_match_context *context;
    pcre2_match_data *match;
    int *workspace;
    int64_t thorough_ns_left;
    struct error failure; /* Its kind is ERROR_NONE until a match hits a limit. */
};

static pcre2_code *compile(const char *text, uint32_t options, struct error *err)
{
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    /* The translation adds groups of its own. */
    if (context)
        pcre2_set_parens_nest_limit(context, 2 * PATTERN_MAX_NESTING);
    /* Callouts decide what matches, so no repetition may assume that it knows what follows it. */
    options |= PCRE2_DOTALL | PCRE2_UTF | (strstr(text, "(?C") ? PCRE2_NO_AUTO_POSSESS : 0);
    int status;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, options, &status, &offset, context);
    pcre2_compile_context_free(context);
    if (!code) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(status, cause, sizeof cause);
        error_set(err, ERROR_USAGE, "%s", (const char *)cause);
    }
    return code;
}

static bool is_well_formed(const char *text)
{
    SCOPED(translation) translation = {.is_for_ascii = true};
    struct error ignored;
    return pattern_translate(text, &translation, &ignored);
}

static bool compile_all(struct pattern *pattern, struct error *err)
{
    const char *text = pattern->text, *ellipsis = strlen(text) > 100 ? "..." : "";
    if (strlen(text) > MAX_PATTERN_BYTES)
        return error_set(err, ERROR_USAGE, "a regular expression can have at most 64 KiB");
    SCOPED(translation) ascii = {.is_for_ascii = true};
    SCOPED(translation) any = {0};
    AUTO_FREE char *posix =
        is_well_formed(text) ? string_copy(text) : pattern_escape_name_pieces(text);
    if (!pattern_translate(posix, &ascii, err) || !pattern_translate(posix, &any, err)) {
        struct error cause = *err;
        return error_set(err, ERROR_USAGE,
                         "'%.100s%s' is not an extended regular expression that can be used: %s; "
                         "put a backslash before any of ()[]{}*+?| that is part of a name",
                         text, ellipsis, cause.text);
    }
    pattern->has_back_references = any.has_back_references;
    AUTO_FREE char *one_pass = string_format(".*?(?:%s)", buffer_string(&any.text));
    pattern->for_ascii = compile(buffer_string(&ascii.text), 0, err);
    pattern->for_any = compile(buffer_string(&any.text), 0, err);
    pattern->for_one_pass = compile(one_pass, PCRE2_ANCHORED, err);
    if (pattern->for_ascii && pattern->for_any && pattern->for_one_pass)
        return true;
    struct error cause = *err;
    return error_set(err, ERROR_USAGE,
                     "'%.100s%s' is too complex: %s; use lower counts, or several shorter patterns",
                     text, ellipsis, cause.text);
}

static int on_callout(pcre2_callout_block *block, void *context)
{
    (void)context;
    return !pattern_callout_holds(block->callout_number, (const char *)block->subject,
                                  block->current_position);
}

struct pattern *pattern_create(const char *text, struct error *err)
{
    struct pattern *pattern = NEW(struct pattern);
    *pattern = (struct pattern){.text = string_copy(text),
                                .quick_steps = QUICK_STEPS + (uint32_t)strlen(text),
                                .context = pcre2_match_context_create(NULL),
                                .match = pcre2_match_data_create(1, NULL),
                                .thorough_ns_left = THOROUGH_MS * NS_PER_MS};
    bool is_allocated =
        (pattern->context && pattern->match) || error_errno(err, "preparing a regular expression");
    if (!is_allocated || !compile_all(pattern, err)) {
        pattern_destroy(pattern);
        return NULL;
    }
    pcre2_set_heap_limit(pattern->context, MAX_HEAP_KIB);
    pcre2_set_callout(pattern->context, on_callout, NULL);
    return pattern;
}

void pattern_destroy(struct pattern *pattern)
{
    if (!pattern)
        return;
    pcre2_code_free(pattern->for_ascii);
    pcre2_code_free(pattern->for_any);
    pcre2_code_free(pattern->for_one_pass);
    pcre2_match_context_free(pattern->context);
    pcre2_match_data_free(pattern->match);
    free(pattern->workspace);
    free(pattern->text);
    free(pattern);
}

const char *pattern_text(const struct pattern *pattern)
{
    return pattern->text;
}

static int backtrack(struct pattern *pattern, const pcre2_code *code, const char *name,
                     size_t length, uint32_t steps)
{
    pcre2_set_match_limit(pattern->context, steps);
    return pcre2_match(code, (PCRE2_SPTR)name, length, 0, PCRE2_NO_UTF_CHECK, pattern->match,
                       pattern->context);
}

static int follow_all_paths(struct pattern *pattern, const char *name, size_t length)
{
    if (!pattern->workspace)
        pattern->workspace = NEW_ARRAY(int, (size_t)MAX_STATES *INTS_PER_STATE);
    size_t states = (size_t)fmin(sqrt(MAX_STATE_COMPARISONS / ((double)length + 1)), MAX_STATES);
    pcre2_set_match_limit(pattern->context, THOROUGH_STEPS);
    return pcre2_dfa_match(pattern->for_one_pass, (PCRE2_SPTR)name, length, 0,
                           PCRE2_NO_UTF_CHECK | PCRE2_DFA_SHORTEST, pattern->match,
                           pattern->context, pattern->workspace, states * INTS_PER_STATE);
}

static int match_thoroughly(struct pattern *pattern, const char *name, size_t length)
{
    if (pattern->thorough_ns_left < 0)
        return PCRE2_ERROR_MATCHLIMIT;
    int64_t start_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    int status = pattern->has_back_references ? 0 : follow_all_paths(pattern, name, length);
    if (pattern->has_back_references || status == PCRE2_ERROR_DFA_WSSIZE)
        status = backtrack(pattern, pattern->for_one_pass, name, length, THOROUGH_STEPS);
    pattern->thorough_ns_left -= clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
    return status;
}

static bool is_ascii(const char *name)
{
    while (*name && !(*name & 0x80))
        name++;
    return !*name;
}

bool pattern_matches(struct pattern *pattern, const char *name)
{
    if (pattern->failure.kind != ERROR_NONE)
        return false;
    AUTO_FREE char *valid = is_ascii(name) ? NULL : text_copy_utf8(name, strlen(name));
    name = valid ?: name;
    if (strstr(name, pattern->text))
        return true;
    size_t length = strlen(name);
    pattern->thorough_ns_left += (int64_t)length * THOROUGH_NS_PER_BYTE;
    int status = backtrack(pattern, valid ? pattern->for_any : pattern->for_ascii, name, length,
                           pattern->quick_steps);
    if (status < 0 && status != PCRE2_ERROR_NOMATCH)
        status = match_thoroughly(pattern, name, length);
    if (status < 0 && status != PCRE2_ERROR_NOMATCH)
        error_set(&pattern->failure, ERROR_INPUT,
                  "the regular expression '%.100s' exceeds the limit on time or memory for "
                  "matching, at the function '%.100s'; use fewer nested repetitions and back "
                  "references",
                  pattern->text, name);
    return status >= 0;
}

bool pattern_check(const struct pattern *pattern, struct error *err)
{
    if (pattern->failure.kind != ERROR_NONE)
        *err = pattern->failure;
    return pattern->failure.kind == ERROR_NONE;
}
