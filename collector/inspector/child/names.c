/* The outermost frame of a location is named by the symbol table, so that its name does not change
 * when DWARF arrives later. DWARF adds the inlined calls, files and lines, and names the functions
 * that have no symbol, and the Fortran procedures whose symbols lack their names or scopes. */
#include "collector/inspector/child/names.h"

#include "collector/inspector/code/trampolines.h"
#include "collector/inspector/go/go_functions.h"
#include "collector/inspector/protocol.h"
#include "collector/inspector/symbols/demangle.h"
#include "shared/base/map.h"
#include "shared/wire/wire.h"

struct name_writer {
    struct image *image;
    struct buffer strings, frames;
    uint64_t string_count;
    /* These map the address of a name in the child's memory to the number of its string in the
     * response, so that each name is demangled and sent only once. A function takes two consecutive
     * numbers: its demangled name, and then its raw symbol. */
    struct map functions, files;
};

static uint64_t end_string(struct name_writer *writer, size_t start, const char *suffix)
{
    buffer_append_string(&writer->strings, suffix);
    writer->strings.size = MIN(writer->strings.size, start + WIRE_MAX_STRING_BYTES);
    buffer_append_byte(&writer->strings, 0);
    return ++writer->string_count;
}

/* Appends a symbol to the response's strings without demangling it. Returns the string's number. */
static uint64_t add_raw_name(struct name_writer *writer, const char *text, size_t length,
                             const char *suffix)
{
    size_t start = writer->strings.size;
    buffer_append(&writer->strings, text, strnlen(text, length));
    return end_string(writer, start, suffix);
}

/* Returns whether DWARF has a better name for a function than its symbol. gfortran calls the main
 * program MAIN__, and leaves out the host of a contained procedure. */
static bool has_better_name(const struct symbol *symbol, Dwarf_Die *function,
                            struct dwarf_name *name)
{
    if (!function->addr || symbol->is_plt_stub || !dwarf_is_fortran(function))
        return false;
    *name = dwarf_name_of(function);
    /* A name with a dot, such as MAIN__._omp_fn.0, is one that the compiler has made up. */
    return name->symbol && !strchr(name->symbol, '.');
}

/* `function` is the DIE of the function at the symbol's address, or all zeroes. */
static uint64_t function_of_symbol(struct name_writer *writer, const struct symbol *symbol,
                                   Dwarf_Die *function)
{
    uint64_t *number = map_slot(&writer->functions, MAP_KEY((uintptr_t)symbol, !function->addr));
    if (*number == 0) {
        const char *suffix = symbol->is_plt_stub ? "@plt" : "";
        size_t start = writer->strings.size;
        struct dwarf_name name;
        if (has_better_name(symbol, function, &name))
            dwarf_name_append(&writer->strings, image_dwarf(writer->image), &name);
        else if (symbol->is_verbatim)
            buffer_append(&writer->strings, symbol->name,
                          strnlen(symbol->name, symbol->name_length));
        else
            demangle_append(&writer->strings, symbol->name, symbol->name_length, symbol->mangling);
        *number = end_string(writer, start, suffix);
        add_raw_name(writer, symbol->name, symbol->name_length, suffix);
    }
    return *number;
}

static uint64_t function_of_frame(struct name_writer *writer, struct source_frame *frame)
{
    if (!frame->function.addr)
        return 0;
    struct dwarf_name name = dwarf_name_of(&frame->function);
    if (!name.symbol)
        return 0;
    /* `origin` is the function's key in writer->functions. A mangled name is unique, but a plain
     * name may occur in many scopes, so then the address of the declaration is the key. */
    const void *origin = demangle_is_mangled(name.symbol) ? name.symbol : name.declaration.addr;
    uint64_t *number = map_slot(&writer->functions, MAP_KEY((uintptr_t)origin, 0));
    if (*number == 0) {
        size_t start = writer->strings.size;
        dwarf_name_append(&writer->strings, image_dwarf(writer->image), &name);
        *number = end_string(writer, start, "");
        add_raw_name(writer, name.symbol, strlen(name.symbol), "");
    }
    return *number;
}

static uint64_t file_of_frame(struct name_writer *writer, const struct source_frame *frame)
{
    if (!frame->file)
        return 0;
    uint64_t *number = map_slot(&writer->files, MAP_KEY((uintptr_t)frame->file, 0));
    if (*number == 0) {
        size_t start = writer->strings.size;
        source_path_append(&writer->strings, frame->directory, frame->file);
        *number = end_string(writer, start, "");
    }
    return *number;
}

static void add_frame(struct name_writer *writer, uint64_t function,
                      const struct source_frame *frame, uint64_t start)
{
    buffer_append_varint(&writer->frames, function);
    buffer_append_varint(&writer->frames, function ? function + 1 : 0);
    buffer_append_varint(&writer->frames, file_of_frame(writer, frame));
    buffer_append_varint(&writer->frames, frame->line);
    buffer_append_varint(&writer->frames, start);
    buffer_append_varint(&writer->frames, frame->start_line);
}

