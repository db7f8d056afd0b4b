/* perf.data has two forms. The file form has a header, then the records, and then sections that
 * describe the recording. The pipe form has only records, and perf inserts records of its own,
 * called tool records here, to describe the recording.
 *
 * In both forms, the kernel's records may be compressed. The compressed records then hold
 * consecutive pieces of one zstd stream, and a kernel record can span two pieces. */
#include "agent/import/recording.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"

#define READ_BYTES (256 * KIB)
#define POLL_MS 100
/* A pipe is read this much longer after Ctrl-C, which also makes perf write its last records. */
#define INTERRUPT_GRACE_MS 2000
#define MAX_SECTION_BYTES (32 * MIB)
#define DECOMPRESS_BYTES (256 * KIB)

#define MAGIC_BYTES 8
#define PIPE_HEADER_BYTES 16
#define FILE_HEADER_BYTES 104
#define FEATURELESS_HEADER_BYTES 72
#define EVENT_TYPE_BYTES 72
#define LARGE_SAMPLE_BYTES (24 * KIB)
#define SAMPLE_HEAD_BYTES 4096 /* Usually holds the fields before a stack copy, and its start. */
#define SAMPLE_TAIL_BYTES 512  /* Usually holds the fields after the stack copy. */

/* The types of the records that the perf tool writes itself, and the kernel does not. */
enum {
    RECORD_ATTR = 64, /* All lower types belong to the kernel. */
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
    buffer_deinit(&recording->input.bytes);
    buffer_deinit(&recording->input.spare);
    if (recording->is_open)
        file_close(&recording->input.fd);
    ZSTD_freeDCtx(recording->decompressor);
    buffer_deinit(&recording->decompressed);
    buffer_deinit(&recording->sample);
}

/* Removes the first *taken bytes from a buffer, and resets *taken. */
static void discard_taken(struct buffer *buffer, size_t *taken)
{
    buffer->size -= *taken;
    if (*taken > 0)
        memmove(buffer->data, buffer->data + *taken, buffer->size);
    *taken = 0;
}

static bool wait_for_pipe(struct input *input)
{
    do {
        if (!input->deadline_ms && input->is_interrupted && *input->is_interrupted)
            input->deadline_ms = clock_monotonic_ms() + INTERRUPT_GRACE_MS;
        if (input->deadline_ms && clock_monotonic_ms() >= input->deadline_ms)
            return false;
    } while (poll(&(struct pollfd){input->fd, POLLIN}, 1, POLL_MS) <= 0);
    return true;
}

static bool read_more(struct input *input)
{
    struct buffer *bytes = &input->bytes;
    discard_taken(bytes, &input->taken);
    if (!input->is_file && !wait_for_pipe(input))
        return false;
    uint8_t *room = buffer_reserve(bytes, READ_BYTES);
    ssize_t count = input->is_file
                        ? pread(input->fd, room, READ_BYTES, (off_t)(input->position + bytes->size))
                        : read(input->fd, room, READ_BYTES);
    if (count < 0 && (errno == EINTR || errno == EAGAIN))
        return true;
    if (count < 0)
        input->errno_value = errno;
    else
        bytes->size += (size_t)count;
    return count > 0;
}

/* Returns the bytes that have been read into the buffer but not yet consumed. */
static struct cursor input_buffered(const struct input *input)
{
    size_t size = MIN(input->bytes.size - input->taken, input->end - input->position);
    return cursor_over(size ? input->bytes.data + input->taken : NULL, size);
}

/* Returns up to size bytes without consuming them. They are valid until the next peek or skip. */
static struct cursor input_peek(struct input *input, size_t size)
{
    size = MIN(size, input->end - input->position);
    while (input_buffered(input).left < size && read_more(input))
        continue;
    struct cursor bytes = input_buffered(input);
    bytes.left = MIN(bytes.left, size);
    return bytes;
}

/* Consumes size bytes, and returns false if the input had fewer. Peeked bytes stay valid if the
 * skip goes no further than the peek did. */
static bool input_skip(struct input *input, uint64_t size)
{
    while (size > 0) {
        size_t step = input_peek(input, MIN(size, READ_BYTES)).left;
        if (step == 0)
            return false;
        input->taken += step;
        input->position += step;
        size -= step;
    }
    return true;
}

