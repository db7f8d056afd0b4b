/* Keeps libdw from opening the paths that a file names: dwz companions and .dwo files. Those come
 * from other hosts, and libdw has no switch for it, so this module replaces open(2)'s wrapper.
 *
 * The guard is for the single-threaded child. While it is lowered, open works as usual. */
#pragma once

void open_guard_raise(void);
/* Makes the next open give this file, whatever it asks for. NULL takes that back. */
void open_guard_redirect(const char *path);
/* file_open_regular, whether or not the guard is raised. */
int open_guard_open_trusted(const char *path);
