/* The binaries that processes have mapped, by id, each with an open descriptor: by the time that
 * the collector asks for one, the process and the file's name may be gone.
 *
 * Mappings, unanswered batches and uploads hold references. A binary without any is kept a little
 * longer, for programs that run again and for late requests. The pipeline's thread adds binaries;
 * any thread may hold, release and open them. */
#pragma once
#include <stdatomic.h>

#include "agent/model/system.h"
#include "shared/wire/wire.h"

struct binary {
    enum code_kind kind;
    struct binary_id id;
    char *name;
    atomic_bool is_running_kernel; /* Or a module of it: its symbols are listed when asked for. */

    /* Private. */
    atomic_uint references;
    atomic_bool was_announced;
    int fd;
    struct map_key file_version;
    int64_t idle_since_ms;
    struct map_key key;        /* Of the id that it was added with. */
    struct file_hash *hashing; /* While set, id is a stand-in of the same size. */
};

struct binaries;

struct binaries *binaries_create(bool may_upload);
void binaries_destroy(struct binaries *binaries); /* Accepts NULL. */

/* A reference to the ELF file behind a mapping, or NULL if the code there has no such file. */
struct binary *binaries_for_mapping(struct binaries *binaries, struct system *system, uint32_t tid,
                                    const struct record_mapping *mapping);
/* A reference to the running kernel or a module of it. */
struct binary *binaries_for_kernel(struct binaries *binaries, enum code_kind kind,
                                   const struct binary_id *id, const char *name);
/* The same for another kernel. Takes over a file with its symbol list, or -1. */
struct binary *binaries_for_symbols(struct binaries *binaries, enum code_kind kind,
                                    const struct binary_id *id, const char *name, int list_fd);

/* A reference to a new stand-in for some of a process's anonymous memory. It can be uploaded once
 * it has a symbol list, whose descriptor it takes over. */
struct binary *binaries_for_memory(struct binaries *binaries);
void binaries_attach_symbols(struct binaries *binaries, struct binary *memory, int fd);

/* A reference to a binary that an earlier run announced, whose upload is therefore permitted. An
 * ELF file is looked for at its path, and taken only if it still has that id. */
struct binary *binaries_for_earlier_run(struct binaries *binaries, enum code_kind kind,
                                        const struct binary_id *id, const char *name);

/* Both accept NULL. */
struct binary *binary_hold(struct binary *binary);
void binary_release(struct binary *binary);

/* A running system's large file without a build-id is hashed in the background. Its id is final
 * only after binaries_settle_id, which waits if need be. Both are for the pipeline's thread. */
bool binary_is_hashing(const struct binary *binary);
void binaries_settle_id(struct binaries *binaries, struct binary *binary);

/* Says whether a batch can offer the binary, and if so permits its upload. */
bool binaries_announce(struct binaries *binaries, struct binary *binary);
bool binary_was_announced(const struct binary *binary);
/* A reference to an announced binary, or NULL. */
struct binary *binaries_find_announced(struct binaries *binaries, const struct binary_id *id);
/* A new descriptor for its file, or -1 if it no longer holds what was mapped. */
int binaries_open(struct binaries *binaries, const struct binary *binary, struct error *err);

/* Forgets those that nothing has referred to for a while. */
void binaries_expire(struct binaries *binaries, int64_t now_ms);
