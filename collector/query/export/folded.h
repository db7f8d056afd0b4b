/* The folded format that flame graph tools read: "thread;outermost;...;leaf NUMBER". */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

struct folded_settings {
    bool weights;     /* The number is the weight, not the count of samples. */
    bool is_terminal; /* Control characters are escaped. */
};

/* A copy of the name that cannot end a frame or a line, as in the view `stacks`. */
char *folded_copy_name(const char *name);

/* Writes one line for each group and distinct stack, sorted frame by frame. Write errors are
 * left on the stream. */
void folded_write(const struct profile *profile, struct folded_settings settings, FILE *out);
