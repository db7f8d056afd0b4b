/* Stateless rules about a binary's record: what its files provide, and which file is better. */
#pragma once
#include "collector/model/binary.h"

/* Returns whether the file should replace the one that the binary has in this role. Only the file's
 * features, source and sha256 are read, and the sha256 may be empty. */
bool binary_record_prefers(const struct binary_record *record, enum file_role role,
                           const struct binary_file *file);
bool binary_record_has_file(const struct binary_record *record, const char *sha256);
/* Returns the enum file_feature bits that either of the binary's files has. */
unsigned binary_record_features(const struct binary_record *record);
/* Returns whether the binary has the file that agents are asked to upload. That is its code if
 * unwinding needs the code, and otherwise, as for the kernel, its symbols. */
bool binary_record_has_required_file(const struct binary_record *record);
/* Returns whether the binary has DWARF from a source that is more trusted than an agent. */
bool binary_record_has_trusted_dwarf(const struct binary_record *record);

/* Copies as much of the text as fits into one of a record's fields, as valid UTF-8. */
void binary_record_copy_text(char *out, size_t size, const char *text);
