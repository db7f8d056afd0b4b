/* Fills a profile from the store's private tables. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/store/read/reader.h"

void load_profile(struct reader *reader, const struct profile_request *request,
                  struct profile *profile);
