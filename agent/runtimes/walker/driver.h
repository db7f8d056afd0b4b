/* Runs an interpreter's steps, and gives each frame the key of its function. This is compiled into
 * the BPF program and into the agent. The file that includes it defines WALK_PART and the functions
 * that are only declared here.
 *
 * A function's key is a hash of its name, file and line table, which is computed at every sample.
 * So it does not matter whether the interpreter has freed the function and reused its address, or
 * whether the process is gone by the time the agent looks. The texts themselves are copied only for
 * a new key.
 *
 * In BPF each WALK_PART is a global function, which the verifier checks once however often it is
 * called. Such a function cannot take a pointer before Linux 5.12, so each fetches the scratch
 * space itself. */
#pragma once
#include "agent/runtimes/java/steps.h"
#include "agent/runtimes/node/steps.h"
#include "agent/runtimes/php/steps.h"
#include "agent/runtimes/python/steps.h"
#include "agent/runtimes/ruby/steps.h"
#include "agent/runtimes/walk_records.h"
#include "shared/wire/language.h"

enum {
    /* A longer text is hashed up to here, along with its address. */
    HASHED_WORDS = 256,
    RECENT_FRAMES = 64,
    PAGE_BYTES = 4096,
    PAGE_UNITS = PAGE_BYTES / sizeof(struct walk_frame),
    /* Loops within loops take the verifier less time than one long loop. */
    STEPS_IN_ROUND = 64,
};

struct walk_scratch {
    struct walk walk;
    uint64_t seed, hash;
    bool needs_agent;        /* It must soon read something from the process. */
    uint32_t counted_frames; /* Those that count toward WALK_MAX_FRAMES. */
    uint32_t stretch_bytes, stretch_copied;
    bool has_left; /* The last frame has WALK_IS_LEAVE, and its stack is not copied yet. */
    /* By a hash of its address, one more than the index of a frame that may have the same function.
     */
    uint16_t recent_frames[RECENT_FRAMES];
    /* The texts of the last function. The next one often shares some, such as its file's name. */
    struct hashed_text {
        uint64_t runtime_addr, size, hash;
    } last_texts[WALK_TEXTS];
    uint64_t words[HASHED_WORDS + 1];

    struct walk_record stack;
    struct walk_frame frames[WALK_MAX_UNITS + PAGE_UNITS]; /* The last part is for the verifier. */

    uint32_t text_bytes;
    struct function_record function;
    /* Only half is used. The verifier knows the limits of an offset and a size, but not of their
     * sum. */
    uint8_t texts[2 * (WALK_MAX_TEXT_BYTES + 1)];
};

WALK_INLINE struct walk_scratch *walk_scratch(void);
WALK_INLINE bool walk_is_described(uint64_t key);
WALK_INLINE void walk_set_described(uint64_t key);
WALK_INLINE void walk_send_function(struct walk_scratch *scratch, uint32_t text_bytes);

/* Sets last_texts[index] to a text and its hash. */
WALK_PART int walk_hash_text(uint32_t index, uint64_t runtime_addr, uint32_t size)
{
    struct walk_scratch *scratch = walk_scratch();
    uint64_t checked_index = masked(index, UINT8_MAX);
    if (!scratch || checked_index >= WALK_TEXTS)
        return 0;
    uint64_t hash = walk_mix(scratch->seed, size), max_bytes = HASHED_WORDS * sizeof(uint64_t) - 1;
    if (size > max_bytes)
        hash = walk_mix(hash, runtime_addr);
    uint64_t hashed_bytes = masked(size > max_bytes ? max_bytes : size, max_bytes);
    uint64_t last_word = hashed_bytes / sizeof(uint64_t);
    scratch->words[last_word] = 0;
    walk_read(&scratch->walk, runtime_addr, scratch->words, (uint32_t)hashed_bytes);
    /* The mask keeps clang from counting down to 0, of which older verifiers see no end. */
    for (uint64_t i = 0; i <= last_word; i = masked(i + 1, 2 * HASHED_WORDS - 1))
        hash = walk_mix(hash, scratch->words[i]);
    scratch->last_texts[checked_index] =
        (struct hashed_text){runtime_addr, scratch->walk.has_failed ? 0 : size, hash};
    return 0;
}

/* Appends a text to the function's record, and returns how much of it fitted. */
WALK_PART int walk_copy_text(uint64_t runtime_addr, uint32_t size)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return 0;
    uint64_t offset = masked(scratch->text_bytes, WALK_MAX_TEXT_BYTES);
    uint64_t room = WALK_MAX_TEXT_BYTES - offset;
    uint32_t copied = (uint32_t)masked(size < room ? size : room, WALK_MAX_TEXT_BYTES);
    if (copied > 0)
        walk_read(&scratch->walk, runtime_addr, scratch->texts + offset, copied);
    scratch->text_bytes += copied;
    return (int)copied;
}

