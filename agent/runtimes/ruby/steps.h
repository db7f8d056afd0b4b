/* Walks Ruby's frames.
 *
 * A thread-local variable holds the execution context that the native thread runs, whatever fiber,
 * Ractor or M:N thread that belongs to. The context has an array of control frames, which grows
 * downwards.
 *
 * A control frame with the flag FINISH is the outermost that one native call of vm_exec runs. That
 * call keeps a jump tag on the native stack, so the tag's address is the boundary. But `ensure`,
 * `catch` and many C functions add tags to the same list. Those of vm_exec all resume at one
 * address, which a stripped library does not reveal. It is taken from the outermost tag that may be
 * one of vm_exec, and is trusted if as many tags have it as there are FINISH frames. The two counts
 * differ by one while the innermost vm_exec starts or ends, so they are paired from the root. */
#pragma once
#include "agent/runtimes/ruby/objects.h"
#include "agent/runtimes/thread_local_read.h"

enum {
    /* The flags of a frame's environment. */
    RUBY_FRAME_TYPE_MASK = 0x7fff0001,
    RUBY_FRAME_METHOD = 0x11110001,
    RUBY_FRAME_BLOCK = 0x22220001,
    RUBY_FRAME_CLASS = 0x33330001,
    RUBY_FRAME_TOP = 0x44440001,
    RUBY_FRAME_C_METHOD = 0x55550001,
    RUBY_FRAME_C_BLOCK = 0x66660001,
    RUBY_FRAME_EVAL = 0x77770001,
    RUBY_FRAME_RESCUE = 0x78880001,
    RUBY_FRAME_DUMMY = 0x79990001,
    RUBY_FRAME_FINISH = 0x20,
    RUBY_ENVIRONMENT_IS_LOCAL = 2,

    /* Offsets in a tag that holds a jmp_buf of glibc or musl. */
    RUBY_LIBC_TAG_RESUME = 16 + 56,
    RUBY_LIBC_TAG_OUTER = 16 + 200,

    /* These leave most of a walk's steps for the frames. */
    RUBY_MAX_COUNTED_FRAMES = WALK_MAX_STEPS / 4,
    RUBY_MAX_COUNTED_TAGS = WALK_MAX_STEPS / 8,
};

struct ruby_control_frame {
    uint64_t pc, sp, iseq, self, environment;
};

/* The three words that end at the address of an environment. */
struct ruby_environment {
    uint64_t method, outer, flags;
};

struct ruby_tag {
    uint64_t name, result;
    uint64_t frame_pointer, resume_addr, saved[3]; /* The buffer of __builtin_setjmp. */
    uint64_t outer;
};

enum ruby_phase {
    RUBY_START,
    RUBY_COUNT_FRAMES,
    RUBY_COUNT_TAGS,
    RUBY_FRAME,
    RUBY_FIND_METHOD,
    RUBY_BOUNDARY,
};

struct ruby_state {
    struct ruby_naming naming; /* It must come first. */
    uint64_t first_frame, frame, end_frame;
    uint64_t first_tag, tag;
    uint64_t likely_resume_addr;
    uint64_t iseq, environment; /* Of the frame whose method is being looked for. */
    uint32_t phase, position;
    uint32_t finish_frames, loop_tags, seen_tags;
    bool is_too_deep_to_count, has_recounted;
    bool skips_tag, skips_boundary, skips_frame;
    bool ends_loop;
};

_Static_assert(sizeof(struct ruby_state) <= WALK_STATE_WORDS * sizeof(uint64_t), "");

WALK_INLINE bool ruby_is_frame_type(uint64_t type)
{
    return type == RUBY_FRAME_METHOD || type == RUBY_FRAME_BLOCK || type == RUBY_FRAME_CLASS ||
           type == RUBY_FRAME_TOP || type == RUBY_FRAME_C_METHOD || type == RUBY_FRAME_C_BLOCK ||
           type == RUBY_FRAME_EVAL || type == RUBY_FRAME_RESCUE || type == RUBY_FRAME_DUMMY;
}

