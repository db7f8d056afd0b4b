/* Capstone writes the instructions of both architectures.
 *
 * x86 instructions vary in length, so after one wrong length all that follows would be wrong. Zydis
 * therefore gives each length, because Capstone 4 does not know much of AVX-512, and it writes the
 * instructions that Capstone does not know. After bytes that are no instruction, decoding resumes
 * only where one is known to start: at a sampled address, or at the target of a jump. */
#include "collector/inspector/child/disassembly.h"

#include <capstone.h>
#include <inttypes.h>

#include "collector/inspector/child/function_code.h"
#include "collector/inspector/code/effects.h"
#include "collector/inspector/code/extent.h"
#include "collector/inspector/code/instructions.h"
#include "collector/inspector/go/go_functions.h"
#include "collector/inspector/protocol.h"

#define MAX_CODE_BYTES MIB
#define MAX_PARTS 2048

struct disassembler {
    struct image *image;
    const struct elf_file *file;
    csh capstone;
    cs_insn *decoded;
    ARRAY(struct range) parts;
    uint64_t code_bytes;
    struct map sampled, targets; /* Both are sets of ELF addresses at which instructions start. */
};

static void disassembler_deinit(struct disassembler *self)
{
    if (self->decoded)
        cs_free(self->decoded, 1);
    cs_close(&self->capstone);
    ARRAY_FREE(self->parts);
    map_deinit(&self->sampled);
    map_deinit(&self->targets);
}

static struct range go_bounds(const struct go_table *table, uint64_t elf_addr)
{
    uint64_t index;
    if (!table || !go_table_find_index(table, elf_addr, &index))
        return (struct range){0};
    return (struct range){go_table_entry_addr(table, index), go_table_entry_addr(table, index + 1)};
}

static struct range function_bounds(struct image *image, uint64_t elf_addr)
{
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    if (symbol && symbol->size > 0)
        return (struct range){symbol->start, symbol->start + symbol->size};
    uint64_t start_addr;
    const struct cfi *cfi = image_cfi_at(image, elf_addr, &start_addr);
    if (cfi)
        return *ranges_find(&cfi->functions, elf_addr);
    struct range bounds = go_bounds(image_go_table(image), elf_addr);
    if (bounds.end > elf_addr)
        return bounds;
    start_addr = symbol ? symbol->start : image_function_start(image, elf_addr);
    uint64_t end_addr = extent_find_end(image_main_file(image), start_addr);
    return (struct range){start_addr, MAX(end_addr, elf_addr + 1)};
}

/* Adds the part of a function at this address. Returns false if it is known or does not fit. */
static bool add_part(struct disassembler *self, uint64_t elf_addr)
{
    ARRAY_EACH (part, self->parts)
        if (part->start <= elf_addr && elf_addr < part->end)
            return false;
    if (self->parts.count == MAX_PARTS || !elf_file_is_executable(self->file, elf_addr))
        return false;
    struct range part = function_bounds(self->image, elf_addr);
    uint64_t bytes = MIN(part.end - part.start, elf_file_read(self->file, part.start).left);
    if (bytes == 0 || bytes > MAX_CODE_BYTES - self->code_bytes)
        return false;
    self->code_bytes += bytes;
    ARRAY_PUSH(self->parts, (struct range){part.start, part.start + bytes});
    return true;
}

static void add_function(struct disassembler *self, struct location location)
{
    uint64_t offset = location.offset - location.is_return, elf_addr;
    if (!image_to_addr(self->image, offset, &elf_addr))
        return;
    /* Go makes up a return address one byte into a function, which starts no instruction. */
    if (!location.is_return ||
        instructions_follow_call(self->file, elf_addr + 1, &(uint64_t){0}) == TRISTATE_YES)
        map_put(&self->sampled, MAP_KEY(0, elf_addr + location.is_return), true);
    if (!add_part(self, elf_addr))
        return;
    struct function_code code = function_code_find(self->image, offset);
    for (size_t i = 1; i < code.part_count; i++)
        if (image_to_addr(self->image, code.parts[i].offset, &elf_addr))
            add_part(self, elf_addr);
}

/* Appends Capstone's text, unless it knows no instruction of this size there. */
static bool append_text(struct disassembler *self, uint64_t elf_addr, size_t size,
                        struct buffer *text)
{
    const uint8_t *bytes = elf_file_read(self->file, elf_addr).at;
    if (!cs_disasm_iter(self->capstone, &bytes, &size, &elf_addr, self->decoded) || size != 0)
        return false;
    const char *operands = self->decoded->op_str;
    buffer_printf(text, "%s%s%s", self->decoded->mnemonic, *operands ? " " : "", operands);
    return true;
}

