#include "agent/pipeline/workload.h"

#include "shared/memory.h"

void workload_deinit(struct workload *workload)
{
    workload_copy(workload, &(struct workload){0});
}

void workload_copy(struct workload *to, const struct workload *from)
{
    string_replace(&to->service, from->service);
    string_replace(&to->container, from->container);
    string_replace(&to->pod, from->pod);
    string_replace(&to->namespace, from->namespace);
}
