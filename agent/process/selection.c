#include "agent/process/selection.h"

static const char *find_label(const struct labels *labels, const char *key)
{
    ARRAY_EACH (label, labels->list)
        if (strcmp(label->key, key) == 0)
            return label->value;
    return NULL;
}

static const char *find_pod_label(const struct workload *workload, const char *key)
{
    if (!workload->pod)
        return NULL;
    if (strcmp(key, "namespace") == 0)
        return workload->namespace;
    if (strcmp(key, "pod") == 0)
        return workload->pod;
    return strcmp(key, "container_name") == 0 ? workload->container_name : NULL;
}

/* Returns the value that the process's samples are stored with, or "". */
static const char *label_of(const struct process *process, const struct labels *agent_labels,
                            const char *key)
{
    const char *own = find_label(&process->labels, key) ?: find_pod_label(&process->workload, key);
    return own ?: find_label(agent_labels, key) ?: "";
}

static bool accepts_label(const struct boost *boost, const char *key, const char *value)
{
    ARRAY_EACH (label, boost->labels)
        if (strcmp(label->key, key) == 0 && strcmp(label->value, value) == 0)
            return true;
    return false;
}

static bool accepts_service(const struct boost *boost, const char *service)
{
    ARRAY_EACH (wanted, boost->services)
        if (strcmp(*wanted, service) == 0)
            return true;
    return boost->services.count == 0;
}

bool boost_selects(const struct boost *boost, const struct labels *agent_labels,
                   const struct process *process)
{
    if (!accepts_service(boost, process->workload.service ?: ""))
        return false;
    ARRAY_EACH (label, boost->labels)
        if (!accepts_label(boost, label->key, label_of(process, agent_labels, label->key)))
            return false;
    return true;
}

bool boost_selects_any(const struct boost *boost, const struct labels *agent_labels,
                       const struct tracker *tracker)
{
    if (boost->services.count + boost->labels.count == 0)
        return true;
    MAP_EACH (entry, tracker_processes(tracker)) {
        const struct process *process = map_pointer(entry->value);
        if (process_is_running(process) && boost_selects(boost, agent_labels, process))
            return true;
    }
    return false;
}
