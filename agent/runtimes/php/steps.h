/* Walks PHP's frames, which form one list from the executor's globals. The walk yields what
 * debug_backtrace() does, so it also adds the frames that the list leaves out: generators that
 * wait in `yield from`, and internal functions that PHP 8.4 calls without a frame.
 *
 * Opcache keeps functions and their instructions in shared memory, whose pages a new worker may
 * not have mapped yet. A step reads those with walk_copy, and goes on if that fails. */
#pragma once
#include <stddef.h>

#include "agent/runtimes/php/layout.h"
#include "agent/runtimes/thread_local_read.h"

enum php_phase {
    PHP_START,
    PHP_FRAMES,
    PHP_BOUNDARY,
    PHP_DELEGATORS,
    PHP_CALLER_UNKNOWN,
};

struct php_state {
    uint64_t phase;
    uint64_t globals;
    uint64_t frame;     /* The next one. */
    uint64_t callee;    /* The function that was found last, or 0. */
    uint64_t generator; /* The generator that was found last. */
    /* The outermost generator of a chain of `yield from`, and how far a search from it has got. */
    uint64_t last_delegator, candidate;
    bool is_past_leaf;
    bool is_past_fiber; /* The frames from here on run on another native stack. */
};

/* A build that is not thread-safe has one set of globals, but its libraries may start threads. The
 * globals point to a jump buffer on the stack that PHP runs on. The stack of any other thread lies
 * above that buffer, or else ends below it, at the thread pointer. */
WALK_INLINE bool php_runs_on_thread(struct walk *walk, const struct php_layout *layout,
                                    uint64_t globals)
{
    uint64_t buffer = walk_u64(walk, globals + layout->offsets.globals_bailout);
    uint64_t sp = walk->registers.sp;
    if (!buffer || !sp)
        return true;
    return sp <= buffer && !(sp < walk->thread_pointer && walk->thread_pointer < buffer);
}

WALK_INLINE enum walk_step php_start(struct walk *walk, const struct php_layout *layout,
                                     struct php_state *state)
{
    if (layout->globals) {
        state->globals = walk->target.load_bias + layout->globals;
        if (!php_runs_on_thread(walk, layout, state->globals))
            return WALK_ROOT;
    } else {
        uint64_t storage = walk_thread_local(walk, &layout->storage);
        uint64_t offset = walk_u64(walk, walk->target.load_bias + layout->globals_offset);
        if (!storage || !offset)
            return WALK_ROOT;
        state->globals = storage + offset;
    }
    state->frame = walk_u64(walk, state->globals + layout->offsets.globals_frame);
    state->phase = PHP_FRAMES;
    return WALK_AGAIN;
}

/* Returns the address of the innermost frame's instruction, or 0. The VM keeps it in r15 beside the
 * frame in r14, or in r13 and r12 if it makes tail calls. It saves it in the frame only before
 * something that can fail, so the frame may even hold that of an earlier call. */
WALK_INLINE uint64_t php_leaf_op(struct walk *walk, const struct php_layout *layout,
                                 const struct php_state *state, const struct php_frame *frame)
{
    const struct php_offsets *offsets = &layout->offsets;
    const struct walk_registers *registers = &walk->registers;
    uint64_t ops = 0;
    uint32_t count = 0;
    walk_copy(frame->function + offsets->function_ops, &ops, sizeof ops);
    walk_copy(frame->function + offsets->function_op_count, &count, sizeof count);
    uint64_t size = count * sizeof(struct php_op);
    if (registers->r14 == state->frame && registers->r15 - ops < size)
        return registers->r15;
    if (registers->r12 == state->frame && registers->r13 - ops < size)
        return registers->r13;
    uint64_t op = frame->op;
    if (op == state->globals + offsets->globals_throwing_op + sizeof op)
        op = walk_u64(walk, state->globals + offsets->globals_throwing_op);
    return op - ops < size && (op - ops) % sizeof(struct php_op) == 0 ? op : 0;
}

/* Reads a frame's current instruction, or zeroes. While a frame handles an exception, it points to
 * an instruction in the globals, and the word before that points to the one that threw. */
WALK_INLINE void php_read_op(struct walk *walk, const struct php_layout *layout,
                             const struct php_state *state, uint64_t op_addr, struct php_op *op)
{
    walk_copy(op_addr, op, sizeof *op);
    if (op->code == PHP_OP_HANDLE_EXCEPTION)
        walk_copy(walk_u64(walk, state->globals + layout->offsets.globals_throwing_op), op,
                  sizeof *op);
}

/* Returns the internal function that an instruction is running without a frame, or 0. The innermost
 * frame's instruction may be stale, but the result of such a call is null until it returns. */
