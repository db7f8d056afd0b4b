/* The binary supplies a row for every instruction or every line with code, and the profile supplies
 * the costs. A sampled site that the binary does not explain gets a row of its own, so no cost is
 * left out. */
#include "collector/query/annotate/listing.h"

#include <inttypes.h>
#include <math.h>

#include "collector/profile/uncertainty.h"

struct entry {
    struct annotated_row row;
    size_t build;
    /* Within a build, instructions are in order of offset, and lines are in their costliest file
     * first. This is the offset, or falls as the file's weight grows. */
    uint64_t rank;
};

struct listing {
    struct annotation *annotation;
    const struct profile *profile;
    ARRAY(struct entry) entries;
    uint32_t *frame_entries; /* For each frame of the profile, an entry's index plus one, or 0. */

    /* These describe the build that is being added. */
    const struct sampled_build *build;
    size_t build_number;
    struct map numbers; /* Maps what identifies a row to its entry's index plus one. */
};

static void listing_deinit(struct listing *listing)
{
    ARRAY_FREE(listing->entries);
    free(listing->frame_entries);
    map_deinit(&listing->numbers);
}

static const char *keep(struct listing *listing, const char *text)
{
    return text && *text ? names_copy(&listing->annotation->strings, text) : NULL;
}

static const char *keep_hex(struct listing *listing, uint64_t number)
{
    AUTO_FREE char *text = string_format("0x%" PRIx64, number);
    return keep(listing, text);
}

/* Returns a row with the lines of some frames, which end with the function's own. */
static struct annotated_row row_of_frames(struct listing *listing, const struct frame *frames,
                                          size_t own)
{
    struct annotated_row row = {
        .module = keep(listing, listing->build->module),
        .build_id = keep(listing, listing->build->build_id),
        .line = {keep(listing, frames[own].file), frames[own].line},
        .instruction_count = -1,
    };
    if (own == 0)
        return row;
    SCOPED_BUFFER calls = {0};
    for (size_t i = own; i-- > 0;)
        buffer_printf(&calls, "%s%s", frames[i].function ?: "?", i ? INLINED_SEPARATOR : "");
    row.inlined = keep(listing, buffer_string(&calls));
    row.inlined_line = (struct annotated_line){keep(listing, frames[0].file), frames[0].line};
    return row;
}

static struct annotated_row row_of_site(struct listing *listing, const struct sampled_site *site)
{
    const struct profile *profile = listing->profile;
    size_t own = site->own - site->innermost;
    AUTO_FREE struct frame *frames = NEW_ARRAY(struct frame, own + 1);
    for (uint32_t i = 0; i <= own; i++) {
        const struct profile_frame *frame = &profile->frames.items[site->innermost + i];
        frames[i] = (struct frame){.function = profile_function_name(profile, frame->function),
                                   .file = names_text(&profile->files, frame->file),
                                   .line = frame->line};
    }
    return row_of_frames(listing, frames, own);
}

static struct annotated_row without_inlined(struct annotated_row row)
{
    row.inlined = NULL;
    row.inlined_line = (struct annotated_line){0};
    return row;
}

/* Equal texts in an annotation have the same address, so the addresses identify a row. */
static uint64_t *number_of(struct listing *listing, const struct annotated_row *row)
{
    const uint64_t parts[] = {(uintptr_t)row->line.file,
                              (uint64_t)row->line.number,
                              (uintptr_t)row->inlined,
                              (uintptr_t)row->inlined_line.file,
                              (uint64_t)row->inlined_line.number,
                              (uintptr_t)row->offset};
    return map_slot(&listing->numbers, map_key_of_bytes(parts, sizeof parts));
}

/* Adds a row unless it is there already. Returns its entry's index plus one. */
static uint32_t add_row(struct listing *listing, struct annotated_row row, uint64_t rank)
{
    uint64_t *number = number_of(listing, &row);
    if (*number == 0) {
        ARRAY_PUSH(listing->entries, (struct entry){row, listing->build_number, rank});
        *number = listing->entries.count;
    }
    return (uint32_t)*number;
}

static void count_instruction(struct listing *listing, uint64_t number)
{
    int64_t *count = &listing->entries.items[number - 1].row.instruction_count;
    *count = MAX(*count, 0) + 1;
}

/* Each line with code gets a row. Code that is inlined there gets rows only where it has samples.
 */
static void add_lines(struct listing *listing)
{
    ARRAY_EACH (site, listing->build->sites) {
        struct annotated_row row = row_of_site(listing, site);
        listing->frame_entries[site->innermost] = add_row(listing, row, 0);
        listing->frame_entries[site->own] = add_row(listing, without_inlined(row), 0);
    }
    ARRAY_EACH (listed, listing->build->code.instructions) {
        struct annotated_row row = row_of_frames(listing, listed->frames, listed->own);
        struct annotated_row own = without_inlined(row);
        if (row.line.number || *number_of(listing, &own))
            count_instruction(listing, add_row(listing, own, 0));
        if (row.inlined && *number_of(listing, &row))
            count_instruction(listing, *number_of(listing, &row));
    }
}

