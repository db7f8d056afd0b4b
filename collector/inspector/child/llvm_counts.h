/* Works out how often each instruction ran and what each call called, which is what LLVM wants to
 * know. Taken branches give both directly. From plain samples they are estimated. */
#pragma once
#include "collector/inspector/child/sampled_code.h"
#include "collector/model/code_profile.h"

struct llvm_call {
    uint64_t source_addr; /* 0 if the caller is unknown. */
    uint64_t target_addr, count;
};
typedef ARRAY(struct llvm_call) llvm_calls;

/* Sets the count of each instruction of the sampled functions, and lists the calls. Those include
 * tail calls, and may lead to any address. */
void llvm_counts_find(struct sampled_code *code, const struct code_profile *profile,
                      llvm_calls *calls);
