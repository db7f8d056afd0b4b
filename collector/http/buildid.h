/* Serves the stored files over the debuginfod protocol: ID/debuginfo and ID/executable. */
#pragma once
#include "collector/http/exchange.h"

void buildid_serve(struct exchange *exchange);
