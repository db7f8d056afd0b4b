/* The web page as one HTML document that needs no other file. Any thread may write it. */
#pragma once
#include <jansson.h>
#include <stdio.h>

/* Without answers this is the live page, which asks the HTTP API beside it. With them it works
 * offline: they are {"flame", "flame_inverted", "top", "lines", "timeline"}, each the "summary" and
 * "body" of that report. The caller checks `out` for errors. */
void page_write(const json_t *answers, FILE *out);
