/* The agent's configuration, parsed and validated from its options. */
#pragma once
#include "agent/import/importer.h"
#include "agent/perf/target.h"
#include "agent/uplink/credentials.h"

extern const struct options_syntax config_syntax;

struct config {
    struct plan plan;
    struct target target;
    struct import_source import; /* Borrowed from the options. Its path is NULL in a live run. */
    char **command;              /* Borrowed from argv, or NULL if there is no command. */
    /* Maps each label's key to the environment variable that supplies its value. */
    struct labels environment_labels;
    ARRAY(char *) collectors;
    struct credentials credentials;
    int64_t duration_ms; /* 0 means no limit. */
    int64_t flush_interval_s;
    const char *spool_path; /* Borrowed from the options, or NULL for a spool in memory. */
    uint64_t spool_bytes;
    bool may_upload, only_checks;
    bool logs_details;
};

/* Fills config, which must start zeroed. Call config_deinit even after a failure. */
bool config_read(struct config *config, const struct options *options, struct error *err);
void config_deinit(struct config *config);
