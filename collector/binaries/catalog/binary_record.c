#include "collector/binaries/binary_record.h"

#include "shared/base/text.h"

/* Ranks a file for a role. A higher rank is better, and 0 means that the file cannot fill the role.
 *
 * Any file can claim any build-id, so for code the source's trust counts first. For names, DWARF
 * beats symbols, and trust only breaks ties. */
static unsigned rank(const struct binary_file *file, enum file_role role)
{
    unsigned names = file->features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF);
    if (role == FILE_ROLE_NAMES)
        return 1 + names * 8 + file->source;
    return file->features & FILE_HAS_CODE ? 1 + file->source * 8 + names : 0;
}

bool binary_record_prefers(const struct binary_record *record, enum file_role role,
                           const struct binary_file *file)
{
    const struct binary_file *held = &record->files[role];
    unsigned old_rank = held->sha256[0] ? rank(held, role) : 0;
    unsigned new_rank = rank(file, role);
    /* An operator repairs a damaged file by adding a good one, so the newer file wins a tie. */
    if (new_rank > 0 && new_rank == old_rank && file->source == FILE_SOURCE_OPERATOR)
        return !binary_record_has_file(record, file->sha256);
    return new_rank > old_rank;
}

bool binary_record_has_file(const struct binary_record *record, const char *sha256)
{
    return strcmp(record->files[FILE_ROLE_CODE].sha256, sha256) == 0 ||
           strcmp(record->files[FILE_ROLE_NAMES].sha256, sha256) == 0;
}

unsigned binary_record_features(const struct binary_record *record)
{
    return record->files[FILE_ROLE_CODE].features | record->files[FILE_ROLE_NAMES].features;
}

bool binary_record_has_required_file(const struct binary_record *record)
{
    bool needs_code = code_kind_has(record->kind, CODE_NEEDS_FILE_TO_UNWIND);
    return binary_record_features(record) & (needs_code ? FILE_HAS_CODE : FILE_HAS_SYMBOLS);
}

bool binary_record_has_trusted_dwarf(const struct binary_record *record)
{
    const struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    return (names->features & FILE_HAS_DWARF) && names->source != FILE_SOURCE_AGENT;
}

void binary_record_copy_text(char *out, size_t size, const char *text)
{
    AUTO_FREE char *valid = text_copy_utf8(text, strlen(text));
    size_t length = MIN(strlen(valid), size - 1);
    /* Do not cut in the middle of a character. */
    while (length > 0 && (valid[length] & 0xc0) == 0x80)
        length--;
    memcpy(out, valid, length);
    out[length] = '\0';
}
