/* The format is the text form of LLVM's sample profiles, which the Clang manual describes:
 *
 *     FUNCTION:TOTAL:HEAD
 *      OFFSET[.DISCRIMINATOR]: COUNT [TARGET:COUNT]...
 *      OFFSET[.DISCRIMINATOR]: INLINED_FUNCTION:TOTAL
 *       OFFSET[.DISCRIMINATOR]: COUNT ...
 *
 * Names are linkage names, and an offset is a line minus the line of its function's declaration.
 * The counts follow llvm-profgen. A line has the highest count of its instructions, a total adds up
 * all instructions, and the head counts a function's calls. The lines of a sampled function that
 * never ran are listed with 0, from which the compiler learns that they are cold. */
#include "collector/inspector/child/llvm_profile.h"

#include <dwarf.h>
#include <inttypes.h>

#include "collector/inspector/child/llvm_counts.h"
#include "collector/inspector/protocol.h"
#include "shared/base/sort.h"
#include "shared/base/text.h"

#define LINE_OFFSET_MASK 0xffff
/* With flow-sensitive discriminators, a binary has this symbol, and the low bits are the base. */
#define FLOW_SENSITIVE_SYMBOL "__llvm_fs_discriminator__"
#define FLOW_SENSITIVE_BASE_MASK 0xff

/* A site is a line offset in the high 32 bits, and a base discriminator in the low ones. */
struct line_record {
    uint64_t site, count;
    ARRAY(struct call_target {
        const char *name;
        uint64_t count;
    })
    targets;
};

/* A function, or one inlined call of it. The root's children are the functions. */
struct scope {
    const char *name;
    uint64_t site; /* Where its parent calls it. */
    uint64_t total, calls;
    /* Without branches, the count of its first block. That and `calls` are two estimates of the
     * same number, and either may have missed all samples. */
    uint64_t entries;
    ARRAY(struct line_record) lines;
    ARRAY(struct scope *) children;
};

struct llvm_writer {
    struct sampled_code *code;
    struct dwarf_index *dwarf;
    bool is_flow_sensitive, has_start_lines;
    struct scope root;
    struct map scopes;       /* Is keyed by a parent, a site and a name. */
    struct map line_numbers; /* Maps a scope and a site to an index into its lines plus one. */
    struct source_frame frames[PROTOCOL_MAX_FRAMES]; /* Those of the current address. */
    size_t depth;
};

static void scope_deinit(struct scope *scope)
{
    ARRAY_EACH (line, scope->lines)
        ARRAY_FREE(line->targets);
    ARRAY_FREE(scope->lines);
    ARRAY_EACH (child, scope->children) {
        scope_deinit(*child);
        free(*child);
    }
    ARRAY_FREE(scope->children);
}

static void llvm_writer_deinit(struct llvm_writer *writer)
{
    scope_deinit(&writer->root);
    map_deinit(&writer->scopes);
    map_deinit(&writer->line_numbers);
}

/* LLVM packs a base discriminator, a duplication factor and a copy number into DWARF's
 * discriminator. A 0 takes one bit, a number below 32 takes 7 bits, and others take 14. This
 * removes the lowest of them from `bits`. */
static uint32_t take_component(uint32_t *bits)
{
    uint32_t packed = *bits;
    if (packed & 1) {
        *bits >>= 1;
        return 0;
    }
    bool is_long = packed & 0x40;
    *bits >>= is_long ? 14 : 7;
    return (packed >> 1 & 0x1f) | (is_long ? packed >> 2 & 0xfe0 : 0);
}

/* Returns a frame's site. *copies is how many runs of the source one run of this code stands for,
 * which is more than 1 in an unrolled or vectorized loop. */
static uint64_t site_of(const struct llvm_writer *writer, const struct source_frame *frame,
                        uint32_t *copies)
{
    uint32_t bits = frame->discriminator, base = bits & FLOW_SENSITIVE_BASE_MASK;
    *copies = 1;
    if (!writer->is_flow_sensitive) {
        base = take_component(&bits);
        *copies = take_component(&bits) ?: 1;
    }
    return (uint64_t)((frame->line - frame->start_line) & LINE_OFFSET_MASK) << 32 | base;
}

static const char *text_attribute(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    return dwarf_formstring(dwarf_attr_integrate(die, name, &attribute));
}

