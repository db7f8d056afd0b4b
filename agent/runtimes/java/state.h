/* The state of a walk over HotSpot's frames, and what all its steps share. */
#pragma once
#include "agent/runtimes/java/layout.h"
#include "agent/runtimes/walk_read.h"

enum {
    JAVA_MAX_HEAPS = 4,
    /* How far above sp a return address is looked for. */
    JAVA_SEARCH_BYTES = 1024,
};

/* What the next step does. */
enum java_phase {
    JAVA_FIND_THREAD,
    JAVA_READ_GLOBALS,
    JAVA_READ_HEAP,
    JAVA_START,
    JAVA_ENTER_AT_ANCHOR,
    JAVA_FOLLOW_NATIVE_FRAMES,
    JAVA_SEARCH_NATIVE_FRAMES,
    JAVA_CLASSIFY,
    JAVA_INTERPRETER_AT_TOP,
    JAVA_INTERPRETED,
    JAVA_FIND_BLOB,
    JAVA_MEASURE_SPILLS,
    JAVA_COMPILED,
    JAVA_SIZE_COMPILED,
    JAVA_STUB,
    JAVA_SIZE_STUB,
    JAVA_SEARCH_BARRIER,
    JAVA_SEARCH_STUB,
    JAVA_STUB_WITHOUT_CALL,
    JAVA_LEAVE,
    JAVA_GIVE_UP,
};

/* How the walk came to a frame. */
enum java_origin {
    JAVA_FROM_CALLEE,    /* pc is a return address, and the frame has its regular size. */
    JAVA_FROM_ANCHOR,    /* The same holds. */
    JAVA_FROM_LEAF_CALL, /* pc is a return address, but the frame may have pushed registers. */
    JAVA_FROM_SIGNAL,    /* pc is any instruction. */
    JAVA_FROM_REGISTERS, /* pc is any instruction, and walk->registers belong to the frame. */
};

struct java_state {
    uint32_t phase, origin;
    uint64_t pc, sp, fp;
    uint64_t thread, stack_end, anchor, continuation;
    uint64_t code_start, code_end, interpreter_start, interpreter_bytes, call_stub_return;
    struct java_heap {
        uint64_t start, segment_map;
    } heaps[JAVA_MAX_HEAPS], heap;
    uint64_t blob, blob_bytes;
    uint64_t cursor, limit;             /* Of the search in progress. */
    int32_t spill_bytes, spill_balance; /* See java_measure_spills. */
    uint32_t blob_phase;                /* The phase for this kind of blob. */
    uint32_t segment_shift;             /* It is the same for all heaps. */
    uint32_t unfilled_frames; /* The interpreted frames that a deoptimisation is still writing. */

    uint64_t method, body; /* The Method whose ConstMethod is in walk->object, or 0. */
    /* The latest class, which the next method often shares. */
    struct java_class {
        uint64_t pool, pool_length;
        struct java_symbol {
            uint64_t text_addr, length;
        } name, file;
    } class;
};
_Static_assert(sizeof(struct java_state) <= sizeof((struct walk *)0)->state, "");

/* These yield 0 on failure. The steps try many addresses, and check what they get. */
WALK_INLINE uint64_t java_read(uint64_t runtime_addr, uint32_t size)
{
    uint64_t value = 0;
    walk_copy(runtime_addr, &value, size);
    return value;
}

WALK_INLINE uint64_t java_word(uint64_t runtime_addr)
{
    return java_read(runtime_addr, sizeof(uint64_t));
}

WALK_INLINE const struct java_layout *java_layout_of(const struct walk *walk)
{
    return (const struct java_layout *)walk->target.layout;
}

/* Reads the fixed part of a Method's ConstMethod, for walk_member. A failed read fails the walk. */
WALK_INLINE void java_read_body(struct walk *walk, struct java_state *state, uint64_t method)
{
    const struct java_layout *layout = java_layout_of(walk);
    state->body = walk_u64(walk, method + layout->method_body);
    walk_read_object(walk, state->body, layout->body_bytes);
    state->method = walk->has_failed ? 0 : method;
}

WALK_INLINE bool java_is_code(const struct java_state *state, uint64_t runtime_addr)
{
    return runtime_addr - state->code_start < state->code_end - state->code_start;
}

WALK_INLINE bool java_is_interpreter(const struct java_state *state, uint64_t runtime_addr)
{
    return runtime_addr - state->interpreter_start < state->interpreter_bytes;
}

WALK_INLINE bool java_is_in_blob(const struct java_state *state, uint64_t runtime_addr)
{
    return runtime_addr - state->blob < state->blob_bytes;
}

/* Returns whether an address is in the current frame or in one of its callers. */
WALK_INLINE bool java_is_on_stack(const struct java_state *state, uint64_t runtime_addr)
{
    return runtime_addr - state->sp < state->stack_end - state->sp;
}

WALK_INLINE enum walk_step java_continue(struct java_state *state, enum java_phase phase)
{
    state->phase = phase;
    return WALK_AGAIN;
}

WALK_INLINE void java_go_to_caller(struct java_state *state, uint64_t pc, uint64_t sp, uint64_t fp)
{
    state->phase = java_is_on_stack(state, sp) ? JAVA_CLASSIFY : JAVA_GIVE_UP;
    state->origin = JAVA_FROM_CALLEE;
    state->pc = pc;
    state->sp = sp;
    state->fp = fp;
}

/* Goes to the caller of a frame that ends with the saved rbp and the return address. */
WALK_INLINE void java_pop_frame(struct java_state *state, uint64_t caller_sp)
{
    uint64_t saved[2];
    walk_copy(caller_sp - sizeof saved, saved, sizeof saved);
    java_go_to_caller(state, saved[1], caller_sp, saved[0]);
}

/* Returns the target of the call before a return address. Returns 0 if the code there is none of
 * the calls to a fixed address that HotSpot generates. */
WALK_INLINE uint64_t java_call_target(uint64_t return_addr)
{
    uint64_t code[2];
    walk_copy(return_addr - sizeof code, code, sizeof code);
    if (code[1] >> 40 == 0xd2ff41 && (uint16_t)(code[0] >> 24) == 0xba49)
        return code[0] >> 40 | code[1] << 24; /* mov $target,%r10; call *%r10 */
    if (code[1] >> 48 == 0xd0ff && (uint16_t)(code[0] >> 32) == 0xb848)
        return code[0] >> 48 | code[1] << 16; /* mov $target,%rax; call *%rax */
    if ((uint8_t)(code[1] >> 24) == 0xe8)
        return return_addr + (uint64_t)((int64_t)code[1] >> 32);
    return 0;
}
