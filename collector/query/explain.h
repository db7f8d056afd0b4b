/* Finds out why a request selected nothing. */
#pragma once
#include "collector/profile/source.h"

/* One sentence for people, which the caller frees. NULL if the source fails. */
char *explain_empty(struct source *source, const struct profile_request *request,
                    const struct profile *profile, struct error *err);
