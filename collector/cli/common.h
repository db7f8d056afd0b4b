/* Options and chores that several subcommands share. */
#pragma once
#include "collector/query/open_source.h"

#define CLI_DEFAULT_DATA_DIR "./farstack-data"

extern const struct option_spec cli_source_options[], cli_clickhouse_options[];

bool cli_data_dir(const struct options *options, const char **data_dir, struct error *err);
bool cli_source_address(const struct options *options, struct source_address *address,
                        struct error *err);

/* Fails if anything that was written to the stream was lost. */
bool cli_flush(FILE *out, const char *name, struct error *err);
