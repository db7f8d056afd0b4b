#include "agent/runtimes/survey.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/process/mapped_file.h"
#include "agent/process/memory.h"
#include "agent/process/proc_maps.h"
#include "shared/base/text.h"

#define MAX_SCRIPT_DEPTH 4 /* A script's interpreter may be a script. */
#define SCRIPT_LINE_BYTES 256
#define NO_RUNTIME UINT64_MAX

void survey_deinit(struct survey *survey)
{
    ARRAY_EACH (found, survey->runtimes)
        free(found->path);
    ARRAY_FREE(survey->runtimes);
}

static uint64_t find_code_shift(const struct image *image)
{
    ARRAY_EACH (segment, image->headers.segments)
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X)
            return segment->p_vaddr - segment->p_offset;
    return 0;
}

/* Returns whether the file holds a runtime. */
static bool add_file(struct survey *survey, int fd, const char *path)
{
    SCOPED(image) image = {0};
    if (fd < 0 || !image_read_headers(&image, file_part_whole(fd)))
        return false;
    for (const struct runtime *const *runtime = all_runtimes; *runtime; runtime++) {
        struct surveyed_runtime found = {.runtime = *runtime};
        if (found.runtime->identify(&image, &found.build)) {
            found.code_shift = find_code_shift(&image);
            found.path = string_copy(path);
            ARRAY_PUSH(survey->runtimes, found);
            return true;
        }
    }
    return false;
}

static bool accept_file(__attribute__((unused)) void *context, __attribute__((unused)) int fd)
{
    return true;
}

/* `files` has, by device and inode, the index of a file's runtime plus one, or NO_RUNTIME. */
static void add_process(struct survey *survey, struct file_finder *finder, struct map *files,
                        uint32_t pid)
{
    SCOPED(proc_maps) maps = {0};
    proc_maps_read(&maps, pid, false);
    uint64_t last_number = 0;
    ARRAY_EACH (mapping, maps.list) {
        struct map_key key = MAP_KEY(mapping->device, mapping->inode);
        if (mapping->inode && !map_get(files, key)) {
            AUTO_CLOSE fd = file_finder_open(finder, pid, mapping, accept_file, NULL);
            if (fd >= 0)
                map_put(files, key,
                        add_file(survey, fd, mapping->path) ? survey->runtimes.count : NO_RUNTIME);
        }
        uint64_t number = map_get(files, key);
        if (number == 0 || number == NO_RUNTIME || number == last_number)
            continue;
        last_number = number;
        struct surveyed_runtime *found = &survey->runtimes.items[number - 1];
        SCOPED(process_memory) memory = process_memory_open(pid);
        found->has_closed_memory |= memory.fd < 0 && (errno == EACCES || errno == EPERM);
        found->process_count++;
        if (found->build.is_incomplete && !*found->build.problem)
            found->runtime->complete(
                &memory, mapping->start - mapping->file_offset - found->code_shift, &found->build);
    }
}

void survey_processes(struct survey *survey, const struct pids *pids)
{
    SCOPED(file_finder) finder = {0};
    SCOPED(map) files = {0};
    ARRAY_EACH (pid, pids->list)
        add_process(survey, &finder, &files, *pid);
}

/* Returns the real path of the file that execvp would run, which the caller frees, or NULL. */
static char *find_program(const char *name)
{
    if (strchr(name, '/'))
        return realpath(name, NULL);
    AUTO_FREE char *dirs = string_copy(getenv("PATH") ?: "/bin:/usr/bin");
    for (char *rest = dirs, *dir; (dir = strsep(&rest, ":"));) {
        AUTO_FREE char *path = string_format("%s/%s", *dir ? dir : ".", name);
        struct stat file;
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0)
            return realpath(path, NULL);
    }
    return NULL;
}

/* Returns the program that a script's first line names, which the caller frees, or NULL. */
static char *find_script_interpreter(int fd)
{
    char line[SCRIPT_LINE_BYTES] = "", *rest;
    if (pread(fd, line, sizeof line - 1, 0) < 2 || !text_starts_with(line, "#!"))
        return NULL;
    line[strcspn(line, "\n")] = '\0';
    const char *word = strtok_r(line + 2, " \t", &rest);
    if (word && text_ends_with(word, "/env")) {
        do
            word = strtok_r(NULL, " \t", &rest);
        while (word && (*word == '-' || strchr(word, '=')));
    }
    return word ? find_program(word) : NULL;
}

/* Fills a path of zeroes with that of the program's dynamic loader, if it has one. */
static void read_loader_path(int fd, char path[PATH_MAX])
{
    SCOPED(elf_headers) headers = {0};
    struct file_part file = file_part_whole(fd);
    if (!elf_headers_read(&headers, file))
        return;
    ARRAY_EACH (segment, headers.segments)
        if (segment->p_type == PT_INTERP && segment->p_filesz < PATH_MAX)
            file_part_read(file, path, segment->p_filesz, segment->p_offset);
}

/* The loaders of glibc and musl both print lines of the form "NAME => PATH (ADDRESS)". */
static void add_libraries(struct survey *survey, int program_fd, char *program)
{
    char loader[PATH_MAX] = "";
    read_loader_path(program_fd, loader);
    AUTO_FCLOSE list = fdopen(memfd_create("libraries", MFD_CLOEXEC), "r");
    posix_spawn_file_actions_t actions;
    if (!*loader || !list || posix_spawn_file_actions_init(&actions) != 0)
        return;
    posix_spawn_file_actions_adddup2(&actions, fileno(list), STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, fileno(list), STDERR_FILENO);
    pid_t pid;
    if (posix_spawn(&pid, loader, &actions, NULL, (char *[]){loader, "--list", program, NULL},
                    environ) == 0)
        TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
    posix_spawn_file_actions_destroy(&actions);

    rewind(list);
    for (char line[2 * PATH_MAX]; fgets(line, sizeof line, list);) {
        char *arrow = strstr(line, " => "), *end = strrchr(line, ' ');
        if (!arrow || end < arrow + strlen(" => "))
            continue;
        *end = '\0';
        const char *path = arrow + strlen(" => ");
        AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC);
        add_file(survey, fd, path);
    }
}

void survey_command(struct survey *survey, const char *command)
{
    AUTO_FREE char *path = find_program(command);
    for (unsigned depth = 0; path && depth <= MAX_SCRIPT_DEPTH; depth++) {
        AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        add_file(survey, fd, path);
        add_libraries(survey, fd, path);
        free(path);
        path = find_script_interpreter(fd);
    }
}
