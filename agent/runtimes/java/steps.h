/* Walks the frames that HotSpot's interpreter, compiled methods and stubs have on the native stack.
 *
 * Native code enters Java through the call stub, whose frame points to the anchor of the thread's
 * previous run of generated frames. Within a run, the pc says what kind of frame it is. An
 * interpreted frame holds its Method, which is described at once. A compiled frame becomes a site,
 * which sites.c turns into inlined methods later. */
#pragma once
#include "agent/runtimes/java/interpreter_steps.h"
#include "agent/runtimes/java/start_steps.h"
#include "agent/runtimes/java/stub_steps.h"

enum {
    /* The flags of a ConstMethod. Each kind of annotation adds a pointer at its end. */
    JAVA_HAS_LINES = 1,
    JAVA_FIRST_ANNOTATION_BIT = 7,
    JAVA_ANNOTATION_KINDS = 4,
    JAVA_CALL_STUB_BYTES = 256, /* On each side of its return address, at most. */
};

WALK_INLINE enum walk_step java_classify(struct walk *walk, struct java_state *state)
{
    uint64_t pc = state->pc;
    bool is_at_top = state->origin == JAVA_FROM_REGISTERS;
    if (java_is_interpreter(state, pc))
        return java_continue(state, is_at_top ? JAVA_INTERPRETER_AT_TOP : JAVA_INTERPRETED);
    if (pc == state->call_stub_return ||
        (is_at_top &&
         pc - state->call_stub_return + JAVA_CALL_STUB_BYTES < 2 * JAVA_CALL_STUB_BYTES)) {
        state->anchor = java_word(state->fp - JAVA_CALL_WRAPPER_BELOW_FP) +
                        java_layout_of(walk)->wrapper_anchor;
        if (java_is_call_stub_frame(state, state->fp))
            return java_continue(state, JAVA_LEAVE);
    }
    if (!java_is_code(state, pc))
        return WALK_FAILED;
    state->heap = (struct java_heap){0};
    for (unsigned i = 0; i < JAVA_MAX_HEAPS; i++)
        if (pc - state->heaps[i].start < pc - state->heap.start)
            state->heap = state->heaps[i];
    state->cursor = (pc - state->heap.start) >> (state->segment_shift & 15);
    return java_continue(state, JAVA_FIND_BLOB);
}

WALK_INLINE enum walk_step java_leave(struct walk *walk, struct java_state *state)
{
    if (!java_is_on_stack(state, state->fp))
        return WALK_FAILED;
    java_pop_frame(state, state->fp + 16);
    state->phase = JAVA_ENTER_AT_ANCHOR;
    state->unfilled_frames = 0;
    walk->frame.pc = state->pc;
    walk->frame.sp = state->sp;
    walk->frame.fp = state->fp;
    return WALK_LEAVE;
}

WALK_INLINE enum walk_step java_step(struct walk *walk)
{
    struct java_state *state = (struct java_state *)walk->state;
    switch (state->phase) {
    case JAVA_FIND_THREAD:
        return java_find_thread(walk, state);
    case JAVA_READ_GLOBALS:
        return java_read_globals(walk, state);
    case JAVA_READ_HEAP:
        return java_read_heap(walk, state);
    case JAVA_START:
        return java_start(walk, state);
    case JAVA_ENTER_AT_ANCHOR:
        return java_enter_at_anchor(walk, state);
    case JAVA_FOLLOW_NATIVE_FRAMES:
        return java_follow_native_frames(walk, state);
    case JAVA_SEARCH_NATIVE_FRAMES:
        return java_search_native_frames(walk, state);
    case JAVA_CLASSIFY:
        return java_classify(walk, state);
    case JAVA_INTERPRETER_AT_TOP:
        return java_interpreter_at_top(walk, state);
    case JAVA_INTERPRETED:
        return java_interpreted(walk, state);
    case JAVA_FIND_BLOB:
        return java_find_blob(walk, state);
    case JAVA_MEASURE_SPILLS:
        return java_measure_spills(state);
    case JAVA_COMPILED:
        return java_compiled(walk, state);
    case JAVA_SIZE_COMPILED:
        return java_size_compiled(walk, state);
    case JAVA_STUB:
        return java_stub(walk, state);
    case JAVA_SIZE_STUB:
        return java_size_stub(walk, state);
    case JAVA_SEARCH_BARRIER:
        return java_search_barrier(walk, state);
    case JAVA_SEARCH_STUB:
        return java_search_stub(walk, state);
    case JAVA_STUB_WITHOUT_CALL:
        return java_stub_without_call(walk, state);
    case JAVA_LEAVE:
        return java_leave(walk, state);
    default:
        return WALK_FAILED;
    }
}

