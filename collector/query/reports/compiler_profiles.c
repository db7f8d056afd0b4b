#include "collector/query/reports/compiler_profiles.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

#include "collector/query/exports.h"
#include "collector/query/reports/binary_reader.h"
#include "collector/store/stored_branches.h"
#include "shared/base/log.h"
#include "shared/base/sort.h"
#include "shared/base/text.h"

enum {
    MAX_LISTED_BINARIES = 3,
    MIN_BUILD_ID_DIGITS = 7,
    LISTED_BUILD_ID_DIGITS = 16,
    FEW_SAMPLES = 1000,
};

/* A sampled binary. The texts are borrowed from the profile. */
struct build {
    uint32_t number; /* That of its build-id in the profile. */
    const char *name, *build_id;
    uint64_t samples; /* Those whose leaf is in it. */
};
typedef ARRAY(struct build) build_list;

static const struct profile_frame *frame_of(const struct profile *profile, uint32_t node)
{
    return &profile->frames.items[profile->nodes.items[node].frame];
}

static int compare_builds(const void *left, const void *right)
{
    const struct build *a = left, *b = right;
    return COMPARE(b->samples, a->samples) ?: strcmp(a->build_id, b->build_id);
}

/* Lists the programs and libraries that hold the leaf of some stack, the hottest first. */
static void list_builds(const struct profile *profile, build_list *builds)
{
    SCOPED(map) indexes = {0};
    ARRAY_EACH (sample, profile->samples) {
        const struct profile_frame *leaf = frame_of(profile, sample->stack);
        const char *build_id = names_text(&profile->build_ids, leaf->build_id);
        if (!*build_id || profile->functions.items[leaf->function].kind != FRAME_USER)
            continue;
        uint64_t *index = map_slot(&indexes, MAP_KEY(0, leaf->build_id));
        if (*index == 0) {
            const char *name = profile_function_module(profile, leaf->function);
            ARRAY_PUSH(*builds, (struct build){leaf->build_id, name, build_id});
            *index = builds->count;
        }
        assert(builds->items);
        builds->items[*index - 1].samples += sample->cost.count;
    }
    ARRAY_SORT(*builds, compare_builds);
}

static bool is_called(const struct build *build, const char *module)
{
    const char *slash = strrchr(module, '/');
    return strcmp(build->name, slash ? slash + 1 : module) == 0 ||
           (strlen(module) >= MIN_BUILD_ID_DIGITS &&
            strncasecmp(build->build_id, module, strlen(module)) == 0);
}

static char *describe_builds(const build_list *builds, bool by_name)
{
    struct buffer text = {0};
    for (size_t i = 0; i < MIN(builds->count, MAX_LISTED_BINARIES); i++) {
        const struct build *build = &builds->items[i];
        buffer_printf(&text, "%s%.*s (%" PRIu64 " samples)", i ? ", " : "",
                      by_name ? 32 : LISTED_BUILD_ID_DIGITS,
                      by_name ? build->name : build->build_id, build->samples);
    }
    if (builds->count > MAX_LISTED_BINARIES)
        buffer_printf(&text, " and %zu more", builds->count - MAX_LISTED_BINARIES);
    return buffer_take_string(&text);
}

/* Another build's profile would be accepted and mislead, so the choice is never guessed. */
static bool choose_build(const struct profile *profile, const char *module, struct build *chosen,
                         struct error *err)
{
    AUTO_FREE build_list builds = {0};
    AUTO_FREE build_list matches = {0};
    list_builds(profile, &builds);
    ARRAY_EACH (build, builds)
        if (module && is_called(build, module))
            ARRAY_PUSH(matches, *build);
    if (matches.count == 1) {
        *chosen = matches.items[0];
        return true;
    }
    AUTO_FREE char *list = describe_builds(matches.count ? &matches : &builds, !matches.count);
    if (builds.count == 0)
        error_set(err, ERROR_INPUT, "no selected sample of %s is in a program or library",
                  profile->event);
    else if (!module)
        error_set(err, ERROR_USAGE, "this format is for one binary, which --module names: %s",
                  list);
    else if (matches.count == 0)
        error_set(err, ERROR_INPUT,
                  "no selected sample of %s is in a binary with the name or build-id '%s'; there "
                  "are %s",
                  profile->event, module, list);
    else
        error_set(err, ERROR_INPUT,
                  "%zu builds are called %s; give --module a build-id, or narrow the filters: %s",
                  matches.count, module, list);
    return false;
}

/* Samples can have different weights, as they do during a boost. This returns how many samples of
 * the average weight a cost amounts to. */
static uint64_t count_of(const struct profile *profile, uint64_t weight)
{
    double share = (double)weight / (double)MAX(profile->kept.weight, 1);
    return (uint64_t)fmax(1, round(fmin(share, 1) * (double)profile->kept.count));
}