/* A chain of BPF calls has 512 bytes of stack in all. With a function for each runtime, their needs
 * do not add up. */
#define DEFINE_LOCATE(name)                                                    \
    WALK_PART int walk_locate_##name(void)                                     \
    {                                                                          \
        struct walk_scratch *scratch = walk_scratch();                         \
        return scratch && name##_locate(&scratch->walk, &scratch->walk.frame); \
    }
DEFINE_LOCATE(python)
DEFINE_LOCATE(ruby)
DEFINE_LOCATE(php)
DEFINE_LOCATE(java)
DEFINE_LOCATE(node)

/* Finds the parts of the function of walk.frame, and returns whether it is one. */
WALK_INLINE bool walk_locate(struct walk *walk)
{
    walk->parts = (struct function_parts){.language = (uint32_t)walk->target.language};
    switch (walk->target.language) {
    case LANGUAGE_PYTHON:
        return walk_locate_python();
    case LANGUAGE_RUBY:
        return walk_locate_ruby();
    case LANGUAGE_PHP:
        return walk_locate_php();
    case LANGUAGE_JAVA:
        return walk_locate_java();
    case LANGUAGE_JAVASCRIPT:
        return walk_locate_node();
    default:
        return false;
    }
}

/* Sets the key of walk.frame, and sends its function if that is new. */
WALK_PART int walk_describe(void)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return 0;
    struct walk *walk = &scratch->walk;
    bool is_function = walk_locate(walk) && !walk->has_failed;
    if (is_function) {
        scratch->hash = walk_mix(scratch->seed, walk->target.language);
        for (unsigned i = 0; i < WALK_NUMBERS; i++)
            scratch->hash = walk_mix(scratch->hash, walk->parts.numbers[i]);
        for (unsigned i = 0; i < WALK_TEXTS; i++) {
            const struct hashed_text *last = &scratch->last_texts[i];
            uint32_t size = walk->parts.sizes[i];
            if (size > 0 && (last->size != size || last->runtime_addr != walk->text_addrs[i]))
                walk_hash_text(i, walk->text_addrs[i], size);
            scratch->hash = walk_mix(scratch->hash, size > 0 ? last->hash : 1);
        }
    }
    uint64_t key = scratch->hash | UINT64_C(1) << 63;
    if (is_function && !walk->has_failed && !walk_is_described(key)) {
        struct function_record *function = &scratch->function;
        function->type = WALK_RECORD_FUNCTION;
        function->key = key;
        function->parts = walk->parts;
        scratch->text_bytes = 0;
        for (unsigned i = 0; i < WALK_TEXTS; i++)
            function->copied_bytes[i] =
                (uint32_t)walk_copy_text(walk->text_addrs[i], walk->parts.sizes[i]);
        if (!walk->has_failed)
            walk_send_function(scratch, (uint32_t)masked(scratch->text_bytes, WALK_MAX_TEXT_BYTES));
    }
    walk->frame.key = is_function ? key : 0;
    if (walk->has_failed) {
        walk->frame.key = walk->failed_addr;
        walk->frame.flags |= WALK_IS_UNREAD;
        walk->has_failed = false;
        scratch->needs_agent = true;
    }
    return 0;
}

/* Returns an enum walk_step. */
WALK_PART int walk_run_step(void)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return WALK_FAILED;
    struct walk *walk = &scratch->walk;
    walk->frame = (struct walk_frame){0};
    switch (walk->target.language) {
    case LANGUAGE_PYTHON:
        return python_step(walk);
    case LANGUAGE_RUBY:
        return ruby_step(walk);
    case LANGUAGE_PHP:
        return php_step(walk);
    case LANGUAGE_JAVA:
        return java_step(walk);
    case LANGUAGE_JAVASCRIPT:
        return node_step(walk);
    default:
        return WALK_FAILED;
    }
}

/* Copies a part of a stretch of native frames, within one page. Returns whether the page is there.
 */
WALK_PART int walk_copy_page(uint64_t runtime_addr, uint32_t size, uint32_t offset)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return false;
    uint8_t *out =
        (uint8_t *)scratch->frames + masked(offset, WALK_MAX_UNITS * sizeof(struct walk_frame) - 1);
    return walk_copy(runtime_addr, out, (uint32_t)masked(size - 1, PAGE_BYTES - 1) + 1);
}

/* Copies the native frames that follow the last frame, which has WALK_IS_LEAVE, up to `end` if that
 * is known. Other stretches leave room for the last one, without which the stack has no root. */
