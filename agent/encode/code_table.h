/* Builds a batch's tables of code addresses and of binaries, which schema/wire.md specifies. The
 * rest of the batch refers to a code address by its index here. One thread at a time. */
#pragma once
#include "agent/encode/batch.h"
#include "agent/runtimes/jit.h"
#include "agent/runtimes/kernel_functions.h"
#include "agent/runtimes/runtimes.h"

/* A batch's table of binaries. It is encoded last, because a binary's id may be a file hash that is
 * still being computed. */
struct binary_rows {
    ARRAY(struct binary_row) list;
    size_t bytes; /* An estimate of the encoded size. */
};

struct code_table {
    struct jit jit; /* Names JIT code. It stays empty in an import. */
    struct kernel_functions kernel_functions;
    struct runtimes *runtimes; /* Borrowed. NULL in an import. */
    uint64_t sample_time_ns;   /* JIT code gets the name that it had at this time. */

    /* Private. */
    struct system *system;
    struct binaries *binaries;
    struct map_key host;
    struct binary_rows rows;
    struct map row_by_key;                           /* Values are row numbers + 1. */
    struct map address_indexes[CODE_KIND_COUNT + 2]; /* Values are indexes + 1. */
    ARRAY(struct table_address) addresses;
    /* The addresses in generated code that had no name. They get a row when the table is closed. */
    ARRAY(struct unnamed_address) unnamed;
    struct buffer functions; /* The encoded rows of the table of that name. */
    size_t function_count;
};

enum {
    CODE_TABLE_KEYS = 3 /* That code_table_close and binary_rows_pack add to the body. */
};

/* Borrows system and binaries. */
void code_table_init(struct code_table *table, const char *host, struct system *system,
                     struct binaries *binaries);
void code_table_deinit(struct code_table *table);

/* These four return an address's index, and add the address if it is new. `mapping` is the
 * process's mapping at the address, or NULL. A return address has the line of the call before it.
 */
uint32_t code_table_user_address(struct code_table *table, const struct process *process,
                                 const struct mapping *mapping, uint64_t runtime_addr,
                                 bool is_return);
uint32_t code_table_kernel_address(struct code_table *table, uint64_t runtime_addr);
/* This takes an address that lies outside the kernel's image and its modules. */
uint32_t code_table_other_kernel_address(struct code_table *table, uint64_t runtime_addr);
/* This takes a line of a function in the cache of runtimes. */
uint32_t code_table_runtime_address(struct code_table *table, enum language language, uint64_t key,
                                    uint32_t line);

/* Returns the approximate size of the tables before compression. */
size_t code_table_bytes(const struct code_table *table);

/* Writes the column `addresses`, appends the keys `functions` and `runtimes` to `head`, and has the
 * batch hold its binaries. Returns the table of binaries for the caller to own, and starts empty
 * tables. */
struct binary_rows code_table_close(struct code_table *table, struct batch *batch,
                                    struct buffer *addresses, struct buffer *head);

/* Appends the key `binaries`. */
void binary_rows_pack(struct binary_rows *rows, struct binaries *binaries, struct buffer *out);
void binary_rows_deinit(struct binary_rows *rows);
