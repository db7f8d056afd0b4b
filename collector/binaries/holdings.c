#include "collector/binaries/holdings.h"

#include "shared/base/text.h"

/* A build-id is only a claim, so trust decides outright for the code, and breaks ties for names. */
static unsigned merit(const struct binary_file *file, enum file_role role)
{
    unsigned names = file->features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF);
    if (role == FILE_ROLE_NAMES)
        return 1 + names * 8 + file->source;
    return file->features & FILE_HAS_CODE ? 1 + file->source * 8 + names : 0;
}

bool holdings_would_improve(const struct binary_record *record, enum file_role role,
                            const struct binary_file *file)
{
    const struct binary_file *held = &record->files[role];
    unsigned ours = held->sha256[0] ? merit(held, role) : 0, theirs = merit(file, role);
    /* Adding a file is how an operator mends a damaged one, so the newer wins a tie. */
    if (theirs > 0 && theirs == ours && file->source == FILE_SOURCE_OPERATOR)
        return !holdings_include(record, file->sha256);
    return theirs > ours;
}

bool holdings_include(const struct binary_record *record, const char *sha256)
{
    return strcmp(record->files[FILE_ROLE_CODE].sha256, sha256) == 0 ||
           strcmp(record->files[FILE_ROLE_NAMES].sha256, sha256) == 0;
}

unsigned holdings_features(const struct binary_record *record)
{
    return record->files[FILE_ROLE_CODE].features | record->files[FILE_ROLE_NAMES].features;
}

bool holdings_are_supplied(const struct binary_record *record)
{
    return holdings_features(record) &
           (record->kind == CODE_ELF ? FILE_HAS_CODE : FILE_HAS_SYMBOLS);
}

static void add_reason(struct buffer *text, const char *reason)
{
    if (reason)
        buffer_printf(text, "%s%s", text_ends_with(buffer_string(text), ":") ? " " : "; ", reason);
}

void holdings_explain(struct binary_record *record, const struct shortfall *shortfall)
{
    SCOPED_BUFFER text = {0};
    unsigned features = holdings_features(record);
    if (!holdings_are_supplied(record)) {
        if (shortfall->agent_failure) {
            buffer_append_string(&text, record->kind != CODE_ELF    ? "no symbols:"
                                        : features & FILE_HAS_DWARF ? "no executable:"
                                                                    : "no file:");
            add_reason(&text, shortfall->agent_failure);
            add_reason(&text, shortfall->search_failure);
        }
    } else if (shortfall->search_failure && !(features & FILE_HAS_DWARF)) {
        buffer_printf(&text, "no debug file: %s", shortfall->search_failure);
    } else if (shortfall->search_failure && shortfall->companion) {
        buffer_printf(&text, "no %s", text_basename(shortfall->companion->name));
        if (shortfall->companion_count > 1)
            buffer_printf(&text, " nor %zu more such files", shortfall->companion_count - 1);
        buffer_printf(&text, ": %s", shortfall->search_failure);
    }
    holdings_copy_text(record->last_error, sizeof record->last_error, buffer_string(&text));
}

void holdings_copy_text(char *out, size_t size, const char *text)
{
    AUTO_FREE char *valid = text_copy_utf8(text, strlen(text));
    size_t length = MIN(strlen(valid), size - 1);
    while (length > 0 && (valid[length] & 0xc0) == 0x80)
        length--;
    memcpy(out, valid, length);
    out[length] = '\0';
}
