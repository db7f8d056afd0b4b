/* The steps over the frames of code blobs: compiled methods, which HotSpot calls nmethods, and
 * stubs. A blob states its frame's size, so a frame that has made a regular call is easy to step
 * over. Most of this file is about the innermost frame, which may be at any instruction. */
#pragma once
#include "agent/runtimes/java/state.h"

enum {
    JAVA_FREE_SEGMENT = 0xff,
    JAVA_PUSH_FP = 0x55,
    JAVA_POP_RCX = 0x59,
    JAVA_STUB_SEARCH_BYTES = 4096, /* Some stubs save all vector registers. */
    /* mov OFFSET(%r15),%rsp, which loads the thread's innermost ContinuationEntry. */
    JAVA_RETURN_BARRIER_CODE = 0xa78b49,
};

WALK_INLINE void java_set_site(struct walk *walk, const struct java_state *state,
                               enum java_site variant, uint64_t owner_addr, uint64_t position)
{
    walk->frame.function_addr = state->blob;
    walk->frame.owner_addr = owner_addr;
    walk->frame.position = (uint32_t)position;
    walk->frame.variant = variant;
    walk->frame.key = walk_site_key(walk, state->blob, owner_addr, position << 8 | variant);
}

/* A heap's map has a byte for each segment, which says how far to go back toward the start of the
 * segment's block. The cursor is the number of a segment. */
WALK_INLINE enum walk_step java_find_blob(struct walk *walk, struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t back = walk_u8(walk, state->heap.segment_map + state->cursor);
    if (back == JAVA_FREE_SEGMENT || back > state->cursor)
        return WALK_FAILED;
    state->cursor -= back;
    if (back > 0 && walk_u8(walk, state->heap.segment_map + state->cursor) > 0)
        return WALK_AGAIN;
    state->blob =
        state->heap.start + (state->cursor << (state->segment_shift & 15)) + layout->block_bytes;
    state->blob_bytes = java_read(state->blob + layout->blob_size, 4);
    if (!java_is_in_blob(state, state->pc))
        return WALK_FAILED;
    bool is_nmethod = java_read(state->blob + layout->blob_header_size, 2) == layout->nmethod_bytes;
    return java_continue(state, is_nmethod ? JAVA_COMPILED : JAVA_STUB);
}

WALK_INLINE uint64_t java_frame_bytes(const struct walk *walk, const struct java_state *state)
{
    int32_t words = (int32_t)java_read(state->blob + java_layout_of(walk)->blob_frame_words, 4);
    return words > 0 ? (uint64_t)words * 8 : 0;
}

/* A deoptimised frame returns to a handler, and has its former return address in a slot. */
WALK_INLINE uint64_t java_original_pc(const struct java_layout *layout,
                                      const struct java_state *state)
{
    uint64_t blob = state->blob, handler, handle_handler;
    if (layout->deopt_handler_pointer != JAVA_ABSENT) {
        handler = java_word(blob + layout->deopt_handler_pointer);
        handle_handler = java_word(blob + layout->deopt_handle_handler_pointer);
    } else {
        handler = blob + java_read(blob + layout->deopt_handler_offset, 4);
        handle_handler = blob + java_read(blob + layout->deopt_handle_handler_offset, 4);
    }
    if (state->pc != handler && state->pc != handle_handler)
        return state->pc;
    return java_word(state->sp + java_read(blob + layout->nmethod_original_pc, 4));
}

WALK_INLINE void java_set_nmethod_site(struct walk *walk, const struct java_state *state,
                                       enum java_site variant, uint64_t pc)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t identity =
        java_nmethod_identity((uint32_t)java_read(state->blob + layout->nmethod_compile_id, 4),
                              java_word(state->blob + layout->nmethod_method));
    java_set_site(walk, state, variant, identity, (uint32_t)(pc - state->blob));
}

WALK_INLINE enum walk_step java_compiled(struct walk *walk, struct java_state *state)
{
    state->unfilled_frames = 0;
    if (state->origin >= JAVA_FROM_LEAF_CALL)
        return java_continue(state, JAVA_SIZE_COMPILED);
    uint64_t frame_bytes = java_frame_bytes(walk, state);
    uint64_t pc = java_original_pc(java_layout_of(walk), state);
    if (frame_bytes == 0 || !java_is_in_blob(state, pc))
        return WALK_FAILED;
    java_set_nmethod_site(walk, state, JAVA_SITE_CALL, pc);
    java_pop_frame(state, state->sp + frame_bytes);
    return WALK_SITE;
}

