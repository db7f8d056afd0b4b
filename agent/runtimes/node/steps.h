/* Walks the frames of V8 on x86-64.
 *
 * All of V8's generated code keeps a chain of frame pointers. C++ calls it through an entry frame,
 * and it calls C++ through an exit frame, or calls a plain C function directly. The isolate records
 * the innermost of these calls, and each entry frame saves the exit frame before it. So the native
 * frames in between need no frame pointers.
 *
 * A frame of a JavaScript function yields a site and then the function. The site stands for the
 * line and for the inlined calls, which the agent reads later (sites.c). All other frames, those of
 * builtins and of WebAssembly, are given by their pc, like native ones.
 *
 * Only the innermost frame is hard. It may be half built or half removed, and many builtins have
 * none, so that the frame pointer is still their caller's. */
#pragma once
#include "agent/runtimes/node/locate.h"
#include "agent/runtimes/thread_local_read.h"

enum node_phase {
    NODE_START,
    NODE_NEXT_RUN,      /* Find the next run of generated frames. */
    NODE_SEARCH,        /* Follow native frame pointers to one. */
    NODE_LEAF_BUILTIN,  /* The sample is in a builtin. */
    NODE_FIND_CALLER,   /* Look for its return address, in case it has no frame. */
    NODE_LEAF_CODE,     /* The sample is in other generated code. */
    NODE_FIND_PROLOGUE, /* It is near the start of a function. */
    NODE_FRAME,
    NODE_FUNCTION_OF_SITE,
    NODE_CALLER,
    NODE_DONE,
};

enum {
    NODE_MAX_MARKER = 128,   /* A frame that is not a function's is marked with twice its type. */
    NODE_SAVED_EXIT_FP = 64, /* How far below an entry frame's pointer that is saved. */
    NODE_FUNCTION_BELOW_FP = 16,
    NODE_CODE_ALIGNMENT = 32,
    NODE_MAX_PROLOGUE_BYTES = 128,
    NODE_MAX_FRAMELESS_BYTES = 128,
    NODE_PROLOGUE_CODE = (int)0xe5894855, /* push %rbp; mov %rsp,%rbp */
    NODE_EPILOGUE_CODE = 0x5de58b48,      /* mov %rbp,%rsp; pop %rbp */
    /* glibc has the values of the first keys in `struct pthread`, each after a sequence number. */
    NODE_PTHREAD_VALUES = 0x318,
    NODE_PTHREAD_KEYS = 32,
};

/* The words around a frame pointer. */
struct node_frame {
    uint64_t bytecode_offset, bytecode, argument_count, function, marker;
    uint64_t caller_fp, return_addr; /* The frame pointer points here. */
    uint64_t regexp_origin, regexp_isolate;
};

/* A generated frame that has called native code. There is none if fp is 0. */
struct node_call {
    uint64_t pc, sp, fp;
};

struct node_state {
    struct node_function function;
    uint32_t phase;
    bool is_pc_likely;
    bool is_assumed; /* The leaf has no whole frame, and `frame` has been made up for it. */
    uint64_t isolate, builtins, outermost_fp, exit_fp;
    uint64_t pc, sp, fp; /* Of the next frame. The pc is 0 if it is unknown. */
    uint64_t cursor;
    struct node_call call;
    struct node_frame frame;
};
_Static_assert(sizeof(struct node_state) <= WALK_STATE_WORDS * sizeof(uint64_t), "");

WALK_INLINE struct node_state *node_state(struct walk *walk)
{
    return (void *)walk->state;
}

/* V8 may map the builtins a second time, near the code that it generates, and then uses both. */
WALK_INLINE bool node_is_builtin(struct walk *walk, uint64_t pc)
{
    const struct node_layout *at = node_layout(walk);
    return pc - walk->target.load_bias - at->builtins_elf_addr < at->builtins_bytes ||
           pc - node_state(walk)->builtins < at->builtins_bytes;
}

/* Returns whether a pc is in the compiled C or C++ of the binary that holds V8. */
WALK_INLINE bool node_is_cpp(struct walk *walk, uint64_t pc)
{
    const struct node_layout *at = node_layout(walk);
    uint64_t elf_addr = pc - walk->target.load_bias;
    return elf_addr - at->text_elf_addr < at->text_bytes &&
           elf_addr - at->builtins_elf_addr >= at->builtins_bytes;
}

