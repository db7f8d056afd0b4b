/* Ports are opened through the guard. */
#pragma once
#include "collector/net/guard.h"
