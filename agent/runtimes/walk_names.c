#include "agent/runtimes/walk_names.h"

#include "agent/runtimes/walker.h"
#include "shared/base/clock.h"

/* A function on an absent page is read only this soon after its sample. */
#define MAX_LATE_NS ((uint64_t)(100 * NS_PER_MS))
/* How many functions and sites are read from the process for one walk. */
#define MAX_READS 256
/* With the frames that are added after the last check, a stack still fits the wire format. */
#define MAX_LISTED (WIRE_MAX_CHAIN - SITE_MAX_CALLS - 1)

/* The naming of one walk. */
struct listing {
    struct site_reader reader; /* It comes first, so that a pointer to it is one to the listing. */
    struct walk_names *names;
    const struct runtime *runtime;
    const struct loaded_runtime *loaded;
    uint32_t pid, tid;
    struct walk_target target; /* This and `memory` are set when they are first needed. */
    struct process_memory memory;
    size_t read_count, listed_count;
    struct buffer *out;
    bool is_whole;
};

void walk_names_deinit(struct walk_names *names)
{
    functions_deinit(&names->functions);
    for (enum language language = 0; language < LANGUAGE_COUNT; language++)
        if (names->states[language])
            runtime_of_language(language)->free_state(names->states[language]);
}

void walk_names_add_function(struct walk_names *names, struct cursor record)
{
    struct function_record head;
    cursor_read(&record, &head, sizeof head);
    struct cursor texts[WALK_TEXTS];
    for (size_t i = 0; i < WALK_TEXTS; i++)
        texts[i] = cursor_split(&record, head.copied_bytes[i]);
    const struct runtime *runtime = runtime_of_language(head.parts.language);
    SCOPED(runtime_function) function = {0};
    if (!record.failed && runtime && !functions_find(&names->functions, head.key) &&
        runtime->decode(&head.parts, texts, &function))
        functions_add(&names->functions, head.key, &function);
}

static void add_function(void *names, struct cursor record)
{
    walk_names_add_function(names, record);
}

static void listing_deinit(struct listing *listing)
{
    if (listing->memory.read)
        process_memory_deinit(&listing->memory);
}

static void open_process(struct listing *listing)
{
    if (listing->memory.read)
        return;
    listing->memory = process_memory_open(listing->tid);
    if (listing->memory.fd < 0) /* The thread may have exited since its sample. */
        listing->memory = process_memory_open(listing->pid);
    listing->target = loaded_runtime_target(listing->loaded);
}

static struct local_walk local_walk_of(struct listing *listing)
{
    open_process(listing);
    return (struct local_walk){
        &listing->target, &listing->memory, listing->names->seed, &listing->names->functions,
        add_function,     listing->names,   listing->pid};
}

static struct runtime_call read_call(struct site_reader *reader, const struct walk_frame *frame)
{
    struct listing *listing = (struct listing *)reader;
    struct local_walk local = local_walk_of(listing);
    uint64_t key = local_walk_describe(&local, frame);
    const struct runtime_function *function = functions_find(&listing->names->functions, key);
    if (!function)
        return (struct runtime_call){FUNCTION_UNKNOWN};
    return (struct runtime_call){key, runtime_function_line(function, frame->position)};
}

static uint64_t keep_function(struct site_reader *reader, struct runtime_function *function)
{
    struct listing *listing = (struct listing *)reader;
    struct map_key parts[] = {
        map_key_of_string(function->name),
        map_key_of_string(function->symbol ? function->symbol : ""),
        map_key_of_string(function->file ? function->file : ""),
        MAP_KEY(listing->names->seed, listing->runtime->language * 2 + function->is_stub)};
    uint64_t key = map_key_of_bytes(parts, sizeof parts).low | FUNCTION_KEY_BIT;
    functions_add(&listing->names->functions, key, function);
    return key;
}

static void list_frame(struct listing *listing, struct runtime_frame frame)
{
    buffer_append(listing->out, &frame, sizeof frame);
    listing->listed_count++;
}

static void list_function(struct listing *listing, uint64_t key,
                          const struct runtime_function *function, uint32_t line)
{
    listing->is_whole &= function != NULL;
    if (!function || !function->is_hidden)
        list_frame(listing, (struct runtime_frame){.kind = WIRE_ITEM_FRAME,
                                                   .language = listing->runtime->language,
                                                   .function = function ? key : FUNCTION_UNKNOWN,
                                                   .line = function ? line : 0});
}

/* Describes a function whose pages were absent at the sample, for all of the walk's frames from
 * this one on. That also brings the pages in. */
static void describe_late(struct listing *listing, struct walk_frame *frame,
                          const struct walk_frame *end, uint64_t walk_ns)
{
    struct walk_frame unread = *frame;
    struct local_walk local = local_walk_of(listing);
    uint64_t key = listing->read_count++ < MAX_READS ? local_walk_describe(&local, &unread) : 0;
    if ((uint64_t)clock_read_ns(CLOCK_MONOTONIC) - walk_ns > MAX_LATE_NS)
        key = FUNCTION_UNKNOWN;
    for (; frame < end; frame += walk_frame_units(frame)) {
        if (walk_same_function(frame, &unread)) {
            frame->key = key;
            frame->flags = 0;
        }
    }
}

