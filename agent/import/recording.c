/* perf.data has two forms. The file form has a header, then the records, and then sections that
 * describe the recording. The pipe form has only records, and perf inserts records of its own,
 * called tool records here, to describe the recording.
 *
 * In both forms, the kernel's records may be compressed. The compressed records then hold
 * consecutive pieces of one zstd stream, and a kernel record can span two pieces. */
#include "agent/import/recording.h"

#include <errno.h>
#include <sys/stat.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"

#define MAX_SECTION_BYTES (32 * MIB)
#define DECOMPRESS_BYTES (256 * KIB)

enum {
    MAGIC_BYTES = 8,
    PIPE_HEADER_BYTES = 16,
    FILE_HEADER_BYTES = 104,
    FEATURELESS_HEADER_BYTES = 72,
    EVENT_TYPE_BYTES = 72,
    LARGE_SAMPLE_BYTES = 24 << 10,
    /* This many bytes usually hold the fields before a sample's stack copy, and the start of the
     * copy. */
    SAMPLE_HEAD_BYTES = 4096,
    SAMPLE_TAIL_BYTES = 512, /* This many bytes usually hold the fields after the stack copy. */
};

/* The types of tool records, which perf writes and the kernel does not. */
enum {
    RECORD_FIRST_TOOL_TYPE = 64,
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
    buffer_deinit(&recording->decompressed);
    buffer_deinit(&recording->sample);
}

/* Records the damage, unless some was already found, and returns false. */
static bool note_damage(struct recording *recording, const char *damage)
{
    if (!recording->damage)
        recording->damage = damage;
    return false;
}

static struct perf_event_header head_of(struct cursor record)
{
    struct perf_event_header head;
    cursor_read(&record, &head, sizeof head);
    return head;
}

/* Returns how many bytes at the start of a sample must be read, given that only its first
 * head_bytes and its tail have been read so far. A stack copy consists of its reserved size, that
 * many bytes, and then the number of bytes that are used. */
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

/* Reads a sample but skips the unused part of its stack copy, which is most of a DWARF recording.
 * This reads a cached 331 MB file of 5,000 samples in 15 ms instead of 41 ms. If the sample has to
 * be read whole, the function returns false and leaves the input where it was. */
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
    if (!input_skip_unread(input, tail_offset, SAMPLE_TAIL_BYTES + SAMPLE_HEAD_BYTES))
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

/* Reads the next record as it is stored in the input, without decompressing it. */
static bool next_raw_record(struct recording *recording, struct cursor *record)
{
    struct input *input = &recording->input;
    struct cursor start = input_peek(input, sizeof(struct perf_event_header));
    if (start.left == 0)
        return false;
    if (start.left < sizeof(struct perf_event_header))
        return note_damage(recording, cut_short);
    size_t size = head_of(start).size;
    if (size < sizeof(struct perf_event_header))
        return note_damage(recording, "it is damaged");
    if (head_of(start).type == PERF_RECORD_SAMPLE && size >= LARGE_SAMPLE_BYTES &&
        read_sparsely(recording, size, record))
        return true;
    *record = input_peek(input, size);
    return (record->left == size && input_skip(input, size)) || note_damage(recording, cut_short);
}

static bool decompress_more(struct recording *recording)
{
    struct buffer *decompressed = &recording->decompressed;
    if (recording->decompressed_taken > 0) {
        decompressed->size -= recording->decompressed_taken;
        memmove(decompressed->data, decompressed->data + recording->decompressed_taken,
                decompressed->size);
        recording->decompressed_taken = 0;
    }
    ZSTD_outBuffer out = {buffer_reserve(decompressed, DECOMPRESS_BYTES), DECOMPRESS_BYTES};
    if (ZSTD_isError(ZSTD_decompressStream(recording->decompressor, &out, &recording->compressed)))
        return false;
    decompressed->size += out.pos;
    recording->may_decompress_more =
        out.pos == out.size || recording->compressed.pos < recording->compressed.size;
    return true;
}

/* Returns the next decompressed record if a whole one is available, and otherwise reads the
 * input. */
static bool next_record(struct recording *recording, struct cursor *record, bool *was_compressed)
{
    for (;;) {
        struct cursor rest =
            cursor_from(cursor_over(recording->decompressed.data, recording->decompressed.size),
                        recording->decompressed_taken);
        size_t size = head_of(rest).size;
        *was_compressed = rest.left >= MAX(size, sizeof(struct perf_event_header));
        if (*was_compressed) {
            *record = cursor_split(&rest, size);
            recording->decompressed_taken += size;
            return size >= sizeof(struct perf_event_header) ||
                   note_damage(recording, "it is damaged");
        }
        if (!recording->may_decompress_more) {
            if (next_raw_record(recording, record))
                return true;
            if (rest.left > 0)
                note_damage(recording, cut_short);
            return false;
        }
        if (!decompress_more(recording))
            return note_damage(recording, "its compressed data is damaged");
    }
}

static void start_decompressing(struct recording *recording, struct cursor piece)
{
    if (!recording->decompressor)
        recording->decompressor = ZSTD_createDCtx();
    recording->compressed = (ZSTD_inBuffer){piece.at, piece.left};
    recording->may_decompress_more = piece.left > 0;
}

