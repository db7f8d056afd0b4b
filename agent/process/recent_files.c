#include "agent/process/recent_files.h"

#define MAX_FILES 1024

void recent_files_clear(struct recent_files *files)
{
    ARRAY_EACH (mapping, files->list)
        binary_release(mapping->binary);
    ARRAY_FREE(files->list);
    map_deinit(&files->by_stamp);
}

struct mapping recent_files_open(struct recent_files *files, uint32_t tid,
                                 const struct record_mapping *record)
{
    struct system *system = files->system;
    struct mapping mapping = {.start = record->start, .end = record->end};
    struct map_key stamp, later;
    bool has_stamp = system->stamp_mapped && system->stamp_mapped(tid, record, &stamp);
    uint64_t position = has_stamp ? map_get(&files->by_stamp, stamp) : 0;
    if (position) {
        mapping.file_offset = files->list.items[position - 1].file_offset;
        mapping.binary = binary_hold(files->list.items[position - 1].binary);
        return mapping;
    }

    mapping.binary =
        binaries_for_mapping(files->binaries, system, tid, record, &mapping.file_offset);
    /* If the file has changed or gone out of reach meanwhile, the binary may be a placeholder. */
    if (!has_stamp || !mapping.binary || !system->stamp_mapped(tid, record, &later) ||
        memcmp(&stamp, &later, sizeof stamp) != 0)
        return mapping;
    if (files->list.count == MAX_FILES)
        recent_files_clear(files);
    binary_hold(mapping.binary);
    ARRAY_PUSH(files->list, mapping);
    map_put(&files->by_stamp, stamp, files->list.count);
    return mapping;
}
