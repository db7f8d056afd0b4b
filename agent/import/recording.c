/* The file form is a header, the records, and then sections that describe them. The pipe form has
 * only records, and perf's own among them do the describing. In both, compressed records hold
 * pieces of one zstd stream, which are cut without regard for the records inside. */
#include "agent/import/recording.h"

#include <errno.h>
#include <sys/stat.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"

#define MAX_SECTION_BYTES (32 * MIB)
#define INFLATE_BYTES (256 * KIB)

enum {
    MAGIC_BYTES = 8,
    PIPE_HEADER_BYTES = 16,
    FILE_HEADER_BYTES = 104,
    FEATURELESS_HEADER_BYTES = 72,
    EVENT_TYPE_BYTES = 72,
    LARGE_SAMPLE_BYTES = 24 << 10,
    SAMPLE_HEAD_BYTES = 4096, /* Usually holds the fields before a stack copy, and some of that. */
    SAMPLE_TAIL_BYTES = 512,  /* Usually holds the fields after it. */
};

/* perf's own record types. */
enum {
    RECORD_FIRST_OWN = 64,
    RECORD_ATTR = 64,
    RECORD_EVENT_TYPE = 65,
    RECORD_TRACING_DATA = 66,
    RECORD_BUILD_ID = 67,
    RECORD_AUXTRACE = 71,
    RECORD_EVENT_UPDATE = 78,
    RECORD_FEATURE = 80,
    RECORD_COMPRESSED = 81,
    RECORD_COMPRESSED2 = 83,
};

struct section {
    uint64_t offset, size;
};

struct file_header {
    uint64_t magic, size, attr_entry_bytes;
    struct section attrs, data, event_types;
    uint8_t features[FEATURE_LIMIT / 8];
};

static const char cut_short[] = "it is cut short";

void recording_deinit(struct recording *recording)
{
    header_deinit(&recording->header);
    input_deinit(&recording->input);
    if (recording->is_open)
        file_close(&recording->input.fd);
    ZSTD_freeDCtx(recording->decompressor);
    buffer_deinit(&recording->inflated);
    buffer_deinit(&recording->sample);
}

/* Keeps the first flaw, and returns false. */
static bool note_flaw(struct recording *recording, const char *flaw)
{
    if (!recording->flaw)
        recording->flaw = flaw;
    return false;
}

static struct perf_event_header head_of(struct cursor record)
{
    struct perf_event_header head;
    cursor_read(&record, &head, sizeof head);
    return head;
}

/* How much of a sample's start matters, judging by its first head_bytes and its tail alone. A stack
 * copy is its reserved size, that many bytes, and then how many of them are used. */
static size_t needed_bytes(const struct header *header, struct cursor sample, size_t head_bytes)
{
    size_t tail_offset = sample.left - SAMPLE_TAIL_BYTES;
    int event = header_event_of(header, sample);
    struct record record;
    if (event < 0 || !record_parse(&header->events.items[event].attr, sample, &record) ||
        !record.sample.stack.at)
        return tail_offset;
    size_t stack_offset = (size_t)(record.sample.stack.at - sample.at);
    struct cursor reserved = cursor_from(sample, stack_offset - sizeof(uint64_t));
    if (stack_offset > head_bytes || stack_offset + cursor_u64(&reserved) < tail_offset)
        return tail_offset;
    return MIN(stack_offset + record.sample.stack.left, tail_offset);
}

/* Most of a file is the unused parts of stack copies, which this leaves unread. False, with the
 * input where it was, if the sample must be read whole. */
static bool read_sparsely(struct recording *recording, size_t size, struct cursor *record)
{
    struct input *input = &recording->input;
    struct cursor head = input_buffered(input);
    uint64_t position = input->position;
    size_t tail_offset = size - SAMPLE_TAIL_BYTES;
    if (head.left < SAMPLE_TAIL_BYTES || head.left >= tail_offset)
        return false;
    uint8_t *sample = buffer_reserve(&recording->sample, UINT16_MAX);
    memcpy(sample, head.at, head.left);
    if (!input_leap(input, tail_offset, SAMPLE_TAIL_BYTES + SAMPLE_HEAD_BYTES))
        return false;
    struct cursor tail = input_peek(input, SAMPLE_TAIL_BYTES);
    cursor_read(&tail, sample + tail_offset, SAMPLE_TAIL_BYTES);
    *record = cursor_over(sample, size);
    size_t needed = needed_bytes(&recording->header, *record, head.left);
    if (!tail.failed &&
        (needed <= head.left ||
         file_read_at(input->fd, sample + head.left, needed - head.left, position + head.left)))
        return input_skip(input, SAMPLE_TAIL_BYTES);
    input_seek(input, position, input->end);
    return false;
}

