/* The file formats that the report "export" can write. */
#pragma once
#include "collector/query/report.h"

struct export_format {
    const char *name; /* The value of --format. */
    const char *content_type;
    const char *file_endings[3]; /* An output file with one of these endings implies the format. */
    enum profile_detail detail;  /* How much of each stack the writer needs. */
    bool is_by_thread;           /* The writer needs the profile grouped by thread name. */
    bool is_for_one_binary;      /* It takes --module. */
    bool is_binary;              /* It is never written to a terminal. */
    bool can_invert;             /* The writer obeys --invert. */
    /* Writes context->profile, which the caller has loaded. */
    bool (*write)(struct report_context *context, struct error *err);
};

/* The first row is the default format, and a row without a name ends the table. */
extern const struct export_format export_formats[];
extern const char export_formats_help[];

static inline const struct export_format *export_format_of(const struct report_request *request)
{
    return request->export_format ?: &export_formats[0];
}

/* Returns the format that a file's name implies, or NULL. */
const struct export_format *export_format_for_path(const char *path);