/* Older versions of YJIT push a frame before they fill it in, so it may hold parts of a former one.
 */
WALK_INLINE bool ruby_is_half_pushed(struct walk *walk, const struct ruby_offsets *at,
                                     uint64_t frame_addr)
{
    if (!walk_u64(walk, frame_addr + at->frame_bytes + at->frame_jit_return))
        return false;
    struct ruby_control_frame frame;
    struct ruby_environment environment;
    struct ruby_object method;
    walk_read(walk, frame_addr, &frame, sizeof frame);
    walk_read(walk, frame.environment - 16, &environment, sizeof environment);
    bool has_method = ruby_read_method(walk, environment.method, &method);
    uint64_t type = environment.flags & RUBY_FRAME_TYPE_MASK;
    bool is_whole = ruby_is_frame_type(type);
    if (type == RUBY_FRAME_C_METHOD)
        is_whole = has_method && !frame.iseq;
    else if (type == RUBY_FRAME_METHOD)
        is_whole = has_method && walk_u64(walk, method.method.definition + 8) == frame.iseq;
    walk->has_failed = false;
    return !is_whole;
}

WALK_INLINE enum walk_step ruby_start(struct walk *walk, const struct ruby_layout *layout,
                                      struct ruby_state *state)
{
    const struct ruby_offsets *at = &layout->at;
    uint64_t context = walk_thread_local(walk, &layout->context);
    if (!context)
        return WALK_ROOT;
    /* A native thread that waits to be reused still points to its last context. That has been
     * freed, and its memory may be another thread's context by now. */
    uint64_t thread = walk_u64(walk, context + at->context_thread);
    if (thread && at->thread_native)
        thread = walk_u64(walk, thread + at->thread_native);
    if (!thread || walk_u64(walk, thread + at->thread_id) != walk->thread_pointer) {
        walk->has_failed = false;
        return WALK_ROOT;
    }
    struct {
        uint64_t stack, stack_words, frame, tag;
    } head;
    walk_read(walk, context, &head, sizeof head);
    if (!head.stack || !head.frame)
        return WALK_ROOT;
    if (head.frame - head.stack > head.stack_words * 8)
        return WALK_FAILED;
    /* The outermost frame is a placeholder. */
    state->end_frame = head.stack + head.stack_words * 8 - at->frame_bytes;
    if (head.frame < state->end_frame && ruby_is_half_pushed(walk, at, head.frame))
        head.frame += at->frame_bytes;
    state->first_frame = state->frame = head.frame;
    state->first_tag = state->tag = head.tag;
    state->is_too_deep_to_count =
        state->end_frame > head.frame + (uint64_t)RUBY_MAX_COUNTED_FRAMES * at->frame_bytes;
    state->phase = state->is_too_deep_to_count ? RUBY_COUNT_TAGS : RUBY_COUNT_FRAMES;
    return WALK_AGAIN;
}

/* Ruby also sets FINISH on frames that only give C code a context, and run no instructions. */
WALK_INLINE bool ruby_ends_loop(const struct ruby_control_frame *frame, uint64_t flags)
{
    uint64_t type = flags & RUBY_FRAME_TYPE_MASK;
    return flags & RUBY_FRAME_FINISH && type != RUBY_FRAME_DUMMY &&
           (type != RUBY_FRAME_TOP || frame->pc);
}

WALK_INLINE enum walk_step ruby_count_frame(struct walk *walk, const struct ruby_layout *layout,
                                            struct ruby_state *state)
{
    if (state->frame >= state->end_frame) {
        state->phase = RUBY_COUNT_TAGS;
        return WALK_AGAIN;
    }
    struct ruby_control_frame frame;
    walk_read(walk, state->frame, &frame, sizeof frame);
    state->finish_frames += ruby_ends_loop(&frame, walk_u64(walk, frame.environment));
    state->frame += layout->at.frame_bytes;
    walk->has_failed = false; /* The frames before an unreadable one are still worth having. */
    return WALK_AGAIN;
}

