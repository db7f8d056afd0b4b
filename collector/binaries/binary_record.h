/* Stateless rules about a binary's record: which of two files is better, and what is missing. */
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

struct missing_reasons {
    const char *agent_failure, *search_failure; /* Each may be NULL. */
    const struct companion *companion;          /* One missing dwz or dwo file, or NULL. */
    size_t companion_count;                     /* How many such files are missing. */
};

/* Sets the record's last_error to which file is missing and why. It stays empty until a source has
 * failed. */
void binary_record_explain(struct binary_record *record, const struct missing_reasons *reasons);

/* Copies as much of the text as fits into one of a record's fields, as valid UTF-8. */
void binary_record_copy_text(char *out, size_t size, const char *text);