WALK_INLINE bool node_is_marker(uint64_t word)
{
    return word - 1 < NODE_MAX_MARKER && word % 2 == 0;
}

/* Returns whether a frame pointer lies in the part of the stack that is yet to be walked. */
WALK_INLINE bool node_is_ahead(const struct node_state *state, uint64_t fp)
{
    return fp >= state->sp && fp <= state->outermost_fp;
}

/* Returns whether a word points just past a call instruction, rather than to an object. */
WALK_INLINE bool node_is_return_addr(uint64_t word)
{
    uint64_t code = node_peek(word - 8);
    bool is_call = (uint8_t)(code >> 24) == 0xe8 ||   /* To a relative address. */
                   (code >> 48 & 0xf8ff) == 0xd0ff || /* To a register. */
                   (code >> 40 & 0xf8ff) == 0x50ff || /* Through memory, with a short */
                   (code >> 16 & 0xf8ff) == 0x90ff;   /* or a long displacement. */
    return is_call && !(node_is_object(word) && node_is_object(node_field(word, 0)));
}

WALK_INLINE uint64_t node_isolate(struct walk *walk)
{
    const struct node_layout *at = node_layout(walk);
    if (!at->isolate_key_elf_addr)
        return walk_thread_local(walk, &at->isolate);
    uint64_t key = walk_u32(walk, walk->target.load_bias + at->isolate_key_elf_addr);
    if (key >= NODE_PTHREAD_KEYS)
        return 0;
    return walk_u64(walk, walk->thread_pointer + NODE_PTHREAD_VALUES + key * 16);
}

WALK_INLINE enum walk_step node_go(struct walk *walk, enum node_phase phase)
{
    node_state(walk)->phase = phase;
    return WALK_AGAIN;
}

WALK_INLINE enum walk_step node_enter(struct walk *walk, enum node_phase phase, uint64_t pc,
                                      uint64_t sp, uint64_t fp)
{
    struct node_state *state = node_state(walk);
    state->phase = phase;
    walk->frame.pc = state->pc = pc;
    walk->frame.sp = state->sp = sp;
    state->fp = fp;
    return WALK_ENTER;
}

WALK_INLINE void node_read_frame(struct node_state *state)
{
    walk_copy(state->fp - __builtin_offsetof(struct node_frame, caller_fp), &state->frame,
              sizeof state->frame);
}

/* A compiled regular expression is called like a C function, with the isolate as an argument.
 * Before V8 11 its frame has no marker, and the input string is in that place. */
WALK_INLINE bool node_is_regexp_frame(struct walk *walk)
{
    const struct node_state *state = node_state(walk);
    uint64_t type = node_layout(walk)->regexp_frame;
    if (state->frame.regexp_isolate != state->isolate || (uint32_t)state->frame.regexp_origin > 1)
        return false;
    return type ? state->frame.marker == 2 * type
                : node_type(state->frame.marker) < V8_FIRST_NONSTRING_TYPE;
}

/* Sets state->call from the next exit frame, which has saved its stack pointer. */
WALK_INLINE void node_find_exit(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    struct {
        uint64_t sp, marker;
    } exit;
    walk_copy(state->exit_fp - sizeof exit, &exit, sizeof exit);
    state->call = (struct node_call){0};
    if (node_is_ahead(state, state->exit_fp) && node_is_marker(exit.marker) &&
        exit.sp >= state->sp && exit.sp < state->exit_fp)
        state->call = (struct node_call){node_peek(exit.sp - 8), exit.sp, state->exit_fp};
}

WALK_INLINE uint64_t node_c_return_addr(struct walk *walk)
{
    const struct node_layout *at = node_layout(walk);
    uint64_t pc =
        walk_u64(walk, node_state(walk)->isolate + at->c_caller_pc) + at->c_caller_pc_lead;
    if (!at->c_caller_pc_lead)
        return pc;
    return pc + (walk_u8(walk, pc) == 0xff ? 2 : 3); /* The call of a register may have a prefix. */
}

