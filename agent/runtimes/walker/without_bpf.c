/* Takes the place of walker.c in a build with FARSTACK_BPF=OFF. No walker can be created there, so
 * the functions that take one are never called. */
#include "agent/runtimes/walker.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

struct walker *walker_create(size_t ring_bytes, uint64_t seed, walk_visitor *visit, void *context,
                             struct error *err)
{
    error_set(err, ERROR_SYSTEM,
              "this agent was built without BPF (FARSTACK_BPF=OFF); use the static agent");
    return NULL;
}

void walker_destroy(struct walker *walker)
{
}

int walker_program_fd(const struct walker *walker)
{
    abort();
}

int walker_poll_fd(const struct walker *walker)
{
    abort();
}

void walker_read(struct walker *walker)
{
    abort();
}

bool walker_set_target(struct walker *walker, uint32_t pid, unsigned slot,
                       const struct walk_target *target)
{
    abort();
}

void walker_forget_functions(struct walker *walker)
{
    abort();
}

/* NOLINTEND(misc-unused-parameters) */