WALK_INLINE uint64_t php_frameless_callee(struct walk *walk, const struct php_layout *layout,
                                          const struct php_state *state, const struct php_op *op)
{
    if (op->code < PHP_OP_FIRST_FRAMELESS || op->code > PHP_OP_LAST_FRAMELESS ||
        !layout->frameless_functions)
        return 0;
    if (!state->is_past_leaf &&
        walk_u8(walk, state->frame + op->result + PHP_VALUE_TYPE_OFFSET) != PHP_TYPE_NULL)
        return 0;
    uint64_t functions = walk_u64(walk, walk->target.load_bias + layout->frameless_functions);
    return walk_u64(walk, functions + op->extended_value * sizeof functions);
}

/* Returns the address of the instruction that runs a frame of top-level code, or 0. */
WALK_INLINE uint64_t php_includer_op(struct walk *walk, const struct php_frame *frame)
{
    if (!frame->previous)
        return 0;
    uint64_t function = walk_u64(walk, frame->previous + offsetof(struct php_frame, function));
    uint8_t type = 0;
    walk_copy(function, &type, sizeof type);
    if (!function || type == PHP_INTERNAL_FUNCTION)
        return 0;
    return walk_u64(walk, frame->previous + offsetof(struct php_frame, op));
}

/* A generator's frame becomes current a moment before it is linked to the frame that resumes it,
 * and until then it points to the last such frame, which may be gone. The link is good if the
 * generator runs, or if it agrees with a register in which PHP keeps the resumer for later. That
 * leaves out r14, where JIT code keeps its own frame while it calls Generator::next. */
WALK_INLINE bool php_is_linked(struct walk *walk, const struct php_layout *layout,
                               const struct php_frame *frame)
{
    if (walk_u8(walk, frame->return_value + layout->offsets.generator_flags) &
        PHP_GENERATOR_IS_RUNNING)
        return true;
    struct php_frame previous;
    walk_copy(frame->previous, &previous, sizeof previous);
    uint64_t resumer = previous.function ? frame->previous : previous.previous;
    const struct walk_registers *kept = &walk->registers;
    return resumer && (resumer == kept->rbx || resumer == kept->fp || resumer == kept->r12 ||
                       resumer == kept->r13 || resumer == kept->r15);
}

WALK_INLINE enum walk_step php_user_frame(struct walk *walk, const struct php_layout *layout,
                                          struct php_state *state, const struct php_frame *frame)
{
    struct php_op op;
    php_read_op(walk, layout, state,
                state->is_past_leaf ? frame->op : php_leaf_op(walk, layout, state, frame), &op);
    uint64_t frameless = php_frameless_callee(walk, layout, state, &op);
    if (frameless && frameless != state->callee) {
        state->callee = walk->frame.function_addr = frameless;
        return WALK_FRAME; /* The next step comes back to this frame. */
    }
    state->callee = walk->frame.function_addr = frame->function;
    walk->frame.position = op.line;
    if (frame->call_info & PHP_CALL_CODE)
        walk->frame.owner_addr = php_includer_op(walk, frame);
    if (frame->call_info & PHP_CALL_TOP)
        state->phase = PHP_BOUNDARY;
    state->generator = frame->return_value;
    state->frame = frame->previous;
    if (!state->is_past_leaf && frame->call_info & PHP_CALL_GENERATOR &&
        !php_is_linked(walk, layout, frame))
        state->phase = PHP_CALLER_UNKNOWN;
    state->is_past_leaf = true;
    return WALK_FRAME;
}

WALK_INLINE enum walk_step php_next_frame(struct walk *walk, const struct php_layout *layout,
                                          struct php_state *state)
{
    if (!state->frame)
        return WALK_ROOT;
    struct php_frame frame;
    struct php_function function;
    walk_read(walk, state->frame, &frame, sizeof frame);
    bool is_absent = !walk_copy(frame.function, &function, sizeof function);
    bool is_user = function.type == PHP_USER_FUNCTION || function.type == PHP_EVAL_CODE;
    /* A trampoline stands in for __call for a moment, and its name is a value of the program. */
    if (frame.function && (is_absent || (is_user && !(function.flags & PHP_IS_TRAMPOLINE))))
        return php_user_frame(walk, layout, state, &frame);

