/* The comments in <linux/perf_event.h> specify the layout of each record. */
#include "agent/model/record.h"

#include "agent/model/plan.h"
#include "shared/base/memory.h"

enum {
    BUILD_ID_FIELD_BYTES = 20,
    DEVICE_MINOR_BITS = 20,
    /* Older versions of <linux/perf_event.h> do not define this flag. */
    BRANCH_COUNTERS = 1 << 19,
};

static uint64_t optional_u64(struct cursor *c, uint64_t present)
{
    return present ? cursor_u64(c) : 0;
}

static struct cursor take_words(struct cursor *c, uint64_t count, size_t words_each)
{
    size_t item_bytes = words_each * sizeof(uint64_t);
    const uint8_t *start = cursor_take_array(c, count, item_bytes);
    return cursor_over(start, start ? count * item_bytes : 0);
}

static struct cursor take_counter_values(struct cursor *c, uint64_t format)
{
    struct cursor values = *c;
    uint64_t members = format & PERF_FORMAT_GROUP ? cursor_u64(c) : 1;
    optional_u64(c, format & PERF_FORMAT_TOTAL_TIME_ENABLED);
    optional_u64(c, format & PERF_FORMAT_TOTAL_TIME_RUNNING);
    take_words(c, members, 1 + !!(format & PERF_FORMAT_ID) + !!(format & PERF_FORMAT_LOST));
    values.left -= c->left;
    return values;
}

/* Parses a sample up to its stack copy. A profiler has no use for the later fields. */
static void parse_sample(const struct perf_event_attr *attr, struct cursor *c, struct record *out)
{
    uint64_t fields = attr->sample_type;
    struct record_sample *sample = &out->sample;
    *sample = (struct record_sample){.period = attr->freq ? 1 : attr->sample_period,
                                     .branch_hw_index = UINT64_MAX};
    sample->id = optional_u64(c, fields & PERF_SAMPLE_IDENTIFIER);
    sample->ip = optional_u64(c, fields & PERF_SAMPLE_IP);
    if (fields & PERF_SAMPLE_TID) {
        out->pid = cursor_u32(c);
        out->tid = cursor_u32(c);
    }
    out->time_ns = optional_u64(c, fields & PERF_SAMPLE_TIME);
    optional_u64(c, fields & PERF_SAMPLE_ADDR);
    if (fields & PERF_SAMPLE_ID)
        sample->id = cursor_u64(c);
    optional_u64(c, fields & PERF_SAMPLE_STREAM_ID);
    optional_u64(c, fields & PERF_SAMPLE_CPU);
    if (fields & PERF_SAMPLE_PERIOD)
        sample->period = cursor_u64(c);
    if (fields & PERF_SAMPLE_READ)
        sample->read = take_counter_values(c, attr->read_format);
    if (fields & PERF_SAMPLE_CALLCHAIN)
        sample->chain = take_words(c, cursor_u64(c), 1);
    if (fields & PERF_SAMPLE_RAW)
        sample->raw = cursor_split(c, cursor_u32(c));
    if (fields & PERF_SAMPLE_BRANCH_STACK) {
        uint64_t count = cursor_u64(c);
        if (attr->branch_sample_type & PERF_SAMPLE_BRANCH_HW_INDEX)
            sample->branch_hw_index = cursor_u64(c);
        sample->branches = take_words(c, count, 3);
        if (attr->branch_sample_type & BRANCH_COUNTERS)
            take_words(c, count, 1);
    }
    sample->register_abi = optional_u64(c, fields & PERF_SAMPLE_REGS_USER);
    if (sample->register_abi != PERF_SAMPLE_REGS_ABI_NONE)
        sample->registers = take_words(c, __builtin_popcountll(attr->sample_regs_user), 1);
    if (fields & PERF_SAMPLE_STACK_USER) {
        struct cursor reserved = cursor_split(c, cursor_u64(c));
        uint64_t copied = optional_u64(c, reserved.left);
        sample->stack = cursor_over(reserved.at, MIN(copied, reserved.left));
    }
}

/* Returns the size of the sample fields that sample_id_all appends to every other type of record.
 */
static size_t trailer_bytes(const struct perf_event_attr *attr)
{
    uint64_t fields =
        attr->sample_type & (PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ID |
                             PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU | PERF_SAMPLE_IDENTIFIER);
    return attr->sample_id_all ? sizeof(uint64_t) * __builtin_popcountll(fields) : 0;
}

/* Reads and removes those fields. */
static void parse_trailer(const struct perf_event_attr *attr, struct cursor *c, struct record *out)
{
    uint64_t fields = attr->sample_type;
    size_t bytes = trailer_bytes(attr);
    if (bytes > c->left) {
        cursor_fail(c);
        return;
    }
    struct cursor trailer = cursor_from(*c, c->left - bytes);
    c->left -= bytes;
    if (fields & PERF_SAMPLE_TID) {
        out->pid = cursor_u32(&trailer);
        out->tid = cursor_u32(&trailer);
    }
    out->time_ns = optional_u64(&trailer, fields & PERF_SAMPLE_TIME);
}

/* Returns whether the 24 bytes that identify a mapped file hold a build-id, as a size, three zero
 * bytes and the id. Otherwise they hold a major and a minor device number, an inode and its
 * generation.
 *
 * The record's flag is not proof. While any event on the host asks for build-ids, many kernels
 * since 5.12 set the flag in the records of other events too. Nor is the attribute needed, because
 * perf also writes such records itself. */
