/* Linux describes these layouts in tools/perf/Documentation/perf.data-file-format.txt. */
#include "agent/import/header.h"

#include <inttypes.h>
#include <stdio.h>

#include "shared/base/text.h"

enum {
    MAX_EVENTS = 1 << 16,
    MAX_IDS = 1 << 22,
    MAX_BUILD_IDS = 1 << 18,
    BUILD_ID_BYTES = 20,
    MISC_BUILD_ID_SIZE = 1 << 15,
    EVENT_UPDATE_NAME = 2,
    TRACING_MAGIC_BYTES = 10,
};

void header_deinit(struct header *header)
{
    ARRAY_EACH (event, header->events)
        free(event->name);
    ARRAY_FREE(header->events);
    free(header->host);
    free(header->release);
    free(header->arch);
    free(header->cpu_model);
    map_deinit(&header->event_by_id);
    map_deinit(&header->build_id_by_path);
    ARRAY_FREE(header->build_ids);
}

void header_add_event(struct header *header, struct cursor attr, struct cursor ids)
{
    if (attr.left < PERF_ATTR_SIZE_VER0 || header->events.count == MAX_EVENTS)
        return;
    struct header_event event = {0};
    cursor_read(&attr, &event.attr, MIN(attr.left, sizeof event.attr));
    ARRAY_PUSH(header->events, event);
    while (ids.left >= sizeof(uint64_t) && header->event_by_id.count < MAX_IDS)
        map_put(&header->event_by_id, MAP_KEY(0, cursor_u64(&ids)), header->events.count);
}

static int event_with_id(const struct header *header, uint64_t id)
{
    return (int)map_get(&header->event_by_id, MAP_KEY(0, id)) - 1;
}

int header_event_of(const struct header *header, struct cursor record)
{
    if (header->events.count <= 1)
        return (int)header->events.count - 1;
    /* perf puts the event id at the same position in all events' records, so any attr will do. */
    const struct perf_event_attr *attr = &header->events.items[0].attr;
    struct perf_event_header head;
    cursor_read(&record, &head, sizeof head);
    bool is_sample = head.type == PERF_RECORD_SAMPLE;
    uint64_t fields = attr->sample_type;
    if (!(fields & (PERF_SAMPLE_ID | PERF_SAMPLE_IDENTIFIER)) ||
        (!is_sample && !attr->sample_id_all))
        return 0;

    uint64_t between = is_sample
                           ? PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR
                           : PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU;
    size_t words = fields & PERF_SAMPLE_IDENTIFIER ? 0 : __builtin_popcountll(fields & between);
    size_t bytes = words * sizeof(uint64_t);
    cursor_take(&record, is_sample ? bytes : record.left - bytes - sizeof(uint64_t));
    uint64_t id = cursor_u64(&record);
    return id ? event_with_id(header, id) : 0; /* Records that perf synthesizes have no id. */
}

bool header_parse_record(const struct header *header, struct cursor bytes, struct record *out)
{
    int event = header_event_of(header, bytes);
    return event >= 0 && record_parse(&header->events.items[event].attr, bytes, out);
}

/* Copies a NUL-padded string into *slot. An empty string leaves *slot unchanged. */
static void set_text(char **slot, struct cursor padded)
{
    if (padded.left == 0 || !*padded.at)
        return;
    free(*slot);
    *slot = string_copy_n((const char *)padded.at, strnlen((const char *)padded.at, padded.left));
}

static struct cursor take_string(struct cursor *c)
{
    return cursor_split(c, cursor_u32(c));
}

static void read_event_descriptions(struct header *header, struct cursor c)
{
    uint32_t count = cursor_u32(&c), attr_bytes = cursor_u32(&c);
    for (uint32_t i = 0; i < count && !c.failed; i++) {
        cursor_take(&c, attr_bytes);
        uint64_t id_count = cursor_u32(&c);
        struct cursor name = take_string(&c);
        struct cursor ids = cursor_split(&c, id_count * sizeof(uint64_t));
        int by_id = event_with_id(header, cursor_u64(&ids));
        size_t index = by_id >= 0 ? (size_t)by_id : i;
        if (index < header->events.count)
            set_text(&header->events.items[index].name, name);
    }
}

