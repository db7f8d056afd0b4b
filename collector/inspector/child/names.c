/* The function that holds the code is named by its symbol, so that its name stays when DWARF
 * arrives. DWARF adds the inlined calls, files and lines, and names what has no symbol. */
#include "collector/inspector/child/names.h"

#include "collector/inspector/code/trampolines.h"
#include "collector/inspector/dwarf/dwarf_name.h"
#include "collector/inspector/protocol.h"
#include "collector/inspector/symbols/demangle.h"
#include "shared/base/map.h"
#include "shared/wire/wire.h"

struct answer {
    struct image *image;
    struct buffer strings, frames;
    uint64_t string_count;
    /* Where a string came from to its number, so that each is demangled and sent once. A function
     * takes two numbers: its name, then its symbol. */
    struct map functions, files;
};

static uint64_t end_string(struct answer *answer, size_t start)
{
    answer->strings.size = MIN(answer->strings.size, start + WIRE_MAX_STRING_BYTES);
    buffer_append_byte(&answer->strings, 0);
    return ++answer->string_count;
}

static void add_symbol_string(struct answer *answer, const char *text, size_t length,
                              const char *suffix)
{
    size_t start = answer->strings.size;
    buffer_append(&answer->strings, text, strnlen(text, length));
    buffer_append_string(&answer->strings, suffix);
    end_string(answer, start);
}

static uint64_t function_of_symbol(struct answer *answer, const struct symbol *symbol)
{
    uint64_t *number = map_slot(&answer->functions, MAP_KEY((uintptr_t)symbol, 0));
    if (*number == 0) {
        const char *suffix = symbol->is_plt_stub ? "@plt" : "";
        size_t start = answer->strings.size;
        if (symbol->is_verbatim)
            buffer_append(&answer->strings, symbol->name,
                          strnlen(symbol->name, symbol->name_length));
        else
            demangle_append(&answer->strings, symbol->name, symbol->name_length);
        buffer_append_string(&answer->strings, suffix);
        *number = end_string(answer, start);
        add_symbol_string(answer, symbol->name, symbol->name_length, suffix);
    }
    return *number;
}

static uint64_t function_of_frame(struct answer *answer, struct source_frame *frame)
{
    if (!frame->has_function)
        return 0;
    struct dwarf_name name = dwarf_name_of(&frame->function);
    if (!name.symbol)
        return 0;
    /* A mangled name says it all, and is shared between units. A bare one depends on its scope. */
    const void *origin = demangle_is_mangled(name.symbol) ? name.symbol : name.declaration.addr;
    uint64_t *number = map_slot(&answer->functions, MAP_KEY((uintptr_t)origin, 0));
    if (*number == 0) {
        size_t start = answer->strings.size;
        dwarf_name_append(&answer->strings, image_dwarf(answer->image), &name);
        *number = end_string(answer, start);
        add_symbol_string(answer, name.symbol, strlen(name.symbol), "");
    }
    return *number;
}

static uint64_t file_of_frame(struct answer *answer, const struct source_frame *frame)
{
    if (!frame->file)
        return 0;
    uint64_t *number = map_slot(&answer->files, MAP_KEY((uintptr_t)frame->file, 0));
    if (*number == 0) {
        size_t start = answer->strings.size;
        /* Reproducible builds have a relative directory, which their files already start with. */
        if (frame->file[0] != '/' && frame->directory && frame->directory[0] == '/')
            buffer_printf(&answer->strings, "%s/", frame->directory);
        buffer_append_string(&answer->strings, frame->file);
        *number = end_string(answer, start);
    }
    return *number;
}

static void add_frame(struct answer *answer, uint64_t function, const struct source_frame *frame,
                      uint64_t start)
{
    buffer_append_varint(&answer->frames, function);
    buffer_append_varint(&answer->frames, function ? function + 1 : 0);
    buffer_append_varint(&answer->frames, file_of_frame(answer, frame));
    buffer_append_varint(&answer->frames, frame->line);
    buffer_append_varint(&answer->frames, start);
}