/* Returns the name of a function in the compiler, or NULL if the format could not hold it. */
static const char *linkage_name(struct source_frame *frame)
{
    if (!frame->function.addr)
        return NULL;
    const char *name = text_attribute(&frame->function, DW_AT_linkage_name)
                           ?: dwarf_name_of(&frame->function).symbol;
    return name && *name && !strchr("#![0123456789", *name) && !strpbrk(name, " \t\r\n") ? name
                                                                                         : NULL;
}

static uint64_t find_function_end(void *image, uint64_t elf_addr)
{
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    return symbol && symbol->size > 0 ? symbol->start + symbol->size : 0;
}

/* Reads the frames at an address, and returns the name of the outermost, or NULL. */
static const char *look_up(struct llvm_writer *writer, uint64_t elf_addr)
{
    struct function_ends ends = {find_function_end, writer->code->image};
    writer->depth =
        dwarf_index_find(writer->dwarf, elf_addr, &ends, writer->frames, COUNT_OF(writer->frames));
    struct source_frame *outer = &writer->frames[writer->depth ? writer->depth - 1 : 0];
    const char *name = writer->depth ? linkage_name(outer) : NULL;
    if (!name)
        return NULL;
    writer->has_start_lines |= outer->start_line != 0;
    /* GCC numbers blocks in a way of its own, which would be misread. */
    Dwarf_Die unit;
    if (dwarf_diecu(&outer->function, &unit, NULL, NULL) &&
        text_starts_with(text_attribute(&unit, DW_AT_producer) ?: "", "GNU "))
        for (size_t i = 0; i < writer->depth; i++)
            writer->frames[i].discriminator = 0;
    return name;
}

static struct scope *intern_scope(struct llvm_writer *writer, struct scope *parent, uint64_t site,
                                  const char *name)
{
    struct map_key key =
        map_key_extend(map_key_extend(map_key_of_string(name), (uintptr_t)parent), site);
    struct scope *scope = map_get_pointer(&writer->scopes, key);
    if (!scope) {
        scope = NEW(struct scope);
        *scope = (struct scope){name, site};
        ARRAY_PUSH(parent->children, scope);
        map_put_pointer(&writer->scopes, key, scope);
    }
    return scope;
}

/* Adds `total` to all scopes around an address. Returns the record of its line, which is valid
 * until the next call, or NULL if it has no line. */
static struct line_record *find_line(struct llvm_writer *writer, uint64_t elf_addr, uint64_t total,
                                     uint32_t *copies)
{
    if (!look_up(writer, elf_addr))
        return NULL;
    struct scope *scope = &writer->root;
    uint64_t site = 0;
    for (size_t i = writer->depth; i-- > 0;) {
        const char *name = linkage_name(&writer->frames[i]);
        if (!name)
            return NULL;
        scope = intern_scope(writer, scope, site, name);
        scope->total += total;
        site = site_of(writer, &writer->frames[i], copies);
    }
    if (writer->frames[0].line == 0)
        return NULL;
    uint64_t *number = map_slot(&writer->line_numbers, MAP_KEY((uintptr_t)scope, site));
    if (*number == 0) {
        ARRAY_PUSH(scope->lines, (struct line_record){site});
        *number = scope->lines.count;
    }
    return &scope->lines.items[*number - 1];
}

/* Returns the name of the function that starts at an address, or NULL. */
static const char *entry_name(struct llvm_writer *writer, uint64_t elf_addr)
{
    const struct symbol *symbol = image_symbol_at(writer->code->image, elf_addr);
    bool is_entry = symbol && symbol->start == elf_addr && !symbol_is_cold_part(symbol);
    return is_entry ? look_up(writer, elf_addr) : NULL;
}

static void add_function(struct llvm_writer *writer, const struct sampled_function *function,
                         bool has_branches)
{
    ARRAY_EACH (instruction, function->instructions) {
        uint32_t copies = 1;
        uint64_t total = instruction->count * (has_branches ? instruction->length : 1);
        struct line_record *line = find_line(writer, instruction->elf_addr, total, &copies);
        if (line)
            line->count = MAX(line->count, instruction->count * copies);
    }
    const char *name = has_branches ? NULL : entry_name(writer, function->symbol->start);
    if (name && function->instructions.count > 0)
        intern_scope(writer, &writer->root, 0, name)->entries +=
            function->instructions.items->count;
}

static void add_call(struct llvm_writer *writer, const struct llvm_call *call)
{
    const char *name = entry_name(writer, call->target_addr);
    if (!name)
        return;
    intern_scope(writer, &writer->root, 0, name)->calls += call->count;
    uint32_t copies;
    struct line_record *line =
        call->source_addr ? find_line(writer, call->source_addr, 0, &copies) : NULL;
    if (!line)
        return;
    ARRAY_EACH (target, line->targets)
        if (strcmp(target->name, name) == 0) {
            target->count += call->count;
            return;
        }
    ARRAY_PUSH(line->targets, (struct call_target){name, call->count});
}

