/* Reads and writes wire frames, and compresses their contents. A wire frame is one message between
 * an agent and a collector: a fixed header and a MessagePack map. schema/wire.md has the format. */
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

/* If the next wire frame's header has arrived, checks it and sets frame_bytes to the whole size. */
enum wire_frame_status wire_frame_peek(struct evbuffer *input, size_t max_bytes,
                                       size_t *frame_bytes, struct error *err);
/* Returns the next wire frame's type, or 0 if its header has not arrived. */
unsigned wire_frame_peek_type(struct evbuffer *input);
/* If all of the next wire frame has arrived, removes it from the input and parses it. */
enum wire_frame_status wire_frame_read(struct evbuffer *input, size_t max_bytes,
                                       struct wire_frame *frame, struct error *err);
void wire_frame_write(struct evbuffer *output, enum wire_message type,
                      const struct buffer *payload);

/* Compresses the bytes, and appends them to out as one zstd frame. */
void wire_compress(ZSTD_CCtx *context, const void *bytes, size_t size, int level,
                   struct buffer *out);
/* Compresses several pieces into one zstd frame, at the context's own level. Each long piece gets
 * its own entropy tables, so put different kinds of data in separate pieces. */
void wire_compress_pieces(ZSTD_CCtx *context, const struct cursor *pieces, size_t count,
                          struct buffer *out);
/* Decompresses one zstd frame of at most max_bytes, replacing the contents of out. */
bool wire_decompress(ZSTD_DCtx *context, struct cursor compressed, size_t max_bytes,
                     struct buffer *out, struct error *err);

struct wire_uuid wire_uuid_random(void);
bool wire_uuid_equal(const struct wire_uuid *a, const struct wire_uuid *b);
/* Reads a UUID field. Returns false unless it holds exactly 16 bytes. */
bool wire_uuid_read(struct document *doc, const char *key, struct wire_uuid *uuid);

/* These write and read a batch's id, as the two fields "run" and "sequence". */
void batch_id_pack(struct buffer *out, const struct batch_id *id);
bool batch_id_read(struct document *doc, struct batch_id *id);
