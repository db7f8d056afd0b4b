/* The lines must be sorted, and equal lines merged, but comparing their text would be slow. So
 * every frame name and thread name is escaped once, into a "word", and the words are numbered in
 * alphabetical order. Escaping can make two names equal, and they then share a number. The stacks
 * are numbered in the same way. Each line can then be sorted and merged as a pair of numbers. */
#include "collector/query/export/folded.h"

#include <assert.h>

#include "shared/base/text.h"

struct words {
    ARRAY(struct word {
        char *text;
        size_t length;
        uint32_t *number; /* Where to store this word's index once the list is sorted. */
    })
    list;
    /* The index in `list` of the name of each distinct frame and of each thread. */
    uint32_t *of_frames, *of_groups;
};

static void words_deinit(struct words *words)
{
    ARRAY_EACH (word, words->list)
        free(word->text);
    ARRAY_FREE(words->list);
    free(words->of_frames);
    free(words->of_groups);
}

char *folded_copy_name(const char *name)
{
    char *text = string_copy(name);
    for (char *at = strpbrk(text, ";\n"); at; at = strpbrk(at, ";\n"))
        *at = *at == ';' ? ':' : ' ';
    return text;
}

static void add_word(struct words *words, const char *name, bool is_terminal, uint32_t *number)
{
    char *text = folded_copy_name(*name ? name : "[unknown]");
    /* Many programs take a carriage return for the end of a line. */
    for (char *at = strchr(text, '\r'); at; at = strchr(at, '\r'))
        *at = ' ';
    if (is_terminal) {
        struct buffer printable = {0};
        text_append_printable(&printable, text);
        free(text);
        text = buffer_take_string(&printable);
    }
    ARRAY_PUSH(words->list, (struct word){text, strlen(text), number});
}

static int compare_words(const void *left, const void *right)
{
    const struct word *a = left, *b = right;
    return strcmp(a->text, b->text);
}

static void words_init(struct words *words, const struct profile *profile, bool is_terminal)
{
    words->of_frames = NEW_ARRAY(uint32_t, profile->frames.count);
    words->of_groups = NEW_ARRAY(uint32_t, profile->group_names.list.count);
    for (uint32_t i = 0; i < profile->frames.count; i++)
        add_word(words, profile_frame_name(profile, i), is_terminal, &words->of_frames[i]);
    for (uint32_t i = 0; i < profile->group_names.list.count; i++)
        add_word(words, names_text(&profile->group_names, i), is_terminal, &words->of_groups[i]);
    ARRAY_SORT(words->list, compare_words);
    for (uint32_t i = 0, first_equal = 0; i < words->list.count; i++) {
        if (compare_words(&words->list.items[i], &words->list.items[first_equal]) != 0)
            first_equal = i;
        *words->list.items[i].number = first_equal;
    }
}

struct sibling {
    uint32_t parent, word, node;
};

static int compare_siblings(const void *left, const void *right)
{
    const struct sibling *a = left, *b = right;
    return COMPARE(a->parent, b->parent) ?: COMPARE(a->word, b->word);
}

/* Returns for each node the position of its stack in alphabetical order. Stacks with the same words
 * get the same position. The caller frees the array. */
static uint32_t *number_stacks(const struct profile *profile, const struct words *words)
{
    size_t count = profile->nodes.count;
    AUTO_FREE uint32_t *firsts = profile_match_nodes(profile, words->of_frames);
    /* The number of descendants of each node, where nodes with the same names count once. */
    AUTO_FREE uint32_t *sizes = NEW_ARRAY(uint32_t, count);
    AUTO_FREE ARRAY(struct sibling) siblings = {0};
    for (uint32_t i = (uint32_t)count; i-- > 1;) {
        const struct profile_node *node = &profile->nodes.items[i];
        if (firsts[i] != i)
            continue;
        ARRAY_PUSH(siblings,
                   (struct sibling){firsts[node->parent], words->of_frames[node->frame], i});
        sizes[firsts[node->parent]] += sizes[i] + 1;
    }
    ARRAY_SORT(siblings, compare_siblings);

    /* Siblings are sorted by their parent's index, and a parent precedes its children in the
     * profile. A parent's position in the order is therefore known before its children are
     * reached. */
    uint32_t *numbers = NEW_ARRAY(uint32_t, count), next = 0;
    ARRAY_EACH (sibling, siblings) {
        if (sibling == siblings.items || sibling[-1].parent != sibling->parent)
            next = numbers[sibling->parent] + 1;
        numbers[sibling->node] = next;
        next += sizes[sibling->node] + 1;
    }
    for (size_t i = 0; i < count; i++)
        numbers[i] = numbers[firsts[i]];
    return numbers;
}

struct line {
    /* The thread name's alphabetical rank in the high half, and the stack's in the low. */
    uint64_t key;
    uint32_t sample;
};

static int compare_lines(const void *left, const void *right)
{
    const struct line *a = left, *b = right;
    return COMPARE(a->key, b->key);
}

static void append_word(struct buffer *text, const struct words *words, uint32_t number, char end)
{
    assert(words->list.items);
    buffer_append(text, words->list.items[number].text, words->list.items[number].length);
    buffer_append_byte(text, (uint8_t)end);
}

void folded_write(const struct profile *profile, struct folded_settings settings, FILE *out)
{
    SCOPED(words) words = {0};
    words_init(&words, profile, settings.is_terminal);
    const struct profile_sample *samples = profile->samples.items;
    size_t count = profile->samples.count;
    AUTO_FREE uint32_t *numbers = number_stacks(profile, &words);
    AUTO_FREE struct line *lines = NEW_ARRAY(struct line, count);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t thread = words.of_groups[samples[i].group];
        lines[i] = (struct line){thread << 32 | numbers[samples[i].stack], i};
    }
    qsort(lines, count, sizeof *lines, compare_lines);

    SCOPED_BUFFER text = {0};
    SCOPED(profile_stack) frames = {0};
    for (size_t i = 0; i < count && !ferror(out); i++) {
        const struct profile_sample *sample = &samples[lines[i].sample];
        struct cost cost = sample->cost;
        while (i + 1 < count && lines[i + 1].key == lines[i].key)
            cost_add(&cost, samples[lines[++i].sample].cost);
        profile_read_stack(profile, sample->stack, &frames);
        text.size = 0;
        append_word(&text, &words, words.of_groups[sample->group], ';');
        for (size_t level = frames.frames.count; level-- > 0;)
            append_word(&text, &words, words.of_frames[frames.frames.items[level]],
                        level ? ';' : ' ');
        buffer_append_decimal(&text, settings.weights ? cost.weight : cost.count);
        buffer_append_byte(&text, '\n');
        fwrite(text.data, 1, text.size, out);
    }
}
