#include "shared/wire/framing.h"

#include <arpa/inet.h>
#include <assert.h>
#include <sys/random.h>
#include <zstd_errors.h>

/* A piece of data this long starts a new zstd block. Shorter ones would not repay its tables. */
#define LONG_PIECE_BYTES 512

const char *const wire_column_names[WIRE_COLUMN_COUNT] = {
    "addresses", "heads", "chains", "registers", "stacks", "branches", "raw", "runtime",
};

struct frame_header {
    char magic[2];
    uint8_t version, type;
    uint32_t big_endian_length;
};
static_assert(sizeof(struct frame_header) == WIRE_HEADER_BYTES, "the header has no padding");

void wire_frame_deinit(struct wire_frame *frame)
{
    document_deinit(&frame->message);
    buffer_deinit(&frame->payload);
}

static bool check_header(const struct frame_header *header, size_t max_bytes, struct error *err)
{
    if (header->magic[0] == 0x16 && header->magic[1] == 3)
        return error_set(err, ERROR_INPUT, "the peer speaks TLS and this side does not");
    if (memcmp(header->magic, "FS", 2) != 0)
        return error_set(err, ERROR_INPUT, "malformed frame: this is not the farstack protocol");
    if (header->version == 0 || header->version > WIRE_VERSION)
        return error_set(err, ERROR_INPUT,
                         "the peer uses wire version %u and this release knows up to %d; "
                         "upgrade collectors before agents",
                         header->version, WIRE_VERSION);
    if (ntohl(header->big_endian_length) > max_bytes)
        return error_set(err, ERROR_INPUT, "oversized frame: %u bytes, and the limit is %zu",
                         ntohl(header->big_endian_length), max_bytes);
    return true;
}

enum wire_frame_status wire_frame_peek(struct evbuffer *input, size_t max_bytes,
                                       size_t *frame_bytes, struct error *err)
{
    struct frame_header header;
    if (evbuffer_copyout(input, &header, sizeof header) != sizeof header)
        return WIRE_FRAME_INCOMPLETE;
    *frame_bytes = sizeof header + ntohl(header.big_endian_length);
    return check_header(&header, max_bytes, err) ? WIRE_FRAME_READY : WIRE_FRAME_BAD;
}

unsigned wire_frame_peek_type(struct evbuffer *input)
{
    struct frame_header header;
    return evbuffer_copyout(input, &header, sizeof header) == sizeof header ? header.type : 0;
}

enum wire_frame_status wire_frame_read(struct evbuffer *input, size_t max_bytes,
                                       struct wire_frame *frame, struct error *err)
{
    size_t frame_bytes = 0;
    enum wire_frame_status status = wire_frame_peek(input, max_bytes, &frame_bytes, err);
    if (status != WIRE_FRAME_READY)
        return status;
    if (evbuffer_get_length(input) < frame_bytes)
        return WIRE_FRAME_INCOMPLETE;

    struct frame_header header;
    size_t length = frame_bytes - sizeof header;
    evbuffer_remove(input, &header, sizeof header);
    frame->type = header.type;
    frame->payload.size = 0;
    evbuffer_remove(input, buffer_reserve(&frame->payload, length), length);
    frame->payload.size = length;
    if (document_parse(&frame->message, frame->payload.data, length, err))
        return WIRE_FRAME_READY;
    error_wrap(err, "malformed frame of type %u", header.type);
    return WIRE_FRAME_BAD;
}

void wire_frame_write(struct evbuffer *output, enum wire_message type, const struct buffer *payload)
{
    struct frame_header header = {{'F', 'S'}, WIRE_VERSION, type, htonl((uint32_t)payload->size)};
    evbuffer_add(output, &header, sizeof header);
    evbuffer_add(output, payload->data, payload->size);
}

void wire_compress(ZSTD_CCtx *context, const void *bytes, size_t size, int level,
                   struct buffer *out)
{
    size_t bound = ZSTD_compressBound(size);
    ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, level);
    ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, 1);
    size_t written = ZSTD_compress2(context, buffer_reserve(out, bound), bound, bytes, size);
    if (ZSTD_isError(written))
        abort(); /* The output has room, so zstd is out of memory. */
    out->size += written;
}

static void compress_piece(ZSTD_CCtx *context, struct cursor piece, ZSTD_EndDirective ending,
                           struct buffer *out)
{
    ZSTD_inBuffer input = {piece.at, piece.left};
    size_t unwritten;
    do {
        uint8_t *room = buffer_reserve(out, 4 * KIB);
        ZSTD_outBuffer output = {room, out->capacity - out->size};
        unwritten = ZSTD_compressStream2(context, &output, &input, ending);
        if (ZSTD_isError(unwritten))
            abort(); /* zstd is out of memory. */
        out->size += output.pos;
    } while (input.pos < input.size || (ending != ZSTD_e_continue && unwritten > 0));
}

void wire_compress_pieces(ZSTD_CCtx *context, const struct cursor *pieces, size_t count,
                          struct buffer *out)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += pieces[i].left;
    ZSTD_CCtx_setPledgedSrcSize(context, total);
    ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, 1);
    for (size_t i = 0; i < count; i++) {
        if (pieces[i].left >= LONG_PIECE_BYTES)
            compress_piece(context, (struct cursor){0}, ZSTD_e_flush, out);
        compress_piece(context, pieces[i], ZSTD_e_continue, out);
    }
    compress_piece(context, (struct cursor){0}, ZSTD_e_end, out);
}

bool wire_decompress(ZSTD_DCtx *context, struct cursor compressed, size_t max_bytes,
                     struct buffer *out, struct error *err)
{
    unsigned long long size = ZSTD_getFrameContentSize(compressed.at, compressed.left);
    if (size == ZSTD_CONTENTSIZE_ERROR || size == ZSTD_CONTENTSIZE_UNKNOWN)
        return error_set(err, ERROR_INPUT, "it is not a zstd frame that states its size");
    if (size > max_bytes)
        return error_set(err, ERROR_INPUT, "it decompresses to %llu bytes, and the limit is %zu",
                         size, max_bytes);
    out->size = 0;
    size_t got = ZSTD_decompressDCtx(context, buffer_reserve(out, size), size, compressed.at,
                                     compressed.left);
    if (ZSTD_isError(got))
        return error_set(err, ERROR_INPUT, "its zstd data is damaged: %s", ZSTD_getErrorName(got));
    out->size = got;
    return true;
}

struct wire_uuid wire_uuid_random(void)
{
    struct wire_uuid uuid;
    if (getentropy(uuid.bytes, sizeof uuid.bytes) != 0)
        abort();
    return uuid;
}

bool wire_uuid_equal(const struct wire_uuid *a, const struct wire_uuid *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

bool wire_uuid_read(struct document *doc, const char *key, struct wire_uuid *uuid)
{
    struct cursor bytes = DOCUMENT_GET(bytes, doc, key);
    cursor_read(&bytes, uuid, sizeof *uuid);
    return !bytes.failed && bytes.left == 0;
}

void batch_id_pack(struct buffer *out, const struct batch_id *id)
{
    pack_bytes_field(out, "run", &id->run, sizeof id->run);
    pack_uint_field(out, "sequence", id->sequence);
}

bool batch_id_read(struct document *doc, struct batch_id *id)
{
    id->sequence = DOCUMENT_GET(uint, doc, "sequence");
    return wire_uuid_read(doc, "run", &id->run) && id->sequence < INT64_MAX;
}
