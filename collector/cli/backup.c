/* The `farstack backup` command. */

#include "collector/cli/commands.h"
#include "collector/store/directory.h"
#include "shared/base/log.h"

static bool run_backup(const struct options *options, struct error *err)
{
    if (options->operand_count != 1 || !*options->operands[0])
        return error_set(err, ERROR_USAGE,
                         "name one file to write, as in: farstack backup --data DIR copy.db");
    const char *path = options->operands[0], *data_dir;
    if (!cli_data_dir(options, &data_dir, err) || !store_backup(data_dir, path, err))
        return false;
    log_info("wrote %s; binaries and debug files are not in it, but in %s/debuginfo", path,
             data_dir);
    return true;
}

static const struct option_spec backup_options[] = {
    {"data", "DIR", "the data directory (default: " CLI_DEFAULT_DATA_DIR ")"},
    {0},
};

const struct subcommand backup_command = {
    .name = "backup",
    .brief = "copy the database, also while a collector runs",
    .syntax.program = "farstack backup",
    .syntax.usage = "[OPTIONS] FILE",
    .syntax.summary =
        "Writes a consistent copy of the database to FILE. To restore it, name it farstack.db in\n"
        "an empty directory, with a copy of DIR/debuginfo beside it if you have one.",
    .syntax.groups = {backup_options},
    .takes_operands = true,
    .run = run_backup,
};