/* Returns whether the frame has nothing but the return address and the saved rbp. */
WALK_INLINE bool java_has_only_saved_fp(uint64_t before, uint64_t code)
{
    bool is_sub_from_sp = (code & 0xfffdff) == 0xec8148;
    bool is_move_to_fp = (code & 0xffffff) == 0xec8b48 || (code & 0xffffff) == 0xe58948;
    bool follows_push = before >> 56 == JAVA_PUSH_FP;
    bool follows_enter = before >> 32 == 0xec8b4855 || before >> 32 == 0xe5894855;
    return (uint8_t)code == 0x5d /* pop %rbp */ || (follows_push && is_move_to_fp) ||
           (is_sub_from_sp && (follows_push || follows_enter));
}

/* C1 pushes two arguments for a stub that checks a subtype. Returns whether the code is the call or
 * the two pops after it. */
WALK_INLINE bool java_has_pushed_two(uint64_t pc, uint64_t code)
{
    if ((uint8_t)code == 0xe8)
        code = java_word(pc + 5);
    bool first_is_long = (uint8_t)code == 0x41;
    code >>= first_is_long * 8;
    bool second_is_long = (uint8_t)(code >> 8) == 0x41;
    return (code & 0xf8) == 0x58 && (code >> (8 + second_is_long * 8) & 0xf8) == 0x58;
}

/* Compiled code keeps sp a multiple of 16. So if sp is not, and points to a return address, the
 * frame has not been built yet or is gone. */
WALK_INLINE enum walk_step java_size_compiled(struct walk *walk, struct java_state *state)
{
    uint64_t pc = state->pc, sp = state->sp, top = java_word(sp), code[2];
    uint64_t caller_sp = sp + java_frame_bytes(walk, state);
    enum java_site variant = JAVA_SITE_NO_FRAME;
    walk_copy(pc - 8, code, sizeof code);
    if (state->origin == JAVA_FROM_LEAF_CALL) {
        variant = JAVA_SITE_CALL;
        pc = java_original_pc(java_layout_of(walk), state);
    } else if (sp % 16 != 0 && java_is_code(state, top)) {
        java_go_to_caller(state, top, sp + 8, state->fp);
        /* A call of an interpreted method goes through a stub at the end of the caller's code. */
        if (pc - state->blob >= java_read(state->blob + java_layout_of(walk)->nmethod_stubs, 4))
            return WALK_AGAIN;
    } else if (java_has_only_saved_fp(code[0], code[1])) {
        java_pop_frame(state, sp + 16);
    } else if ((code[1] & 0xff3fffff) == 0x242c8948 &&
               ((code[0] >> 8 & 0xffffff) == 0xec8148 || (code[0] >> 32 & 0xffffff) == 0xec8348)) {
        /* This is the store in: sub $SIZE,%rsp; mov %rbp,OFFSET(%rsp) */
        java_go_to_caller(state, java_word(caller_sp - 8), caller_sp, state->fp);
    } else {
        variant = JAVA_SITE_INSTRUCTION;
    }
    java_set_nmethod_site(walk, state, variant, pc);
    if (variant != JAVA_SITE_NO_FRAME) {
        caller_sp += sp % 16 != 0 ? 8 : java_has_pushed_two(pc, code[1]) * 16;
        state->cursor = state->limit = caller_sp;
        state->phase = JAVA_SEARCH_COMPILED;
    }
    return WALK_SITE;
}

/* The cursor is a candidate for the caller's sp. The first one is right unless the code has pushed
 * registers, as the slow path of a barrier does. The frame may hold stale return addresses, so the
 * later candidates have to prove more. */
WALK_INLINE enum walk_step java_search_compiled(struct java_state *state)
{
    uint64_t caller_sp = state->cursor, return_addr = java_word(caller_sp - 8);
    state->cursor += 16;
    bool is_found = false;
    if (java_is_interpreter(state, return_addr) || return_addr == state->call_stub_return)
        is_found = java_word(caller_sp - 16) - caller_sp < state->stack_end - caller_sp;
    else if (java_is_code(state, return_addr))
        is_found =
            caller_sp == state->limit || java_is_in_blob(state, java_call_target(return_addr));
    if (is_found)
        java_pop_frame(state, caller_sp);
    return caller_sp - state->limit < JAVA_SEARCH_BYTES ? WALK_AGAIN : WALK_FAILED;
}

WALK_INLINE void java_set_stub_site(struct walk *walk, const struct java_state *state,
                                    uint64_t routine)
{
    uint64_t name = java_word(state->blob + java_layout_of(walk)->blob_name);
    java_set_site(walk, state, JAVA_SITE_STUB, name, routine ? routine - state->blob : 0);
}

