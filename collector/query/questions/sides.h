/* The two profiles of a comparison, from the options "base" and "to" and the plain filters. */
#pragma once
#include "collector/query/questions/answering.h"

struct sides {
    struct profile base, to;
};

/* The sides start as zeroes. Both get the same event. */
bool sides_load(struct sides *sides, struct inquiry *inquiry, struct error *err);
void sides_deinit(struct sides *sides);
