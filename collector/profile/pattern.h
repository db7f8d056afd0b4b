/* A pattern for function names, as --focus, --ignore and a flame graph's search take it. A name
 * matches if it contains the pattern's text, or matches it as a POSIX extended regular expression
 * with GNU's additions. web/core/pattern.js follows the same rules, which docs/cli.md gives.
 *
 * Both compiling and matching take bounded time and memory. One thread uses each pattern. */
#pragma once
#include "shared/base/error.h"

/* Fails with ERROR_USAGE if the text is malformed or too complex. */
struct pattern *pattern_create(const char *text, struct error *err);
void pattern_destroy(struct pattern *pattern); /* Accepts NULL. */
const char *pattern_text(const struct pattern *pattern);

/* Returns whether any part of the name matches. Once a match has hit a limit, all results are
 * false and meaningless, so call pattern_check before using them. */
bool pattern_matches(struct pattern *pattern, const char *name);
/* Fails with ERROR_INPUT if a match has hit a limit. */
bool pattern_check(const struct pattern *pattern, struct error *err);
