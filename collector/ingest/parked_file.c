#include "collector/ingest/parked_file.h"

#include <inttypes.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

struct parked_name parked_file_name(const struct batch_id *id)
{
    struct parked_name name;
    enum {
        RUN_DIGITS = 2 * WIRE_UUID_BYTES
    };
    text_to_hex(id->run.bytes, WIRE_UUID_BYTES, name.text);
    snprintf(name.text + RUN_DIGITS, sizeof name.text - RUN_DIGITS, "-%" PRIu64, id->sequence);
    return name;
}

static char *path_of(const char *dir, const struct batch_id *id)
{
    return string_format("%s/%s", dir, parked_file_name(id).text);
}

bool parked_file_write(const char *dir, const struct batch_id *id, const struct parked_batch *batch,
                       struct error *err)
{
    SCOPED_BUFFER bytes = {0};
    pack_map(&bytes, 4);
    pack_uint_field(&bytes, "wire_version", WIRE_VERSION);
    pack_int_field(&bytes, "skew_ms", batch->skew_ms);
    pack_int_field(&bytes, "arrival_time", batch->arrival_time);
    pack_bytes_field(&bytes, "body", batch->body.data, batch->body.size);
    AUTO_FREE char *path = path_of(dir, id);
    return file_write_durably(path, bytes.data, bytes.size, err);
}

bool parked_file_read(const char *dir, const struct batch_id *id, struct parked_batch *batch,
                      struct error *err)
{
    AUTO_FREE char *path = path_of(dir, id);
    SCOPED_BUFFER bytes = {0};
    SCOPED(document) doc = {0};
    if (!file_read(path, WIRE_MAX_FRAME_BYTES + KIB, &bytes, err))
        return false;
    if (!document_parse(&doc, bytes.data, bytes.size, err))
        return error_wrap(err, "%s is damaged", path);
    uint64_t version = DOCUMENT_GET(uint, &doc, "wire_version");
    if (version > WIRE_VERSION) /* Not ERROR_INPUT, for which the batch would be dropped. */
        return error_set(err, ERROR_SYSTEM,
                         "%s has wire format %" PRIu64
                         ", and waits for a newer release of farstack",
                         path, version);
    batch->skew_ms = DOCUMENT_GET(int, &doc, "skew_ms");
    batch->arrival_time = DOCUMENT_GET(int, &doc, "arrival_time");
    struct cursor body = DOCUMENT_GET(bytes, &doc, "body");
    buffer_append(&batch->body, body.at, body.left);
    return true;
}

void parked_file_remove(const char *dir, const struct batch_id *id)
{
    AUTO_FREE char *path = path_of(dir, id);
    unlink(path);
}
