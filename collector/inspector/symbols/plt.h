/* Names the stubs of a file's PLTs. A stub jumps through a slot in the GOT, and the relocation of
 * that slot says which function it calls. */
#pragma once
#include "collector/inspector/symbols/symbols.h"

/* Adds a symbol for each stub, to an index that already has the file's functions. */
void plt_add_stubs(struct symbols *symbols, const struct elf_file *file);