static void read_attr_record(struct header *header, struct cursor body)
{
    struct cursor size_field = cursor_from(body, offsetof(struct perf_event_attr, size));
    struct cursor attr = cursor_split(&body, cursor_u32(&size_field) ?: PERF_ATTR_SIZE_VER0);
    header_add_event(header, attr, body);
}

/* Applies a tool record. TRACING_DATA and AUXTRACE are followed by bytes that their size does not
 * include, and this returns false if those bytes are cut short. */
static bool read_tool_record(struct recording *recording, struct cursor record)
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
        start_decompressing(recording, body);
        break;
    case RECORD_COMPRESSED2: /* This record is padded, so it starts with the size of its data. */
        start_decompressing(recording, cursor_split(&body, cursor_u64(&body)));
        break;
    default:
        break;
    }
    return input_skip(&recording->input, trailing_bytes) || note_damage(recording, cut_short);
}

bool recording_next(struct recording *recording, struct cursor *record)
{
    for (bool was_compressed; next_record(recording, record, &was_compressed);) {
        uint32_t type = head_of(*record).type;
        if (type < RECORD_FIRST_TOOL_TYPE || type == RECORDING_FINISHED_ROUND)
            return true;
        /* perf compresses only the kernel's records, so a compressed tool record is ignored. */
        if (!was_compressed && !read_tool_record(recording, *record))
            break;
    }
    return false;
}

/* Reads the attr and feature records at the start of a pipe. */
static void read_pipe_header(struct recording *recording)
{
    input_skip(&recording->input, PIPE_HEADER_BYTES);
    struct cursor record;
    uint32_t type;
    do
        type = head_of(input_peek(&recording->input, sizeof(struct perf_event_header))).type;
    while ((type == RECORD_ATTR || type == RECORD_FEATURE) && next_raw_record(recording, &record) &&
           read_tool_record(recording, record));
}

/* Reads a section into out. The cursor has failed if the file does not hold the whole section. */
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

static void read_events(struct recording *recording, const struct file_header *file)
{
    SCOPED_BUFFER table = {0};
    SCOPED_BUFFER ids = {0};
    struct cursor entries = read_section(recording, file->attrs, &table);
    while (file->attr_entry_bytes >= PERF_ATTR_SIZE_VER0 + sizeof(struct section) &&
           entries.left >= file->attr_entry_bytes) {
        struct cursor attr =
            cursor_split(&entries, file->attr_entry_bytes - sizeof(struct section));
        struct section id_section;
        cursor_read(&entries, &id_section, sizeof id_section);
        header_add_event(&recording->header, attr, read_section(recording, id_section, &ids));
    }
    struct cursor types = read_section(recording, file->event_types, &table);
    while (types.left >= EVENT_TYPE_BYTES)
        header_read_event_type(&recording->header, cursor_split(&types, EVENT_TYPE_BYTES));
}

/* Reads the feature sections. A table after the data has one entry for each feature bit that is
 * set. */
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
            note_damage(recording, cut_short);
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

    /* perf writes the data's size last, so a size of 0 means that perf did not finish. */
    uint64_t file_bytes = input->end;
    bool is_finished = file.data.size != 0;
    bool is_whole =
        file.data.offset <= file_bytes && file.data.size <= file_bytes - file.data.offset;
    if (is_finished && is_whole) {
        read_features(recording, &file, file_bytes);
        input_seek(input, file.data.offset, file.data.offset + file.data.size);
    } else {
        note_damage(recording, is_finished ? cut_short : "it is cut short, as by a killed perf");
        input_seek(input, file.data.offset, file_bytes);
    }
}

static bool refuse_directory(struct error *err)
{
    return error_set(err, ERROR_INPUT,
                     "perf's directory form is not supported; record without --threads, or for "
                     "--kcore import the file 'data' inside");
}

/* Makes fd the recording's input, and takes ownership of it. */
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
    } compressors[] = {
        {"\x1f\x8b", "gzip"}, {"\3757zXZ", "xz"}, {"\x28\xb5\x2f\xfd", "zstd"}, {"BZh", "bzip2"}};
    for (size_t i = 0; i < COUNT_OF(compressors); i++)
        if (starts_with(start, compressors[i].magic))
            return error_set(err, ERROR_INPUT,
                             "it is not perf.data but a compressed file; unpack it with '%s -d'",
                             compressors[i].tool);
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
    errno = recording->input.errno_value;
    if (errno)
        return error_errno(err, "reading it");
    if (start.left == 0)
        return error_set(err, ERROR_INPUT,
                         "it is empty, not a perf.data file; check that 'perf record' succeeded");
    if (starts_with(start, "2ELIFREP"))
        return refuse_byte_order(err);
    if (!starts_with(start, "PERFILE2") && !starts_with(start, "PERFFILE"))
        return refuse_other_format(start, err);

    /* Version 1 has the same magic in both byte orders, so the size after it must be checked
     * too. */
    cursor_take(&start, MAGIC_BYTES);
    uint64_t size = cursor_u64(&start);
    if (size != 0 && (uint32_t)size == 0)
        return refuse_byte_order(err);
    recording->is_pipe_form = size == PIPE_HEADER_BYTES;
    return recording->is_pipe_form || size >= FEATURELESS_HEADER_BYTES || refuse_short_header(err);
}

/* Copies a pipe to a temporary file. The file form needs this, because the sections that describe
 * it come after its data. */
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
