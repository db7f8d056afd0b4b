/* Writes the folded format that flame graph tools read: "thread;outermost;...;leaf NUMBER". */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

struct folded_settings {
    bool weights;     /* Each line ends in the weight, and not the count of samples. */
    bool is_terminal; /* Control characters are escaped. */
};

/* Returns a copy of the name with ';' and newlines replaced as the view `stacks` replaces them,
 * because they would end a frame or a line. The caller frees the copy. */
char *folded_copy_name(const char *name);

/* Writes one line for each thread name and distinct stack, sorted frame by frame. The caller checks
 * the stream for write errors. */
void folded_write(const struct profile *profile, struct folded_settings settings, FILE *out);
