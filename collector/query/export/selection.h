/* Says which samples an exported file holds. */
#pragma once
#include "collector/profile/profile.h"

/* Returns the options that select the profile's samples, quoted for a shell, as in
 * "--event cpu-clock --host web1 --focus '^parse$'". Times are absolute. The text is one line of
 * printable UTF-8, and the caller frees it. */
char *selection_describe(const struct filter *filter, const struct profile *profile);