/* Reads the next tag. Some builds, such as Debian 13's, use the C library's larger jump buffer.
 * That has no address of code where the compiler's has one. glibc scrambles the address to resume
 * at, but equal addresses stay equal. */
WALK_INLINE void ruby_next_tag(struct walk *walk, const struct ruby_layout *layout,
                               struct ruby_state *state, struct ruby_tag *out)
{
    walk_read(walk, state->tag, out, sizeof *out);
    if (out->resume_addr - walk->target.load_bias - layout->code_start >= layout->code_bytes) {
        out->resume_addr = walk_u64(walk, state->tag + RUBY_LIBC_TAG_RESUME);
        out->outer = walk_u64(walk, state->tag + RUBY_LIBC_TAG_OUTER);
    }
    walk->has_failed = false;
    state->tag = out->outer > state->tag ? out->outer : 0;
}

/* The walk remembers the address at which the tags of vm_exec resume. */
WALK_INLINE bool ruby_is_loop_tag(const struct walk *walk, const struct ruby_layout *layout,
                                  const struct ruby_tag *tag)
{
    return tag->result == layout->at.nil && tag->resume_addr == walk->remembered;
}

WALK_INLINE enum walk_step ruby_count_tag(struct walk *walk, const struct ruby_layout *layout,
                                          struct ruby_state *state)
{
    if (state->tag && state->seen_tags++ < RUBY_MAX_COUNTED_TAGS) {
        struct ruby_tag tag;
        ruby_next_tag(walk, layout, state, &tag);
        state->loop_tags += ruby_is_loop_tag(walk, layout, &tag);
        /* Only vm_exec sets the result beforehand. The last tag is that of the thread's start. */
        if (tag.result == layout->at.nil && state->tag)
            state->likely_resume_addr = tag.resume_addr;
        return WALK_AGAIN;
    }
    bool has_all_tags = !state->tag;
    bool has_counts = has_all_tags && !state->is_too_deep_to_count;
    int32_t extra_tags = has_counts ? (int32_t)(state->loop_tags - state->finish_frames) : 0;
    bool agrees = state->loop_tags > 0 && extra_tags >= -1 && extra_tags <= 1;
    state->tag = state->first_tag;
    if (!agrees && has_all_tags && state->likely_resume_addr && !state->has_recounted) {
        walk->remembered = state->likely_resume_addr;
        state->has_recounted = true;
        state->loop_tags = state->seen_tags = 0;
        return WALK_AGAIN;
    }
    if (!agrees)
        state->tag = 0;
    state->skips_tag = extra_tags > 0;
    state->skips_boundary = extra_tags < 0;
    state->frame = state->first_frame;
    state->phase = RUBY_FRAME;
    return WALK_AGAIN;
}

WALK_INLINE enum walk_step ruby_boundary(struct walk *walk, const struct ruby_layout *layout,
                                         struct ruby_state *state)
{
    if (state->skips_boundary) {
        state->skips_boundary = false;
        state->phase = RUBY_FRAME;
        return WALK_AGAIN;
    }
    uint64_t tag_addr = state->tag;
    if (tag_addr) {
        struct ruby_tag tag;
        ruby_next_tag(walk, layout, state, &tag);
        if (!ruby_is_loop_tag(walk, layout, &tag))
            return WALK_AGAIN;
        if (state->skips_tag) {
            state->skips_tag = false;
            return WALK_AGAIN;
        }
    }
    walk->frame.stack_addr = tag_addr;
    state->phase = RUBY_FRAME;
    return WALK_BOUNDARY;
}

/* Compiled code stores its pc only before a call, so that of the innermost frame is stale. YJIT
 * marks the frames that it has entered. */
WALK_INLINE bool ruby_may_be_compiled(struct walk *walk, const struct ruby_layout *layout,
                                      uint64_t frame_addr)
{
    return walk_u64(walk, frame_addr + layout->at.frame_jit_return) ||
           (layout->other_jit &&
            walk_u64(walk, walk->target.load_bias + layout->other_jit) & layout->other_jit_mask);
}

