/* Demanglers for the languages that libiberty does not know. Each appends the function's name and
 * returns true, or returns false if the symbol is not of its form. It may have appended a part of a
 * name by then. */
#pragma once
#include "shared/base/buffer.h"

/* camlMill__grind_81, camlMill.grind_81 and camlMill$grind_81 are all Mill.grind. */
bool mangling_append_ocaml(struct buffer *out, const char *symbol);

/* __mill_MOD_grind, _QMmillPgrind and mill_mp_grind_ are all mill::grind, as gdb spells it. */
bool mangling_append_gfortran(struct buffer *out, const char *symbol);
bool mangling_append_flang(struct buffer *out, const char *symbol);
bool mangling_append_intel_fortran(struct buffer *out, const char *symbol);

/* MILL$_$TSTONE_$__$$_GRIND$LONGINT is MILL.TSTONE.GRIND. */
bool mangling_append_free_pascal(struct buffer *out, const char *symbol);
