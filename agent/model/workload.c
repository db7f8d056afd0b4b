#include "agent/model/workload.h"

#include "shared/base/memory.h"
#include "shared/wire/pack.h"

void workload_deinit(struct workload *workload)
{
    workload_copy(workload, &(struct workload){0});
}

void workload_copy(struct workload *to, const struct workload *from)
{
    string_replace(&to->service, from->service);
    string_replace(&to->container, from->container);
    string_replace(&to->pod, from->pod);
    string_replace(&to->pod_uid, from->pod_uid);
    string_replace(&to->namespace, from->namespace);
    string_replace(&to->container_name, from->container_name);
    to->is_incomplete = from->is_incomplete;
}

void labels_deinit(struct labels *labels)
{
    ARRAY_EACH (label, labels->list) {
        free(label->key);
        free(label->value);
    }
    ARRAY_FREE(labels->list);
}

void labels_set(struct labels *labels, const char *key, const char *value)
{
    ARRAY_EACH (label, labels->list) {
        if (strcmp(label->key, key) == 0) {
            string_replace(&label->value, value);
            return;
        }
    }
    ARRAY_PUSH(labels->list, (struct label){string_copy(key), string_copy(value)});
}

void labels_copy(struct labels *to, const struct labels *from)
{
    labels_deinit(to);
    ARRAY_EACH (label, from->list)
        labels_set(to, label->key, label->value);
}

void labels_pack(const struct labels *labels, struct buffer *out)
{
    pack_array(out, labels->list.count);
    ARRAY_EACH (label, labels->list) {
        pack_array(out, 2);
        pack_string(out, label->key);
        pack_string(out, label->value);
    }
}
