/* Thinning is threshold sampling, balanced on both count and weight.
 *
 * 1. Each row gets a size, which is mostly its share of the stratum's weight. Rows at or above a
 *    threshold are left alone. A smaller row is kept with the probability size / threshold, and is
 *    then scaled up by the inverse. The threshold is chosen to leave the wanted number of rows.
 *
 * 2. The smaller rows form pools, and each pool keeps its exact sums. A heavy stack, whose rows
 *    together reach the threshold, has a pool of its own. All other rows share one.
 *
 * 3. A pool is sampled by the cube method (Deville and Tillé, 2004). Three rows at a time trade
 *    probability in the one direction that changes neither sum, until one of them reaches 0 or 1.
 *    The trade goes forwards or backwards at random, with odds that make its mean zero. Two rows
 *    with the same weight per sample can trade without a third, which is the pivotal method. The
 *    rows come in random order, so that the error does not depend on how stacks are numbered.
 *
 * 4. Up to two rows end between 0 and 1, and are kept with the scale that they have reached. If
 *    that leaves one with less than one sample, it is raised to one or dropped, at random.
 *
 * 5. Counts and weights are rounded at random to integers that have the pool's sums.
 *
 * No step changes the mean of any row, which is why all estimates are unbiased. It also gives the
 * variance: if a weight w becomes X, then the mean of X * (X - w) is the variance of X. */
#include "collector/model/thinning.h"

#include <math.h>

#include "shared/base/memory.h"

/* The part of a row's size that comes from its count. It gives rows without weight a chance, and
 * bounds the error of counts. */
#define COUNT_SHARE 0.1

/* A row in a pool. */
struct candidate {
    size_t row;
    double size;
    double slope;  /* The part of `size` that comes from the weight, from 0 to 1. */
    double chance; /* The probability that the row is kept, given the trades so far. */
};

/* A row that is kept, before rounding. */
struct survivor {
    size_t row;
    double count, weight;
};

struct pool {
    ARRAY(struct candidate) candidates;
    double size, largest_size;
    uint64_t count, weight;
    uint64_t unit; /* The weight of each sample, unless has_mixed_units. */
    bool has_mixed_units;
};

struct thinning {
    struct thinning_row *rows;
    bool *is_dropped; /* Has an entry for each row, as `sizes` does. */
    double *sizes;
    double size_per_weight, threshold;
    uint64_t random_state;
    struct pool light, heavy;
    ARRAY(struct survivor) survivors;
};

static void thinning_deinit(struct thinning *thinning)
{
    free(thinning->is_dropped);
    free(thinning->sizes);
    ARRAY_FREE(thinning->light.candidates);
    ARRAY_FREE(thinning->heavy.candidates);
    ARRAY_FREE(thinning->survivors);
}

