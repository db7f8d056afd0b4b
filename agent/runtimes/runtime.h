/* What the agent needs from the code for each runtime, which has a folder of its own. */
#pragma once
#include "agent/runtimes/functions.h"
#include "agent/runtimes/image.h"
#include "agent/runtimes/walk.h"
#include "shared/base/cursor.h"
#include "shared/wire/language.h"

/* What a binary says about the runtime in it. */
struct runtime_build {
    char version[32];
    char problem[224]; /* Why its frames cannot be read, and what a user can do; or empty. */
    uint64_t layout[WALK_LAYOUT_WORDS];
};

struct runtime {
    const char *name; /* As --runtimes spells it. */
    enum language language;
    /* Returns whether the binary holds this runtime, and if so fills a struct of zeroes. It is
     * asked about every binary on the host, so it must say no after a few small reads. */
    bool (*identify)(const struct image *image, struct runtime_build *out);
    /* Fills a struct of zeroes from what a walk has copied, which is untrusted. The texts may be
     * shorter than parts->sizes says. Returns false if they make no sense, and the caller then
     * frees `out`. */
    bool (*decode)(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                   struct runtime_function *out);
};

extern const struct runtime python_runtime, ruby_runtime, php_runtime;

/* The list ends with NULL. */
extern const struct runtime *const all_runtimes[];

/* Parses the value of --runtimes into a mask with a bit for each language. */
bool runtimes_parse(const char *text, unsigned *languages, struct error *err);
/* Returns NULL if the agent cannot read that language. */
const struct runtime *runtime_of_language(enum language language);
