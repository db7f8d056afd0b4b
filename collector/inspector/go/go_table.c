/* The table starts with a header, which points to the function names, the file names, a sorted list
 * of functions, and small "pc-value" programs. Each program maps the addresses of one function to a
 * number, such as its line or its frame size. The trees of inlined calls lie outside the table, and
 * are found through the runtime's moduledata struct.
 *
 * The layouts are those of pcHeader, moduledata, _func and inlinedCall in Go's runtime/symtab.go
 * and runtime2.go. They changed in Go 1.18 and 1.20, and each layout has its own magic number. */
#include "collector/inspector/go/go_functions.h"

#define MAGIC_1_16 0xfffffffaU
#define MAGIC_1_18 0xfffffff0U
#define MAGIC_1_20 0xfffffff1U

enum {
    PCDATA_INLINE_INDEX = 2,
    FUNCDATA_INLINE_TREE = 3,
    /* These are the positions of fields in moduledata, counted in words. */
    MODULE_TEXT = 22,
    MODULE_FUNCDATA_1_18 = 38,
    MODULE_FUNCDATA_1_20 = 40,
};

static uint64_t item_at(struct cursor array, uint64_t index, size_t item_bytes)
{
    cursor_take_array(&array, index, item_bytes);
    return cursor_uint(&array, item_bytes);
}

/* Returns the string at the offset, or NULL if it is empty or the offset is inside a string. */
static const char *string_at(struct cursor strings, uint32_t offset)
{
    if (!strings.at || (offset > 0 && item_at(strings, offset - 1, 1) != 0))
        return NULL;
    struct cursor in = cursor_from(strings, offset);
    const char *text = cursor_string(&in);
    return text[0] ? text : NULL;
}

/* Finds the runtime's moduledata by searching for its first two fields, which point to the table's
 * header and to the function names. */
static struct cursor find_module(const struct go_table *table, uint64_t header_addr,
                                 uint64_t names_addr)
{
    uint8_t start[2 * sizeof(uint64_t)];
    memcpy(start, &header_addr, table->word_bytes);
    memcpy(start + table->word_bytes, &names_addr, table->word_bytes);
    const struct elf_file *file = table->file;
    for (size_t i = file->segments.count; i > 0; i--) {
        struct cursor in = elf_file_read(file, file->segments.items[i - 1].elf_addr);
        const uint8_t *found =
            in.left ? memmem(in.at, in.left, start, (size_t)2 * table->word_bytes) : NULL;
        if (found)
            return cursor_from(in, (uint64_t)(found - in.at));
    }
    return (struct cursor){.failed = true};
}

uint64_t go_table_entry_addr(const struct go_table *table, uint64_t index)
{
    return table->text_addr + item_at(table->functions, 2 * index, table->entry_bytes);
}

static bool read_header(struct go_table *table, uint64_t header_addr)
{
    struct cursor whole = elf_file_read(table->file, header_addr), in = whole;
    table->magic = cursor_u32(&in);
    uint16_t padding = cursor_u16(&in);
    table->pc_unit = cursor_u8(&in);
    table->word_bytes = cursor_u8(&in);
    size_t word = table->word_bytes;
    if ((table->magic != MAGIC_1_16 && table->magic != MAGIC_1_18 && table->magic != MAGIC_1_20) ||
        padding != 0 || table->pc_unit == 0 || word != elf_file_word_bytes(table->file))
        return false;
    bool is_relative = table->magic != MAGIC_1_16;
    table->entry_bytes = is_relative ? sizeof(uint32_t) : word;
    table->function_count = cursor_uint(&in, word);
    table->file_count = cursor_uint(&in, word);
    table->text_addr = is_relative ? cursor_uint(&in, word) : 0;
    struct cursor *parts[] = {&table->names, &table->units, &table->files, &table->programs,
                              &table->functions};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        *parts[i] = cursor_from(whole, cursor_uint(&in, word));
    if (in.failed || table->names.failed ||
        table->function_count > table->functions.left / table->entry_bytes / 2)
        return false;

    if (is_relative) {
        struct cursor module =
            find_module(table, header_addr, header_addr + (uint64_t)(table->names.at - whole.at));
        if (table->text_addr == 0) /* Recent versions of Go leave this field of the header empty. */
            table->text_addr = item_at(module, MODULE_TEXT, word);
        table->funcdata_addr = item_at(
            module, table->magic == MAGIC_1_18 ? MODULE_FUNCDATA_1_18 : MODULE_FUNCDATA_1_20, word);
    }
    return (!is_relative || table->text_addr != 0) &&
           elf_file_is_executable(table->file, go_table_entry_addr(table, 0));
}