static int compare_targets(const void *left, const void *right)
{
    const struct call_target *a = left, *b = right;
    return COMPARE(b->count, a->count) ?: strcmp(a->name, b->name);
}

/* The functions all have the site 0, so the hottest comes first. */
static int compare_scopes(const void *left, const void *right)
{
    const struct scope *a = *(struct scope *const *)left, *b = *(struct scope *const *)right;
    return COMPARE(a->site, b->site) ?: COMPARE(b->total, a->total) ?: strcmp(a->name, b->name);
}

static void write_site(struct buffer *out, int depth, uint64_t site)
{
    buffer_printf(out, "%*s%" PRIu64, depth, "", site >> 32);
    if ((uint32_t)site)
        buffer_printf(out, ".%" PRIu32, (uint32_t)site);
    buffer_append_string(out, ": ");
}

static void write_body(struct buffer *out, struct scope *scope, int depth)
{
    RADIX_SORT(scope->lines, site);
    ARRAY_EACH (line, scope->lines) {
        write_site(out, depth, line->site);
        buffer_printf(out, "%" PRIu64, line->count);
        ARRAY_SORT(line->targets, compare_targets);
        ARRAY_EACH (target, line->targets)
            buffer_printf(out, " %s:%" PRIu64, target->name, target->count);
        buffer_append_byte(out, '\n');
    }
    ARRAY_SORT(scope->children, compare_scopes);
    ARRAY_EACH (child, scope->children) {
        write_site(out, depth, (*child)->site);
        buffer_printf(out, "%s:%" PRIu64 "\n", (*child)->name, (*child)->total);
        write_body(out, *child, depth + 1);
    }
}

static bool is_described(struct llvm_writer *writer, uint64_t file_offset)
{
    struct code_place place = sampled_code_find(writer->code, file_offset);
    return place.instruction && look_up(writer, place.instruction->elf_addr);
}

static uint64_t count_used(struct llvm_writer *writer, const struct code_profile *profile)
{
    uint64_t count = 0;
    ARRAY_EACH (leaf, profile->leaves)
        count += is_described(writer, leaf->offset) ? leaf->count : 0;
    ARRAY_EACH (counted, profile->branches)
        if (is_described(writer, counted->branch.target) ||
            is_described(writer, counted->branch.source))
            count += counted->count;
    return count;
}

static bool is_flow_sensitive(const struct elf_file *file)
{
    return file && symbols_address_of(file, FLOW_SENSITIVE_SYMBOL) != 0;
}

bool llvm_profile_write(struct sampled_code *code, struct code_profile *profile, struct error *err)
{
    SCOPED(llvm_writer) writer = {code, image_dwarf(code->image)};
    if (!writer.dwarf)
        return error_set(err, ERROR_INPUT,
                         "it has no DWARF that can be read; build it with -g, and if it runs "
                         "stripped, add the debug file with `farstack debuginfo add`");
    writer.is_flow_sensitive = is_flow_sensitive(image_main_file(code->image)) ||
                               is_flow_sensitive(image_extra_file(code->image));
    bool has_branches = profile->branches.count > 0;
    AUTO_FREE llvm_calls calls = {0};
    llvm_counts_find(code, profile, &calls);
    ARRAY_EACH (function, code->functions)
        add_function(&writer, *function, has_branches);
    ARRAY_EACH (call, calls)
        add_call(&writer, call);
    if (!writer.has_start_lines)
        return error_set(err, ERROR_INPUT,
                         "its DWARF does not say where any sampled function starts; build it with "
                         "-g -fdebug-info-for-profiling, and add any .dwo files that it has");
    profile->used_count = count_used(&writer, profile);

    ARRAY_SORT(writer.root.children, compare_scopes);
    ARRAY_EACH (child, writer.root.children) {
        struct scope *function = *child;
        if (function->total == 0 && function->calls == 0)
            continue;
        buffer_printf(&profile->text, "%s:%" PRIu64 ":%" PRIu64 "\n", function->name,
                      function->total, MAX(function->calls, function->entries));
        write_body(&profile->text, function, 1);
        profile->function_count++;
    }
    return profile->function_count > 0 ||
           error_set(err, ERROR_INPUT, "no selected sample is in a function that DWARF describes");
}
