/* Concatenated protocol buffers parse as one message, with their repeated fields joined. So each
 * sample, location, function and string is encoded as a Profile of its own when it is first needed,
 * and appended to a buffer. That avoids building the whole message out of protobuf-c's structs,
 * which are much larger than their encoding. */
#include "collector/query/export/pprof.h"

#include <libdeflate.h>

#include "pprof.pb-c.h"
#include "shared/base/buffer.h"
#include "shared/base/clock.h"

#define GZIP_LEVEL 1 /* The fastest level. */

struct pprof_writer {
    const struct profile *profile;
    struct buffer encoded; /* The message so far, before compression. */

    struct names strings;
    struct map mapping_ids;  /* Keyed by module and build-id. */
    struct map function_ids; /* Keyed by function, source file and start line. */
    /* Two pprof location ids for each address, by its innermost frame; 0 until written. */
    uint64_t *location_ids;
    uint64_t location_count;

    struct profile_stack frames;
    ARRAY(uint64_t) stack;
};

static void pprof_writer_deinit(struct pprof_writer *writer)
{
    buffer_deinit(&writer->encoded);
    names_deinit(&writer->strings);
    map_deinit(&writer->mapping_ids);
    map_deinit(&writer->function_ids);
    free(writer->location_ids);
    profile_stack_deinit(&writer->frames);
    ARRAY_FREE(writer->stack);
}

static void write_part(struct pprof_writer *writer, const Pprof__Profile *part)
{
    uint8_t *room = buffer_reserve(&writer->encoded, pprof__profile__get_packed_size(part));
    writer->encoded.size += pprof__profile__pack(part, room);
}

/* Adds one item to a repeated field of the profile. */
#define WRITE_ITEM(writer, field, item)              \
    do {                                             \
        Pprof__Profile part_ = PPROF__PROFILE__INIT; \
        __typeof__(*part_.field) item_ = (item);     \
        part_.n_##field = 1;                         \
        part_.field = &item_;                        \
        write_part(writer, &part_);                  \
    } while (0)

static int64_t intern_string(struct pprof_writer *writer, const char *text)
{
    size_t known = writer->strings.list.count;
    uint32_t number = names_intern(&writer->strings, text);
    if (number == known)
        WRITE_ITEM(writer, strings, writer->strings.list.items[number]);
    return number;
}

/* Addresses are offsets in their module, so each mapping starts at 0 and covers all addresses. A
 * runtime's function is not in any mapping, and gets the id 0. */
static uint64_t intern_mapping(struct pprof_writer *writer, const struct profile_frame *frame)
{
    const struct profile *profile = writer->profile;
    if (profile->functions.items[frame->function].kind == FRAME_RUNTIME)
        return 0;
    uint32_t module = profile->functions.items[frame->function].module;
    uint64_t *id = map_slot(&writer->mapping_ids, MAP_KEY(module, frame->build_id));
    if (*id)
        return *id;
    Pprof__Mapping mapping = PPROF__MAPPING__INIT;
    mapping.id = *id = writer->mapping_ids.count;
    mapping.end = UINT64_MAX;
    mapping.file = intern_string(writer, names_text(&profile->modules, module));
    mapping.build_id = intern_string(writer, names_text(&profile->build_ids, frame->build_id));
    mapping.has_functions = mapping.has_files = true;
    mapping.has_lines = mapping.has_inlined_frames = true;
    WRITE_ITEM(writer, mappings, &mapping);
    return mapping.id;
}

static uint64_t intern_function(struct pprof_writer *writer, const struct profile_frame *frame)
{
    const struct profile *profile = writer->profile;
    uint64_t *id =
        map_slot(&writer->function_ids,
                 MAP_KEY(frame->function, (uint64_t)frame->file << 32 | frame->start_line));
    if (*id)
        return *id;
    Pprof__Function function = PPROF__FUNCTION__INIT;
    function.id = *id = writer->function_ids.count;
    function.name = intern_string(writer, profile_function_name(profile, frame->function));
    uint32_t symbol = profile->functions.items[frame->function].symbol;
    int64_t system_name = symbol ? intern_string(writer, names_text(&profile->symbols, symbol)) : 0;
    function.system_name = system_name == function.name ? 0 : system_name;
    function.file = intern_string(writer, names_text(&profile->files, frame->file));
    function.start_line = frame->start_line;
    WRITE_ITEM(writer, functions, &function);
    return function.id;
}

