/* The set of binaries that the sampled processes have mapped.
 *
 * Each binary holds its file, because the process and the path may be gone when the collector
 * requests an upload. Mappings, unacknowledged batches and uploads hold references. Only the
 * pipeline's thread adds binaries. Any thread may hold, release and open them. */
#pragma once
#include <stdatomic.h>

#include "agent/model/system.h"
#include "agent/process/held_files.h"
#include "shared/wire/wire.h"

enum binary_id_state {
    BINARY_ID_FINAL,
    BINARY_ID_HASHING,     /* The file is yet to be hashed, for its fingerprint or its whole id. */
    BINARY_ID_HASH_FAILED, /* The file could not be read, or it changed. */
};

struct binary {
    enum code_kind kind;
    /* While sampling live, the hash thread may write this. Read it only after binaries_announce has
     * returned true, and otherwise use binary_current_id. */
    struct binary_id id;
    char *name;
    /* Set for the running kernel and its modules, whose symbols are listed only on request. */
    atomic_bool is_running_kernel;
    _Atomic enum binary_id_state id_state;
    /* Only the pipeline's thread uses these. The binary frees `runtime`, which is usually NULL. */
    struct found_runtime *runtime;
    bool was_searched;

    /* Private. */
    atomic_uint references;
    atomic_bool was_announced;
    bool has_build_id; /* Hashing adds only the fingerprint to its id. */
    bool is_imported;  /* It is hashed on the pipeline's thread, which has no rings to drain. */
    bool has_had_file;
    bool hashes_on_first_use;
    uint64_t mapped_bytes; /* The size that the file had when it was mapped. */
    struct held_file file;
    int64_t idle_since_ms;
    struct map_key key; /* Its key in binaries.by_key, which stays the same when id changes. */
};

struct binaries *binaries_create(bool may_upload);
void binaries_destroy(struct binaries *binaries); /* Accepts NULL. */

/* Each binaries_for_ function returns a reference, which the caller must release. */

/* Returns the ELF file behind a mapping, or NULL if the mapping holds generated code. On a live
 * system this reads only the file's headers, and the rest is hashed later. The
 * mapping starts at *elf_offset in that file, which may be a member of an archive. */
struct binary *binaries_for_mapping(struct binaries *binaries, struct system *system, uint32_t tid,
                                    const struct record_mapping *mapping, uint64_t *elf_offset);
/* Returns the running kernel or one of its modules. */
struct binary *binaries_for_kernel(struct binaries *binaries, enum code_kind kind,
                                   const struct binary_id *id, const char *name);
/* Returns the kernel or a module of an imported recording. Takes ownership of list_fd, which is a
 * file that lists its symbols, or -1. */
struct binary *binaries_for_symbols(struct binaries *binaries, enum code_kind kind,
                                    const struct binary_id *id, const char *name, int list_fd);
/* Returns a new binary, with a random id, that represents a process's anonymous memory. */
struct binary *binaries_for_memory(struct binaries *binaries);
/* Returns a binary that an earlier run of the agent offered to the collector, and that may
 * therefore be uploaded. An ELF file is opened by its path, and used only if its id is
 * unchanged. */
struct binary *binaries_for_earlier_run(struct binaries *binaries, enum code_kind kind,
                                        const struct binary_id *id, const char *name);

/* Sets the symbol list to upload for code that has no ELF file: a process's JIT code, or the kernel
 * of an imported perf.data file. Takes ownership of fd. */
void binaries_attach_symbols(struct binaries *binaries, struct binary *binary, int fd);

/* binary_hold and binary_release accept NULL. */
static inline struct binary *binary_hold(struct binary *binary)
{
    if (binary)
        binary->references++;
    return binary;
}

static inline void binary_release(struct binary *binary)
{
    if (binary)
        binary->references--;
}

static inline bool binary_was_announced(const struct binary *binary)
{
    return binary->was_announced;
}

/* Blocks until the binary's hash is done, or until clock_monotonic_ms() reaches the deadline. */
void binaries_wait_for_hash(struct binaries *binaries, const struct binary *binary,
                            int64_t deadline_ms);
/* Returns the binary's id. While it is being hashed, the fingerprint is made up, or the whole id if
 * there is no build-id. A file that was lost before it was hashed has no fingerprint. */
struct binary_id binary_current_id(const struct binary *binary);

/* Returns whether the binary can be uploaded. If so, marks it as announced, which allows the
 * collector to request it. Call it whenever a batch refers to the binary, because the first call
 * starts the hashing of a large file. */
bool binaries_announce(struct binaries *binaries, struct binary *binary);
/* Returns a reference to the announced binary with this id, or NULL. An id without a fingerprint
 * matches any binary with that build-id. */
struct binary *binaries_find_announced(struct binaries *binaries, const struct binary_id *id);
/* Returns the binary's file with a new descriptor, which is -1 if it is gone or was overwritten. */
struct file_part binaries_open(struct binaries *binaries, const struct binary *binary,
                               struct error *err);

/* Frees the binaries that have had no references for 20 seconds. The delay is for programs that run
 * again, and for upload requests that come late. */
void binaries_expire(struct binaries *binaries, int64_t now_ms);
