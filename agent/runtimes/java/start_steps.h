/* The steps that find a thread's innermost generated frame.
 *
 * A thread that has left generated code in the regular way has noted its last frame in an anchor.
 * A leaf call, such as a barrier of the garbage collector or System.nanoTime, sets none. Its return
 * address is found through the frame pointers that libjvm keeps, or else by a short search. The
 * collector checks that result against the unwind tables. */
#pragma once
#include "agent/runtimes/java/state.h"

enum {
    /* HotSpot keeps its Thread as thread-specific data. At these offsets from the thread pointer,
     * glibc has pointers to blocks of 32 pairs of a sequence number and a value, and musl has a
     * pointer to an array of values. */
    JAVA_GLIBC_KEY_BLOCKS = 0x510,
    JAVA_MUSL_KEY_VALUES = 0x80,
    JAVA_KEYS_IN_BLOCK = 32,
    JAVA_MAX_KEYS = 128,

    JAVA_MAX_STACK_BYTES = 1 << 30,
    JAVA_MAX_NATIVE_FRAMES = 64,
    /* From the frame pointer of the stub through which native code calls Java. */
    JAVA_CALL_WRAPPER_BELOW_FP = 48,
    JAVA_CALL_THREAD_ABOVE_FP = 24,
    /* The registers in a ucontext_t, and the code segment of 64-bit programs. */
    JAVA_SIGNAL_FP = 120,
    JAVA_SIGNAL_SP = 160,
    JAVA_SIGNAL_PC = 168,
    JAVA_SIGNAL_CS = 184,
    JAVA_USER_CS = 0x33,
    JAVA_SIGNAL_SEARCH_BYTES = 4096,
};

/* Takes an address for the sampled thread's Thread if the stack that it describes holds sp. */
WALK_INLINE bool java_try_thread(struct walk *walk, struct java_state *state, uint64_t thread)
{
    const struct java_layout *layout = java_layout_of(walk);
    if (!thread)
        return false;
    state->thread = thread;
    state->stack_end = java_word(thread + layout->thread_stack_end);
    uint64_t stack_bytes = java_word(thread + layout->thread_stack_bytes);
    return state->stack_end - walk->registers.sp <= stack_bytes &&
           stack_bytes <= JAVA_MAX_STACK_BYTES && state->stack_end % 4096 == 0;
}

/* Tries the place that the last walk found, and then each key. */
WALK_INLINE enum walk_step java_find_thread(struct walk *walk, struct java_state *state)
{
    uint64_t key = state->cursor++ - 1, slot = walk->remembered;
    if (key == JAVA_MAX_KEYS)
        return WALK_ROOT;
    if (key < JAVA_MAX_KEYS) {
        uint64_t blocks = walk->thread_pointer + JAVA_GLIBC_KEY_BLOCKS;
        if (java_word(blocks) == blocks - JAVA_KEYS_IN_BLOCK * 16) {
            uint64_t block = java_word(blocks + key / JAVA_KEYS_IN_BLOCK * 8);
            if (!block)
                return WALK_ROOT;
            slot = block + key % JAVA_KEYS_IN_BLOCK * 16 + 8;
        } else {
            slot = java_word(walk->thread_pointer + JAVA_MUSL_KEY_VALUES) + key * 8;
        }
    }
    /* Generated code has the thread in r15. */
    if (!java_try_thread(walk, state, slot ? java_word(slot) : walk->registers.r15))
        return WALK_AGAIN;
    walk->remembered = slot;
    return java_continue(state, JAVA_READ_GLOBALS);
}

WALK_INLINE enum walk_step java_read_globals(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t bias = walk->target.load_bias;
    state->sp = walk->registers.sp;
    state->anchor = state->thread + layout->thread_anchor;
    /* This ends the walk for the threads of the compilers and the garbage collector. */
    if (!java_is_on_stack(state, java_word(state->anchor + layout->anchor_sp)) &&
        java_read(state->thread + layout->thread_state, 4) != layout->state_in_java)
        return WALK_ROOT;

    uint64_t queue = java_word(bias + layout->interpreter_addr);
    state->interpreter_start = java_word(queue + layout->queue_buffer);
    state->interpreter_bytes = java_read(queue + layout->queue_limit, 4);
    state->call_stub_return = java_word(bias + layout->call_stub_return_addr);
    uint64_t unpacking = java_word(state->thread + layout->thread_unpacking);
    if (unpacking)
        state->unfilled_frames = (uint32_t)java_read(unpacking + layout->unpacking_frame_count, 4);

    state->code_start = UINT64_MAX;
    state->cursor = bias + layout->only_heap_addr;
    state->limit = 1;
    if (layout->only_heap_addr == JAVA_ABSENT) {
        uint64_t heaps = java_word(bias + layout->heaps_addr);
        state->cursor = java_word(heaps + layout->array_items);
        state->limit = java_read(heaps + layout->array_length, 4);
    }
    return state->limit - 1 < JAVA_MAX_HEAPS ? java_continue(state, JAVA_READ_HEAP) : WALK_FAILED;
}