/* These two append the text of an instruction and return its size, or 0 if there is none. */
static size_t decode_x86(struct disassembler *self, uint64_t elf_addr, struct buffer *text)
{
    struct x86_instruction instruction;
    if (!x86_decode(self->file, elf_addr, &instruction))
        return 0;
    /* Capstone 4 gets the operands of some EVEX instructions wrong. */
    if (instruction.head.encoding != ZYDIS_INSTRUCTION_ENCODING_EVEX &&
        append_text(self, elf_addr, instruction.head.length, text))
        return instruction.head.length;
    ZydisFormatter formatter;
    ZydisFormatterInit(&formatter, ZYDIS_FORMATTER_STYLE_ATT);
    ZydisFormatterSetProperty(&formatter, ZYDIS_FORMATTER_PROP_HEX_UPPERCASE, false);
    ZydisFormatterSetProperty(&formatter, ZYDIS_FORMATTER_PROP_ADDR_PADDING_ABSOLUTE, 0);
    char formatted[256] = "";
    ZydisFormatterFormatInstruction(&formatter, &instruction.head, instruction.operands,
                                    instruction.head.operand_count_visible, formatted,
                                    sizeof formatted, elf_addr, NULL);
    buffer_append_string(text, formatted);
    return instruction.head.length;
}

static size_t decode_arm64(struct disassembler *self, uint64_t elf_addr, struct buffer *text)
{
    struct cursor code = elf_file_read(self->file, elf_addr);
    uint32_t word = cursor_u32(&code);
    if (code.failed || elf_addr % ARM64_INSTRUCTION_BYTES != 0)
        return 0;
    if (!append_text(self, elf_addr, ARM64_INSTRUCTION_BYTES, text))
        buffer_printf(text, ".inst 0x%08" PRIx32, word);
    return ARM64_INSTRUCTION_BYTES;
}

static bool spans_sampled_address(const struct disassembler *self, uint64_t elf_addr, size_t size)
{
    for (size_t i = 1; i < size; i++)
        if (map_get(&self->sampled, MAP_KEY(0, elf_addr + i)))
            return true;
    return false;
}

static uint64_t next_known_start(const struct disassembler *self, uint64_t elf_addr, uint64_t end)
{
    do
        elf_addr++;
    while (elf_addr < end && !map_get(&self->sampled, MAP_KEY(0, elf_addr)) &&
           !map_get(&self->targets, MAP_KEY(0, elf_addr)));
    return elf_addr;
}

/* Returns the offset that a direct jump or call goes to, or SITE_NO_OFFSET. */
static uint64_t note_target(struct disassembler *self, uint64_t elf_addr)
{
    struct effects effects = effects_at(self->file, elf_addr);
    if ((effects.flow != FLOW_BRANCH && effects.flow != FLOW_JUMP && effects.flow != FLOW_CALL) ||
        !effects.target_addr)
        return SITE_NO_OFFSET;
    map_put(&self->targets, MAP_KEY(0, effects.target_addr), true);
    return image_to_offset(self->image, effects.target_addr);
}

static void write_part(struct disassembler *self, struct range part, struct buffer *out)
{
    bool is_arm64 = self->file->arch == &arch_arm64;
    SCOPED_BUFFER text = {0};
    for (uint64_t at = part.start; at < part.end;) {
        text.size = 0;
        uint64_t size = (is_arm64 ? decode_arm64 : decode_x86)(self, at, &text);
        uint64_t target_offset = SITE_NO_OFFSET;
        /* A sample within an x86 instruction shows that these bytes are not what ran. */
        if (size > 0 && (is_arm64 || !spans_sampled_address(self, at, size))) {
            target_offset = note_target(self, at);
        } else {
            size = next_known_start(self, at, part.end) - at;
            text.size = 0;
            buffer_printf(&text, "(%" PRIu64 " %s not decoded)", size, size > 1 ? "bytes" : "byte");
        }
        buffer_append_varint(out, image_to_offset(self->image, at));
        buffer_append_varint(out, at);
        buffer_append_varint(out, size);
        buffer_append_varint(out, target_offset);
        protocol_write_text(out, buffer_string(&text));
        at += size;
    }
}

static int compare_parts(const void *left, const void *right)
{
    return COMPARE(((const struct range *)left)->start, ((const struct range *)right)->start);
}

void disassembly_write(struct buffer *out, struct image *image, const struct location *locations,
                       size_t count)
{
    SCOPED(disassembler) self = {.image = image, .file = image_main_file(image)};
    const struct arch *arch = self.file->arch;
    cs_mode x86_mode = arch == &arch_i386 ? CS_MODE_32 : CS_MODE_64;
    /* A kernel module's file is not linked, so its calls and addresses are not those that ran. */
    if (!arch || !self.file->has_code || self.file->header.e_type == ET_REL ||
        cs_open(arch == &arch_arm64 ? CS_ARCH_ARM64 : CS_ARCH_X86,
                arch == &arch_arm64 ? CS_MODE_ARM : x86_mode, &self.capstone) != CS_ERR_OK)
        return;
    if (arch != &arch_arm64) /* This is what perf and objdump show. */
        cs_option(self.capstone, CS_OPT_SYNTAX, CS_OPT_SYNTAX_ATT);
    self.decoded = cs_malloc(self.capstone);
    for (size_t i = 0; i < count; i++)
        add_function(&self, locations[i]);
    ARRAY_SORT(self.parts, compare_parts);
    uint64_t written_end = 0;
    ARRAY_EACH (part, self.parts) {
        write_part(&self, (struct range){MAX(part->start, written_end), part->end}, out);
        written_end = MAX(written_end, part->end);
    }
}
