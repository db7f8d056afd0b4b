/* Writes the profile that clang reads with -fprofile-sample-use. */
#pragma once
#include "collector/inspector/child/sampled_code.h"
#include "collector/model/code_profile.h"

/* Fills the profile's results. It fails if the binary's DWARF does not say enough. */
bool llvm_profile_write(struct sampled_code *code, struct code_profile *profile, struct error *err);
