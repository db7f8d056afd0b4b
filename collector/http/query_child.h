/* Answers one client's question in a process of its own, where its memory can be limited and it can
 * be killed at any moment. */
#pragma once
#include <sys/types.h>

#include "collector/query/open_source.h"

struct query_child_setup {
    struct source_address address;
    const char *question;
    const char *parameters; /* The URL's query, still encoded. */
    int body_fd, result_fd, outcome_fd;
};

/* The child exits with 0 after writing a JSON object with "type" and "summary" to outcome_fd, or
 * with an enum error_kind after writing its complaint there. */
bool query_child_start(const struct query_child_setup *setup, pid_t *pid, struct error *err);

/* Call early in main. Returns unless this process is such a child. */
void query_child_main(int argc, char **argv);
