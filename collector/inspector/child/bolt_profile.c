/* The format is that of BOLT's DataReader. A place is "1 SYMBOL OFFSET", with the offset in hex
 * from the symbol, or "0 [unknown] 0". A profile has one of two forms:
 *
 *     no_lbr EVENT...                               FROM TO MISPREDICTIONS COUNT
 *     PLACE COUNT                                   ...
 *     ...
 *
 * The second lists the edges between basic blocks, so it includes those that fall through, which
 * the processor does not record. BOLT distrusts a whole function if one of its edges cannot exist,
 * so every branch is first checked against the code. */
#include "collector/inspector/child/bolt_profile.h"

#include <inttypes.h>

#include "collector/model/event.h"
#include "collector/profile/names.h"
#include "shared/base/sort.h"

struct bolt_writer {
    struct sampled_code *code;
    struct code_profile *profile;
    struct names names;
    struct map name_at;   /* Maps a function's address to its number in `names` plus one. */
    struct map edges;     /* Maps two ELF addresses, of which one may be 0, to a count. */
    struct map functions; /* Has the address of each function that has been written. */
};

static void bolt_writer_deinit(struct bolt_writer *writer)
{
    names_deinit(&writer->names);
    map_deinit(&writer->name_at);
    map_deinit(&writer->edges);
    map_deinit(&writer->functions);
}

struct listed_symbol {
    uint64_t elf_addr;
    const char *name;
    bool is_local, is_function;
};

static void append_escaped(struct buffer *out, const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (text[i] == ' ' || text[i] == '\\')
            buffer_append_byte(out, '\\');
        buffer_append_byte(out, (uint8_t)text[i] < ' ' ? '?' : (uint8_t)text[i]);
    }
}

/* BOLT calls a local symbol NAME/N, where N counts the local symbols of that name in order of
 * address. Variables count too. Of several symbols for one function, it accepts any. */
static void name_functions(struct bolt_writer *writer, const struct elf_file *file,
                           const struct elf_section *table)
{
    AUTO_FREE ARRAY(struct listed_symbol) symbols = {0};
    Elf_Data *entries = elf_getdata(table->handle, NULL);
    GElf_Sym entry;
    for (int i = 1; gelf_getsym(entries, i, &entry); i++) {
        const char *name = elf_strptr(file->elf, table->header.sh_link, entry.st_name);
        int type = GELF_ST_TYPE(entry.st_info);
        if (name && *name && type != STT_FILE && entry.st_value != 0)
            ARRAY_PUSH(symbols, (struct listed_symbol){entry.st_value, name,
                                                       GELF_ST_BIND(entry.st_info) == STB_LOCAL,
                                                       type == STT_FUNC});
    }
    RADIX_SORT(symbols, elf_addr);
    SCOPED(map) local_counts = {0};
    SCOPED_BUFFER name = {0};
    ARRAY_EACH (symbol, symbols) {
        uint64_t number =
            symbol->is_local ? ++*map_slot(&local_counts, map_key_of_string(symbol->name)) : 0;
        struct map_key key = MAP_KEY(0, symbol->elf_addr);
        if (!symbol->is_function || map_get(&writer->name_at, key))
            continue;
        name.size = 0;
        append_escaped(&name, symbol->name, strlen(symbol->name));
        if (number)
            buffer_printf(&name, "/%" PRIu64, number);
        map_put(&writer->name_at, key, names_intern(&writer->names, buffer_string(&name)) + 1);
    }
}

static bool is_named(const struct bolt_writer *writer, struct code_place place)
{
    return place.function && map_get(&writer->name_at, MAP_KEY(0, place.function->symbol->start));
}

/* Appends a place and a space. */
static void write_place(struct bolt_writer *writer, uint64_t elf_addr)
{
    struct buffer *out = &writer->profile->text;
    const struct symbol *symbol = elf_addr ? image_symbol_at(writer->code->image, elf_addr) : NULL;
    uint64_t number = symbol ? map_get(&writer->name_at, MAP_KEY(0, symbol->start)) : 0;
    if (number) {
        buffer_printf(out, "1 %s %" PRIx64 " ", names_text(&writer->names, (uint32_t)number - 1),
                      elf_addr - symbol->start);
        map_put(&writer->functions, MAP_KEY(0, symbol->start), true);
    } else if (symbol && symbol->is_plt_stub) {
        buffer_append_string(out, "1 ");
        append_escaped(out, symbol->name, strnlen(symbol->name, symbol->name_length));
        buffer_append_string(out, "@PLT 0 ");
    } else {
        buffer_append_string(out, "0 [unknown] 0 ");
    }
}

