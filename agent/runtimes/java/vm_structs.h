/* Reads the tables in which libjvm describes its own structs, for the Serviceability Agent. */
#pragma once
#include "agent/runtimes/java/layout.h"
#include "agent/runtimes/runtime.h"

/* These are `identify` and `complete` of struct runtime. */
bool vm_structs_identify(const struct image *image, struct runtime_build *out);
void vm_structs_complete(struct process_memory *memory, uint64_t load_bias,
                         struct runtime_build *build);

/* Reads a little-endian integer of up to eight bytes. Returns 0 on failure. */
uint64_t vm_read(struct process_memory *memory, uint64_t runtime_addr, size_t size);
/* Reads a C string. Fails unless it is printable ASCII, is not empty, and fits. */
bool vm_read_name(struct process_memory *memory, uint64_t runtime_addr, char *out, size_t size);
/* Finds the name of the field of StubRoutines that holds an address. */
bool vm_structs_name_routine(const struct site_reader *reader, uint64_t routine_addr, char *out,
                             size_t size);
