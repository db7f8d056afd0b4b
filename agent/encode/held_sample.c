/* A held sample is its header, then each array as a varint count and the items, then the raw stack
 * if there is one. Words are stored as struct packed_word. */
#include "agent/encode/held_sample.h"

#include <assert.h>

struct packed_word {
    uint64_t value;
    uint16_t position : 14; /* A stack copy has at most 65,535 bytes, in words of at least four. */
    uint16_t kind : 2;
} __attribute__((packed));

#define PACK_ARRAY(held, array)                                                        \
    do {                                                                               \
        buffer_append_varint(held, (array).count);                                     \
        if ((array).count > 0)                                                         \
            buffer_append(held, (array).items, (array).count * sizeof *(array).items); \
    } while (0)

#define UNPACK_ARRAY(cursor, array)                                                \
    do {                                                                           \
        (array).count = cursor_varint(cursor);                                     \
        ARRAY_RESERVE(array, (array).count + 1);                                   \
        cursor_read(cursor, (array).items, (array).count * sizeof *(array).items); \
    } while (0)

static void pack_words(const struct scrubbed_words *words, struct buffer *held)
{
    buffer_append_varint(held, words->list.count);
    size_t bytes = words->list.count * sizeof(struct packed_word);
    struct packed_word *out = (struct packed_word *)buffer_reserve(held, bytes);
    ARRAY_EACH (word, words->list)
        *out++ = (struct packed_word){word->value, word->position, word->kind};
    held->size += bytes;
}

void held_sample_pack(const struct scrubbed_sample *sample, struct buffer *held)
{
    held->size = 0;
    buffer_append(held, &sample->header, sizeof sample->header);
    PACK_ARRAY(held, sample->kernel_chain);
    PACK_ARRAY(held, sample->user_chain);
    PACK_ARRAY(held, sample->branches);
    PACK_ARRAY(held, sample->runtime_stack);
    pack_words(&sample->registers, held);
    pack_words(&sample->stack, held);
    for (size_t i = 0; i < sample->header.stretch_count; i++) {
        const struct scrubbed_stretch *stretch = &sample->stretches.items[i];
        buffer_append(held, &stretch->header, sizeof stretch->header);
        pack_words(&stretch->stack, held);
    }
    if (sample->raw_stack.left > 0)
        buffer_append(held, sample->raw_stack.at, sample->raw_stack.left);
}

static void unpack_words(struct cursor *c, const struct mappings *mappings,
                         struct scrubbed_words *out)
{
    size_t count = cursor_varint(c);
    const struct packed_word *packed = (const void *)cursor_take_array(c, count, sizeof *packed);
    out->list.count = 0;
    for (size_t i = 0; packed && i < count; i++) {
        struct scrubbed_word word = {
            .value = packed[i].value, .position = packed[i].position, .kind = packed[i].kind};
        if (word.kind == WIRE_WORD_CODE)
            word.mapping = mappings_find(mappings, word.value);
        if (word.kind != WIRE_WORD_CODE || word.mapping)
            ARRAY_PUSH(out->list, word);
    }
}

void held_sample_unpack(const struct buffer *held, const struct mappings *mappings,
                        struct scrubbed_sample *out)
{
    assert(held->data);
    struct cursor c = cursor_over(held->data, held->size);
    cursor_read(&c, &out->header, sizeof out->header);
    UNPACK_ARRAY(&c, out->kernel_chain);
    UNPACK_ARRAY(&c, out->user_chain);
    UNPACK_ARRAY(&c, out->branches);
    UNPACK_ARRAY(&c, out->runtime_stack);
    unpack_words(&c, mappings, &out->registers);
    unpack_words(&c, mappings, &out->stack);
    for (size_t i = 0; i < out->header.stretch_count; i++) {
        struct scrubbed_stretch *stretch = scrubbed_sample_stretch(out, i);
        cursor_read(&c, &stretch->header, sizeof stretch->header);
        unpack_words(&c, mappings, &stretch->stack);
    }
    out->raw_stack = c;
}