    bool is_leaf = !state->is_past_leaf;
    state->is_past_leaf = true;
    state->frame = frame.previous;
    if (!frame.function) {
        /* One frame that holds the outermost generator stands for all that wait in `yield from`. */
        if ((uint8_t)frame.call_info == PHP_TYPE_OBJECT && !is_leaf) {
            state->last_delegator = state->candidate = frame.object;
            state->phase = PHP_DELEGATORS;
        }
        return WALK_AGAIN;
    }
    /* PHP frees an included file's code just before it leaves its frame. */
    if (function.type != PHP_INTERNAL_FUNCTION)
        return is_user || is_leaf ? WALK_AGAIN : WALK_FAILED;
    if (function.name) {
        state->callee = walk->frame.function_addr = frame.function;
        return WALK_FRAME;
    }
    /* A fiber's first frame has no name. It is unlinked just before the fiber is suspended. */
    state->is_past_fiber |= !is_leaf;
    return frame.previous ? WALK_AGAIN : WALK_FAILED;
}

/* Finds the generator that waits for the last one. If several do, it is the one on the way from the
 * outermost, and the search for it takes a step for each generator. */
WALK_INLINE enum walk_step php_next_delegator(struct walk *walk, const struct php_layout *layout,
                                              struct php_state *state)
{
    const struct php_offsets *offsets = &layout->offsets;
    uint64_t found = state->candidate;
    if (walk_u32(walk, state->generator + offsets->generator_delegator_count) == 1)
        found = walk_u64(walk, state->generator + offsets->generator_delegator);
    uint64_t delegate = walk_u64(walk, found + offsets->generator_delegate);
    if (delegate != state->generator) {
        bool is_searching = found == state->candidate;
        state->candidate = delegate;
        return is_searching ? WALK_AGAIN : WALK_FAILED;
    }
    state->generator = found;
    state->candidate = state->last_delegator;
    if (found == state->last_delegator)
        state->phase = PHP_FRAMES;

    struct php_frame frame;
    struct php_op op;
    walk_read(walk, walk_u64(walk, found + offsets->generator_frame), &frame, sizeof frame);
    php_read_op(walk, layout, state, frame.op, &op);
    walk->frame.function_addr = frame.function;
    walk->frame.position = op.line;
    return WALK_FRAME;
}

WALK_INLINE enum walk_step php_step(struct walk *walk)
{
    const struct php_layout *layout = (const void *)walk->target.layout;
    struct php_state *state = (void *)walk->state;
    switch (state->phase) {
    case PHP_START:
        return php_start(walk, layout, state);
    case PHP_FRAMES:
        return php_next_frame(walk, layout, state);
    case PHP_DELEGATORS:
        return php_next_delegator(walk, layout, state);
    case PHP_BOUNDARY:
        walk->frame.loop_addr = state->is_past_fiber ? 0 : walk->target.load_bias + layout->loop;
        state->phase = PHP_FRAMES;
        return WALK_BOUNDARY;
    default:
        return WALK_FAILED;
    }
}

/* Sets a text to the characters of a string, and returns whether it is one that is not freed. */
WALK_INLINE bool php_locate_string(struct walk *walk, unsigned index, uint64_t string_addr)
{
    struct php_string string;
    walk_read(walk, string_addr, &string, sizeof string);
    walk_set_text(walk, index, string_addr + sizeof string, string.length);
    return (string.type_info & ~(uint32_t)PHP_STRING_FLAGS) == PHP_TYPE_STRING;
}

/* A frame's owner is the instruction that runs its top-level code, or 0. */
WALK_INLINE bool php_locate(struct walk *walk, const struct walk_frame *frame)
{
    const struct php_layout *layout = (const void *)walk->target.layout;
    struct php_function function;
    walk_read(walk, frame->function_addr, &function, sizeof function);
    if (function.type != PHP_INTERNAL_FUNCTION) {
        bool is_user = function.type == PHP_USER_FUNCTION || function.type == PHP_EVAL_CODE;
        uint64_t file = walk_u64(walk, frame->function_addr + layout->offsets.function_file);
        if (!is_user || function.flags & PHP_IS_TRAMPOLINE ||
            !php_locate_string(walk, PHP_TEXT_FILE, file))
            return false;
    }
    if (frame->owner_addr) {
        struct php_op op;
        walk_read(walk, frame->owner_addr, &op, sizeof op);
        if (op.code == PHP_OP_INCLUDE_OR_EVAL)
            walk->parts.numbers[PHP_NUMBER_INCLUDE] = op.extended_value;
    }
    if (!function.name)
        return function.type != PHP_INTERNAL_FUNCTION;
    if (function.scope &&
        !php_locate_string(walk, PHP_TEXT_CLASS,
                           walk_u64(walk, function.scope + PHP_CLASS_NAME_OFFSET)))
        return false;
    return php_locate_string(walk, PHP_TEXT_NAME, function.name);
}
