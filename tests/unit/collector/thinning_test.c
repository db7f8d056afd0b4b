#include "collector/model/thinning.h"

#include <math.h>

#include "shared/base/memory.h"
#include "tests/unit/shared/check.h"

enum {
    MAX_ROWS = 400,
    PERIOD_NS = 10101010,
    HEAVY_ROWS = 40, /* Stack 1 has this many rows, each of a different series. */
};

enum shape {
    CLOCK,
    TWO_RATES,
    WAITS,
    SOME_ZEROS,
    ALL_ZEROS,
    HUGE_WEIGHTS,
    HUGE_COUNTS,
    SHAPES
};

struct stratum {
    struct thinning_row rows[MAX_ROWS];
    size_t count;
};

/* A row's series_id is its index, so that it can be recognised after thinning. */
static struct stratum make_stratum(enum shape shape, size_t count, unsigned short seed)
{
    unsigned short random[3] = {seed, 7, (unsigned short)(seed * 31)};
    struct stratum stratum = {.count = count};
    for (size_t i = 0; i < count; i++) {
        uint64_t samples = (uint64_t)MIN(1 / pow(erand48(random), 0.7), 500);
        uint64_t wait_ns = (uint64_t)exp(5 + 8 * erand48(random));
        uint64_t huge = INT64_MAX / count - wait_ns * 1000000000 % (INT64_MAX / count / 2);
        uint64_t weights[SHAPES] = {
            [CLOCK] = samples * PERIOD_NS,
            [TWO_RATES] = samples * (i % 3 ? PERIOD_NS : PERIOD_NS / 5),
            [WAITS] = samples * wait_ns,
            [SOME_ZEROS] = i % 2 ? 0 : samples * (i % 5),
            [HUGE_WEIGHTS] = huge,
            [HUGE_COUNTS] = wait_ns,
        };
        bool is_heavy = count == MAX_ROWS && i < HEAVY_ROWS;
        stratum.rows[i] = (struct thinning_row){
            is_heavy ? 1 : 2 + i / 2, i, shape == HUGE_COUNTS ? huge : samples, weights[shape]};
    }
    return stratum;
}

static struct stratum thinned(struct stratum stratum, double factor, uint64_t seed)
{
    stratum.count = thinning_run(stratum.rows, stratum.count, factor, seed);
    return stratum;
}

/* Adds up the rows of the stacks from `first` to `last`. */
static struct thinning_row sum_of(const struct stratum *stratum, uint64_t first, uint64_t last)
{
    struct thinning_row sum = {0};
    for (const struct thinning_row *row = stratum->rows; row < stratum->rows + stratum->count;
         row++) {
        if (row->stack_id < first || row->stack_id > last)
            continue;
        sum.count += row->count;
        sum.weight += row->weight;
        sum.variance += row->variance;
    }
    return sum;
}

static void assert_same_sums(struct thinning_row a, struct thinning_row b)
{
    assert_int_equal(a.count, b.count);
    assert_int_equal(a.weight, b.weight);
}

TEST(sums_stay_exact_and_only_changed_rows_are_marked)
{
    for (unsigned short seed = 0; seed < 7000; seed++) {
        enum shape shape = seed % SHAPES;
        struct stratum before = make_stratum(shape, 1 + seed % MAX_ROWS, seed);
        struct stratum after = thinned(before, (double[]){1.1, 2, 10, 1e9}[seed / 400 % 4], seed);
        assert_same_sums(sum_of(&after, 0, UINT64_MAX), sum_of(&before, 0, UINT64_MAX));
        for (size_t i = 0; i < after.count; i++) {
            const struct thinning_row *row = &after.rows[i], *old = &before.rows[row->series_id];
            assert_true(i == 0 || row[-1].series_id < row->series_id);
            assert_int_equal(row->stack_id, old->stack_id);
            assert_true(row->count >= 1 && row->variance >= 0);
            assert_int_equal(row->is_thinned,
                             row->count != old->count || row->weight != old->weight);
            assert_true(row->is_thinned || row->variance == 0);
            assert_true(shape != CLOCK || row->weight == row->count * PERIOD_NS);
            assert_true(old->weight > 0 || row->weight == 0);
        }
    }
}

TEST(about_one_row_in_factor_is_kept_but_enough_to_read)
{
    for (unsigned short seed = 0; seed < 700; seed++) {
        struct stratum before = make_stratum(seed % SHAPES, MAX_ROWS, seed);
        /* A heavy stack needs two rows to keep both sums if its weight per sample varies. */
        assert_in_range(thinned(before, 4, seed).count, 95, seed % SHAPES == CLOCK ? 125 : 200);
        assert_in_range(thinned(before, 1000, seed).count, 14, 2 * THINNING_MIN_ROWS);
        assert_int_equal(thinned(before, 1, seed).count, MAX_ROWS);
        before.count = THINNING_MIN_ROWS;
        assert_int_equal(thinned(before, 1000, seed).count, THINNING_MIN_ROWS);
    }
}

