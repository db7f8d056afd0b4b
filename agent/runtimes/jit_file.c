/* The formats are specified in the Linux source, in tools/perf/Documentation/jit-interface.txt and
 * jitdump-specification.txt. */
#include "agent/runtimes/jit_file.h"

#include <ctype.h>
#include <unistd.h>

#include "shared/base/cursor.h"
#include "shared/base/files.h"

enum {
    BLOCK_BYTES = 64 << 10,
    TAIL_BYTES = 128,
    MAX_NAME_BYTES = 1024,
    MAX_FUNCTIONS = 1 << 19,

    DUMP_MAGIC = 0x4a695444,
    DUMP_HEADER_BYTES = 40,
    DUMP_ARCH_TIMESTAMPS = 1,
    DUMP_PREFIX_BYTES = 16, /* Every record starts with an id, a size and a time. */
    DUMP_LOAD_BYTES = 56,   /* The part of a load record before the name. */
    DUMP_MOVE_BYTES = 64,
    DUMP_CODE_LOAD = 0,
    DUMP_CODE_MOVE = 1,
};

void jit_file_init(struct jit_file *file, enum jit_format format, int fd)
{
    *file = (struct jit_file){.format = format, .fd = fd};
}

void jit_file_deinit(struct jit_file *file)
{
    file_close(&file->fd);
    code_index_deinit(&file->index);
}

static void add_function(struct jit_file *file, uint64_t start, uint64_t size, uint64_t name_offset)
{
    struct code_function function = {start, start + size, name_offset};
    code_index_add(&file->index, &function, MAX_FUNCTIONS);
}

static bool read_hex(char **at, uint64_t *value)
{
    char *start = *at + strspn(*at, " \t");
    *value = strtoull(start, at, 16);
    return isxdigit((unsigned char)*start) && isblank((unsigned char)**at);
}

/* Parses a perf map's lines, "START SIZE NAME", and returns the number of bytes consumed. An
 * unfinished line is left for the next read, unless it fills the whole buffer. */
static size_t parse_map_lines(struct jit_file *file, char *block, size_t size)
{
    char *line = block;
    for (char *end; (end = memchr(line, '\n', size - (size_t)(line - block))); line = end + 1) {
        *end = '\0';
        uint64_t start, length;
        if (read_hex(&line, &start) && read_hex(&line, &length))
            add_function(file, start, length,
                         file->position + (size_t)(line - block) + strspn(line, " \t"));
    }
    return line == block && size == BLOCK_BYTES ? size : (size_t)(line - block);
}

/* Returns the size of a jitdump's header, or 0 if the header is incomplete or invalid. */
static uint64_t parse_dump_header(struct jit_file *file, struct cursor header)
{
    uint32_t magic = cursor_u32(&header);
    cursor_u32(&header); /* Skips the version. */
    uint32_t size = cursor_u32(&header);
    cursor_take(&header, 20);
    file->is_timed = !(cursor_u64(&header) & DUMP_ARCH_TIMESTAMPS);
    return !header.failed && magic == DUMP_MAGIC && size >= DUMP_HEADER_BYTES ? size : 0;
}

static void parse_dump_record(struct jit_file *file, uint32_t id, struct cursor body,
                              uint64_t record_offset)
{
    cursor_take(&body, 16); /* Skips the pid, tid and vma. */
    uint64_t start = cursor_u64(&body);
    if (id == DUMP_CODE_LOAD) {
        add_function(file, start, cursor_u64(&body), record_offset + DUMP_LOAD_BYTES);
        return;
    }
    const struct code_function *moved = code_index_find(&file->index, start);
    uint64_t new_start = cursor_u64(&body), size = cursor_u64(&body);
    if (moved)
        add_function(file, new_start, size, moved->name_offset);
}

/* Parses complete jitdump records, and returns how far to advance in the file. That can be past the
 * bytes that were read, because the machine code in a record is skipped. */
static uint64_t parse_dump_records(struct jit_file *file, struct cursor block, uint64_t file_size,
                                   uint64_t until_ns, uint64_t now_ns)
{
    for (uint64_t used = 0;;) {
        struct cursor record = cursor_from(block, used);
        uint32_t id = cursor_u32(&record), size = cursor_u32(&record);
        uint64_t time_ns = cursor_u64(&record);
        size_t needed = DUMP_PREFIX_BYTES;
        if (id == DUMP_CODE_LOAD)
            needed = DUMP_LOAD_BYTES;
        else if (id == DUMP_CODE_MOVE)
            needed = DUMP_MOVE_BYTES;
        if (record.failed || size < needed || record.left < needed - DUMP_PREFIX_BYTES ||
            file->position + used + size > file_size)
            return used;
        if (file->is_timed && time_ns > until_ns && time_ns <= now_ns) {
            file->next_ns = time_ns;
            return used;
        }
        if (needed > DUMP_PREFIX_BYTES)
            parse_dump_record(file, id, record, file->position + used);
        used += size;
    }
}

static uint64_t hash_tail(const struct jit_file *file)
{
    char tail[TAIL_BYTES];
    size_t size = MIN(file->position, sizeof tail);
    return file_read_at(file->fd, tail, size, file->position - size)
               ? map_key_of_bytes(tail, size).low
               : 0;
}

void jit_file_read(struct jit_file *file, uint64_t until_ns, uint64_t now_ns, size_t max_bytes)
{
    off_t file_size = file->fd < 0 ? -1 : lseek(file->fd, 0, SEEK_END);
    if (file_size < 0)
        return;
    if (file->position > 0 && hash_tail(file) != file->tail_hash) {
        code_index_deinit(&file->index);
        file->position = 0;
    }
    file->next_ns = 0;
    if (file->position >= (uint64_t)file_size)
        return;

    AUTO_FREE char *block = memory_resize(NULL, BLOCK_BYTES, 1);
    for (size_t total = 0; total < max_bytes && !file->next_ns; total += BLOCK_BYTES) {
        ssize_t got = pread(file->fd, block, BLOCK_BYTES, (off_t)file->position);
        struct cursor bytes = cursor_over(block, (size_t)MAX(got, 0));
        uint64_t used;
        if (file->format == JIT_PERF_MAP)
            used = parse_map_lines(file, block, bytes.left);
        else if (file->position == 0)
            used = parse_dump_header(file, bytes);
        else
            used = parse_dump_records(file, bytes, (uint64_t)file_size, until_ns, now_ns);
        if (used == 0)
            break;
        file->position += used;
    }
    file->tail_hash = hash_tail(file);
}

const struct code_function *jit_file_find(struct jit_file *file, uint64_t runtime_addr)
{
    struct code_function *function = code_index_find(&file->index, runtime_addr);
    if (function && !function->name) {
        char text[MAX_NAME_BYTES + 1];
        ssize_t got = pread(file->fd, text, MAX_NAME_BYTES, (off_t)function->name_offset);
        text[MAX(got, 0)] = '\0';
        function->name = code_name_create(text, strcspn(text, "\r\n"));
    }
    return function && function->name->text[0] ? function : NULL;
}