static struct annotated_row row_of_instruction(struct listing *listing,
                                               const struct listed_instruction *listed)
{
    const struct buffer *texts = &listing->build->code.disassembly.texts;
    struct annotated_row row = row_of_frames(listing, listed->frames, listed->own);
    row.symbol = keep(listing, listed->frames[listed->frame_count - 1].function);
    row.address = keep_hex(listing, listed->decoded->elf_addr);
    row.offset = keep_hex(listing, listed->offset);
    const char *text = (const char *)texts->data + listed->decoded->text;
    AUTO_FREE char *named = listed->target ? string_format("%s <%s>", text, listed->target) : NULL;
    row.instruction = keep(listing, named ?: text);
    return row;
}

static void add_instructions(struct listing *listing)
{
    const struct sampled_build *build = listing->build;
    ARRAY_EACH (listed, build->code.instructions)
        add_row(listing, row_of_instruction(listing, listed), listed->offset);
    ARRAY_EACH (site, build->sites) {
        struct location location = sampled_site_location(listing->profile, site);
        const struct listed_instruction *listed = function_listing_find(&build->code, location);
        struct annotated_row row =
            listed ? row_of_instruction(listing, listed) : row_of_site(listing, site);
        if (!listed && *build->build_id)
            row.offset = keep_hex(listing, location.offset);
        listing->frame_entries[site->own] = listing->frame_entries[site->innermost] =
            add_row(listing, row, row.offset ? location.offset : 0);
    }
}

static struct annotated_cost describe_cost(const struct profile *profile, struct cost cost,
                                           double variance)
{
    struct annotated_cost described = {
        .percent = profile_percent(profile, cost),
        .cores = profile_is_clock(profile) ? profile_cores(profile, cost) : NAN,
        .count = (int64_t)cost.count,
        .weight = (int64_t)cost.weight,
    };
    if (profile->is_thinned && profile->total.weight > 0) {
        double error = uncertainty_error(uncertainty_of(profile, NULL, variance));
        described.percent_error = 100 * error / (double)profile->total.weight;
        described.weight_error = ceil(error);
    }
    return described;
}

static void add_costs(struct listing *listing, size_t build_count)
{
    const struct profile *profile = listing->profile;
    AUTO_FREE struct frame_sum *sums = NEW_ARRAY(struct frame_sum, listing->entries.count + 1);
    AUTO_FREE double *build_weights = NEW_ARRAY(double, build_count);
    frame_sums_add(profile, listing->frame_entries, sums);
    ARRAY_EACH (entry, listing->entries) {
        const struct frame_sum *sum = &sums[entry - listing->entries.items + 1];
        entry->row.self = describe_cost(profile, sum->self, sum->self_variance);
        entry->row.total = describe_cost(profile, sum->total, sum->total_variance);
        build_weights[entry->build] += (double)sum->self.weight;
    }
    ARRAY_EACH (entry, listing->entries)
        if (entry->row.self.weight > 0)
            entry->row.share = 100 * (double)entry->row.self.weight / build_weights[entry->build];
}

static void rank_files(struct listing *listing)
{
    SCOPED(map) weights = {0};
    ARRAY_EACH (entry, listing->entries)
        if (!entry->row.inlined)
            *map_slot(&weights, MAP_KEY(entry->build, (uintptr_t)entry->row.line.file)) +=
                (uint64_t)entry->row.total.weight;
    ARRAY_EACH (entry, listing->entries)
        entry->rank = ~map_get(&weights, MAP_KEY(entry->build, (uintptr_t)entry->row.line.file));
}

static int compare_lines(struct annotated_line a, struct annotated_line b)
{
    return strcmp(a.file ?: "", b.file ?: "") ?: COMPARE(a.number, b.number);
}

static int compare_entries(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    int order = COMPARE(a->build, b->build);
    order = order ?: COMPARE(a->rank, b->rank);
    order = order ?: compare_lines(a->row.line, b->row.line);
    order = order ?: strcmp(a->row.inlined ?: "", b->row.inlined ?: "");
    return order ?: compare_lines(a->row.inlined_line, b->row.inlined_line);
}

void listing_fill(struct annotation *annotation, const struct profile *profile,
                  const struct sampled_builds *builds)
{
    SCOPED(listing) listing = {.annotation = annotation, .profile = profile};
    listing.frame_entries = NEW_ARRAY(uint32_t, profile->frames.count);
    for (; listing.build_number < builds->list.count; listing.build_number++) {
        listing.build = &builds->list.items[listing.build_number];
        map_clear(&listing.numbers);
        (annotation->shows_instructions ? add_instructions : add_lines)(&listing);
    }
    add_costs(&listing, builds->list.count);
    if (!annotation->shows_instructions)
        rank_files(&listing);
    ARRAY_SORT(listing.entries, compare_entries);
    annotation->has_errors = profile->is_thinned;
    ARRAY_EACH (entry, listing.entries)
        ARRAY_PUSH(annotation->rows, entry->row);
}
