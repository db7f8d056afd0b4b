/* A list of labels with distinct keys; all zeroes is an empty one. It owns its strings. */
#pragma once
#include "shared/buffer.h"

struct label {
    char *key, *value;
};

struct labels {
    ARRAY(struct label) list;
};

void labels_deinit(struct labels *labels);
void labels_set(struct labels *labels, const char *key, const char *value);
/* Replaces the contents of to. */
void labels_copy(struct labels *to, const struct labels *from);
void labels_pack(const struct labels *labels, struct buffer *out);
