/* The subcommands of farstack. Each declares its syntax, and runs on the parsed options. */
#pragma once
#include "shared/options.h"

struct subcommand {
    const char *name;
    const char *brief; /* One line for the list of commands. */
    struct options_syntax syntax;
    bool takes_operands;
    bool (*run)(const struct options *options, struct error *err);
};

extern const struct subcommand record_command, import_command, top_command, stacks_command,
    export_command, sql_command, status_command;
