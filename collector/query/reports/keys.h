/* The keys of --by: which there are, what a user's text means, and what their columns are called.
 *
 * A key is a field of the samples, something that their stacks tell, or a label. "label:KEY" names
 * a label whatever else has that name. */
#pragma once
#include "collector/query/reports/context.h"

enum key_kind {
    KEY_FIELD, /* One of field_names, or the exe. */
    KEY_LABEL,
    /* A whole stack has one value of these two. */
    KEY_LANGUAGE,
    KEY_ACTIVITY,
    /* Each frame has a value of these two, so a row has a self cost and a total cost. */
    KEY_FUNCTION,
    KEY_MODULE,
};

struct report_key {
    enum key_kind kind;
    char *name;     /* As the user wrote it. */
    char *group_by; /* For a field or a label, its key for profile_request. Otherwise NULL. */
};

struct report_keys {
    ARRAY(struct report_key) list;
};

/* Reads a list of keys with commas between them. It fails with ERROR_USAGE for a key that is
 * repeated, or that nothing in the whole store has. `keys` must be zeroed. */
bool report_keys_parse(struct report_keys *keys, struct report_context *context, const char *text,
                       struct error *err);
void report_keys_deinit(struct report_keys *keys);
bool report_keys_have(const struct report_keys *keys, enum key_kind kind);

/* Does what report_keys_parse does, for a report that takes only one field or label. */
bool report_keys_parse_one(struct report_keys *keys, struct report_context *context,
                           const char *text, struct error *err);
/* Adds a note for each field or label among the keys that no sample in the context's profile has.
 * The profile must be grouped by them, in their order. */
void report_keys_note_absent(const struct report_keys *keys, struct report_context *context);

/* Puts "label:" before the name of a label's column if another column has that name. Call it when
 * the table has all its columns. */
void columns_rename_label(struct table *table, size_t column);
