/* What the user asked the agent to do. */
#pragma once
#include "agent/import/importer.h"
#include "agent/model/plan.h"
#include "agent/perf/target.h"
#include "agent/uplink/credentials.h"
#include "shared/options/options.h"

extern const struct options_syntax config_syntax;

struct config {
    struct plan plan;
    struct target target;
    struct import_source import; /* Borrowed from the options; without a path, sampling is live. */
    char **command;              /* Borrowed from argv; NULL if there is none. */
    struct labels environment_labels; /* Each value is the name of a variable. */
    ARRAY(char *) collectors;
    struct credentials *credentials;
    int64_t duration_ms; /* 0 for no limit. */
    int64_t flush_interval_s;
    const char *spool_path; /* Borrowed from the options; NULL for a spool in memory. */
    uint64_t spool_bytes;
    bool may_upload;
    bool only_checks;
};

/* config starts as all zeroes, and needs config_deinit even after a failure. */
bool config_read(struct config *config, const struct options *options, struct error *err);
void config_deinit(struct config *config);
