/* The handlers that the table in report.c refers to; docs/cli.md and docs/http.md describe their
 * results. A handler loads what it needs from the source, has reports/ or export/ compute the
 * result, and adds notes for people. */
#pragma once
#include "collector/query/context.h"

typedef bool report_handler(struct report_context *context, struct error *err);

report_handler handle_top, handle_stacks, handle_callers, handle_callees, handle_lines,
    handle_timeline, handle_diff, handle_outliers, handle_binaries, handle_missing, handle_export,
    handle_flame, handle_status, handle_pending, handle_choices, handle_examples, handle_sql;
