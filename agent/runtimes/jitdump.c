#include "agent/runtimes/jitdump.h"

#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/wire/wire.h"

enum {
    MAGIC = 0x4a695444,
    HEADER_BYTES = 40,
    ARCH_TIMESTAMPS = 1,
    MAX_RECORDS_FOR_FUNCTION = 8,
    MAX_DEBUG_INFO_BYTES = 1 << 20,
    RECORD_ALIGNMENT = 8,
    ENTRY_FIELD_BYTES = 16, /* An entry of a debug record has these before its file name. */
    UNWINDING_FIELD_BYTES = 24,
    /* `perf inject` used to put the code this far into the ELF files that it makes, and did not
     * move the lines with it. V8 and LLVM make up for that by adding it to the address of each
     * line. */
    LINE_BIAS_BYTES = 0x40,
};

#define SAME_FILE "\xff"      /* This name stands for the previous entry's. */
#define V8_PADDING 0xdeadbeef /* V8 writes this into an unused field of the header. */

uint64_t jitdump_parse_header(struct cursor bytes, struct jitdump_header *header)
{
    uint32_t magic = cursor_u32(&bytes);
    cursor_u32(&bytes); /* Skips the version. */
    uint32_t size = cursor_u32(&bytes);
    header->elf_machine = cursor_u32(&bytes);
    header->is_from_v8 = cursor_u32(&bytes) == V8_PADDING;
    cursor_take(&bytes, 12); /* Skips the pid and the time. */
    header->is_timed = !(cursor_u64(&bytes) & ARCH_TIMESTAMPS);
    return !bytes.failed && magic == MAGIC && size >= HEADER_BYTES ? size : 0;
}

static int compare_lines(const void *left, const void *right)
{
    const struct code_line *a = left, *b = right;
    return COMPARE(a->start, b->start) ?: COMPARE(a->order, b->order);
}

static bool is_file_name(const char *name)
{
    SCOPED_BUFFER valid = {0};
    text_append_utf8(&valid, name, strlen(name));
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ')
            return false;
    return valid.size == strlen(name) && valid.size <= CODE_MAX_NAME_BYTES;
}

/* Reads the entries of a debug record, and returns whether they make sense. With a skipped_bytes
 * other than 0, it takes each file name to have that size, and does not read it. */
static bool parse_entries(struct code_details *details, struct cursor entries, uint64_t count,
                          uint64_t code_addr, uint64_t code_bytes, size_t skipped_bytes)
{
    details->lines.count = details->files.size = 0;
    const char *last_file = NULL;
    uint32_t file_offset = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t start = cursor_u64(&entries) - code_addr;
        uint32_t line = cursor_u32(&entries);
        cursor_u32(&entries); /* Skips the discriminator. */
        bool is_repeat = entries.left >= 2 && memcmp(entries.at, SAME_FILE, 2) == 0;
        if (skipped_bytes)
            cursor_take(&entries, is_repeat ? 2 : skipped_bytes);
        const char *file = skipped_bytes ? "" : cursor_string(&entries);
        if (entries.failed || start > code_bytes)
            return false;
        if (!last_file || (!is_repeat && strcmp(file, last_file) != 0)) {
            if (!is_file_name(file))
                return false;
            file_offset = (uint32_t)details->files.size;
            /* A data URL is a module's whole source, which must not leave the host. */
            const char *sent = strncasecmp(file, "data:", strlen("data:")) == 0 ? "data:" : file;
            buffer_append(&details->files, sent, strlen(sent) + 1);
            last_file = file;
        }
        ARRAY_PUSH(details->lines, (struct code_line){start, i, line, file_offset});
    }
    return entries.left < RECORD_ALIGNMENT;
}

