/* Protocol buffers that follow each other read as one, with their repeated fields joined. So each
 * sample, location and function is written as a Profile of its own when it is first needed, and
 * the whole message never exists in memory. */
#include "collector/query/export/pprof.h"

#include <zlib.h>

#include "pprof.pb-c.h"
#include "shared/base/buffer.h"
#include "shared/base/clock.h"

enum {
    PENDING_BYTES = 64 << 10,
    GZIP_WINDOW_BITS = 15 + 16, /* zlib's largest window; 16 more ask for a gzip header. */
    GZIP_MEMORY_LEVEL = 8,
};

struct pprof_writer {
    const struct profile *profile;
    FILE *out;
    z_stream gzip;
    struct buffer pending; /* Encoded, and not yet compressed. */

    struct names strings;
    struct map mapping_ids;  /* By module and build-id. */
    struct map function_ids; /* By function and file. */
    uint64_t *location_ids;  /* By the innermost site of an address; 0 until it is written. */
    uint64_t location_count;

    struct profile_frames frames;
    ARRAY(uint64_t) stack;
    ARRAY(Pprof__Line) lines;
    ARRAY(Pprof__Line *) line_pointers;
};

static void pprof_writer_deinit(struct pprof_writer *writer)
{
    deflateEnd(&writer->gzip);
    buffer_deinit(&writer->pending);
    names_deinit(&writer->strings);
    map_deinit(&writer->mapping_ids);
    map_deinit(&writer->function_ids);
    free(writer->location_ids);
    profile_frames_deinit(&writer->frames);
    ARRAY_FREE(writer->stack);
    ARRAY_FREE(writer->lines);
    ARRAY_FREE(writer->line_pointers);
}

static void compress_pending(struct pprof_writer *writer, int flush)
{
    z_stream *gzip = &writer->gzip;
    gzip->next_in = writer->pending.data;
    gzip->avail_in = (uInt)writer->pending.size;
    do {
        uint8_t block[16 << 10];
        gzip->next_out = block;
        gzip->avail_out = sizeof block;
        deflate(gzip, flush); /* It only fails when it is misused. */
        fwrite(block, 1, sizeof block - gzip->avail_out, writer->out);
    } while (gzip->avail_out == 0);
    writer->pending.size = 0;
}

static void write_part(struct pprof_writer *writer, const Pprof__Profile *part)
{
    uint8_t *room = buffer_reserve(&writer->pending, pprof__profile__get_packed_size(part));
    writer->pending.size += pprof__profile__pack(part, room);
    if (writer->pending.size >= PENDING_BYTES)
        compress_pending(writer, Z_NO_FLUSH);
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

/* Addresses are offsets in their module, so each mapping starts at 0 and spans everything. */
static uint64_t intern_mapping(struct pprof_writer *writer, const struct profile_site *site)
{
    const struct profile *profile = writer->profile;
    uint32_t module = profile->functions.items[site->function].module;
    uint64_t *id = map_slot(&writer->mapping_ids, MAP_KEY(module, site->build_id));
    if (*id)
        return *id;
    Pprof__Mapping mapping = PPROF__MAPPING__INIT;
    mapping.id = *id = writer->mapping_ids.count;
    mapping.end = UINT64_MAX;
    mapping.file = intern_string(writer, names_text(&profile->modules, module));
    mapping.build_id = intern_string(writer, names_text(&profile->build_ids, site->build_id));
    mapping.has_functions = mapping.has_files = true;
    mapping.has_lines = mapping.has_inlined_frames = true;
    WRITE_ITEM(writer, mappings, &mapping);
    return mapping.id;
}

static uint64_t intern_function(struct pprof_writer *writer, const struct profile_site *site)
{
    const struct profile *profile = writer->profile;
    uint64_t *id = map_slot(&writer->function_ids, MAP_KEY(site->function, site->file));
    if (*id)
        return *id;
    Pprof__Function function = PPROF__FUNCTION__INIT;
    function.id = *id = writer->function_ids.count;
    function.name = intern_string(writer, profile_function_name(profile, site->function));
    function.file = intern_string(writer, names_text(&profile->files, site->file));
    WRITE_ITEM(writer, functions, &function);
    return function.id;
}

/* The frames are those of one address. */
static uint64_t intern_location(struct pprof_writer *writer, const uint32_t *frames, size_t count)
{
    if (writer->location_ids[frames[0]])
        return writer->location_ids[frames[0]];
    const struct profile_site *sites = writer->profile->sites.items;
    ARRAY_RESERVE(writer->lines, count);
    writer->lines.count = writer->line_pointers.count = 0;
    for (size_t i = 0; i < count; i++) {
        Pprof__Line line = PPROF__LINE__INIT;
        line.function_id = intern_function(writer, &sites[frames[i]]);
        line.line = sites[frames[i]].line;
        ARRAY_PUSH(writer->lines, line);
        ARRAY_PUSH(writer->line_pointers, &writer->lines.items[i]);
    }
    Pprof__Location location = PPROF__LOCATION__INIT;
    location.id = writer->location_ids[frames[0]] = ++writer->location_count;
    location.mapping_id = intern_mapping(writer, &sites[frames[0]]);
    location.address = sites[frames[0]].address;
    location.n_lines = count;
    location.lines = writer->line_pointers.items;
    WRITE_ITEM(writer, locations, &location);
    return location.id;
}

static void locate_stack(struct pprof_writer *writer, uint32_t stack)
{
    const struct profile *profile = writer->profile;
    profile_list_frames(profile, stack, &writer->frames);
    const uint32_t *frames = writer->frames.sites.items;
    size_t depth = writer->frames.sites.count;
    writer->stack.count = 0;
    for (uint32_t first = 0, last = 0; last < depth; last++) {
        if (profile->sites.items[frames[last]].is_inlined && last + 1 < depth)
            continue;
        uint64_t id = intern_location(writer, frames + first, last + 1 - first);
        ARRAY_PUSH(writer->stack, id);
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
    sample.n_labels = thread.text ? 2 : 1; /* A label without text would read as the number 0. */
    sample.labels = (Pprof__Label *[]){&ending, &thread};
    WRITE_ITEM(writer, samples, &sample);
}

static int64_t to_ns(double seconds)
{
    return seconds < (double)(INT64_MAX / NS_PER_S) ? (int64_t)(seconds * NS_PER_S) : 0;
}

static void write_summary(struct pprof_writer *writer)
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
    /* Without the gaps, so that the total over the duration is cores, as in the reports. */
    summary.duration_ns = to_ns(profile->seconds);
    summary.period_measure = &weight;
    summary.period = (int64_t)(profile->kept.weight / MAX(profile->kept.count, 1));
    write_part(writer, &summary);
}

bool pprof_write(const struct profile *profile, FILE *out, struct error *err)
{
    SCOPED(pprof_writer) writer = {.profile = profile, .out = out};
    int status = deflateInit2(&writer.gzip, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW_BITS,
                              GZIP_MEMORY_LEVEL, Z_DEFAULT_STRATEGY);
    if (status != Z_OK)
        return error_set(err, ERROR_SYSTEM, "cannot compress the profile: %s", zError(status));
    writer.location_ids = NEW_ARRAY(uint64_t, profile->sites.count);
    write_summary(&writer);
    ARRAY_EACH (sample, profile->samples)
        write_sample(&writer, sample);
    compress_pending(&writer, Z_FINISH);
    return true;
}