WALK_INLINE enum walk_step java_read_heap(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t heap = java_word(state->cursor + --state->limit * 8);
    uint64_t start = java_word(heap + layout->heap_memory + layout->space_start);
    uint64_t end = java_word(heap + layout->heap_memory + layout->space_end);
    state->segment_shift = java_read(heap + layout->heap_segment_shift, 4) & 15;
    for (unsigned i = JAVA_MAX_HEAPS - 1; i > 0; i--)
        state->heaps[i] = state->heaps[i - 1];
    state->heaps[0].start = start;
    state->heaps[0].segment_map = java_word(heap + layout->heap_segment_map + layout->space_start);
    if (start < state->code_start)
        state->code_start = start;
    if (end > state->code_end)
        state->code_end = end;
    return java_continue(state, state->limit > 0 ? JAVA_READ_HEAP : JAVA_START);
}

WALK_INLINE enum walk_step java_enter(struct walk *walk, struct java_state *state,
                                      enum java_origin origin)
{
    state->phase = JAVA_CLASSIFY;
    state->origin = origin;
    /* An anchor's pc is in the right frame, but need not be the return address. */
    walk->frame.pc = origin == JAVA_FROM_ANCHOR ? 0 : state->pc;
    walk->frame.sp = state->sp;
    return WALK_ENTER;
}

WALK_INLINE enum walk_step java_start(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t anchor_sp = java_word(state->anchor + layout->anchor_sp);
    state->pc = walk->registers.pc;
    state->fp = state->cursor = walk->registers.fp;
    bool is_generated = java_is_code(state, state->pc);
    /* A stub that has set its anchor, but is not in its call, has no return address below sp. */
    if (anchor_sp && !(is_generated && anchor_sp == state->sp))
        return java_continue(state, JAVA_ENTER_AT_ANCHOR);
    if (is_generated)
        return java_enter(walk, state, JAVA_FROM_REGISTERS);
    state->limit = JAVA_MAX_NATIVE_FRAMES;
    return java_continue(state, JAVA_FOLLOW_NATIVE_FRAMES);
}

WALK_INLINE enum walk_step java_enter_at_anchor(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t sp = java_word(state->anchor + layout->anchor_sp);
    if (!sp) {
        walk->frame.sp = state->stack_end;
        return WALK_ROOT;
    }
    if (!java_is_on_stack(state, sp))
        return WALK_FAILED;
    state->sp = sp;
    state->fp = java_word(state->anchor + layout->anchor_fp);
    state->pc = java_word(state->anchor + layout->anchor_pc);
    if (!state->pc)
        state->pc = java_word(sp - 8);
    return java_enter(walk, state, JAVA_FROM_ANCHOR);
}

WALK_INLINE bool java_calls_native_code(const struct java_state *state, uint64_t return_addr)
{
    if (!java_is_code(state, return_addr))
        return false;
    uint64_t target = java_call_target(return_addr);
    return target && !java_is_code(state, target);
}

WALK_INLINE bool java_is_call_stub_frame(const struct java_state *state, uint64_t fp)
{
    return java_word(fp + JAVA_CALL_THREAD_ABOVE_FP) == state->thread &&
           java_word(fp - JAVA_CALL_WRAPPER_BELOW_FP) - fp < JAVA_SEARCH_BYTES;
}

/* Null checks and some safepoint polls raise a signal. If a ucontext_t of generated code lies at
 * this address, this goes to its frame. */
WALK_INLINE bool java_pass_signal_frame(struct java_state *state, uint64_t context)
{
    if (java_read(context + JAVA_SIGNAL_CS, 2) != JAVA_USER_CS)
        return false;
    uint64_t pc = java_word(context + JAVA_SIGNAL_PC), sp = java_word(context + JAVA_SIGNAL_SP);
    if (!java_is_code(state, pc) || sp < context || !java_is_on_stack(state, sp))
        return false;
    java_go_to_caller(state, pc, sp, java_word(context + JAVA_SIGNAL_FP));
    return true;
}

/* Looks at the frame at the cursor. If the native code has set up no frame, rbp still has whatever
 * the generated code left in it. */
WALK_INLINE enum walk_step java_follow_native_frames(struct walk *walk, struct java_state *state)
{
    uint64_t fp = state->cursor, caller_fp = java_word(fp), return_addr = java_word(fp + 8);
    if (java_is_on_stack(state, fp) && state->limit-- > 0 && !java_is_call_stub_frame(state, fp)) {
        if (java_calls_native_code(state, return_addr)) {
            java_go_to_caller(state, return_addr, fp + 16, caller_fp);
            return java_enter(walk, state, JAVA_FROM_LEAF_CALL);
        }
        if (java_pass_signal_frame(state, fp + 16))
            return java_enter(walk, state, JAVA_FROM_SIGNAL);
        state->cursor = caller_fp;
        if (!java_is_code(state, return_addr))
            return WALK_AGAIN;
    }
    state->cursor = state->sp;
    return java_continue(state, JAVA_SEARCH_NATIVE_FRAMES);
}

WALK_INLINE enum walk_step java_search_native_frames(struct walk *walk, struct java_state *state)
{
    uint64_t slot = state->cursor, return_addr = java_word(slot);
    state->cursor += 8;
    if (java_pass_signal_frame(state, slot))
        return java_enter(walk, state, JAVA_FROM_SIGNAL);
    if (slot - state->sp >= JAVA_SEARCH_BYTES || !java_calls_native_code(state, return_addr))
        return slot - state->sp < JAVA_SIGNAL_SEARCH_BYTES ? WALK_AGAIN : WALK_ROOT;
    java_go_to_caller(state, return_addr, slot + 8,
                      slot == state->sp ? state->fp : java_word(slot - 8));
    return java_enter(walk, state, JAVA_FROM_LEAF_CALL);
}