/* The pc points past the instruction that is running. */
WALK_INLINE uint32_t ruby_position(struct walk *walk, const struct ruby_control_frame *frame)
{
    uint64_t code = walk_u64(walk, walk_u64(walk, frame->iseq + 16) + 8);
    uint64_t position = frame->pc == code ? 0 : (frame->pc - code) / 8 - 1;
    bool is_known = !walk->has_failed && position < UINT32_MAX;
    walk->has_failed = false;
    return is_known ? (uint32_t)position : UINT32_MAX;
}

/* Yields the frame once the environment is that of its method, and not that of a block. */
WALK_INLINE enum walk_step ruby_find_method(struct walk *walk, struct ruby_state *state,
                                            const struct ruby_environment *environment)
{
    if (!(environment->flags & RUBY_ENVIRONMENT_IS_LOCAL) && environment->outer) {
        state->environment = environment->outer & ~UINT64_C(3);
        state->phase = RUBY_FIND_METHOD;
        return WALK_AGAIN;
    }
    walk->frame.function_addr = state->iseq;
    walk->frame.owner_addr = environment->method;
    walk->frame.position = state->position;
    state->phase = state->ends_loop ? RUBY_BOUNDARY : RUBY_FRAME;
    return WALK_FRAME;
}

WALK_INLINE enum walk_step ruby_frame(struct walk *walk, const struct ruby_layout *layout,
                                      struct ruby_state *state)
{
    uint64_t frame_addr = state->frame;
    if (frame_addr >= state->end_frame)
        return WALK_ROOT;
    state->frame += layout->at.frame_bytes;
    struct ruby_control_frame frame;
    struct ruby_environment environment;
    walk_read(walk, frame_addr, &frame, sizeof frame);
    walk_read(walk, frame.environment - 16, &environment, sizeof environment);
    uint64_t type = environment.flags & RUBY_FRAME_TYPE_MASK;
    if (walk->has_failed || !ruby_is_frame_type(type))
        return WALK_FAILED;
    if (type == RUBY_FRAME_C_METHOD) {
        walk->frame.function_addr = walk->frame.owner_addr = environment.method;
        walk->frame.variant = RUBY_RUNS_C;
        return WALK_FRAME;
    }
    if (type == RUBY_FRAME_C_BLOCK ||
        (!frame.pc && (type == RUBY_FRAME_TOP || type == RUBY_FRAME_DUMMY)))
        return WALK_AGAIN;
    state->ends_loop = ruby_ends_loop(&frame, environment.flags);
    bool is_skipped = state->skips_frame;
    state->skips_frame = type == RUBY_FRAME_RESCUE && layout->at.merges_rescue_frames;
    if (is_skipped) {
        state->phase = state->ends_loop ? RUBY_BOUNDARY : RUBY_FRAME;
        return WALK_AGAIN;
    }
    bool is_stale =
        frame_addr == state->first_frame && ruby_may_be_compiled(walk, layout, frame_addr);
    state->iseq = frame.iseq;
    state->position = is_stale ? UINT32_MAX : ruby_position(walk, &frame);
    return ruby_find_method(walk, state, &environment);
}

WALK_INLINE enum walk_step ruby_step(struct walk *walk)
{
    const struct ruby_layout *layout = (const void *)walk->target.layout;
    struct ruby_state *state = (void *)walk->state;
    struct ruby_environment environment;
    switch (state->phase) {
    case RUBY_START:
        return ruby_start(walk, layout, state);
    case RUBY_COUNT_FRAMES:
        return ruby_count_frame(walk, layout, state);
    case RUBY_COUNT_TAGS:
        return ruby_count_tag(walk, layout, state);
    case RUBY_FRAME:
        return ruby_frame(walk, layout, state);
    case RUBY_FIND_METHOD:
        walk_read(walk, state->environment - 16, &environment, sizeof environment);
        walk->has_failed = false; /* The frame then goes without its class. */
        return ruby_find_method(walk, state, &environment);
    default:
        return ruby_boundary(walk, layout, state);
    }
}
