/* Loads a profile from the store's tables, inside a transaction whose end reports any failure. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/store/sqlite/db.h"

void sqlite_load_profile(struct db *db, const struct profile_request *request,
                         struct profile *profile);
