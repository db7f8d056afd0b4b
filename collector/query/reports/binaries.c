/* Lists the known binaries, and how much of the profile is in frames of each that have no name.
 * `debuginfo missing` also says where they ran, and has a row for each program's generated code. */
#include "collector/model/binary.h"
#include "collector/query/reports/advice.h"
#include "collector/query/reports/costs.h"
#include "collector/query/reports/lists.h"
#include "collector/query/reports/programs.h"
#include "collector/query/reports/ranking.h"
#include "shared/base/text.h"

enum {
    SHOWN_HOSTS = 2,
    SHOWN_PATHS = 2,
    SHOWN_BINARIES = 3,
};

struct listing {
    struct report_context *context;
    bool only_missing;
    struct binary_list list;
    struct map modules; /* Maps a build-id to its index + 1 among the profile's modules. */
    /* Each row has the costs of unnamed frames. Its `line` is an index into list.binaries, or past
     * their end into programs.generators. */
    ARRAY(struct ranked_row) rows;
    /* The rest is filled only for `debuginfo missing`. */
    struct programs programs;
    struct map distributions; /* Maps a host to the ID of its distribution. */
};

static void listing_deinit(struct listing *listing)
{
    binary_list_deinit(&listing->list);
    map_deinit(&listing->modules);
    ARRAY_FREE(listing->rows);
    programs_deinit(&listing->programs);
    map_deinit(&listing->distributions);
}

static uint64_t module_number(const struct listing *listing, const struct binary_facts *binary)
{
    return map_get(&listing->modules, map_key_of_string(binary->build_id));
}

/* Returns a new array with a pair of rows for each module number, for its named and its unnamed
 * frames. Pair 0 stays empty, for the binaries without samples. */
static struct ranked_row *sum_modules(const struct profile *profile)
{
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        const struct profile_function *function =
            &profile->functions.items[profile_frame_function(profile, i)];
        frame_rows[i] = (function->module + 1) * 2 + function->is_unnamed;
    }
    struct ranked_row *rows = NEW_ARRAY(struct ranked_row, (profile->modules.list.count + 1) * 2);
    ranked_sum(profile, frame_rows, rows);
    return rows;
}

/* Returns whether the user should add files for this binary. A symbol table is enough if it names
 * every sampled frame. DWARF is enough unless the binary has an error, such as a missing .dwo or
 * dwz file. The vDSO is a page that the kernel provides, so the user has no file of it to add. */
static bool is_missing_files(const struct binary_facts *binary, const struct ranked_row *pair)
{
    if (text_starts_with(binary->name, "[vdso"))
        return false;
    if (strcmp(binary->state, "symbols") == 0)
        return pair[1].total.count > 0;
    bool is_sampled = pair[0].total.count > 0 || pair[1].total.count > 0;
    return is_sampled && (strcmp(binary->state, "debuginfo") != 0 || *binary->last_error);
}

static void read_programs(struct listing *listing, const struct profile *profile)
{
    AUTO_FREE const char **names = NEW_ARRAY(const char *, profile->modules.list.count + 1);
    for (size_t i = 0; i <= profile->modules.list.count; i++)
        names[i] = "";
    ARRAY_EACH (binary, listing->list.binaries)
        names[module_number(listing, binary)] = binary->name;
    programs_read(&listing->programs, profile, names + 1);
    ARRAY_EACH (distribution, listing->list.distributions)
        map_put_pointer(&listing->distributions, map_key_of_string(distribution->host),
                        (void *)distribution->id);
}

static void rank(struct listing *listing, const struct profile *profile)
{
    AUTO_FREE struct ranked_row *sums = sum_modules(profile);
    uint32_t line = 0;
    ARRAY_EACH (binary, listing->list.binaries) {
        const struct ranked_row *pair = &sums[module_number(listing, binary) * 2];
        if (!listing->only_missing || is_missing_files(binary, pair))
            ARRAY_PUSH(listing->rows, (struct ranked_row){"", "", line, .self = pair[1].self,
                                                          .total = pair[1].total});
        line++;
    }
    ARRAY_EACH (generator, listing->programs.generators)
        ARRAY_PUSH(listing->rows, (struct ranked_row){"", "", line++, .self = generator->self,
                                                      .total = generator->total});
    enum report_order order = listing->context->request->order;
    if (listing->rows.count > 0)
        qsort_r(listing->rows.items, listing->rows.count, sizeof(struct ranked_row), ranked_compare,
                &order);
}

/* Where the selected samples of a binary were taken. */
struct places {
    struct names hosts, paths;
};

static void places_deinit(struct places *places)
{
    names_deinit(&places->hosts);
    names_deinit(&places->paths);
}

static const struct module_users *users_of(const struct listing *listing,
                                           const struct binary_facts *binary)
{
    return &listing->programs.modules.items[module_number(listing, binary) - 1];
}

