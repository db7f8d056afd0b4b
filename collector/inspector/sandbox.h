/* Confines the child process, so that a file that exploits a parser gains no access to the machine.
 * sandbox.c explains the design. */
#pragma once
#include "shared/base/error.h"

/* Confines the calling process, which must have only one thread, for the rest of its life. It can
 * then manage its memory, read the descriptors that it is given, use the socket on its standard
 * input, and write to its standard error. Returns false if no seccomp filter could be loaded. The
 * process can continue then, but is less confined. */
bool sandbox_enter(struct error *err);
/* Must be called with true before the process receives descriptors, and with false afterwards. */
void sandbox_allow_descriptors(bool allowed);
