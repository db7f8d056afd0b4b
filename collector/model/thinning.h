/* Thinning replaces rows of samples with a random few that stand for all of them.
 *
 * It works on one stratum at a time. A stratum is all the rows of one time bucket, host, event,
 * service and label set. These are its promises:
 *
 *  - The sums of `count` and of `weight` do not change, and a row that is kept has a count.
 *  - Every row keeps its count and weight on average, so the sum over any subset is unbiased.
 *  - A heavy stack keeps its exact sums, although its rows may be thinned among themselves.
 *  - If every weight is the count times one unit, that is still so afterwards.
 *
 * The module has no state, so any thread may call it. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define THINNING_MIN_ROWS 16 /* A stratum keeps about this many rows, whatever the factor. */

struct thinning_row {
    uint64_t stack_id, series_id, count, weight;
    /* An unbiased estimate of the variance that this row adds to a sum of weights by stack. It is 0
     * for the rows of a heavy stack, and it adds up when rows are merged or thinned again. */
    double variance;
    bool is_thinned; /* Thinning has changed the row's count or weight. */
};

/* Thins the rows of one stratum in place, and returns how many are left, at the start of the array.
 * The rows must be sorted by stack_id, and they keep their order. About count / factor are left. A
 * stratum whose counts or weights add up to more than INT64_MAX is left as it is. Give each stratum
 * its own seed, so that their errors are independent. */
size_t thinning_run(struct thinning_row *rows, size_t count, double factor, uint64_t seed);
