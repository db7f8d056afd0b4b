/* Walks CPython's frames.
 *
 * The walk finds the thread's state in the interpreter's list of threads. That needs no knowledge
 * of the C library's thread-local storage, and works while the thread has released the GIL. A
 * thread can have a state in each subinterpreter. Their frames are joined in the order of the list
 * of interpreters, which has the newest first and the main one last.
 *
 * The frames are a linked list in every version. What differs is how to tell which of them run in
 * one native call of the interpreter's loop:
 *
 *   3.8 to 3.10   Each frame has a call of its own, which the collector finds by its function.
 *                 3.10 has cframes, but they are often out of step with the frames.
 *   3.11, 3.12    A call runs many frames. Its `cframe` on the native stack points to the first.
 *   3.13 onwards  A call runs many frames, and links a shim frame on the native stack after them.
 *
 * 3.12 has shim frames too, and from 3.15 on every list ends with one that is not on the stack. */
#pragma once
#include "agent/runtimes/python/layout.h"
#include "agent/runtimes/walk_read.h"

enum python_phase {
    PYTHON_START,
    PYTHON_SEARCH,
    PYTHON_CHECK,
    PYTHON_FRAMES,
    PYTHON_BOUNDARY,
    PYTHON_LOST,
};

enum {
    PYTHON_OWNED_BY_GENERATOR = 1,
    PYTHON_FIRST_SHIM_OWNER = 3,
    PYTHON_TAG_BITS = 7, /* From 3.14 on, a frame's reference to its code has flags here. */
    PYTHON_INSTRUCTION_BYTES = 2,
    PYTHON_MAX_CHECKED_FRAMES = 16,
    PYTHON_MAX_CFRAME_DISTANCE = 1 << 16,
    /* A state's id is a pthread_t. That is the thread pointer on x86-64, and lies a little below it
     * on arm64. */
    PYTHON_MAX_PTHREAD_BYTES = 4096,
};

struct python_state {
    uint32_t phase;
    uint32_t has_open_call; /* Whether a frame has been found since the last boundary. */
    uint64_t interpreter;   /* The next one to search. */
    uint64_t frame, cframe;
    uint64_t outer_frame; /* The innermost frame of the previous cframe. */
    union {
        uint64_t thread; /* While searching, the next state to try. */
        struct {
            uint64_t frame, count, has_near_previous;
        } check;
        uint64_t span[PYTHON_SPAN_WORDS]; /* What python_read_span has read. */
    };
};
_Static_assert(sizeof(struct python_state) <= WALK_STATE_WORDS * sizeof(uint64_t), "");

WALK_INLINE const struct python_layout *python_layout(const struct walk *walk)
{
    return (const void *)walk->target.layout;
}

WALK_INLINE const struct python_offsets *python_offsets(const struct walk *walk)
{
    return &python_layout(walk)->offsets;
}

WALK_INLINE struct python_state *python_state(struct walk *walk)
{
    return (void *)walk->state;
}

/* Limits a value in a way that the verifier can follow. */
WALK_INLINE uint64_t python_at_most(uint64_t value, uint64_t limit)
{
    __asm__ volatile("" : "+r"(value));
    if (value > limit)
        value = limit;
    __asm__ volatile("" : "+r"(value));
    return value;
}

WALK_INLINE void python_read_span(struct walk *walk, uint64_t object, struct python_span span)
{
    struct python_state *state = python_state(walk);
    walk_read(walk, object + span.start, state->span,
              (uint32_t)python_at_most(span.size, sizeof state->span));
}

/* Returns a member of the span that was read last. The caller cuts it to the member's size. */
WALK_INLINE uint64_t python_member(struct walk *walk, struct python_span span, uint64_t offset)
{
    uint64_t word = python_at_most((offset - span.start) / 8, PYTHON_SPAN_WORDS - 1);
    return python_state(walk)->span[word] >> offset % 8 * 8;
}

/* Returns whether a type object is the built-in one with that ELF address and name. The address is
 * not enough, because the binary may not export it, or the dynamic linker may have moved the type
 * into a program that embeds Python. `size` counts the NUL, and is at most 8. */
WALK_INLINE bool python_is_type(struct walk *walk, uint64_t type, uint64_t elf_addr, uint64_t name,
                                uint32_t size)
{
    if (type == walk->target.load_bias + elf_addr)
        return true;
    uint64_t found = 0;
    walk_read(walk, walk_u64(walk, type + python_offsets(walk)->type_name), &found, size);
    return found == name;
}

