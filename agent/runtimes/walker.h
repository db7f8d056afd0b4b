/* The two ways to run a walk: in the kernel at the instant of a sample, or in the agent. One thread
 * at a time. */
#pragma once
#include "agent/process/memory.h"
#include "agent/runtimes/functions.h"
#include "agent/runtimes/walk_records.h"
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"
#include "shared/base/error.h"

/* Receives a walk_record or a function_record. It is aligned, and valid during the call. */
typedef void walk_visitor(void *context, struct cursor record);

struct walker;

/* Loads the BPF program. If that fails, the error says what would allow it. The seed keeps a
 * process from making a function whose key is that of another process's function. */
struct walker *walker_create(size_t ring_bytes, uint64_t seed, walk_visitor *visit, void *context,
                             struct error *err);
void walker_destroy(struct walker *walker); /* Accepts NULL. */

/* The program to attach to each event. It lets every sample through. */
int walker_program_fd(const struct walker *walker);
/* This becomes readable when the records must be read soon. */
int walker_poll_fd(const struct walker *walker);
void walker_read(struct walker *walker);

/* Sets one of a process's interpreters, or removes it if target is NULL. The slots in use must
 * start at 0. Fails if there are too many processes. */
bool walker_set_target(struct walker *walker, uint32_t pid, unsigned slot,
                       const struct walk_target *target);
/* Has the program describe each function again when it next meets it. */
void walker_forget_functions(struct walker *walker);

struct local_walk {
    const struct walk_target *target;
    struct process_memory *memory;
    uint64_t seed;
    struct functions *functions;
    walk_visitor *visit; /* Receives the functions that `functions` does not have. */
    void *context;
    uint32_t pid;
    struct walk_registers registers;
};

/* Walks a thread that is not running. Replaces the contents of `out` with its walk_record. */
void local_walk_thread(const struct local_walk *local, uint64_t thread_pointer, struct buffer *out);
/* Reports the function of a frame, and returns its key or 0. If the frame has WALK_IS_UNREAD, the
 * function's pointers must still lead to the address that could not be read at the sample. */
uint64_t local_walk_describe(const struct local_walk *local, const struct walk_frame *frame);
