#include <ctype.h>
#include <locale.h>
#include <stdio.h>

#include "collector/cli/ask.h"
#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/cli/http_client.h"
#include "collector/http/query_child.h"
#include "collector/inspector/inspector.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

static const struct subcommand *const debuginfo_commands[] = {
    &debuginfo_add_command,
    &debuginfo_list_command,
    &debuginfo_missing_command,
    NULL,
};

static const struct subcommand debuginfo_group = {
    .name = "debuginfo",
    .brief = "add debug files, and see which are missing",
    .syntax.program = "farstack debuginfo",
    .syntax.summary = "Manages the binaries and debug files that give frames their names.",
    .members = debuginfo_commands,
};

static const struct subcommand *const commands[] = {
    &record_command,
    &import_command,
    &top_command,
    &stacks_command,
    &callers_command,
    &callees_command,
    &lines_command,
    &timeline_command,
    &diff_command,
    &outliers_command,
    &export_command,
    &serve_command,
    &sql_command,
    &status_command,
    &debuginfo_group,
    &backup_command,
    NULL,
};

static const struct subcommand farstack = {
    .syntax.program = "farstack",
    .syntax.summary = "Records profiles, and reports on what a farstack collector has stored.",
    .members = commands,
};

static void print_help(const struct subcommand *group, FILE *out)
{
    const char *program = group->syntax.program;
    fprintf(out, "Usage: %s COMMAND [OPTIONS]\n\n%s\n\nCommands:\n", program,
            group->syntax.summary);
    for (const struct subcommand *const *member = group->members; *member; member++)
        fprintf(out, "  %-11s%s\n", (*member)->name, (*member)->brief);
    fprintf(out,
            "\nOptions:\n"
            "  -h, --help     show this text; '%s COMMAND --help' shows a command's options\n"
            "      --version  show the version\n",
            program);
    if (group == &farstack)
        fputs("\nTo begin:\n"
              "  farstack record -- ./my-program\n"
              "  farstack top\n",
              out);
}

static const struct subcommand *find_member(const struct subcommand *group, const char *name,
                                            struct error *err)
{
    struct text_guess guess = {.word = name};
    for (const struct subcommand *const *member = group->members; *member; member++) {
        if (strcmp((*member)->name, name) == 0)
            return *member;
        text_guess_consider(&guess, (*member)->name);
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

static struct options_syntax syntax_of(const struct subcommand *command)
{
    struct options_syntax syntax = command->syntax;
    if (!command->question)
        return syntax;
    size_t count = syntax.groups[0] != NULL;
    for (size_t i = 0; i < QUESTION_OPTION_GROUPS && command->question->options[i]; i++)
        syntax.groups[count++] = command->question->options[i];
    syntax.groups[count++] = cli_source_options;
    syntax.groups[count++] = http_client_options;
    syntax.groups[count++] = cli_clickhouse_options;
    syntax.groups[count] = clickhouse_access_options;
    return syntax;
}

static bool ask_plainly(const struct question *question, struct options *options, struct error *err)
{
    if (options->operand_count > 1)
        return error_set(err, ERROR_USAGE,
                         "unexpected argument '%s'; name one function, in quotes if it has spaces",
                         options->operands[1]);
    if (options->operand_count > 0)
        options_add(options, question_find_option(question, "function"), options->operands[0],
                    "FUNCTION", err);
    SCOPED(asked) asked = {question, options};
    return ask(&asked, err);
}

/* argv starts at the command's name. */
static bool run_command(const struct subcommand *command, int argc, char **argv, struct error *err)
{
    /* SQL may start with a comment, which a space keeps from looking like an option. */
    AUTO_FREE char *commented = NULL;
    for (int i = 1; command == &sql_command && i < argc && !commented; i++)
        if (text_starts_with(argv[i], "--") &&
            isspace((unsigned char)argv[i][2 + strcspn(argv[i] + 2, "= \t\r\n")]))
            argv[i] = commented = string_format(" %s", argv[i]);
    SCOPED(options) options = {0};
    struct options_syntax syntax = syntax_of(command);
    if (!options_parse(&options, &syntax, argc, argv, err))
        return false;
    if (options.answered)
        return true;
    if (options.operand_count > 0 && !command->takes_operands)
        return error_set(err, ERROR_USAGE, "unexpected argument '%s'; see '%s --help'",
                         options.operands[0], command->syntax.program);
    return command->run ? command->run(&options, err)
                        : ask_plainly(command->question, &options, err);
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

/* Follows the words down to a command, and returns the exit status. */
static int run(int argc, char **argv)
{
    struct error err;
    const struct subcommand *command = &farstack;
    bool wants_help = false;
    for (; command->members && argc > 1; argc--, argv++) {
        if (strcmp(argv[1], "--version") == 0) {
            puts("farstack " FARSTACK_VERSION);
            return 0;
        }
        if (is_help(argv[1]))
            wants_help = true;
        else if (!(command = find_member(command, argv[1], &err)))
            return log_failure(&err);
    }
    if (command->members) {
        print_help(command, wants_help ? stdout : stderr);
        return wants_help ? 0 : 2;
    }
    bool succeeded = wants_help ? run_command(command, 2, (char *[]){argv[0], "--help", NULL}, &err)
                                : run_command(command, argc, argv, &err);
    return succeeded ? 0 : log_failure(&err);
}

int main(int argc, char **argv)
{
    log_init("farstack");
    inspector_main(argc, argv);
    query_child_main(argc, argv);
    setlocale(LC_CTYPE, "C.UTF-8"); /* Stored text is UTF-8, whatever the user's locale. */
    int status = run(argc, argv);
    struct error err;
    return status != 0 || cli_flush(stdout, "standard output", &err) ? status : log_failure(&err);
}
