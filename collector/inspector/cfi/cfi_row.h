/* Turns a row of CFI, as libdw gives it, into an unwind rule. */
#pragma once
#include <elfutils/libdw.h>

#include "collector/model/unwind_rule.h"
#include "shared/wire/arch.h"

/* Fills a zeroed rule. False if the row does not say where the CFA and the return address are. */
bool cfi_row_reduce(Dwarf_Frame *row, const struct arch *arch, struct unwind_rule *rule);
