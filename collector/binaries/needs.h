/* The dwz and dwo files that one binary lacks, as a set by id. All zeroes is an empty one. */
#pragma once
#include "collector/model/binary.h"
#include "shared/base/memory.h"

struct needs {
    ARRAY(struct companion) list;
    struct map places; /* id -> index in list, plus one */
};

void needs_deinit(struct needs *needs);                                 /* Leaves it empty. */
bool needs_add(struct needs *needs, const struct companion *companion); /* False if it is there. */
/* False if it is not there. */
bool needs_take(struct needs *needs, const struct binary_id *id, struct companion *taken);