static bool next_stored(struct recording *recording, struct cursor *record)
{
    struct input *input = &recording->input;
    struct cursor start = input_peek(input, sizeof(struct perf_event_header));
    if (start.left < sizeof(struct perf_event_header))
        return start.left > 0 && note_flaw(recording, cut_short);
    size_t size = head_of(start).size;
    if (size < sizeof(struct perf_event_header))
        return note_flaw(recording, "it is damaged");
    if (head_of(start).type == PERF_RECORD_SAMPLE && size >= LARGE_SAMPLE_BYTES &&
        read_sparsely(recording, size, record))
        return true;
    *record = input_peek(input, size);
    return (record->left == size && input_skip(input, size)) || note_flaw(recording, cut_short);
}

static bool inflate_more(struct recording *recording)
{
    struct buffer *inflated = &recording->inflated;
    if (recording->inflated_taken > 0) {
        inflated->size -= recording->inflated_taken;
        memmove(inflated->data, inflated->data + recording->inflated_taken, inflated->size);
        recording->inflated_taken = 0;
    }
    ZSTD_outBuffer out = {buffer_reserve(inflated, INFLATE_BYTES), INFLATE_BYTES};
    if (ZSTD_isError(ZSTD_decompressStream(recording->decompressor, &out, &recording->compressed)))
        return false;
    inflated->size += out.pos;
    recording->may_inflate_more =
        out.pos == out.size || recording->compressed.pos < recording->compressed.size;
    return true;
}

static bool next_record(struct recording *recording, struct cursor *record, bool *was_compressed)
{
    for (;;) {
        struct cursor rest =
            cursor_from(cursor_over(recording->inflated.data, recording->inflated.size),
                        recording->inflated_taken);
        size_t size = head_of(rest).size;
        *was_compressed = rest.left >= MAX(size, sizeof(struct perf_event_header));
        if (*was_compressed) {
            *record = cursor_split(&rest, size);
            recording->inflated_taken += size;
            return size >= sizeof(struct perf_event_header) ||
                   note_flaw(recording, "it is damaged");
        }
        if (!recording->may_inflate_more)
            return next_stored(recording, record) ||
                   (rest.left > 0 && note_flaw(recording, cut_short));
        if (!inflate_more(recording))
            return note_flaw(recording, "its compressed data is damaged");
    }
}

static void start_inflating(struct recording *recording, struct cursor piece)
{
    if (!recording->decompressor)
        recording->decompressor = ZSTD_createDCtx();
    recording->compressed = (ZSTD_inBuffer){piece.at, piece.left};
    recording->may_inflate_more = piece.left > 0;
}

static void read_attr_record(struct header *header, struct cursor body)
{
    struct cursor size_field = cursor_from(body, offsetof(struct perf_event_attr, size));
    struct cursor attr = cursor_split(&body, cursor_u32(&size_field) ?: PERF_ATTR_SIZE_VER0);
    header_add_event(header, attr, body);
}

/* Two types are followed by bytes that their size does not count. False if those are cut short. */
static bool read_own_record(struct recording *recording, struct cursor record)
{
    struct header *header = &recording->header;
    struct cursor body = cursor_from(record, sizeof(struct perf_event_header));
    uint64_t trailing_bytes = 0;
    switch (head_of(record).type) {
    case RECORD_ATTR:
        read_attr_record(header, body);
        break;
    case RECORD_EVENT_TYPE:
        header_read_event_type(header, body);
        break;
    case RECORD_EVENT_UPDATE:
        header_read_event_update(header, body);
        break;
    case RECORD_BUILD_ID:
        header_read_feature(header, FEATURE_BUILD_ID, record);
        break;
    case RECORD_FEATURE: {
        uint64_t feature = cursor_u64(&body);
        header_read_feature(header, feature, body);
        break;
    }
    case RECORD_TRACING_DATA:
        trailing_bytes = cursor_u32(&body);
        header_read_feature(header, FEATURE_TRACING_DATA,
                            input_peek(&recording->input, MIN(trailing_bytes, MAX_SECTION_BYTES)));
        break;
    case RECORD_AUXTRACE:
        trailing_bytes = cursor_u64(&body);
        break;
    case RECORD_COMPRESSED:
        start_inflating(recording, body);
        break;
    case RECORD_COMPRESSED2: /* It states its size, since it is padded. */
        start_inflating(recording, cursor_split(&body, cursor_u64(&body)));
        break;
    default:
        break;
    }
    return input_skip(&recording->input, trailing_bytes) || note_flaw(recording, cut_short);
}

