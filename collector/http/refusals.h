/* Refusals are counted where clients are admitted. */
#pragma once
#include "collector/http/admission.h"
