#include "agent/uplink/uploads.h"

#include "agent/process/kernel.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/wire/framing.h"

#define CHUNK_BYTES (128 * KIB)
#define COMPRESSION_LEVEL 1

static bool start_transfer(struct uploads *uploads, const struct binary *binary, struct error *err)
{
    SCOPED(file_part)
    file = binary->is_running_kernel ? file_part_whole(kernel_open_symbols(binary, err))
                                     : binaries_open(uploads->binaries, binary, err);
    if (file.fd < 0)
        return false;
    if (file.size > WIRE_MAX_UPLOAD_BYTES)
        return error_set(err, ERROR_INPUT, "%s is too large to upload", binary->name);
    uploads->transfer = (struct upload_transfer){.compressor = ZSTD_createCCtx(), .file = file};
    file_take(&file.fd);
    return true;
}

static void end_transfer(struct upload_transfer *transfer)
{
    if (transfer->compressor)
        file_part_deinit(&transfer->file);
    ZSTD_freeCCtx(TAKE(transfer->compressor));
    buffer_deinit(&transfer->bytes);
    buffer_deinit(&transfer->compressed);
}

struct uploads *uploads_create(struct binaries *binaries)
{
    struct uploads *uploads = NEW(struct uploads);
    uploads->binaries = binaries;
    return uploads;
}

void uploads_cancel(struct uploads *uploads)
{
    end_transfer(&uploads->transfer);
    ARRAY_EACH (request, uploads->queue)
        binary_release(request->binary);
    ARRAY_FREE(uploads->queue);
    uploads->sent_count = 0;
}

void uploads_destroy(struct uploads *uploads)
{
    if (uploads)
        uploads_cancel(uploads);
    free(uploads);
}

static size_t find_queued(const struct uploads *uploads, const struct binary_id *id)
{
    size_t position = 0;
    while (position < uploads->queue.count &&
           !binary_id_equal(&uploads->queue.items[position].id, id))
        position++;
    return position;
}

static void remove_queued(struct uploads *uploads, size_t position)
{
    struct upload_request *slot = &uploads->queue.items[position];
    binary_release(slot->binary);
    uploads->queue.count--;
    memmove(slot, slot + 1, (uploads->queue.count - position) * sizeof *slot);
}

static void pack_id(struct buffer *payload, const struct binary_id *id)
{
    pack_bytes_field(payload, "id", id->bytes, id->size);
    pack_uint_field(payload, "fingerprint", id->fingerprint);
}

static void write_unavailable(struct evbuffer *output, const struct binary_id *id,
                              const char *reason)
{
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 3);
    pack_id(&payload, id);
    pack_string_field(&payload, "reason", reason);
    wire_frame_write(output, WIRE_UNAVAILABLE, &payload);
    log_debug("cannot supply %s: %s", BINARY_ID_HEX(id), reason);
}

void uploads_request(struct uploads *uploads, const struct binary_id *id, struct evbuffer *output)
{
    if (find_queued(uploads, id) < uploads->queue.count)
        return;
    struct binary *binary = binaries_find_announced(uploads->binaries, id);
    if (binary)
        ARRAY_PUSH(uploads->queue, (struct upload_request){*id, binary});
    else
        write_unavailable(output, id, "the agent did not offer it, or no longer has it");
}

static bool write_chunk(struct uploads *uploads, const struct upload_request *request,
                        struct evbuffer *output, struct error *err)
{
    const struct binary *binary = request->binary;
    struct upload_transfer *transfer = &uploads->transfer;
    if (!transfer->compressor && !start_transfer(uploads, binary, err))
        return false;
    size_t size = MIN(CHUNK_BYTES, transfer->file.size - transfer->offset);
    transfer->bytes.size = transfer->compressed.size = 0;
    uint8_t *bytes = buffer_reserve(&transfer->bytes, size);
    if (!file_part_read(transfer->file, bytes, size, transfer->offset))
        return error_set(err, ERROR_SYSTEM, "%s can no longer be read", binary->name);
    int level = uploads->is_local ? ZSTD_minCLevel() : COMPRESSION_LEVEL;
    wire_compress(transfer->compressor, bytes, size, level, &transfer->compressed);

    struct buffer *payload = &transfer->bytes;
    pack_map(payload, 5);
    pack_id(payload, &request->id);
    pack_uint_field(payload, "offset", transfer->offset);
    pack_bytes_field(payload, "data", transfer->compressed.data, transfer->compressed.size);
    transfer->offset += size;
    pack_bool_field(payload, "last", transfer->offset == transfer->file.size);
    wire_frame_write(output, WIRE_CHUNK, payload);
    uploads->sent_bytes += WIRE_HEADER_BYTES + payload->size;
    return true;
}

bool uploads_write_next(struct uploads *uploads, struct evbuffer *output)
{
    if (uploads->sent_count == uploads->queue.count)
        return false;
    const struct upload_request *request = &uploads->queue.items[uploads->sent_count];
    struct error err;
    if (!write_chunk(uploads, request, output, &err)) {
        write_unavailable(output, &request->id, err.text);
        end_transfer(&uploads->transfer);
        remove_queued(uploads, uploads->sent_count);
    } else if (uploads->transfer.offset == uploads->transfer.file.size) {
        log_debug("uploaded %s", request->binary->name);
        end_transfer(&uploads->transfer);
        uploads->sent_count++;
    }
    return true;
}

void uploads_received(struct uploads *uploads, const struct binary_id *id, const char *problem)
{
    size_t position = find_queued(uploads, id);
    if (position >= uploads->sent_count)
        return;
    if (*problem)
        log_warning("the collector rejected %s: %s", uploads->queue.items[position].binary->name,
                    problem);
    remove_queued(uploads, position);
    uploads->sent_count--;
}

size_t uploads_pending(const struct uploads *uploads)
{
    return uploads->queue.count;
}