bool recording_next(struct recording *recording, struct cursor *record)
{
    for (bool was_compressed; next_record(recording, record, &was_compressed);) {
        uint32_t type = head_of(*record).type;
        if (type < RECORD_FIRST_OWN || type == RECORDING_FINISHED_ROUND)
            return true;
        /* perf compresses only what comes from the kernel. */
        if (!was_compressed && !read_own_record(recording, *record))
            break;
    }
    return false;
}

/* Reads up to the first record that does not describe the recording. */
static void read_pipe_header(struct recording *recording)
{
    input_skip(&recording->input, PIPE_HEADER_BYTES);
    struct cursor record;
    uint32_t type;
    do
        type = head_of(input_peek(&recording->input, sizeof(struct perf_event_header))).type;
    while ((type == RECORD_ATTR || type == RECORD_FEATURE) && next_stored(recording, &record) &&
           read_own_record(recording, record));
}

/* A failed cursor if the file does not hold all of the section. */
static struct cursor read_section(const struct recording *recording, struct section section,
                                  struct buffer *out)
{
    size_t size = MIN(section.size, MAX_SECTION_BYTES);
    struct cursor contents = cursor_over(buffer_reserve(out, size), size);
    if (section.offset > INT64_MAX ||
        !file_read_at(recording->input.fd, out->data, size, section.offset))
        cursor_fail(&contents);
    return contents;
}

static struct section take_section(struct cursor *c)
{
    struct section section;
    cursor_read(c, &section, sizeof section);
    return section;
}

static void read_events(struct recording *recording, const struct file_header *file)
{
    SCOPED_BUFFER table = {0};
    SCOPED_BUFFER ids = {0};
    struct cursor entries = read_section(recording, file->attrs, &table);
    while (file->attr_entry_bytes >= PERF_ATTR_SIZE_VER0 + sizeof(struct section) &&
           entries.left >= file->attr_entry_bytes) {
        struct cursor attr =
            cursor_split(&entries, file->attr_entry_bytes - sizeof(struct section));
        header_add_event(&recording->header, attr,
                         read_section(recording, take_section(&entries), &ids));
    }
    struct cursor types = read_section(recording, file->event_types, &table);
    while (types.left >= EVENT_TYPE_BYTES)
        header_read_event_type(&recording->header, cursor_split(&types, EVENT_TYPE_BYTES));
}

/* After the data comes a table, with a section for each feature whose bit is set. */
static void read_features(struct recording *recording, const struct file_header *file,
                          uint64_t file_bytes)
{
    SCOPED_BUFFER contents = {0};
    uint64_t entry_offset = file->data.offset + file->data.size;
    for (unsigned feature = 0; feature < FEATURE_LIMIT; feature++) {
        if (!(file->features[feature / 8] >> feature % 8 & 1))
            continue;
        struct section section;
        if (!file_read_at(recording->input.fd, &section, sizeof section, entry_offset) ||
            section.offset > file_bytes || section.size > file_bytes - section.offset)
            note_flaw(recording, cut_short);
        else if (header_wants_feature(feature))
            header_read_feature(&recording->header, feature,
                                read_section(recording, section, &contents));
        entry_offset += sizeof section;
    }
}

static void read_file_header(struct recording *recording)
{
    struct input *input = &recording->input;
    struct cursor bytes = input_peek(input, FILE_HEADER_BYTES);
    struct file_header file = {0};
    cursor_read(&bytes, &file, bytes.left);
    if (file.size < FILE_HEADER_BYTES)
        memset(file.features, 0, sizeof file.features);
    read_events(recording, &file);

    /* perf fills the size in last of all. */
    uint64_t file_bytes = input->end;
    bool is_finished = file.data.size != 0;
    bool is_whole =
        file.data.offset <= file_bytes && file.data.size <= file_bytes - file.data.offset;
    if (is_finished && is_whole) {
        read_features(recording, &file, file_bytes);
        input_seek(input, file.data.offset, file.data.offset + file.data.size);
    } else {
        note_flaw(recording, is_finished ? cut_short : "it is cut short, as by a killed perf");
        input_seek(input, file.data.offset, file_bytes);
    }
}

