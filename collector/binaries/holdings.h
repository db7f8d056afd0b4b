/* Judges the files that a binary has: which are better, and what it still lacks. No state. */
#pragma once
#include "collector/model/binary.h"

/* Whether the file should take the role from the one that has it. Only a file's features, source
 * and, if it has one, sha256 count. */
bool holdings_would_improve(const struct binary_record *record, enum file_role role,
                            const struct binary_file *file);
bool holdings_include(const struct binary_record *record, const char *sha256);
/* The enum file_feature bits that either file has. */
unsigned holdings_features(const struct binary_record *record);
/* Whether an agent has nothing to add: an ELF file's code, or the kernel's names. */
bool holdings_are_supplied(const struct binary_record *record);

struct shortfall {
    const char *agent_failure, *search_failure; /* Each may be NULL. */
    const struct companion *companion;          /* A dwz or dwo file that it lacks, or NULL. */
    size_t companion_count;
};

/* Sets the record's last_error to what it lacks and why, if a reason is known yet. */
void holdings_explain(struct binary_record *record, const struct shortfall *shortfall);

/* Copies as much of the text as fits, as valid UTF-8. */
void holdings_copy_text(char *out, size_t size, const char *text);
