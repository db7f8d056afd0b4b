/* Shortens function names without cutting off the method, which tells one from another. The web
 * page follows the same rules in core/names.js. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

struct name_room {
    size_t width;
    size_t (*width_of)(const char *text);
    const char *ellipsis; /* It stands for the scopes that are left out. */
};

/* Returns a copy of the name that fits the room if it can, and the caller frees it. The name loses
 * its template arguments first, then its parameters, and then its outer scopes. If the method alone
 * is too wide, the caller must cut its end. A runtime's scopes end in "#" or "\" too. */
char *short_name_create(const char *name, bool has_language, struct name_room room);

/* Empties template argument lists in place: "map<int, long>::find" becomes "map<>::find". */
void short_name_empty_templates(char *name);
/* Returns the end of a C++ or Rust name, after its last "::" outside brackets. */
const char *short_name_method(const char *name);
