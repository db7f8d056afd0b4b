/* Fills a profile from the store's private tables. */
#pragma once
#include "collector/query/profile.h"
#include "collector/query/sqlite/reader.h"

void load_profile(struct reader *reader, const struct profile_request *request,
                  struct profile *profile);