/* Returns whether a return address is the one that the unwinder gives a caller when it knows the
 * function but not the call. Go itself makes up such an address for the root of each goroutine. */
static bool is_unknown_call(const struct go_table *table, uint64_t call_addr)
{
    struct go_function function;
    return go_table_find_function(table, call_addr, &function) &&
           function.start_addr == call_addr && strcmp(function.name, "runtime.goexit") != 0;
}

/* Writes the frames of an address in Go code, or returns false for other code. Go's own table is
 * preferred to symbols and DWARF, so that a stripped program gets the same names. */
static bool name_in_go(struct name_writer *writer, uint64_t elf_addr, bool is_return)
{
    const struct go_table *table = image_go_table(writer->image);
    struct frame frames[PROTOCOL_MAX_FRAMES];
    size_t count = table ? go_table_frames(table, elf_addr, frames, COUNT_OF(frames)) : 0;
    /* Go's table also covers C code that is linked in, but has no lines for it. */
    if (count == 0 || !frames[0].file)
        return false;
    if (is_return && is_unknown_call(table, elf_addr))
        frames[0].line = 0;
    buffer_append_varint(&writer->frames, count);
    for (const struct frame *frame = frames; frame < frames + count; frame++) {
        uint64_t *number = map_slot(&writer->functions, MAP_KEY((uintptr_t)frame->function, 0));
        if (*number == 0) {
            *number = add_raw_name(writer, frame->function, strlen(frame->function), "");
            add_raw_name(writer, frame->function, strlen(frame->function), "");
        }
        struct source_frame source = {
            .file = frame->file, .line = frame->line, .start_line = frame->start_line};
        add_frame(writer, *number, &source, 0);
    }
    return true;
}

static uint64_t find_function_end(void *image, uint64_t elf_addr)
{
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    return symbol && symbol->size > 0 ? symbol->start + symbol->size : 0;
}

static void name_location(struct name_writer *writer, uint64_t offset, bool is_return)
{
    struct image *image = writer->image;
    struct source_frame frames[PROTOCOL_MAX_FRAMES];
    frames[0] = (struct source_frame){0};
    uint64_t elf_addr;
    if (!image_to_addr(image, offset - is_return, &elf_addr)) {
        buffer_append_varint(&writer->frames, 1);
        add_frame(writer, 0, &frames[0], offset);
        return;
    }
    if (is_return && trampolines_start_at(image_main_file(image), elf_addr + 1))
        elf_addr++;
    if (name_in_go(writer, elf_addr, is_return))
        return;
    struct dwarf_index *dwarf = image_dwarf(image);
    struct function_ends ends = {find_function_end, image};
    size_t count = dwarf ? dwarf_index_find(dwarf, elf_addr, &ends, frames, COUNT_OF(frames)) : 0;
    size_t outer = count ? count - 1 : 0;

    /* Inlined calls whose names cannot be read are left out. */
    uint64_t functions[PROTOCOL_MAX_FRAMES];
    size_t named_count = 0;
    for (size_t i = 0; i < outer; i++) {
        functions[i] = function_of_frame(writer, &frames[i]);
        named_count += functions[i] != 0;
    }
    buffer_append_varint(&writer->frames, named_count + 1);
    for (size_t i = 0; i < outer; i++)
        if (functions[i])
            add_frame(writer, functions[i], &frames[i], 0);

    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    uint64_t function = symbol ? function_of_symbol(writer, symbol, &frames[outer].function)
                               : function_of_frame(writer, &frames[outer]);
    /* A frame without a name is identified by the start of its function, if that is known. */
    uint64_t start = function ? 0 : SITE_NO_OFFSET;
    uint64_t function_addr = function ? elf_addr : image_function_start(image, elf_addr);
    if (function_addr != elf_addr)
        start = image_to_offset(image, function_addr);
    add_frame(writer, function, &frames[outer], start == SITE_NO_OFFSET ? offset : start);
}

void names_write(struct buffer *out, struct image *image, const struct location *locations,
                 size_t count)
{
    struct name_writer writer = {.image = image};
    image_retry_dwz(image);
    for (size_t i = 0; i < count; i++)
        name_location(&writer, locations[i].offset, locations[i].is_return);
    buffer_append_varint(out, writer.string_count);
    buffer_append(out, writer.strings.data, writer.strings.size);
    buffer_append(out, writer.frames.data, writer.frames.size);
    buffer_deinit(&writer.strings);
    buffer_deinit(&writer.frames);
    map_deinit(&writer.functions);
    map_deinit(&writer.files);
}