static void add_weight(struct map *weights, uint64_t high, uint64_t low, uint64_t weight)
{
    if (weight > 0)
        *map_slot(weights, MAP_KEY(high, low)) += weight;
}

static void list_samples(const struct profile *profile, const struct build *build,
                         struct code_profile *code)
{
    SCOPED(map) leaves = {0};
    SCOPED(map) calls = {0};
    ARRAY_EACH (sample, profile->samples) {
        const struct profile_frame *leaf = frame_of(profile, sample->stack);
        if (leaf->build_id == build->number)
            add_weight(&leaves, 0, leaf->address, sample->cost.weight);
    }
    SCOPED(subtrees) subtrees = {0};
    subtrees_init(&subtrees, profile);
    for (uint32_t node = 1; node < profile->nodes.count; node++) {
        uint32_t parent = profile->nodes.items[node].parent;
        const struct profile_frame *callee = frame_of(profile, node);
        if (parent == 0 || callee->is_inlined ||
            frame_of(profile, parent)->build_id != build->number)
            continue;
        add_weight(&calls, frame_of(profile, parent)->address,
                   callee->build_id == build->number ? callee->address : BRANCH_ELSEWHERE,
                   subtrees_cost(&subtrees, node).weight);
    }
    MAP_EACH (entry, &leaves)
        ARRAY_PUSH(code->leaves,
                   (struct leaf_count){entry->key.low, count_of(profile, entry->value)});
    RADIX_SORT(code->leaves, offset);
    MAP_EACH (entry, &calls)
        ARRAY_PUSH(code->calls, (struct call_count){entry->key.high, entry->key.low,
                                                    count_of(profile, entry->value)});
}

/* Fills the request with branches or with samples, whichever are more, and sets *count to their
 * sum. */
static bool list_counts(struct report_context *context, const struct build *build,
                        struct code_profile *code, uint64_t *count, struct error *err)
{
    const struct profile *profile = &context->profile;
    struct interval range = {profile->start_time * 1000, profile->end_time * 1000};
    if (!store_read_branches(context->address->data_dir, build->build_id, range, &code->branches,
                             err))
        return false;
    *count = 0;
    ARRAY_EACH (branch, code->branches)
        *count += branch->count;
    if (*count >= build->samples)
        return true;
    if (*count > 0)
        report_note(context, "its %" PRIu64 " taken branches are left out, as too few", *count);
    ARRAY_FREE(code->branches);
    list_samples(profile, build, code);
    *count = 0;
    ARRAY_EACH (leaf, code->leaves)
        *count += leaf->count;
    return true;
}

static bool write_build(struct report_context *context, const struct build *build,
                        enum code_profile_format format, struct error *err)
{
    SCOPED(binary_reader) reader = {context->address};
    SCOPED(code_profile) code = {format, context->profile.event};
    struct binary_record binary;
    uint64_t count;
    log_progress("reading %s", build->name);
    if (!binary_reader_find(&reader, build->build_id, &binary, err) ||
        !list_counts(context, build, &code, &count, err) ||
        !inspector_profile_code(reader.inspector, &binary, &code, err))
        return false;
    fwrite(code.text.data, 1, code.text.size, context->output->out);
    bool has_branches = code.branches.count > 0;
    report_note(context, "%s (%s): %" PRIu64 " functions, from %" PRIu64 " of its %" PRIu64 " %s",
                build->name, build->build_id, code.function_count, code.used_count, count,
                has_branches ? "taken branches (LBR), on all hosts" : "samples, without LBR");
    if (!has_branches && count < FEW_SAMPLES)
        report_note(context, "with so few samples, code that does run will look cold; select a "
                             "longer time, or sample at a higher rate");
    return true;
}

static bool write_code_profile(struct report_context *context, enum code_profile_format format,
                               struct error *err)
{
    const struct profile *profile = &context->profile;
    if (profile->why_empty)
        return error_set(err, ERROR_INPUT, "there are no samples to make a profile of");
    if (event_type_of(profile->event).is_wait)
        return error_set(err, ERROR_USAGE,
                         "%s measures waiting, not running code; use --event cpu-clock or cycles",
                         profile->event);
    struct build build;
    if (!choose_build(profile, context->request->module, &build, err))
        return false;
    return write_build(context, &build, format, err) ||
           error_wrap(err, "%s (%.*s)", build.name, LISTED_BUILD_ID_DIGITS, build.build_id);
}

bool write_llvm_sample(struct report_context *context, struct error *err)
{
    return write_code_profile(context, CODE_PROFILE_LLVM, err);
}

bool write_bolt(struct report_context *context, struct error *err)
{
    return write_code_profile(context, CODE_PROFILE_BOLT, err);
}
