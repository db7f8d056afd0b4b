/* Maglev in V8 13.6, that of Node 24, keeps no source positions unless V8's own profiler runs. But
 * for each call it keeps what the deoptimiser needs to rebuild the interpreter's frames: a
 * safepoint, which leads to a translation. These functions parse those two from untrusted bytes. */
#pragma once
#include "shared/base/cursor.h"

enum {
    TRANSLATIONS_V8_MAJOR = 13,
    TRANSLATIONS_V8_MINOR = 6,
    TRANSLATIONS_CODE_KIND = 11, /* Maglev's. */
    TRANSLATIONS_MAX_FRAMES = 32,
};

/* The interpreter's frames at one call, from the outermost to the innermost. */
struct translated_frames {
    size_t count;
    struct translated_frame {
        uint32_t bytecode_offset;
        uint32_t literal; /* The index of its function among the code's literals. */
    } frames[TRANSLATIONS_MAX_FRAMES];
};

/* Returns the number of the exit for the call that returns to an offset, or -1. The table follows
 * the instructions. A call of dropped code returns to its exit instead, and that is found too. */
int64_t translations_find_exit(struct cursor safepoints, uint64_t offset);

/* Reads the translation that starts at an index. */
bool translations_read(struct cursor translations, uint64_t start, struct translated_frames *out);
