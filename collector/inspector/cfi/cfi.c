/* libdw runs the CFI programs. This file reduces the row that libdw computes for an address to a
 * struct unwind_rule, which is plain data that can be sent to the parent.
 *
 * libdw reports the bounds of a row, but not those of its function. This file therefore builds its
 * own index of the FDEs, which also detects addresses without CFI more cheaply than libdw does. */
#include "collector/inspector/cfi/cfi.h"

#include <dwarf.h>

enum {
    LIBDW_BYTES_PER_FDE = 96,
    BRANCH_BYTES = 3, /* The size of DW_OP_skip and DW_OP_bra, which jump relative to their end. */
};

/* Reads a value in a DW_EH_PE encoding. A pc-relative value counts from field_addr, which is the
 * ELF address of the value itself. */
static uint64_t read_encoded(const struct elf_file *file, struct cursor *in, uint8_t encoding,
                             uint64_t field_addr)
{
    static const uint8_t sizes[8] = {
        [DW_EH_PE_udata2] = 2, [DW_EH_PE_udata4] = 4, [DW_EH_PE_udata8] = 8};
    size_t size = sizes[encoding & 0x07];
    if (size == 0 && (encoding & 0x07) != DW_EH_PE_absptr)
        cursor_fail(in);
    uint64_t value = cursor_uint(in, size ? size : elf_file_word_bytes(file));
    if ((encoding & DW_EH_PE_signed) && (size == 2 || size == 4))
        value = (uint64_t)(size == 2 ? (int16_t)value : (int32_t)value);
    return (encoding & 0x70) == DW_EH_PE_pcrel ? value + field_addr : value;
}

/* Returns how the FDEs that use this CIE encode addresses (LSB Core, "Exception Frames"). */
static uint8_t address_encoding(const struct elf_file *file, const Dwarf_CIE *cie)
{
    struct cursor data = cursor_over(cie->augmentation_data, cie->augmentation_data_size);
    for (const char *letter = cie->augmentation; *letter; letter++) {
        if (*letter == 'R')
            return cursor_u8(&data);
        if (*letter == 'L')
            cursor_u8(&data);
        if (*letter == 'P')
            read_encoded(file, &data, cursor_u8(&data), 0);
    }
    return DW_EH_PE_absptr;
}

static bool read_entry(const struct cfi *cfi, Elf_Data *table, Dwarf_Off offset, Dwarf_Off *next,
                       Dwarf_CFI_Entry *entry)
{
    bool is_eh_frame = !cfi->sections;
    return dwarf_next_cfi(cfi->file->header.e_ident, table, is_eh_frame, offset, next, entry) == 0;
}

/* Returns whether the rest of an FDE, after its address range, holds nothing but DW_CFA_nop. */
static bool has_no_instructions(struct cursor in, bool has_augmentation)
{
    if (has_augmentation)
        cursor_take(&in, cursor_varint(&in));
    while (in.left > 0)
        if (cursor_u8(&in) != DW_CFA_nop)
            return false;
    return true;
}

static void index_functions(struct cfi *cfi, struct cursor bytes, uint64_t table_addr)
{
    Elf_Data table = {.d_buf = (void *)bytes.at, .d_size = bytes.left, .d_type = ELF_T_BYTE};
    Dwarf_Off cie_offset = (Dwarf_Off)-1;
    uint8_t encoding = DW_EH_PE_absptr;
    bool has_augmentation = false;
    for (Dwarf_Off offset = 0, next = 0; offset < table.d_size; offset = next) {
        Dwarf_CFI_Entry entry, cie;
        bool readable = read_entry(cfi, &table, offset, &next, &entry);
        if (next <= offset)
            break;
        if (!readable || dwarf_cfi_cie_p(&entry))
            continue;
        if (entry.fde.CIE_pointer != cie_offset) {
            Dwarf_Off after_cie;
            if (!read_entry(cfi, &table, entry.fde.CIE_pointer, &after_cie, &cie) ||
                !dwarf_cfi_cie_p(&cie))
                continue;
            cie_offset = entry.fde.CIE_pointer;
            encoding = address_encoding(cfi->file, &cie.cie);
            has_augmentation = cie.cie.augmentation[0] == 'z';
        }
        struct cursor in = cursor_over(entry.fde.start, (size_t)(entry.fde.end - entry.fde.start));
        uint64_t field_addr = table_addr + (uint64_t)(in.at - bytes.at);
        uint64_t start = read_encoded(cfi->file, &in, encoding, field_addr);
        uint64_t size = read_encoded(cfi->file, &in, encoding & 0x0f, 0);
        /* The linker leaves the FDEs of discarded functions at address 0. */
        if (!in.failed && start != 0)
            ranges_add(&cfi->functions, start, start + size,
                       has_no_instructions(in, has_augmentation));
    }
    ranges_sort(&cfi->functions);
}

