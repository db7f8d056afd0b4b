/* Writes one-line messages to stderr, after the program's name. It is safe from any thread. */
#pragma once
#include "shared/base/error.h"

enum log_level {
    LOG_LEVEL_DEBUG,
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR,
};

void log_init(const char *program);
void log_set_level(enum log_level least);
bool log_parse_level(const char *text, enum log_level *level, struct error *err);

/* Escapes control characters, because messages quote names that come from other hosts. */
void log_write(enum log_level level, const char *format, ...) PRINTF_LIKE(2);

/* Shows a line that the next message overwrites. Does nothing unless stderr is a terminal. */
void log_progress(const char *format, ...) PRINTF_LIKE(1);
void log_progress_end(void);

#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)

/* Logs the error, and returns the exit status that goes with it. */
int log_failure(const struct error *err);
