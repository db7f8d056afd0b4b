/* Adds source text to an annotation. */
#include <math.h>

#include "collector/binaries/source_pack.h"
#include "collector/query/annotation.h"
#include "shared/base/text.h"

enum {
    LINES_BEFORE = 3,
    LINES_AFTER = 2,
    MAX_FILLED_GAP = 60, /* More lines than this without code are left out of a listing. */
    MAX_NOTED_FILES = 4,
};

/* One source file of one build. */
struct wanted_file {
    struct source_wanted wanted;
    bool is_own;     /* It has lines of the function itself, and not only of inlined ones. */
    bool is_found;   /* This search has found it. */
    bool had_source; /* The rows came with its text. */
    struct source_text text;
};

struct wanted_files {
    ARRAY(struct wanted_file) list;
    struct map numbers; /* Maps the addresses of a build-id and a path to an index plus one. */
};

static void wanted_files_deinit(struct wanted_files *files)
{
    ARRAY_EACH (file, files->list)
        source_text_deinit(&file->text);
    ARRAY_FREE(files->list);
    map_deinit(&files->numbers);
}

/* Equal texts in an annotation have the same address. Returns NULL if the line is unknown. */
static struct wanted_file *file_of(struct wanted_files *files, const struct annotated_row *row,
                                   const struct annotated_line *line)
{
    if (!line->file || !line->number)
        return NULL;
    uint64_t *number =
        map_slot(&files->numbers, MAP_KEY((uintptr_t)row->build_id, (uintptr_t)line->file));
    if (*number == 0) {
        ARRAY_PUSH(files->list, (struct wanted_file){.wanted = {row->build_id, line->file}});
        *number = files->list.count;
    }
    return &files->list.items[*number - 1];
}

static bool is_context(const struct annotation *annotation, const struct annotated_row *row)
{
    return !annotation->shows_instructions && row->instruction_count == 0;
}

static void list_files(const struct annotation *annotation, bool are_own,
                       struct wanted_files *files)
{
    ARRAY_EACH (row, annotation->rows) {
        const struct annotated_line *line = are_own ? &row->line : &row->inlined_line;
        struct wanted_file *file = file_of(files, row, line);
        if (!file || is_context(annotation, row))
            continue;
        file->wanted.last_line = MAX(file->wanted.last_line, (size_t)line->number);
        file->is_own |= are_own;
        file->had_source |= line->source != NULL;
    }
}

/* What the notes have said so far. */
struct noted {
    struct names roots;
    bool has_advice; /* The advice for one missing file holds for all. */
};

static void noted_deinit(struct noted *noted)
{
    names_deinit(&noted->roots);
}

/* A file under --source-dir may be a namesake, so one file of each root is named. */
static char *describe_local_file(const struct source_search *search, const char *path,
                                 struct noted *noted)
{
    AUTO_FREE char *local_path = source_search_in_dirs(search, path);
    if (!local_path)
        return NULL;
    AUTO_FREE char *normal = source_path_normalize(path);
    AUTO_FREE char *root = source_path_root(path, local_path);
    if (strcmp(local_path, normal) == 0 || names_has(&noted->roots, root))
        return NULL;
    names_intern(&noted->roots, root);
    return string_format("read %s from %s", path, local_path);
}

/* Returns a note, or NULL. `problem` says why no file was used, or why one was passed over. */
static char *describe_file(const struct source_search *search, const struct wanted_file *file,
                           const char *problem, struct noted *noted)
{
    const char *path = file->wanted.path;
    if (file->is_found || file->had_source)
        return *problem ? string_format("used another copy of %s, because %s", path, problem)
                        : describe_local_file(search, path, noted);
    if (*problem)
        return string_format("no source for %s: %s", path, problem);
    if (noted->has_advice || !file->is_own)
        return NULL;
    noted->has_advice = true;
    return string_format("no source for %s; give its directory with --source-dir%s", path,
                         file->wanted.build_id ? ", or run 'farstack debuginfo add --sources'"
                                               : "");
}

/* Builds can have one file under different roots, so only the paths of one build compete. */
static void set_paths_of_build(const struct wanted_files *files, const char *build_id,
                               struct source_search *search)
{
    SCOPED(names) paths = {0};
    ARRAY_EACH (file, files->list) {
        if (file->wanted.build_id != build_id)
            continue;
        AUTO_FREE char *normal = source_path_normalize(file->wanted.path);
        names_intern(&paths, normal);
    }
    source_search_set_paths(search, &paths);
}

