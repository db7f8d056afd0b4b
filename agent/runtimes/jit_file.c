/* Perf maps are specified in the Linux source, in tools/perf/Documentation/jit-interface.txt. */
#include "agent/runtimes/jit_file.h"

#include <ctype.h>
#include <unistd.h>

#include "shared/base/cursor.h"
#include "shared/base/files.h"

enum {
    BLOCK_BYTES = 64 << 10,
    TAIL_BYTES = 128,
    MAX_FUNCTIONS = 1 << 19,
    MAX_CACHED_NAME_BYTES = 4 << 20,
    MAX_OVERWRITTEN_JUMP_BYTES = 16,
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

static void add_function(struct jit_file *file, uint64_t start, uint64_t size, uint64_t name_offset,
                         uint64_t loaded_ns)
{
    struct code_function function = {start, start + size, name_offset, .loaded_ns = loaded_ns};
    code_index_add(&file->index, &function, MAX_FUNCTIONS);
}

static bool read_hex(char **at, uint64_t *value)
{
    char *start = *at + strspn(*at, " \t");
    *value = strtoull(start, at, 16);
    return isxdigit((unsigned char)*start) && isblank((unsigned char)**at);
}

/* Ruby's YJIT writes a block of code over the jumps at the end of the block before it. The rest of
 * that block stays in use, so it must not be replaced. */
static void shorten_last_function(struct jit_file *file, uint64_t start, uint64_t size)
{
    struct code_function *last = code_index_find(&file->index, file->last_start);
    if (last && last->start < start && start < last->end &&
        last->end - start <= MIN(size, MAX_OVERWRITTEN_JUMP_BYTES))
        last->end = start;
    file->last_start = start;
}

/* Parses a perf map's lines, "START SIZE NAME", and returns the number of bytes consumed. An
 * unfinished line is left for the next read, unless it fills the whole buffer. */
static size_t parse_map_lines(struct jit_file *file, char *block, size_t size)
{
    char *line = block;
    for (char *end; (end = memchr(line, '\n', size - (size_t)(line - block))); line = end + 1) {
        *end = '\0';
        uint64_t start, length;
        if (!read_hex(&line, &start) || !read_hex(&line, &length))
            continue;
        shorten_last_function(file, start, length);
        add_function(file, start, length,
                     file->position + (size_t)(line - block) + strspn(line, " \t"), 0);
    }
    return line == block && size == BLOCK_BYTES ? size : (size_t)(line - block);
}

static void parse_dump_record(struct jit_file *file, uint32_t id, struct cursor body,
                              uint64_t record_offset, uint64_t time_ns)
{
    if (id != JITDUMP_CODE_MOVE && !file->description_offset)
        file->description_offset = record_offset;
    cursor_take(&body, 16); /* Skips the pid, tid and vma. */
    uint64_t start = cursor_u64(&body);
    if (id == JITDUMP_CODE_LOAD) {
        add_function(file, start, cursor_u64(&body), file->description_offset, time_ns);
        file->description_offset = 0;
    } else if (id == JITDUMP_CODE_MOVE) {
        const struct code_function *moved = code_index_find(&file->index, start);
        uint64_t new_start = cursor_u64(&body), size = cursor_u64(&body);
        if (moved)
            add_function(file, new_start, size, moved->name_offset, time_ns);
    }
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
        size_t needed = JITDUMP_PREFIX_BYTES;
        if (id == JITDUMP_CODE_LOAD)
            needed = JITDUMP_LOAD_BYTES;
        else if (id == JITDUMP_CODE_MOVE)
            needed = JITDUMP_MOVE_BYTES;
        if (record.failed || size < needed || record.left < needed - JITDUMP_PREFIX_BYTES ||
            file->position + used + size > file_size)
            return used;
        if (!file->header.is_timed || time_ns > now_ns)
            time_ns = 0;
        if (time_ns > until_ns) {
            file->next_ns = time_ns;
            return used;
        }
        parse_dump_record(file, id, record, file->position + used, time_ns);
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
        file->position = file->description_offset = 0;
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
            used = jitdump_parse_header(bytes, &file->header);
        else
            used = parse_dump_records(file, bytes, (uint64_t)file_size, until_ns, now_ns);
        if (used == 0)
            break;
        file->position += used;
    }
    file->tail_hash = hash_tail(file);
}

static struct code_name *read_name(const struct jit_file *file, uint64_t offset)
{
    if (file->format == JIT_DUMP)
        return jitdump_read_function(file->fd, &file->header, offset);
    char text[CODE_MAX_NAME_BYTES + 1];
    ssize_t got = pread(file->fd, text, CODE_MAX_NAME_BYTES, (off_t)offset);
    text[MAX(got, 0)] = '\0';
    return code_name_create(text, strcspn(text, "\r\n"));
}

bool jit_file_find(struct jit_file *file, uint64_t runtime_addr, bool is_return, uint64_t time_ns,
                   struct jit_code *code)
{
    struct code_function *function = code_index_find(&file->index, runtime_addr);
    if (!function || function->loaded_ns > time_ns)
        return false;
    if (!function->name) {
        if (file->name_bytes > MAX_CACHED_NAME_BYTES) {
            code_index_free_names(&file->index);
            file->name_bytes = 0;
        }
        function->name = read_name(file, function->name_offset);
        file->name_bytes += code_name_bytes(function->name);
    }
    const struct code_name *name = function->name;
    *code = (struct jit_code){function->start, function->end, name->hash, name->text, ""};
    const struct code_details *details = name->details;
    if (!details)
        return name->text[0];

    code->elf_machine = file->header.elf_machine;
    code->eh_frame = cursor_over(details->eh_frame.data, details->eh_frame.size);
    uint64_t offset = runtime_addr - function->start;
    size_t count = ARRAY_COUNT_THROUGH(details->lines, offset - (is_return && offset > 0));
    if (count > 0) {
        code->file = (const char *)details->files.data + details->lines.items[count - 1].file;
        code->line = details->lines.items[count - 1].line;
        code->hash ^= map_key_of_string(code->file).high + code->line;
    }
    return name->text[0];
}
