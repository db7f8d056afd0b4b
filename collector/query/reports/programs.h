/* Says on which hosts and in which programs a profile's modules ran, and adds up each program's
 * generated code that has no name. */
#pragma once
#include "collector/query/reports/context.h"

/* The shape of profile that this module reads. */
#define PROGRAMS_SHAPE .detail = PROFILE_MODULES, .group_by = GROUP_BY_PROGRAM

/* The processes of one program on one host, which are one group of the profile. */
struct program {
    const char *host, *comm, *exe; /* Each may be "". */
    bool is_in_container;
    struct cost generated_self, generated_total;
};

/* A program on all hosts whose stacks have generated code without a name. */
struct generator {
    const char *name;   /* The last part of its path, or else its comm. */
    const char *path;   /* It may be "". */
    const char *advice; /* What would name the code. */
    struct cost self, total;
    struct names hosts;
};

/* Zero it before programs_read. */
struct programs {
    struct names strings;
    ARRAY(struct program) list; /* In the order of the profile's groups. */
    /* For each of the profile's modules, the indexes in `list` of the programs that ran it. */
    ARRAY(struct module_users { ARRAY(uint32_t) programs; }) modules;
    ARRAY(struct generator) generators; /* The heaviest first. */
};

/* module_names has the file name of each of the profile's modules, or "". */
void programs_read(struct programs *programs, const struct profile *profile,
                   const char *const *module_names);
void programs_deinit(struct programs *programs);

/* Adds notes that say how to name the code of the heaviest generators. */
void programs_note_advice(const struct programs *programs, struct report_context *context);