/* Returns the bytes of .eh_frame and sets its address. In a file without section headers, the table
 * is found through .eh_frame_hdr. */
static struct cursor find_eh_frame(const struct elf_file *file, uint64_t *table_addr)
{
    const struct elf_section *section = elf_file_section(file, ".eh_frame");
    if (section) {
        *table_addr = section->header.sh_addr;
        return elf_file_contents(file, section->name);
    }
    struct cursor header = elf_file_read(file, file->eh_frame_hdr_addr);
    uint8_t version = cursor_u8(&header);
    uint8_t encoding = cursor_u8(&header);
    cursor_u16(&header);
    *table_addr = read_encoded(file, &header, encoding, file->eh_frame_hdr_addr + 4);
    if (version != 1 || header.failed)
        return (struct cursor){.failed = true};
    return elf_file_read(file, *table_addr);
}

void cfi_read_eh_frame(struct cfi *cfi, const struct elf_file *file)
{
    uint64_t table_addr = 0;
    struct cursor bytes = find_eh_frame(file, &table_addr);
    *cfi = (struct cfi){.file = file, .handle = bytes.failed ? NULL : dwarf_getcfi_elf(file->elf)};
    if (cfi->handle)
        index_functions(cfi, bytes, table_addr);
}

void cfi_read_debug_frame(struct cfi *cfi, const struct elf_file *file, struct error *err)
{
    cfi->file = file;
    if (elf_file_debug_section(file, "frame"))
        cfi->sections = debug_sections_create(file, DEBUG_FOR_FRAMES, err);
    cfi->handle = cfi->sections ? dwarf_getcfi(cfi->sections->dwarf) : NULL;
    if (cfi->handle)
        index_functions(cfi, debug_sections_read(cfi->sections, "frame"), 0);
}

void cfi_deinit(struct cfi *cfi)
{
    if (cfi->handle && !cfi->sections)
        dwarf_cfi_end(cfi->handle);
    debug_sections_destroy(cfi->sections);
    ranges_deinit(&cfi->functions);
}

size_t cfi_bytes(const struct cfi *cfi)
{
    return cfi->functions.list.count * (sizeof(struct range) + LIBDW_BYTES_PER_FDE) +
           (cfi->sections ? cfi->sections->bytes : 0);
}

enum register_state {
    REGISTER_UNDEFINED,
    REGISTER_UNCHANGED,
    REGISTER_DESCRIBED,
    REGISTER_UNREADABLE,
};

static bool set_simple(struct rule_value *value, enum rule_how how, uint64_t base, uint64_t offset)
{
    if (base >= ARCH_REGISTER_COUNT || (int64_t)offset != (int32_t)offset)
        return false;
    *value = (struct rule_value){.how = how, .base = (uint8_t)base, .offset = (int32_t)offset};
    return true;
}

/* Returns the index of the operation that a branch jumps to, or count if it jumps to the end of the
 * expression. Returns -1 if the target is invalid. */
static int64_t branch_target(const Dwarf_Op *ops, size_t count, const Dwarf_Op *branch)
{
    int64_t target = (int64_t)branch->offset + BRANCH_BYTES + (int16_t)branch->number;
    for (size_t i = 0; i < count; i++)
        if ((int64_t)ops[i].offset == target)
            return (int64_t)i;
    return target > (int64_t)ops[count - 1].offset ? (int64_t)count : -1;
}

static bool set_expression(struct unwind_rule *rule, struct rule_value *value, enum rule_how how,
                           const Dwarf_Op *ops, size_t count)
{
    if (count == 0 || count > (size_t)RULE_MAX_OPERATIONS - rule->operation_count)
        return false;
    *value = (struct rule_value){
        .how = how, .first_operation = rule->operation_count, .operation_count = (uint8_t)count};
    for (size_t i = 0; i < count; i++) {
        bool is_branch = ops[i].atom == DW_OP_skip || ops[i].atom == DW_OP_bra;
        struct rule_operation *operation = &rule->operations[rule->operation_count++];
        operation->atom = ops[i].atom;
        operation->operand =
            is_branch ? branch_target(ops, count, &ops[i]) : (int64_t)ops[i].number;
        operation->operand2 = (int64_t)ops[i].number2;
        if (is_branch && operation->operand < 0)
            return false;
    }
    return true;
}