WALK_INLINE enum walk_step node_start(struct walk *walk)
{
    const struct node_layout *at = node_layout(walk);
    struct node_state *state = node_state(walk);
    uint64_t isolate = state->isolate = node_isolate(walk), pc = walk->registers.pc;
    if (!isolate)
        return WALK_ROOT;
    state->sp = walk->registers.sp;
    state->fp = walk->registers.fp;
    /* A thread of the garbage collector or a compiler may have entered another thread's isolate. A
     * stack other than the main thread's ends at the thread pointer. */
    uint64_t outermost_fp = state->outermost_fp = node_peek(isolate + at->outermost_entry_fp);
    if (outermost_fp < state->sp ||
        (walk->thread_pointer > state->sp && walk->thread_pointer < outermost_fp))
        return WALK_ROOT;
    state->builtins = walk_u64(walk, isolate + at->release.builtin_table);
    state->exit_fp = walk_u64(walk, isolate + at->exit_fp);
    if (node_is_builtin(walk, pc))
        return node_enter(walk, NODE_LEAF_BUILTIN, pc, state->sp, state->fp);

    node_find_exit(walk);
    uint64_t c_caller_fp = walk_u64(walk, isolate + at->c_caller_fp);
    /* A direct call records no stack pointer, but its frame is whole. */
    if (node_is_ahead(state, c_caller_fp) && (!state->call.fp || c_caller_fp <= state->call.fp))
        state->call = (struct node_call){node_c_return_addr(walk),
                                         c_caller_fp - NODE_FUNCTION_BELOW_FP, c_caller_fp};
    node_read_frame(state);
    if (!node_is_cpp(walk, pc) && (!state->call.fp || node_is_regexp_frame(walk)))
        return node_enter(walk, NODE_LEAF_CODE, pc, state->sp, state->fp);
    /* The write barrier calls C++ without a record, and that may have no frame yet. */
    uint64_t top = node_peek(state->sp);
    if (!state->call.fp && node_is_marker(state->frame.marker) && node_is_builtin(walk, top))
        return node_enter(walk, NODE_FRAME, top, state->sp + sizeof top, state->fp);
    return node_go(walk, NODE_SEARCH);
}

WALK_INLINE enum walk_step node_enter_call(struct walk *walk)
{
    const struct node_call *call = &node_state(walk)->call;
    return call->fp ? node_enter(walk, NODE_FRAME, call->pc, call->sp, call->fp) : WALK_FAILED;
}

/* V8 does not record all calls: not those of a regular expression, nor a second one from an exit
 * frame. So this follows the frame pointers of the native frames while they make sense, and falls
 * back on the recorded call. The collector checks the result against the unwinding tables. */
WALK_INLINE enum walk_step node_search(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    if (!node_is_ahead(state, state->fp) || (state->call.fp && state->fp >= state->call.fp))
        return node_enter_call(walk);
    node_read_frame(state);
    if (state->pc && !node_is_cpp(walk, state->pc) && node_is_regexp_frame(walk))
        return node_enter(walk, NODE_FRAME, state->pc, state->sp, state->fp);
    state->pc = state->frame.return_addr;
    state->sp = state->fp + 2 * sizeof(uint64_t);
    state->fp = state->frame.caller_fp;
    if (node_is_cpp(walk, state->pc) || (state->call.fp && state->fp != state->call.fp))
        return WALK_AGAIN;
    return node_enter(walk, NODE_FRAME, state->pc, state->sp, state->fp);
}

WALK_INLINE enum walk_step node_next_run(struct walk *walk)
{
    node_find_exit(walk);
    return node_state(walk)->call.fp ? node_enter_call(walk) : node_go(walk, NODE_SEARCH);
}

/* Gives the sample's own pc, which unlike a return address is not looked up one byte back. */
WALK_INLINE enum walk_step node_native_leaf(struct walk *walk)
{
    walk->frame.pc = walk->registers.pc + 1;
    return WALK_NATIVE;
}

WALK_INLINE enum walk_step node_leaf_builtin(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    state->phase = NODE_FIND_CALLER;
    state->cursor = state->sp;
    state->pc = 0;
    return node_native_leaf(walk);
}

/* If the builtin has a frame of its own, this may find a stale address. So the result is only used
 * for the frame of a JavaScript function, and the agent checks that it is in that function. */
WALK_INLINE enum walk_step node_find_caller(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    if (state->cursor >= state->fp || state->cursor - state->sp >= NODE_MAX_FRAMELESS_BYTES)
        return node_go(walk, NODE_FRAME);
    uint64_t word = walk_u64(walk, state->cursor);
    state->cursor += sizeof word;
    if (!node_is_return_addr(word))
        return WALK_AGAIN;
    state->pc = word;
    state->is_pc_likely = true;
    return node_go(walk, NODE_FRAME);
}

