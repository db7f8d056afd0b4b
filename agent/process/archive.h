/* Finds an ELF file that a process has mapped straight from inside a larger file, such as a zip or
 * tar archive, or a launcher with libraries appended to it. */
#pragma once
#include "agent/model/record.h"
#include "shared/base/files.h"

/* Returns the part of the file that is the ELF file whose code the mapping holds. That is the whole
 * file unless it is an archive with such a member. */
struct file_part archive_find_mapped(int fd, const struct record_mapping *mapping);

/* Returns "PATH!/MEMBER" for a member of a zip file, and otherwise "PATH@0xOFFSET". The caller
 * frees it. */
char *archive_name_member(struct file_part member, const char *path);
