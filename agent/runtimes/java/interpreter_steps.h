/* The steps over the frames of the template interpreter, which always have a frame pointer. */
#pragma once
#include "agent/runtimes/java/state.h"

enum {
    JAVA_CALLER_SP_BELOW_FP = 8,
    JAVA_METHOD_BELOW_FP = 24,
};

/* Returns whether a Method has a ConstMethod, whose constant pool is that of a class. */
WALK_INLINE bool java_is_method(const struct java_layout *layout, uint64_t method)
{
    uint64_t pool = java_word(java_word(method + layout->method_body) + layout->body_pool);
    return pool && java_word(java_word(pool + layout->pool_class) + layout->class_pool) == pool;
}

/* Handles the instructions that build a frame or take it down. At a method's entry, rbx is the
 * method, r13 is the caller's sp, and the return address moves from the stack to rax and back. At
 * its exit, rbx is the caller's sp, and the return address moves to r13. Elsewhere neither of these
 * registers points into the stack. */
WALK_INLINE enum walk_step java_interpreter_at_top(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    const struct walk_registers *registers = &walk->registers;
    uint64_t fp = state->fp, top = java_word(state->sp);
    bool top_is_code = java_is_code(state, top);
    if (java_is_on_stack(state, registers->rbx) &&
        (top_is_code || java_is_code(state, registers->r13))) {
        java_go_to_caller(state, top_is_code ? top : registers->r13, registers->rbx, fp);
        return WALK_AGAIN;
    }
    bool has_method = java_is_method(layout, registers->rbx);
    if (java_is_on_stack(state, registers->r13) && fp - state->sp >= registers->r13 - state->sp &&
        (top_is_code || java_is_code(state, registers->rax))) {
        java_go_to_caller(state, top_is_code ? top : registers->rax, registers->r13, fp);
    } else if (has_method && fp - state->sp <= layout->bcp_below_fp) {
        uint64_t caller_sp =
            fp == state->sp ? registers->r13 : java_word(fp - JAVA_CALLER_SP_BELOW_FP);
        java_go_to_caller(state, java_word(fp + 8), caller_sp, java_word(fp));
    } else {
        return java_continue(state, JAVA_INTERPRETED);
    }
    walk->frame.function_addr = registers->rbx;
    return has_method ? WALK_FRAME : WALK_AGAIN;
}

WALK_INLINE enum walk_step java_interpreted(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t fp = state->fp;
    struct {
        uint64_t method, last_sp, caller_sp, caller_fp, return_addr;
    } frame;
    if (!java_is_on_stack(state, fp) || !walk_copy(fp - JAVA_METHOD_BELOW_FP, &frame, sizeof frame))
        return WALK_FAILED;
    /* The frame's copy of the bytecode pointer is only brought up to date at calls. */
    uint64_t live_bcp = state->origin == JAVA_FROM_REGISTERS ? walk->registers.r13 : 0;
    java_go_to_caller(state, frame.return_addr, frame.caller_sp, frame.caller_fp);
    if (state->unfilled_frames > 0) {
        state->unfilled_frames--;
        return WALK_AGAIN;
    }

    java_read_body(walk, state, frame.method);
    walk->has_failed = false; /* java_locate tries again, and tells the agent of an absent page. */
    uint64_t code = state->body + layout->body_bytes, index = live_bcp - code;
    uint64_t code_bytes = (uint16_t)walk_member(walk, layout->body_code_size);
    if (index >= code_bytes)
        index = java_word(fp - layout->bcp_below_fp) - code;
    /* A native method has no bytecodes. */
    if (!state->body || (code_bytes > 0 && index >= code_bytes) || !java_is_code(state, state->pc))
        return WALK_FAILED;
    walk->frame.function_addr = frame.method;
    walk->frame.position = (uint16_t)index;
    return WALK_FRAME;
}
