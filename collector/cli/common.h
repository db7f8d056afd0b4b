#pragma once
#include "collector/cli/commands.h"
