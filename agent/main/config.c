#include "agent/main/config.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include "agent/perf/event_spec.h"
#include "agent/runtimes/runtime.h"
#include "shared/base/text.h"
#include "shared/net/net.h"
#include "shared/options/sampling_options.h"
#include "shared/options/units.h"

#define DEFAULT_SPOOL_BYTES (16 * MIB)
#define DEFAULT_DISK_SPOOL_BYTES (256 * MIB)
#define DEFAULT_FLUSH_INTERVAL_MS 10000
#define MAX_FLUSH_INTERVAL_MS (3600 * 1000)
#define DEFAULT_MAX_BOOST_HZ 499
#define MAX_LABEL_KEY_BYTES 255

static const struct option_spec agent_options[] = {
    {"collector", "HOST:PORT[,...]",
     "where to send, tried in order; also unix:PATH (default: 127.0.0.1:7420)"},
    {"import", "PERF_DATA", "send the samples of this recording, or with - of standard input"},
    {"spool", "DIR", "keep batches here until a collector has them, also across restarts"},
    {"spool-size", "SIZE",
     "room for those batches (default: 256M with --spool, else 16M of memory)"},
    {"flush-interval", "TIME", "the longest that a batch is filled (default: 10s)"},
    {"max-boost", "HZ", "the highest rate that a collector may ask for; 0 refuses (default: 499)"},
    {"check", NULL, "test privileges, the kernel, runtimes and each collector, then exit"},
    {"log-level", "LEVEL", "debug, info (default), warning or error"},
    {"ignore-environment"},
    {0},
};

const struct options_syntax config_syntax = {
    .program = "farstack-agent",
    .usage = "[OPTIONS] [-p PID[,PID...] | --cgroup PATH | --import PERF_DATA | -- COMMAND...]",
    .summary =
        "Samples a command, running processes, a cgroup or, without any of these, the whole\n"
        "host, and sends the samples to a farstack collector.",
    .groups = {agent_options, credentials_options, live_options, sampling_options, import_options},
    .is_daemon = true,
    .takes_command = true,
};

void config_deinit(struct config *config)
{
    plan_deinit(&config->plan);
    target_deinit(&config->target);
    labels_deinit(&config->environment_labels);
    ARRAY_EACH (collector, config->collectors)
        free(*collector);
    ARRAY_FREE(config->collectors);
    credentials_deinit(&config->credentials);
}

/* Calls the reader for each value of a repeatable option, with a copy that it may modify. */
static bool read_each(struct config *config, const struct options *options, const char *name,
                      bool (*reader)(struct config *, char *, struct error *), struct error *err)
{
    for (const struct option_value *value = NULL; (value = options_next(options, name, value));) {
        AUTO_FREE char *text = string_copy(value->text);
        if (!reader(config, text, err))
            return error_wrap(err, "%s", value->origin);
    }
    return true;
}

static bool add_label(struct labels *labels, const char *key, const char *value, struct error *err)
{
    /* The limits apply after invalid UTF-8 has been escaped, as the collector will store it. */
    AUTO_FREE char *stored_key = text_copy_utf8(key, strlen(key));
    AUTO_FREE char *stored_value = text_copy_utf8(value, strlen(value));
    if (strlen(stored_key) > MAX_LABEL_KEY_BYTES ||
        strlen(stored_key) + strlen(stored_value) > WIRE_MAX_LABEL_BYTES)
        return error_set(err, ERROR_USAGE, "a label has at most %d bytes, and its key %d",
                         WIRE_MAX_LABEL_BYTES, MAX_LABEL_KEY_BYTES);
    labels_set(labels, key, value);
    return labels->list.count <= WIRE_MAX_LABELS ||
           error_set(err, ERROR_USAGE, "there can be at most %d labels", WIRE_MAX_LABELS);
}

static bool read_label(struct config *config, char *text, struct error *err)
{
    if (!strchr(text, '=') || *text == '=')
        return error_set(err, ERROR_USAGE, "'%s' is not KEY=VALUE, such as region=eu", text);
    const char *key = strsep(&text, "=");
    return add_label(&config->plan.labels, key, text, err);
}

