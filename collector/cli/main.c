#include <locale.h>
#include <stdio.h>

#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "shared/log.h"
#include "shared/text.h"

static const struct subcommand *const commands[] = {
    &record_command, &import_command, &top_command,    &stacks_command,
    &export_command, &sql_command,    &status_command,
};

static void print_help(FILE *out)
{
    fputs("Usage: farstack COMMAND [OPTIONS]\n\n"
          "Records profiles, and reports on what a farstack collector has stored.\n\n"
          "Commands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-8s%s\n", commands[i]->name, commands[i]->brief);
    fputs("\nOptions:\n"
          "  -h, --help     show this text; 'farstack COMMAND --help' shows a command's options\n"
          "      --version  show the version\n\n"
          "To begin:\n"
          "  farstack record -- ./my-program\n"
          "  farstack top\n",
          out);
}

static const struct subcommand *find_command(const char *name, struct error *err)
{
    struct text_guess guess = {.word = name};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(commands[i]->name, name) == 0)
            return commands[i];
        text_guess_consider(&guess, commands[i]->name);
    }
    if (*name == '-')
        error_set(err, ERROR_USAGE,
                  "unknown option '%s'; options follow the command, see 'farstack --help'", name);
    else if (guess.best)
        error_set(err, ERROR_USAGE, "unknown command '%s'; did you mean '%s'?", name, guess.best);
    else
        error_set(err, ERROR_USAGE, "unknown command '%s'; see 'farstack --help'", name);
    return NULL;
}

/* argv starts at the command's name. */
static bool run_command(int argc, char **argv, struct error *err)
{
    const struct subcommand *command = find_command(argv[0], err);
    SCOPED(options) options = {0};
    if (!command || !options_parse(&options, &command->syntax, argc, argv, err))
        return false;
    if (options.answered)
        return true;
    if (options.operand_count > 0 && !command->takes_operands)
        return error_set(err, ERROR_USAGE, "unexpected argument '%s'; see '%s --help'",
                         options.operands[0], command->syntax.program);
    return command->run(&options, err);
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static bool run(int argc, char **argv, struct error *err)
{
    if (strcmp(argv[0], "--version") == 0)
        puts("farstack " FARSTACK_VERSION);
    else if (!is_help(argv[0]))
        return run_command(argc, argv, err);
    else if (argc > 1 && !is_help(argv[1]))
        return run_command(2, (char *[]){argv[1], "--help", NULL}, err);
    else
        print_help(stdout);
    return true;
}

int main(int argc, char **argv)
{
    log_init("farstack");
    setlocale(LC_CTYPE, "C.UTF-8"); /* Stored text is UTF-8, whatever the user's locale. */
    if (argc < 2) {
        print_help(stderr);
        return 2;
    }
    struct error err;
    bool succeeded = run(argc - 1, argv + 1, &err) && cli_flush(stdout, "standard output", &err);
    return succeeded ? 0 : error_report(&err);
}
