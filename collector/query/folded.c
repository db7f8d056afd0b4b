/* Names are first made safe, which can make two of them equal, and then numbered in alphabetical
 * order. Merging and sorting work on those numbers. */
#include "collector/query/folded.h"

#include "shared/text.h"

struct words {
    ARRAY(struct word {
        char *text;
        uint32_t *number; /* Where its place in the sorted list is to be written. */
    })
    list;
    uint32_t *of_functions, *of_groups;
    const struct profile *profile;
};

static void words_deinit(struct words *words)
{
    ARRAY_EACH (word, words->list)
        free(word->text);
    ARRAY_FREE(words->list);
    free(words->of_functions);
    free(words->of_groups);
}

char *folded_copy_name(const char *name)
{
    char *text = string_copy(name);
    for (char *at = text; (at = strpbrk(at, ";\n"));)
        *at = *at == ';' ? ':' : ' ';
    return text;
}

static void add_word(struct words *words, const char *name, bool is_terminal, uint32_t *number)
{
    char *text = folded_copy_name(*name ? name : "[unknown]");
    for (char *at = text; (at = strchr(at, '\r'));) /* It ends a line for many readers. */
        *at = ' ';
    if (is_terminal) {
        struct buffer printable = {0};
        text_append_printable(&printable, text);
        free(text);
        text = buffer_take_string(&printable);
    }
    ARRAY_PUSH(words->list, (struct word){text, number});
}

static int compare_words(const void *left, const void *right)
{
    const struct word *a = left, *b = right;
    return strcmp(a->text, b->text);
}

static void words_init(struct words *words, const struct profile *profile, bool is_terminal)
{
    words->profile = profile;
    words->of_functions = NEW_ARRAY(uint32_t, profile->functions.count);
    words->of_groups = NEW_ARRAY(uint32_t, profile->groups.list.count);
    for (uint32_t i = 0; i < profile->functions.count; i++)
        add_word(words, profile_function_name(profile, i), is_terminal, &words->of_functions[i]);
    for (uint32_t i = 0; i < profile->groups.list.count; i++)
        add_word(words, names_text(&profile->groups, i), is_terminal, &words->of_groups[i]);
    ARRAY_SORT(words->list, compare_words);
    for (uint32_t i = 0, first_equal = 0; i < words->list.count; i++) {
        if (compare_words(&words->list.items[i], &words->list.items[first_equal]) != 0)
            first_equal = i;
        *words->list.items[i].number = first_equal;
    }
}

static int compare_lines(const void *left, const void *right, void *context)
{
    const struct words *words = context;
    const struct profile_sample *a = left, *b = right;
    int order = COMPARE(words->of_groups[a->group], words->of_groups[b->group]);
    if (order)
        return order;
    const uint32_t *a_frames = profile_frames(words->profile, a->stack);
    const uint32_t *b_frames = profile_frames(words->profile, b->stack);
    uint32_t a_left = words->profile->stacks.items[a->stack].depth;
    uint32_t b_left = words->profile->stacks.items[b->stack].depth;
    while (a_left > 0 && b_left > 0) {
        uint32_t a_word = words->of_functions[a_frames[--a_left]];
        uint32_t b_word = words->of_functions[b_frames[--b_left]];
        if (a_word != b_word)
            return COMPARE(a_word, b_word);
    }
    return COMPARE(a_left, b_left);
}

static void format_line(struct buffer *line, const struct words *words,
                        const struct profile_sample *sample, uint64_t number)
{
    const uint32_t *frames = profile_frames(words->profile, sample->stack);
    line->size = 0;
    buffer_append_string(line, words->list.items[words->of_groups[sample->group]].text);
    for (uint32_t level = words->profile->stacks.items[sample->stack].depth; level-- > 0;) {
        buffer_append_byte(line, ';');
        buffer_append_string(line, words->list.items[words->of_functions[frames[level]]].text);
    }
    buffer_append_byte(line, ' ');
    buffer_append_decimal(line, number);
    buffer_append_byte(line, '\n');
}

void folded_write(struct profile *profile, struct folded_settings settings, FILE *out)
{
    if (profile->samples.count == 0)
        return;
    SCOPED(words) words = {0};
    words_init(&words, profile, settings.is_terminal);
    profile_merge_stacks(profile, words.of_functions);
    struct profile_sample *samples = profile->samples.items;
    size_t count = profile->samples.count;
    qsort_r(samples, count, sizeof *samples, compare_lines, &words);

    SCOPED_BUFFER line = {0};
    for (size_t i = 0; i < count && !ferror(out); i++) {
        struct cost cost = samples[i].cost;
        /* Groups whose names became equal are still apart. */
        while (i + 1 < count && compare_lines(&samples[i], &samples[i + 1], &words) == 0)
            cost_add(&cost, samples[++i].cost);
        format_line(&line, &words, &samples[i], settings.weights ? cost.weight : cost.count);
        fwrite(line.data, 1, line.size, out);
    }
}