static bool holds_build_id(const struct perf_event_attr *attr, uint16_t misc, struct cursor file)
{
    uint32_t size = cursor_u32(&file), minor = cursor_u32(&file);
    cursor_u64(&file);
    bool could_be_inode = minor >> DEVICE_MINOR_BITS == 0 && cursor_u64(&file) <= UINT32_MAX;
    return (misc & PERF_RECORD_MISC_MMAP_BUILD_ID) && size > 0 && size <= BUILD_ID_FIELD_BYTES &&
           (attr_has_flag(attr, ATTR_BUILD_ID) || !could_be_inode);
}

static void parse_mapping(const struct perf_event_attr *attr, struct cursor *c, struct record *out)
{
    struct record_mapping *mapping = &out->mapping;
    *mapping = (struct record_mapping){.is_executable = !(out->misc & PERF_RECORD_MISC_MMAP_DATA)};
    out->pid = cursor_u32(c);
    out->tid = cursor_u32(c);
    mapping->start = cursor_u64(c);
    if (__builtin_add_overflow(mapping->start, cursor_u64(c), &mapping->end))
        mapping->end = UINT64_MAX;
    mapping->file_offset = cursor_u64(c);
    if (out->type == PERF_RECORD_MMAP2 && holds_build_id(attr, out->misc, *c)) {
        size_t size = cursor_u32(c);
        const uint8_t *bytes = cursor_take(c, BUILD_ID_FIELD_BYTES);
        if (bytes)
            binary_id_set(&mapping->build_id, bytes, size);
    } else if (out->type == PERF_RECORD_MMAP2) {
        mapping->device = cursor_u64(c);
        mapping->inode = cursor_u64(c);
        mapping->inode_generation = cursor_u64(c);
    }
    optional_u64(c, out->type == PERF_RECORD_MMAP2); /* Skips the protection and the flags. */
    mapping->path = cursor_string(c);
    out->type = PERF_RECORD_MMAP;
}

/* The kernel can make this record too long, so its trailer is found by the length of the name. The
 * record is accepted without one, because the agent's own have none; see add_symbol_stream. */
static void parse_symbol(const struct perf_event_attr *attr, struct cursor *c, struct record *out)
{
    out->symbol.start = cursor_u64(c);
    out->symbol.size = cursor_u32(c);
    cursor_u16(c); /* Skips the symbol's type. */
    out->symbol.is_unloaded = cursor_u16(c) & PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER;
    out->symbol.name = cursor_string(c);
    struct cursor rest = *c;
    cursor_take(&rest, rest.left % sizeof(uint64_t));
    struct cursor trailer = cursor_split(&rest, trailer_bytes(attr));
    parse_trailer(attr, &trailer, out);
}

static void parse_other(const struct perf_event_attr *attr, struct cursor *c, struct record *out)
{
    switch (out->type) {
    case PERF_RECORD_MMAP:
    case PERF_RECORD_MMAP2:
        parse_mapping(attr, c, out);
        break;
    case PERF_RECORD_COMM:
        out->pid = cursor_u32(c);
        out->tid = cursor_u32(c);
        out->comm = cursor_string(c);
        break;
    case PERF_RECORD_FORK:
    case PERF_RECORD_EXIT:
        out->pid = cursor_u32(c);
        out->parent.pid = cursor_u32(c);
        out->tid = cursor_u32(c);
        out->parent.tid = cursor_u32(c);
        out->time_ns = cursor_u64(c);
        break;
    case PERF_RECORD_LOST:
    case PERF_RECORD_LOST_SAMPLES:
        optional_u64(c, out->type == PERF_RECORD_LOST); /* Skips the event's id. */
        out->lost_count = cursor_u64(c);
        out->type = PERF_RECORD_LOST;
        break;
    case PERF_RECORD_THROTTLE:
    case PERF_RECORD_UNTHROTTLE:
        out->time_ns = cursor_u64(c);
        cursor_u64(c); /* Skips the id of the event that this one was inherited from. */
        out->stream_id = cursor_u64(c);
        break;
    case PERF_RECORD_SWITCH_CPU_WIDE:
        out->type = PERF_RECORD_SWITCH;
        break;
    case RECORD_CALLCHAIN_DEFERRED:
        out->deferred.cookie = cursor_u64(c);
        out->deferred.chain = take_words(c, cursor_u64(c), 1);
        break;
    default:
        break;
    }
}

bool record_parse(const struct perf_event_attr *attr, struct cursor bytes, struct record *out)
{
    struct perf_event_header header;
    cursor_read(&bytes, &header, sizeof header);
    if (header.size < sizeof header)
        return false;
    struct cursor body = cursor_split(&bytes, header.size - sizeof header);
    *out = (struct record){.type = header.type, .misc = header.misc};
    if (header.type == PERF_RECORD_SAMPLE) {
        parse_sample(attr, &body, out);
    } else if (header.type == PERF_RECORD_KSYMBOL) {
        parse_symbol(attr, &body, out);
    } else {
        parse_trailer(attr, &body, out);
        parse_other(attr, &body, out);
    }
    return !body.failed;
}