static bool refuse_directory(struct error *err)
{
    return error_set(err, ERROR_INPUT,
                     "perf's directory form is not supported; record without --threads, or for "
                     "--kcore import the file 'data' inside");
}

/* Takes fd over. */
static bool attach(struct recording *recording, int fd, struct error *err)
{
    input_deinit(&recording->input);
    recording->is_open = true;
    recording->input = (struct input){.fd = fd, .end = UINT64_MAX};
    struct stat file;
    if (fstat(fd, &file) != 0)
        return error_errno(err, "reading it");
    if (S_ISDIR(file.st_mode)) {
        refuse_directory(err);
        return error_wrap(err, "it is a directory");
    }
    if (S_ISREG(file.st_mode) && file.st_size > 0) {
        recording->input.is_file = true;
        recording->input.end = (uint64_t)file.st_size;
        recording->written_ns = file.st_mtim.tv_sec * NS_PER_S + file.st_mtim.tv_nsec;
    }
    return true;
}

static bool starts_with(struct cursor bytes, const char *magic)
{
    return bytes.left >= strlen(magic) && memcmp(bytes.at, magic, strlen(magic)) == 0;
}

static bool refuse_other_format(struct cursor start, struct error *err)
{
    static const struct {
        const char *magic, *tool;
    } packers[] = {
        {"\x1f\x8b", "gzip"}, {"\3757zXZ", "xz"}, {"\x28\xb5\x2f\xfd", "zstd"}, {"BZh", "bzip2"}};
    for (size_t i = 0; i < COUNT_OF(packers); i++)
        if (starts_with(start, packers[i].magic))
            return error_set(err, ERROR_INPUT,
                             "it is not perf.data but a compressed file; unpack it with '%s -d'",
                             packers[i].tool);
    return error_set(err, ERROR_INPUT,
                     "it is not a perf.data file; give one that 'perf record' wrote");
}

static bool refuse_byte_order(struct error *err)
{
    return error_set(err, ERROR_INPUT,
                     "it is a big-endian perf.data file, which is not supported; only recordings "
                     "from little-endian machines can be imported");
}

static bool refuse_short_header(struct error *err)
{
    return error_set(err, ERROR_INPUT,
                     "it is cut short or damaged in its perf.data header, before any sample; "
                     "record or copy it again");
}

static bool read_magic(struct recording *recording, struct error *err)
{
    struct cursor start = input_peek(&recording->input, PIPE_HEADER_BYTES);
    if ((errno = recording->input.errno_value))
        return error_errno(err, "reading it");
    if (start.left == 0)
        return error_set(err, ERROR_INPUT,
                         "it is empty, not a perf.data file; check that 'perf record' succeeded");
    if (starts_with(start, "2ELIFREP"))
        return refuse_byte_order(err);
    if (!starts_with(start, "PERFILE2") && !starts_with(start, "PERFFILE"))
        return refuse_other_format(start, err);

    /* The first version's magic reads alike in both byte orders, but the size after it does not. */
    cursor_take(&start, MAGIC_BYTES);
    uint64_t size = cursor_u64(&start);
    if (size != 0 && (uint32_t)size == 0)
        return refuse_byte_order(err);
    recording->is_pipe_form = size == PIPE_HEADER_BYTES;
    return recording->is_pipe_form || size >= FEATURELESS_HEADER_BYTES || refuse_short_header(err);
}

/* What describes the file form comes after its data. */
static bool make_seekable(struct recording *recording, struct error *err)
{
    if (recording->input.is_file)
        return true;
    int copy = input_spill(&recording->input, err);
    if (copy < 0)
        return false;
    file_close(&recording->input.fd);
    return attach(recording, copy, err);
}

bool recording_open(struct recording *recording, int fd, struct error *err)
{
    if (!attach(recording, fd, err) || !read_magic(recording, err))
        return false;
    if (recording->is_pipe_form)
        read_pipe_header(recording);
    else if (make_seekable(recording, err))
        read_file_header(recording);
    else
        return false;
    if (recording->header.has_data_elsewhere)
        return refuse_directory(err);
    return recording->header.events.count > 0 || refuse_short_header(err);
}
