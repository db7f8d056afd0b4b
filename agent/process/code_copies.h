/* Finds code that a running process has copied from a file to other memory at the same address, by
 * comparing its memory with the file. See moved_code.c for why programs do that. */
#pragma once
#include "agent/process/mapped_file.h"
#include "agent/process/proc_maps.h"

/* Implements find_copied_code of struct system. */
bool code_copies_compare(uint32_t tid, const struct record_mapping *original, struct file_part file,
                         struct address_ranges *out);
/* Implements list_anonymous_code of struct system. */
void code_copies_list_anonymous(uint32_t tid, struct address_ranges *out);

/* Takes a process's executable mappings, and appends a mapping of the original file for each copy
 * among them. exe is the path of the process's program, or NULL. */
void code_copies_add_originals(struct file_finder *finder, uint32_t tid, const char *exe,
                               struct proc_maps *code);