/* Searches for the magic number, because in a PIE the table may have no section of its own. */
static bool search_for_header(struct go_table *table)
{
    static const char magic_end[] = {'\xff', '\xff', '\xff', 0, 0};
    ARRAY_EACH (segment, table->file->segments) {
        struct cursor bytes = elf_file_read(table->file, segment->elf_addr);
        for (uint64_t at = 1; at < bytes.left; at++) {
            const uint8_t *found =
                memmem(bytes.at + at, bytes.left - at, magic_end, sizeof magic_end);
            if (!found)
                break;
            at = (uint64_t)(found - bytes.at);
            if (read_header(table, segment->elf_addr + at - 1))
                return true;
        }
    }
    return false;
}

bool go_table_read_function(const struct go_table *table, uint64_t index,
                            struct go_function *function)
{
    struct cursor in =
        cursor_from(table->functions, item_at(table->functions, 2 * index + 1, table->entry_bytes));
    *function = (struct go_function){.start_addr = go_table_entry_addr(table, index)};
    cursor_take(&in, table->entry_bytes);
    function->name = string_at(table->names, cursor_u32(&in));
    cursor_take(&in, 2 * sizeof(uint32_t)); /* Skip args and deferreturn. */
    function->frame_sizes = cursor_u32(&in);
    function->file_numbers = cursor_u32(&in);
    function->lines = cursor_u32(&in);
    uint32_t pcdata_count = cursor_u32(&in);
    function->first_file = cursor_u32(&in);
    if (table->magic == MAGIC_1_20)
        function->start_line = cursor_u32(&in);
    cursor_u8(&in); /* Skip funcID. */
    function->flags = cursor_u8(&in);
    cursor_u8(&in);
    uint8_t funcdata_count = cursor_u8(&in);
    if (table->funcdata_addr && pcdata_count > PCDATA_INLINE_INDEX &&
        funcdata_count > FUNCDATA_INLINE_TREE) {
        function->inline_indexes = (uint32_t)item_at(in, PCDATA_INLINE_INDEX, sizeof(uint32_t));
        uint64_t tree =
            item_at(in, (uint64_t)pcdata_count + FUNCDATA_INLINE_TREE, sizeof(uint32_t));
        function->inline_tree = elf_file_read(table->file, table->funcdata_addr + tree);
    }
    return function->name && !in.failed;
}

bool go_table_find_index(const struct go_table *table, uint64_t elf_addr, uint64_t *index)
{
    /* The table of functions has one extra entry, which holds the end of the last function. */
    uint64_t low = 0, high = table->function_count;
    if (elf_addr < go_table_entry_addr(table, low) || elf_addr >= go_table_entry_addr(table, high))
        return false;
    while (high - low > 1) {
        uint64_t middle = low + (high - low) / 2;
        if (go_table_entry_addr(table, middle) <= elf_addr)
            low = middle;
        else
            high = middle;
    }
    *index = low;
    return true;
}

bool go_table_find_function(const struct go_table *table, uint64_t elf_addr,
                            struct go_function *function)
{
    uint64_t index;
    return go_table_find_index(table, elf_addr, &index) &&
           go_table_read_function(table, index, function);
}

