/* Serves the stored binaries and debug files to debuginfod clients and to peers. */
#pragma once
#include "collector/binaries/offers.h"
#include "collector/http/exchange.h"

/* Handles /buildid/ID/debuginfo, /buildid/ID/executable and /buildid/ID/names. */
void buildid_serve(struct exchange *exchange);
/* Handles OFFERS_PATH, which lists the binaries that have gained a file since the peer's cursor. */
void buildid_serve_offers(struct exchange *exchange);
