#include "collector/query/reports/go_start_lines.h"

#include "collector/query/reports/binary_reader.h"
#include "shared/base/text.h"

static bool lacks_start_line(const struct profile *profile, const struct profile_frame *frame)
{
    return frame->start_line == 0 &&
           text_ends_with(names_text(&profile->files, frame->file), ".go");
}

/* Names the binary's locations again, and maps each function's name to its start line. Not every
 * source says which addresses are return addresses, so both readings are looked up. */
static bool read_start_lines(struct binary_reader *reader, const struct profile *profile,
                             uint32_t build_id, struct map *start_lines, struct error *err)
{
    struct naming naming = {0};
    if (!binary_reader_find(reader, names_text(&profile->build_ids, build_id), &naming.binary, err))
        return false;
    ARRAY_EACH (frame, profile->frames)
        if (frame->build_id == build_id && !frame->is_inlined)
            for (int is_return = 0; is_return < 2; is_return++)
                ARRAY_PUSH(naming.locations, (struct named_location){.offset = frame->address,
                                                                     .is_return = is_return});
    bool is_named = inspector_name(reader->inspector, &naming, err);
    ARRAY_EACH (frame, naming.frames)
        if (is_named && frame->function && frame->start_line)
            map_put(start_lines, map_key_of_string(frame->function), frame->start_line);
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
    return is_named && (start_lines->count > 0 ||
                        error_set(err, ERROR_INPUT, "%s",
                                  *naming.error ? naming.error : "it was built before Go 1.20"));
}

void go_start_lines_complete(struct report_context *context)
{
    struct profile *profile = &context->profile;
    SCOPED(binary_reader) reader = {context->address};
    AUTO_FREE bool *is_done = NEW_ARRAY(bool, profile->build_ids.list.count);
    ARRAY_EACH (first, profile->frames) {
        if (is_done[first->build_id] || !lacks_start_line(profile, first))
            continue;
        is_done[first->build_id] = true;
        SCOPED(map) start_lines = {0};
        struct error err;
        if (!read_start_lines(&reader, profile, first->build_id, &start_lines, &err))
            report_note(context, "%s lacks the start lines that `go build -pgo` needs: %s",
                        profile_function_module(profile, first->function), err.text);
        ARRAY_EACH (frame, profile->frames)
            if (frame->build_id == first->build_id && frame->start_line == 0)
                frame->start_line = (uint32_t)map_get(
                    &start_lines,
                    map_key_of_string(profile_function_name(profile, frame->function)));
    }
}
