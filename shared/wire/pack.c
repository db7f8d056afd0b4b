#include "shared/wire/pack.h"

#include "shared/base/text.h"
#include "shared/wire/wire.h"

static int append(void *out, const char *bytes, size_t size)
{
    buffer_append(out, bytes, size);
    return 0;
}

#define PACKER(out) (&(msgpack_packer){.data = (out), .callback = append})

void pack_map(struct buffer *out, size_t pairs)
{
    msgpack_pack_map(PACKER(out), pairs);
}

void pack_array(struct buffer *out, size_t items)
{
    msgpack_pack_array(PACKER(out), items);
}

void pack_uint(struct buffer *out, uint64_t value)
{
    msgpack_pack_uint64(PACKER(out), value);
}

void pack_int(struct buffer *out, int64_t value)
{
    msgpack_pack_int64(PACKER(out), value);
}

void pack_bool(struct buffer *out, bool value)
{
    (value ? msgpack_pack_true : msgpack_pack_false)(PACKER(out));
}

void pack_string(struct buffer *out, const char *text)
{
    if (!text) {
        msgpack_pack_nil(PACKER(out));
        return;
    }
    size_t length = strnlen(text, WIRE_MAX_STRING_BYTES);
    msgpack_pack_str(PACKER(out), length);
    msgpack_pack_str_body(PACKER(out), text, length);
}

void pack_bytes_header(struct buffer *out, size_t size)
{
    msgpack_pack_bin(PACKER(out), size);
}

void pack_bytes(struct buffer *out, const void *bytes, size_t size)
{
    msgpack_pack_bin(PACKER(out), size);
    msgpack_pack_bin_body(PACKER(out), bytes, size);
}

void pack_uint_field(struct buffer *out, const char *key, uint64_t value)
{
    pack_string(out, key);
    pack_uint(out, value);
}

void pack_int_field(struct buffer *out, const char *key, int64_t value)
{
    pack_string(out, key);
    pack_int(out, value);
}

void pack_bool_field(struct buffer *out, const char *key, bool value)
{
    pack_string(out, key);
    pack_bool(out, value);
}

void pack_string_field(struct buffer *out, const char *key, const char *text)
{
    pack_string(out, key);
    pack_string(out, text);
}

void pack_bytes_field(struct buffer *out, const char *key, const void *bytes, size_t size)
{
    pack_string(out, key);
    pack_bytes(out, bytes, size);
}

static uint64_t big_endian(struct cursor *c, size_t bytes)
{
    return __builtin_bswap64(cursor_uint(c, bytes)) >> (64 - 8 * bytes);
}

/* Skips one value's tag and payload. For an array or a map, returns how many values it holds. */
static uint64_t skip_value(struct cursor *c)
{
    uint8_t tag = cursor_u8(c);
    switch (tag) {
    case 0x80 ... 0x8f:
        return 2 * (uint64_t)(tag & 15);
    case 0x90 ... 0x9f:
        return tag & 15;
    case 0xdc ... 0xdd:
        return big_endian(c, 2U << (tag - 0xdc));
    case 0xde ... 0xdf:
        return 2 * big_endian(c, 2U << (tag - 0xde));
    case 0xa0 ... 0xbf:
        cursor_take(c, tag & 31);
        break;
    case 0xc4 ... 0xc6:
        cursor_take(c, big_endian(c, 1U << (tag - 0xc4)));
        break;
    case 0xc7 ... 0xc9:
        cursor_take(c, big_endian(c, 1U << (tag - 0xc7)) + 1);
        break;
    case 0xca ... 0xd3:
        cursor_take(c, 1U << (tag & 3));
        break;
    case 0xd4 ... 0xd8:
        cursor_take(c, (1U << (tag - 0xd4)) + 1);
        break;
    case 0xd9 ... 0xdb:
        cursor_take(c, big_endian(c, 1U << (tag - 0xd9)));
        break;
    default:
        break;
    }
    return 0;
}

/* Checks the counts and nesting before msgpack-c sees them. msgpack-c allocates an array from its
 * declared count before reading it, so a few hostile bytes could claim gigabytes. */
