/* The steps over stubs: the code that HotSpot generates for calls, intrinsics and its own runtime.
 */
#pragma once
#include "agent/runtimes/java/blob_steps.h"

enum {
    /* A stub that has lowered sp this far is saving registers, and sp may point to stale words. */
    JAVA_SAVED_REGISTER_BYTES = 64,
    JAVA_STUB_SEARCH_BYTES = 4096, /* Some stubs save all vector registers. */
    /* mov OFFSET(%r15),%rsp, which loads the thread's innermost ContinuationEntry. */
    JAVA_RETURN_BARRIER_CODE = 0xa78b49,
    JAVA_THAW_STUB_BYTES = 160, /* At most. */
};

WALK_INLINE uint64_t java_stub_frame_bytes(const struct walk *walk, const struct java_state *state)
{
    return java_frame_bytes(java_read(state->blob + java_layout_of(walk)->blob_frame_words, 4));
}

WALK_INLINE void java_set_stub_site(struct walk *walk, const struct java_state *state,
                                    uint64_t routine)
{
    uint64_t name = java_word(state->blob + java_layout_of(walk)->blob_name);
    java_set_site(walk, state, JAVA_SITE_STUB, name, routine ? routine - state->blob : 0);
}

/* A virtual thread that resumes gets only its innermost frames back from the heap. The outermost of
 * those returns to a barrier, and the carrier's frames begin after the ContinuationEntry. */
WALK_INLINE bool java_pass_return_barrier(struct walk *walk, struct java_state *state,
                                          uint64_t code_addr)
{
    uint64_t code = java_word(code_addr);
    if ((code & 0xffffff) != JAVA_RETURN_BARRIER_CODE)
        return false;
    /* An entry begins with a pointer to the next outer one. */
    uint64_t entry = java_word(state->continuation ? state->continuation
                                                   : state->thread + (uint32_t)(code >> 24));
    uint64_t caller_sp = entry + java_layout_of(walk)->continuation_entry_bytes + 16;
    if (!java_is_on_stack(state, entry) || !java_is_code(state, java_word(caller_sp - 8)))
        return false;
    state->continuation = entry;
    java_set_site(walk, state, JAVA_SITE_FROZEN, 0, 0);
    java_pop_frame(state, caller_sp);
    return true;
}

WALK_INLINE enum walk_step java_stub(struct walk *walk, struct java_state *state)
{
    if (java_pass_return_barrier(walk, state, state->pc))
        return WALK_SITE;
    uint64_t frame_bytes = java_stub_frame_bytes(walk, state);
    if (state->origin == JAVA_FROM_CALLEE && java_is_on_stack(state, state->fp) &&
        !java_is_code(state, java_word(state->fp + 8))) {
        /* An upcall from a foreign function. Its blob's last field says where the anchor is. */
        uint64_t header_bytes = java_read(state->blob + java_layout_of(walk)->blob_header_size, 2);
        state->anchor = state->sp + java_read(state->blob + header_bytes - 8, 4);
        if (state->anchor < state->fp && frame_bytes == 0)
            return java_continue(state, JAVA_LEAVE);
    }
    state->spill_bytes = 0;
    if (frame_bytes == 0)
        return java_continue(state, JAVA_SIZE_STUB);
    java_set_stub_site(walk, state, 0);
    java_pop_frame(state, state->sp + frame_bytes);
    return WALK_SITE;
}

/* A stub need not follow the calling convention, so its caller may have pushed registers. */
WALK_INLINE enum walk_step java_leave_stub(struct walk *walk, struct java_state *state,
                                           uint64_t return_addr, uint64_t caller_sp, uint64_t fp)
{
    uint64_t routine = java_call_target(return_addr);
    java_set_stub_site(walk, state, java_is_in_blob(state, routine) ? routine : 0);
    java_go_to_caller(state, return_addr, caller_sp, fp);
    state->origin = JAVA_FROM_LEAF_CALL;
    return WALK_SITE;
}

/* The adapter from compiled to interpreted code has the method in rbx and the caller's sp in r13.
 * It makes room for the arguments, and meanwhile has the return address in rax. */
WALK_INLINE bool java_is_adapter_frame(const struct walk *walk, const struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t body = java_word(walk->registers.rbx + layout->method_body);
    uint64_t argument_bytes = java_read(body + layout->body_argument_words, 2) * 8;
    uint64_t room = walk->registers.r13 - state->sp;
    return state->origin == JAVA_FROM_REGISTERS && body &&
           (room == 0 || room - argument_bytes <= 16);
}