/* Skips distance bytes of a file without reading them, and buffers up to size bytes at the new
 * position. If those bytes are not in the page cache, it does nothing and returns false, because a
 * disk is fastest when it is read sequentially. */
static bool input_skip_unread(struct input *input, uint64_t distance, size_t size)
{
    if (!input->is_file || distance >= input->end - input->position)
        return false;
    input->spare.size = 0;
    struct iovec room = {buffer_reserve(&input->spare, size), size};
    ssize_t count = preadv2(input->fd, &room, 1, (off_t)(input->position + distance), RWF_NOWAIT);
    if (count <= 0)
        return false;
    struct buffer there = input->spare;
    there.size = (size_t)count;
    input->spare = input->bytes;
    input->bytes = there;
    input->taken = 0;
    input->position += distance;
    return true;
}

/* Moves a file's input to position, and makes it stop at end. */
static void input_seek(struct input *input, uint64_t position, uint64_t end)
{
    input->bytes.size = input->taken = 0;
    input->position = MIN(position, end);
    input->end = end;
}

/* Remembers why the recording is unreadable, unless a reason is already known. Returns false. */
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
    struct record record;
    if (!header_parse_record(header, sample, &record) || !record.sample.stack.at)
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
    discard_taken(decompressed, &recording->decompressed_taken);
    ZSTD_outBuffer out = {buffer_reserve(decompressed, DECOMPRESS_BYTES), DECOMPRESS_BYTES};
    if (ZSTD_isError(ZSTD_decompressStream(recording->decompressor, &out, &recording->compressed)))
        return false;
    decompressed->size += out.pos;
    recording->may_decompress_more =
        out.pos == out.size || recording->compressed.pos < recording->compressed.size;
    return true;
}

/* Returns the next decompressed record if a whole one is available, or else reads the input. */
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
        if (!recording->may_decompress_more)
            break;
        if (!decompress_more(recording))
            return note_damage(recording, "its compressed data is damaged");
    }
    if (next_raw_record(recording, record))
        return true;
    if (recording->decompressed_taken < recording->decompressed.size)
        note_damage(recording, cut_short);
    return false;
}

/* Handles a record that the perf tool wrote itself. TRACING_DATA and AUXTRACE are followed by bytes
 * that their size does not include, and this returns false if those bytes are cut short. */
static bool read_tool_record(struct recording *recording, struct cursor record)
{
    struct header *header = &recording->header;
    struct cursor body = cursor_from(record, sizeof(struct perf_event_header));
    uint64_t trailing_bytes = 0;
    uint32_t type = head_of(record).type;
    if (type == RECORD_ATTR) {
        struct cursor size_field = cursor_from(body, offsetof(struct perf_event_attr, size));
        struct cursor attr = cursor_split(&body, cursor_u32(&size_field) ?: PERF_ATTR_SIZE_VER0);
        header_add_event(header, attr, body);
    } else if (type == RECORD_EVENT_TYPE) {
        header_read_event_type(header, body);
    } else if (type == RECORD_EVENT_UPDATE) {
        header_read_event_update(header, body);
    } else if (type == RECORD_BUILD_ID) {
        header_read_feature(header, FEATURE_BUILD_ID, record);
    } else if (type == RECORD_FEATURE) {
        uint64_t feature = cursor_u64(&body);
        header_read_feature(header, feature, body);
    } else if (type == RECORD_TRACING_DATA) {
        trailing_bytes = cursor_u32(&body);
        header_read_feature(header, FEATURE_TRACING_DATA,
                            input_peek(&recording->input, MIN(trailing_bytes, MAX_SECTION_BYTES)));
    } else if (type == RECORD_AUXTRACE) {
        trailing_bytes = cursor_u64(&body);
    } else if (type == RECORD_COMPRESSED || type == RECORD_COMPRESSED2) {
        if (type == RECORD_COMPRESSED2) /* It is padded, so it starts with the size of its data. */
            body = cursor_split(&body, cursor_u64(&body));
        if (!recording->decompressor)
            recording->decompressor = ZSTD_createDCtx();
        recording->compressed = (ZSTD_inBuffer){body.at, body.left};
        recording->may_decompress_more = body.left > 0;
    }
    return input_skip(&recording->input, trailing_bytes) || note_damage(recording, cut_short);
}

