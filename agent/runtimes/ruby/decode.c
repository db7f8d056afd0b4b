#include "agent/runtimes/ruby/decode.h"

#include "agent/runtimes/ruby/layout.h"

static char *copy_text(struct cursor text)
{
    return string_copy_n(text.left ? (const char *)text.at : "", text.left);
}

/* Returns the method at the end of a label such as "rescue in block (2 levels) in turn". */
static const char *find_method(const char *label)
{
    for (const char *in; (in = strstr(label, " in "));)
        label = in + strlen(" in ");
    return label;
}

static void decode_name(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                        struct runtime_function *out)
{
    AUTO_FREE char *label = copy_text(texts[RUBY_TEXT_LABEL]);
    AUTO_FREE char *owner = copy_text(texts[RUBY_TEXT_CLASS]);
    const char *method = find_method(label);
    const char *separator = parts->numbers[RUBY_NUMBER_IS_SINGLETON] ? "." : "#";
    out->name = string_format("%.*s%s%s%s", (int)(method - label), label, owner,
                              *owner ? separator : "", method);
    if (strcmp(out->name, label) != 0)
        out->symbol = TAKE(label);
}

/* Says that the entry with this rank, counted from 1, starts at a position. */
static void add_line(struct cursor entries, uint64_t rank, uint32_t position,
                     struct runtime_function *out)
{
    struct cursor entry = cursor_from(entries, (rank - 1) * RUBY_LINE_ENTRY_BYTES);
    int32_t line = (int32_t)cursor_u32(&entry);
    runtime_function_add_line(out, position, (uint32_t)MAX(line, 0));
}

/* Where the copy of either text has been cut, the line is 0. */
static void decode_lines(struct cursor index, struct cursor entries, uint32_t code_words,
                         struct runtime_function *out)
{
    if (index.left == 0 && entries.left == RUBY_LINE_ENTRY_BYTES) {
        add_line(entries, 1, 0, out);
        runtime_function_add_line(out, code_words, 0);
        return;
    }
    uint32_t position = 0;
    for (uint64_t word = 0, rank = 0; position < code_words; position++) {
        if (position < RUBY_RANKED_POSITIONS) {
            word = position % RUBY_RANKS_IN_WORD ? word >> 7 : cursor_u64(&index);
            rank = word & 127;
        } else {
            uint32_t bit = position - RUBY_RANKED_POSITIONS;
            if (bit % RUBY_BLOCK_POSITIONS == 0)
                cursor_take(&index, RUBY_BLOCK_BYTES - RUBY_BLOCK_POSITIONS / 8);
            word = bit % 64 ? word >> 1 : cursor_u64(&index);
            rank += word & 1;
        }
        if (index.failed)
            break;
        add_line(entries, rank, position, out);
    }
    runtime_function_add_line(out, position, 0);
}

bool ruby_decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                 struct runtime_function *out)
{
    if (texts[RUBY_TEXT_LABEL].left == 0)
        return false;
    decode_name(parts, texts, out);
    if (texts[RUBY_TEXT_FILE].left > 0)
        out->file = copy_text(texts[RUBY_TEXT_FILE]);
    decode_lines(texts[RUBY_TEXT_INDEX], texts[RUBY_TEXT_LINES],
                 (uint32_t)parts->numbers[RUBY_NUMBER_CODE_WORDS], out);
    return true;
}
