/* Runs one client's SQL in a process of its own, where its memory can be limited and it can be
 * killed at any moment. */
#pragma once
#include <stdint.h>
#include <sys/types.h>

#include "shared/error.h"

struct sql_child_setup {
    const char *data_dir, *format;
    uint64_t row_limit, terminal_width; /* 0 for none. */
    int query_fd, result_fd, complaint_fd;
};

/* The child exits with 0, or with an enum error_kind after writing its complaint. */
bool sql_child_start(const struct sql_child_setup *setup, pid_t *pid, struct error *err);

/* Call early in main. Returns unless this process is such a child. */
void sql_child_main(int argc, char **argv);
