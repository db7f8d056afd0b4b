/* Says how to get past the functions of Go's runtime whose CFI is wrong, because they switch
 * stacks. It reads the runtime's own records, as Go's tracebacks do, and needs symbols and DWARF.
 */
#pragma once
#include <elfutils/libdwfl.h>

#include "shared/base/memory.h"
#include "tests/tools/tracee.h"

enum go_function {
    GO_GOEXIT,
    GO_MSTART,
    GO_RT0,
    GO_MCALL,
    GO_MORESTACK,
    GO_SYSTEMSTACK,
    GO_GOGO,
    GO_ASYNC_PREEMPT,
    GO_SCHEDULE,
    GO_CLONE,
    GO_ASMCGOCALL,
    GO_CGOCALLBACK,
    GO_NANOTIME,
    GO_WALLTIME,
    GO_SIGFWD,
    GO_TIME_NOW,
    GO_SIGACTION,
    GO_MMAP,
    GO_MUNMAP,
    GO_CROSSCALL, /* Its CFI leaves out the registers that it saves for its caller in C. */
    GO_FUNCTION_COUNT,
};

/* All zeroes describes a program that is not written in Go. */
struct go_runtime {
    struct go_range {
        uint64_t start, size;
    } functions[GO_FUNCTION_COUNT];
    ARRAY(struct go_range) all_functions; /* Sorted. */
    uint64_t g_below_tls; /* How far below the thread pointer the current g is kept. */
    uint64_t g_m, g_sched, m_g0, m_curg; /* The offsets of these members. */
};

enum go_way {
    GO_WAY_CFI,          /* The CFI is right. */
    GO_WAY_RUN,          /* Only running the thread shows the caller. */
    GO_WAY_NONE,         /* The function has no caller, or none that can be known. */
    GO_WAY_SAVED_CALLER, /* pc and sp are those of the caller. */
    GO_WAY_SAVED_SELF,   /* pc and sp stand for this frame, and have the right CFI. */
};

struct go_step {
    enum go_way way;
    bool is_root; /* A stack that ends here is whole. */
    uint64_t pc, sp;
};

/* What the inner frames of a walk have shown. Starts zeroed. */
struct go_walk {
    bool has_left_goroutine;
    bool is_caller_preempted; /* The next frame was interrupted, and did not make a call. */
};

void go_runtime_find(struct go_runtime *go, Dwfl *dwfl);
void go_runtime_deinit(struct go_runtime *go);
/* Returns how far into a function of the program the address lies, or 0 if it is in none. */
uint64_t go_offset_in_function(const struct go_runtime *go, uint64_t runtime_addr);
/* Returns whether this is the return address that the runtime gives to a new goroutine. */
bool go_is_goroutine_start(const struct go_runtime *go, uint64_t pc);
/* Call this for each frame, leaf first. is_exact says that pc is not a return address. */
struct go_step go_step(const struct go_runtime *go, struct go_walk *walk,
                       const struct tracee *tracee, uint64_t pc, uint64_t sp, bool is_exact);
