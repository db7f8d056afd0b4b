/* A request to turn one binary's samples into a profile for a compiler or for llvm-bolt. That takes
 * the binary's instructions, symbols and DWARF, so an inspector does it. Offsets are in the file.
 */
#pragma once
#include "collector/model/branch.h"
#include "shared/base/buffer.h"

enum code_profile_format {
    CODE_PROFILE_LLVM, /* The text form of LLVM's sample profiles. */
    CODE_PROFILE_BOLT, /* BOLT's fdata. */
};

struct code_profile {
    enum code_profile_format format;
    const char *event; /* Borrowed. */
    /* If there are branches, the profile is made from them alone. */
    branch_counts branches;
    ARRAY(struct leaf_count { uint64_t offset, count; }) leaves;
    /* The callers in the sampled stacks. The count is that of the samples under the call. */
    ARRAY(struct call_count {
        uint64_t caller; /* A return address, or in an LBR call stack the call itself. */
        uint64_t callee; /* Any address in the called function, or BRANCH_ELSEWHERE. */
        uint64_t count;
    })
    calls;

    /* The inspector fills these. */
    struct buffer text;
    uint64_t function_count;
    uint64_t used_count; /* The sum of the counts of the branches or leaves that are in `text`. */
};

static inline void code_profile_deinit(struct code_profile *profile)
{
    ARRAY_FREE(profile->branches);
    ARRAY_FREE(profile->leaves);
    ARRAY_FREE(profile->calls);
    buffer_deinit(&profile->text);
}
