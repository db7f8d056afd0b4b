/* A fixture: a node named "main", with one temporary directory for both /var/log and /proc. */
#pragma once
#include "tests/unit/agent/testing.h"

#include <ftw.h>
#include <libgen.h>

#include "agent/process/pods.h"
#include "shared/base/files.h"

static char node_dir[64];
static struct node node;

static int set_up(__attribute__((unused)) void **state)
{
    snprintf(node_dir, sizeof node_dir, "/tmp/farstack-node-XXXXXX");
    node = (struct node){.name = "main", .log_dir = node_dir, .proc_dir = node_dir};
    return mkdtemp(node_dir) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int tear_down(__attribute__((unused)) void **state)
{
    return nftw(node_dir, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* Writes a file below the node's directory. In contents, '|' stands for a NUL. */
PRINTF_LIKE(2) static void add_file(const char *contents, const char *format, ...)
{
    char name[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    AUTO_FREE char *path = string_format("%s/%s", node_dir, name);
    AUTO_FREE char *parent = string_copy(path);
    struct error err;
    assert_true(file_make_dirs(dirname(parent), 0700, &err));
    AUTO_FCLOSE file = fopen(path, "we");
    assert_non_null(file);
    for (; *contents; contents++)
        fputc(*contents == '|' ? '\0' : *contents, file);
}