WALK_PART int walk_copy_stretch(uint64_t end, int is_last)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return 0;
    uint32_t count = scratch->stack.frame_count;
    struct walk_frame *leave = &scratch->frames[masked(count - 1, WALK_MAX_UNITS - 1)];
    uint32_t limit = is_last ? WALK_MAX_UNITS : WALK_MAX_UNITS / 2;
    uint64_t size = end > leave->sp && end - leave->sp < WALK_MAX_STRETCH_BYTES
                        ? end - leave->sp
                        : WALK_MAX_STRETCH_BYTES;
    uint64_t room = count < limit ? (limit - count) * sizeof *leave : 0;
    /* The sizes go through memory, so that the verifier does not follow each of their values. */
    scratch->stretch_bytes = (uint32_t)(size < room ? size : room);
    scratch->stretch_copied = leave->position = 0;
    for (unsigned i = 0; i <= WALK_MAX_STRETCH_BYTES / PAGE_BYTES; i++) {
        uint32_t done = scratch->stretch_copied, left = scratch->stretch_bytes - done;
        uint32_t part = PAGE_BYTES - (uint32_t)((leave->sp + done) % PAGE_BYTES);
        if (left == 0)
            break;
        scratch->stretch_copied += part < left ? part : left;
        /* A page that a large frame never touched is absent, and is left as zeroes. */
        if (walk_copy_page(leave->sp + done, scratch->stretch_copied - done,
                           count * sizeof *leave + done))
            leave->position = scratch->stretch_copied;
    }
    scratch->stack.frame_count = count - 1 + walk_frame_units(leave);
    return 0;
}

/* Sets the key of walk.frame, which is to be the frame with this index. */
WALK_INLINE void walk_find_function(struct walk_scratch *scratch, uint32_t index)
{
    struct walk_frame *frame = &scratch->walk.frame;
    uint16_t *recent =
        &scratch->recent_frames[masked(walk_mix(0, frame->function_addr) >> 32, RECENT_FRAMES - 1)];
    const struct walk_frame *same = &scratch->frames[masked(*recent - 1, WALK_MAX_UNITS - 1)];
    if (*recent && walk_same_function(same, frame)) {
        frame->key = same->key;
        frame->flags = same->flags;
    } else {
        *recent = (uint16_t)(index + 1);
        walk_describe();
    }
}

/* Takes one step, and adds what it finds to the stack. Returns whether the walk goes on. */
WALK_PART int walk_advance(void)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return false;
    int step = walk_run_step();
    if (step == WALK_FAILED || scratch->walk.has_failed)
        return false;
    if (step == WALK_AGAIN)
        return true;
    struct walk_frame *frame = &scratch->walk.frame;
    if (scratch->has_left)
        walk_copy_stretch(frame->sp, step == WALK_ROOT);
    scratch->has_left = step == WALK_LEAVE;
    scratch->stack.reached_root = step == WALK_ROOT;
    scratch->counted_frames += step == WALK_FRAME || step == WALK_BOUNDARY;
    uint32_t count = scratch->stack.frame_count;
    if (step == WALK_ROOT || count >= WALK_MAX_UNITS || scratch->counted_frames > WALK_MAX_FRAMES)
        return false;

    switch (step) {
    case WALK_FRAME:
        walk_find_function(scratch, count);
        break;
    case WALK_SITE:
        frame->flags = WALK_IS_SITE;
        if (!walk_is_described(frame->key)) {
            walk_set_described(frame->key);
            scratch->needs_agent = true;
        }
        break;
    case WALK_LEAVE:
        frame->flags = WALK_IS_LEAVE;
        frame->position = 0;
        break;
    default:
        frame->flags = step == WALK_ENTER    ? WALK_IS_ENTER
                       : step == WALK_NATIVE ? WALK_IS_NATIVE
                                             : WALK_IS_BOUNDARY;
    }
    scratch->frames[masked(count, WALK_MAX_UNITS - 1)] = *frame;
    scratch->stack.frame_count = count + 1;
    return true;
}

WALK_PART int walk_round(void)
{
    for (unsigned i = 0; i < STEPS_IN_ROUND; i++)
        if (!walk_advance())
            return false;
    return true;
}

/* Fills `stack` and `frames`, once the walk's target, thread pointer and `remembered` are set. */
WALK_INLINE int walk_thread(void)
{
    struct walk_scratch *scratch = walk_scratch();
    if (!scratch)
        return 0;
    __builtin_memset(scratch->walk.state, 0, sizeof scratch->walk.state);
    __builtin_memset(scratch->recent_frames, 0, sizeof scratch->recent_frames);
    __builtin_memset(scratch->last_texts, 0, sizeof scratch->last_texts);
    scratch->walk.has_failed = scratch->needs_agent = scratch->has_left = false;
    scratch->counted_frames = 0;
    scratch->stack.type = WALK_RECORD_STACK;
    scratch->stack.target_id = scratch->walk.target.id;
    scratch->stack.frame_count = scratch->stack.reached_root = 0;
    for (unsigned i = 0; i < WALK_MAX_STEPS / STEPS_IN_ROUND && walk_round(); i++)
        ;
    return 0;
}
