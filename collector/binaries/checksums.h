/* The checksums are declared in identity.h. */
#pragma once
#include "collector/binaries/identity.h"
