#include "agent/process/proc_maps.h"

#include <inttypes.h>
#include <limits.h>

#include "agent/process/procfs.h"
#include "shared/base/files.h"

/* Parses a line, "START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH". Returns false if the
 * mapping is not wanted. The mapping borrows its path from the line. */
static bool parse_line(char *line, bool with_data, struct record_mapping *mapping)
{
    const char *permissions = strchr(line, ' ');
    if (!permissions || strlen(permissions) < 4 || (permissions[3] != 'x' && !with_data))
        return false;
    unsigned major, minor;
    int path_at = 0;
    *mapping = (struct record_mapping){.is_executable = permissions[3] == 'x'};
    if (sscanf(line, "%" SCNx64 "-%" SCNx64 " %*s %" SCNx64 " %x:%x %" SCNu64 " %n",
               &mapping->start, &mapping->end, &mapping->file_offset, &major, &minor,
               &mapping->inode, &path_at) != 6)
        return false;
    mapping->device = (uint64_t)minor << 32 | major;
    line[strcspn(line, "\n")] = '\0';
    char *path = line + MIN((size_t)path_at, strlen(line));
    mapping->is_deleted = procfs_remove_deleted_mark(path);
    mapping->path = path;
    return strcmp(path, "[vsyscall]") != 0; /* The kernel emulates it, so no code runs there. */
}

void proc_maps_read(struct proc_maps *maps, uint32_t tid, bool with_data)
{
    char line[PATH_MAX + 256];
    snprintf(line, sizeof line, "/proc/%u/maps", tid);
    AUTO_FCLOSE file = fopen(line, "re");
    proc_maps_deinit(maps);
    for (struct record_mapping mapping; file && fgets(line, sizeof line, file);)
        if (parse_line(line, with_data, &mapping))
            proc_maps_add(maps, mapping);
}

void proc_maps_add(struct proc_maps *maps, struct record_mapping mapping)
{
    mapping.path = string_copy(mapping.path);
    ARRAY_PUSH(maps->list, mapping);
}

void proc_maps_deinit(struct proc_maps *maps)
{
    ARRAY_EACH (mapping, maps->list)
        free((char *)mapping->path);
    ARRAY_FREE(maps->list);
}
