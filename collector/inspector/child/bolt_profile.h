/* Writes the profile that llvm-bolt reads with -data. */
#pragma once
#include "collector/inspector/child/sampled_code.h"
#include "collector/model/code_profile.h"

/* Fills the profile's results. It fails if the binary is not one that llvm-bolt could rewrite. */
bool bolt_profile_write(struct sampled_code *code, struct code_profile *profile, struct error *err);