static bool reduce_cfa(Dwarf_Frame *row, struct unwind_rule *rule)
{
    Dwarf_Op *ops;
    size_t count;
    if (dwarf_frame_cfa(row, &ops, &count) != 0)
        return false;
    if (count == 1 && ops[0].atom == DW_OP_bregx)
        return set_simple(&rule->cfa, RULE_REGISTER, ops[0].number, ops[0].number2);
    return set_expression(rule, &rule->cfa, RULE_EXPRESSION, ops, count);
}

/* libdw presents every register rule as a DWARF expression, and this turns the common ones back
 * into simple rules. An expression that ends in DW_OP_stack_value computes the register's value.
 * Any other computes the address where the value is saved. */
static bool reduce_location(struct unwind_rule *rule, struct rule_value *value, const Dwarf_Op *ops,
                            size_t count)
{
    if (count == 1 && ops[0].atom == DW_OP_regx)
        return set_simple(value, RULE_REGISTER, ops[0].number, 0);
    bool is_value = ops[count - 1].atom == DW_OP_stack_value;
    count -= is_value;
    if (ops[0].atom == DW_OP_call_frame_cfa &&
        (count == 1 || (count == 2 && ops[1].atom == DW_OP_plus_uconst)))
        return set_simple(value, is_value ? RULE_CFA : RULE_AT_CFA, 0,
                          count == 2 ? ops[1].number : 0);
    return set_expression(rule, value, is_value ? RULE_EXPRESSION : RULE_AT_EXPRESSION, ops, count);
}

static enum register_state reduce_register(Dwarf_Frame *row, int number, struct unwind_rule *rule,
                                           struct rule_value *value)
{
    Dwarf_Op storage[3], *ops;
    size_t count;
    if (dwarf_frame_register(row, number, storage, &ops, &count) != 0)
        return REGISTER_UNREADABLE;
    if (count == 0)
        return ops ? REGISTER_UNDEFINED : REGISTER_UNCHANGED;
    return reduce_location(rule, value, ops, count) ? REGISTER_DESCRIBED : REGISTER_UNREADABLE;
}

static bool reduce_return_address(Dwarf_Frame *row, const struct arch *arch,
                                  struct unwind_rule *rule)
{
    int column = dwarf_frame_info(row, NULL, NULL, &rule->is_signal_frame);
    if (column < 0)
        return false;
    enum register_state state = reduce_register(row, column, rule, &rule->return_address);
    /* Assembly code may keep its return address in a scratch register. libdw reports such a
     * register as undefined by default, although it still holds the address. */
    if (state == REGISTER_UNDEFINED && column != arch->pc && column != arch->lr)
        state = REGISTER_UNCHANGED;
    if (state == REGISTER_UNCHANGED)
        return column != arch->pc &&
               set_simple(&rule->return_address, RULE_REGISTER, (uint64_t)column, 0);
    return state != REGISTER_UNREADABLE;
}

bool cfi_rule(struct cfi *cfi, uint64_t elf_addr, struct unwind_rule *rule)
{
    const struct arch *arch = cfi->file->arch;
    AUTO_FREE Dwarf_Frame *row = NULL;
    if (!arch || dwarf_cfi_addrframe(cfi->handle, elf_addr, &row) != 0 || !reduce_cfa(row, rule) ||
        !reduce_return_address(row, arch, rule))
        return false;
    /* If the program counter has a DWARF number, it follows those of the general registers. */
    int general_count = arch->pc == ARCH_NO_REGISTER ? ARCH_REGISTER_COUNT : arch->pc;
    for (int number = 0; number < general_count; number++) {
        struct rule_value value = {0};
        enum register_state state = reduce_register(row, number, rule, &value);
        /* An undefined register is treated as unchanged, because libdw's defaults report rbx as
         * undefined although functions must preserve it. */
        if (state == REGISTER_UNDEFINED || state == REGISTER_UNCHANGED)
            continue;
        if (state == REGISTER_UNREADABLE)
            value = (struct rule_value){.how = RULE_UNDEFINED};
        if (number == arch->sp && value.how == RULE_CFA && value.offset == 0)
            continue;
        struct rule_register *saved = &rule->registers[rule->register_count++];
        saved->number = (uint8_t)number;
        saved->value = value;
    }
    return true;
}
