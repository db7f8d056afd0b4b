/* Walks CPython's frames. It finds the thread's state in the interpreter's list of threads, which
 * needs no knowledge of the C library's thread-local storage, and works while the thread has
 * released the GIL. */
#pragma once
#include "agent/runtimes/python/layout.h"
#include "agent/runtimes/walk_read.h"

enum python_phase {
    PYTHON_START,
    PYTHON_SEARCH,
    PYTHON_FRAMES,
    PYTHON_BOUNDARY,
};

struct python_state {
    uint64_t phase;
    uint64_t interpreter, thread, cframe, frame;
};

/* Starts on the frames of a thread state, if it is the sampled thread's and is running some. A
 * thread can have a state in each subinterpreter. A state's id is a pthread_t, which is the thread
 * pointer on x86-64, and lies less than a page below it on arm64. */
WALK_INLINE bool python_try_thread(struct walk *walk, const struct python_layout *layout,
                                   struct python_state *state, uint64_t thread)
{
    if (walk->thread_pointer - walk_u64(walk, thread + layout->thread_id) >= 4096)
        return false;
    state->cframe = walk_u64(walk, thread + layout->thread_cframe);
    state->frame = walk_u64(walk, state->cframe + layout->cframe_frame);
    if (!state->frame)
        return false;
    walk->remembered = thread;
    state->phase = PYTHON_FRAMES;
    return true;
}

WALK_INLINE enum walk_step python_search(struct walk *walk, const struct python_layout *layout,
                                         struct python_state *state)
{
    if (state->thread) {
        if (!python_try_thread(walk, layout, state, state->thread))
            state->thread = walk_u64(walk, state->thread + layout->thread_next);
        return WALK_AGAIN;
    }
    if (!state->interpreter)
        return WALK_ROOT;
    state->thread = walk_u64(walk, state->interpreter + layout->interpreter_threads);
    state->interpreter = walk_u64(walk, state->interpreter + layout->interpreter_next);
    return WALK_AGAIN;
}

WALK_INLINE enum walk_step python_step(struct walk *walk)
{
    const struct python_layout *layout = (const void *)walk->target.layout;
    struct python_state *state = (void *)walk->state;
    switch (state->phase) {
    case PYTHON_START:
        if (walk->remembered && python_try_thread(walk, layout, state, walk->remembered))
            return WALK_AGAIN;
        walk->has_failed = false;
        state->phase = PYTHON_SEARCH;
        state->interpreter =
            walk_u64(walk, walk->target.load_bias + layout->runtime + layout->runtime_interpreters);
        return WALK_AGAIN;
    case PYTHON_SEARCH:
        return python_search(walk, layout, state);
    case PYTHON_BOUNDARY:
        walk->frame.stack_addr = state->cframe;
        walk->frame.loop_addr = walk->target.load_bias + layout->loop;
        state->cframe = walk_u64(walk, state->cframe + layout->cframe_previous);
        state->phase = PYTHON_FRAMES;
        return WALK_BOUNDARY;
    default:
        break;
    }
    uint64_t frame = state->frame;
    if (!frame)
        return WALK_ROOT;
    uint64_t code = walk_u64(walk, frame + layout->frame_code);
    int64_t offset = (int64_t)(walk_u64(walk, frame + layout->frame_instruction) - code -
                               layout->code_instructions);
    walk->frame.function_addr = code;
    walk->frame.position = offset > 0 ? (uint32_t)offset : 0;
    if (walk_u8(walk, frame + layout->frame_is_entry))
        state->phase = PYTHON_BOUNDARY;
    state->frame = walk_u64(walk, frame + layout->frame_previous);
    return WALK_FRAME;
}

/* Sets a text to the characters of a str, and returns their width, or 0 if it is no plain str. */
WALK_INLINE uint64_t python_locate_string(struct walk *walk, const struct python_layout *layout,
                                          unsigned index, uint64_t string)
{
    uint64_t type = walk_u64(walk, string + layout->object_type);
    uint8_t state = walk_u8(walk, string + layout->string_state);
    uint64_t width = state >> 2 & 7, is_compact = state >> 5 & 1, is_ascii = state >> 6 & 1;
    walk_set_text(walk, index,
                  string + (is_ascii ? layout->string_ascii_data : layout->string_compact_data),
                  walk_u64(walk, string + layout->string_length) * width);
    return type == walk->target.load_bias + layout->string_type && is_compact ? width : 0;
}

WALK_INLINE bool python_locate(struct walk *walk, const struct walk_frame *frame)
{
    const struct python_layout *layout = (const void *)walk->target.layout;
    uint64_t code = frame->function_addr, *numbers = walk->parts.numbers;
    if (walk_u64(walk, code + layout->object_type) != walk->target.load_bias + layout->code_type)
        return false;
    numbers[PYTHON_NUMBER_FIRST_LINE] = walk_u32(walk, code + layout->code_first_line);
    numbers[PYTHON_NUMBER_NAME_WIDTH] = python_locate_string(
        walk, layout, PYTHON_TEXT_NAME, walk_u64(walk, code + layout->code_name));
    numbers[PYTHON_NUMBER_FILE_WIDTH] = python_locate_string(
        walk, layout, PYTHON_TEXT_FILE, walk_u64(walk, code + layout->code_file));
    uint64_t lines = walk_u64(walk, code + layout->code_lines);
    walk_set_text(walk, PYTHON_TEXT_LINES, lines + layout->bytes_data,
                  walk_u64(walk, lines + layout->bytes_size));
    return numbers[PYTHON_NUMBER_NAME_WIDTH] && numbers[PYTHON_NUMBER_FILE_WIDTH];
}
