/* The first byte chooses what the rest is: a binary to identify, a process's memory to walk, or a
 * function to decode. The second chooses among the runtimes.
 *
 * The memory answers each read with the next bytes of the input, whatever the address. So it also
 * changes between two reads, as a running process's does. */
#include "agent/runtimes/survey.h"
#include "agent/runtimes/walker.h"
#include "tests/fuzz/fuzz.h"

enum mode {
    MODE_IDENTIFY,       /* Then walk, with the layout that was found. */
    MODE_WALK_INSTALLED, /* With the layout of a runtime that is installed on this machine. */
    MODE_WALK_ANY,       /* With a layout from the input, since a binary can describe itself. */
    MODE_DECODE,
    MODE_COUNT,
};

struct input_memory {
    struct process_memory interface;
    struct cursor rest;
};

/* One byte before each answer says how many of its bytes follow. The others are zeroes. */
static bool read_input(struct process_memory *memory, __attribute__((unused)) uint64_t runtime_addr,
                       void *out, size_t size)
{
    struct cursor *rest = &((struct input_memory *)memory)->rest;
    size_t given = cursor_u8(rest);
    memset(out, 0, size);
    cursor_read(rest, out, MIN(given, size));
    return !rest->failed && given != UINT8_MAX;
}

/* Each text gets an allocation of its own, so that the sanitizer sees a read beyond it. */
static void decode(void *functions, struct cursor record)
{
    struct function_record head;
    cursor_read(&record, &head, sizeof head);
    const struct runtime *runtime = runtime_of_language(head.parts.language);
    if (!runtime || !runtime->decode)
        return;
    struct cursor texts[WALK_TEXTS];
    void *copies[WALK_TEXTS];
    for (size_t i = 0; i < WALK_TEXTS; i++) {
        size_t size = MIN(head.copied_bytes[i], record.left);
        copies[i] = malloc(MAX(size, 1));
        cursor_read(&record, copies[i], size);
        texts[i] = cursor_over(copies[i], size);
    }
    SCOPED(runtime_function) function = {0};
    if (runtime->decode(&head.parts, texts, &function)) {
        if (!function.name)
            abort();
        runtime_function_line(&function, (uint32_t)head.key);
        functions_add(functions, head.key, &function);
    }
    for (size_t i = 0; i < WALK_TEXTS; i++)
        free(copies[i]);
}

struct input_reader {
    struct site_reader interface;
    const struct local_walk *local;
};

static struct runtime_call read_call(struct site_reader *reader, const struct walk_frame *frame)
{
    return (struct runtime_call){
        local_walk_describe(((struct input_reader *)reader)->local, frame)};
}

static uint64_t keep_function(__attribute__((unused)) struct site_reader *reader,
                              struct runtime_function *function)
{
    if (!function->name)
        abort();
    runtime_function_deinit(function);
    return FUNCTION_KEY_BIT;
}

/* Reads what the agent would read after the walk. */
static void follow_up(const struct runtime *runtime, const struct runtime_build *build,
                      const struct local_walk *local, const struct walk_record *record)
{
    void *state = NULL;
    struct input_reader reader = {
        {build, local->target, local->memory, &state, read_call, keep_function, local->functions},
        local};
    const struct walk_frame *frame = (const void *)(record + 1), *end = frame + record->frame_count;
    for (; frame < end; frame += walk_frame_units(frame)) {
        SCOPED(runtime_function) site = {0};
        if (frame->flags & WALK_IS_SITE)
            runtime->name_site(&reader.interface, frame, &site);
        else if (frame->flags & WALK_IS_UNREAD)
            local_walk_describe(local, frame);
    }
    if (frame != end || record->frame_count > WALK_MAX_UNITS)
        abort();
    if (state)
        runtime->free_state(state);
}

static void walk(const struct runtime *runtime, struct runtime_build build, struct cursor input)
{
    struct input_memory memory = {{.read = read_input}, input};
    if (build.is_incomplete && !*build.problem)
        runtime->complete(&memory.interface, 0, &build);
    if (!memchr(build.version, 0, sizeof build.version) ||
        !memchr(build.problem, 0, sizeof build.problem))
        abort();
    if (build.is_incomplete || *build.problem)
        return;

    struct walk_target target = {.language = runtime->language};
    memcpy(target.layout, build.layout, sizeof target.layout);
    SCOPED(functions) functions = {0};
    struct local_walk local = {.target = &target,
                               .memory = &memory.interface,
                               .functions = &functions,
                               .visit = decode,
                               .context = &functions};
    read_input(&memory.interface, 0, &local.registers, sizeof local.registers);
    SCOPED_BUFFER out = {0};
    local_walk_thread(&local, cursor_u8(&memory.rest), &out);
    follow_up(runtime, &build, &local, (const void *)out.data);
}

static void identify(struct cursor input)
{
    AUTO_CLOSE fd = fuzz_file(input.at, input.left);
    SCOPED(image) image = {0};
    if (!image_read_headers(&image, file_part_whole(fd)))
        return;
    for (const struct runtime *const *runtime = all_runtimes; *runtime; runtime++) {
        struct runtime_build build = {0};
        if ((*runtime)->identify(&image, &build))
            walk(*runtime, build, input);
    }
}

static void walk_installed(size_t choice, struct cursor input)
{
    static struct survey installed;
    static bool has_surveyed;
    if (!has_surveyed) {
        const char *const programs[] = {"/usr/bin/python3", "/usr/bin/ruby", "/usr/bin/php",
                                        "node"};
        for (size_t i = 0; i < COUNT_OF(programs); i++)
            survey_command(&installed, programs[i]);
        has_surveyed = true;
    }
    if (installed.runtimes.count == 0)
        return;
    const struct surveyed_runtime *found =
        &installed.runtimes.items[choice % installed.runtimes.count];
    walk(found->runtime, found->build, input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct cursor input = cursor_over(data, size);
    enum mode mode = cursor_u8(&input) % MODE_COUNT;
    size_t choice = cursor_u8(&input), count = 1;
    while (all_runtimes[count])
        count++;
    if (input.failed)
        return 0;
    if (mode == MODE_IDENTIFY) {
        identify(input);
    } else if (mode == MODE_WALK_INSTALLED) {
        walk_installed(choice, input);
    } else if (mode == MODE_WALK_ANY) {
        struct runtime_build build = {0};
        cursor_read(&input, build.layout, sizeof build.layout);
        walk(all_runtimes[choice % count], build, input);
    } else {
        SCOPED(functions) functions = {0};
        decode(&functions, input);
    }
    return 0;
}