static bool read_environment_label(struct config *config, char *text, struct error *err)
{
    const char *equals = strchr(text, '=');
    if (!equals || equals == text || !equals[1])
        return error_set(err, ERROR_USAGE, "'%s' is not VARIABLE=KEY, such as APP_VERSION=version",
                         text);
    const char *variable = strsep(&text, "=");
    return add_label(&config->environment_labels, text, variable, err);
}

static bool read_pids(struct config *config, char *text, struct error *err)
{
    while (text) {
        char *word = strsep(&text, ",");
        uint64_t pid;
        if (!units_parse_count(text_trim(word), 1, INT32_MAX, &pid, err) ||
            !target_add_process(&config->target, (uint32_t)pid, err))
            return false;
    }
    return true;
}

/* Returns the path of a cgroup below the top of its mount, which the caller frees. Returns NULL
 * for that top, and for cgroup v1, where a process has several paths. */
static char *find_cgroup_path(const char *dir)
{
    AUTO_FREE char *path = realpath(dir, NULL);
    AUTO_FREE char *parent = path ? string_copy(path) : NULL;
    size_t top = path ? strlen(path) : 0;
    struct statfs system;
    for (char *slash; parent && (slash = strrchr(parent, '/')); top = strlen(parent)) {
        *slash = '\0';
        if (statfs(parent, &system) != 0 || system.f_type != CGROUP2_SUPER_MAGIC)
            break;
    }
    return path && path[top] ? string_copy(path + top) : NULL;
}

static bool read_target(struct config *config, const struct options *options, struct error *err)
{
    const char *cgroup = options_text(options, "cgroup", NULL);
    bool has_pids = options_text(options, "pid", NULL) != NULL;
    if ((cgroup != NULL) + has_pids + (options->operand_count > 0) > 1)
        return error_set(err, ERROR_USAGE, "give only one of -p, --cgroup and a command");
    config->plan.is_whole_host = !cgroup && !has_pids && !options->operand_count;
    if (options->operand_count) {
        config->command = options->operands;
        config->target.kind = TARGET_COMMAND;
    }
    if (!cgroup)
        return read_each(config, options, "pid", read_pids, err);
    if (!target_set_cgroup(&config->target, cgroup, err))
        return false;
    config->plan.target_cgroup = find_cgroup_path(config->target.cgroup_dir);
    return true;
}

static bool read_collectors(struct config *config, const struct options *options, struct error *err)
{
    AUTO_FREE char *list = string_copy(options_text(options, "collector", "127.0.0.1:7420"));
    /* The path of a Unix socket may contain commas, so it takes the rest of the list. */
    for (char *rest = list; rest;) {
        char *address =
            text_starts_with(rest, "unix:") ? TAKE(rest) : text_trim(strsep(&rest, ","));
        struct net_endpoint endpoint;
        if (!net_endpoint_parse(&endpoint, address, WIRE_DEFAULT_PORT, err))
            return options_blame(options, "collector", err);
        ARRAY_PUSH(config->collectors, string_copy(address));
    }
    return true;
}

static bool read_events(struct plan *plan, const struct options *options, struct error *err)
{
    struct event_defaults defaults = {.arch = arch_by_name(plan->arch),
                                      .hz = EVENT_DEFAULT_HZ,
                                      .stack_bytes = EVENT_MAX_STACK_BYTES};
    plan->max_boost_hz = DEFAULT_MAX_BOOST_HZ;
    if (!options_count(options, "frequency", 1, EVENT_MAX_HZ, &defaults.hz, err) ||
        !options_count(options, "max-boost", 0, EVENT_MAX_HZ, &plan->max_boost_hz, err))
        return false;
    if (!event_spec_parse_call_graph(options_text(options, "call-graph", "dwarf"), &defaults, err))
        return options_blame(options, "call-graph", err);
    for (const struct option_value *value = NULL; (value = options_next(options, "event", value));)
        if (!event_spec_parse(value->text, &defaults, plan, err))
            return error_wrap(err, "%s", value->origin);
    return event_spec_complete(&defaults, plan, err);
}

