/* Runs a line number program (DWARF 5, section 6.2). The lists of files in its header are skipped,
 * because libdw reads them. */
#include "collector/inspector/dwarf/line_table.h"

#include <dwarf.h>

struct machine {
    struct line_table *table;
    const struct elf_file *file;
    uint8_t instruction_bytes, line_range, opcode_base;
    int8_t line_base;
    const uint8_t *operand_counts;
    struct line_row row;
};

static const struct line_row first_row = {.file = 1, .line = 1};

static uint64_t read_signed(struct cursor *in)
{
    size_t left_before = in->left;
    uint64_t value = cursor_varint(in);
    size_t bits = 7 * (left_before - in->left);
    return bits > 0 && bits < 64 && value >> (bits - 1) ? value | UINT64_MAX << bits : value;
}

/* Reads a line table's header into `machine`, and returns the line program that follows it. */
static struct cursor read_header(struct machine *machine, struct cursor in)
{
    uint64_t length = cursor_u32(&in);
    bool is_64_bit = length == UINT32_MAX;
    in = cursor_split(&in, is_64_bit ? cursor_u64(&in) : length);
    uint16_t version = cursor_u16(&in);
    if (version >= 5)
        cursor_u16(&in); /* Skip the sizes of addresses and segment selectors. */
    struct cursor header = cursor_split(&in, cursor_uint(&in, is_64_bit ? 8 : 4));
    machine->instruction_bytes = cursor_u8(&header);
    /* Skip maximum_operations_per_instruction, which version 4 added, and default_is_stmt. */
    cursor_take(&header, version >= 4 ? 2 : 1);
    machine->line_base = (int8_t)cursor_u8(&header);
    machine->line_range = cursor_u8(&header);
    machine->opcode_base = cursor_u8(&header);
    machine->operand_counts = cursor_take(&header, (uint64_t)machine->opcode_base - 1);
    if (header.failed || version < 2 || version > 5 || machine->line_range == 0)
        cursor_fail(&in);
    return in;
}

static void end_sequence(struct machine *machine)
{
    struct line_table *table = machine->table;
    size_t number = table->starts.count - 1, first = table->starts.items[number];
    if (first < table->rows.count &&
        elf_file_was_linked(machine->file, table->rows.items[first].elf_addr)) {
        ranges_add(&table->sequences, table->rows.items[first].elf_addr, machine->row.elf_addr,
                   number);
        ARRAY_PUSH(table->starts, table->rows.count);
    } else {
        table->rows.count = first;
    }
    machine->row = first_row;
}

static void run_one(struct machine *machine, struct cursor *in)
{
    struct line_row *row = &machine->row;
    uint64_t step_bytes = machine->instruction_bytes;
    uint8_t opcode = cursor_u8(in);
    if (opcode >= machine->opcode_base) {
        int special = opcode - machine->opcode_base;
        row->elf_addr += step_bytes * (special / machine->line_range);
        row->line += (uint32_t)(machine->line_base + special % machine->line_range);
        opcode = DW_LNS_copy;
    }
    switch (opcode) {
    case 0: {
        struct cursor extended = cursor_split(in, cursor_varint(in));
        opcode = cursor_u8(&extended);
        if (opcode == DW_LNE_end_sequence)
            end_sequence(machine);
        else if (opcode == DW_LNE_set_address)
            row->elf_addr = cursor_uint(&extended, MIN(extended.left, sizeof(uint64_t)));
        else if (opcode == DW_LNE_set_discriminator)
            row->discriminator = (uint32_t)cursor_varint(&extended);
        break;
    }
    case DW_LNS_copy:
        ARRAY_PUSH(machine->table->rows, *row);
        row->discriminator = 0;
        break;
    case DW_LNS_advance_pc:
        row->elf_addr += step_bytes * cursor_varint(in);
        break;
    case DW_LNS_advance_line:
        row->line += (uint32_t)read_signed(in);
        break;
    case DW_LNS_set_file:
        row->file = (uint32_t)cursor_varint(in);
        break;
    case DW_LNS_const_add_pc:
        row->elf_addr += step_bytes * ((UINT8_MAX - machine->opcode_base) / machine->line_range);
        break;
    case DW_LNS_fixed_advance_pc:
        row->elf_addr += cursor_u16(in);
        break;
    default:
        for (unsigned i = 0; i < machine->operand_counts[opcode - 1]; i++)
            cursor_varint(in);
    }
}

size_t line_table_read(struct line_table *table, const struct elf_file *file, struct cursor in)
{
    struct machine machine = {.table = table, .file = file, .row = first_row};
    ARRAY_PUSH(table->starts, 0);
    for (struct cursor program = read_header(&machine, in); program.at && program.left > 0;)
        run_one(&machine, &program);
    ranges_sort(&table->sequences);
    return table->rows.capacity * sizeof(struct line_row) +
           table->starts.capacity * sizeof(size_t) + ranges_bytes(&table->sequences);
}

void line_table_deinit(struct line_table *table)
{
    ARRAY_FREE(table->rows);
    ARRAY_FREE(table->starts);
    ranges_deinit(&table->sequences);
}

const struct line_row *line_table_find(const struct line_table *table, uint64_t elf_addr)
{
    const struct range *sequence = ranges_find(&table->sequences, elf_addr);
    if (!sequence)
        return NULL;
    const size_t *bounds = &table->starts.items[sequence->value];
    const struct line_row *rows = &table->rows.items[bounds[0]];
    size_t before = sorted_count_through(rows, bounds[1] - bounds[0], sizeof *rows, elf_addr);
    return before ? &rows[before - 1] : NULL;
}
