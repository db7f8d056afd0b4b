#include "collector/inspector/dwarf/dwarf_name.h"

#include <dwarf.h>

#include "collector/inspector/symbols/demangle.h"

enum {
    MAX_LINKS = 16, /* Damaged references can form a cycle. */
    MAX_QUALIFIERS = 32,
};

static const char *string_attribute(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    return dwarf_hasattr(die, name) ? dwarf_formstring(dwarf_attr(die, name, &attribute)) : NULL;
}

static bool follow(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    if (!dwarf_hasattr(die, name) || !dwarf_attr(die, name, &attribute))
        return false;
    if (attribute.form != DW_FORM_ref_sup4 && attribute.form != DW_FORM_ref_sup8)
        return dwarf_formref_die(&attribute, die);
    /* libdw 0.188 would look for these in the wrong file. */
    Dwarf_Off offset = 0;
    memcpy(&offset, attribute.valp, attribute.form == DW_FORM_ref_sup4 ? 4 : 8);
    return dwarf_offdie(dwarf_getalt(dwarf_cu_getdwarf(die->cu)), offset, die);
}

struct dwarf_name dwarf_name_of(Dwarf_Die *die)
{
    struct dwarf_name name = {.declaration = *die};
    Dwarf_Die at = *die;
    for (int links = 0; links < MAX_LINKS; links++) {
        const char *linkage = string_attribute(&at, DW_AT_linkage_name);
        if (!linkage)
            linkage = string_attribute(&at, DW_AT_MIPS_linkage_name);
        /* In C a linkage name is an assembler alias such as __GI_memcpy, which nobody wrote. */
        if (linkage && demangle_is_mangled(linkage))
            return (struct dwarf_name){.symbol = linkage, .declaration = at};
        const char *bare = string_attribute(&at, DW_AT_name);
        if (bare)
            name = (struct dwarf_name){.symbol = bare, .declaration = at};
        if (!follow(&at, DW_AT_abstract_origin) && !follow(&at, DW_AT_specification))
            break;
    }
    return name;
}

static bool is_in_c(Dwarf_Die *die)
{
    Dwarf_Die unit;
    int language = dwarf_srclang(dwarf_diecu(die, &unit, NULL, NULL));
    return language == DW_LANG_C || language == DW_LANG_C89 || language == DW_LANG_C99 ||
           language == DW_LANG_C11;
}

static void append_qualified(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name,
                             unsigned depth)
{
    if (demangle_is_mangled(name->symbol)) {
        demangle_append(out, name->symbol, strlen(name->symbol));
        return;
    }
    Dwarf_Die parent = name->declaration;
    bool has_parent = depth < MAX_QUALIFIERS && !is_in_c(&parent);
    do
        has_parent = has_parent && dwarf_index_parent(index, &parent, &parent);
    while (has_parent && dwarf_tag(&parent) == DW_TAG_lexical_block);

    if (has_parent) {
        struct dwarf_name outer = dwarf_name_of(&parent);
        if (!outer.symbol && dwarf_tag(&parent) == DW_TAG_namespace)
            outer.symbol = "(anonymous namespace)";
        else if (!outer.symbol)
            outer.symbol = strstr(name->symbol, "operator()") ? "{lambda}" : "{unnamed type}";
        append_qualified(out, index, &outer, depth + 1);
        buffer_append_string(out, "::");
    }
    buffer_append_string(out, name->symbol);
}

void dwarf_name_append(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name)
{
    append_qualified(out, index, name, 0);
}
