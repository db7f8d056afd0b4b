/* GNAT calls the procedure Grind of the package Mill mill__grind, and Intel's compilers call it
 * mill_mp_grind_. DWARF would tell the language, but a function must have the same name without it.
 * So this file looks for the other symbols that those compilers leave behind. */
#include "collector/inspector/symbols/languages.h"

#include "shared/base/map.h"
#include "shared/base/text.h"

struct evidence {
    struct map ada_units; /* The outermost names of the Ada library units. */
    bool has_gnat, has_intel_fortran;
};

static void evidence_deinit(struct evidence *evidence)
{
    map_deinit(&evidence->ada_units);
}

/* Returns a key for the part of an Ada name before its first "__". */
static struct map_key outermost_unit(const char *name, size_t length)
{
    const char *end = memmem(name, length, "__", 2);
    return map_key_of_bytes(name, end ? (size_t)(end - name) : length);
}

static void consider(struct evidence *evidence, const char *name, bool is_source_file)
{
    if (is_source_file && (text_ends_with(name, ".adb") || text_ends_with(name, ".ads"))) {
        /* The file of the child unit Mill.Stones is mill-stones.adb. */
        name = text_basename(name);
        map_put(&evidence->ada_units, map_key_of_bytes(name, strcspn(name, "-.")), true);
        evidence->has_gnat = true;
    } else if (text_ends_with(name, "_E")) {
        /* A unit's elaboration counter is exported, so a stripped library has it too. */
        map_put(&evidence->ada_units, outermost_unit(name, strlen(name) - 2), true);
    }
    evidence->has_gnat |= text_starts_with(name, "__gnat_");
    /* Each module has a symbol MODULE._, and each main program calls for_set_reentrancy. */
    evidence->has_intel_fortran |=
        text_ends_with(name, "._") || strcmp(name, "for_set_reentrancy") == 0;
}

static void gather(struct evidence *evidence, const struct elf_file *file)
{
    ARRAY_EACH (table, file->sections) {
        if (table->header.sh_type != SHT_SYMTAB && table->header.sh_type != SHT_DYNSYM)
            continue;
        Elf_Data *entries = elf_getdata(table->handle, NULL);
        GElf_Sym entry;
        for (int i = 1; gelf_getsym(entries, i, &entry); i++) {
            const char *name = elf_strptr(file->elf, table->header.sh_link, entry.st_name);
            if (name && !text_starts_with(name, "_Z"))
                consider(evidence, name, GELF_ST_TYPE(entry.st_info) == STT_FILE);
        }
    }
}

/* Returns the mangling that the symbol would have if it were not C. */
static enum mangling possible_mangling(const struct symbol *symbol)
{
    const char *name = symbol->name;
    size_t length = symbol->name_length;
    if (length > strlen("_ada_") && memcmp(name, "_ada_", strlen("_ada_")) == 0)
        return MANGLING_GNAT;
    if (length == 0 || name[0] < 'a' || name[0] > 'z')
        return MANGLING_BY_FORM;
    if (name[length - 1] == '_')
        return memmem(name, length, "_mp_", 4) || memmem(name, length, "P_", 2)
                   ? MANGLING_INTEL_FORTRAN
                   : MANGLING_BY_FORM;
    return memmem(name, length, "__", 2) ? MANGLING_GNAT : MANGLING_BY_FORM;
}

static bool is_ada(const struct evidence *evidence, const struct symbol *symbol)
{
    /* A subprogram that is a library unit itself has the prefix _ada_. */
    return evidence->has_gnat &&
           (symbol->name[0] == '_' ||
            map_get(&evidence->ada_units, outermost_unit(symbol->name, symbol->name_length)));
}

void languages_mark_symbols(struct symbols *symbols, const struct elf_file *code,
                            const struct elf_file *names)
{
    static const char *const predefined_units[] = {"ada", "ada_main", "gnat", "interfaces",
                                                   "system"};
    SCOPED(evidence) evidence = {0};
    ARRAY_EACH (symbol, symbols->list) {
        enum mangling mangling = possible_mangling(symbol);
        if (mangling == MANGLING_BY_FORM)
            continue;
        if (evidence.ada_units.count == 0) { /* This is the first symbol that needs evidence. */
            for (size_t i = 0; i < COUNT_OF(predefined_units); i++)
                map_put(&evidence.ada_units,
                        outermost_unit(predefined_units[i], strlen(predefined_units[i])), true);
            gather(&evidence, code);
            if (names)
                gather(&evidence, names);
        }
        if (mangling == MANGLING_GNAT ? is_ada(&evidence, symbol) : evidence.has_intel_fortran)
            symbol->mangling = mangling;
    }
}
