/* Reads ELF files, DWARF and symbol lists in a confined child process. A damaged, huge or hostile
 * file therefore costs the collector an error and a bounded amount of time and memory.
 *
 * The child runs the same executable as its parent. It starts on first use, caches the binaries it
 * has read, and is replaced after a crash or a timeout. It cannot open files, so the parent opens
 * them and passes the descriptors. One thread uses each inspector.
 *
 * The files directly in this folder are the parent's side (inspector.c, child_process.c), the
 * messages (protocol.c) and the confinement (sandbox.c). The subfolders run only in the child,
 * starting from child/server.c. */
#pragma once
#include "collector/model/binary.h"
#include "collector/model/code_profile.h"
#include "collector/model/unwind_rule.h"
#include "shared/base/buffer.h"

struct inspector;

/* A program that creates inspectors calls this first in main. In a child it never returns. */
void inspector_main(int argc, char **argv);

/* Returns true unless the latest attempt of any inspector to start its child has failed, and
 * another attempt fails now. Any thread may call it. */
bool inspector_can_start(struct error *err);

/* files_dir holds the stored files, named by SHA-256. The timeout limits each attempt at a call. */
struct inspector *inspector_create(const char *files_dir, int64_t timeout_ms);
void inspector_destroy(struct inspector *inspector); /* Accepts NULL. */
/* Makes the current call and all later ones fail with ERROR_BUSY. Any thread may call it. */
void inspector_cancel(struct inspector *inspector);

/* Sets the callback that finds dwz files and split DWARF. It runs in inspector_name. */
void inspector_set_finder(struct inspector *inspector, companion_finder *find, void *context);

/* Finds out what an ELF file or a symbol list contains, without indexing its symbols or DWARF. */
bool inspector_examine(struct inspector *inspector, const char *path, struct examination *found,
                       struct error *err);

/* Finds out whether two ELF files come from the same program. other_crc is the CRC-32 of the file
 * at other_path. */
bool inspector_compare(struct inspector *inspector, const char *path, const char *other_path,
                       uint32_t other_crc, enum file_fit *fit, struct error *err);

struct site_query {
    ARRAY(struct code_site) sites; /* The caller sets offset and is_return. */
    /* Receives the distinct unwind rules, which `sites` refer to. */
    ARRAY(struct unwind_rule) rules;
    /* If this is set, there is one site, and the only result is the code of its function. */
    struct function_code *function;
};

/* Looks up the unwind rule and the other facts of each site. After a failure the sites must not be
 * used, and the kind of error says whether the binary is to blame:
 *
 *   ERROR_BUSY     No: the inspector was cancelled.
 *   ERROR_SYSTEM   No: a child could not be started or confined, or the system could not open a
 *                  file that exists. The same call may succeed later.
 *   ERROR_INPUT    Yes: its files are missing or damaged, or they crash the child.
 *   ERROR_TIMEOUT  Yes: reading its files takes too long, even without their DWARF. */
bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err);

/* Does the same for a JIT function, whose offsets count from its start. */
bool inspector_describe_jit_sites(struct inspector *inspector, struct jit_unwind_table table,
                                  struct site_query *query, struct error *err);

/* Fills the results of a profile for a compiler. The error says what the binary lacks for that. */
bool inspector_profile_code(struct inspector *inspector, const struct binary_record *binary,
                            struct code_profile *profile, struct error *err);

/* Gives every location at least one frame, whose strings stay valid until the next call. If a file
 * cannot be read, the frames have fewer names and naming->error says why. The call fails only with
 * ERROR_BUSY or ERROR_SYSTEM, which mean the same as above. */
bool inspector_name(struct inspector *inspector, struct naming *naming, struct error *err);
/* Gives the caller the strings of the last inspector_name call, so that later calls keep them. */
struct buffer inspector_take_strings(struct inspector *inspector);

struct instruction {
    uint64_t offset, elf_addr, size;
    uint64_t target_offset; /* Where a direct jump or call goes, or SITE_NO_OFFSET. */
    size_t text;            /* Where its text starts in `texts`. */
};

struct disassembly {
    ARRAY(struct location) locations;       /* The caller sets these, the most important first. */
    ARRAY(struct instruction) instructions; /* In order of address. */
    struct buffer texts;
};

void disassembly_deinit(struct disassembly *disassembly);

/* Lists the instructions of the functions that hold the locations, up to 1 MiB of code. It lists
 * none if the binary's files have no code that can be shown. */
bool inspector_disassemble(struct inspector *inspector, const struct binary_record *binary,
                           struct disassembly *disassembly, struct error *err);

/* Appends the path of each source file that an ELF file's debuginfo names, and a NUL. */
bool inspector_list_sources(struct inspector *inspector, const char *path, struct buffer *paths,
                            struct error *err);