/* A virtual thread that resumes gets only its innermost frames back from the heap. The outermost of
 * those returns to a barrier, and the carrier's frames begin after the ContinuationEntry. */
WALK_INLINE enum walk_step java_pass_return_barrier(struct walk *walk, struct java_state *state,
                                                    uint64_t entry_offset)
{
    state->continuation =
        java_word(state->continuation ? state->continuation : state->thread + entry_offset);
    java_set_site(walk, state, JAVA_SITE_FROZEN, 0, 0);
    java_pop_frame(state,
                   state->continuation + java_layout_of(walk)->continuation_entry_bytes + 16);
    return WALK_SITE;
}

WALK_INLINE enum walk_step java_stub(struct walk *walk, struct java_state *state)
{
    if (state->origin >= JAVA_FROM_LEAF_CALL)
        return java_continue(state, JAVA_SIZE_STUB);
    uint64_t code = java_word(state->pc), frame_bytes = java_frame_bytes(walk, state);
    if ((code & 0xffffff) == JAVA_RETURN_BARRIER_CODE)
        return java_pass_return_barrier(walk, state, (uint32_t)(code >> 24));
    if (state->origin == JAVA_FROM_CALLEE && java_is_on_stack(state, state->fp) &&
        !java_is_code(state, java_word(state->fp + 8))) {
        /* An upcall from a foreign function. Its blob's last field says where the anchor is. */
        uint64_t header_bytes = java_read(state->blob + java_layout_of(walk)->blob_header_size, 2);
        state->anchor = state->sp + java_read(state->blob + header_bytes - 8, 4);
        if (state->anchor < state->fp && frame_bytes == 0)
            return java_continue(state, JAVA_LEAVE);
    }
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
    /* The stub that resumes a virtual thread drops its return address, and writes frames below
     * its caller's, which holds only a ContinuationEntry. */
    if (java_read(routine, 1) == JAVA_POP_RCX)
        caller_sp = fp - java_layout_of(walk)->continuation_entry_bytes;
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
    uint64_t sp = state->sp, fp = state->fp, return_addr = java_word(fp + 8);
    uint64_t routine = java_call_target(return_addr), caller_sp = sp + 8;
    if (java_is_on_stack(state, fp) && java_is_in_blob(state, routine) &&
        java_read(routine, 1) == JAVA_PUSH_FP) {
        caller_sp = fp + 16;
        fp = java_word(fp);
    } else if (java_is_adapter_frame(walk, state)) {
        return_addr = java_is_code(state, java_word(sp)) ? java_word(sp) : walk->registers.rax;
        caller_sp = walk->registers.r13;
    } else {
        bool is_at_entry = state->origin >= JAVA_FROM_SIGNAL && sp % 16 != 0;
        return_addr = is_at_entry ? java_word(sp) : 0;
    }
    if (java_is_code(state, return_addr))
        return java_leave_stub(walk, state, return_addr, caller_sp, fp);
    state->cursor = sp;
    return java_continue(state, JAVA_SEARCH_STUB);
}

/* Looks for a call of this stub. */
WALK_INLINE enum walk_step java_search_stub(struct walk *walk, struct java_state *state)
{
    uint64_t sp = state->sp, slot = state->cursor, return_addr = java_word(slot);
    state->cursor += 8;
    if (java_is_code(state, return_addr) && java_is_in_blob(state, java_call_target(return_addr)))
        return java_leave_stub(walk, state, return_addr, slot + 8, state->fp);
    if (slot - sp < JAVA_STUB_SEARCH_BYTES)
        return WALK_AGAIN;
    return java_continue(state, JAVA_STUB_WITHOUT_CALL);
}

/* Code has jumped to the stub, or has called it through a register. */
WALK_INLINE enum walk_step java_stub_without_call(struct walk *walk, struct java_state *state)
{
    uint64_t sp = state->sp, frame_bytes = java_frame_bytes(walk, state);
    java_set_stub_site(walk, state, 0);
    if (frame_bytes > 0 && state->origin == JAVA_FROM_LEAF_CALL)
        java_pop_frame(state, sp + frame_bytes);
    else if (java_is_code(state, java_word(sp)))
        java_go_to_caller(state, java_word(sp), sp + 8, state->fp);
    else if (java_is_code(state, java_word(sp + 8)))
        java_go_to_caller(state, java_word(sp + 8), sp + 16, state->fp);
    else
        state->phase = JAVA_GIVE_UP;
    return WALK_SITE;
}