void go_table_each_file(const struct go_table *table,
                        void (*visit)(void *context, const char *directory, const char *file),
                        void *context)
{
    struct cursor files = table->files;
    for (uint64_t i = 0; i < table->file_count && !files.failed; i++)
        visit(context, NULL, cursor_string(&files));
}

/* A pc-value program is a list of pairs: a change of the value, and the length of the code for
 * which the new value holds. */
int32_t go_table_value_at(const struct go_table *table, const struct go_function *function,
                          uint32_t program, uint64_t elf_addr)
{
    struct cursor in = cursor_from(table->programs, program);
    uint32_t value = UINT32_MAX;
    for (uint64_t end_addr = function->start_addr; program != 0;) {
        uint64_t change = cursor_varint(&in);
        if (in.failed || (change == 0 && end_addr != function->start_addr))
            break;
        value += (uint32_t)zigzag_decode(change);
        end_addr += cursor_varint(&in) * table->pc_unit;
        if (elf_addr < end_addr)
            return (int32_t)value;
    }
    return -1;
}

static struct frame frame_at(const struct go_table *table, const struct go_function *function,
                             uint64_t elf_addr)
{
    struct frame frame = {.function = function->name, .start_line = function->start_line};
    int32_t file = go_table_value_at(table, function, function->file_numbers, elf_addr);
    int32_t line = go_table_value_at(table, function, function->lines, elf_addr);
    if (file >= 0 && line >= 0) {
        uint64_t index = (uint64_t)function->first_file + (uint64_t)file;
        frame.file =
            string_at(table->files, (uint32_t)item_at(table->units, index, sizeof(uint32_t)));
        frame.line = (uint32_t)line;
    }
    return frame;
}

/* If *elf_addr is in an inlined function, gives the frame that function's name and start line, and
 * changes *elf_addr to an address whose file and line are those of the call. Returns false
 * otherwise. */
static bool leave_inlined_call(const struct go_table *table, const struct go_function *function,
                               uint64_t *elf_addr, struct frame *frame)
{
    int32_t index = go_table_value_at(table, function, function->inline_indexes, *elf_addr);
    if (index < 0)
        return false;
    uint64_t record_bytes = table->magic == MAGIC_1_18 ? 20 : 16;
    uint64_t name_offset = table->magic == MAGIC_1_18 ? 12 : 4;
    struct cursor call =
        cursor_from(function->inline_tree, (uint64_t)index * record_bytes + name_offset);
    const char *name = string_at(table->names, cursor_u32(&call));
    uint64_t call_addr = function->start_addr + cursor_u32(&call);
    uint32_t start_line = table->magic == MAGIC_1_20 ? cursor_u32(&call) : 0;
    /* A call must have a higher index than its parent, or a damaged tree could loop forever. */
    if (call.failed || !name ||
        go_table_value_at(table, function, function->lines, call_addr) < 0 ||
        go_table_value_at(table, function, function->inline_indexes, call_addr) >= index)
        return false;
    *elf_addr = call_addr;
    frame->function = name;
    frame->start_line = start_line;
    return true;
}

size_t go_table_frames(const struct go_table *table, uint64_t elf_addr, struct frame *frames,
                       size_t capacity)
{
    struct go_function function;
    if (!go_table_find_function(table, elf_addr, &function))
        return 0;
    for (size_t last = 0;; last = MIN(last + 1, capacity - 1)) {
        frames[last] = frame_at(table, &function, elf_addr);
        if (!leave_inlined_call(table, &function, &elf_addr, &frames[last]))
            return last + 1;
    }
}

struct go_table *go_table_create(const struct elf_file *file)
{
    AUTO_FREE struct go_table *table = NEW(struct go_table);
    table->file = file;
    const struct elf_section *section = elf_file_section(file, ".gopclntab");
    bool found = section ? read_header(table, section->header.sh_addr)
                         : elf_file_section(file, ".go.buildinfo") && search_for_header(table);
    if (found)
        go_rules_find_switches(table);
    return found ? TAKE(table) : NULL;
}