/* The names "code", "str" and "bytes" as little-endian words. BPF has no string constants here. */
#define PYTHON_CODE_NAME UINT64_C(0x65646f63)
#define PYTHON_STRING_NAME UINT64_C(0x727473)
#define PYTHON_BYTES_NAME UINT64_C(0x7365747962)

/* Moves to a cframe of 3.11 or 3.12, and returns the previous one. */
WALK_INLINE uint64_t python_enter_cframe(struct walk *walk, uint64_t cframe)
{
    const struct python_offsets *at = python_offsets(walk);
    struct python_state *state = python_state(walk);
    uint64_t previous = walk_u64(walk, cframe + at->cframe_previous);
    state->cframe = cframe;
    state->outer_frame = previous ? walk_u64(walk, previous + at->cframe_frame) : 0;
    return previous;
}

/* 3.11 and 3.12 link a cframe a few instructions before they fill it. Meanwhile it holds whatever
 * was on the stack, often a frame that has returned or yielded. Such a frame does not lead to those
 * of the previous cframe, and then the walk starts there instead. If the link to that cframe is not
 * filled either, the walk is lost. */
WALK_INLINE void python_start_check(struct walk *walk, uint64_t thread, uint64_t cframe)
{
    const struct python_offsets *at = python_offsets(walk);
    struct python_state *state = python_state(walk);
    uint64_t previous = python_enter_cframe(walk, cframe), root = thread + at->thread_root_cframe;
    uint64_t frame = state->frame = walk_u64(walk, cframe + at->cframe_frame);
    bool is_popped = frame >= walk_u64(walk, thread + at->thread_stack_top) &&
                     frame < walk_u64(walk, thread + at->thread_stack_limit);
    state->check.frame = is_popped ? 0 : frame;
    state->check.count = 0;
    state->check.has_near_previous = previous - cframe < PYTHON_MAX_CFRAME_DISTANCE;
    state->phase = PYTHON_CHECK;
    /* Only the root has no frames, and the cframe that a greenlet puts next to it. */
    if (!state->outer_frame && previous != root &&
        walk_u64(walk, previous + at->cframe_previous) != root)
        state->phase = PYTHON_LOST;
}

/* Starts on the frames of a thread state, if it is the sampled thread's and has some. */
WALK_INLINE bool python_try_thread(struct walk *walk, uint64_t thread)
{
    const struct python_offsets *at = python_offsets(walk);
    struct python_state *state = python_state(walk);
    if (walk->thread_pointer - walk_u64(walk, thread + at->thread_id) >= PYTHON_MAX_PTHREAD_BYTES)
        return false;
    if (at->thread_frame) {
        state->frame = walk_u64(walk, thread + at->thread_frame);
        if (!state->frame)
            return false;
        state->phase = PYTHON_FRAMES;
    } else {
        uint64_t cframe = walk_u64(walk, thread + at->thread_cframe);
        if (cframe == thread + at->thread_root_cframe)
            return false;
        python_start_check(walk, thread, cframe);
    }
    walk->remembered = thread;
    return true;
}

WALK_INLINE enum walk_step python_start(struct walk *walk)
{
    const struct python_layout *layout = python_layout(walk);
    struct python_state *state = python_state(walk);
    uint64_t first = walk_u64(walk, walk->target.load_bias + layout->runtime +
                                        layout->offsets.runtime_interpreters);
    if (!first)
        return WALK_ROOT;
    bool is_alone = !walk_u64(walk, first + layout->offsets.interpreter_next);
    if (is_alone && walk->remembered && python_try_thread(walk, walk->remembered) &&
        !walk->has_failed)
        return WALK_AGAIN;
    walk->has_failed = false;
    state->phase = PYTHON_SEARCH;
    state->interpreter = first;
    state->thread = 0;
    return WALK_AGAIN;
}

WALK_INLINE enum walk_step python_search(struct walk *walk)
{
    const struct python_offsets *at = python_offsets(walk);
    struct python_state *state = python_state(walk);
    uint64_t thread = state->thread;
    if (thread) {
        if (!python_try_thread(walk, thread))
            state->thread = walk_u64(walk, thread + at->thread_next);
        return WALK_AGAIN;
    }
    if (!state->interpreter)
        return WALK_ROOT;
    state->thread = walk_u64(walk, state->interpreter + at->interpreter_threads);
    state->interpreter = walk_u64(walk, state->interpreter + at->interpreter_next);
    return WALK_AGAIN;
}