bool recording_next(struct recording *recording, struct cursor *record)
{
    for (bool was_compressed; next_record(recording, record, &was_compressed);) {
        uint32_t type = head_of(*record).type;
        if (type < RECORD_ATTR || type == RECORDING_FINISHED_ROUND)
            return true;
        /* perf compresses only the kernel's records, so any other compressed record is ignored. */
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

/* Reads the optional sections, which perf calls features. A table after the records has an entry
 * for each section that is present. */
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
    uint64_t data_end = is_finished && is_whole ? file.data.offset + file.data.size : file_bytes;
    if (is_finished && is_whole)
        read_features(recording, &file, file_bytes);
    else
        note_damage(recording, is_finished ? cut_short : "it is cut short, as by a killed perf");
    input_seek(input, file.data.offset, data_end);
}

static const char directory_advice[] = "perf's directory form is not supported; record without "
                                       "--threads, or for --kcore import the file 'data' inside";

/* Makes fd the recording's input, and takes ownership of it. */
static bool attach(struct recording *recording, int fd, struct error *err)
{
    recording->is_open = true;
    recording->input.fd = fd;
    recording->input.errno_value = 0;
    input_seek(&recording->input, 0, UINT64_MAX);
    struct stat file;
    if (fstat(fd, &file) != 0)
        return error_errno(err, "reading it");
    if (S_ISDIR(file.st_mode))
        return error_set(err, ERROR_INPUT, "it is a directory: %s", directory_advice);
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

/* Checks the magic number, and reads the size of the header that it begins. */
static bool read_magic(struct recording *recording, uint64_t *size, struct error *err)
{
    struct cursor start = input_peek(&recording->input, PIPE_HEADER_BYTES);
    errno = recording->input.errno_value;
    if (errno)
        return error_errno(err, "reading it");
    if (start.left == 0)
        return error_set(err, ERROR_INPUT,
                         "it is empty, not a perf.data file; check that 'perf record' succeeded");
    struct cursor size_field = cursor_from(start, MAGIC_BYTES);
    *size = cursor_u64(&size_field);
    bool has_magic = starts_with(start, "PERFILE2") || starts_with(start, "PERFFILE");
    /* Version 1 has the same magic in both byte orders, so the size must be checked too. */
    if (starts_with(start, "2ELIFREP") || (has_magic && *size != 0 && (uint32_t)*size == 0))
        return error_set(err, ERROR_INPUT,
                         "it is a big-endian perf.data file, which is not supported; only "
                         "recordings from little-endian machines can be imported");
    return has_magic || refuse_other_format(start, err);
}

/* Copies piped input to an unnamed temporary file. A perf.data file that was not written for a pipe
 * needs seeking, because the sections that describe it come after its records. */
static bool make_seekable(struct recording *recording, struct error *err)
{
    struct input *input = &recording->input;
    /* Prefer /var/tmp, because /tmp is often in memory. */
    const char *dir = getenv("TMPDIR");
    if (!dir || !*dir)
        dir = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
    AUTO_FREE char *path = string_format("%s/farstack-import-XXXXXX", dir);
    AUTO_CLOSE fd = mkostemp(path, O_CLOEXEC);
    bool is_written = fd >= 0 && unlink(path) == 0;
    while (is_written) {
        struct cursor part = input_peek(input, READ_BYTES);
        if (part.left == 0) {
            file_close(&input->fd);
            return attach(recording, file_take(&fd), err);
        }
        is_written = file_write_all(fd, part.at, part.left) && input_skip(input, part.left);
    }
    return error_errno(err, "copying it to %s (set TMPDIR to a place with room, or name the file)",
                       dir);
}

bool recording_open(struct recording *recording, int fd, struct error *err)
{
    uint64_t header_bytes = 0;
    if (!attach(recording, fd, err) || !read_magic(recording, &header_bytes, err))
        return false;
    if (header_bytes == PIPE_HEADER_BYTES) {
        read_pipe_header(recording);
    } else if (header_bytes >= FEATURELESS_HEADER_BYTES) {
        if (!recording->input.is_file && !make_seekable(recording, err))
            return false;
        read_file_header(recording);
    }
    if (recording->header.has_data_elsewhere)
        return error_set(err, ERROR_INPUT, directory_advice);
    return recording->header.events.count > 0 ||
           error_set(err, ERROR_INPUT,
                     "it is cut short or damaged in its perf.data header, before any sample; "
                     "record or copy it again");
}
