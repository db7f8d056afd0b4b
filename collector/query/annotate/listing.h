/* Makes the rows of an annotation, without their source text. */
#pragma once
#include "collector/query/annotate/builds.h"
#include "collector/query/annotation.h"

void listing_fill(struct annotation *annotation, const struct profile *profile,
                  const struct sampled_builds *builds);
