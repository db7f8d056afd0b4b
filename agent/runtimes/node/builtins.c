#include "agent/runtimes/node/builtins.h"

#include "shared/base/cursor.h"

#define MIN_BUILTINS_BYTES (512 * KIB)
#define MAX_BUILTINS_BYTES (16 * MIB)
#define MAX_FUNCTIONS (4 * MIB)

enum {
    ENTRIES_IN_READ = 2048,
    ROOT_BIAS = 128, /* Generated code has the isolate's address plus this in r13. */
    MAX_ENTRY_BYTES = 128,
    CODE_BYTES_IN_READ = 16384,
    OVERLAP_BYTES = 2 * MAX_ENTRY_BYTES,
};

/* The header of .eh_frame_hdr, and an entry of its table, in the encoding that all linkers use. */
struct frame_index {
    uint8_t version, encodings[3];
    int32_t frames;
    uint32_t count;
};

struct frame_index_entry {
    int32_t function, description;
};

static const Elf64_Phdr *find_code_segment(const struct image *image, uint64_t elf_addr)
{
    ARRAY_EACH (segment, image->headers.segments)
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X &&
            elf_addr - segment->p_vaddr < segment->p_filesz)
            return segment;
    return NULL;
}

/* Returns the displacement of an operand that is relative to r13, as an offset in the isolate. The
 * cursor is at the ModR/M byte, which must name this register. */
static uint32_t read_isolate_offset(struct cursor *code, unsigned other_register)
{
    uint8_t operands = cursor_u8(code) ^ (other_register << 3 | 5);
    if (operands != 0x40 && operands != 0x80)
        cursor_fail(code);
    return ROOT_BIAS + (operands == 0x40 ? (uint32_t)(int8_t)cursor_u8(code) : cursor_u32(code));
}

/* Moves the cursor past the next place that has these bytes, or fails it. */
static void skip_past(struct cursor *code, const char *bytes)
{
    const uint8_t *found = code->left ? memmem(code->at, code->left, bytes, strlen(bytes)) : NULL;
    cursor_take(code, found ? (size_t)(found - code->at) + strlen(bytes) : UINT64_MAX);
}

/* JSEntry saves the registers, sets r13 and pushes the exit frame's pointer. After it has saved the
 * context, it loads the pointer of the outermost entry frame. */
static bool read_entry(struct cursor code, struct node_layout *layout)
{
    skip_past(&code, "\x55\x48\x89\xe5\x6a\x02\x48\x83\xec\x08\x41\x54\x41\x55\x41\x56\x41\x57\x53"
                     "\x4c\x8b\xef\x41\xff");
    code = cursor_split(&code, MAX_ENTRY_BYTES);
    layout->exit_fp = read_isolate_offset(&code, 6);
    skip_past(&code, "\x4c\x89\x55\xf0\x49\x8b");
    layout->outermost_entry_fp = read_isolate_offset(&code, 0);
    return !code.failed;
}

/* A call of a C function starts with lea x(%rip),%r10; mov %r10,pc(%r13); mov %rbp,fp(%r13). */
static bool read_c_call(struct cursor code, struct node_layout *layout)
{
    for (skip_past(&code, "\x4c\x8d\x15"); !code.failed; skip_past(&code, "\x4c\x8d\x15")) {
        struct cursor rest = code;
        bool is_before_call = cursor_u32(&rest) == 0;
        size_t left = rest.left;
        if (cursor_u16(&rest) != 0x894d)
            continue;
        layout->c_caller_pc = read_isolate_offset(&rest, 2);
        if (cursor_u16(&rest) != 0x8949)
            continue;
        layout->c_caller_fp = read_isolate_offset(&rest, 5);
        layout->c_caller_pc_lead = is_before_call ? (uint32_t)(left - rest.left) : 0;
        if (!rest.failed)
            return true;
    }
    return false;
}

/* Offers the builtins to a reader in overlapping parts, until it finds what it looks for. */
static bool search_code(const struct image *image,
                        bool (*read)(struct cursor code, struct node_layout *layout),
                        struct node_layout *layout)
{
    uint8_t code[CODE_BYTES_IN_READ];
    for (uint64_t done = 0; done < layout->builtins_bytes; done += sizeof code - OVERLAP_BYTES) {
        size_t size = MIN(layout->builtins_bytes - done, sizeof code);
        if (!image_read(image, layout->builtins_elf_addr + done, code, size))
            return false;
        if (read(cursor_over(code, size), layout))
            return true;
    }
    return false;
}

/* Tries the code between one function and the start of the next. */
static bool read_gap(const struct image *image, uint64_t index_addr,
                     struct frame_index_entry before, uint64_t end, struct node_layout *layout)
{
    struct {
        uint32_t size, common_part, function, function_bytes;
    } description;
    if (!image_read(image, index_addr + before.description, &description, sizeof description))
        return false;
    uint64_t start = index_addr + before.function + description.function_bytes;
    const Elf64_Phdr *segment = find_code_segment(image, start);
    if (!segment || end - start < MIN_BUILTINS_BYTES || end - start > MAX_BUILTINS_BYTES)
        return false;
    layout->text_elf_addr = segment->p_vaddr;
    layout->text_bytes = segment->p_filesz;
    layout->builtins_elf_addr = start;
    layout->builtins_bytes = end - start;
    return search_code(image, read_entry, layout) && search_code(image, read_c_call, layout);
}

/* The builtins are the only large stretch of code that has no unwinding tables. */
static bool search_index(const struct image *image, uint64_t index_addr, struct node_layout *layout)
{
    struct frame_index index;
    if (!image_read(image, index_addr, &index, sizeof index) ||
        memcmp(&index, "\x01\x1b\x03\x3b", 4) != 0 || index.count > MAX_FUNCTIONS)
        return false;
    struct frame_index_entry entries[ENTRIES_IN_READ], before = {0};
    int64_t widest = 0;
    for (size_t first = 0; first + 1 < index.count; first += ENTRIES_IN_READ - 1) {
        size_t count = MIN(index.count - first, ENTRIES_IN_READ);
        if (!image_read(image, index_addr + sizeof index + first * sizeof *entries, entries,
                        count * sizeof *entries))
            return false;
        for (size_t i = 0; i + 1 < count; i++) {
            int64_t width = (int64_t)entries[i + 1].function - entries[i].function;
            if (width > widest &&
                find_code_segment(image, index_addr + entries[i].function) ==
                    find_code_segment(image, index_addr + entries[i + 1].function)) {
                widest = width;
                before = entries[i];
            }
        }
    }
    return read_gap(image, index_addr, before, index_addr + before.function + widest, layout);
}

bool node_find_builtins(const struct image *image, struct node_layout *layout)
{
    ARRAY_EACH (segment, image->headers.segments)
        if (segment->p_type == PT_GNU_EH_FRAME)
            return search_index(image, segment->p_vaddr, layout);
    return false;
}
