/* Taken branches, as the processor's last branch record (LBR) lists them. They tell how often each
 * instruction ran and which way each jump went, which is what compilers want to know. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

/* Stands for an address that is unknown or in another binary. No code has the file offset 0,
 * because the ELF header is there. */
#define BRANCH_ELSEWHERE 0

/* One taken branch, and the code that then ran straight through. The members are file offsets in
 * one binary. */
struct taken_branch {
    uint32_t source, target;
    uint32_t next_source; /* The source of the next taken branch. */
};

struct sampled_branch {
    uint32_t binary; /* An index into the batch's binaries. */
    struct taken_branch branch;
};
typedef ARRAY(struct sampled_branch) sampled_branches;

struct branch_count {
    struct taken_branch branch;
    uint64_t count;
};
typedef ARRAY(struct branch_count) branch_counts;
