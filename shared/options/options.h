/* Command lines, and for daemons the environment and an INI file too.
 *
 * An option takes all its values from the strongest source that has any: flags, then FARSTACK_*
 * variables, then the file. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

struct option_spec {
    const char *name;
    const char *argument; /* NULL for a switch. */
    const char *help;     /* NULL hides the option. */
    char letter;
    bool repeats;
};

struct options_syntax {
    const char *program; /* As typed, with its subcommand. */
    const char *usage;
    const char *summary;
    const struct option_spec *groups[8]; /* Each ends with an empty spec. */
    bool is_daemon;                      /* Adds --config and the environment. */
    bool takes_command;                  /* The first operand ends the options. */
    bool has_no_help;                    /* For options within an option. */
};

struct option_value {
    const struct option_spec *spec;
    char *text;
    char *origin; /* Where the user wrote it, for messages. */
};

struct options {
    ARRAY(struct option_value) values;
    char **operands; /* Borrowed from argv, and NULL-terminated. */
    size_t operand_count;
    bool answered; /* --help or --version was printed: exit with 0. */
};

bool options_parse(struct options *options, const struct options_syntax *syntax, int argc,
                   char **argv, struct error *err);
/* Adds a value that did not come from a command line. Only a switch's can be refused. */
bool options_add(struct options *options, const struct option_spec *spec, const char *text,
                 const char *origin, struct error *err);
void options_deinit(struct options *options);

/* The option's last value, or the fallback. */
const char *options_text(const struct options *options, const char *name, const char *fallback);
bool options_flag(const struct options *options, const char *name);
/* Steps through an option's values; start from NULL. */
const struct option_value *options_next(const struct options *options, const char *name,
                                        const struct option_value *previous);

/* These leave the result alone when the option is absent. */
bool options_count(const struct options *options, const char *name, uint64_t least, uint64_t most,
                   uint64_t *count, struct error *err);
bool options_duration(const struct options *options, const char *name, int64_t *duration_ms,
                      struct error *err);
bool options_size(const struct options *options, const char *name, uint64_t *bytes,
                  struct error *err);
bool options_apply_log_level(const struct options *options, struct error *err);

/* Prefixes err with where the option's last value was written, and returns false. */
bool options_blame(const struct options *options, const char *name, struct error *err);
