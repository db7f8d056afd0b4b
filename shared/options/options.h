/* Parses command lines. For the two daemons it also reads the environment and an INI file.
 *
 * Flags take precedence over FARSTACK_* variables, and variables over the file. An option takes all
 * its values from the first of these sources that has any. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

struct option_spec {
    const char *name;
    const char *argument; /* The value's name in the help, or NULL for a switch. */
    const char *help;     /* NULL hides the option from the help. */
    char letter;
    bool repeats;
};

struct options_syntax {
    const char *program; /* The name as users type it, such as "farstack top". */
    const char *usage;
    const char *summary;
    const struct option_spec *groups[8]; /* Each group ends with an empty spec. */
    bool is_daemon;                      /* A daemon also reads --config and the environment. */
    bool takes_command; /* The first operand starts a command to run, and so ends the options. */
    /* Omits --help and --version, for options that are nested in another option's value. */
    bool has_no_help;
};

struct option_value {
    const struct option_spec *spec;
    char *text;
    char *origin; /* Where the user wrote the value, for error messages. */
};

struct options {
    ARRAY(struct option_value) values;
    char **operands; /* Borrowed from argv, and NULL-terminated. */
    size_t operand_count;
    bool printed_help; /* --help or --version was printed, so the program should exit with 0. */
};

bool options_parse(struct options *options, const struct options_syntax *syntax, int argc,
                   char **argv, struct error *err);
/* Adds a value that did not come from a command line. It fails only if the option is a switch and
 * the text is not a boolean. */
bool options_add(struct options *options, const struct option_spec *spec, const char *text,
                 const char *origin, struct error *err);
void options_deinit(struct options *options);

/* Returns the option's last value, or the fallback if the option is absent. */
const char *options_text(const struct options *options, const char *name, const char *fallback);
bool options_flag(const struct options *options, const char *name);
/* Iterates over a repeated option: returns the value after `previous`, or the first if NULL. */
const struct option_value *options_next(const struct options *options, const char *name,
                                        const struct option_value *previous);

/* These three parse the option's last value. An absent option leaves the result unchanged. */
bool options_count(const struct options *options, const char *name, uint64_t least, uint64_t most,
                   uint64_t *count, struct error *err);
bool options_duration(const struct options *options, const char *name, int64_t *duration_ms,
                      struct error *err);
bool options_size(const struct options *options, const char *name, uint64_t *bytes,
                  struct error *err);
bool options_apply_log_level(const struct options *options, struct error *err);

/* Prefixes err with the flag, variable or config line that set the option, and returns false. */
bool options_blame(const struct options *options, const char *name, struct error *err);