/* Returns whether an object is a function that is written in JavaScript, and if so reads it. */
WALK_INLINE bool node_read_closure(struct walk *walk, uint64_t closure)
{
    const struct node_layout *at = node_layout(walk);
    struct node_function *function = node_function(walk);
    uint64_t words[5];
    walk_copy(closure - 1, words, sizeof words);
    if (!words[0] || words[0] != function->function_map) {
        uint32_t type = node_type(closure);
        if (type < at->function_type || type == NODE_NO_TYPE)
            return false;
        function->function_map = words[0];
    }
    return node_read_function(walk, at->function_shared == 3 * sizeof *words ? words[3] : words[4]);
}

/* Has the walk go on as if the leaf had a whole frame, with the return address at this place. */
WALK_INLINE enum walk_step node_assume_frame(struct walk *walk, uint64_t function, uint64_t slot,
                                             uint64_t caller_fp)
{
    struct node_state *state = node_state(walk);
    state->frame = (struct node_frame){
        .function = function, .caller_fp = caller_fp, .return_addr = walk_u64(walk, slot)};
    state->fp = slot - sizeof slot;
    state->is_assumed = true;
    return node_go(walk, NODE_FRAME);
}

/* A function is called with its code's address in rcx and itself in rdi. */
WALK_INLINE enum walk_step node_leaf_code(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    uint64_t pc = state->pc, sp = state->sp, start = walk->registers.rcx;
    state->is_pc_likely = true;
    if (!state->cursor && pc - start < NODE_MAX_PROLOGUE_BYTES &&
        start % NODE_CODE_ALIGNMENT == 0) {
        state->cursor = start;
        return node_go(walk, NODE_FIND_PROLOGUE);
    }
    /* An epilogue ends with a comparison, a branch and a return. The frame that it has popped is
     * still whole, because signal handlers leave 128 bytes below the stack pointer alone. */
    uint64_t before = node_peek(pc - 8);
    uint8_t next = (uint8_t)node_peek(pc);
    if (next == 0x5d && (uint32_t)(before >> 40) == (NODE_EPILOGUE_CODE & 0xffffff))
        return node_assume_frame(walk, node_peek(sp - 16), sp + 8, state->frame.caller_fp);
    bool has_popped = before >> 32 == NODE_EPILOGUE_CODE ||
                      (uint32_t)before == NODE_EPILOGUE_CODE || next == 0xc2 ||
                      (uint8_t)(before >> 40) == 0xc2;
    bool has_return_addr = node_is_return_addr(node_peek(sp));
    if (has_return_addr && has_popped && node_peek(sp - 8) == state->fp)
        return node_assume_frame(walk, node_peek(sp - 24), sp, state->fp);
    if (has_return_addr && next == 0xc3)
        return node_assume_frame(walk, 0, sp, state->fp);
    return node_go(walk, NODE_FRAME);
}

/* Looks for the instructions that build the frame, from the function's start up to the pc. */
WALK_INLINE enum walk_step node_find_prologue(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    uint64_t function = walk->registers.rdi, sp = state->sp;
    if (state->cursor == state->pc) {
        if (node_is_return_addr(node_peek(sp)))
            return node_assume_frame(walk, function, sp, state->fp);
        return node_go(walk, NODE_LEAF_CODE);
    }
    if ((uint32_t)node_peek(state->cursor++) != (uint32_t)NODE_PROLOGUE_CODE)
        return WALK_AGAIN;
    if (state->cursor == state->pc)
        return node_assume_frame(walk, function, sp + 8, state->fp);
    if (state->fp - sp < NODE_FUNCTION_BELOW_FP && (uint8_t)node_peek(state->pc) != 0x5d)
        return node_assume_frame(walk, function, state->fp + 8, state->frame.caller_fp);
    return node_go(walk, NODE_LEAF_CODE);
}

/* Returns whether an interpreted frame's place can be turned into a line. V8 builds the table for
 * that only when it needs it. */
WALK_INLINE bool node_has_bytecode_positions(struct walk *walk)
{
    const struct node_layout *at = node_layout(walk);
    const struct node_state *state = node_state(walk);
    uint64_t bytecode = state->frame.bytecode;
    if (state->fp - state->sp < __builtin_offsetof(struct node_frame, caller_fp) ||
        (uint32_t)state->frame.bytecode_offset != 0)
        return false;
    uint32_t type = node_type(node_field(bytecode, at->release.bytecode_positions));
    if (type != at->byte_array_type && type != at->trusted_byte_array_type)
        return false;
    uint64_t code = node_field(state->function.shared, V8_SHARED_CODE);
    return code == bytecode || node_field(code, at->release.code_data) == bytecode;
}

