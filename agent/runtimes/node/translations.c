#include "agent/runtimes/node/translations.h"

enum opcode {
    INTERPRETED_FRAME_WITH_RETURN = 0,
    INTERPRETED_FRAME = 1,
    BEGIN = 14,
    BEGIN_WITH_FEEDBACK = 15,
    /* Repeats instructions of an earlier translation. A greater opcode holds their number itself.
     */
    MATCH_PREVIOUS = 44,
    OPCODE_COUNT = 45,
};

static const uint8_t operand_counts[OPCODE_COUNT] = {6, 4, 3, 3, 2, 1, 3, 4, 3, 3, 3, 1, 0, 0, 3,
                                                     3, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                                                     1, 1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 2, 1};

struct instruction {
    uint8_t opcode;
    uint64_t operands[6];
};

int64_t translations_find_exit(struct cursor safepoints, uint64_t offset)
{
    cursor_u32(&safepoints); /* The number of stack slots. */
    uint32_t count = cursor_u32(&safepoints), sizes = cursor_u32(&safepoints);
    cursor_u32(&safepoints); /* The number of tagged ones. */
    size_t register_bytes = sizes >> 1 & 7, pc_bytes = sizes >> 4 & 7, exit_bytes = sizes >> 7 & 7;
    bool has_exits = sizes & 1;
    for (uint32_t i = 0; has_exits && i < count && !safepoints.failed; i++) {
        uint64_t return_offset = cursor_uint(&safepoints, pc_bytes);
        /* These two are stored plus 1. */
        int64_t number = (int64_t)cursor_uint(&safepoints, exit_bytes) - 1;
        uint64_t exit_offset = cursor_uint(&safepoints, pc_bytes) - 1;
        cursor_take(&safepoints, 1 + register_bytes);
        if (!safepoints.failed && (return_offset == offset || exit_offset == offset))
            return number;
    }
    return -1;
}

static struct instruction read_instruction(struct cursor *code)
{
    struct instruction read = {cursor_u8(code)};
    if (read.opcode >= OPCODE_COUNT)
        return (struct instruction){MATCH_PREVIOUS, {read.opcode - OPCODE_COUNT}};
    for (size_t i = 0; i < operand_counts[read.opcode]; i++)
        read.operands[i] = cursor_varint(code);
    return read;
}

static bool is_begin(const struct instruction *instruction)
{
    return instruction->opcode == BEGIN || instruction->opcode == BEGIN_WITH_FEEDBACK;
}

/* A frame's operands have their sign in the lowest bit. */
static bool note_frame(const struct instruction *instruction, struct translated_frames *out)
{
    if (instruction->opcode > INTERPRETED_FRAME)
        return true;
    if (out->count == TRANSLATIONS_MAX_FRAMES)
        return false;
    uint64_t offset = instruction->operands[0];
    out->frames[out->count++] = (struct translated_frame){
        offset & 1 ? 0 : (uint32_t)(offset >> 1), (uint32_t)(instruction->operands[1] >> 1)};
    return true;
}

bool translations_read(struct cursor translations, uint64_t start, struct translated_frames *out)
{
    out->count = 0;
    if (!translations.at || start >= translations.left)
        return false;
    struct cursor code = cursor_from(translations, start);
    struct instruction begin = read_instruction(&code);
    if (!is_begin(&begin) || begin.operands[0] > start)
        return false;
    /* The earlier translation is read in step with this one, and may be the shorter. */
    struct cursor earlier = cursor_from(translations, start - begin.operands[0]);
    read_instruction(&earlier);
    while (code.left > 0) {
        struct instruction own = read_instruction(&code);
        if (is_begin(&own))
            break;
        bool is_match = own.opcode == MATCH_PREVIOUS;
        for (uint64_t left = is_match ? own.operands[0] : 1; left > 0; left--) {
            struct instruction repeated = read_instruction(&earlier);
            if ((is_match && earlier.failed) || !note_frame(is_match ? &repeated : &own, out))
                return false;
        }
    }
    return !code.failed && out->count > 0;
}