static void parse_lines(struct code_details *details, const struct jitdump_header *header,
                        struct cursor record, uint64_t code_addr, uint64_t code_bytes)
{
    uint64_t described_addr = cursor_u64(&record), count = cursor_u64(&record);
    if (described_addr != code_addr || count == 0 || count > record.left / ENTRY_FIELD_BYTES)
        return;
    /* LLVM's first line is always at the start of the function. */
    uint64_t first_addr = cursor_u64(&(struct cursor){record.at, record.left});
    if (header->is_from_v8 || first_addr == code_addr + LINE_BIAS_BYTES)
        code_addr += LINE_BIAS_BYTES;
    bool is_valid = parse_entries(details, record, count, code_addr, code_bytes, 0);
    /* Node 18 and 20 write other bytes of their memory in place of a file name, as many as the name
     * has. Those must not be sent, but the lines can still be found if all the names have one size.
     */
    for (size_t size = 1; !is_valid && header->is_from_v8 && size <= CODE_MAX_NAME_BYTES; size++)
        is_valid = parse_entries(details, record, count, code_addr, code_bytes, size);
    if (!is_valid)
        details->lines.count = 0;
    ARRAY_SORT(details->lines, compare_lines);
}

/* The record holds an .eh_frame_hdr and an .eh_frame. The specification puts them in that order,
 * but perf and the runtimes use the other. An .eh_frame starts with a length and an id of 0. */
static void parse_eh_frame(struct code_details *details, struct cursor record)
{
    uint64_t total_bytes = cursor_u64(&record), header_bytes = cursor_u64(&record);
    cursor_u64(&record); /* Skips the mapped size. */
    if (record.failed || total_bytes > record.left || header_bytes > total_bytes ||
        total_bytes - header_bytes < 8)
        return;
    bool is_first = memcmp(record.at + 4, "\0\0\0", 4) == 0;
    buffer_append(&details->eh_frame, record.at + (is_first ? 0 : header_bytes),
                  total_bytes - header_bytes);
}

/* V8 calls its baseline code "JS:^NAME", and gives its lines by bytecode and not by address. */
static bool is_baseline_code(const char *name)
{
    return text_starts_with(name + strcspn(name, ":"), ":^");
}

/* Leaves the buffer empty if the record is too large or unreadable. */
static void read_body(int fd, uint64_t offset, uint32_t size, size_t max_bytes, struct buffer *body)
{
    size_t bytes = size - JITDUMP_PREFIX_BYTES;
    body->size = 0;
    if (bytes <= max_bytes &&
        file_read_at(fd, buffer_reserve(body, bytes), bytes, offset + JITDUMP_PREFIX_BYTES))
        body->size = bytes;
}

struct code_name *jitdump_read_function(int fd, const struct jitdump_header *header,
                                        uint64_t offset)
{
    SCOPED_BUFFER lines = {0};
    SCOPED_BUFFER unwinding = {0};
    for (int i = 0; i < MAX_RECORDS_FOR_FUNCTION; i++) {
        char bytes[JITDUMP_LOAD_BYTES + CODE_MAX_NAME_BYTES];
        ssize_t got = pread(fd, bytes, sizeof bytes, (off_t)offset);
        struct cursor record = cursor_over(bytes, (size_t)MAX(got, 0));
        uint32_t id = cursor_u32(&record), size = cursor_u32(&record);
        if (size < JITDUMP_PREFIX_BYTES)
            break;
        if (id == JITDUMP_DEBUG_INFO)
            read_body(fd, offset, size, MAX_DEBUG_INFO_BYTES, &lines);
        if (id == JITDUMP_UNWINDING_INFO)
            read_body(fd, offset, size, UNWINDING_FIELD_BYTES + WIRE_MAX_EH_FRAME_BYTES,
                      &unwinding);
        offset += size;
        if (id != JITDUMP_CODE_LOAD)
            continue;

        cursor_take(&record, 24); /* Skips the time, pid, tid and vma. */
        uint64_t code_addr = cursor_u64(&record), code_bytes = cursor_u64(&record);
        cursor_u64(&record); /* Skips the index. */
        if (record.failed)
            break;
        const char *text = (const char *)record.at;
        struct code_name *name = code_name_create(text, strnlen(text, record.left));
        struct code_details details = {0};
        if (!header->is_from_v8 || !is_baseline_code(name->text))
            parse_lines(&details, header, cursor_over(lines.data, lines.size), code_addr,
                        code_bytes);
        parse_eh_frame(&details, cursor_over(unwinding.data, unwinding.size));
        code_name_add_details(name, &details);
        return name;
    }
    return code_name_create("", 0);
}
