#include "collector/cli/common.h"

const struct option_spec cli_source_options[] = {
    {"data", "DIR", "the data directory (default: " CLI_DEFAULT_DATA_DIR ")"},
    {0},
};

const struct option_spec cli_clickhouse_options[] = {
    {"clickhouse", "URL", "read the whole fleet from this ClickHouse instead"},
    {0},
};

bool cli_data_dir(const struct options *options, const char **data_dir, struct error *err)
{
    *data_dir = options_text(options, "data", CLI_DEFAULT_DATA_DIR);
    return **data_dir || error_set(err, ERROR_USAGE, "--data is empty; name a directory");
}

bool cli_source_address(const struct options *options, struct source_address *address,
                        struct error *err)
{
    if (options_text(options, "clickhouse", NULL) && options_text(options, "data", NULL))
        return error_set(err, ERROR_USAGE, "give either --data or --clickhouse, not both");
    return cli_data_dir(options, &address->data_dir, err) &&
           clickhouse_address_read(&address->clickhouse, options, err);
}

bool cli_flush(FILE *out, const char *name, struct error *err)
{
    return (fflush(out) == 0 && !ferror(out)) || error_errno(err, "writing %s", name);
}
