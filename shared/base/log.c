#include "shared/base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "shared/base/text.h"

#define ERASE_LINE "\r\033[K"

static const char *const level_names[] = {"debug", "info", "warning", "error"};
static const char *program_name = "farstack";
static enum log_level least_level = LOG_LEVEL_INFO;
static atomic_bool progress_shown;

void log_init(const char *program)
{
    program_name = program;
}

void log_set_level(enum log_level least)
{
    least_level = least;
}

bool log_parse_level(const char *text, enum log_level *level, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(level_names); i++) {
        if (strcasecmp(text, level_names[i]) == 0) {
            *level = (enum log_level)i;
            return true;
        }
    }
    return error_set(err, ERROR_USAGE, "'%s' is not debug, info, warning or error", text);
}

static void emit(const char *tag, bool is_progress, const char *format, va_list args)
{
    int saved_errno = errno;
    char text[2048];
    vsnprintf(text, sizeof text, format, args);

    SCOPED_BUFFER line = {0};
    if (atomic_exchange(&progress_shown, is_progress))
        buffer_append_string(&line, ERASE_LINE);
    buffer_printf(&line, "%s: %s%s", program_name, tag ? tag : "", tag ? ": " : "");
    text_append_printable(&line, text);
    if (!is_progress)
        buffer_append_byte(&line, '\n');
    fwrite(line.data, 1, line.size, stderr);
    errno = saved_errno;
}

void log_write(enum log_level level, const char *format, ...)
{
    if (level < least_level)
        return;
    va_list args;
    va_start(args, format);
    emit(level == LOG_LEVEL_INFO ? NULL : level_names[level], false, format, args);
    va_end(args);
}

void log_progress(const char *format, ...)
{
    if (!isatty(STDERR_FILENO))
        return;
    va_list args;
    va_start(args, format);
    emit(NULL, true, format, args);
    va_end(args);
}

void log_progress_end(void)
{
    if (atomic_exchange(&progress_shown, false))
        fputs(ERASE_LINE, stderr);
}

int log_failure(const struct error *err)
{
    log_error("%s", err->text);
    return err->kind == ERROR_USAGE ? 2 : 1;
}
