/* Writes MessagePack into a buffer and reads untrusted MessagePack, with msgpack-c. */
#pragma once
#include <msgpack.h>

#include "shared/base/buffer.h"
#include "shared/wire/binary_id.h"

void pack_map(struct buffer *out, size_t pairs);
void pack_array(struct buffer *out, size_t items);
void pack_uint(struct buffer *out, uint64_t value);
void pack_int(struct buffer *out, int64_t value);
void pack_bool(struct buffer *out, bool value);
void pack_string(struct buffer *out, const char *text); /* NULL becomes nil. */
void pack_bytes(struct buffer *out, const void *bytes, size_t size);
void pack_bytes_header(struct buffer *out, size_t size); /* The caller appends the bytes. */

/* These write a key and its value, for use inside a map. */
void pack_uint_field(struct buffer *out, const char *key, uint64_t value);
void pack_int_field(struct buffer *out, const char *key, int64_t value);
void pack_bool_field(struct buffer *out, const char *key, bool value);
void pack_string_field(struct buffer *out, const char *key, const char *text);
void pack_bytes_field(struct buffer *out, const char *key, const void *bytes, size_t size);

/* A parsed MessagePack map. It borrows the bytes that it was parsed from.
 *
 * The getters treat NULL and nil as an absent value, and return zero or an empty value for it. That
 * lets one release read messages from another that has more or fewer fields. For a value of the
 * wrong type they return the same, and set `mistyped`. */
struct document {
    msgpack_unpacked parsed;
    const msgpack_object *root;
    bool mistyped;
    ARRAY(char *) strings;
};

bool document_parse(struct document *doc, const void *bytes, size_t size, struct error *err);
void document_deinit(struct document *doc);

const msgpack_object *document_field(const struct document *doc, const char *key);
const msgpack_object *document_item(struct document *doc, const msgpack_object *array, size_t i);
size_t document_length(struct document *doc, const msgpack_object *array);

uint64_t document_uint(struct document *doc, const msgpack_object *value);
int64_t document_int(struct document *doc, const msgpack_object *value);
bool document_bool(struct document *doc, const msgpack_object *value);
struct cursor document_bytes(struct document *doc, const msgpack_object *value);
struct binary_id document_id(struct document *doc, const msgpack_object *value);
/* Returns the string escaped by text_append_utf8. It lives as long as the document. */
const char *document_string(struct document *doc, const msgpack_object *value);

/* These read a map's field or an array's item, as in DOCUMENT_GET(uint, doc, "key") and
 * DOCUMENT_AT(string, doc, row, 2). */
#define DOCUMENT_GET(type, doc, key) document_##type(doc, document_field(doc, key))
#define DOCUMENT_AT(type, doc, array, i) document_##type(doc, document_item(doc, array, i))
