/* Reads the memory of a running process, which is never stopped or written to. What is read is
 * untrusted, and may change between two reads. One thread at a time. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct plan;

struct process_memory {
    /* Reads all of the bytes, or returns false. Tests put their own function here. */
    bool (*read)(struct process_memory *memory, uint64_t runtime_addr, void *out, size_t size);
    int fd;
};

/* Opens the address space that the thread has now. If that is not allowed, errno says why, and
 * every read fails. */
struct process_memory process_memory_open(uint32_t tid);
void process_memory_deinit(struct process_memory *memory);

/* Returns the thread pointer of a thread that glibc started, or 0. On arm64 the result is only near
 * the thread pointer, inside the same `struct pthread`. */
uint64_t process_memory_thread_pointer(struct process_memory *memory, uint32_t tid);

/* Stacks are read with process_vm_readv. If the plan needs that call and a sandbox forbids it, this
 * returns a message with the effect and the remedy. Otherwise it returns NULL. */
const char *process_memory_stack_problem(const struct plan *plan);