/* Most stubs do not state a size. The routines behind intrinsics set up a frame pointer, and the
 * stubs for virtual calls have no frame. */
WALK_INLINE enum walk_step java_size_stub(struct walk *walk, struct java_state *state)
{
    const struct walk_registers *registers = &walk->registers;
    uint64_t sp = state->sp, fp = state->fp, return_addr = java_word(fp + 8);
    uint64_t routine = java_call_target(return_addr), caller_sp = sp + 8;
    if (java_is_on_stack(state, fp) && java_is_in_blob(state, routine) &&
        java_read(routine, 1) == JAVA_PUSH_FP) {
        caller_sp = fp + 16;
        fp = java_word(fp);
    } else if (state->origin == JAVA_FROM_REGISTERS && registers->r11 - sp < JAVA_SEARCH_BYTES &&
               registers->rax == java_word(registers->r11)) {
        /* The adapter from interpreted to compiled code is moving the return address. */
        return_addr = registers->rax;
    } else if (java_is_adapter_frame(walk, state)) {
        return_addr = java_is_code(state, java_word(sp)) ? java_word(sp) : registers->rax;
        caller_sp = registers->r13;
    } else {
        return_addr = java_word(sp);
        /* Only the interpreter makes calls without aligning the stack. */
        if (state->origin < JAVA_FROM_SIGNAL || state->spill_bytes >= JAVA_SAVED_REGISTER_BYTES ||
            (sp % 16 == 0 && !java_is_interpreter(state, return_addr)))
            return_addr = 0;
    }
    if (java_is_code(state, return_addr))
        return java_leave_stub(walk, state, return_addr, caller_sp, fp);
    state->cursor = state->pc - JAVA_THAW_STUB_BYTES;
    return java_continue(state, JAVA_SEARCH_BARRIER);
}

/* The stubs that resume a virtual thread have no return address, and write frames above sp. They
 * lie side by side, and the return barrier is one of them. */
WALK_INLINE enum walk_step java_search_barrier(struct walk *walk, struct java_state *state)
{
    if (java_layout_of(walk)->continuation_entry_bytes == 0 ||
        java_stub_frame_bytes(walk, state) > 0 ||
        state->cursor == state->pc + JAVA_THAW_STUB_BYTES) {
        state->cursor = state->sp + ((uint32_t)state->spill_bytes & ~7U);
        return java_continue(state, JAVA_SEARCH_STUB);
    }
    return java_pass_return_barrier(walk, state, state->cursor++) ? WALK_SITE : WALK_AGAIN;
}

/* Looks for a call of this stub. */
WALK_INLINE enum walk_step java_search_stub(struct walk *walk, struct java_state *state)
{
    uint64_t sp = state->sp, slot = state->cursor, return_addr = java_word(slot);
    state->cursor += 8;
    uint64_t target = java_is_code(state, return_addr) ? java_call_target(return_addr) : 0;
    /* A call of an interpreted method goes through: mov $METHOD,%rbx; jmp ADAPTER */
    if (target && java_read(target, 2) == 0xbb48 && java_read(target + 10, 1) == 0xe9)
        target += 15 + (uint64_t)(int32_t)java_read(target + 11, 4);
    if (java_is_in_blob(state, target))
        return java_leave_stub(walk, state, return_addr, slot + 8, state->fp);
    if (slot - sp < JAVA_STUB_SEARCH_BYTES)
        return WALK_AGAIN;
    return java_continue(state, JAVA_STUB_WITHOUT_CALL);
}

/* Code has jumped to the stub, or has called it through a register. */
WALK_INLINE enum walk_step java_stub_without_call(struct walk *walk, struct java_state *state)
{
    uint64_t sp = state->sp, frame_bytes = java_stub_frame_bytes(walk, state);
    java_set_stub_site(walk, state, 0);
    bool may_be_frameless = state->spill_bytes < JAVA_SAVED_REGISTER_BYTES;
    if (frame_bytes > 0 && sp % 16 == 0 && java_is_code(state, java_word(sp + frame_bytes - 8)))
        java_pop_frame(state, sp + frame_bytes);
    else if (may_be_frameless && java_is_code(state, java_word(sp)))
        java_go_to_caller(state, java_word(sp), sp + 8, state->fp);
    else if (may_be_frameless && java_is_code(state, java_word(sp + 8)))
        java_go_to_caller(state, java_word(sp + 8), sp + 16, state->fp);
    else
        state->phase = JAVA_GIVE_UP;
    return WALK_SITE;
}