static void write_samples(struct bolt_writer *writer)
{
    struct code_profile *profile = writer->profile;
    buffer_append_string(&profile->text, "no_lbr ");
    append_escaped(&profile->text, profile->event, strlen(profile->event));
    /* BOLT divides a block's samples by its length only if an event is called cycles or
     * instructions. Samples of a clock need that just as much. */
    buffer_append_string(&profile->text,
                         event_is_time(event_type_of(profile->event)) ? " cycles\n" : "\n");
    ARRAY_EACH (leaf, profile->leaves) {
        struct code_place place = sampled_code_find(writer->code, leaf->offset);
        if (is_named(writer, place)) {
            place.instruction->count += leaf->count;
            profile->used_count += leaf->count;
        }
    }
    ARRAY_EACH (function, writer->code->functions)
        ARRAY_EACH (instruction, (*function)->instructions)
            if (instruction->count > 0) {
                write_place(writer, instruction->elf_addr);
                buffer_printf(&profile->text, "%" PRIu64 "\n", instruction->count);
            }
}

static void add_edge(struct bolt_writer *writer, uint64_t from_addr, uint64_t to_addr,
                     uint64_t count)
{
    *map_slot(&writer->edges, MAP_KEY(from_addr, to_addr)) += count;
}

/* A return is no edge. But if it leads to the start of a block, the call before it fell through. */
static void add_branch(struct bolt_writer *writer, struct checked_branch branch, uint64_t count)
{
    const struct sampled_instruction *source = branch.source.instruction;
    const struct sampled_instruction *target = branch.target.instruction;
    bool is_entry = code_place_is_entry(branch.target);
    bool may_return = !is_entry && (!source || source->flow == FLOW_RETURN);
    if (source && is_named(writer, branch.source) && (source->flow != FLOW_RETURN || is_entry))
        add_edge(writer, source->elf_addr, branch.target_addr, count);
    else if (is_entry && is_named(writer, branch.target))
        add_edge(writer, 0, branch.target_addr, count);

    if (!branch.last || !is_named(writer, branch.target))
        return;
    const struct sampled_instruction *at = target;
    if (may_return && target[-1].flow == FLOW_CALL)
        at--;
    for (; at < branch.last; at++)
        if (at[1].starts_block)
            add_edge(writer, at->elf_addr, at[1].elf_addr, count);
}

struct edge {
    uint64_t from_addr, to_addr, count;
};

static void write_branches(struct bolt_writer *writer)
{
    struct code_profile *profile = writer->profile;
    ARRAY_EACH (counted, profile->branches) {
        struct checked_branch branch = sampled_code_check(writer->code, counted->branch);
        if (branch.source.function && branch.source.function == branch.target.function &&
            branch.source.instruction->flow == FLOW_INDIRECT_JUMP)
            branch.target.instruction->starts_block = true;
    }
    ARRAY_EACH (counted, profile->branches) {
        struct checked_branch branch = sampled_code_check(writer->code, counted->branch);
        add_branch(writer, branch, counted->count);
        if (is_named(writer, branch.source) || is_named(writer, branch.target))
            profile->used_count += counted->count;
    }
    AUTO_FREE ARRAY(struct edge) edges = {0};
    MAP_EACH (entry, &writer->edges)
        ARRAY_PUSH(edges, (struct edge){entry->key.high, entry->key.low, entry->value});
    RADIX_SORT(edges, to_addr);
    RADIX_SORT(edges, from_addr);
    ARRAY_EACH (edge, edges) {
        write_place(writer, edge->from_addr);
        write_place(writer, edge->to_addr);
        buffer_printf(&profile->text, "0 %" PRIu64 "\n", edge->count);
    }
}

bool bolt_profile_write(struct sampled_code *code, struct code_profile *profile, struct error *err)
{
    const struct elf_file *file = image_main_file(code->image);
    if (elf_file_section(file, ".note.bolt_info"))
        return error_set(err, ERROR_INPUT,
                         "llvm-bolt has already rewritten it; sample the program that llvm-bolt "
                         "takes as its input");
    if (!elf_file_section(file, ".symtab"))
        file = image_extra_file(code->image);
    const struct elf_section *table = file ? elf_file_section(file, ".symtab") : NULL;
    if (!table)
        return error_set(err, ERROR_INPUT,
                         "it has no symbol table; add the unstripped file with `farstack debuginfo "
                         "add`");
    SCOPED(bolt_writer) writer = {code, profile};
    name_functions(&writer, file, table);
    if (profile->branches.count > 0)
        write_branches(&writer);
    else
        write_samples(&writer);
    profile->function_count = writer.functions.count;
    return profile->function_count > 0 ||
           error_set(err, ERROR_INPUT, "no selected sample is in one of its own functions");
}