/* Follows the innermost frames, to see whether they lead to those of the previous cframe. */
WALK_INLINE enum walk_step python_check(struct walk *walk)
{
    struct python_state *state = python_state(walk);
    uint64_t frame = state->check.frame;
    if (frame && frame != state->outer_frame && state->check.count++ < PYTHON_MAX_CHECKED_FRAMES) {
        state->check.frame = walk_u64(walk, frame + python_offsets(walk)->frame_previous);
        walk->has_failed = false;
        return WALK_AGAIN;
    }
    if (!frame && state->outer_frame) {
        if (!state->check.has_near_previous)
            return WALK_FAILED;
        state->frame = state->outer_frame;
    }
    state->phase = state->frame == state->outer_frame ? PYTHON_BOUNDARY : PYTHON_FRAMES;
    return WALK_AGAIN;
}

WALK_INLINE enum walk_step python_boundary(struct walk *walk, uint64_t stack_addr)
{
    uint64_t loop = python_layout(walk)->loop;
    walk->frame.stack_addr = stack_addr;
    walk->frame.loop_addr = loop ? walk->target.load_bias + loop : 0;
    python_state(walk)->has_open_call = false;
    return WALK_BOUNDARY;
}

/* Ends a call of the loop, up to 3.12. */
WALK_INLINE enum walk_step python_leave_call(struct walk *walk)
{
    struct python_state *state = python_state(walk);
    uint64_t cframe = state->cframe;
    if (cframe && state->frame)
        python_enter_cframe(walk, walk_u64(walk, cframe + python_offsets(walk)->cframe_previous));
    state->phase = PYTHON_FRAMES;
    return python_boundary(walk, cframe);
}

/* Reads a frame of 3.11 or later from the span. */
WALK_INLINE enum walk_step python_inline_frame(struct walk *walk, uint64_t frame, uint64_t code,
                                               uint64_t instruction)
{
    const struct python_offsets *at = python_offsets(walk);
    struct python_span span = python_layout(walk)->frame_span;
    struct python_state *state = python_state(walk);
    uint8_t owner = (uint8_t)python_member(walk, span, at->frame_owner);
    bool is_shim = owner >= PYTHON_FIRST_SHIM_OWNER;
    /* A generator may lose its link an instruction before it stops being the innermost frame. The
     * list then ends without a shim, and the walk fails there. */
    bool can_end_call = is_shim || python_layout(walk)->minor == 11;
    if (at->thread_cframe && can_end_call && state->frame == state->outer_frame)
        state->phase = PYTHON_BOUNDARY;
    if (is_shim) {
        bool is_base = !state->frame && !state->has_open_call;
        return at->thread_cframe || is_base ? WALK_AGAIN : python_boundary(walk, frame);
    }
    state->has_open_call = true;

    uint64_t bytecode = code + at->code_size;
    uint32_t copy = at->code_copies ? (uint32_t)python_member(walk, span, at->frame_copy_index) : 0;
    if (copy)
        bytecode = walk_u64(walk, walk_u64(walk, code + at->code_copies) + at->copies_entries +
                                      copy * sizeof(uint64_t));
    int64_t offset = (int64_t)(instruction - bytecode);
    /* Python's own backtraces leave out a frame that is still being set up. The frame that it puts
     * between a class's caller and __init__ always counts as such. */
    int64_t first_traceable = walk_u32(walk, code + at->code_first_traceable);
    walk->has_failed &= walk->failed_addr != code + at->code_first_traceable; /* An absent page. */
    if (owner != PYTHON_OWNED_BY_GENERATOR && offset < first_traceable * PYTHON_INSTRUCTION_BYTES)
        return WALK_AGAIN;
    walk->frame.function_addr = code;
    walk->frame.position = offset > 0 ? (uint32_t)offset : 0;
    return WALK_FRAME;
}

