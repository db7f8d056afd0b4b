#include "collector/inspector/child/source_paths.h"

#include "collector/inspector/protocol.h"
#include "shared/base/map.h"

struct path_writer {
    struct buffer *out;
    struct map written;
};

static void add_path(void *context, const char *directory, const char *file)
{
    struct path_writer *writer = context;
    SCOPED_BUFFER path = {0};
    source_path_append(&path, directory, file);
    uint64_t *is_written = map_slot(&writer->written, map_key_of_string(buffer_string(&path)));
    if (!*is_written)
        protocol_write_text(writer->out, buffer_string(&path));
    *is_written = true;
}

void source_paths_write(struct buffer *out, struct image *image)
{
    struct path_writer writer = {out};
    const struct go_table *go = image_go_table(image);
    if (go)
        go_table_each_file(go, add_path, &writer);
    struct dwarf_index *dwarf = image_dwarf(image);
    if (dwarf)
        dwarf_index_each_file(dwarf, add_path, &writer);
    map_deinit(&writer.written);
}
