/* The messages between an inspector and its child, which travel over a Unix stream socket. Both
 * processes run the same executable, so structs are sent as they lie in memory. The parent trusts
 * nothing that the child sends. Every message is preceded by its length, as a uint32_t.
 *
 * A new child first sends a status, which says whether it has loaded its seccomp filter. A status
 * is an enum error_kind in one byte, and a text. All texts end in NUL.
 *
 * A request is a struct request_header, the paths of the code file and the names file, and then a
 * varint offset and an is_return byte for each location. An empty path means that there is no such
 * file. The child uses the paths only in errors and as cache keys: the parent opens the files and
 * attaches their descriptors to the request, in the same order. A request for a JIT function's
 * sites has no files. Its locations follow the ELF machine, the unwind table's size and the table.
 *
 * A response starts with a status. With ERROR_NONE, a text describes a part of the files that could
 * not be read, and the result follows:
 *
 *   examine  The features as a varint, the debuglink, the file's companion id, and then the id of
 *            each unit of split DWARF that the file has.
 *   compare  An enum file_fit, as a varint. The request has the second file's CRC, as a varint, in
 *            place of locations.
 *   profile  The function_count and used_count of a struct code_profile as varints, and its text.
 *            In place of locations, the request has the format in a byte, the event, and each of
 *            the three arrays after its length.
 *   sites    A struct code_site for each location. The first site to use a rule is followed by it.
 *   function A struct function_code for the one location.
 *   names    A count and that many texts. Then, for each location, a count and that many frames.
 *            A frame is six varints: function, symbol, file, line, start and start_line. The first
 *            three are numbers of texts, counted from 1, or 0 for none.
 *   instructions
 *            For each instruction its offset, ELF address, size and target as varints, and a text.
 *   source paths
 *            A text for each path.
 *
 * While it works on a request for names, the child may send the byte PROTOCOL_COMPANION_REQUEST, a
 * companion, and a byte for its rejects_stored_file. The parent responds with an empty message, to
 * which it attaches the descriptor of the companion's file if it has one. */
#pragma once
#include <sys/types.h>

#include "collector/model/binary.h"
#include "collector/model/unwind_rule.h"
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

#define PROTOCOL_CHILD_ARGUMENT "--internal-inspector"

enum {
    PROTOCOL_COMPANION_REQUEST = 0xff,
    PROTOCOL_MAX_MESSAGE_BYTES = 256 << 20,
    PROTOCOL_MAX_FRAMES = 256, /* The most frames that one location can have. */
};

enum request_kind {
    REQUEST_EXAMINE,
    REQUEST_SITES,
    REQUEST_NAMES,
    REQUEST_JIT_SITES,
    REQUEST_COMPARE,
    REQUEST_CODE_PROFILE,
    REQUEST_FUNCTION,
    REQUEST_INSTRUCTIONS,
    REQUEST_SOURCE_PATHS,
};

struct request_header {
    uint64_t files_stamp; /* Changes when a damaged file is replaced by one of the same name. */
    uint32_t timeout_s;
    int open_errno[FILE_ROLE_COUNT]; /* Why the parent could not open each file, or 0. */
    uint8_t kind;                    /* An enum request_kind. */
    uint8_t binary_kind;             /* An enum code_kind. */
    uint8_t use_dwarf;
    uint8_t unused;
};

/* The open files that are attached to one message. All zeroes is an empty list. */
struct descriptors {
    int fds[FILE_ROLE_COUNT];
    size_t count;
};

void descriptors_deinit(struct descriptors *descriptors); /* Closes the descriptors. */

/* Sends like send() without blocking, and attaches the descriptors, which may be NULL. */
ssize_t protocol_send(int socket, const void *bytes, size_t size,
                      const struct descriptors *attached);
/* Receives exactly size bytes, and stores any descriptors that arrive. Only the child uses this,
 * because the parent accepts no descriptors. */
bool protocol_receive(int socket, void *bytes, size_t size, struct descriptors *attached);

/* Encodes an unwind rule, without the unused entries of its registers and operations. */
void protocol_write_rule(struct buffer *out, const struct unwind_rule *rule);
/* Decodes an unwind rule. Marks `in` as failed if a count or an index is out of bounds. */
void protocol_read_rule(struct cursor *in, struct unwind_rule *rule);

void protocol_write_text(struct buffer *out, const char *text);
void protocol_write_id(struct buffer *out, const struct binary_id *id);
void protocol_read_id(struct cursor *in, struct binary_id *id);
void protocol_write_companion(struct buffer *out, const struct companion *companion);
void protocol_read_companion(struct cursor *in, struct companion *companion);
