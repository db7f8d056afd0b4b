/* Locations and frames, as every stage of the collector uses them.
 *
 * A stack is a list of locations. A location is either an address in a binary, or a function that
 * arrived with its name, file and line. Naming turns each location into one or more frames: one for
 * each inlined call, and one for the real function. Stacks refer only to locations, so debuginfo
 * that arrives late can rename the frames without touching any stack. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "shared/base/memory.h"
#include "shared/wire/binary_id.h"
#include "shared/wire/code_kind.h"

/* One function call in a named stack. The strings are borrowed, and each may be NULL. */
struct frame {
    const char *function; /* Demangled, and without parameters. */
    const char *symbol;   /* The raw name. */
    const char *file;
    uint32_t line; /* 0 if unknown. */
    enum language language;
    /* If there is no function name, the offset to show in module+0xOFFSET. Generated code has no
     * known functions and no lasting addresses, so it shows only its module, as one function. */
    uint64_t start;
    uint32_t start_line; /* The line on which the function is declared, or 0 if unknown. */
};

/* The code that a location lies in. If its kind has CODE_IS_NAMED, this is a function that arrived
 * with its name, file and line. Otherwise it is a whole binary. Strings are borrowed. */
struct binary_ref { /* NOLINT(clang-analyzer-optin.performance.Padding): a batch has few. */
    enum code_kind kind;
    struct binary_id id; /* Empty unless the kind has CODE_HAS_ID. */
    const char *name;    /* The binary's path, or the function's name. */
    const char *file;    /* The function's source file, or NULL. */
    uint32_t line;       /* The line in that file, or 0. A runtime's locations have their own. */
    const char *symbol;  /* The runtime's raw name for the function, or NULL if that is `name`. */
};

struct location {
    /* From the start of the binary or of the named function. In a runtime's function, the line. */
    uint64_t offset;
    uint32_t binary; /* An index into the enclosing table of binary_refs, such as a batch's. */
    bool is_return;  /* A return address is named and unwound at offset - 1, inside the call. */
};

static inline bool location_equal(struct location a, struct location b)
{
    return a.offset == b.offset && a.binary == b.binary && a.is_return == b.is_return;
}

/* Returns a location's frame as it is known before any debuginfo is read. That frame never changes
 * if the location arrived with a function name. */
static inline struct frame location_initial_frame(const struct binary_ref *binary,
                                                  struct location location)
{
    if (code_kind_has(binary->kind, CODE_IS_RUNTIME))
        return (struct frame){.function = binary->name,
                              .symbol = binary->symbol,
                              .file = binary->file,
                              .line = (uint32_t)location.offset,
                              .language = code_kind_language(binary->kind)};
    if (code_kind_has(binary->kind, CODE_IS_NAMED))
        return (struct frame){.function = binary->name, .file = binary->file, .line = binary->line};
    return (struct frame){.start = location.offset};
}

/* Returns the module of a frame in a binary with this kind and name. Generated code has the same
 * module whether its name came with the sample or later. */
static inline const char *frame_module(const struct frame *frame, enum code_kind kind,
                                       const char *binary_name)
{
    bool is_named = frame && frame->function && *frame->function;
    return is_named && code_kind_has(kind, CODE_IS_JIT) ? code_kind_module(CODE_JIT_FUNCTION)
                                                        : binary_name;
}

/* Returns a key that is equal for two binary_refs exactly if they mean the same code. */
struct map_key binary_ref_key(const struct binary_ref *binary);