/* Adds every path that any agent has given for the binary. */
static void add_known_paths(const struct listing *listing, const struct binary_facts *binary,
                            struct names *paths)
{
    if (*binary->path)
        names_intern(paths, binary->path);
    ARRAY_EACH (facts, listing->list.paths) {
        /* The list has one copy of each string, so equal build-ids have equal addresses. */
        AUTO_FREE char *lines =
            facts->build_id == binary->build_id ? string_copy(facts->paths) : NULL;
        for (char *rest = lines, *path; rest && (path = strtok_r(rest, "\n", &rest));)
            names_intern(paths, path);
    }
}

/* A program that is started through the dynamic loader has that as its executable. */
static bool is_loader(const char *path)
{
    const char *name = text_basename(path);
    return (text_starts_with(name, "ld-") || text_starts_with(name, "ld.")) && strstr(name, ".so");
}

/* An agent gives only one path for each binary, but it gives the executable of every process. So a
 * program's paths come from its samples, and a library's are all that are known. */
static void find_places(const struct listing *listing, const struct binary_facts *binary,
                        struct places *places)
{
    SCOPED(names) known = {0};
    add_known_paths(listing, binary, &known);
    bool is_program = false, has_all_paths = true;
    ARRAY_EACH (user, users_of(listing, binary)->programs) {
        const struct program *program = &listing->programs.list.items[*user];
        names_intern(&places->hosts, program->host);
        if (*program->exe && !is_loader(program->exe)) {
            names_intern(&places->paths, program->exe);
            is_program |= names_has(&known, program->exe);
        } else {
            has_all_paths = false;
        }
    }
    if (!is_program) {
        names_deinit(&places->paths);
        places->paths = (struct names){0};
    }
    if (!is_program || !has_all_paths)
        add_known_paths(listing, binary, &places->paths);
}

static void add_columns(bool only_missing, struct table *table)
{
    table_add_column(table, "self_percent", "unnamed", COLUMN_PERCENT);
    table_add_column(table, "self_count", only_missing ? "samples" : NULL, COLUMN_PLAIN);
    table_add_column(table, "self_weight", NULL, COLUMN_PLAIN);
    table_add_column(table, "total_percent", "in stacks", COLUMN_PERCENT);
    table_add_column(table, "total_count", NULL, COLUMN_PLAIN);
    table_add_column(table, "total_weight", NULL, COLUMN_PLAIN);
    table_add_column(table, "name", "name", COLUMN_PLAIN);
    table_add_column(table, "state", "state", COLUMN_PLAIN);
    table_add_column(table, "build_id", "build-id", COLUMN_PLAIN);
    table_add_column(table, "origin", only_missing ? NULL : "origin", COLUMN_PLAIN);
    table_add_column(table, "last_error", "lacks", COLUMN_PLAIN);
    table_add_column(table, "path", NULL, COLUMN_PLAIN);
    table_add_column(table, "bytes", NULL, COLUMN_PLAIN);
    if (only_missing) {
        table_add_column(table, "hosts", "hosts", COLUMN_LIST);
        table_add_column(table, "paths", "path", COLUMN_LIST);
    }
}

static void add_cells(struct report_context *context, const struct ranked_row *row,
                      const struct binary_facts *binary)
{
    struct table *table = &context->table;
    table_add_real(table, profile_percent(&context->profile, row->self));
    cells_add_sums(table, row->self);
    table_add_real(table, profile_percent(&context->profile, row->total));
    cells_add_sums(table, row->total);
    const char *texts[] = {binary->name,   binary->state,      binary->build_id,
                           binary->origin, binary->last_error, binary->path};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        table_add_text_or_null(table, texts[i]);
    if (binary->bytes)
        table_add_integer(table, binary->bytes);
    else
        table_add_null(table);
}

static void add_place_cells(struct report_context *context, const struct names *hosts,
                            const struct names *paths)
{
    lists_add_cell(&context->table, hosts, SHOWN_HOSTS, context->request->format);
    lists_add_cell(&context->table, paths, SHOWN_PATHS, context->request->format);
}

static void add_generator(struct report_context *context, const struct ranked_row *row,
                          const struct generator *generator)
{
    AUTO_FREE char *lacks =
        string_format("no names for the code that %s generates: %s",
                      *generator->name ? generator->name : "a program", generator->advice);
    add_cells(context, row,
              &(struct binary_facts){"[anon]", "missing", "", "", lacks, generator->path});
    SCOPED(names) paths = {0};
    if (*generator->path)
        names_intern(&paths, generator->path);
    add_place_cells(context, &generator->hosts, &paths);
}