void header_read_event_update(struct header *header, struct cursor body)
{
    uint64_t kind = cursor_u64(&body);
    int index = event_with_id(header, cursor_u64(&body));
    if (kind == EVENT_UPDATE_NAME && index >= 0)
        set_text(&header->events.items[index].name, body);
}

static void name_tracepoint(struct header *header, uint64_t id, struct cursor name)
{
    ARRAY_EACH (event, header->events)
        if (event->attr.type == PERF_TYPE_TRACEPOINT && event->attr.config == id && !event->name)
            set_text(&event->name, name);
}

/* This old record gives an event's config but not its type, so it can only identify tracepoints. */
void header_read_event_type(struct header *header, struct cursor body)
{
    uint64_t config = cursor_u64(&body);
    name_tracepoint(header, config, body);
}

static void read_tracepoint_format(struct header *header, const char *system, struct cursor format)
{
    AUTO_FREE char *text = NULL;
    set_text(&text, format);
    char event[256];
    uint64_t id;
    if (!text || sscanf(text, "name: %255s ID: %" SCNu64, event, &id) != 2)
        return;
    AUTO_FREE char *name = string_format("%s:%s", system, event);
    name_tracepoint(header, id, cursor_over(name, strlen(name)));
}

/* Reads tracepoint names, from data in the layout that trace-cmd.dat.v6(5) describes. */
static void read_tracing_data(struct header *header, struct cursor c)
{
    cursor_take(&c, TRACING_MAGIC_BYTES);
    cursor_string(&c);            /* The version. */
    cursor_take(&c, 2 + 4);       /* The byte order, and the sizes of a long and a page. */
    for (int i = 0; i < 2; i++) { /* The formats of page and event headers. */
        cursor_string(&c);
        cursor_take(&c, cursor_u64(&c));
    }
    for (uint32_t left = cursor_u32(&c); left > 0 && !c.failed; left--)
        read_tracepoint_format(header, "ftrace", cursor_split(&c, cursor_u64(&c)));
    for (uint32_t systems = cursor_u32(&c); systems > 0 && !c.failed; systems--) {
        const char *system = cursor_string(&c);
        for (uint32_t left = cursor_u32(&c); left > 0 && !c.failed; left--)
            read_tracepoint_format(header, system, cursor_split(&c, cursor_u64(&c)));
    }
}

/* Returns the likely size of a build-id. Before Linux 5.10, perf did not record the size, and
 * padded ids of 8 or 16 bytes with zeroes. */
static size_t unpadded_size(const uint8_t *id)
{
    size_t size = BUILD_ID_BYTES;
    while (size > 0 && id[size - 1] == 0)
        size--;
    return MIN((size + 7) / 8 * 8, BUILD_ID_BYTES);
}

static void read_build_ids(struct header *header, struct cursor c)
{
    while (c.left > 0) {
        struct perf_event_header head;
        cursor_read(&c, &head, sizeof head);
        struct cursor body = cursor_split(&c, (uint64_t)head.size - sizeof head);
        cursor_u32(&body); /* The pid of a virtual machine. */
        const uint8_t *bytes = cursor_take(&body, BUILD_ID_BYTES);
        size_t stated_size = cursor_u32(&body) & 0xff;
        const char *path = cursor_string(&body);
        unsigned mode = head.misc & PERF_RECORD_MISC_CPUMODE_MASK;
        if (body.failed || mode >= PERF_RECORD_MISC_GUEST_KERNEL)
            continue;
        size_t size = head.misc & MISC_BUILD_ID_SIZE ? stated_size : unpadded_size(bytes);
        struct binary_id id;
        if (!binary_id_set(&id, bytes, MIN(size, BUILD_ID_BYTES)))
            continue;
        /* If perf found a vmlinux file, it lists the kernel under that file's path. */
        bool is_kernel =
            mode == PERF_RECORD_MISC_KERNEL && text_starts_with(text_basename(path), "vmlinux");
        struct map_key key = map_key_of_string(is_kernel ? "[kernel.kallsyms]" : path);
        uint64_t known = map_get(&header->build_id_by_path, key);
        if (known && !binary_id_equal(&header->build_ids.items[known - 1], &id)) {
            header->build_ids.items[known - 1] = (struct binary_id){0};
        } else if (!known && header->build_ids.count < MAX_BUILD_IDS) {
            ARRAY_PUSH(header->build_ids, id);
            map_put(&header->build_id_by_path, key, header->build_ids.count);
        }
    }
}