/* Returns the pprof location id of one address, and writes the location if it is new. `indexes`
 * refers to profile->frames, from the innermost inlined call to the real function. That is missing
 * if an interpreter's frames come between the two, and then the location has an id of its own. */
static uint64_t intern_location(struct pprof_writer *writer, const uint32_t *indexes, size_t count)
{
    const struct profile_frame *frames = writer->profile->frames.items;
    uint64_t *id =
        &writer->location_ids[2 * (size_t)indexes[0] + frames[indexes[count - 1]].is_inlined];
    if (*id)
        return *id;
    AUTO_FREE Pprof__Line *lines = NEW_ARRAY(Pprof__Line, count);
    AUTO_FREE Pprof__Line **pointers = NEW_ARRAY(Pprof__Line *, count);
    for (size_t i = 0; i < count; i++) {
        pprof__line__init(&lines[i]);
        lines[i].function_id = intern_function(writer, &frames[indexes[i]]);
        lines[i].line = frames[indexes[i]].line;
        pointers[i] = &lines[i];
    }
    Pprof__Location location = PPROF__LOCATION__INIT;
    location.id = *id = ++writer->location_count;
    location.mapping_id = intern_mapping(writer, &frames[indexes[0]]);
    location.address = frames[indexes[0]].address;
    location.n_lines = count;
    location.lines = pointers;
    WRITE_ITEM(writer, locations, &location);
    return location.id;
}

/* Returns whether a frame is one of the wrappers through which a Go interface calls a method. Go's
 * own profiles leave these out. Its compiler reads only the last call of a stack, and would not see
 * the interface's call behind the wrapper's. */
static bool is_go_method_wrapper(const struct profile *profile, uint32_t frame, uint32_t callee)
{
    if (strcmp(names_text(&profile->files, profile->frames.items[frame].file), "<autogenerated>") !=
        0)
        return false;
    const char *method = strrchr(profile_frame_name(profile, frame), '.');
    const char *called = strrchr(profile_frame_name(profile, callee), '.');
    return method && called && strcmp(method, called) == 0 &&
           strchr(profile_frame_name(profile, frame), '(');
}

/* Fills writer->stack with the ids of the stack's locations, leaf first. */
static void locate_stack(struct pprof_writer *writer, uint32_t stack)
{
    const struct profile *profile = writer->profile;
    profile_read_stack(profile, stack, &writer->frames);
    const uint32_t *frames = writer->frames.frames.items;
    size_t depth = writer->frames.frames.count;
    writer->stack.count = 0;
    for (uint32_t first = 0, last = 0; last < depth; last++) {
        if (profile->frames.items[frames[last]].is_inlined && last + 1 < depth &&
            profile->functions.items[profile_frame_function(profile, frames[last + 1])].kind !=
                FRAME_RUNTIME)
            continue;
        if (first == 0 || first < last ||
            !is_go_method_wrapper(profile, frames[last], frames[last - 1])) {
            uint64_t id = intern_location(writer, frames + first, last + 1 - first);
            ARRAY_PUSH(writer->stack, id);
        }
        first = last + 1;
    }
}

static Pprof__Label make_label(struct pprof_writer *writer, const char *key, const char *text)
{
    Pprof__Label label = PPROF__LABEL__INIT;
    label.key = intern_string(writer, key);
    label.text = intern_string(writer, text);
    return label;
}