static bool check_shape(struct cursor c, struct error *err)
{
    uint64_t remaining[WIRE_MAX_NESTING + 1] = {1};
    uint64_t total = 1;
    for (int depth = 0; depth >= 0;) {
        if (remaining[depth]-- == 0) {
            depth--;
            continue;
        }
        uint64_t children = skip_value(&c);
        if (c.failed || children > c.left)
            return error_set(err, ERROR_INPUT, "its MessagePack is cut short");
        if ((total += children) > WIRE_MAX_VALUES)
            return error_set(err, ERROR_INPUT, "it holds over %d values", WIRE_MAX_VALUES);
        if (children > 0 && depth == WIRE_MAX_NESTING)
            return error_set(err, ERROR_INPUT, "it nests deeper than %d", WIRE_MAX_NESTING);
        if (children > 0)
            remaining[++depth] = children;
    }
    return c.left == 0 || error_set(err, ERROR_INPUT, "bytes follow its MessagePack map");
}

bool document_parse(struct document *doc, const void *bytes, size_t size, struct error *err)
{
    document_deinit(doc);
    if (!check_shape(cursor_over(bytes, size), err))
        return false;
    if (msgpack_unpack_next(&doc->parsed, bytes, size, NULL) != MSGPACK_UNPACK_SUCCESS ||
        doc->parsed.data.type != MSGPACK_OBJECT_MAP)
        return error_set(err, ERROR_INPUT, "it is not a MessagePack map");
    doc->root = &doc->parsed.data;
    return true;
}

void document_deinit(struct document *doc)
{
    msgpack_unpacked_destroy(&doc->parsed);
    ARRAY_EACH (text, doc->strings)
        free(*text);
    ARRAY_FREE(doc->strings);
    *doc = (struct document){0};
}

static bool has_type(struct document *doc, const msgpack_object *value, msgpack_object_type type)
{
    if (value && value->type != type && value->type != MSGPACK_OBJECT_NIL)
        doc->mistyped = true;
    return value && value->type == type;
}

const msgpack_object *document_field(const struct document *doc, const char *key)
{
    size_t length = strlen(key);
    for (size_t i = 0; doc->root && i < doc->root->via.map.size; i++) {
        const msgpack_object_kv *pair = &doc->root->via.map.ptr[i];
        if (pair->key.type == MSGPACK_OBJECT_STR && pair->key.via.str.size == length &&
            memcmp(pair->key.via.str.ptr, key, length) == 0)
            return &pair->val;
    }
    return NULL;
}

size_t document_length(struct document *doc, const msgpack_object *array)
{
    return has_type(doc, array, MSGPACK_OBJECT_ARRAY) ? array->via.array.size : 0;
}

const msgpack_object *document_item(struct document *doc, const msgpack_object *array, size_t i)
{
    return i < document_length(doc, array) ? &array->via.array.ptr[i] : NULL;
}

uint64_t document_uint(struct document *doc, const msgpack_object *value)
{
    return has_type(doc, value, MSGPACK_OBJECT_POSITIVE_INTEGER) ? value->via.u64 : 0;
}

int64_t document_int(struct document *doc, const msgpack_object *value)
{
    if (value && value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        return value->via.i64;
    uint64_t magnitude = document_uint(doc, value);
    return (int64_t)MIN(magnitude, INT64_MAX);
}

bool document_bool(struct document *doc, const msgpack_object *value)
{
    return has_type(doc, value, MSGPACK_OBJECT_BOOLEAN) && value->via.boolean;
}

struct cursor document_bytes(struct document *doc, const msgpack_object *value)
{
    if (!has_type(doc, value, MSGPACK_OBJECT_BIN))
        return cursor_over("", 0);
    return cursor_over(value->via.bin.ptr, value->via.bin.size);
}

struct binary_id document_id(struct document *doc, const msgpack_object *value)
{
    struct cursor bytes = document_bytes(doc, value);
    struct binary_id id;
    if (!binary_id_set(&id, bytes.at, bytes.left) && bytes.left > 0)
        doc->mistyped = true;
    return id;
}

const char *document_string(struct document *doc, const msgpack_object *value)
{
    if (!has_type(doc, value, MSGPACK_OBJECT_STR) || value->via.str.size == 0)
        return "";
    char *text =
        text_copy_utf8(value->via.str.ptr, MIN(value->via.str.size, WIRE_MAX_STRING_BYTES));
    ARRAY_PUSH(doc->strings, text);
    return text;
}
