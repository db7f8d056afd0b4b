/* What the agent needs from the code for each runtime, which has a folder of its own. */
#pragma once
#include "agent/process/memory.h"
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
    uint64_t details[128]; /* The runtime's own struct of what only the agent needs. */
    bool is_incomplete;    /* The rest has to be read from a running process. */
};

#define SITE_MAX_CALLS 256

/* What a runtime needs to name a site. */
struct site_reader {
    const struct runtime_build *build;
    const struct walk_target *target;
    struct process_memory *memory;
    void **state; /* The runtime may keep a cache here, with a budget, for all its processes. */
    /* Reads a frame's function and line now, as the walk would have. It may be FUNCTION_UNKNOWN. */
    struct runtime_call (*read_call)(struct site_reader *reader, const struct walk_frame *frame);
    /* Takes what a function owns, and returns its key. The function needs no lines. */
    uint64_t (*keep_function)(struct site_reader *reader, struct runtime_function *function);
    struct functions *functions; /* The cache that the keys refer to. */
    uint32_t pid;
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

    /* The rest may be NULL. */

    /* Completes a build from a process, and clears is_incomplete, perhaps with a problem. If the
     * runtime has not started yet, it leaves that set, and is called again at the next mapping or
     * sample. */
    void (*complete)(struct process_memory *memory, uint64_t load_bias,
                     struct runtime_build *build);
    /* Fills out->calls for a WALK_SITE, some time after its sample. Returns whether it has verified
     * that the code is still the same, and the result may be cached. Otherwise it must give no
     * names. */
    bool (*name_site)(struct site_reader *reader, const struct walk_frame *site,
                      struct runtime_function *out);
    void (*free_state)(void *state);
};

extern const struct runtime python_runtime, ruby_runtime, php_runtime, java_runtime, node_runtime;

/* The list ends with NULL. */
extern const struct runtime *const all_runtimes[];

/* Parses the value of --runtimes into a mask with a bit for each language. */
bool runtimes_parse(const char *text, unsigned *languages, struct error *err);
/* Returns NULL if the agent cannot read that language. */
const struct runtime *runtime_of_language(enum language language);