/* Returns the language of the innermost frame in writer->frames that has one, or NULL. */
static const char *innermost_language(const struct pprof_writer *writer)
{
    const struct profile *profile = writer->profile;
    for (size_t i = 0; profile->languages && i < writer->frames.frames.count; i++) {
        uint32_t function = profile_frame_function(profile, writer->frames.frames.items[i]);
        if (profile->functions.items[function].language != LANGUAGE_NONE)
            return language_name(profile->functions.items[function].language);
    }
    return NULL;
}

static void write_sample(struct pprof_writer *writer, const struct profile_sample *source)
{
    const struct profile *profile = writer->profile;
    locate_stack(writer, source->stack);
    enum stack_ending end = profile->nodes.items[source->stack].ending;
    Pprof__Label ending = make_label(writer, "ending", profile_ending_names[end]);
    Pprof__Label thread =
        make_label(writer, "thread", names_text(&profile->group_names, source->group));

    Pprof__Sample sample = PPROF__SAMPLE__INIT;
    sample.n_location_ids = writer->stack.count;
    sample.location_ids = writer->stack.items;
    sample.n_values = 2;
    sample.values = (int64_t[]){(int64_t)source->cost.count, (int64_t)source->cost.weight};
    sample.labels = (Pprof__Label *[3]){&ending};
    sample.n_labels = 1;
    /* pprof would read a label with empty text as the number 0. */
    if (thread.text)
        sample.labels[sample.n_labels++] = &thread;
    const char *name = innermost_language(writer);
    Pprof__Label language;
    if (name) {
        language = make_label(writer, "language", name);
        sample.labels[sample.n_labels++] = &language;
    }
    WRITE_ITEM(writer, samples, &sample);
}

static void write_summary(struct pprof_writer *writer, const char *selection)
{
    const struct profile *profile = writer->profile;
    intern_string(writer, "");
    Pprof__Measure count = PPROF__MEASURE__INIT, weight = PPROF__MEASURE__INIT;
    count.name = intern_string(writer, "samples");
    count.unit = intern_string(writer, "count");
    weight.name = intern_string(writer, profile->event ?: "events");
    weight.unit = intern_string(writer, event_unit_name(event_type_of(profile->event).unit));

    Pprof__Profile summary = PPROF__PROFILE__INIT;
    summary.n_measures = 2;
    summary.measures = (Pprof__Measure *[]){&count, &weight};
    if (__builtin_mul_overflow(profile->start_time, NS_PER_S, &summary.time_ns))
        summary.time_ns = 0;
    /* The duration leaves out the time in which no agent was sampling. The total divided by the
     * duration is then the number of cores that the reports show. */
    if (profile->seconds < (double)(INT64_MAX / NS_PER_S))
        summary.duration_ns = (int64_t)(profile->seconds * NS_PER_S);
    summary.period_measure = &weight;
    summary.period = (int64_t)(profile->kept.weight / MAX(profile->kept.count, 1));
    AUTO_FREE char *comment = string_format("farstack export %s", selection);
    summary.n_comments = 1;
    summary.comments = (int64_t[]){intern_string(writer, comment)};
    write_part(writer, &summary);
}

static bool write_gzipped(const struct buffer *message, FILE *out, struct error *err)
{
    struct libdeflate_compressor *compressor = libdeflate_alloc_compressor(GZIP_LEVEL);
    if (!compressor)
        return error_errno(err, "cannot compress the profile");
    size_t room = libdeflate_gzip_compress_bound(compressor, message->size);
    AUTO_FREE uint8_t *gzipped = memory_resize(NULL, room, 1);
    size_t size = libdeflate_gzip_compress(compressor, message->data, message->size, gzipped, room);
    libdeflate_free_compressor(compressor);
    fwrite(gzipped, 1, size, out);
    return true;
}

bool pprof_write(const struct profile *profile, const char *selection, FILE *out, struct error *err)
{
    SCOPED(pprof_writer) writer = {.profile = profile};
    writer.location_ids = NEW_ARRAY(uint64_t, 2 * profile->frames.count);
    write_summary(&writer, selection);
    ARRAY_EACH (sample, profile->samples)
        write_sample(&writer, sample);
    return write_gzipped(&writer.encoded, out, err);
}
