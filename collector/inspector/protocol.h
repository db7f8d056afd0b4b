/* What an inspector and its child say to each other. Both are the same executable, so structs
 * travel as they lie in memory. Each message follows its length, a uint32_t.
 *
 * A request is a struct request_header, the paths of the code file and the names file (each ending
 * in NUL, and possibly empty), and for each offset a varint and a byte for is_return.
 *
 * A reply is an enum error_kind in a byte and a text that ends in NUL: the error, or after
 * ERROR_NONE a problem that left the answer poorer. Then, by kind of request:
 *
 *   examine  the features, as a varint; the debuglink; the id as a companion
 *   sites    a struct code_site for each offset; one that uses a rule first is followed by that
 *   names    a count and that many strings ending in NUL; then for each offset a count and that
 *            many frames: function, symbol, file (strings by number, from 1), line and start
 *
 * Before it replies to a request for names, the child may ask for companions: a message of the byte
 * PROTOCOL_QUESTION and a companion. The parent sends a path that ends in NUL, empty for a miss.
 */
#pragma once
#include "collector/model/binary.h"
#include "collector/model/unwind_rule.h"
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

#define PROTOCOL_CHILD_ARGUMENT "--internal-inspector"

enum {
    PROTOCOL_QUESTION = 0xff,
    PROTOCOL_MAX_MESSAGE_BYTES = 256 << 20,
    PROTOCOL_MAX_FRAMES = 256, /* At one location. */
};

enum request_kind {
    REQUEST_EXAMINE,
    REQUEST_SITES,
    REQUEST_NAMES,
};

struct request_header {
    uint32_t timeout_s;
    uint8_t kind, use_dwarf, binary_kind;
    uint8_t unused;
};

/* Appends only the entries in use. */
void protocol_write_rule(struct buffer *out, const struct unwind_rule *rule);
/* Fails the cursor unless every count and index in the rule is within bounds. */
void protocol_read_rule(struct cursor *in, struct unwind_rule *rule);

void protocol_write_id(struct buffer *out, const struct binary_id *id);
void protocol_read_id(struct cursor *in, struct binary_id *id);
void protocol_write_companion(struct buffer *out, const struct companion *companion);
void protocol_read_companion(struct cursor *in, struct companion *companion);