WALK_INLINE enum walk_step node_site(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    struct walk_frame *site = &walk->frame;
    site->function_addr = state->function.shared;
    if (state->pc && !node_is_builtin(walk, state->pc)) {
        site->variant = state->is_pc_likely ? NODE_SITE_LIKELY : NODE_SITE_CODE;
        site->owner_addr = state->pc;
    } else if (state->pc && node_has_bytecode_positions(walk)) {
        /* The handler of a bytecode saves the offset, from r9, only before it makes a call. */
        uint64_t offset = state->frame.bytecode_offset >> V8_SMI_SHIFT;
        if (state->is_pc_likely && walk->registers.r12 == state->frame.bytecode)
            offset = walk->registers.r9;
        site->variant = NODE_SITE_BYTECODE;
        site->owner_addr = offset + 1 - node_layout(walk)->bytecode_start;
    }
    uint64_t check = node_site_check(state->function.check, site);
    site->position = (uint32_t)check;
    site->key = walk_site_key(walk, site->function_addr, site->owner_addr, check + site->variant);
    state->phase = NODE_FUNCTION_OF_SITE;
    return WALK_SITE;
}

WALK_INLINE enum walk_step node_frame(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    bool has_function = state->is_assumed;
    state->phase = NODE_CALLER;
    if (!has_function) {
        if (!node_is_ahead(state, state->fp))
            return WALK_FAILED;
        node_read_frame(state);
        has_function =
            state->fp - state->sp >= NODE_FUNCTION_BELOW_FP && node_is_object(state->frame.marker);
    }
    if (has_function && node_read_closure(walk, state->frame.function))
        return node_site(walk);
    if (state->pc == walk->registers.pc || !state->is_pc_likely) {
        if (!node_is_builtin(walk, state->pc) && node_is_regexp_frame(walk)) {
            walk->frame.variant = NODE_REGEXP;
            return WALK_FRAME;
        }
        if (state->pc == walk->registers.pc)
            return node_native_leaf(walk);
        walk->frame.pc = state->pc;
        return state->pc ? WALK_NATIVE : WALK_AGAIN;
    }
    return WALK_AGAIN;
}

WALK_INLINE enum walk_step node_caller(struct walk *walk)
{
    const struct node_layout *at = node_layout(walk);
    struct node_state *state = node_state(walk);
    uint64_t fp = state->fp, type = state->frame.marker / 2;
    state->pc = state->frame.return_addr;
    state->sp = fp + 2 * sizeof fp;
    state->fp = state->frame.caller_fp;
    state->is_pc_likely = state->is_assumed = false;
    if (!node_is_cpp(walk, state->pc))
        return node_go(walk, NODE_FRAME);
    if (type == at->entry_frame || type == at->construct_entry_frame)
        state->exit_fp = walk_u64(walk, fp - NODE_SAVED_EXIT_FP);
    state->phase = fp == state->outermost_fp ? NODE_DONE : NODE_NEXT_RUN;
    walk->frame = (struct walk_frame){.pc = state->pc, .sp = state->sp, .fp = state->fp};
    return WALK_LEAVE;
}

WALK_INLINE enum walk_step node_step(struct walk *walk)
{
    struct node_state *state = node_state(walk);
    switch (state->phase) {
    case NODE_START:
        return node_start(walk);
    case NODE_NEXT_RUN:
        return node_next_run(walk);
    case NODE_SEARCH:
        return node_search(walk);
    case NODE_LEAF_BUILTIN:
        return node_leaf_builtin(walk);
    case NODE_FIND_CALLER:
        return node_find_caller(walk);
    case NODE_LEAF_CODE:
        return node_leaf_code(walk);
    case NODE_FIND_PROLOGUE:
        return node_find_prologue(walk);
    case NODE_FRAME:
        return node_frame(walk);
    case NODE_FUNCTION_OF_SITE:
        state->phase = NODE_CALLER;
        walk->frame.function_addr = state->function.shared;
        return WALK_FRAME;
    case NODE_CALLER:
        return node_caller(walk);
    default:
        walk->frame.sp = walk->thread_pointer;
        return WALK_ROOT;
    }
}
