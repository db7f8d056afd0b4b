/* Reads ELF files, DWARF and symbol lists in a child process, so that a damaged or huge file costs
 * the collector an error and bounded time and memory, never a crash.
 *
 * The child starts on first use, keeps recent files open within a budget, and is replaced after a
 * crash or a timeout. One thread per inspector. */
#pragma once
#include "collector/model/binary.h"
#include "collector/model/unwind_rule.h"
#include "shared/base/buffer.h"

struct inspector;

/* A program that creates inspectors calls this first in main. In a child it never returns. */
void inspector_main(int argc, char **argv);

/* Files are named by SHA-256 under files_dir. */
struct inspector *inspector_create(const char *files_dir, int64_t timeout_ms);
void inspector_destroy(struct inspector *inspector); /* Accepts NULL. */
/* From any thread: makes the current and all later calls fail at once, with ERROR_BUSY. */
void inspector_cancel(struct inspector *inspector);

/* Lets inspector_name use companions. The finder is called on the thread that names. */
void inspector_set_finder(struct inspector *inspector, companion_finder *find, void *context);

/* Looks at an ELF file or a symbol list, quickly. */
bool inspector_examine(struct inspector *inspector, const char *path, struct examination *found,
                       struct error *err);

struct site_query {
    ARRAY(struct code_site) sites;   /* The caller sets offset and is_return. */
    ARRAY(struct unwind_rule) rules; /* Replaced by the distinct rules that the sites use. */
};

bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err);

/* Gives every location at least one frame. Strings last until the next call. Files that cannot be
 * read leave poorer names and naming->error; it fails only if cancelled or no child can start. */
bool inspector_name(struct inspector *inspector, struct naming *naming, struct error *err);
/* Hands over the memory that the last call's strings lie in, so that they outlast the next. */
struct buffer inspector_take_strings(struct inspector *inspector);