static uint64_t nameless_start(struct image *image, uint64_t elf_addr, uint64_t offset)
{
    uint64_t function_addr;
    if (!image_cfi_at(image, elf_addr, &function_addr))
        return offset;
    uint64_t start = image_to_offset(image, function_addr);
    return start == SITE_NO_OFFSET ? offset : start;
}

static uint64_t function_of_go_name(struct answer *answer, const char *name)
{
    uint64_t *number = map_slot(&answer->functions, MAP_KEY((uintptr_t)name, 0));
    if (*number == 0) {
        *number = answer->string_count + 1;
        add_symbol_string(answer, name, strlen(name), "");
        add_symbol_string(answer, name, strlen(name), "");
    }
    return *number;
}

/* Go's table outranks its symbols and DWARF, so that names are the same stripped or not. */
static bool name_in_go(struct answer *answer, uint64_t elf_addr)
{
    const struct go_table *table = image_go_table(answer->image);
    struct go_frame frames[PROTOCOL_MAX_FRAMES];
    size_t count = table ? go_table_frames(table, elf_addr, frames, COUNT_OF(frames)) : 0;
    /* The table also spans C code that Go's linker has placed, but has no lines for that. */
    if (count == 0 || !frames[0].file)
        return false;
    buffer_append_varint(&answer->frames, count);
    for (size_t i = 0; i < count; i++)
        add_frame(answer, function_of_go_name(answer, frames[i].function),
                  &(struct source_frame){.file = frames[i].file, .line = frames[i].line}, 0);
    return true;
}

static void name_location(struct answer *answer, uint64_t offset, bool is_return)
{
    struct image *image = answer->image;
    struct source_frame frames[PROTOCOL_MAX_FRAMES];
    frames[0] = (struct source_frame){0};
    uint64_t elf_addr;
    if (!image_to_addr(image, offset - is_return, &elf_addr)) {
        buffer_append_varint(&answer->frames, 1);
        add_frame(answer, 0, &frames[0], offset);
        return;
    }
    if (is_return && trampolines_start_at(image_main_file(image), elf_addr + 1))
        elf_addr++;
    if (name_in_go(answer, elf_addr))
        return;
    struct dwarf_index *dwarf = image_dwarf(image);
    size_t count = dwarf ? dwarf_index_find(dwarf, elf_addr, frames, COUNT_OF(frames)) : 0;
    size_t outer = count ? count - 1 : 0;

    /* An inlined call whose name cannot be read would only be noise. */
    uint64_t functions[PROTOCOL_MAX_FRAMES];
    size_t named_count = 0;
    for (size_t i = 0; i < outer; i++) {
        functions[i] = function_of_frame(answer, &frames[i]);
        named_count += functions[i] != 0;
    }
    buffer_append_varint(&answer->frames, named_count + 1);
    for (size_t i = 0; i < outer; i++)
        if (functions[i])
            add_frame(answer, functions[i], &frames[i], 0);

    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    uint64_t function =
        symbol ? function_of_symbol(answer, symbol) : function_of_frame(answer, &frames[outer]);
    add_frame(answer, function, &frames[outer],
              function ? 0 : nameless_start(image, elf_addr, offset));
}

void names_answer(struct image *image, struct cursor offsets, struct buffer *reply)
{
    struct answer answer = {.image = image};
    image_seek_companion(image);
    while (offsets.left > 0) {
        uint64_t offset = cursor_varint(&offsets);
        name_location(&answer, offset, cursor_u8(&offsets));
    }
    buffer_append_varint(reply, answer.string_count);
    buffer_append(reply, answer.strings.data, answer.strings.size);
    buffer_append(reply, answer.frames.data, answer.frames.size);
    buffer_deinit(&answer.strings);
    buffer_deinit(&answer.frames);
    map_deinit(&answer.functions);
    map_deinit(&answer.files);
}
