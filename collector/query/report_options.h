/* Turns options into a report request. This is the only code in query/ that reads the text of an
 * option. The command line passes it flags, and the HTTP API passes it a URL's parameters. */
#pragma once
#include "collector/query/report.h"
#include "shared/options/options.h"

#define REPORT_MAX_OPTION_GROUPS 3

/* Lists the groups of options that the report takes, and returns how many groups there are. */
size_t report_option_groups(const struct report *report,
                            const struct option_spec *groups[REPORT_MAX_OPTION_GROUPS]);
/* Returns NULL if the report takes no option of that name. */
const struct option_spec *report_find_option(const struct report *report, const char *name);

/* Validates the options and stores them in the request, which then borrows from them. The caller
 * has set request->report. If it has set request->function, that wins over the option. If it has
 * set the formats, they serve as defaults. All failures are usage errors.
 *
 * This compiles the user's regular expressions, which can take any amount of time and memory. A
 * server must therefore call it in a child process, never on its event loop. */
bool report_request_parse(struct report_request *request, const struct options *options,
                          struct error *err);