struct binary_id header_build_id(const struct header *header, const char *path)
{
    uint64_t known = map_get(&header->build_id_by_path, map_key_of_string(path));
    return known ? header->build_ids.items[known - 1] : (struct binary_id){0};
}

static void take_capabilities(struct header *header, struct cursor *c)
{
    for (uint32_t left = cursor_u32(c); left > 0 && !c->failed; left--) {
        struct cursor name = take_string(c), value = take_string(c);
        if (strcmp(cursor_string(&name), "branches") == 0)
            header->lbr_depth = (unsigned)strtoul(cursor_string(&value), NULL, 10);
    }
}

/* Lists the features that header_read_feature handles, so that other sections are not read. */
bool header_wants_feature(uint64_t feature)
{
    static const uint8_t wanted[] = {
        FEATURE_TRACING_DATA, FEATURE_BUILD_ID,   FEATURE_HOSTNAME,     FEATURE_OSRELEASE,
        FEATURE_ARCH,         FEATURE_NRCPUS,     FEATURE_CPUDESC,      FEATURE_EVENT_DESC,
        FEATURE_SAMPLE_TIME,  FEATURE_DIR_FORMAT, FEATURE_CPU_PMU_CAPS, FEATURE_CLOCK_DATA,
        FEATURE_PMU_CAPS};
    return feature < FEATURE_LIMIT && memchr(wanted, (int)feature, sizeof wanted);
}

void header_read_feature(struct header *header, uint64_t feature, struct cursor c)
{
    if (feature == FEATURE_TRACING_DATA) {
        read_tracing_data(header, c);
    } else if (feature == FEATURE_BUILD_ID) {
        read_build_ids(header, c);
    } else if (feature == FEATURE_HOSTNAME) {
        set_text(&header->host, take_string(&c));
    } else if (feature == FEATURE_OSRELEASE) {
        set_text(&header->release, take_string(&c));
    } else if (feature == FEATURE_ARCH) {
        set_text(&header->arch, take_string(&c));
    } else if (feature == FEATURE_NRCPUS) {
        cursor_u32(&c); /* The number of CPUs that exist precedes the number that were online. */
        header->cpu_count = cursor_u32(&c);
    } else if (feature == FEATURE_CPUDESC) {
        set_text(&header->cpu_model, take_string(&c));
    } else if (feature == FEATURE_EVENT_DESC) {
        read_event_descriptions(header, c);
    } else if (feature == FEATURE_SAMPLE_TIME) {
        cursor_u64(&c); /* The time of the first sample. */
        header->last_sample_ns = cursor_u64(&c);
    } else if (feature == FEATURE_DIR_FORMAT) {
        /* Version 0 comes from `perf record --kcore`, whose data file is complete. */
        header->has_data_elsewhere = cursor_u64(&c) != 0;
    } else if (feature == FEATURE_CPU_PMU_CAPS) {
        take_capabilities(header, &c);
    } else if (feature == FEATURE_CLOCK_DATA) {
        uint32_t version = cursor_u32(&c);
        cursor_u32(&c); /* The id of the clock. */
        uint64_t wall_ns = cursor_u64(&c), clock_ns = cursor_u64(&c);
        header->has_wall_offset = version == 1 && wall_ns != 0 && !c.failed;
        header->wall_offset_ns = (int64_t)(wall_ns - clock_ns);
    } else if (feature == FEATURE_PMU_CAPS) {
        for (uint32_t left = cursor_u32(&c); left > 0 && !c.failed; left--) {
            take_capabilities(header, &c);
            take_string(&c); /* The PMU's name. */
        }
    }
}