TEST(a_heavy_stack_stays_exact_even_if_each_of_its_rows_is_light)
{
    for (unsigned short seed = 0; seed < 700; seed++) {
        struct stratum before = make_stratum(seed % SHAPES, MAX_ROWS, seed);
        struct stratum after = thinned(before, 8, seed);
        assert_same_sums(sum_of(&after, 1, 1), sum_of(&before, 1, 1));
        assert_true(sum_of(&after, 1, 1).variance == 0);
        assert_int_not_equal(after.rows[HEAVY_ROWS / 2].stack_id, 1);
    }
}

TEST(sums_that_overflow_are_left_alone)
{
    struct stratum before = make_stratum(CLOCK, MAX_ROWS, 1);
    before.rows[7].weight = before.rows[8].weight = before.rows[9].weight = INT64_MAX;
    assert_int_equal(thinned(before, 10, 1).count, MAX_ROWS);
}

struct moments {
    double sum, squares;
};

static void moments_add(struct moments *moments, uint64_t value, uint64_t truth)
{
    double error = (double)value - (double)truth;
    moments->sum += error;
    moments->squares += error * error;
}

/* A bias would grow with the number of runs, whereas noise grows with its square root. */
static void assert_unbiased(struct moments moments)
{
    assert_true(fabs(moments.sum) <= 4.5 * sqrt(moments.squares));
}

/* Small strata are the hard case, because the last two rows of a pool matter most there. */
TEST(every_row_keeps_its_count_and_weight_on_average)
{
    enum {
        ROWS = 36,
        RUNS = 20000
    };
    for (enum shape shape = 0; shape < SHAPES; shape++) {
        struct stratum before = make_stratum(shape, ROWS, (unsigned short)shape);
        for (size_t i = 0; i < 8; i++)
            before.rows[i].stack_id = 1;
        struct moments counts[ROWS] = {0}, weights[ROWS] = {0};
        for (uint64_t seed = 0; seed < RUNS; seed++) {
            struct stratum after = thinned(before, 10, seed);
            struct thinning_row rows[ROWS] = {0};
            for (size_t i = 0; i < after.count; i++)
                rows[after.rows[i].series_id] = after.rows[i];
            for (size_t i = 0; i < ROWS; i++) {
                moments_add(&counts[i], rows[i].count, before.rows[i].count);
                moments_add(&weights[i], rows[i].weight, before.rows[i].weight);
            }
        }
        for (size_t i = 0; i < ROWS; i++) {
            assert_unbiased(counts[i]);
            assert_unbiased(weights[i]);
        }
    }
}

/* Returns the real variance of the weight of some stacks, as a percentage of the stated one. */
static unsigned real_to_stated_percent(enum shape shape, uint64_t last_stack, bool thins_twice)
{
    struct stratum before = make_stratum(shape, MAX_ROWS, 5);
    struct moments weight = {0};
    double stated = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        struct stratum after = thinned(before, thins_twice ? 3 : 8, seed);
        if (thins_twice)
            after = thinned(after, 3, ~seed);
        struct thinning_row part = sum_of(&after, 0, last_stack);
        moments_add(&weight, part.weight, sum_of(&before, 0, last_stack).weight);
        stated += part.variance * (1 - part.variance / sum_of(&after, 0, UINT64_MAX).variance);
    }
    assert_unbiased(weight);
    return (unsigned)(100 * weight.squares / stated);
}

TEST(the_stated_variance_is_the_real_one)
{
    static const enum shape shapes[] = {CLOCK, TWO_RATES, WAITS, SOME_ZEROS, HUGE_WEIGHTS};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        assert_in_range(real_to_stated_percent(shapes[i], 30, false), 85, 115);
        assert_in_range(real_to_stated_percent(shapes[i], 110, false), 85, 115);
        assert_in_range(real_to_stated_percent(shapes[i], 110, true), 85, 115);
    }
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(sums_stay_exact_and_only_changed_rows_are_marked),
                     cmocka_unit_test(about_one_row_in_factor_is_kept_but_enough_to_read),
                     cmocka_unit_test(a_heavy_stack_stays_exact_even_if_each_of_its_rows_is_light),
                     cmocka_unit_test(sums_that_overflow_are_left_alone),
                     cmocka_unit_test(every_row_keeps_its_count_and_weight_on_average),
                     cmocka_unit_test(the_stated_variance_is_the_real_one));
}
