/* The commands of the program `farstack`, and the options that several of them share. */
#pragma once
#include "collector/query/report.h"
#include "shared/options/options.h"

#define CLI_DEFAULT_DATA_DIR "./farstack-data"

struct subcommand {
    const char *brief; /* One line for the list of commands. */
    /* syntax.program is the full command, such as "farstack debuginfo add". */
    struct options_syntax syntax;
    bool takes_operands;
    /* If this names a report, the command also takes that report's options, and --data, --server
     * and --clickhouse. `syntax` may then have only one group of options. */
    const char *report_name;
    /* If this is NULL, the command only prints its report. */
    bool (*run)(const struct options *options, struct error *err);
    bool is_group; /* It has commands of its own, as "farstack debuginfo" has. */
};

/* These commands have their own code. The others are generated from the table all_reports. */
extern const struct subcommand record_command, import_command, export_command, serve_command,
    sql_command, status_command, debuginfo_add_command, check_command, annotate_command,
    boost_command;

/* Runs the command that the arguments name, and returns the exit status. */
int commands_run(int argc, char **argv);
/* Prints a report, for a command that has no `run` callback. The command's operand, if there is
 * one, names the profiled function to report on. */
bool cli_print_report(const struct report *report, const struct options *options,
                      struct error *err);

/* Runs the report, here or on --server, and prints it. The caller has set output->out,
 * request->report, and the members of the request that do not come from the report's options. */
bool cli_run_report(struct report_request *request, const struct options *options,
                    struct report_output *output, struct error *err);
/* Returns the width in columns, or 0 if the stream is not a terminal. */
size_t cli_terminal_width(FILE *out);

/* These declare --data and --clickhouse. */
extern const struct option_spec cli_source_options[], cli_clickhouse_options[];

bool cli_data_dir(const struct options *options, const char **data_dir, struct error *err);
bool cli_source_address(const struct options *options, struct source_address *address,
                        struct error *err);

/* Flushes the stream, and fails if any write to it has failed. `name` is used in the message. */
bool cli_flush(FILE *out, const char *name, struct error *err);
