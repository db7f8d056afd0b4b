#include "collector/inspector/elf/mini_debuginfo.h"

#include <lzma.h>

#include "shared/base/buffer.h"

#define MAX_INFLATED_BYTES (256 * MIB)
#define STEP_BYTES (64 * KIB)

static bool inflate(struct cursor packed, struct buffer *out)
{
    lzma_stream stream = LZMA_STREAM_INIT;
    lzma_ret status = lzma_stream_decoder(&stream, MAX_INFLATED_BYTES, 0);
    stream.next_in = packed.at;
    stream.avail_in = packed.left;
    while (status == LZMA_OK && out->size < MAX_INFLATED_BYTES) {
        stream.next_out = buffer_reserve(out, STEP_BYTES);
        stream.avail_out = STEP_BYTES;
        status = lzma_code(&stream, LZMA_FINISH);
        out->size = stream.total_out;
    }
    lzma_end(&stream);
    return status == LZMA_STREAM_END;
}

struct elf_file *mini_debuginfo_open(const struct elf_file *file, struct error *err)
{
    struct cursor packed = elf_file_contents(file, MINI_DEBUGINFO_SECTION);
    if (packed.failed)
        return NULL;
    SCOPED_BUFFER inflated = {0};
    struct elf_file *inner =
        inflate(packed, &inflated) ? elf_file_adopt(TAKE(inflated.data), inflated.size) : NULL;
    if (!inner)
        error_set(err, ERROR_INPUT,
                  "its " MINI_DEBUGINFO_SECTION " is damaged or too large; supply its debug file");
    return inner;
}