static bool reject(const struct options *options, const char *name, const char *expected,
                   struct error *err)
{
    error_set(err, ERROR_USAGE, "'%s' is not %s", options_text(options, name, ""), expected);
    return options_blame(options, name, err);
}

static bool read_plan_options(struct plan *plan, const struct options *options, struct error *err)
{
    const char *host = options_text(options, "host", NULL);
    AUTO_FREE char *stored_host = host ? text_copy_utf8(host, strlen(host)) : NULL;
    if (host && (!*host || strlen(stored_host) > WIRE_MAX_HOST_BYTES))
        return reject(options, "host", "a name of 1 to 255 bytes", err);
    string_replace(&plan->host, host);
    plan->stitches_lbr = options_flag(options, "stitch-lbr");

    if (!runtimes_parse(options_text(options, "runtimes", "auto"), &plan->languages, err))
        return options_blame(options, "runtimes", err);

    const char *stack_data = options_text(options, "stack-data", "scrubbed");
    plan->keeps_raw_stacks = strcmp(stack_data, "raw") == 0;
    if (!plan->keeps_raw_stacks && strcmp(stack_data, "scrubbed") != 0)
        return reject(options, "stack-data", "scrubbed or raw", err);
    return true;
}

static bool read_limits(struct config *config, const struct options *options, struct error *err)
{
    int64_t flush_interval_ms = DEFAULT_FLUSH_INTERVAL_MS;
    /* An import needs no spool directory, because the recording can be read again. */
    config->spool_path = config->import.path ? NULL : options_text(options, "spool", NULL);
    if (config->spool_path && !*config->spool_path)
        return reject(options, "spool", "a directory", err);
    config->spool_bytes = config->spool_path ? DEFAULT_DISK_SPOOL_BYTES : DEFAULT_SPOOL_BYTES;
    if (!options_duration(options, "duration", &config->duration_ms, err) ||
        !options_duration(options, "flush-interval", &flush_interval_ms, err) ||
        !options_size(options, "spool-size", &config->spool_bytes, err))
        return false;
    if (config->duration_ms == 0 && options_text(options, "duration", NULL))
        return reject(options, "duration", "longer than zero", err);
    if (flush_interval_ms == 0 || flush_interval_ms > MAX_FLUSH_INTERVAL_MS)
        return reject(options, "flush-interval", "between 1s and 1h", err);
    config->flush_interval_s = (flush_interval_ms + 999) / 1000;
    return true;
}

/* Fails if any option in the group was given as a flag. The same options in the environment or a
 * configuration file are meant for the daemon, so they are ignored instead. */
static bool reject_flags(const struct options *options, const struct option_spec *group,
                         const char *reason, struct error *err)
{
    for (; group->name; group++) {
        const struct option_value *value = options_next(options, group->name, NULL);
        if (value && value->origin[0] == '-')
            return error_set(err, ERROR_USAGE, "%s %s", value->origin, reason);
    }
    return true;
}

bool config_read(struct config *config, const struct options *options, struct error *err)
{
    config->import.path = options_text(options, "import", NULL);
    config->may_upload = !options_flag(options, "no-upload");
    config->only_checks = options_flag(options, "check");
    config->logs_details = strcmp(options_text(options, "log-level", ""), "debug") == 0;
    if (!options_apply_log_level(options, err) || !read_collectors(config, options, err) ||
        !read_limits(config, options, err) || !read_plan_options(&config->plan, options, err) ||
        !credentials_init(&config->credentials, options, err) ||
        !read_each(config, options, "label", read_label, err))
        return false;

    if (config->import.path) {
        config->import.symfs = options_text(options, "symfs", NULL);
        config->import.kallsyms = options_text(options, "kallsyms", NULL);
        if (options->operand_count > 0)
            return error_set(err, ERROR_USAGE, "give only one of --import and a command");
        return reject_flags(options, live_options,
                            "does not go with --import: the recording says what was sampled", err);
    }
    plan_describe_this_host(&config->plan);
    return reject_flags(options, import_options, "only goes with --import", err) &&
           read_events(&config->plan, options, err) &&
           read_each(config, options, "label-from-env", read_environment_label, err) &&
           read_target(config, options, err);
}
