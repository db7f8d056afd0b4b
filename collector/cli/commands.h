/* The subcommands of farstack. Each declares its syntax, and runs on the parsed options. */
#pragma once
#include "collector/query/questions/question.h"

struct subcommand {
    const char *name;
    const char *brief; /* One line for the list of commands. */
    struct options_syntax syntax;
    bool takes_operands;
    /* Adds its options and those of a source to the syntax's first group. Without run it is simply
     * asked, with the operand as its function. */
    const struct question *question;
    bool (*run)(const struct options *options, struct error *err);
    /* Makes it a group, whose syntax has only a program and a summary. Ends with NULL. */
    const struct subcommand *const *members;
};

extern const struct subcommand record_command, import_command, top_command, stacks_command,
    callers_command, callees_command, lines_command, timeline_command, diff_command,
    outliers_command, serve_command, export_command, sql_command, status_command, backup_command,
    debuginfo_add_command, debuginfo_list_command, debuginfo_missing_command;
