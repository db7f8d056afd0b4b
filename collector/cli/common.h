/* Options and chores that several subcommands share. */
#pragma once
#include "collector/query/source.h"

#define CLI_DEFAULT_DATA_DIR "./farstack-data"

extern const struct option_spec cli_source_options[];

bool cli_data_dir(const struct options *options, const char **data_dir, struct error *err);
struct source *cli_open_source(const struct options *options, struct error *err);
/* Loads what the filter options select, and says on stderr what that is, or why it is nothing.
 * The request's filter is ignored. */
bool cli_load_profile(const struct options *options, struct profile_request request,
                      struct profile *profile, struct error *err);

/* Sets up a zeroed renderer for stdout and --format. */
bool cli_init_renderer(struct renderer *renderer, const struct options *options, struct error *err);
/* Fails if anything that was written to the stream was lost. */
bool cli_flush(FILE *out, const char *name, struct error *err);
