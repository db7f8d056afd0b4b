#include "collector/binaries/source_search.h"

#include <errno.h>
#include <event2/http.h>
#include <sys/stat.h>

#include "collector/binaries/finder/download.h"
#include "collector/binaries/source_pack.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

/* Holds real paths, each of which ends in a slash and a newline. */
#define DIRS_VARIABLE "_FARSTACK_SOURCE_DIRS"
#define SERVERS_VARIABLE "DEBUGINFOD_URLS"

enum {
    /* These leave a query over HTTP the time to answer without the source. */
    SERVER_STALL_MS = 8000,
    ALL_SERVERS_MS = 15000,
};

struct source_search {
    char *files_dir;
    struct names dirs, urls;
    struct names unreachable_urls;
    struct names namesakes; /* Normalized paths that lead to the file of another path. */
    struct downloader *downloader;
    atomic_bool stop;
    int64_t servers_ms; /* How long the servers have taken so far. */
    struct buffer file;
};

bool source_search_use_dirs(const struct options *options, struct error *err)
{
    SCOPED_BUFFER list = {0};
    for (const struct option_value *dir = NULL; (dir = options_next(options, "source-dir", dir));) {
        AUTO_FREE char *real = realpath(dir->text, NULL);
        struct stat status;
        if (!real || stat(real, &status) != 0)
            return error_set(err, ERROR_USAGE, "--source-dir %s: %s", dir->text, strerror(errno));
        if (!S_ISDIR(status.st_mode))
            return error_set(err, ERROR_USAGE, "--source-dir: %s is not a directory", dir->text);
        if (strchr(real, '\n'))
            return error_set(err, ERROR_USAGE, "--source-dir: the path has a line break");
        buffer_printf(&list, "%s%s\n", real, text_ends_with(real, "/") ? "" : "/");
    }
    setenv(DIRS_VARIABLE, buffer_string(&list), 1);
    return true;
}

void source_search_use_servers(char *const *urls, size_t count)
{
    SCOPED_BUFFER list = {0};
    for (size_t i = 0; i < count; i++)
        buffer_printf(&list, "%s ", urls[i]);
    setenv(SERVERS_VARIABLE, buffer_string(&list), 1);
}

struct source_search *source_search_create(const char *data_dir, bool asks_servers)
{
    struct source_search *search = NEW(struct source_search);
    search->files_dir = data_dir ? string_format("%s/debuginfo", data_dir) : NULL;
    AUTO_FREE char *dirs = string_copy(getenv(DIRS_VARIABLE) ?: "");
    for (char *dir, *rest = dirs; (dir = strtok_r(rest, "\n", &rest));)
        names_intern(&search->dirs, dir);
    AUTO_FREE char *urls = string_copy(getenv(SERVERS_VARIABLE) ?: "");
    for (char *word, *rest = urls; asks_servers && (word = strtok_r(rest, " \t\n", &rest));) {
        AUTO_FREE char *url = string_format("%s%s", strstr(word, "://") ? "" : "http://", word);
        if (!text_starts_with(word, "ima:"))
            names_intern(&search->urls, url);
    }
    return search;
}

void source_search_destroy(struct source_search *search)
{
    if (!search)
        return;
    if (search->downloader)
        downloader_destroy(search->downloader);
    free(search->files_dir);
    names_deinit(&search->dirs);
    names_deinit(&search->urls);
    names_deinit(&search->unreachable_urls);
    names_deinit(&search->namesakes);
    buffer_deinit(&search->file);
    free(search);
}

static bool is_under_a_dir(const struct source_search *search, const char *real_path)
{
    ARRAY_EACH (dir, search->dirs.list)
        if (text_starts_with(real_path, *dir))
            return true;
    return false;
}

/* If a symbolic link leads out of the directories, this sets *has_escaped and looks on. */
static char *find_in_dirs(const struct source_search *search, const char *path, bool *has_escaped)
{
    AUTO_FREE char *normal = source_path_normalize(path);
    if (names_has(&search->namesakes, normal))
        return NULL;
    for (const char *slash = strchr(normal, '/'); slash; slash = strchr(slash + 1, '/')) {
        ARRAY_EACH (dir, search->dirs.list) {
            AUTO_FREE char *candidate = string_format("%s%s", *dir, slash + 1);
            AUTO_FREE char *real = realpath(candidate, NULL);
            struct stat status;
            if (!real || stat(real, &status) != 0 || !S_ISREG(status.st_mode))
                continue;
            if (is_under_a_dir(search, real))
                return TAKE(real);
            *has_escaped = true;
        }
    }
    return NULL;
}

char *source_search_in_dirs(const struct source_search *search, const char *path)
{
    return find_in_dirs(search, path, &(bool){false});
}

char *source_path_root(const char *path, const char *local_path)
{
    char *root = source_path_normalize(path), *end = strchr(root, '/');
    while (end && !text_ends_with(local_path, end))
        end = strchr(end + 1, '/');
    if (end)
        *end = '\0';
    return root;
}