WALK_INLINE enum walk_step python_next_frame(struct walk *walk)
{
    const struct python_layout *layout = python_layout(walk);
    const struct python_offsets *at = &layout->offsets;
    struct python_state *state = python_state(walk);
    uint64_t frame = state->frame;
    if (!frame) {
        state->phase = PYTHON_SEARCH;
        state->thread = 0;
        return state->has_open_call ? WALK_FAILED : WALK_AGAIN;
    }
    python_read_span(walk, frame, layout->frame_span);
    state->frame = python_member(walk, layout->frame_span, at->frame_previous);
    uint64_t code =
        python_member(walk, layout->frame_span, at->frame_code) & ~(uint64_t)PYTHON_TAG_BITS;
    uint64_t instruction = python_member(walk, layout->frame_span, at->frame_instruction);
    if (layout->minor >= 11)
        return python_inline_frame(walk, frame, code, instruction);

    /* The instruction is -1 at first. It counts bytes, or in 3.10 instructions. */
    uint32_t position = (int32_t)instruction > 0 ? (uint32_t)instruction : 0;
    walk->frame.function_addr = code;
    walk->frame.position = layout->minor == 10 ? position * PYTHON_INSTRUCTION_BYTES : position;
    state->phase = PYTHON_BOUNDARY;
    return WALK_FRAME;
}

WALK_INLINE enum walk_step python_step(struct walk *walk)
{
    switch (python_state(walk)->phase) {
    case PYTHON_START:
        return python_start(walk);
    case PYTHON_SEARCH:
        return python_search(walk);
    case PYTHON_CHECK:
        return python_check(walk);
    case PYTHON_BOUNDARY:
        return python_leave_call(walk);
    case PYTHON_LOST:
        return WALK_FAILED;
    default:
        return python_next_frame(walk);
    }
}

/* Sets a text to the characters of a str, and returns their width, or 0 if it is no plain str. */
WALK_INLINE uint64_t python_locate_string(struct walk *walk, unsigned index, uint64_t string)
{
    const struct python_layout *layout = python_layout(walk);
    const struct python_offsets *at = &layout->offsets;
    struct python_span span = layout->string_span;
    python_read_span(walk, string, span);
    uint64_t bits = python_member(walk, span, at->string_state) >> at->string_kind_bit % 32;
    uint64_t width = bits & 7, is_compact = bits >> 3 & 1, is_ascii = bits >> 4 & 1;
    if (!is_compact || !python_is_type(walk, python_member(walk, span, at->object_type),
                                       layout->string_type, PYTHON_STRING_NAME, sizeof "str"))
        return 0;
    walk_set_text(walk, index,
                  string + (is_ascii ? at->string_ascii_data : at->string_compact_data),
                  python_member(walk, span, at->string_length) * width);
    return width;
}

WALK_INLINE bool python_locate(struct walk *walk, const struct walk_frame *frame)
{
    const struct python_layout *layout = python_layout(walk);
    const struct python_offsets *at = &layout->offsets;
    uint64_t code = frame->function_addr, *numbers = walk->parts.numbers;
    python_read_span(walk, code, layout->code_span);
    if (!python_is_type(walk, python_member(walk, layout->code_span, at->object_type),
                        layout->code_type, PYTHON_CODE_NAME, sizeof "code"))
        return false;
    uint64_t name = python_member(walk, layout->code_span, at->code_name);
    uint64_t file = python_member(walk, layout->code_span, at->code_file);
    uint64_t lines = python_member(walk, layout->code_span, at->code_lines);
    numbers[PYTHON_NUMBER_FIRST_LINE] =
        (uint32_t)python_member(walk, layout->code_span, at->code_first_line);
    numbers[PYTHON_NUMBER_MINOR] = layout->minor;
    numbers[PYTHON_NUMBER_NAME_WIDTH] = python_locate_string(walk, PYTHON_TEXT_NAME, name);
    numbers[PYTHON_NUMBER_FILE_WIDTH] = python_locate_string(walk, PYTHON_TEXT_FILE, file);

    python_read_span(walk, lines, layout->bytes_span);
    if (python_is_type(walk, python_member(walk, layout->bytes_span, at->object_type),
                       layout->bytes_type, PYTHON_BYTES_NAME, sizeof "bytes"))
        walk_set_text(walk, PYTHON_TEXT_LINES, lines + at->bytes_data,
                      python_member(walk, layout->bytes_span, at->bytes_size));
    return numbers[PYTHON_NUMBER_NAME_WIDTH] != 0;
}
