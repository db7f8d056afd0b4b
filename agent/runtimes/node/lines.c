#include "agent/runtimes/node/lines.h"

#include "shared/base/memory.h"

#define MAX_BYTES (1 * MIB)
#define MAX_SOURCE_CHARACTERS (64 * MIB)

enum {
    BLOCK_CHARACTERS = 1024,
    BLOCKS_IN_READ = 16,
};

/* For each block that has been read so far, how many lines end before its end. */
struct block_counts {
    ARRAY(uint32_t) totals;
};

struct node_lines {
    struct map scripts;
    size_t bytes;
};

struct node_lines *node_lines_create(void)
{
    return NEW(struct node_lines);
}

static void clear(struct node_lines *lines)
{
    MAP_EACH (entry, &lines->scripts) {
        struct block_counts *counts = map_pointer(entry->value);
        ARRAY_FREE(counts->totals);
        free(counts);
    }
    map_deinit(&lines->scripts);
    *lines = (struct node_lines){0};
}

void node_lines_destroy(struct node_lines *lines)
{
    if (lines)
        clear(lines);
    free(lines);
}

/* Characters that have been read, followed by one more, which is 0 at the source's end. */
union characters {
    uint8_t narrow[BLOCKS_IN_READ * BLOCK_CHARACTERS + 1];
    uint16_t wide[BLOCKS_IN_READ * BLOCK_CHARACTERS + 1];
};

static bool read_characters(struct process_memory *memory, const struct node_source *source,
                            size_t first, size_t count, union characters *out)
{
    if (source->is_wide)
        out->wide[count] = 0;
    else
        out->narrow[count] = 0;
    count += first + count < source->length;
    return memory->read(memory, source->runtime_addr + (first << source->is_wide), out,
                        count << source->is_wide);
}

/* In JavaScript, a line ends with LF, CR, CR LF, U+2028 or U+2029. */
static uint32_t count_ends(const union characters *text, bool is_wide, size_t first, size_t end)
{
    uint32_t count = 0;
    for (size_t i = first; is_wide && i < end; i++)
        count += (text->wide[i] == '\n') | ((text->wide[i] | 1) == 0x2029) |
                 ((text->wide[i] == '\r') & (text->wide[i + 1] != '\n'));
    for (size_t i = first; !is_wide && i < end; i++)
        count +=
            (text->narrow[i] == '\n') | ((text->narrow[i] == '\r') & (text->narrow[i + 1] != '\n'));
    return count;
}

static uint32_t total_before(const struct block_counts *counts, size_t block)
{
    return block ? counts->totals.items[block - 1] : 0;
}

static struct block_counts *find_counts(struct node_lines *lines, struct map_key key)
{
    if (lines->bytes + map_bytes(&lines->scripts) > MAX_BYTES)
        clear(lines);
    struct block_counts *counts = map_get_pointer(&lines->scripts, key);
    if (!counts) {
        counts = NEW(struct block_counts);
        map_put_pointer(&lines->scripts, key, counts);
        lines->bytes += sizeof *counts;
    }
    return counts;
}

uint32_t node_lines_find(struct node_lines *lines, struct process_memory *memory,
                         const struct node_source *source, uint32_t position)
{
    if (position > source->length || position > MAX_SOURCE_CHARACTERS)
        return 0;
    union characters text;
    struct block_counts *counts = find_counts(lines, source->key);
    size_t block = position / BLOCK_CHARACTERS, rest = position % BLOCK_CHARACTERS;
    while (counts->totals.count < block) {
        size_t first = counts->totals.count, count = MIN(block - first, BLOCKS_IN_READ);
        if (!read_characters(memory, source, first * BLOCK_CHARACTERS, count * BLOCK_CHARACTERS,
                             &text))
            return 0;
        for (size_t i = 0; i < count; i++) {
            uint32_t total = total_before(counts, first + i) +
                             count_ends(&text, source->is_wide, i * BLOCK_CHARACTERS,
                                        (i + 1) * BLOCK_CHARACTERS);
            ARRAY_PUSH(counts->totals, total);
        }
        lines->bytes += 2 * count * sizeof(uint32_t); /* An array may be half empty. */
    }
    if (!read_characters(memory, source, position - rest, rest, &text))
        return 0;
    return 1 + total_before(counts, block) + count_ends(&text, source->is_wide, 0, rest);
}

void node_lines_forget(struct node_lines *lines, const struct node_source *source)
{
    struct block_counts *counts = map_get_pointer(&lines->scripts, source->key);
    if (counts)
        counts->totals.count = 0;
}