/* Returns whether a site is in the cache, with all the functions that it refers to. */
static bool is_cached(struct functions *functions, const struct runtime_function *site)
{
    if (!site)
        return false;
    ARRAY_EACH (call, site->calls)
        if (call->function & FUNCTION_KEY_BIT && !functions_find(functions, call->function))
            return false;
    return true;
}

/* Lists the calls at a place in generated code. Returns the line that it gives the next frame, or
 * 0. */
static uint32_t list_site(struct listing *listing, const struct walk_frame *frame)
{
    struct functions *functions = &listing->names->functions;
    const struct runtime_function *site = functions_find(functions, frame->key);
    SCOPED(runtime_function) fresh = {0};
    bool is_new = !is_cached(functions, site), is_verified = !is_new;
    if (is_new && listing->read_count++ < MAX_READS) {
        open_process(listing);
        is_verified = listing->runtime->name_site(&listing->reader, frame, &fresh);
    } else if (is_new) {
        ARRAY_PUSH(fresh.calls, (struct runtime_call){FUNCTION_UNKNOWN});
    }
    site = is_new ? &fresh : site;
    listing->is_whole &= is_verified;
    uint32_t next_line = 0;
    for (size_t i = 0; i < MIN(site->calls.count, SITE_MAX_CALLS); i++) {
        struct runtime_call call = site->calls.items[i];
        if (call.function == FUNCTION_OF_NEXT_FRAME)
            next_line = call.line;
        else
            list_function(listing, call.function, functions_find(functions, call.function),
                          call.line);
    }
    if (is_new && is_verified)
        functions_add(functions, frame->key, &fresh);
    return next_line;
}

/* Lists an item that says how the runtime's frames lie among the native ones. */
static void list_mark(struct listing *listing, const struct walk_frame *frame)
{
    struct runtime_frame mark = {.kind = WIRE_ITEM_AT_UNKNOWN,
                                 .stack_addr = frame->stack_addr,
                                 .code_addr = frame->loop_addr};
    if (frame->flags & WALK_IS_NATIVE)
        mark.kind = WIRE_ITEM_FRAME;
    else if (frame->flags & WALK_IS_ENTER)
        mark.kind = WIRE_ITEM_ENTER;
    else if (frame->flags & WALK_IS_LEAVE)
        mark = (struct runtime_frame){.kind = WIRE_ITEM_LEAVE,
                                      .stack_addr = frame->sp,
                                      .code_addr = frame->pc,
                                      .fp = frame->fp,
                                      .stack_bytes = frame->position};
    list_frame(listing, mark);
    buffer_append(listing->out, frame + 1, mark.stack_bytes);
}

static bool list_walk(struct listing *listing, struct walk_record *walk)
{
    struct walk_frame *frame = (struct walk_frame *)(walk + 1), *end = frame + walk->frame_count;
    listing->is_whole = true;
    for (uint32_t given_line = 0; frame < end && listing->listed_count < MAX_LISTED;
         frame += walk_frame_units(frame)) {
        if (frame->flags & WALK_IS_SITE) {
            given_line = list_site(listing, frame);
            continue;
        }
        if (frame->flags & WALK_IS_UNREAD)
            describe_late(listing, frame, end, walk->end_ns);
        if (frame->flags == 0) {
            const struct runtime_function *function =
                functions_find(&listing->names->functions, frame->key);
            uint32_t line = function && !given_line
                                ? runtime_function_line(function, frame->position)
                                : given_line;
            list_function(listing, frame->key, function, line);
        } else {
            list_mark(listing, frame);
        }
        given_line = 0;
    }
    bool is_cut = !walk->reached_root || frame < end;
    if (is_cut && walk->frame_count > 0)
        list_frame(listing, (struct runtime_frame){.kind = WIRE_ITEM_FRAME,
                                                   .language = listing->runtime->language,
                                                   .function = FUNCTION_TRUNCATED});
    return listing->is_whole && !is_cut;
}

static void listing_init(struct listing *listing, struct walk_names *names,
                         const struct loaded_runtime *loaded, uint32_t pid, uint32_t tid,
                         struct buffer *out)
{
    const struct found_runtime *found = loaded->binary->runtime;
    listing->reader =
        (struct site_reader){&found->build,     &listing->target,
                             &listing->memory,  &names->states[found->runtime->language],
                             read_call,         keep_function,
                             &names->functions, pid};
    listing->names = names;
    listing->runtime = found->runtime;
    listing->loaded = loaded;
    listing->pid = pid;
    listing->tid = tid;
    listing->out = out;
}

bool walk_names_list(struct walk_names *names, const struct loaded_runtime *loaded, uint32_t pid,
                     struct walk_record *walk, struct buffer *out)
{
    SCOPED(listing) listing = {0};
    listing_init(&listing, names, loaded, pid, walk->tid, out);
    return list_walk(&listing, walk);
}

bool walk_names_list_blocked(struct walk_names *names, const struct loaded_runtime *loaded,
                             const struct thread *thread, uint64_t pc, uint64_t sp,
                             struct buffer *out)
{
    SCOPED(listing) listing = {0};
    listing_init(&listing, names, loaded, thread->process->pid, thread->tid, out);
    struct local_walk local = local_walk_of(&listing);
    local.registers = (struct walk_registers){.pc = pc, .sp = sp};
    SCOPED_BUFFER walk = {0};
    local_walk_thread(&local, process_memory_thread_pointer(&listing.memory, thread->tid), &walk);
    return list_walk(&listing, (struct walk_record *)walk.data);
}