WALK_INLINE uint32_t java_u16(struct walk *walk, uint64_t runtime_addr)
{
    uint16_t value = 0;
    walk_read(walk, runtime_addr, &value, sizeof value);
    return value;
}

WALK_INLINE struct java_symbol java_read_symbol(struct walk *walk, uint64_t symbol)
{
    const struct java_layout *layout = java_layout_of(walk);
    return (struct java_symbol){symbol + layout->symbol_text,
                                java_u16(walk, symbol + layout->symbol_length)};
}

/* Reads a Symbol of a constant pool. Older versions mark some entries in the lowest bit. */
WALK_INLINE struct java_symbol java_pool_symbol(struct walk *walk, uint64_t pool, uint64_t index)
{
    uint64_t entry = walk_u64(walk, pool + java_layout_of(walk)->pool_bytes + index * 8);
    return java_read_symbol(walk, entry & ~UINT64_C(1));
}

WALK_INLINE void java_set_symbol(struct walk *walk, enum java_text text, struct java_symbol symbol)
{
    walk_set_text(walk, text, symbol.text_addr, symbol.length);
}

/* Reads the class of a constant pool, and returns whether there is one. */
WALK_INLINE bool java_read_class(struct walk *walk, uint64_t pool, struct java_class *out)
{
    const struct java_layout *layout = java_layout_of(walk);
    *out = (struct java_class){.pool_length = walk_u32(walk, pool + layout->pool_length)};
    uint64_t class = walk_u64(walk, pool + layout->pool_class);
    /* A class that has been redefined has a newer pool than its old methods. */
    uint64_t newest_pool = walk_u64(walk, class + layout->class_pool);
    if (newest_pool != pool && walk_u64(walk, newest_pool + layout->pool_class) != class)
        return false;
    out->name = java_read_symbol(walk, walk_u64(walk, class + layout->class_name));
    uint64_t file = java_u16(walk, layout->pool_file_index != JAVA_ABSENT
                                       ? newest_pool + layout->pool_file_index
                                       : class + layout->class_file_index);
    if (file)
        out->file = java_pool_symbol(walk, newest_pool, file);
    out->pool = walk->has_failed ? 0 : pool;
    return true;
}

WALK_INLINE bool java_locate(struct walk *walk, const struct walk_frame *frame)
{
    const struct java_layout *layout = java_layout_of(walk);
    struct java_state *state = (struct java_state *)walk->state;
    if (!state->method || state->method != frame->function_addr)
        java_read_body(walk, state, frame->function_addr);
    uint64_t pool = walk_member(walk, layout->body_pool);
    if ((!pool || pool != state->class.pool) && !java_read_class(walk, pool, &state->class))
        return false;
    uint64_t name = (uint16_t)walk_member(walk, layout->body_name_index);
    uint64_t descriptor = (uint16_t)walk_member(walk, layout->body_descriptor_index);
    if (name >= state->class.pool_length || descriptor >= state->class.pool_length)
        return false;
    java_set_symbol(walk, JAVA_TEXT_CLASS, state->class.name);
    java_set_symbol(walk, JAVA_TEXT_NAME, java_pool_symbol(walk, pool, name));
    java_set_symbol(walk, JAVA_TEXT_DESCRIPTOR, java_pool_symbol(walk, pool, descriptor));
    java_set_symbol(walk, JAVA_TEXT_FILE, state->class.file);

    /* The line table follows the bytecodes, and only its contents say where it ends. */
    uint64_t flags = (uint16_t)walk_member(walk, layout->body_flags);
    uint64_t start = layout->body_bytes + (uint16_t)walk_member(walk, layout->body_code_size);
    uint64_t end = (uint64_t)(uint32_t)walk_member(walk, layout->body_words) * 8;
    for (unsigned i = 0; i < JAVA_ANNOTATION_KINDS; i++)
        end -= (flags >> (JAVA_FIRST_ANNOTATION_BIT + i) & 1) * 8;
    walk_set_text(walk, JAVA_TEXT_LINES, state->body + start,
                  (flags & JAVA_HAS_LINES) * (end - start));
    walk->parts.numbers[JAVA_NUMBER_EXCLUDED_BYTES] = layout->excluded_bytes;
    return true;
}
