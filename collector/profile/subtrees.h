/* The subtrees of a profile are declared in profile.h. */
#pragma once
#include "collector/profile/profile.h"
