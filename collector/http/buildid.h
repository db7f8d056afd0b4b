/* Serves the stored files over the debuginfod protocol: ID/debuginfo and ID/executable. */
#pragma once
#include "collector/http/exchange.h"

void buildid_serve(struct exchange *exchange);
/* Lists the binaries that have gained a file since the mark that a peer gives. */
void buildid_serve_offers(struct exchange *exchange);