static void find_files(struct wanted_files *files, struct source_search *search,
                       struct names *notes)
{
    size_t unnoted = 0, first_note = notes->list.count;
    SCOPED(noted) noted = {0};
    ARRAY_EACH (file, files->list) {
        if (file == files->list.items || file->wanted.build_id != file[-1].wanted.build_id)
            set_paths_of_build(files, file->wanted.build_id, search);
        struct error err;
        file->is_found = source_search_find(search, file->wanted, &file->text, &err);
        AUTO_FREE char *note = describe_file(search, file, err.text, &noted);
        if (note && notes->list.count < first_note + MAX_NOTED_FILES)
            names_intern(notes, note);
        else
            unnoted += !file->is_found && !file->had_source;
    }
    if (unnoted == 0)
        return;
    AUTO_FREE char *note =
        string_format("no source for %zu other file%s", unnoted, unnoted == 1 ? "" : "s");
    names_intern(notes, note);
}

static void fill_line(struct annotation *annotation, const struct wanted_file *file,
                      struct annotated_line *line)
{
    if (file && file->is_found && (size_t)line->number <= file->text.starts.count)
        line->source =
            names_copy(&annotation->strings, source_text_line(&file->text, (size_t)line->number));
}

/* Appends rows without code for the lines from `first` to `last` of a row's file. */
static void add_context(struct annotation *annotation, const struct wanted_file *file,
                        const struct annotated_row *near, int64_t first, int64_t last)
{
    struct annotated_cost none = {.cores = isnan(near->self.cores) ? NAN : 0};
    for (int64_t number = MAX(first, 1); number <= MIN(last, (int64_t)file->text.starts.count);
         number++) {
        struct annotated_row row = {none, none, .module = near->module, .build_id = near->build_id,
                                    .line = {near->line.file, number}};
        fill_line(annotation, file, &row.line);
        ARRAY_PUSH(annotation->rows, row);
    }
}

static void add_all_context(struct annotation *annotation, struct wanted_files *files)
{
    AUTO_FREE ARRAY(struct annotated_row) rows = {0};
    ARRAY_EACH (row, annotation->rows) {
        const struct wanted_file *file = file_of(files, row, &row->line);
        if (!file || !file->is_found || !is_context(annotation, row))
            ARRAY_PUSH(rows, *row);
    }
    annotation->rows.count = 0;
    bool continues = false; /* The lines before this row have been added already. */
    ARRAY_EACH (row, rows) {
        const struct wanted_file *file = file_of(files, row, &row->line);
        bool has_text = file && file->is_found;
        int64_t number = row->line.number;
        if (has_text && !continues)
            add_context(annotation, file, row, number - LINES_BEFORE, number - 1);
        ARRAY_PUSH(annotation->rows, *row);
        const struct annotated_row *next = row + 1;
        continues = has_text && next < rows.items + rows.count &&
                    annotated_rows_share_build(row, next) && next->line.file == row->line.file &&
                    next->line.number - number <= MAX_FILLED_GAP;
        if (has_text)
            add_context(annotation, file, row, number + 1,
                        continues ? next->line.number - 1 : number + LINES_AFTER);
    }
}

void annotation_add_source(struct annotation *annotation, struct source_search *search,
                           struct names *notes)
{
    SCOPED(wanted_files) files = {0};
    list_files(annotation, true, &files); /* These come first, in case a server is slow. */
    list_files(annotation, false, &files);
    find_files(&files, search, notes);
    ARRAY_EACH (row, annotation->rows) {
        fill_line(annotation, file_of(&files, row, &row->line), &row->line);
        fill_line(annotation, file_of(&files, row, &row->inlined_line), &row->inlined_line);
    }
    if (!annotation->shows_instructions)
        add_all_context(annotation, &files);
}

bool annotation_needs_instructions(const struct annotation *lines)
{
    if (lines->shows_instructions)
        return false;
    bool has_instructions = false;
    ARRAY_EACH (row, lines->rows) {
        if (row->line.source)
            return false;
        has_instructions |= row->instruction_count > 0 || (row->build_id && !row->line.number);
    }
    return has_instructions;
}