static void add_row(const struct listing *listing, const struct ranked_row *row)
{
    size_t binary_count = listing->list.binaries.count;
    if (row->line >= binary_count) {
        add_generator(listing->context, row,
                      &listing->programs.generators.items[row->line - binary_count]);
        return;
    }
    const struct binary_facts *binary = &listing->list.binaries.items[row->line];
    add_cells(listing->context, row, binary);
    if (listing->only_missing) {
        SCOPED(places) places = {0};
        find_places(listing, binary, &places);
        add_place_cells(listing->context, &places.hosts, &places.paths);
    }
}

/* The debuginfod servers to suggest, each with the binaries whose files it may have. */
struct suggestions {
    struct names urls;
    ARRAY(struct names) binaries;
};

static void suggestions_deinit(struct suggestions *suggestions)
{
    names_deinit(&suggestions->urls);
    ARRAY_EACH (names, suggestions->binaries)
        names_deinit(names);
    ARRAY_FREE(suggestions->binaries);
}

static bool is_packaged(const struct listing *listing, const struct binary_facts *binary)
{
    SCOPED(places) places = {0};
    find_places(listing, binary, &places);
    ARRAY_EACH (path, places.paths.list)
        if (advice_is_packaged(*path))
            return true;
    return false;
}

static void suggest_servers(const struct listing *listing, const struct binary_facts *binary,
                            struct suggestions *suggestions)
{
    ARRAY_EACH (user, users_of(listing, binary)->programs) {
        const struct program *program = &listing->programs.list.items[*user];
        /* A container has a distribution of its own, which agents do not report. */
        const char *id =
            program->is_in_container
                ? NULL
                : map_get_pointer(&listing->distributions, map_key_of_string(program->host));
        uint32_t number = names_intern(&suggestions->urls, advice_debuginfod_of(id ?: "") ?: "");
        if (number == suggestions->binaries.count)
            ARRAY_PUSH(suggestions->binaries, (struct names){0});
        names_intern(&suggestions->binaries.items[number], binary->name);
    }
}

static void note_server(struct report_context *context, const char *url,
                        const struct names *binaries)
{
    SCOPED_BUFFER names = {0};
    lists_append_text(&names, binaries, SHOWN_BINARIES);
    if (*url)
        report_note(context,
                    "the distribution's debuginfod server may have the files for %.400s; start the "
                    "collector or 'farstack record' with --debuginfod %s",
                    buffer_string(&names), url);
    else
        report_note(context,
                    "a distribution may have the files for %.400s; start the collector or "
                    "'farstack record' with --debuginfod and its server, or with --debuginfod "
                    "%s, which asks those of many",
                    buffer_string(&names), ADVICE_FEDERATED_DEBUGINFOD);
}

static void note_remedies(const struct listing *listing)
{
    struct report_context *context = listing->context;
    if (listing->rows.count > listing->programs.generators.count)
        report_note(context, "'farstack debuginfo add PATH' gives these their files, "
                             "and names past samples");
    else if (!context->profile.why_empty)
        report_note(context, "no binary in these samples lacks a file");

    SCOPED(suggestions) suggestions = {0};
    ARRAY_EACH (row, listing->rows) {
        if (row->line >= listing->list.binaries.count)
            continue;
        const struct binary_facts *binary = &listing->list.binaries.items[row->line];
        if (strstr(binary->last_error, BINARY_NO_DEBUGINFOD) && is_packaged(listing, binary))
            suggest_servers(listing, binary, &suggestions);
    }
    for (uint32_t i = 0; i < suggestions.binaries.count; i++)
        note_server(context, names_text(&suggestions.urls, i), &suggestions.binaries.items[i]);
    programs_note_advice(&listing->programs, context);
}

static bool list_binaries(struct report_context *context, bool only_missing, struct error *err)
{
    struct profile_request shape = {PROGRAMS_SHAPE, .modules_by_build_id = true};
    if (!only_missing)
        shape.group_by = NULL;
    /* A binary lacks its files no less if its frames are hidden. */
    const struct profile *profile = report_load_frames(context, shape, SHOW_ALL_FRAMES, err);
    SCOPED(listing) listing = {context, only_missing};
    if (!profile || !source_binaries(context->source, &listing.list, err))
        return false;
    for (uint32_t i = 0; i < profile->modules.list.count; i++)
        map_put(&listing.modules, map_key_of_string(names_text(&profile->modules, i)), i + 1);
    if (only_missing)
        read_programs(&listing, profile);
    rank(&listing, profile);

    size_t count = table_apply_limit(&context->table, listing.rows.count, context->request->limit);
    add_columns(only_missing, &context->table);
    for (size_t i = 0; i < count; i++)
        add_row(&listing, &listing.rows.items[i]);
    if (only_missing)
        note_remedies(&listing);
    return true;
}

bool handle_binaries(struct report_context *context, struct error *err)
{
    return list_binaries(context, false, err);
}

bool handle_missing(struct report_context *context, struct error *err)
{
    return list_binaries(context, true, err);
}