/* Returns a number from 0 up to, but not including, 1. The generator is SplitMix64. */
static double random_fraction(struct thinning *thinning)
{
    uint64_t bits = thinning->random_state += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return (double)((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

/* Returns false if the sums are too large to be kept exact, or if there are no samples. */
static bool measure_rows(struct thinning *thinning, size_t count)
{
    const struct thinning_row *rows = thinning->rows;
    unsigned __int128 samples = 0, weight = 0;
    for (size_t i = 0; i < count; i++) {
        samples += rows[i].count;
        weight += rows[i].weight;
    }
    if (samples == 0 || samples > INT64_MAX || weight > INT64_MAX)
        return false;
    double size_per_sample = COUNT_SHARE / (double)samples;
    thinning->size_per_weight = weight ? (1 - COUNT_SHARE) / (double)weight : 0;
    for (size_t i = 0; i < count; i++)
        thinning->sizes[i] = (double)rows[i].count * size_per_sample +
                             (double)rows[i].weight * thinning->size_per_weight;
    return true;
}

/* Returns the threshold at which min(1, size / threshold) adds up to `wanted`. Each round leaves
 * more rows at or above the threshold, and shares the remaining places among the others. */
static double find_threshold(const double *sizes, size_t count, size_t wanted)
{
    double threshold = INFINITY;
    for (;;) {
        size_t large = 0;
        double small_size = 0;
        for (size_t i = 0; i < count; i++) {
            large += sizes[i] >= threshold;
            small_size += sizes[i] >= threshold ? 0 : sizes[i];
        }
        if (large >= wanted)
            return threshold;
        double lower = small_size / (double)(wanted - large);
        if (lower >= threshold)
            return threshold;
        threshold = lower;
    }
}

static void pool_add(struct thinning *thinning, struct pool *pool, size_t index)
{
    const struct thinning_row *row = &thinning->rows[index];
    double size = thinning->sizes[index];
    if (pool->candidates.count == 0)
        *pool = (struct pool){pool->candidates, .unit = row->weight / row->count};
    pool->has_mixed_units |= (unsigned __int128)row->count * pool->unit != row->weight;
    pool->size += size;
    pool->largest_size = MAX(pool->largest_size, size);
    pool->count += row->count;
    pool->weight += row->weight;
    double slope = (double)row->weight * thinning->size_per_weight / size;
    ARRAY_PUSH(pool->candidates, (struct candidate){index, size, slope});
}

static void pool_shuffle(struct thinning *thinning, struct pool *pool)
{
    struct candidate *items = pool->candidates.items;
    for (size_t last = 1; last < pool->candidates.count; last++) {
        size_t place = (size_t)(random_fraction(thinning) * (double)(last + 1));
        struct candidate moved = items[last];
        items[last] = items[place];
        items[place] = moved;
    }
}

/* Moves the chances of two or three candidates along `direction` or against it, until one of them
 * reaches 0 or 1. */
static inline void trade(struct thinning *thinning, struct candidate **traders,
                         const double *direction, size_t count)
{
    double room[2] = {INFINITY, INFINITY}; /* How far they can move along it, and against it. */
    size_t limiter[2] = {0, 0};
    for (size_t i = 0; i < count; i++) {
        if (direction[i] == 0)
            continue;
        double speed = 1 / fabs(direction[i]);
        double to_bound[2] = {traders[i]->chance * speed, (1 - traders[i]->chance) * speed};
        for (size_t way = 0; way < 2; way++) {
            double distance = to_bound[(direction[i] > 0) != way];
            limiter[way] = distance < room[way] ? i : limiter[way];
            room[way] = MIN(distance, room[way]);
        }
    }
    size_t way = random_fraction(thinning) * (room[0] + room[1]) >= room[1];
    double step = way ? -room[1] : room[0];
    for (size_t i = 0; i < count; i++)
        traders[i]->chance += step * direction[i];
    traders[limiter[way]]->chance = step * direction[limiter[way]] > 0;
}

/* Removes the candidates whose fate is decided, and returns how many are left. */
static inline size_t keep_undecided(struct candidate **traders, size_t count)
{
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        traders[left] = traders[i];
        left += traders[i]->chance > 0 && traders[i]->chance < 1;
    }
    return left;
}

/* Decides the fate of all candidates but at most two, and lists those that are not dropped. */
static void choose_survivors(struct thinning *thinning, struct pool *pool, double threshold)
{
    struct candidate *traders[3];
    size_t count = 0;
    ARRAY_EACH (candidate, pool->candidates) {
        candidate->chance = candidate->size / threshold;
        traders[count++] = candidate;
        if (count == 3) {
            double a = traders[0]->slope, b = traders[1]->slope, c = traders[2]->slope;
            trade(thinning, traders, (double[]){b - c, c - a, a - b}, 3);
            count = keep_undecided(traders, 3);
        }
        if (count == 2 && (!pool->has_mixed_units || traders[0]->slope == traders[1]->slope)) {
            trade(thinning, traders, (double[]){1, -1}, 2);
            count = keep_undecided(traders, 2);
        }
    }
    thinning->survivors.count = 0;
    ARRAY_EACH (candidate, pool->candidates) {
        if (candidate->chance <= 0)
            continue;
        const struct thinning_row *row = &thinning->rows[candidate->row];
        double scale = candidate->chance * threshold / candidate->size;
        ARRAY_PUSH(thinning->survivors,
                   (struct survivor){candidate->row, (double)row->count * scale,
                                     (double)row->weight * scale});
    }
}

/* Returns the part of a survivor's count that it can give away and still have one sample. */
static double spare_count(const struct survivor *survivor)
{
    return MAX(survivor->count - 1, 0);
}

/* Raises a survivor that has less than one sample to one, or else sets its count to 0. The others
 * make up the difference in proportion. They can afford it, because the pool began with at least
 * one whole sample of each row. */
static void settle_fraction(struct thinning *thinning, struct survivor *small)
{
    double other_count = 0, other_weight = 0;
    ARRAY_EACH (other, thinning->survivors) {
        other_count += spare_count(other);
        other_weight += other == small ? 0 : other->weight;
    }
    struct survivor settled = {small->row};
    if (random_fraction(thinning) < small->count)
        settled = (struct survivor){small->row, 1, small->weight / small->count};
    double count_change = other_count > 0 ? (small->count - settled.count) / other_count : 0;
    double weight_change = other_weight > 0 ? (small->weight - settled.weight) / other_weight : 0;
    ARRAY_EACH (other, thinning->survivors) {
        other->count += spare_count(other) * MAX(count_change, -1);
        other->weight += other->weight * MAX(weight_change, -1);
    }
    *small = settled;
}

/* Splits an integer in proportion to a series of real parts. It rounds their running sum, shifted
 * by a random offset, so that each share is right on average and the shares add up exactly. */
struct rounding {
    uint64_t total, given;
    double all_parts, parts_so_far, offset;
};

static uint64_t next_share(struct rounding *rounding, double part)
{
    rounding->parts_so_far += part;
    uint64_t through = rounding->total;
    if (rounding->parts_so_far < rounding->all_parts) {
        double exact = rounding->parts_so_far / rounding->all_parts * (double)rounding->total;
        through = MIN((uint64_t)(exact + rounding->offset), rounding->total);
    }
    uint64_t share = through - rounding->given;
    rounding->given = through;
    return share;
}

static void rewrite_row(struct thinning_row *row, uint64_t count, uint64_t weight,
                        bool is_stack_exact)
{
    double before = (double)row->weight, after = (double)weight;
    if (before > 0)
        row->variance *= after / before;
    /* Only the last two rows of a pool can lose weight, and ignoring that errs on the safe side. */
    if (!is_stack_exact && after > before)
        row->variance += after * (after - before);
    row->is_thinned |= count != row->count || weight != row->weight;
    row->count = count;
    row->weight = weight;
}

static void write_survivors(struct thinning *thinning, const struct pool *pool)
{
    struct rounding counts = {pool->count, .offset = random_fraction(thinning)};
    struct rounding weights = {pool->weight, .offset = random_fraction(thinning)};
    ARRAY_EACH (survivor, thinning->survivors) {
        counts.total -= survivor->count > 0;
        counts.all_parts += spare_count(survivor);
        weights.all_parts += survivor->weight;
    }
    ARRAY_EACH (survivor, thinning->survivors) {
        if (survivor->count == 0)
            continue;
        uint64_t count = 1 + next_share(&counts, spare_count(survivor));
        uint64_t weight =
            pool->has_mixed_units ? next_share(&weights, survivor->weight) : count * pool->unit;
        rewrite_row(&thinning->rows[survivor->row], count, weight, pool == &thinning->heavy);
        thinning->is_dropped[survivor->row] = false;
    }
}

/* Thins the pool's rows among themselves, and empties the pool. */
static void pool_thin(struct thinning *thinning, struct pool *pool)
{
    double wanted = MAX(round(pool->size / thinning->threshold), 1);
    /* It takes two rows to keep both sums if the weight per sample varies. */
    if ((double)pool->candidates.count > MAX(wanted, pool->has_mixed_units ? 2 : 1)) {
        ARRAY_EACH (candidate, pool->candidates)
            thinning->is_dropped[candidate->row] = true; /* write_survivors takes this back. */
        pool_shuffle(thinning, pool);
        choose_survivors(thinning, pool, MAX(pool->size / wanted, pool->largest_size));
        ARRAY_EACH (survivor, thinning->survivors)
            if (survivor->count < 1)
                settle_fraction(thinning, survivor);
        write_survivors(thinning, pool);
    }
    pool->candidates.count = 0;
}

size_t thinning_run(struct thinning_row *rows, size_t count, double factor, uint64_t seed)
{
    if (count <= THINNING_MIN_ROWS || !(factor > 1))
        return count;
    size_t wanted = MAX((size_t)ceil((double)count / factor), THINNING_MIN_ROWS);
    SCOPED(thinning) thinning = {rows, NEW_ARRAY(bool, count), NEW_ARRAY(double, count)};
    /* The seed is mixed first, so that similar seeds do not give overlapping sequences. */
    thinning.random_state = seed;
    thinning.random_state = (uint64_t)(random_fraction(&thinning) * 0x1p64);
    if (wanted >= count || !measure_rows(&thinning, count))
        return count;
    thinning.threshold = find_threshold(thinning.sizes, count, wanted);

    ARRAY_RESERVE(thinning.light.candidates, count);
    for (size_t first = 0, end = 0; first < count; first = end) {
        double stack_size = 0;
        for (; end < count && rows[end].stack_id == rows[first].stack_id; end++)
            stack_size += thinning.sizes[end];
        struct pool *pool = stack_size >= thinning.threshold ? &thinning.heavy : &thinning.light;
        for (size_t i = first; i < end; i++)
            if (thinning.sizes[i] < thinning.threshold && rows[i].count > 0)
                pool_add(&thinning, pool, i);
        if (pool == &thinning.heavy)
            pool_thin(&thinning, pool);
    }
    pool_thin(&thinning, &thinning.light);

    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (!thinning.is_dropped[i])
            rows[kept++] = rows[i];
    return kept;
}
