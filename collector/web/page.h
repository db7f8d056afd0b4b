/* Writes the web page as one self-contained HTML document. Safe from any thread. */
#pragma once
#include <jansson.h>
#include <stdio.h>

/* If `reports` is NULL, this writes the live page, which queries the HTTP API that serves it.
 * Otherwise the page works offline. `reports` is then an object with the keys "flame",
 * "flame_inverted", "top", "lines" and "timeline", and each value has that report's "summary" and
 * "body". The caller checks `out` for errors. */
void page_write(const json_t *reports, FILE *out);
