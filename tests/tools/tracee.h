/* Reads and resumes a thread that ptrace has stopped. It may run x86-64 or i386 code. */
#pragma once
#include <Zydis/Zydis.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/user.h>

#include "shared/base/cursor.h"

enum {
    TRACEE_MAX_BREAKPOINTS = 4 /* The processor has this many debug registers. */
};

struct tracee {
    pid_t tid;
    struct user_regs_struct registers; /* As of the latest tracee_read_registers. */
    size_t breakpoint_count;
    struct cursor stack_copy; /* If not empty, it is read in place of the memory from sp on. */
};

/* Returns false if the thread has been killed. */
bool tracee_read_registers(struct tracee *tracee);
size_t tracee_word_bytes(const struct tracee *tracee);

/* Returns how many bytes could be read. */
size_t tracee_read(const struct tracee *tracee, uint64_t runtime_addr, void *out, size_t size);
/* Returns 0 if the word cannot be read. */
uint64_t tracee_read_word(const struct tracee *tracee, uint64_t runtime_addr);
bool tracee_decode(const struct tracee *tracee, uint64_t runtime_addr,
                   ZydisDecodedInstruction *instruction);
bool tracee_is_after_call(const struct tracee *tracee, uint64_t runtime_addr);

/* Replaces the thread's hardware breakpoints, which other threads do not see. */
void tracee_set_breakpoints(struct tracee *tracee, const uint64_t *runtime_addrs, size_t count);
/* Makes a breakpoint at the current instruction fire, even if it has just done so. */
void tracee_clear_resume_flag(struct tracee *tracee);
/* Resumes the thread, and delivers the signal unless that is 0. */
void tracee_resume(const struct tracee *tracee, bool is_single_step, int signal_number);
