/* Asks a question of --data or of --server, and prints the answer. */
#pragma once
#include "collector/query/questions/question.h"

struct asked {
    const struct question *question;
    const struct options *options;
    const char *sql; /* For the question that takes it. */
    FILE *out;       /* NULL for stdout. */
    json_t *summary; /* The result, which asked_deinit releases. */
};

bool ask(struct asked *asked, struct error *err);
void asked_deinit(struct asked *asked);
