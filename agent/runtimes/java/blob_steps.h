/* The steps that find a pc's code blob, and that pass a compiled method, which HotSpot calls an
 * nmethod. A blob states its frame's size, so a frame that has made a regular call is easy to step
 * over. Most of this file is about the innermost frame, which may be at any instruction. */
#pragma once
#include "agent/runtimes/java/state.h"

enum {
    JAVA_FREE_SEGMENT = 0xff,
    JAVA_PUSH_FP = 0x55,
    JAVA_MAX_SPILL_CODE_BYTES = 448,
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
    if (is_nmethod) { /* The steps below take its members from this copy. */
        state->method = state->unfilled_frames = 0;
        walk_read_object(walk, state->blob, layout->nmethod_bytes);
    }
    if (state->origin < JAVA_FROM_LEAF_CALL)
        return java_continue(state, is_nmethod ? JAVA_COMPILED : JAVA_STUB);
    state->blob_phase = is_nmethod ? JAVA_SIZE_COMPILED : JAVA_SIZE_STUB;
    state->cursor = state->pc - 4;
    state->spill_bytes = state->spill_balance = 0;
    return java_continue(state, JAVA_MEASURE_SPILLS);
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

/* The slow path of a barrier lowers sp to save registers, and raises it again in the same stretch
 * of code. This reads the code backwards, and finds by how much sp is lowered now. */
WALK_INLINE enum walk_step java_measure_spills(struct java_state *state)
{
    if (state->pc - state->cursor > JAVA_MAX_SPILL_CODE_BYTES || state->cursor < state->blob)
        return java_continue(state, state->blob_phase);
    /* Both instructions begin with REX.W, and the opcode 0x81 or 0x83. */
    uint64_t window = java_word(state->cursor - 6), skipped = 0;
    for (; skipped < 7 && (window >> 48 & 0xfdff) != 0x8148; skipped++)
        window <<= 8;
    state->cursor -= skipped;
    if (skipped == 7)
        return WALK_AGAIN;
    uint64_t code[2];
    walk_copy(state->cursor-- - 8, code, sizeof code);
    int32_t amount = code[1] & 0x200 ? (int8_t)(code[1] >> 24) : (int32_t)(code[1] >> 24);
    uint8_t operation = (uint8_t)(code[1] >> 16);
    bool is_odd = amount % 16U != 0;
    if (operation == 0xec && ((is_odd && amount != 8) || java_has_only_saved_fp(code[0], code[1])))
        return java_continue(state, state->blob_phase); /* This is the prologue. */
    if (is_odd)                                         /* It only aligns the stack. */
        return WALK_AGAIN;
    state->spill_balance += operation == 0xec ? amount : operation == 0xc4 ? -amount : 0;
    if (state->spill_balance > state->spill_bytes)
        state->spill_bytes = state->spill_balance;
    return WALK_AGAIN;
}

WALK_INLINE uint64_t java_frame_bytes(uint64_t blob_frame_words)
{
    int32_t words = (int32_t)blob_frame_words;
    return words > 0 ? (uint64_t)words * 8 : 0;
}

WALK_INLINE uint64_t java_nmethod_frame_bytes(const struct walk *walk)
{
    return java_frame_bytes(walk_member(walk, java_layout_of(walk)->blob_frame_words));
}

/* A deoptimised frame returns to a handler, and has its former return address in a slot. */
WALK_INLINE uint64_t java_original_pc(const struct walk *walk, const struct java_state *state)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t blob = state->blob, handler, handle_handler;
    if (layout->deopt_handler_pointer != JAVA_ABSENT) {
        handler = walk_member(walk, layout->deopt_handler_pointer);
        handle_handler = walk_member(walk, layout->deopt_handle_handler_pointer);
    } else {
        handler = blob + (uint32_t)walk_member(walk, layout->deopt_handler_offset);
        handle_handler = blob + (uint32_t)walk_member(walk, layout->deopt_handle_handler_offset);
    }
    if (state->pc != handler && state->pc != handle_handler)
        return state->pc;
    return java_word(state->sp + (uint32_t)walk_member(walk, layout->nmethod_original_pc));
}

WALK_INLINE void java_set_nmethod_site(struct walk *walk, const struct java_state *state,
                                       enum java_site variant, uint64_t pc)
{
    const struct java_layout *layout = java_layout_of(walk);
    uint64_t identity =
        java_nmethod_identity((uint32_t)walk_member(walk, layout->nmethod_compile_id),
                              walk_member(walk, layout->nmethod_method));
    java_set_site(walk, state, variant, identity, (uint32_t)(pc - state->blob));
}

WALK_INLINE enum walk_step java_compiled(struct walk *walk, struct java_state *state)
{
    uint64_t frame_bytes = java_nmethod_frame_bytes(walk);
    uint64_t pc = java_original_pc(walk, state);
    if (frame_bytes == 0 || !java_is_in_blob(state, pc))
        return WALK_FAILED;
    java_set_nmethod_site(walk, state, JAVA_SITE_CALL, pc);
    java_pop_frame(state, state->sp + frame_bytes);
    return WALK_SITE;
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
    uint64_t caller_sp = sp + java_nmethod_frame_bytes(walk);
    enum java_site variant = JAVA_SITE_NO_FRAME;
    walk_copy(pc - 8, code, sizeof code);
    /* Right after `sub $8,%rsp` and before `add $8,%rsp`, sp points to a stale word. */
    bool has_fresh_slot = code[0] >> 32 == 0x08ec8348 || (uint32_t)code[1] == 0x08c48348;
    if (state->origin == JAVA_FROM_LEAF_CALL) {
        variant = JAVA_SITE_CALL;
        pc = java_original_pc(walk, state);
    } else if (sp % 16 != 0 && java_is_code(state, top) && !has_fresh_slot) {
        java_go_to_caller(state, top, sp + 8, state->fp);
        /* A call of an interpreted method goes through a stub at the end of the caller's code. */
        if (pc - state->blob >= (uint32_t)walk_member(walk, java_layout_of(walk)->nmethod_stubs))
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
        java_pop_frame(state, caller_sp + (uint32_t)state->spill_bytes);
    }
    return WALK_SITE;
}
