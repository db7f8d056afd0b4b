/* The numbers and limits of the wire format. schema/wire.md is its specification. */
#pragma once
#include <stdint.h>

#include "shared/wire/code_kind.h"

enum {
    WIRE_VERSION = 1,
    WIRE_HEADER_BYTES = 8,
    WIRE_UUID_BYTES = 16,
    WIRE_DEFAULT_PORT = 7420,

    WIRE_MAX_HELLO_BYTES = 16 << 10,
    WIRE_MAX_FRAME_BYTES = 16 << 20,
    WIRE_MAX_BODY_BYTES = 64 << 20, /* After decompression. */
    WIRE_MAX_CHUNK_BYTES = 1 << 20, /* After decompression. */
    WIRE_MAX_VALUES = 1 << 20,
    WIRE_MAX_NESTING = 16,
    WIRE_MAX_STRING_BYTES = 16 << 10,
    WIRE_MAX_HOST_BYTES = 255,
    WIRE_MAX_LABELS = 128,
    WIRE_MAX_LABEL_BYTES = 4096,
    WIRE_MAX_EVENTS = 256,
    WIRE_MAX_RUNTIMES = 256,
    WIRE_MAX_BINARIES = 1 << 16,
    WIRE_MAX_ADDRESSES = 1 << 20,
    WIRE_MAX_SAMPLES = 1 << 18,
    WIRE_MAX_SECONDS = 1 << 16, /* The longest time that one batch may span. */
    WIRE_MAX_CHAIN = 8192,
    WIRE_MAX_EH_FRAME_BYTES = 16384,
    WIRE_MAX_BRANCHES = 256,
    WIRE_MAX_COPY_BYTES = 65535,
    WIRE_PART_SAMPLES = 256, /* The most samples in one part of a recording. */
    WIRE_IDLE_TIMEOUT_S = 120,
};

#define WIRE_MAX_UPLOAD_BYTES (UINT64_C(8) << 30)
#define WIRE_MAX_WEIGHT (UINT64_C(1) << 44)

enum wire_message {
    WIRE_HELLO = 1,
    WIRE_WELCOME = 2,
    WIRE_BATCH = 3,
    WIRE_ACK = 4,
    WIRE_WANT = 5,
    WIRE_CHUNK = 6,
    WIRE_UNAVAILABLE = 7,
    WIRE_RECEIVED = 8,
    WIRE_PING = 9,
    WIRE_PONG = 10,
    WIRE_GOODBYE = 11,
    WIRE_BOOST = 12,
    WIRE_BOOSTED = 13,
};

enum wire_ack_status {
    WIRE_ACK_STORED = 0,
    WIRE_ACK_DUPLICATE = 1,
    WIRE_ACK_REFUSED = 2,
};

/* How the user-space part of an event's stacks is unwound. */
enum wire_method {
    WIRE_METHOD_NONE = 0,
    WIRE_METHOD_DWARF = 1,
    WIRE_METHOD_FP = 2,
    WIRE_METHOD_LBR = 3,
};

enum wire_event_flag {
    WIRE_EVENT_PRECISE = 1,
    WIRE_EVENT_STITCH_LBR = 2,
    WIRE_EVENT_USER_ONLY = 4, /* A live agent does not sample the kernel's code. */
    /* A sample's branches are the latest taken branches, and not a call stack. */
    WIRE_EVENT_TAKEN_BRANCHES = 8,
};

enum wire_sample_flag {
    WIRE_SAMPLE_USER_CHAIN = 1,
    WIRE_SAMPLE_REGISTERS = 2,
    WIRE_SAMPLE_STACK = 4,
    WIRE_SAMPLE_RAW = 8,
    WIRE_SAMPLE_BRANCHES = 16,
    WIRE_SAMPLE_32_BIT = 32,
    WIRE_SAMPLE_USER_PC = 64,
    WIRE_SAMPLE_CHAIN_TAIL = 128, /* The user chain has only what lies outside the stack copy. */
    WIRE_SAMPLE_RUNTIME = 256,
};

/* The items of a runtime's stack. A boundary says which native frame runs the frames since the last
 * one. Kinds above 3 are encoded as the payload of kind 3. */
enum wire_item_kind {
    WIRE_ITEM_FRAME = 0,
    WIRE_ITEM_AT_STACK = 1,    /* The native frame that holds an address of the stack. */
    WIRE_ITEM_AT_FUNCTION = 2, /* The next native frame of a function. */
    WIRE_ITEM_AT_UNKNOWN = 3,
    WIRE_ITEM_ENTER = 4, /* Frames of generated code start. */
    WIRE_ITEM_LEAVE = 5, /* They end, and a stretch of native frames follows. */
};

/* The low two bits of an encoded register or stack word, which say what kind of value it is. */
enum wire_word_kind {
    WIRE_WORD_CODE = 0,
    WIRE_WORD_STACK = 1,
    WIRE_WORD_SMALL = 2,
    WIRE_WORD_LITERAL = 3,
};

/* A batch stores its samples in these columns of varints. */
enum wire_column {
    WIRE_COLUMN_ADDRESSES,
    WIRE_COLUMN_HEADS,
    WIRE_COLUMN_CHAINS,
    WIRE_COLUMN_REGISTERS,
    WIRE_COLUMN_STACKS,
    WIRE_COLUMN_BRANCHES,
    WIRE_COLUMN_RAW,
    WIRE_COLUMN_RUNTIME,
    WIRE_COLUMN_COUNT,
};

extern const char *const wire_column_names[WIRE_COLUMN_COUNT];

/* The first line of a symbol list, which an agent uploads for code that has no ELF file. */
#define WIRE_SYMBOLS_MAGIC "farstack-symbols 1\n"

struct wire_uuid {
    uint8_t bytes[WIRE_UUID_BYTES];
};

struct batch_id {
    struct wire_uuid run;
    uint64_t sequence;
};