void source_search_set_paths(struct source_search *search, const struct names *paths)
{
    struct match {
        const char *path;
        struct map_key root, file;
    };
    names_deinit(&search->namesakes);
    search->namesakes = (struct names){0};
    AUTO_FREE ARRAY(struct match) matches = {0};
    SCOPED(map) root_sizes = {0};
    ARRAY_EACH (path, paths->list) {
        AUTO_FREE char *file = source_search_in_dirs(search, *path);
        if (!file)
            continue;
        AUTO_FREE char *root = source_path_root(*path, file);
        struct match match = {*path, map_key_of_string(root), map_key_of_string(file)};
        ARRAY_PUSH(matches, match);
        ++*map_slot(&root_sizes, match.root);
    }
    SCOPED(map) owners = {0}; /* Maps a file to its best match. */
    ARRAY_EACH (match, matches) {
        const struct match *owner = map_get_pointer(&owners, match->file);
        if (!owner || map_get(&root_sizes, match->root) > map_get(&root_sizes, owner->root))
            map_put_pointer(&owners, match->file, match);
    }
    ARRAY_EACH (match, matches)
        if (map_get_pointer(&owners, match->file) != match)
            names_intern(&search->namesakes, match->path);
}

/* Checks the file that was just read. `place` says where it is from. */
static bool accept_file(struct source_search *search, struct source_wanted wanted,
                        const char *place, struct source_text *text, struct error *err)
{
    struct error fault;
    if (!source_text_parse(text, &search->file, &fault))
        return error_set(err, ERROR_INPUT, "%s %s", place, fault.text);
    return text->starts.count >= wanted.last_line ||
           error_set(err, ERROR_INPUT,
                     "%s has %zu lines, but the code comes from line %zu, so it is another version",
                     place, text->starts.count, wanted.last_line);
}

static bool read_from_dirs(struct source_search *search, struct source_wanted wanted,
                           struct source_text *text, struct error *err)
{
    bool has_escaped = false;
    AUTO_FREE char *path = find_in_dirs(search, wanted.path, &has_escaped);
    if (!path && has_escaped)
        error_set(err, ERROR_INPUT, "a symbolic link to it leads out of --source-dir");
    return path && file_read(path, SOURCE_MAX_BYTES, &search->file, err) &&
           accept_file(search, wanted, path, text, err);
}

static bool read_from_pack(struct source_search *search, struct source_wanted wanted,
                           struct source_text *text, struct error *err)
{
    struct binary_id id;
    if (!search->files_dir || !binary_id_parse(&id, wanted.build_id))
        return false;
    SCOPED(source_pack) pack = {0};
    struct error fault;
    if (source_pack_open_stored(&pack, search->files_dir, &id, &fault) &&
        source_pack_read(&pack, wanted.path, &search->file, &fault))
        return accept_file(search, wanted, "the stored file", text, err);
    if (fault.errno_value != ENOENT)
        *err = fault;
    return false;
}

static char *format_target(struct source_wanted wanted)
{
    struct buffer target = {0};
    buffer_printf(&target, "/buildid/%s/source", wanted.build_id);
    AUTO_FREE char *normal = source_path_normalize(wanted.path);
    for (char *part, *rest = normal; (part = strtok_r(rest, "/", &rest));) {
        AUTO_FREE char *encoded = evhttp_uriencode(part, -1, false);
        buffer_printf(&target, "/%s", encoded);
    }
    return buffer_take_string(&target);
}

static bool read_from_server(struct source_search *search, const char *url,
                             struct source_wanted wanted, struct source_text *text,
                             struct error *err)
{
    if (names_has(&search->unreachable_urls, url) || search->servers_ms >= ALL_SERVERS_MS)
        return error_set(err, ERROR_TIMEOUT, "a debuginfod server is too slow, or is down");
    if (!search->downloader)
        search->downloader = downloader_create(&search->stop);
    AUTO_FREE char *target = format_target(wanted);
    struct download download = {.address = url,
                                .path = target,
                                .text = &search->file,
                                .max_bytes = SOURCE_MAX_BYTES,
                                .stall_ms = SERVER_STALL_MS,
                                .total_ms = ALL_SERVERS_MS - search->servers_ms};
    search->file.size = 0;
    struct error fault;
    int64_t start_ms = clock_monotonic_ms();
    enum download_outcome outcome = download_run(search->downloader, &download, &fault);
    search->servers_ms += clock_monotonic_ms() - start_ms;
    if (outcome == DOWNLOAD_DONE)
        return accept_file(search, wanted, "a debuginfod server's file", text, err);
    if (outcome == DOWNLOAD_UNREACHABLE)
        names_intern(&search->unreachable_urls, url);
    if (outcome != DOWNLOAD_NOT_FOUND)
        error_set(err, fault.kind, "asking a debuginfod server: %s", fault.text);
    return false;
}

bool source_search_find(struct source_search *search, struct source_wanted wanted,
                        struct source_text *text, struct error *err)
{
    *err = (struct error){0};
    if (read_from_dirs(search, wanted, text, err))
        return true;
    if (!wanted.build_id)
        return false;
    if (read_from_pack(search, wanted, text, err))
        return true;
    ARRAY_EACH (url, search->urls.list)
        if (read_from_server(search, *url, wanted, text, err))
            return true;
    return false;
}
