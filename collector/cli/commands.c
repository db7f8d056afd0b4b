#include "collector/cli/commands.h"

#include <ctype.h>

#include "collector/cli/http_client.h"
#include "collector/query/report_options.h"
#include "collector/store/directory.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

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

static const struct subcommand backup_command = {
    .brief = "copy the database, also while a collector runs",
    .syntax.program = "farstack backup",
    .syntax.usage = "[OPTIONS] FILE",
    .syntax.summary =
        "Writes a consistent copy of the database to FILE. To restore it, name it farstack.db in\n"
        "an empty directory, with a copy of DIR/debuginfo beside it if you have one.",
    .syntax.groups = {cli_source_options},
    .takes_operands = true,
    .run = run_backup,
};

static const struct subcommand root_group = {
    .syntax.program = "farstack",
    .syntax.summary = "Records profiles, and reports on what a farstack collector has stored.",
    .is_group = true,
};

static const struct subcommand debuginfo_group = {
    .brief = "add debug files, and see which are missing",
    .syntax.program = "farstack debuginfo",
    .syntax.summary = "Manages the binaries and debug files that give frames their names.",
    .is_group = true,
};

/* The commands of all groups, in the order in which the help lists them. */
static ARRAY(struct subcommand) commands;

static struct subcommand command_for_report(const struct report *report)
{
    static const char *const usages[] = {
        [OPERAND_NONE] = "[OPTIONS]",
        [OPERAND_FUNCTION] = "[OPTIONS] FUNCTION",
        [OPERAND_OPTIONAL_FUNCTION] = "[OPTIONS] [FUNCTION]",
        [OPERAND_SQL] = "[OPTIONS] QUERY",
    };
    return (struct subcommand){
        .brief = report->brief,
        .syntax = {report->command, usages[report->operand], report->description},
        .takes_operands = report->operand != OPERAND_NONE,
        .report_name = report->name,
    };
}

static void list_commands(void)
{
    static const struct subcommand *const before_reports[] = {&record_command, &import_command,
                                                              &debuginfo_add_command};
    static const struct subcommand *const after_reports[] = {
        &annotate_command, &export_command,  &serve_command,  &sql_command,  &status_command,
        &boost_command,    &debuginfo_group, &backup_command, &check_command};
    for (size_t i = 0; i < COUNT_OF(before_reports); i++)
        ARRAY_PUSH(commands, *before_reports[i]);
    for (const struct report *report = all_reports; report->name; report++)
        if (report->command)
            ARRAY_PUSH(commands, command_for_report(report));
    for (size_t i = 0; i < COUNT_OF(after_reports); i++)
        ARRAY_PUSH(commands, *after_reports[i]);
}

/* Returns the command's last word if it is a direct subcommand of the group, and otherwise NULL. */
static const char *name_in_group(const struct subcommand *command, const struct subcommand *group)
{
    const char *rest = text_after(command->syntax.program, group->syntax.program);
    return rest && *rest == ' ' && !strchr(rest + 1, ' ') ? rest + 1 : NULL;
}

static void print_group_help(const struct subcommand *group, FILE *out)
{
    const char *program = group->syntax.program;
    fprintf(out, "Usage: %s COMMAND [OPTIONS]\n\n%s\n\nCommands:\n", program,
            group->syntax.summary);
    ARRAY_EACH (command, commands)
        if (name_in_group(command, group))
            fprintf(out, "  %-11s%s\n", name_in_group(command, group), command->brief);
    fprintf(out,
            "\nOptions:\n"
            "  -h, --help     show this text; '%s COMMAND --help' shows a command's options\n"
            "      --version  show the version\n",
            program);
    if (group == &root_group)
        fputs("\nTo begin:\n  farstack record -- ./my-program\n  farstack top\n", out);
}

static const struct subcommand *find_command(const struct subcommand *group, const char *name,
                                             struct error *err)
{
    struct text_guess guess = {.word = name};
    ARRAY_EACH (command, commands) {
        const char *candidate = name_in_group(command, group);
        if (candidate && strcmp(candidate, name) == 0)
            return command;
        if (candidate)
            text_guess_consider(&guess, candidate);
    }
    const char *program = group->syntax.program;
    if (*name == '-')
        error_set(err, ERROR_USAGE,
                  "unknown option '%s'; options follow the command, see '%s --help'", name,
                  program);
    else if (guess.best)
        error_set(err, ERROR_USAGE, "unknown command '%s'; did you mean '%s'?", name, guess.best);
    else
        error_set(err, ERROR_USAGE, "unknown command '%s'; see '%s --help'", name, program);
    return NULL;
}

/* SQL may start with a comment, such as "-- hot stacks", which looks like an option. This replaces
 * the first such argument with a copy in `storage` that starts with a space. */
static void protect_sql_comment(int argc, char **argv, struct buffer *storage)
{
    for (int i = 1; i < argc; i++) {
        const char *rest = text_after(argv[i], "--");
        if (rest && isspace((unsigned char)rest[strcspn(rest, "= \t\r\n")])) {
            buffer_printf(storage, " %s", argv[i]);
            argv[i] = buffer_string(storage);
            return;
        }
    }
}

/* argv[0] is the command's name. */
static bool run_command(const struct subcommand *command, int argc, char **argv, struct error *err)
{
    const struct report *report = command->report_name ? report_find(command->report_name) : NULL;
    struct options_syntax syntax = command->syntax;
    if (report) {
        size_t count = syntax.groups[0] ? 1 : 0;
        count += report_option_groups(report, syntax.groups + count);
        syntax.groups[count++] = cli_source_options;
        syntax.groups[count++] = http_client_options;
        syntax.groups[count++] = cli_clickhouse_options;
        syntax.groups[count] = clickhouse_access_options;
    }
    SCOPED_BUFFER sql = {0};
    if (report && report->operand == OPERAND_SQL)
        protect_sql_comment(argc, argv, &sql);
    SCOPED(options) options = {0};
    if (!options_parse(&options, &syntax, argc, argv, err))
        return false;
    if (options.printed_help)
        return true;
    if (options.operand_count > 0 && !command->takes_operands)
        return error_set(err, ERROR_USAGE, "unexpected argument '%s'; see '%s --help'",
                         options.operands[0], command->syntax.program);
    return command->run ? command->run(&options, err) : cli_print_report(report, &options, err);
}

int commands_run(int argc, char **argv)
{
    list_commands();
    struct error err;
    const struct subcommand *command = &root_group;
    bool wants_help = false;
    for (; command->is_group && argc > 1; argc--, argv++) {
        if (strcmp(argv[1], "--version") == 0) {
            puts("farstack " FARSTACK_VERSION);
            return 0;
        }
        if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
            strcmp(argv[1], "help") == 0)
            wants_help = true;
        else
            command = find_command(command, argv[1], &err);
        if (!command)
            return log_failure(&err);
    }
    if (command->is_group) {
        print_group_help(command, wants_help ? stdout : stderr);
        return wants_help ? 0 : 2;
    }
    bool succeeded = wants_help ? run_command(command, 2, (char *[]){argv[0], "--help", NULL}, &err)
                                : run_command(command, argc, argv, &err);
    return succeeded ? 0 : log_failure(&err);
}
