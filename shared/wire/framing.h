/* Frames on a connection, and the compression inside them. */
#pragma once
#include <event2/buffer.h>
#include <zstd.h>

#include "shared/wire/pack.h"
#include "shared/wire/wire.h"

struct wire_frame {
    unsigned type; /* An enum wire_message, or one from a later release. */
    struct buffer payload;
    struct document message;
};

void wire_frame_deinit(struct wire_frame *frame);

enum wire_frame_status {
    WIRE_FRAME_READY,
    WIRE_FRAME_INCOMPLETE,
    WIRE_FRAME_BAD,
};

/* Checks the next frame's header, if it has come, and gives the frame's whole size. */
enum wire_frame_status wire_frame_peek(struct evbuffer *input, size_t max_bytes,
                                       size_t *frame_bytes, struct error *err);
/* Takes the next frame off input, if all of it has come, and parses it. */
enum wire_frame_status wire_frame_read(struct evbuffer *input, size_t max_bytes,
                                       struct wire_frame *frame, struct error *err);
void wire_frame_write(struct evbuffer *output, enum wire_message type,
                      const struct buffer *payload);

/* Appends one zstd frame. */
void wire_compress(ZSTD_CCtx *context, const void *bytes, size_t size, int level,
                   struct buffer *out);
/* The same for a row of pieces, at the context's own settings. Each long piece gets entropy tables
 * of its own, so unlike data should be in separate pieces. */
void wire_compress_pieces(ZSTD_CCtx *context, const struct cursor *pieces, size_t count,
                          struct buffer *out);
/* Replaces the contents of out. */
bool wire_decompress(ZSTD_DCtx *context, struct cursor compressed, size_t max_bytes,
                     struct buffer *out, struct error *err);

struct wire_uuid wire_uuid_random(void);
bool wire_uuid_equal(const struct wire_uuid *a, const struct wire_uuid *b);
/* False unless the field holds exactly 16 bytes. */
bool wire_uuid_read(struct document *doc, const char *key, struct wire_uuid *uuid);

/* The two fields "run" and "sequence". */
void batch_id_pack(struct buffer *out, const struct batch_id *id);
bool batch_id_read(struct document *doc, struct batch_id *id);
